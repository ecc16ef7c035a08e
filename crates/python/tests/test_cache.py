import copy
import pickle

import pytest
import torch
from families import CACHE, DECODERS, GROUPED, IS_OLDEST, assert_close, batch, eager, generate

import tilewise
from tilewise.transformers import Cache


def pair(family, settings=None):
    stock = eager(family, settings or DECODERS[family])
    ours = copy.deepcopy(stock)
    tilewise.optimize(ours)
    return stock, ours


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("beams", [1, 3])
def test_generation_matches_with_padding_beams_and_windows_that_drop_pages(family, beams):
    (stock, ours), inputs = pair(family), batch(slice(7), tokens=125)
    settings = {"num_beams": beams, "max_new_tokens": 8, "min_new_tokens": 8}
    want = generate(stock, inputs, **settings)
    for model, cache in [(ours, None), (ours, Cache(ours.config)), (stock, Cache(stock.config))]:
        got = generate(model, inputs, **settings, **({} if cache is None else {CACHE: cache}))
        assert_close(got.logits, want.logits)
        assert all(type(layer).__module__.startswith("tilewise") for layer in got.past_key_values.layers)


def test_our_attention_reads_the_pages_in_place(monkeypatch):
    _, ours = pair("gemma2")
    monkeypatch.delattr("tilewise.transformers._pages.Pages.export")
    assert len(generate(ours, batch(slice(7), tokens=125), num_beams=2).logits) == 5


@pytest.mark.parametrize("family", ["llama"] if IS_OLDEST else ["llama", "mistral"])
def test_speculation_crops_it(family):
    stock, ours = pair(family)
    inputs = {"input_ids": torch.randint(3, 9, (1, 90))}
    want = stock.generate(**inputs, max_new_tokens=50)
    for settings in [
        {"prompt_lookup_num_tokens": 4},
        {"assistant_model": pair(family, DECODERS[family] | {"num_hidden_layers": 1})[1]},
    ]:
        assert torch.equal(ours.generate(**inputs, max_new_tokens=50, **settings), want)


@pytest.mark.parametrize("family", ["llama", "mistral"])
@torch.no_grad()
def test_copies_are_independent_and_chunks_match(family):
    (stock, ours), ids = pair(family), torch.randint(3, 99, (2, 150))
    want, cache = stock(ids).logits, Cache(ours.config)
    ours(ids[:, :140], **{CACHE: cache})
    held = cache.layers[0].keys
    before = copy.deepcopy(cache).layers[0].keys.clone()
    for each in [copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), cache]:
        assert_close(ours(ids[:, 140:], **{CACHE: each}).logits, want[:, 140:])
        each.crop(-4)
        each.batch_repeat_interleave(2)
        each.batch_select_indices(torch.tensor([3, 0]))
        assert_close(ours(ids[[1, 0], 146:147], **{CACHE: each}).logits, want[[1, 0], 146:147])
    assert torch.equal(held, before)
    with pytest.raises(ValueError, match="in place"):
        held.zero_()
    cache.reset()
    assert_close(ours(ids[:1, :9], **{CACHE: cache}).logits, want[:1, :9])


@torch.no_grad()
def test_assigned_keys_and_values_are_obeyed():
    (stock, ours), ids = pair("llama"), torch.randint(3, 99, (1, 20))
    cache = Cache(ours.config)
    ours(ids, **{CACHE: cache})
    for layer in cache.layers:
        layer.keys = layer.keys[:, :, :12]
        layer.values = layer.values[:, :, :12]
    assert_close(ours(ids[:, 12:], **{CACHE: cache}).logits, stock(ids).logits[:, 12:])


@torch.no_grad()
def test_narrow_storage_costs_accuracy_in_proportion():
    (stock, ours), ids = pair("llama", GROUPED | {"initializer_range": 0.05}), torch.randint(3, 99, (1, 200))
    want, errors = stock(ids).logits, []
    for storage in ("f16", "int8", "int4"):
        got = ours(ids, **{CACHE: Cache(ours.config, storage=storage)}).logits
        errors.append(float((got - want).norm() / want.norm()))
    assert 0 < errors[0] < 1e-3 < errors[1] < 0.02 < errors[2] < 0.2
    with pytest.raises(ValueError, match="'int3'"):
        Cache(ours.config, storage="int3")
