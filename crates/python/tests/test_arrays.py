import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import tilewise
from tilewise import _native
from tilewise._options import Options

RNG = np.random.default_rng(1)


def random(*shape):
    return RNG.standard_normal(shape, np.float32)


def oracle(q, k, v, causal=False, window=None, scale=None, soft_cap=None, mask=None, alibi=None, sinks=None):
    q, k, v = (np.repeat(x.astype(np.float64), q.shape[-2] // x.shape[-2], -2) for x in (q, k, v))
    scores = np.einsum("...qhd,...khd->...hqk", q, k) * (scale or q.shape[-1] ** -0.5)
    behind = np.arange(k.shape[-3] - q.shape[-3], k.shape[-3])[:, None] - np.arange(k.shape[-3])
    if soft_cap:
        scores = soft_cap * np.tanh(scores / soft_cap)
    if alibi is not None:
        scores -= np.array(alibi)[:, None, None] * abs(behind)
    if mask is not None:
        scores += np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    left, right = window or (np.inf, np.inf)
    weights = np.exp(scores) * ((behind <= left) & (-behind <= (0 if causal else right)))
    total = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    return np.einsum("...hqk,...khd->...qhd", weights / total, v)


Q, K, V = random(2, 9, 4, 24), random(2, 300, 2, 24), random(2, 300, 2, 40)
OPTIONS = [
    {},
    {"causal": True},
    {"window": (20, 2)},
    {"window": (20, 2), "causal": True},
    {"scale": 0.5, "soft_cap": 2.0},
    {"mask": random(2, 1, 9, 300) > 0},
    {"mask": random(4, 1, 300)},
    {"alibi": [0.0, 0.1, 0.2, 0.3], "sinks": random(4) + 4},
]


@pytest.mark.parametrize("options", OPTIONS)
def test_each_option_matches_the_oracle(options):
    got = tilewise.attention(Q, K, V, **options)
    assert isinstance(got, np.ndarray) and got.dtype == np.float32
    np.testing.assert_allclose(got, oracle(Q, K, V, **options), atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_torch_query_gives_a_torch_result_rounded_once(dtype):
    tensors = [torch.from_numpy(x).to(dtype) for x in (Q, K, V)]
    wide = tilewise.attention(*(tensor.float().numpy() for tensor in tensors))
    assert torch.equal(tilewise.attention(*tensors, round_to_bf16=False), torch.from_numpy(wide).to(dtype))
    # By default, bfloat16 alone is multiplied as it is, and only on a CPU that can do so.
    allowed = [False, True] if dtype == torch.bfloat16 else [False]
    choices = [tilewise.attention(*tensors, round_to_bf16=rounds) for rounds in allowed]
    assert any(torch.equal(tilewise.attention(*tensors), choice) for choice in choices)


def test_strided_and_read_only_arrays_are_not_copied():
    fused = random(4000, 3, 2, 64).astype(np.float16)
    fused.flags.writeable = False
    q, k, v = fused[:1, 0], fused[::2, 1], fused[::2, 2]
    tracemalloc.start()
    got = tilewise.attention(q, k, v)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < k.nbytes / 10
    assert np.array_equal(got, tilewise.attention(q.copy(), k.copy(), v.copy()))


def test_any_byte_but_zero_is_true():
    mask = RNG.integers(0, 4, (9, 300), np.uint8)
    assert np.array_equal(*(tilewise.attention(Q, K, V, mask=m) for m in (mask.view(bool), mask != 0)))


def test_empty_arrays_work():
    assert tilewise.attention(Q[:, :0], K, V).shape == (2, 0, 4, 40)
    assert not tilewise.attention(Q, K[:, :0], V[:, :0]).any()


def shrunk(size):
    tensor = torch.ones(K.shape)
    tensor.untyped_storage().resize_(size)
    return tensor


BAD_KEYS = {
    "float64": lambda: K.astype(np.float64),
    "integers": lambda: K.astype(np.int32),
    "bool": lambda: K > 0,
    "negative": lambda: K[:, ::-1],
    "aligned": lambda: np.frombuffer(bytes(K.nbytes + 1), np.float32, offset=1).reshape(K.shape),
    "no usable array": lambda: K.astype(">f4"),
    "outside its memory|out of bounds for storage": lambda: shrunk(64),
    "key (has|is no)": lambda: shrunk(0),
    "resolve_neg": lambda: torch.ones(K.shape, dtype=torch.complex64).conj().imag,
    "dense": lambda: torch.from_numpy(K).to_sparse(),
    "meta": lambda: torch.empty(K.shape, device="meta"),
    "gradient": lambda: torch.ones(K.shape, requires_grad=True),
    "shape": lambda: K[..., :7],
}


@pytest.mark.parametrize("cause", BAD_KEYS)
def test_bad_arrays_are_refused_by_name(cause):
    with pytest.raises(ValueError, match=cause):
        tilewise.attention(Q, BAD_KEYS[cause](), V)


@pytest.mark.parametrize(
    "options",
    [{"window": (-1, 0)}, {"window": 5}, {"query_start": 2**70}, {"scale": np.nan}, {"soft_cap": 0}]
    + [{"alibi": [1.0]}, {"sinks": []}, {"mask": np.ones(5, bool)}, {"mask": np.ones(300, np.uint8)}],
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        tilewise.attention(Q, K, V, **options)


def test_the_private_module_checks_its_output():
    frozen = np.empty_like(Q)
    frozen.flags.writeable = False
    repeating = torch.empty(24).expand(Q.shape)
    for out, cause in [(Q, "overlaps query"), (frozen, "read-?only"), (repeating, "overlaps itself")]:
        with pytest.raises(ValueError, match=cause):
            _native.attend(Q, (K, K), out, Options(), (2, False), False)


def test_the_private_module_believes_no_length():
    endless, out = range(2**50), np.empty_like(Q)
    for call in [
        lambda: _native.attend(Q, (K, K), out, Options(alibi=endless), (1, False), False),
        lambda: _native.attend(
            Q, (tilewise.KvCache(1, 1, 1)._cache, endless, 0), out, Options(), (1, False), False
        ),
        lambda: _native.finish_shards(endless, None, out),
        lambda: _native.finish_shards([], endless, out),
    ]:
        with pytest.raises(TypeError):
            call()


def test_no_result_depends_on_the_threads():
    q, kv = random(300, 4, 64), random(2000, 2, 64)
    before, results = tilewise.get_num_threads(), []
    for threads in (1, 7, 2, before):
        tilewise.set_num_threads(threads)
        results.append(tilewise.attention(q, kv, kv, causal=True).tobytes())
    assert len(set(results)) == 1
    with pytest.raises(ValueError, match="threads"):
        tilewise.set_num_threads(0)


def test_python_runs_while_a_kernel_does():
    x, order, started = random(2048, 8, 64), [], threading.Event()

    def attend():
        started.set()
        _native.attend(x, (x, x), out, Options(), (1, False), False)
        order.append("kernel")

    out, thread, interval = np.empty_like(x), threading.Thread(target=attend), sys.getswitchinterval()
    # Threads then change places only where one gives up the GIL.
    sys.setswitchinterval(1000)
    try:
        thread.start()
        started.wait()
        order.append("python")
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert order == ["python", "kernel"]


def test_importing_needs_neither_torch_nor_numpy(run_python):
    program = (
        "import sys; sys.modules.update(torch=None, numpy=None); import tilewise as t; print(t.simd_tier())"
    )
    assert run_python("-c", program) == tilewise.simd_tier()


def test_the_readmes_example_runs():
    readme = (Path(__file__).parent.parent / "README.md").read_text()
    names = {}
    exec(readme.split("## Arrays")[1].split("```python")[1].split("```")[0], names)  # noqa: S102
    assert np.allclose(names["last"], names["out"][-1:])


def test_a_cache_gives_the_bits_of_its_tensors_token_by_token():
    cache = tilewise.KvCache(2, 2, 24, value_dim=40, storage="f32")
    sequence = cache.create()
    cache.append(sequence, 1, K[0, :291], V[0, :291])
    rows = []
    for token in range(9):
        cache.append(sequence, 1, K[0, 291 + token, None], V[0, 291 + token, None])
        rows.append(cache.attention(sequence, 1, Q[0, token, None]))
    assert np.array_equal(np.concatenate(rows), tilewise.attention(Q, K, V, causal=True)[0])


def test_forks_roll_back_and_batch():
    cache = tilewise.KvCache(1, 2, 24, value_dim=40)
    first = cache.create()
    cache.append(first, 0, K[0], V[0])
    used = cache.used_bytes
    second = cache.fork(first)
    cache.truncate(second, 128)
    assert (cache.length(first), cache.length(second), cache.used_bytes) == (300, 128, used)
    k, v = K[0].astype(np.float16), V[0].astype(np.float16)
    want = [tilewise.attention(Q[0], k, v), tilewise.attention(Q[1], k[:128], v[:128])]
    assert np.array_equal(cache.attention([first, second], 0, Q, causal=False), want)
    cache.free(first)
    with pytest.raises(ValueError, match="freed"):
        cache.attention(first, 0, Q[0], causal=False)


def test_a_cache_refuses_what_it_cannot_hold():
    cache = tilewise.KvCache(1, 2, 24, value_dim=40, capacity_bytes=20_000)
    sequence = cache.create()
    with pytest.raises(ValueError):
        cache.append(sequence, 0, K[0], V[0])
    assert cache.length(sequence) == 0
    for arguments, cause in [((1, 2, -3), "head_dim"), ((1, 2**60, 2**60), "too large")]:
        with pytest.raises(ValueError, match=cause):
            tilewise.KvCache(*arguments)
    with pytest.raises(ValueError, match="fp8"):
        tilewise.KvCache(1, 1, 8, storage="fp8")


def test_threads_share_a_cache():
    cache = tilewise.KvCache(1, 2, 24, value_dim=40, storage="f32")

    def decode(_):
        sequence = cache.create()
        for start in range(0, 300, 10):
            cache.append(sequence, 0, K[0, start : start + 10], V[0, start : start + 10])
            out = cache.attention(sequence, 0, Q[0], causal=False)
        return out.tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(decode, range(8))) == {tilewise.attention(Q[0], K[0], V[0]).tobytes()}


def test_the_default_cache_refuses_what_f16_cannot_hold():
    cache = tilewise.KvCache(1, 2, 24, value_dim=40)
    sequence = cache.create()
    with pytest.raises(ValueError, match="bf16"):
        cache.append(sequence, 0, K[0] * 1e5, V[0])
    assert cache.length(sequence) == 0


def test_a_cache_shows_no_query_the_future_unless_it_is_told_to():
    cache = tilewise.KvCache(2, 2, 24, value_dim=40, storage="f32")
    sequence = cache.create()
    cache.append(sequence, 0, K[0], V[0])
    for query, options in [
        (Q[0], {}),
        (Q[0], {"window": (5, None)}),
        (Q[0], {"mask": np.ones(300, bool)}),
        (Q[0, :1], {"query_start": 3}),
    ]:
        with pytest.raises(ValueError, match="causal=True"):
            cache.attention(sequence, 0, query, **options)
    want = tilewise.attention(Q[0], K[0], V[0], causal=True)
    for options in [{"causal": True}, {"window": (None, 0)}, {"mask": np.tri(9, 300, 291, bool)}]:
        assert np.array_equal(cache.attention(sequence, 0, Q[0], **options), want)
    with pytest.raises(ValueError, match="layer 1 .* has no keys"):
        cache.attention(sequence, 1, Q[0], causal=True)


def test_freed_pages_can_be_released():
    cache = tilewise.KvCache(1, 2, 24, value_dim=40)
    sequence = cache.create()
    cache.append(sequence, 0, K[0], V[0])
    used = cache.used_bytes
    cache.free(sequence)
    assert (cache.used_bytes, cache.allocated_bytes) == (0, used)
    cache.shrink_to_fit()
    assert cache.allocated_bytes == 0


@pytest.mark.skipif(sys.platform == "win32", reason="it forks")
def test_a_child_can_use_a_cache_that_other_threads_were_using(run_python):
    program = """
import os, signal, threading, numpy as np, tilewise
cache, x = tilewise.KvCache(1, 4, 64), np.ones((2000, 4, 64), np.float32)
def use():
    sequence = cache.create()
    cache.append(sequence, 0, x, x)
    out = cache.attention(sequence, 0, x[:64], causal=True)
    cache.free(sequence)
    return np.allclose(out, 1)
def keep_using():
    while True:
        use()
for _ in range(2):
    threading.Thread(target=keep_using, daemon=True).start()
for _ in range(30):
    use()
    if (child := os.fork()) == 0:
        signal.alarm(20)
        os._exit(not use())
    assert os.waitpid(child, 0)[1] == 0
print("done", flush=True)
os._exit(0)
"""
    assert run_python("-c", program) == "done"
