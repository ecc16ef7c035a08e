import json
from pathlib import Path

import pytest
import torch

import tilewise
from tilewise.transformers import load_gguf

REFERENCE = Path(__file__).parents[2] / "cli/tests/binary/reference"
LLAMA = REFERENCE / "llama3_96_q4_k_m.gguf"


def test_a_file_stays_in_blocks_and_gives_the_logits_of_llama_cpp():
    case, model = json.loads(LLAMA.with_suffix(".json").read_text()), load_gguf(LLAMA)
    ids = torch.tensor([case["prompt_ids"]])
    want, (exact, rounded) = torch.tensor(case["logits"]), (run["tolerance"] for run in case["runs"])

    def error(model):
        return (model(ids).logits[0, -1] - want).abs().max()

    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    assert all(isinstance(layer, tilewise.nn.Linear) and "weights=Q" in repr(layer) for layer in layers)
    assert error(model) < rounded
    for layer in layers:
        layer.weight = torch.nn.Parameter(layer.weight.clone(), requires_grad=False)
    assert error(model) < exact


def test_what_cannot_be_loaded_is_refused_by_name(tmp_path):
    whole, path = LLAMA.read_bytes(), tmp_path / "model.gguf"
    for contents, cause in [
        ((REFERENCE / "qwen3_5_q8_0.gguf").read_bytes(), "qwen35"),
        (whole[:-100], "cut short|ends"),
        (whole.replace(b"rope.freq_base", b"rope.freq_bias"), "rope.freq_bias"),
        (whole.replace(b"rope_freqs.weight", b"rope_other.weight"), "rope_other.weight"),
        (whole.replace(b"blk.0.ffn_up", b"blk.0.ffn_on"), "blk.0.ffn_up.weight is not in the file"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=cause):
            load_gguf(path)
