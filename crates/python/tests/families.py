"""Tiny random models of transformers' architectures."""

import pytest
import torch
import transformers

SMALL = {
    "vocab_size": 99,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = SMALL | {"num_key_value_heads": 2, "head_dim": 16}
DECODERS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 6},
    "gemma2": GROUPED | {"sliding_window": 6, "attn_logit_softcapping": 0.5},
    "gpt_oss": GROUPED | {"sliding_window": 6, "num_local_experts": 2, "num_experts_per_tok": 1},
    "gpt2": SMALL,
    # It extends its mask, and counts on that being of floats.
    "deepseek_v4": GROUPED | {"moe_intermediate_size": 16},
}
IS_OLDEST = transformers.__version__ == "5.0.0"
CACHE = "past_key_values" if IS_OLDEST else "cache"


def configuration(family, settings):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {family}")
    torch.manual_seed(1)
    return transformers.AutoConfig.for_model(family, **settings)


def eager(family, settings, kind=transformers.AutoModelForCausalLM):
    model = kind.from_config(configuration(family, settings), attn_implementation="eager").eval()
    for name, bias in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(bias, std=0.1)
    return model


def batch(padding, tokens=20):
    ids = torch.randint(3, 99, (2, tokens))
    keep = torch.ones_like(ids)
    keep[1, padding] = 0
    return {"input_ids": ids, "attention_mask": keep}


def generate(model, inputs, **settings):
    settings = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True} | settings
    return model.generate(**inputs, **settings)


def assert_close(got, want):
    torch.testing.assert_close(got, want, atol=2e-4, rtol=1e-4)
