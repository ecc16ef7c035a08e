import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import tilewise
from tilewise.torch import scaled_dot_product_attention as ours

torch.manual_seed(1)


def theirs(*tensors, attn_mask=None, **options):
    wide = (
        attn_mask.double() if type(attn_mask) is torch.Tensor and attn_mask.is_floating_point() else attn_mask
    )
    return functional.scaled_dot_product_attention(*(t.double() for t in tensors), wide, **options)


def check(*tensors, atol=1e-5, **options):
    got = ours(*tensors, **options)
    assert got.dtype == tensors[0].dtype
    torch.testing.assert_close(got.double(), theirs(*tensors, **options), atol=atol, rtol=0)


def tensors(q, k=None, v=None, queries=7, keys=70):
    k = q if k is None else k
    return (
        torch.randn(*q, queries, 20),
        torch.randn(*k, keys, 20),
        torch.randn(*(k if v is None else v), keys, 12),
    )


@pytest.mark.parametrize(
    "axes",
    [[()], [(3,)], [(2, 3)], [(2, 4, 3)], [(2, 1, 3, 2)], [(0, 3)], [(2, 3), (1, 3)], [(2, 3), (2, 1)]]
    + [[(2, 1), (2, 3)], [(2, 3), ()], [(3,), (2, 3), (2, 1)], [(1, 2, 3), (4, 1, 3)]],
)
@pytest.mark.parametrize("is_causal", [False, True])
def test_batch_axes_broadcast(axes, is_causal):
    check(*tensors(*axes), is_causal=is_causal)


@pytest.mark.parametrize(
    "axes", [[(2, 6), (2, 2)], [(6,), (3,)], [(2, 6), (2, 2), (2, 3)], [(3, 2, 4), (3, 1, 2)]]
)
def test_grouped_heads(axes):
    check(*tensors(*axes), enable_gqa=True, scale=0.3)
    with pytest.raises(ValueError, match="enable_gqa=False"):
        ours(*tensors(*axes))


@pytest.mark.parametrize("shape", [(7, 70), (1, 70), (7, 1), (3, 7, 70), (2, 1, 1, 70), (2, 3, 7, 70)])
@pytest.mark.parametrize("batch", [(2, 3), (4, 2, 3)])
def test_masks_broadcast(shape, batch):
    for mask in (
        torch.randn(shape),
        torch.randn(shape) > 0,
        torch.randn(shape[::-1]).permute(*range(len(shape))[::-1]),
    ):
        check(*tensors(batch), attn_mask=mask)


def test_causal_starts_at_the_first_key_unless_a_bias_says_otherwise():
    check(*tensors((1, 2), queries=90), is_causal=True)
    for bias in (causal_lower_right, causal_upper_left):
        check(*tensors((1, 2)), attn_mask=bias(7, 70))


@pytest.mark.parametrize(("dtype", "atol"), [(torch.float16, 1e-3), (torch.bfloat16, 8e-3)])
def test_narrow_types(dtype, atol):
    check(*(t.to(dtype) for t in tensors((2, 3))), attn_mask=torch.randn(7, 70).to(dtype), atol=atol)
    with torch.autocast("cpu", dtype):
        assert ours(*tensors((2, 3))).dtype == dtype


def test_any_strides_and_pytorchs_layout():
    fused = torch.randn(2, 33, 3, 4, 32)
    for q, k, v in (fused.permute(2, 0, 3, 1, 4), fused.permute(2, 0, 3, 1, 4).contiguous()):
        check(q, k, v)
        assert ours(q, k, v).stride() == functional.scaled_dot_product_attention(q, k, v).stride()
    check(q[..., ::2], k.mT.contiguous().mT[..., ::2], v[:, :, :1].expand_as(v))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (1, 0, 2, 3), (0, 1, 3, 2)])
def test_the_result_has_pytorchs_strides(order):
    shape = (2, 4, 5, 8)
    q = torch.randn([shape[axis] for axis in order]).permute([order.index(axis) for axis in range(4)])
    k = torch.randn(2, 4, 7, 8)
    for arguments in [
        (q, k, k),
        (q, k, k[..., :6]),
        (q, k.mT.contiguous().mT, k),
        (q, k[:1], k[:1]),
        (q[None], k[None], k[None]),
        *((q, k, k, torch.randn(mask)) for mask in [(5, 7), (4, 5, 7), (2, 1, 5, 7)]),
    ]:
        want = functional.scaled_dot_product_attention(*arguments)
        torch.testing.assert_close(ours(*arguments), want)
        assert ours(*arguments).stride() == want.stride()


def test_a_derivative_is_an_error_and_never_zero():
    q, k, v = tensors((2, 3))
    for call in (ours, lambda *arrays: tilewise.attention(*(array.transpose(1, 2) for array in arrays))):
        with pytest.raises(ValueError, match="key has a tangent"):
            torch.func.jvp(lambda key, call=call: call(q, key, v), (k,), (k,))
        with forward_ad.dual_level(), pytest.raises(ValueError, match="value has a tangent"):
            call(q, k, forward_ad.make_dual(v, v))
        with pytest.raises(ValueError, match="query needs a gradient"):
            torch.func.grad(lambda query, call=call: call(query, k, v).sum())(q)
    if hasattr(torch.jit, "trace"):
        with pytest.raises(ValueError, match="traced"):
            torch.jit.trace(lambda x: tilewise.attention(x, x, x), k)

    class Layer(torch.nn.Module):
        def forward(self, x):
            return ours(x, x, x) + x

    exported = torch.export.export(Layer(), (k,)).module()
    assert torch.equal(exported(k), Layer()(k))
    with pytest.raises(ValueError, match="needs a gradient"):
        exported(k.clone().requires_grad_()).sum().backward()
    with pytest.raises(ValueError, match="has a tangent"):
        torch.func.jvp(exported, (k,), (k,))
    with pytest.raises(Exception, match="needs a gradient"):
        torch.compile(Layer(), backend="aot_eager")(k.clone().requires_grad_()).sum().backward()


def test_what_is_not_offered_is_refused_by_name():
    q, k, v = tensors((2, 3))
    for call, cause in [
        (lambda: ours(q, k, v, dropout_p=0.1), "dropout"),
        (lambda: ours(q, k.clone().requires_grad_(), v), "key needs a gradient"),
        (lambda: ours(q.to("meta"), k, v), "query is on meta"),
        (lambda: ours(q.double(), k.double(), v.double()), "float64"),
        (lambda: ours(q, k.half(), v), "one type"),
        (lambda: ours(q, k, v, torch.ones(7, 71)), "attn_mask has shape"),
        (lambda: ours(q, k, v, torch.ones(7, 70, dtype=torch.int64)), "int64"),
        (lambda: ours(q, k, v[:, :, :9]), "values"),
        (lambda: ours(q, k[:, :2], v[:, :2], enable_gqa=True), "do not divide"),
        (lambda: ours(q[0, 0, 0], k, v), "axis"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
    with torch.no_grad():
        check(q.requires_grad_(), k, v)


def test_it_is_a_sound_operator_and_compiles_whole():
    for order in range(3):
        q, k, _ = tensors((2, 3))
        q = q.transpose(0, 2).contiguous().transpose(0, 2)
        arguments = (q, k, k, torch.randn(70) > 0, torch.randn(3), 2, 0.5, 9.0, order)
        torch.library.opcheck(torch.ops.tilewise.attention.default, arguments)

    def layer(q, k, v):
        return ours(q * 2, k, v, is_causal=True, enable_gqa=True) + 1

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for queries in (7, 9):
        inputs = tensors((2, 6), (2, 3), queries=queries)
        assert torch.equal(compiled(*inputs), layer(*inputs))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_it_runs_on_torchs_own_threads(run_python):
    program = """
import os, torch, tilewise.torch
x = torch.randn(1, 8, 1024, 64)
def busy():
    times = (open(f"/proc/self/task/{task}/schedstat").read().split()[0] for task in os.listdir("/proc/self/task"))
    return dict(zip(os.listdir("/proc/self/task"), times))
for threads in (1, 3):
    torch.set_num_threads(threads)
    x.exp()
    before = busy()
    tilewise.torch.scaled_dot_product_attention(x, x, x)
    print(sum(before.get(task) != time for task, time in busy().items()), len(busy()) - len(before))
"""
    assert run_python("-c", program).split() == ["1", "0", "3", "0"]


@pytest.mark.skipif(sys.platform == "win32", reason="it forks")
@pytest.mark.parametrize("in_parent", ["attend()", "x.exp()"])
def test_it_works_in_a_fork(run_python, in_parent):
    program = f"""
import multiprocessing, torch
torch.set_num_threads(2)
x = torch.ones(1, 8, 512, 64)
def attend():
    import tilewise
    on_arrays = tilewise.attention(*[x.numpy()] * 3)
    return on_arrays.mean(), tilewise.torch.scaled_dot_product_attention(x, x, x).numpy().mean()
{in_parent}
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(*pool.apply_async(attend).get(60))
"""
    assert run_python("-c", program) == "1.0 1.0"
