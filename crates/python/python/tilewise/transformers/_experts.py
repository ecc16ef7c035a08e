"""A mixture of experts on packed weights, through transformers' interface for experts."""

from typing import Any

import torch
from torch import Tensor

from .. import _products
from .._dispatch import can_call_directly
from .._packed import PackedWeight


def weight_names(module: Any) -> tuple[str, ...]:
    """The first and second weights, if the module is experts that use the interface in a way that we know."""
    names = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"
    if not hasattr(type(module), "_apply_gate") or not hasattr(module, "is_transposed"):
        return ()
    if getattr(module, "has_post_expert_norm", False) or getattr(module, "_is_expert_parallel", False):
        return ()
    return names if all(name in module._parameters for name in names) else ()


def forward(module: Any, hidden_states: Tensor, *arguments: Any, **named: Any) -> Tensor:
    names = weight_names(module)
    weights = [module._parameters[name] for name in names]
    # Modules share their configuration, so those that were left come here too.
    if not weights or not all(isinstance(weight, PackedWeight) for weight in weights):
        out: Tensor = type(module).forward.__wrapped__(module, hidden_states, *arguments, **named)
        return out
    ids, shares = _ids_and_shares(*arguments, *named.values())
    first, second = weights
    rows = _multiply(_products.routed, _products.routed_operator, first, hidden_states, ids)
    if module.has_bias:
        rows += getattr(module, f"{names[0]}_bias")[ids.flatten().sort().values]
    rows = module._apply_gate(rows) if names[0] == "gate_up_proj" else module.act_fn(rows)
    out = _multiply(_products.grouped, _products.grouped_operator, second, rows, ids, shares)
    if module.has_bias:
        out += (module.down_proj_bias[ids] * shares[..., None]).sum(1)
    return out.to(hidden_states.dtype)


def _ids_and_shares(one: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """Models differ in what they call these. Some pass more shares than choices, and use the first."""
    ids, shares = (other, one) if torch.is_floating_point(one) else (one, other)
    return ids, shares[:, : ids.shape[1]]


def _multiply(kernel: Any, operator: Any, weight: Any, *tensors: Tensor) -> Tensor:
    sizes = weight.shape[2 if weight.is_transposed else 1], weight.shape[0]
    if can_call_directly(*tensors):
        out: Tensor = kernel(weight.matrix, *sizes, *tensors)
    else:
        out = operator(weight.handle, *sizes, *tensors)
    return out
