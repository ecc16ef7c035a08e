"""A linear layer on arrays."""

from typing import Any, TypeVar

from . import _native
from ._arrays import check_arrays, check_is_array, empty_like, is_torch, threads_for
from ._formats import Format, checked_format

Array = TypeVar("Array")


class Linear:
    """`x @ weight.T + bias`, on a packed copy of the weights. It needs no torch.

    A row's result depends on neither the other rows nor the threads.

    Args:
        weight: `[outputs, inputs]`, in float32, float16 or bfloat16.
        bias: `[outputs]`.
        weights: Quantises to this format of ggml's. `x` is then rounded to 8 bits, as in llama.cpp.
            The inputs must be a multiple of 32, and for `"q4_k"` of 256.

    Raises:
        ValueError: If an argument does not fit. The message names it.
    """

    def __init__(self, weight: Any, bias: Any = None, *, weights: Format | None = None) -> None:
        check_is_array("weight", weight)
        check_arrays(weight=weight, bias=bias)
        if len(weight.shape) != 2:
            raise ValueError(f"weight has shape {tuple(weight.shape)}, but [outputs, inputs] is expected")
        self.outputs: int = weight.shape[0]
        self.inputs: int = weight.shape[1]
        self._bias = None
        if bias is not None:
            check_is_array("bias", bias)
            if tuple(bias.shape) != (self.outputs,):
                raise ValueError(f"bias has shape {tuple(bias.shape)}, but ({self.outputs},) is expected")
            self._bias = bias.clone() if is_torch(bias) else bias.copy()
        self._matrix = _native.Matrix(weight, checked_format(weights), threads_for(weight))

    @property
    def size_bytes(self) -> int:
        """The memory that the packed weights take."""
        return self._matrix.size_bytes

    def __call__(self, x: Array) -> Array:
        """Multiplies `[..., inputs]` into `[..., outputs]`, in the library and the type of `x`."""
        check_is_array("x", x)
        check_arrays(x=x)
        out: Array = empty_like(x, self.outputs)
        self._matrix.multiply(x, self._bias, out, threads_for(x))
        return out
