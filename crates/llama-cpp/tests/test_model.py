"""SmolLM2-135M on the plug-in, in the ways that people use llama.cpp."""

import json
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import ProxyHandler, build_opener

import gguf
import numpy as np
import pytest
import smollm2
from builds import dynamic, linked
from running import environment, execute, logits, tallies, typical_error

# 210 matrices in the layers, and the output's.
MATRICES = 211


@pytest.fixture(params=[linked, dynamic])
def build(request):
    return request.param()


def divergence(exact, got):
    def log_softmax(rows):
        shifted = rows - rows.max(1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))

    p, q = log_softmax(exact), log_softmax(got)
    return (np.exp(p) * (p - q)).sum(1, dtype=np.float64).mean()


def test_it_is_as_close_to_the_16_bit_model_as_llama_cpp():
    build, tokens = linked(), smollm2.text_tokens()[:768]
    exact = logits(build, smollm2.unquantized(), tokens).logits
    for mixture in ("Q4_K_M", "Q8_0"):
        model = smollm2.quantized(mixture)
        theirs, ours = (
            divergence(exact, logits(build, model, tokens, it).logits) for it in (None, build.plugin)
        )
        print(f"{mixture}: the KL divergence is {ours:.3e}, against llama.cpp's {theirs:.3e}")
        assert ours <= 1.05 * theirs


def test_logits_are_bit_identical_for_any_threads_and_batch(build):
    model, tokens = smollm2.quantized("Q4_K_M"), smollm2.text_tokens()[:300]
    first = logits(build, model, tokens, build.plugin)
    assert first.log.count(f"tilewise: took {MATRICES} weight tensors") == 1
    used = {name: tally for name, tally in first.tallies.items() if any(tally)}
    assert used == {"MUL_MAT": (MATRICES, 0), "FLASH_ATTN_EXT": (30, 0)}
    for settings in [
        {"threads": 1, "ubatch": 37},
        {"decode": 60, "restore": 1},
        {"threads": 3, "ubatch": 150},
    ]:
        assert np.array_equal(logits(build, model, tokens, build.plugin, **settings).logits, first.logits), (
            settings
        )


def test_it_can_be_preloaded(build, tmp_path):
    command = [build.program("logits"), smollm2.quantized("Q8_0"), tmp_path / "logits"]
    assert tallies(execute(command, build.plugin, "1 2 3", "LD_PRELOAD").stderr)["MUL_MAT"] == (MATRICES, 0)


def test_two_contexts_run_at_once(build):
    model, tokens = smollm2.quantized("Q4_K_M"), smollm2.text_tokens()[:40]
    alone = logits(build, model, tokens, build.plugin).logits
    both = logits(build, model, tokens, init=build.plugin, contexts=2, decode=1).logits
    assert np.array_equal(both, np.tile(alone, (2, 1)))


def test_an_adapter_and_a_quantised_cache_keep_working(build, tmp_path):
    model, tokens = smollm2.quantized("Q8_0"), smollm2.text_tokens()[:40]
    settings = {
        "lora": smollm2.random_adapter(tmp_path / "lora.gguf"),
        "cache": gguf.GGMLQuantizationType.Q8_0.value,
    }
    want, got = (logits(build, model, tokens, plugin, **settings) for plugin in (None, build.plugin))
    without_adapter = logits(build, model, tokens, build.plugin).logits
    assert 10 * typical_error(got.logits, want.logits) < typical_error(without_adapter, want.logits)
    assert got.tallies["FLASH_ATTN_EXT"] == (0, 30) and got.tallies["MUL_MAT"][0] == MATRICES


def test_a_saved_model_has_the_very_weights(tmp_path):
    model, saved = smollm2.quantized("Q4_K_M"), tmp_path / "saved.gguf"
    logits(linked(), model, [1], linked().plugin, save=saved)
    want, got = ({it.name: it.data for it in gguf.GGUFReader(path).tensors} for path in (model, saved))
    assert all(np.array_equal(data, got[name]) for name, data in want.items())


@pytest.mark.parametrize(("running", "other"), [(linked, dynamic), (dynamic, linked)])
def test_in_another_llama_cpp_it_says_so_and_does_nothing(running, other):
    model, tokens = smollm2.quantized("Q8_0"), [1, 2, 3]
    got = logits(running(), model, tokens, other().plugin)
    [line] = got.log.splitlines()
    assert "does nothing, because it was built for ggml" in line
    assert np.array_equal(got.logits, logits(running(), model, tokens).logits)


@pytest.mark.parametrize("cache", ["--kv-unified", "--no-kv-unified"])
def test_the_server_answers_several_requests_at_once(cache):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --parallel 3 --threads 2 --ctx-size 3072 {cache}".split()
    command = [linked().tool("llama-server"), "--model", smollm2.quantized("Q8_0"), *flags]

    def complete(words):
        request = {"prompt": " ".join(words[:4]), "n_predict": 12, "temperature": 0}
        with build_opener(ProxyHandler({})).open(
            f"http://127.0.0.1:{port}/completion", json.dumps(request).encode()
        ) as reply:
            return json.load(reply)["content"]

    lists = [
        ["Monday,", "Tuesday,", "Wednesday,", "Thursday,", "Friday,"],
        ["January,", "February,", "March,", "April,", "May,"],
        ["11,", "12,", "13,", "14,", "15,"],
    ]
    with subprocess.Popen(
        command, env=environment(linked().plugin, "LD_PRELOAD"), stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            for _ in range(600):
                try:
                    complete(lists[0])
                    break
                except OSError:
                    assert server.poll() is None
                    time.sleep(0.1)
            with ThreadPoolExecutor(3) as pool:
                answers = list(pool.map(complete, lists * 2))
        finally:
            server.terminate()
        counts = tallies(server.stderr.read())
    assert [answer.split()[0] for answer in answers] == [words[4] for words in lists] * 2
    assert all(counts[name][0] > 0 and counts[name][1] == 0 for name in ("MUL_MAT", "FLASH_ATTN_EXT")), counts
