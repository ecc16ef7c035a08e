"""Every text architecture of transformers that can be made tiny by the usual settings."""

import copy

import pytest
import torch
import transformers
from families import GROUPED, IS_OLDEST, batch, generate
from transformers.models.auto import modeling_auto

import tilewise

TINY = GROUPED | {
    "initializer_range": 0.1,
    "num_key_value_heads": 4,
    "d_model": 64,
    "ffn_dim": 64,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "num_experts": 8,
    "num_local_experts": 8,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "sliding_window": 8,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "rotary_dim": 8,
    "is_decoder": True,
}
MOST_PARAMETERS = 20_000_000
KINDS = {
    transformers.AutoModelForCausalLM: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    transformers.AutoModelForMaskedLM: modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
}


def tiny_model(kind, family):
    usual = transformers.AutoConfig.for_model(family)
    settings = {
        name: value for name, value in TINY.items() if name in vars(usual) or name in usual.attribute_map
    }
    if kind is transformers.AutoModelForMaskedLM:
        settings.pop("is_decoder", None)
    config = transformers.AutoConfig.for_model(family, **settings)
    with torch.device("meta"):
        if kind.from_config(copy.deepcopy(config)).num_parameters() > MOST_PARAMETERS:
            raise MemoryError
    torch.manual_seed(1)
    return kind.from_config(config, attn_implementation="eager").eval()


@torch.no_grad()
def logits(kind, model):
    torch.manual_seed(2)
    if kind is transformers.AutoModelForCausalLM:
        return torch.stack(generate(model, batch(slice(3), 12), max_new_tokens=3, min_new_tokens=3).logits)
    inputs = batch(slice(9, None), 12)
    return model(**inputs).logits[inputs["attention_mask"].bool()]


@pytest.mark.skipif(IS_OLDEST, reason="some of its models take minutes")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_each_architecture_matches_eager(kind):
    matched, failures = [], {}
    for family in KINDS[kind]:
        try:
            model = tiny_model(kind, family)
            want = logits(kind, model)
        except Exception:
            continue
        try:
            tilewise.optimize(model)
            torch.testing.assert_close(
                logits(kind, model), want, atol=1e-4 * float(want.abs().max()), rtol=0, equal_nan=True
            )
            matched.append(family)
        except Exception as error:
            failures[family] = repr(error)[:200]
    print(f"{len(matched)} of {len(KINDS[kind])} architectures match. The others do not run at this size.")
    assert not failures, "\n".join(f"{family}: {error}" for family, error in failures.items())
    assert len(matched) > len(KINDS[kind]) / 2
