"""A tiny random model of each of llama.cpp's architectures, with and without the plug-in."""

from concurrent.futures import ThreadPoolExecutor

import gguf
from builds import linked
from running import execute, logits, quantize, typical_error

TOKENS = [(37 * i) % 101 for i in range(40)]
# Both sides round activations to 8 bits, each in its own way.
TOLERANCE = 2e-3


def compare(model):
    """None if llama.cpp alone cannot run the model. Otherwise the error, and the operations that we took."""
    build, narrow = linked(), model.with_suffix(".narrow")
    for file_type in (gguf.LlamaFileType.MOSTLY_Q4_K_M, gguf.LlamaFileType.MOSTLY_F16):
        try:
            want = logits(build, quantize(build, model, narrow, file_type), TOKENS, decode=4, threads=1)
        except RuntimeError:
            continue
        got = logits(build, narrow, TOKENS, build.plugin, decode=4, threads=1)
        return typical_error(got.logits, want.logits), sum(taken for taken, _ in got.tallies.values())
    return None


def test_every_architecture_agrees(tmp_path):
    build = linked()
    execute([build.tool("test-llama-archs"), "--seed", "1", "--out", tmp_path])
    assert build.plugin.exists() and build.program("logits").exists()
    models = sorted(tmp_path.glob("*.gguf"))
    with ThreadPoolExecutor(2) as pool:
        results = dict(zip((model.stem for model in models), pool.map(compare, models), strict=True))
    compared = {name: result for name, result in results.items() if result}
    architectures = {name.rsplit("-", 1)[0] for name in compared}
    print(f"{len(compared)} models of {len(architectures)} architectures were compared.")
    print(f"The largest error is {max((error, name) for name, (error, _) in compared.items())}.")
    print(f"llama.cpp alone gives no logits for {sorted(set(results) - set(compared))}.")
    assert {name: it for name, it in compared.items() if not (it[0] < TOLERANCE and it[1] > 0)} == {}
    assert len(architectures) > 100
