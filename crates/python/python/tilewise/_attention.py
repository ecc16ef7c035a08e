"""Attention on arrays, and on a cache."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeVar

from . import _native
from ._arrays import check_arrays, result_for, shape_of, threads_for
from ._options import Options, Window, in_range

Array = TypeVar("Array")


def attention(
    query: Array,
    key: Any,
    value: Any,
    *,
    causal: bool = False,
    window: Window | None = None,
    query_start: int | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    mask: Any = None,
    alibi: Iterable[float] | None = None,
    sinks: Iterable[float] | None = None,
    round_to_bf16: bool | None = None,
) -> Array:
    """Attention, with the result in the query's library and type. No input is copied.

    Args:
        query: `[tokens, heads, dim]` or `[sequences, tokens, heads, dim]`, in float32, float16 or bfloat16.
        key: Likewise. Query head `h` reads its head `h // (heads // kv_heads)`.
        value: Like the key, with any `dim`.
        causal: Hides the keys after each query's position.
        window: How many keys a query sees to the `(left, right)` of its position. `None` is no limit.
        query_start: The first query's position. By default the queries are the last positions.
        scale: Multiplies each dot product. By default it is `dim ** -0.5`.
        soft_cap: Squashes scores to `soft_cap * tanh(score / soft_cap)`.
        mask: Broadcasts to `[sequences, heads, queries, keys]`. True keeps a key, and floats are added.
        alibi: A slope for each query head.
        sinks: One more score for each query head, with no value.
        round_to_bf16: Rounds the operands of both products, which is faster if the CPU multiplies bf16.
            By default that is done on such a CPU if query, key and value hold bfloat16, as in PyTorch.

    Raises:
        ValueError: If an argument does not fit. The message names it.
    """
    check_arrays(query=query, key=key, value=value)
    options = Options(causal, window, query_start, scale, soft_cap, mask, alibi, sinks, round_to_bf16)
    out: Array = result_for(query, shape_of("value", value)[-1])
    keys = key, value
    _native.attend(query, keys, out, options.checked(), threads_for(query), False)
    return out


class KvCache:
    """The keys and values of many sequences, in pages that are laid out for the kernels.

    Threads may share it, and a forked child gets a copy. A call that fails raises `ValueError`, and leaves it as it was.
    """

    def __init__(
        self,
        layers: int,
        kv_heads: int,
        head_dim: int,
        *,
        value_dim: int | None = None,
        storage: Literal["f32", "f16", "bf16", "int8", "int4"] = "f16",
        capacity_bytes: int | None = None,
    ) -> None:
        self._value_dim = head_dim if value_dim is None else value_dim
        sizes = {"layers": layers, "kv_heads": kv_heads, "head_dim": head_dim, "value_dim": self._value_dim}
        self._shape = [in_range(name, size) for name, size in sizes.items()]
        self._storage = storage
        capacity = None if capacity_bytes is None else in_range("capacity_bytes", capacity_bytes)
        self._cache = _native.Cache(self._shape, storage, capacity)

    @property
    def used_bytes(self) -> int:
        """The memory in the pages that sequences hold. A shared page counts once."""
        return self._cache.used_bytes()

    @property
    def allocated_bytes(self) -> int:
        """`used_bytes`, plus the pages that are kept for reuse."""
        return self._cache.allocated_bytes()

    def shrink_to_fit(self) -> None:
        """Gives the pages that are kept for reuse back to the system."""
        self._cache.shrink_to_fit()

    def create(self, *, window: int | None = None) -> int:
        """Starts a sequence. With a `window`, it keeps only what queries that see so far left need."""
        return self._cache.create(None if window is None else in_range("window", window))

    def fork(self, sequence: int) -> int:
        """Starts a sequence with the same tokens. The two share pages until one writes."""
        return self._cache.fork(in_range("sequence", sequence))

    def free(self, sequence: int) -> None:
        """Ends a sequence. Its pages are kept for reuse until `shrink_to_fit`."""
        self._cache.free(in_range("sequence", sequence))

    def truncate(self, sequence: int, length: int) -> None:
        """Rolls every layer back to `length` tokens."""
        self._cache.truncate(in_range("sequence", sequence), in_range("length", length))

    def length(self, sequence: int) -> int:
        """The tokens that every layer has been given."""
        return self._cache.length(in_range("sequence", sequence))

    def append(self, sequence: int, layer: int, key: Any, value: Any) -> None:
        """Adds `[tokens, kv_heads, dim]` of each to one layer.

        A finite value that the storage cannot hold, such as 1e5 in f16, is refused.
        """
        check_arrays(key=key, value=value)
        place = in_range("sequence", sequence), in_range("layer", layer)
        self._cache.append(*place, key, value, threads_for(key))

    def attention(
        self,
        sequences: int | Sequence[int],
        layer: int,
        query: Array,
        *,
        causal: bool | None = None,
        window: Window | None = None,
        query_start: int | None = None,
        scale: float | None = None,
        soft_cap: float | None = None,
        mask: Any = None,
        alibi: Iterable[float] | None = None,
        sinks: Iterable[float] | None = None,
        round_to_bf16: bool | None = None,
    ) -> Array:
        """As `tilewise.attention`, over one layer of the sequences, which may differ in length.

        With several queries for a sequence, `causal` must be given, unless the window or the mask says what
        each query sees. A layer that has no keys is refused.
        """
        check_arrays(query=query)
        options = Options(causal, window, query_start, scale, soft_cap, mask, alibi, sinks, round_to_bf16)
        out: Array = result_for(query, self._value_dim)
        options.check_causal_is_stated(out.shape[-3])  # type: ignore[attr-defined]
        keys = self._keys(sequences, layer)
        _native.attend(query, keys, out, options.checked(), threads_for(query), False)
        return out

    def _keys(self, sequences: int | Sequence[int], layer: int) -> tuple[_native.Cache, list[int], int]:
        handles = sequences if isinstance(sequences, Iterable) else [sequences]
        return self._cache, [in_range("sequence", handle) for handle in handles], in_range("layer", layer)
