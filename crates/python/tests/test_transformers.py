import copy

import pytest
import torch
import transformers
from families import DECODERS, GROUPED, IS_OLDEST, SMALL, batch, configuration

import tilewise

tilewise.transformers.register()

ENCODERS = {"bert": SMALL, "modernbert": SMALL | {"local_attention": 8}}


def pair(kind, family, settings):
    """The same weights, with eager attention and with ours."""
    if IS_OLDEST and family in ("modernbert", "t5"):
        pytest.skip(f"in this release of transformers, {family} takes no registered attention")
    config = configuration(family, settings)
    eager, ours = (
        kind.from_config(copy.deepcopy(config), attn_implementation=name).eval()
        for name in ("eager", "tilewise")
    )
    ours.load_state_dict(eager.state_dict())
    return eager, ours


@torch.no_grad()
def assert_same_outputs(models, inputs, kept):
    with torch.profiler.profile() as profile:
        want, got = (model(**inputs)[0][kept] for model in models)
    assert any(event.name == "tilewise::attention" for event in profile.events())
    torch.testing.assert_close(got, want, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("family", DECODERS)
@pytest.mark.parametrize("padding", [slice(0), slice(7)])
def test_decoders_match_eager_attention(family, padding):
    models, inputs = pair(transformers.AutoModelForCausalLM, family, DECODERS[family]), batch(padding)
    assert_same_outputs(models, inputs, inputs["attention_mask"].bool())
    for cache in ("dynamic", "static"):
        settings = {"max_new_tokens": 5, "cache_implementation": cache, "output_logits": True}
        want, got = (model.generate(**inputs, **settings, return_dict_in_generate=True) for model in models)
        torch.testing.assert_close(got.logits, want.logits, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ENCODERS)
@pytest.mark.parametrize("padding", [slice(0), slice(13, None)])
def test_encoders_match_eager_attention(family, padding):
    models, inputs = pair(transformers.AutoModel, family, ENCODERS[family]), batch(padding)
    assert_same_outputs(models, inputs, inputs["attention_mask"].bool())


@pytest.mark.parametrize("family", ["t5", "bart", "pegasus_x"])
def test_cross_attention_and_position_biases_match_eager_attention(family):
    sizes = {
        "vocab_size": 99,
        "d_model": 32,
        "use_cache": False,
        "decoder_layers": 1,
        "encoder_layers": 1,
    }
    models = pair(transformers.AutoModel, family, sizes)
    for padding in (slice(0), slice(13, None)):
        assert_same_outputs(models, batch(padding) | {"decoder_input_ids": torch.randint(3, 99, (2, 9))}, ...)


@pytest.mark.parametrize("kept", [1, 4])
@pytest.mark.parametrize("is_static", [False, True])
def test_a_model_that_drops_its_first_queries_matches_eager_attention(kept, is_static):
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    settings = GROUPED | layers | {"num_kv_shared_layers": 2, "global_head_dim": 16}
    models = pair(transformers.AutoModelForCausalLM, "gemma4_unified_text", settings)
    ids = torch.randint(3, 99, (2, 20))
    caches = (transformers.StaticCache(model.config, 32) if is_static else None for model in models)
    with torch.no_grad():
        want, got = (
            model(ids, cache=cache, logits_to_keep=kept).logits
            for model, cache in zip(models, caches, strict=True)
        )
    torch.testing.assert_close(got, want, atol=2e-4, rtol=1e-4)


@pytest.mark.skipif(IS_OLDEST, reason="PyTorch 2.6 cannot compile these models with any attention")
def test_a_model_compiles_whole():
    _, model = pair(transformers.AutoModelForCausalLM, "llama", GROUPED)
    inputs = batch(slice(7)) | {"use_cache": False}
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(**inputs).logits, model(**inputs).logits)


def test_what_would_be_wrong_is_refused():
    _, model = pair(transformers.AutoModelForCausalLM, "llama", GROUPED | {"attention_dropout": 0.1})
    with pytest.raises(ValueError, match="no_grad"):
        model(**batch(slice(0)))
    with torch.no_grad():
        with pytest.raises(ValueError, match="output_attentions"):
            model(**batch(slice(0)), output_attentions=True)
        with pytest.raises(ValueError, match="dropout"):
            model.train()(**batch(slice(0)))


@torch.no_grad()
def test_a_model_with_attention_of_its_own_never_gets_our_mask():
    (eager, ours), inputs = pair(transformers.AutoModelForCausalLM, "bloom", SMALL), batch(slice(7))
    if IS_OLDEST:
        # There it also makes its own mask.
        assert torch.equal(ours(**inputs).logits, eager(**inputs).logits)
    else:
        with pytest.raises(ValueError, match="attention of their own"):
            ours(**inputs)
