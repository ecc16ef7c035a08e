import multiprocessing
import os
import time
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import tilewise
from tilewise import _ranks, distributed

TOKENS = 2500
OPTIONS = {"causal": True, "soft_cap": 20.0, "alibi": [0, 0.001, 0.01, 0.1], "sinks": [1, 2, -1, 0]}
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "pytest"])


def join(rank, ranks, store, scenario, results, all_done):
    if scenario is differing_tiers and rank == 1:
        os.environ["TILEWISE_TIER"] = "portable"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1 + rank % 2)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    try:
        results.put((rank, scenario(rank, ranks)))
    except (ValueError, RuntimeError) as error:
        results.put((rank, f"{type(error).__name__}: {error}"))
    except BaseException:  # noqa: BLE001
        results.put((rank, traceback.format_exc()))
    # A rank that left would wake any that hung.
    all_done.wait()


@pytest.fixture
def on_ranks(tmp_path):
    def run(scenario, ranks, survivors=None):
        results, all_done = CONTEXT.Queue(), CONTEXT.Event()
        arguments = (ranks, tmp_path / "store", scenario, results, all_done)
        processes = [CONTEXT.Process(target=join, args=(rank, *arguments)) for rank in range(ranks)]
        for process in processes:
            process.start()
        try:
            return [
                result for _, result in sorted(results.get(timeout=200) for _ in range(survivors or ranks))
            ]
        finally:
            for process in processes:
                process.kill()
                process.join()

    return run


def context(tokens=TOKENS):
    torch.manual_seed(1)
    return torch.randn(tokens, 4, 24), torch.randn(tokens, 2, 24), torch.randn(tokens, 2, 40)


def prefill_and_decode(rank, ranks):
    q, k, v = context()
    own = distributed.split(TOKENS - 1, ranks)[rank]
    for dtype, options in [(torch.float32, OPTIONS), (torch.bfloat16, {"window": (700, 5)})]:
        whole = [tensor[None, :-1].to(dtype) for tensor in (q, k, v)]
        got = distributed.attention(*(tensor[:, own] for tensor in whole), **options)
        assert torch.equal(got, tilewise.attention(*whole, **options)[:, own])

    cache = tilewise.KvCache(2, 2, 24, value_dim=40, storage="int8")
    part, everything = cache.create(), cache.create()
    new = slice(TOKENS - 1 if rank == ranks - 1 else TOKENS, None)
    for sequence, tokens in [(part, own), (part, new), (everything, slice(None))]:
        cache.append(sequence, 0, k[tokens], v[tokens])
    got = distributed.cached_attention(cache, part, 0, q[new], **OPTIONS)
    assert torch.equal(got, cache.attention(everything, 0, q[new], **OPTIONS))
    return "same"


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
def test_any_number_of_ranks_gives_the_bits_of_one_process(on_ranks, ranks):
    assert on_ranks(prefill_and_decode, ranks) == ["same"] * ranks


def short_context(rank, ranks):
    whole, own = context(100), distributed.split(100, ranks)[rank]
    got = distributed.attention(*(tensor[own] for tensor in whole), causal=True)
    return torch.equal(got, tilewise.attention(*whole, causal=True)[own])


def test_a_rank_may_have_no_keys(on_ranks):
    assert on_ranks(short_context, 3) == [True] * 3


def beside_own_messages(rank, ranks):
    received = torch.zeros(512, dtype=torch.uint8)
    pending = dist.irecv(received, src=1 - rank)
    whole, own = context(512), distributed.split(512, ranks)[rank]
    got = distributed.attention(*(tensor[own] for tensor in whole), timeout=timedelta(seconds=20))
    dist.send(torch.full_like(received, 7), dst=1 - rank)
    pending.wait()
    return torch.equal(got, tilewise.attention(*whole)[own]) and bool((received == 7).all())


def test_a_pending_receive_of_the_callers_takes_none_of_our_messages(on_ranks):
    assert on_ranks(beside_own_messages, 2) == [True] * 2


def misused_cache(rank, ranks):
    q, k, v = context(256)
    cache = tilewise.KvCache(2, 2, 24, value_dim=40)
    sequence = cache.create()
    cache.append(sequence, 0, k, v)
    with pytest.raises(ValueError, match="causal=True"):
        distributed.cached_attention(cache, sequence, 0, q[:1])
    with pytest.raises(ValueError, match="layer 1 has no keys"):
        distributed.cached_attention(cache, sequence, 1, q[:1], causal=True)
    return len(distributed.cached_attention(cache, sequence, 0, q[:rank]))


def test_a_cache_needs_keys_and_a_word_on_causality(on_ranks):
    assert on_ranks(misused_cache, 2) == [0, 1]


def bytes_sent(rank, ranks):
    exchange, sent = _ranks.Ranks.exchange, []

    def counted(self, outgoing, incoming):
        sent[-1] += sum(tensor.nbytes for tensor in outgoing.values())
        exchange(self, outgoing, incoming)

    _ranks.Ranks.exchange = counted
    for keys in (256, 256 * 256, 256 * 255):
        sent.append(0)
        kv = torch.ones(1, 2, 24).expand(keys, -1, -1)
        distributed.attention(torch.ones(rank, 4, 24), kv, kv)
    return sent


def test_traffic_grows_with_the_logarithm_of_the_keys(on_ranks):
    fixed, subtree, query = 2 * 512, 8 + 4 * 26 * 4, 4 * 24 * 4
    assert on_ranks(bytes_sent, 2) == [[fixed + 184 + n * subtree for n in (1, 1, 8)], [fixed + query] * 3]


def disagreements(rank, ranks):
    q, k, v = context(256)
    messages = []
    for odd_tensors, odd_options in [
        ((q[:, :2], k, v), {}),
        ((q, k.half(), v), {}),
        ((q, k, v), {"scale": 0.0}),
        ((q, k, v), {"sinks": [1, 2, 3, 4]}),
        ((q, k, None), {}),
        ((q, k, v[:9]), {}),
        ((q, k[:9], v[:9]), {}),
    ]:
        with pytest.raises(ValueError) as caught:
            distributed.attention(*odd_tensors, **odd_options) if rank == 1 else distributed.attention(
                q, k, v
            )
        messages.append(str(caught.value))
    assert distributed.attention(q, k, v).isfinite().all()
    return messages


def test_every_rank_is_told_of_a_disagreement_and_can_go_on(on_ranks):
    first, *others = on_ranks(disagreements, 3)
    assert others == [first, first]
    causes = [
        "on query",
        "on keys",
        "on scale",
        "on sinks",
        "rank 1, value is a NoneType",
        "rank 1, values",
        "of 256",
    ]
    assert all(cause in message for cause, message in zip(causes, first, strict=True)), first


def differing_tiers(rank, ranks):
    distributed.attention(*context(256))


def test_differing_tiers_are_refused(on_ranks):
    # Asking fixes the tier, so it cannot be done as each rank imports this module.
    if tilewise.simd_tier() == "portable":
        pytest.skip("there is only one tier")
    assert all("disagree on tier" in message for message in on_ranks(differing_tiers, 2))


def death_before_the_call(rank, ranks):
    distributed.attention(*context(256))
    if rank == 2:
        os._exit(1)
    distributed.attention(*context(256))


def death_in_the_kernel(rank, ranks):
    if rank == 2:
        distributed._native.shard_state = lambda *_: os._exit(1)
    distributed.attention(*context(256))


def death_between_arrivals(rank, ranks):
    """Ranks 1 and 3 are waiting when rank 2 dies, and rank 0 finds it dead."""
    time.sleep([2, 0, 1, 0][rank])
    if rank == 2:
        os._exit(1)
    distributed.attention(*context(256))


@pytest.mark.parametrize("scenario", [death_before_the_call, death_in_the_kernel, death_between_arrivals])
def test_every_survivor_notices_a_death(on_ranks, scenario):
    messages = on_ranks(scenario, 4, survivors=3)
    assert all(message.startswith("RuntimeError: rank 2 has died") for message in messages), messages


def death_halfway_through_a_round(rank, ranks):
    """Only rank 0 misses the notice of rank 2. The others go on, and wait for rank 0's queries."""
    exchange = _ranks.Ranks.exchange

    def without_rank_0(self, sent, received):
        exchange(self, *({other: tensors[other] for other in (1, 3)} for tensors in (sent, received)))
        os._exit(1)

    if rank == 2:
        _ranks.Ranks.exchange = without_rank_0
    distributed.attention(*context(256))


def test_nobody_waits_for_a_rank_that_gave_up(on_ranks):
    first, *others = on_ranks(death_halfway_through_a_round, 4, survivors=3)
    assert first.startswith("RuntimeError: rank 2 has died")
    assert all(message.startswith("RuntimeError: rank ") for message in others), others


def silence(rank, ranks):
    if rank == 0:
        distributed.attention(*context(256), timeout=timedelta(seconds=1))


def test_a_silent_rank_times_out(on_ranks):
    assert on_ranks(silence, 2)[0].startswith("RuntimeError: rank 1 has died or does not answer")


def test_the_example_runs_under_torchrun(run_python, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    output = run_python(*launcher, *rendezvous, Path(__file__).parent.parent / "examples/long_context.py")
    assert output.count("the bits of one process") == 2
