"""Attention over one context whose keys are spread over the ranks of a `torch.distributed` group.

The ranks hold the keys in order, cut as `split` would or at any other multiples of 256. Each also brings
its own queries, or none. These too are in order, and together they are the context's last positions.
Every rank makes the same call, and gets the results of its own queries, with the bits of one process.
"""

from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from importlib.metadata import version
from itertools import accumulate, pairwise
from typing import Any, NamedTuple
from zlib import crc32

import torch
import torch.distributed as dist
from torch import Tensor

from . import _native
from ._arrays import check_arrays, result_for, shape_of, threads_for
from ._attention import KvCache
from ._options import Options, Window, in_range
from ._ranks import Ranks

__all__ = ["attention", "cached_attention", "split"]

TIMEOUT = timedelta(minutes=5)
# The queries that travel at once, which bounds the memory in partial states.
_CHUNK_TOKENS = 512
_VERSION = version("tilewise")


def split(tokens: int, ranks: int) -> list[slice]:
    """Each rank's part of a context, as evenly as multiples of 256 allow. The last rank's holds the end."""
    steps = -(-in_range("tokens", tokens) // _native.KEY_MULTIPLE)
    cuts = [steps * rank // ranks * _native.KEY_MULTIPLE for rank in range(in_range("ranks", ranks, 1))]
    return [slice(start, end) for start, end in pairwise([*cuts, tokens])]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    alibi: Iterable[float] | None = None,
    sinks: Iterable[float] | None = None,
    round_to_bf16: bool | None = None,
    group: dist.ProcessGroup | None = None,
    timeout: timedelta = TIMEOUT,
) -> Tensor:
    """As `tilewise.attention`, on this rank's queries, keys and values. Any of them may have no tokens.

    Raises:
        ValueError: On every rank, if one has a bad argument, or they disagree on shapes, options or tier.
        RuntimeError: If a rank dies, or is silent for `timeout`. The group is then of no more use.
    """

    def shard() -> _Shard:
        check_arrays(key=key, value=value)
        *batch, tokens, kv_heads, dim = shape_of("key", key)
        value_dim = shape_of("value", value)[-1]
        form = [*batch, kv_heads, dim, value_dim, str(key.dtype), str(value.dtype)]
        return _Shard((key, value), tokens, value_dim, form)

    options = Options(causal, window, None, scale, soft_cap, None, alibi, sinks, round_to_bf16)
    return _attend(query, shard, options, Ranks(group, timeout))


def cached_attention(
    cache: KvCache,
    sequences: int | Sequence[int],
    layer: int,
    query: Tensor,
    *,
    causal: bool | None = None,
    window: Window | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    alibi: Iterable[float] | None = None,
    sinks: Iterable[float] | None = None,
    round_to_bf16: bool | None = None,
    group: dist.ProcessGroup | None = None,
    timeout: timedelta = TIMEOUT,
) -> Tensor:
    """As `attention`, with this rank's keys and values in a cache. Its sequences have one length.

    As for `KvCache.attention`, `causal` must be given if there are several queries, on all ranks together.
    """

    def shard() -> _Shard:
        keys = native, handles, index = cache._keys(sequences, layer)
        lengths = {native.layer_length(handle, index) for handle in handles}
        if len(lengths) > 1:
            raise ValueError(f"the sequences have lengths {sorted(lengths)}, but one length is expected")
        return _Shard(
            keys, max(lengths, default=0), cache._value_dim, [*cache._shape[1:], cache._storage], layer
        )

    options = Options(causal, window, None, scale, soft_cap, None, alibi, sinks, round_to_bf16)
    return _attend(query, shard, options, Ranks(group, timeout))


class _Shard(NamedTuple):
    keys: Any
    tokens: int
    value_dim: int
    # What all ranks' keys and values must have in common.
    form: list[Any]
    # Of a cache.
    layer: int | None = None


def _attend(query: Tensor, find_shard: Callable[[], _Shard], given: Options, ranks: Ranks) -> Tensor:
    # A rank that raised before the others knew of it would leave them waiting.
    notice, failure = None, None
    try:
        shard, options = find_shard(), given.checked()
        is_stated = given.causal is not None
        notice = [_terms(query, shard, options) | {"causal given": is_stated}, query.shape[-3], shard.tokens]
        out: Tensor = result_for(query, shard.value_dim)
    except Exception as error:  # noqa: BLE001
        failure = error
    terms, queries, keys = zip(*ranks.announce(notice, failure), strict=True)
    _check_agreement(terms)
    if shard.layer is not None:
        given.check_causal_is_stated(sum(queries))
        if not any(keys):
            raise ValueError(f"layer {shard.layer} has no keys on any rank: append to it first")

    first_key = sum(keys[: ranks.own])
    positions = accumulate(queries, initial=sum(keys) - sum(queries))
    for owner, (count, position) in enumerate(zip(queries, positions, strict=False)):
        for first in range(0, count, _CHUNK_TOKENS):
            tokens = min(_CHUNK_TOKENS, count - first)
            chunk = _share(query, owner, first, tokens, ranks)
            placed = options._replace(query_start=position + first, sinks=None)
            states = _gather_states(chunk, shard, first_key, placed, owner, ranks)
            if owner == ranks.own:
                _native.finish_shards(states, options.sinks, out.narrow(-3, first, tokens))
    return out


def _terms(query: Tensor, shard: _Shard, options: Options) -> dict[str, Any]:
    """All that the ranks must agree on."""
    if not isinstance(query, Tensor):
        raise TypeError(f"query is a {type(query).__name__}, but a torch tensor is expected")
    check_arrays(query=query)
    *batch, _, heads, dim = shape_of("query", query)
    if options.sinks is not None and len(options.sinks) != heads:
        raise ValueError(f"there are {len(options.sinks)} sinks, but {heads} query heads")
    given = {name: value for name, value in options._asdict().items() if value is not None}
    # These have a number for each head, and would not fit in a notice.
    digests = {name: crc32(repr(given[name]).encode()) for name in ("alibi", "sinks") if name in given}
    kernels = {"version": _VERSION, "tier": _native.simd_tier()}
    return kernels | {"query": [*batch, heads, dim, str(query.dtype)], "keys": shard.form} | given | digests


def _check_agreement(terms: Sequence[dict[str, Any]]) -> None:
    for rank, theirs in enumerate(terms):
        for name in terms[0] | theirs:
            if repr(first := terms[0].get(name)) != repr(other := theirs.get(name)):
                raise ValueError(
                    f"the ranks disagree on {name}: rank 0 has {first}, and rank {rank} has {other}"
                )


def _share(query: Tensor, owner: int, first: int, tokens: int, ranks: Ranks) -> Tensor:
    """Gives every rank some of the owner's queries."""
    if owner == ranks.own:
        chunk = query.detach().narrow(-3, first, tokens).resolve_neg().contiguous()
        ranks.exchange(dict.fromkeys(ranks.others, chunk), {})
    else:
        chunk = query.new_empty(*query.shape[:-3], tokens, *query.shape[-2:])
        ranks.exchange({}, {owner: chunk})
    return chunk


def _gather_states(
    chunk: Tensor, shard: _Shard, first_key: int, options: Options, owner: int, ranks: Ranks
) -> list[Tensor]:
    """Has every rank attend to its keys. The owner gets all their states, in order."""
    state, failure = bytearray(), None
    try:
        state = _native.shard_state(chunk, shard.keys, first_key, options, threads_for(chunk))
    except (ValueError, MemoryError) as error:
        failure = error
    sizes = ranks.announce(len(state), failure)
    own = torch.frombuffer(state, dtype=torch.uint8)
    if owner != ranks.own:
        ranks.exchange({owner: own}, {})
        return []
    states = [own if rank == owner else own.new_empty(size) for rank, size in enumerate(sizes)]
    ranks.exchange({}, {rank: states[rank] for rank in ranks.others})
    return states
