"""PyTorch's kernels."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

from ..worker import Variant, Variants, attention_inputs, read_input, visible
from ..workloads import Workload

TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "i8": torch.int8}


def variant(call: Callable[[int], torch.Tensor]) -> Variant:
    return Variant(call, lambda result: result.float().numpy())


def tensor(workload: Workload, name: str, *shape: int) -> torch.Tensor:
    """Cloned, so that it has PyTorch's alignment."""
    return torch.from_numpy(read_input(workload, name, *shape)).clone()


def prepare(workload: Workload) -> Variants:
    torch.set_num_threads(workload.threads)
    torch.set_grad_enabled(False)
    if workload.suite == "maths":
        return {"default": partial(maths, workload)}
    if workload.suite == "reduce":
        sums_of_bytes = workload.op == "sum" and workload.dtype == "i8"
        return {"default": partial(reduce, workload, {"dtype": torch.int32} if sums_of_bytes else {})}
    if workload.suite == "gemm":
        variants: Variants = {
            dtype: partial(gemm, workload, dtype) for dtype in dict.fromkeys(["f32", workload.dtype])
        }
        return variants | ({"f32 prepacked": partial(packed_gemm, workload)} if workload.prepacked else {})
    if workload.soft_cap:
        return {"f32 in blocks": partial(capped_attention, workload)}
    dtypes, folds = (
        (["f32", "bf16", "f16"], [False, True]) if workload.suite == "decode" else (["f32", "bf16"], [False])
    )
    return {
        f"{dtype}{' folded' * folded}": partial(attention, workload, dtype, folded)
        for dtype in dtypes
        for folded in folds
    }


def attention(
    workload: Workload,
    dtype: str,
    folded: bool,
    attend: Callable[..., torch.Tensor] = functional.scaled_dot_product_attention,
) -> Variant:
    batch, heads, kv_heads, queries, keys, dim = workload.shape
    q, k, v = (torch.from_numpy(array).to(TYPES[dtype], copy=True) for array in attention_inputs(workload))
    copies = [(k.clone(), v.clone()) for _ in range(workload.copies)]
    square = workload.causal and queries == keys and not folded
    mask = (
        torch.where(torch.from_numpy(visible(workload)), 0.0, -torch.inf).to(q.dtype)
        if workload.causal and not square
        else None
    )
    if folded:
        q = q.reshape(batch, kv_heads, -1, dim)
        mask = None if mask is None else mask.repeat(heads // kv_heads, 1)
    return variant(lambda copy: attend(q, *copies[copy], mask, is_causal=square, enable_gqa=not folded))


def capped_attention(workload: Workload, block: int = 128) -> Variant:
    """SDPA has no soft cap, so this takes blocks of queries against just the keys that they see."""
    batch, _, kv_heads, queries, keys, dim = workload.shape
    q, k, v = (torch.from_numpy(array).clone() for array in attention_inputs(workload))
    q, bias = (
        q.view(batch, kv_heads, -1, queries, dim),
        torch.where(torch.from_numpy(visible(workload)), 0.0, -torch.inf),
    )
    out = torch.empty_like(q)

    def call(_: int) -> torch.Tensor:
        for first in range(0, queries, block):
            rows, position = slice(first, first + block), first + keys - queries
            seen = slice(max(0, position - workload.window + 1), position + block)
            part = q[..., rows, :] * (dim**-0.5 / workload.soft_cap)
            scores = (part.flatten(2, 3) @ k[:, :, seen].mT).tanh_().unflatten(2, part.shape[2:4])
            weights = torch.add(bias[rows, seen], scores, alpha=workload.soft_cap).softmax(-1)
            out[..., rows, :] = (weights.flatten(2, 3) @ v[:, :, seen]).view(part.shape)
        return out

    return variant(call)


def gemm(workload: Workload, dtype: str) -> Variant:
    m, n, k = workload.shape
    a, out = tensor(workload, "a", m, k).to(TYPES[dtype]), torch.empty(m, n, dtype=TYPES[dtype])
    copies = [tensor(workload, "b", n, k).to(TYPES[dtype]).T for _ in range(workload.copies)]
    return variant(lambda copy: torch.mm(a, copies[copy], out=out))


def packed_gemm(workload: Workload) -> Variant:
    m, n, k = workload.shape
    a, b = tensor(workload, "a", m, k), tensor(workload, "b", n, k)
    copies = [torch.ops.mkl._mkl_reorder_linear_weight(b, m) for _ in range(workload.copies)]
    return variant(lambda copy: torch.ops.mkl._mkl_linear(a, copies[copy], b, None, m))


def maths(workload: Workload) -> Variant:
    x, width = tensor(workload, "x", *workload.shape), workload.shape[1]
    weight, bias, out = (
        tensor(workload, "weight", width),
        tensor(workload, "bias", width),
        torch.empty_like(x),
    )
    composite: dict[str, Callable[[int], torch.Tensor]] = {
        "gelu": lambda _: functional.gelu(x),
        "gelu_tanh": lambda _: functional.gelu(x, approximate="tanh"),
        "swish": lambda _: functional.silu(x),
        "softmax": lambda _: torch.softmax(x, -1, out=out),
        "layer_norm": lambda _: torch.layer_norm(x, (width,), weight, bias, 1e-5),
        "rms_norm": lambda _: torch.rms_norm(x, (width,), weight, 1e-5),
    }
    if workload.op in composite:
        return variant(composite[workload.op])
    function = getattr(torch, workload.op)
    return variant(lambda _: function(x, out=out))


def reduce(workload: Workload, options: dict[str, torch.dtype]) -> Variant:
    x = tensor(workload, "x", *workload.shape).to(TYPES[workload.dtype])
    copies, function = (
        [x.clone() for _ in range(workload.copies)],
        getattr(torch, {"max": "amax"}.get(workload.op, workload.op)),
    )
    return variant(lambda copy: function(copies[copy], workload.axis, **options))
