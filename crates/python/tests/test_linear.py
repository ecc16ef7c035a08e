import copy
import pickle
from importlib.metadata import version

import numpy as np
import pytest
import torch
from torch.nn import functional

import tilewise

# The error of a product with Gaussian weights, over its size.
ERRORS = {None: 1e-6, "q8_0": 0.01, "q4_0": 0.095, "q4_k": 0.08}


def error(got, want):
    return float(np.linalg.norm(np.float64(got) - want) / np.linalg.norm(want))


@pytest.mark.parametrize("weights", ERRORS)
def test_a_layer_on_arrays_has_its_formats_error_and_the_same_bits_for_any_batch(weights):
    random = np.random.default_rng(1)
    weight, bias, x = (random.standard_normal(shape, np.float32) for shape in [(70, 512), 70, (3, 11, 512)])
    layer = tilewise.Linear(weight, bias, weights=weights)
    got = layer(x)
    assert got.dtype == np.float32 and error(got, np.float64(x) @ weight.T + bias) < ERRORS[weights]
    assert np.array_equal(layer(x[1, 4]), got[1, 4]) and np.array_equal(layer(x[:, ::5]), got[:, ::5])
    assert np.array_equal(pickle.loads(pickle.dumps(layer))(x), got)
    weight[:] = bias[:] = 0
    assert np.array_equal(layer(x), got) and layer(x[:0]).shape == (0, 11, 70)


def test_a_layer_on_arrays_needs_no_torch(run_python):
    program = """
import sys, numpy, tilewise
print(tilewise.Linear(numpy.ones((1, 3), "f"))(numpy.ones(3, "f"))[0], "torch" in sys.modules, tilewise.__version__)
"""
    assert run_python("-c", program) == f"3.0 False {version('tilewise')}"


@pytest.mark.parametrize("kind", [tilewise.Linear, tilewise.nn.Linear])
def test_bad_arguments_are_refused_by_name(kind):
    weight = torch.ones(4, 96)
    for call, cause in [
        (lambda: kind(weight[0]), "weight has shape"),
        (lambda: kind(weight.double()), "float64"),
        (lambda: kind(weight, torch.ones(1)), "bias has shape"),
        (lambda: kind(weight, weights="q3"), "'q3'"),
        (lambda: kind(weight, weights="q4_k"), "blocks of 256"),
        (lambda: kind(weight * torch.inf, weights="q8_0"), "magnitude"),
        (lambda: kind(weight)(torch.ones(2, 95)), "96 inputs"),
        (lambda: kind(weight)(torch.ones(2, 96).long()), "integers"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_packed_weight_reads_as_the_original_and_refuses_writes(dtype, mode):
    weight, x = torch.randn(40, 64).to(dtype), torch.randn(2, 5, 64).to(dtype)
    layer = tilewise.nn.Linear(weight)
    packed, ids = layer.weight, torch.tensor([[3, 39]])
    with mode():
        torch.testing.assert_close(layer(x), (x.double() @ weight.double().T).to(dtype))
        assert torch.equal(functional.linear(x, packed), layer(x)) and torch.equal(x @ packed.T, layer(x))
        for read in [
            lambda w: w + 0,
            lambda w: w.T.contiguous(),
            lambda w: w[3:9, ::2].reshape(-1),
            lambda w: w.double(),
            lambda w: w.data.float().T,
            lambda w: torch.cat(w.chunk(2)[::-1]),
            lambda w: functional.embedding(ids, w),
            lambda w: torch.tensor(w[1].tolist()),
        ]:
            assert torch.equal(read(packed), read(weight))
        for write in [lambda: packed.mul_(2), lambda: packed.data[0].zero_(), lambda: layer.double()]:
            with pytest.raises(ValueError, match="packed for inference"):
                write()
        assert torch.equal(packed, weight)


def test_narrow_storage_of_float32_weights_loses_nothing():
    weight, x = torch.randn(300, 64).bfloat16().float(), torch.randn(9, 64)
    layer = tilewise.nn.Linear(weight)
    assert "BF16" in repr(layer) and torch.equal(layer(x), tilewise.Linear(weight)(x))
    assert torch.equal(tilewise.nn.Linear(weight.bfloat16()).float()(x), layer(x))
    weight[-1, -1] = 1 + 2**-20
    assert torch.equal(tilewise.nn.Linear(weight).weight, weight)


@pytest.mark.parametrize("weights", [None, "q8_0"])
def test_copies_and_state_dicts_are_whole_and_independent(weights):
    layer, other = (tilewise.nn.Linear(torch.randn(8, 64), torch.randn(8), weights=weights) for _ in range(2))
    x = torch.randn(3, 64)
    want, copies = layer(x), [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    state = layer.state_dict()
    assert type(state["weight"]) is torch.Tensor and torch.equal(state["weight"], layer.weight)
    layer.load_state_dict(other.state_dict())
    assert error(layer(x), other(x).numpy()) < ERRORS[weights]
    for each in copies:
        assert torch.equal(each(x), want) and type(each.state_dict()["weight"]) is torch.Tensor
        assert isinstance(each.weight, torch.nn.Parameter)
    layer.weight = torch.nn.Parameter(torch.zeros(8, 64), requires_grad=False)
    assert torch.equal(layer(x), layer.bias.expand(3, 8))


def test_gradients_of_inputs_are_right_and_training_is_refused():
    weight, x = torch.randn(8, 64), torch.randn(3, 64, requires_grad=True)
    layer = tilewise.nn.Linear(weight)
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad, weight.sum(0).expand(3, 64))
    with pytest.raises(ValueError, match="cannot be trained"):
        layer.train()(x)
    with pytest.raises(ValueError, match="cannot be trained"):
        layer.eval().requires_grad_()(x)


@torch.no_grad()
def test_it_obeys_autocast_and_compiles_whole():
    layer = tilewise.nn.Linear(torch.randn(8, 64), torch.randn(8), weights="q8_0")
    with torch.autocast("cpu"):
        assert layer(torch.randn(3, 64)).dtype == torch.bfloat16
    compiled = torch.compile(lambda x: layer(x * 2) + 1, fullgraph=True, backend="aot_eager")
    for rows in (3, 5, 7):
        x = torch.randn(2, rows, 64)
        assert torch.equal(compiled(x), layer(x * 2) + 1)
    with torch.profiler.profile() as profile:
        compiled(x)
    assert any(event.name == "tilewise::linear" for event in profile.events())
    torch.library.opcheck(torch.ops.tilewise.linear.default, (layer.weight.handle, 8, x, layer.bias))
