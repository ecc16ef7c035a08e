"""Defining operators in PyTorch's dispatcher, and knowing when a call may go round it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler

from ._arrays import check_no_derivative

FLOATS = (torch.float32, torch.float16, torch.bfloat16)

# Not `torch.library.custom_op`, which wraps each call in more Python, and drops forward-mode derivatives.
_library = torch.library.Library("tilewise", "DEF")
_PLAIN = (Tensor, torch.nn.Parameter)
_is_compiling, _is_tracing = torch.compiler.is_compiling, torch._C._is_tracing
_dispatch_modes, _is_transforming = (
    torch._C._len_torch_dispatch_stack,
    torch._C._are_functorch_transforms_active,
)


def define(schema: str, kernel: Callable[..., Tensor], result: Callable[..., Tensor]) -> Any:
    """An operator with no derivative. `result` makes the empty tensor that `kernel` would fill."""
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(torch.ops.tilewise, name).default

    def refuse_derivatives(keys: torch._C.DispatchKeySet, *arguments: Any) -> Any:
        """The kernel for autograd, which sees the calls of exported graphs and of `torch.func` too."""
        for parameter, argument in zip(operator._schema.arguments, arguments, strict=False):
            if isinstance(argument, Tensor):
                check_no_derivative(parameter.name, argument)
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    _library.impl(name, kernel, "CPU")
    _library.impl(name, refuse_derivatives, "Autograd", with_keyset=True)
    torch.library.register_fake(f"tilewise::{name}", result, lib=_library)
    return operator


def can_call_directly(*tensors: Tensor | None) -> bool:
    """Whether the dispatcher would do nothing but call the kernel. Going through it takes about 10 µs."""
    if (
        _is_compiling()
        or _is_tracing()
        or _dispatch_modes()
        or _is_transforming()
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
    ):
        return False
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN or (tensor.requires_grad and torch.is_grad_enabled())
        ):
            return False
    return True


def threads() -> tuple[int, bool]:
    return torch.get_num_threads(), True
