"""Our Python package. The cost of its calls stays on its clock."""

from collections.abc import Callable
from functools import partial

import tilewise
import torch
from tilewise.torch import scaled_dot_product_attention

from ..worker import Variant, Variants, attention_inputs
from ..workloads import Workload
from . import pytorch


def prepare(workload: Workload) -> Variants:
    torch.set_num_threads(workload.threads)
    torch.set_grad_enabled(False)
    if workload.op == "cache":
        return {"f16": partial(cached, workload)}
    if workload.soft_cap:
        return {"f32": partial(capped, workload)}
    return {
        dtype: partial(pytorch.attention, workload, dtype, False, scaled_dot_product_attention)
        for dtype in (["f32", "bf16", "f16"] if workload.suite == "decode" else ["f32", "bf16"])
    }


def token_major(workload: Workload) -> list[torch.Tensor]:
    return [torch.from_numpy(array).clone().transpose(1, 2) for array in attention_inputs(workload)]


def variant(call: Callable[[int], torch.Tensor]) -> Variant:
    return Variant(call, lambda result: result.transpose(1, 2).numpy())


def capped(workload: Workload) -> Variant:
    """PyTorch's signature has no soft cap."""
    q, k, v = token_major(workload)
    window = (workload.window - 1, 0)
    return variant(lambda _: tilewise.attention(q, k, v, window=window, soft_cap=workload.soft_cap))


def cached(workload: Workload) -> Variant:
    """Each copy of the inputs is a layer."""
    q, k, v = token_major(workload)
    cache = tilewise.KvCache(workload.copies, *k.shape[2:])
    sequences = [cache.create() for _ in k]
    for sequence, keys, values in zip(sequences, k, v, strict=True):
        for layer in range(workload.copies):
            cache.append(sequence, layer, keys, values)
    return variant(lambda layer: cache.attention(sequences, layer, q, causal=workload.causal))
