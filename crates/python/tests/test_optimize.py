import copy
import weakref

import pytest
import torch
import transformers
from families import DECODERS, GROUPED, IS_OLDEST, SMALL, assert_close, batch, eager, generate

import tilewise

EXPERTS = GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILIES = DECODERS | {
    "qwen3_moe": EXPERTS,
    "phimoe": GROUPED | {"num_local_experts": 4},
    "gemma3_text": GROUPED | {"sliding_window": 6},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"]},
    # These have attention or linear layers of their own, or read their layers' weights.
    "bloom": SMALL,
    "falcon": SMALL,
    "mamba": SMALL,
}


def optimized(model, **options):
    model = copy.deepcopy(model)
    return model, tilewise.optimize(model, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_decoder_changes_only_by_rounding(family):
    stock, inputs = eager(family, FAMILIES[family]), batch(slice(7))
    ours, report = optimized(stock)
    assert report.replaced
    keeps_its_attention = family in ("bloom", "mamba") or (IS_OLDEST and family == "falcon")
    assert ("" in report.left) == keeps_its_attention
    assert any("experts" in what for what in report.replaced.values()) >= (family in ("qwen3_moe", "gpt_oss"))
    assert_close(generate(ours, inputs).logits, generate(stock, inputs).logits)


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_an_encoder_and_decoder_searches_the_same_beams(family):
    sizes = {"vocab_size": 99, "d_model": 32, "decoder_start_token_id": 0}
    sizes |= {"decoder_layers": 2, "encoder_layers": 2} if family == "bart" else {"d_ff": 32, "num_layers": 2}
    stock, inputs = eager(family, sizes, transformers.AutoModelForSeq2SeqLM), batch(slice(13, None))
    want, got = (generate(model, inputs, num_beams=3) for model in (stock, optimized(stock)[0]))
    assert_close(got.logits, want.logits)


def test_quantising_frees_the_originals_and_keeps_tied_weights_shared(capsys, tmp_path):
    settings = EXPERTS | {"hidden_size": 256, "tie_word_embeddings": True, "initializer_range": 0.02}
    model, ids = eager("qwen3_moe", settings), batch(slice(0))["input_ids"]
    original = weakref.ref(model.model.layers[0].self_attn.q_proj.weight)
    report = tilewise.optimize(model, weights="q4_k", skip=["*.1.self_attn.v_proj"])
    assert "100%" in capsys.readouterr().err and original() is None
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert report.replaced["lm_head"].startswith("linear layer in Q8_0, since")
    assert report.replaced["model.layers.0.self_attn.q_proj"] == "linear layer in Q4_K"
    assert "Q4_0, since" in report.replaced["model.layers.0.self_attn.o_proj"]
    assert report.left == {"model.layers.1.self_attn.v_proj": "skip names it"}
    assert report.bytes_after < report.bytes_before / 5 and len(str(report).splitlines()) < 9

    # The saved weights are the quantised ones, so only the rounding of activations differs.
    model.save_pretrained(tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(saved.lm_head.weight, model.lm_head.weight)
    want = saved(ids).logits
    assert (model(ids).logits - want).norm() < 0.03 * want.norm()


def test_a_copy_or_a_pickle_in_another_process_gives_the_same_bits(run_python, tmp_path):
    model, _ = optimized(eager("gpt2", SMALL), weights="q8_0", progress=False)
    ids = torch.tensor([[5, 6, 7]])
    want, other = model(ids).logits, copy.deepcopy(model)
    assert torch.equal(other(ids).logits, want) and other.lm_head.weight is other.transformer.wte.weight
    assert tilewise.optimize(other).bytes_before == 0 and torch.equal(other.to("cpu")(ids).logits, want)
    torch.save((model, ids, want), tmp_path / "model.pt")
    program = """
import sys, torch
model, ids, want = torch.load(sys.argv[1], weights_only=False)
print(torch.equal(model(ids).logits, want))
"""
    assert run_python("-c", program, tmp_path / "model.pt") == "True"


def test_any_module_keeps_its_hooks_and_what_cannot_be_packed_is_reported():
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layers = [torch.nn.Linear(32, 32) for _ in range(3)]
    torch.nn.utils.parametrizations.weight_norm(layers[1])
    layers[0].register_forward_hook(lambda module, inputs, out: out + 1)
    layers[2].weight.data[0, 0] = 1e30
    model = torch.nn.Sequential(
        *layers[:2], Doubled(32, 32), torch.nn.TransformerEncoderLayer(32, 2, 32), layers[2]
    )
    x = torch.randn(3, 1, 32)
    want = model.eval()[:4](x)
    report = tilewise.optimize(model, weights="q8_0", progress=False)
    assert list(report.replaced) == ["0"] and isinstance(model[0], tilewise.nn.Linear)
    for name, cause in [("1", "ordinary"), ("2", "Doubled"), ("3.linear1", "fused"), ("4", "magnitude")]:
        assert cause in report.left[name]
    torch.testing.assert_close(model[:4](x), want, atol=0.03, rtol=0)


def test_parameters_in_a_mapped_file_may_be_unaligned_and_are_copied_out():
    layer, x = torch.nn.Linear(8, 4), torch.randn(3, 8)
    want, file = layer(x), bytearray(1 + 4 * 36)
    for parameter, offset in [(layer.weight, 1), (layer.bias, 129)]:
        mapped = torch.frombuffer(file, dtype=torch.float32, count=parameter.numel(), offset=offset)
        parameter.data = mapped.view_as(parameter).copy_(parameter.data)
    assert not tilewise.optimize(layer).left
    file[:] = bytes(len(file))
    torch.testing.assert_close(layer(x), want)


def test_its_type_and_its_attention_can_still_be_changed():
    stock, inputs = eager("llama", GROUPED | {"tie_word_embeddings": True}), batch(slice(0))
    model, _ = optimized(stock)
    want = stock(**inputs, output_attentions=True)
    with pytest.raises(ValueError, match="output_attentions"):
        model(**inputs, output_attentions=True)
    model.set_attn_implementation("eager")
    assert_close(model(**inputs, output_attentions=True).attentions, want.attentions)
    got = model.to(torch.float16)(**inputs).logits
    assert got.dtype == torch.float16 and (got - want.logits).norm() < 0.01 * want.logits.norm()
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_bad_arguments_change_nothing_and_training_is_refused():
    model, inputs = eager("llama", GROUPED), batch(slice(0))
    for options, cause in [({"weights": "q5"}, "'q5'"), ({"skip": ["head"]}, "'head'")]:
        with pytest.raises(ValueError, match=cause):
            tilewise.optimize(model, **options)
    assert type(model.lm_head) is torch.nn.Linear and model.lm_head.weight.requires_grad
    tilewise.optimize(model)
    with pytest.raises(ValueError, match="cannot be trained"):
        model.train()(**inputs)


@pytest.mark.skipif(IS_OLDEST, reason="PyTorch 2.6 cannot compile these models with any attention")
@torch.no_grad()
def test_an_optimized_model_compiles_whole():
    model, _ = optimized(eager("qwen3_moe", EXPERTS | {"tie_word_embeddings": True}))
    inputs = batch(slice(7)) | {"use_cache": False}
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(compiled(**inputs).logits, model(**inputs).logits)
