import json
from pathlib import Path

import gguf
import pytest
import torch
import transformers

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


def write_gguf(model, architecture, path, keys):
    """With llama.cpp's own writer and names, in f32."""
    config, writer = model.config, gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "key_length": config.head_dim,
        "layer_norm_rms_eps": config.rms_norm_eps,
    } | keys
    for key, value in keys.items():
        getattr(writer, f"add_{key}")(value)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        offset = config.model_type.startswith("gemma") and name.endswith("norm.weight")
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), (weight.detach() + offset).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
FAMILIES = {
    "gemma2": (
        gguf.MODEL_ARCH.GEMMA2,
        {"sliding_window": 5, "query_pre_attn_scalar": 16, "attn_logit_softcapping": 2.0},
        {"sliding_window": 5, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 30.0},
    ),
    "gemma3_text": (
        gguf.MODEL_ARCH.GEMMA3,
        {"sliding_window": 5, "query_pre_attn_scalar": 16},
        {"sliding_window": 5, "rope_freq_base": 1e6},
    ),
    "qwen2": (gguf.MODEL_ARCH.QWEN2, {}, {}),
    "qwen3": (
        gguf.MODEL_ARCH.QWEN3,
        {"rope_parameters": YARN},
        {
            "rope_freq_base": 100.0,
            "rope_scaling_type": gguf.RopeScalingType.YARN,
            "rope_scaling_factor": 4.0,
            "rope_scaling_orig_ctx_len": 16,
        },
    ),
}


@pytest.mark.parametrize("model_type", FAMILIES)
@torch.no_grad()
def test_a_family_gives_the_logits_of_the_model_that_was_converted(model_type, tmp_path):
    architecture, settings, keys = FAMILIES[model_type]
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 6}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    config = transformers.AutoConfig.for_model(
        model_type, max_position_embeddings=64, **sizes, **heads, **settings
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for weight in model.parameters():
        weight.add_(torch.randn_like(weight), alpha=0.2)
    write_gguf(model, architecture, tmp_path / "model.gguf", keys)
    ids = torch.randint(1, 50, (1, 40))
    got = load_gguf(tmp_path / "model.gguf")(ids).logits
    torch.testing.assert_close(got, model(ids).logits, atol=1e-4, rtol=0)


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
