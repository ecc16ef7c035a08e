"""Layers for PyTorch."""

from typing import Any

import torch
from torch import Tensor

from . import _products
from ._arrays import check_tensor
from ._dispatch import can_call_directly
from ._formats import Format, checked_format
from ._packed import PackedWeight, frozen, pack, set_weight

__all__ = ["Linear"]


class Linear(torch.nn.Linear):
    """A `torch.nn.Linear` for inference on the CPU, on a packed copy of the weights.

    A row's result depends on neither the other rows nor the threads. It compiles as the operator
    `tilewise::linear`. `weight` can be read, but only `load_state_dict` can change it.

    Args:
        weight: `[outputs, inputs]`, in float32, float16 or bfloat16.
        bias: `[outputs]`.
        weights: Quantises to this format of ggml's. Inputs are then rounded to 8 bits, as in llama.cpp.
            Their number must be a multiple of 32, and for `"q4_k"` of 256.

    Raises:
        ValueError: If an argument does not fit. The message names it.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None = None, *, weights: Format | None = None) -> None:
        if not isinstance(weight, Tensor):
            raise TypeError(f"weight is a {type(weight).__name__}, but a tensor is expected")
        check_tensor("weight", weight)
        if weight.dim() != 2:
            raise ValueError(f"weight has shape {tuple(weight.shape)}, but [outputs, inputs] is expected")
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ValueError(f"bias has shape {tuple(bias.shape)}, but ({len(weight)},) is expected")
        torch.nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        set_weight(
            self,
            "weight",
            pack(weight.clone() if isinstance(weight, PackedWeight) else weight, checked_format(weights)),
        )
        self.register_parameter("bias", None if bias is None else frozen(bias.detach().clone()))
        self.eval()

    def forward(self, input: Tensor) -> Tensor:
        parameters: Any = self._parameters
        weight, bias = parameters.get("weight"), parameters.get("bias")
        if torch.is_grad_enabled() and (self.training or self.weight.requires_grad):
            raise ValueError(
                "a layer that tilewise has packed cannot be trained: call eval(), or use torch.no_grad()"
            )
        if can_call_directly(input, bias) and type(weight) is PackedWeight:
            owner: Any = weight.owner
            if not weight.is_transposed and not torch.is_autocast_enabled("cpu"):
                return _products.linear(owner.matrix, owner.outputs, input, bias)
        # PyTorch gives only a matrix to `mm`, which the weight turns into our operator.
        rows = torch.nn.functional.linear(input.reshape(-1, input.shape[-1]), self.weight, self.bias)
        return rows.view(*input.shape[:-1], rows.shape[1])

    def extra_repr(self) -> str:
        stored = f", weights={self.weight.matrix.format}" if isinstance(self.weight, PackedWeight) else ""
        return super().extra_repr() + stored
