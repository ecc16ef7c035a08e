"""PyTorch's operators on packed weights.

An operator takes only tensors and numbers, so it finds its weights by a handle: a tensor with one integer.
"""

import secrets
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._dispatch import define, threads
from ._native import Matrix

_owners: "weakref.WeakValueDictionary[int, Owner]" = weakref.WeakValueDictionary()


class Owner:
    """Keeps a handle valid. A weight and its aliases share one."""

    def __init__(self, matrix: Matrix) -> None:
        # It is random, so that a handle from another process cannot name other weights here.
        key = secrets.randbits(63)
        _owners[key] = self
        with torch.inference_mode(False):
            self.handle = torch.tensor([key], device="cpu")
        self.replace(matrix)

    def replace(self, matrix: Matrix) -> None:
        self.matrix = matrix
        self.outputs = matrix.shape[0]
        # How often the weights were unpacked, and the copy that is kept if that goes on.
        self.reads = 0
        self.unpacked: Tensor | None = None
        # The copy in the latest `state_dict`, while that exists.
        self.exported: Callable[[], Tensor | None] = lambda: None


def linear(matrix: Matrix, outputs: int, x: Tensor, bias: Tensor | None) -> Tensor:
    out = x.new_empty(*x.shape[:-1], outputs)
    matrix.multiply(x, bias, out, threads())
    return out


def rows(matrix: Matrix, inputs: int, ids: Tensor, dtype: torch.dtype) -> Tensor:
    out = ids.new_empty((ids.numel(), inputs), dtype=dtype)
    matrix.gather(ids.long().contiguous(), out, threads())
    return out


def routed(matrix: Matrix, outputs: int, experts: int, x: Tensor, ids: Tensor) -> Tensor:
    out = x.new_empty(ids.numel(), outputs)
    matrix.routed(x, ids.long().contiguous(), experts, out, threads())
    return out


def grouped(matrix: Matrix, outputs: int, experts: int, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
    out = x.new_zeros(ids.shape[0], outputs)
    matrix.grouped(x, (ids.long().contiguous(), shares), experts, out, threads())
    return out


def _define(kernel: Callable[..., Tensor], parameters: str, result: Callable[..., Tensor]) -> Any:
    def by_handle(handle: Tensor, *others: Any) -> Tensor:
        owner = _owners.get(int(handle))
        if owner is None:
            raise ValueError("the packed weights that this graph uses were freed, or are in another process")
        return kernel(owner.matrix, *others)

    return define(f"{kernel.__name__}(Tensor handle, {parameters}) -> Tensor", by_handle, result)


linear_operator = _define(
    linear,
    "SymInt outputs, Tensor x, Tensor? bias",
    lambda _, outputs, x, bias: x.new_empty(*x.shape[:-1], outputs),
)
rows_operator = _define(
    rows,
    "SymInt inputs, Tensor ids, ScalarType dtype",
    lambda _, inputs, ids, dtype: ids.new_empty((ids.numel(), inputs), dtype=dtype),
)
routed_operator = _define(
    routed,
    "SymInt outputs, SymInt experts, Tensor x, Tensor ids",
    lambda _, outputs, experts, x, ids: x.new_empty(ids.numel(), outputs),
)
grouped_operator = _define(
    grouped,
    "SymInt outputs, SymInt experts, Tensor x, Tensor ids, Tensor shares",
    lambda _, outputs, experts, x, ids, shares: x.new_empty(ids.shape[0], outputs),
)
