"""A parameter whose weights are packed for the kernels.

It stays a tensor of the same shape and type, so that code which reads it keeps working. A product with it
or a lookup in it runs on our kernels, wherever it is written.
"""

import weakref
from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from . import _products
from ._dispatch import FLOATS, threads
from ._formats import FORMATS
from ._native import Matrix
from ._products import Owner
from ._read_only import ReadOnly

aten = torch.ops.aten
FLOAT_FORMATS = ("F32", "F16", "BF16")
# Weights that are unpacked more often than this are being read on every call, and their copy is kept.
RARE_READS = 3


class PackedWeight(ReadOnly):
    """`[..., outputs, inputs]`, or if it is transposed, `[..., inputs, outputs]`."""

    description = "a weight that tilewise has packed for inference on the CPU"
    handle: Tensor
    is_transposed: bool
    # The compiler's stand-in for a weight has only a handle.
    owner: Owner | None

    def __new__(
        cls, source: Owner | Tensor, shape: Sequence[int], dtype: torch.dtype, is_transposed: bool
    ) -> "PackedWeight":
        strides = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
        if is_transposed:
            strides[-2:] = 1, shape[-2]
        self: PackedWeight = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device="cpu")
        self.owner, self.handle = (source, source.handle) if isinstance(source, Owner) else (None, source)
        self.is_transposed = is_transposed
        return self

    def __tensor_flatten__(self) -> tuple[list[str], tuple[torch.dtype, bool]]:
        return ["handle"], (self.dtype, self.is_transposed)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], kind: Any, shape: Any, _: Any) -> "PackedWeight":
        return PackedWeight(inner["handle"], shape, *kind)

    @property
    def matrix(self) -> Matrix:
        assert self.owner is not None
        return self.owner.matrix

    def unpacked(self) -> Tensor:
        """A new tensor with these weights and strides."""
        shape = _swapped(self.shape) if self.is_transposed else self.shape
        ids = torch.arange(prod(shape[:-1]), device="cpu")
        rows: Tensor = _products.rows_operator(self.handle, shape[-1], ids, self.dtype).view(shape)
        return rows.mT if self.is_transposed else rows

    def dense(self) -> Tensor:
        owner = self.owner
        if owner is None:
            return self.unpacked()
        if owner.unpacked is not None and owner.unpacked.dtype == self.dtype:
            return owner.unpacked.as_strided(self.shape, self.stride())
        owner.reads += 1
        with torch.inference_mode(False):
            unpacked = self.unpacked()
        owner.unpacked = unpacked if owner.reads > RARE_READS else None
        return unpacked

    @classmethod
    def intercept(cls, operator: Any, arguments: Any, named: dict[str, Any]) -> Any:
        if operator in (aten.mm.default, aten.addmm.default) and not named:
            *bias, x, weight = arguments
            if isinstance(weight, cls) and weight.is_transposed and x.dtype == weight.dtype:
                return _products.linear_operator(weight.handle, weight.shape[1], x, bias[0] if bias else None)
        weight, *others = arguments
        if not isinstance(weight, cls):
            return NotImplemented
        if operator in (aten.detach.default, aten.alias.default):
            return weight._alias(weight.shape, weight.is_transposed)
        if weight.dim() == 2 and _is_transposition(operator, others):
            return weight._alias(_swapped(weight.shape), not weight.is_transposed)
        if operator is aten.embedding.default and not weight.is_transposed:
            ids, inputs = others[0], weight.shape[1]
            return _products.rows_operator(weight.handle, inputs, ids, weight.dtype).view(*ids.shape, inputs)
        if operator is aten._to_copy.default:
            dtype, device = named.get("dtype") or weight.dtype, named.get("device") or weight.device
            return weight._copy(dtype) if dtype in FLOATS and device.type == "cpu" else NotImplemented
        if operator is aten.copy_.default and weight.owner is not None:
            weight._load(others[0])
            return weight
        return NotImplemented

    def _alias(self, shape: Sequence[int], is_transposed: bool) -> "PackedWeight":
        with torch.inference_mode(self.is_inference()):
            return PackedWeight(self.owner or self.handle, shape, self.dtype, is_transposed)

    def _copy(self, dtype: torch.dtype) -> "PackedWeight":
        """A matrix never changes, so copies share it."""
        source = self.handle if self.owner is None else Owner(self.owner.matrix)
        return PackedWeight(source, self.shape, dtype, self.is_transposed)

    def _load(self, values: Tensor) -> None:
        """Packs new weights in the same format, for `load_state_dict`."""
        assert self.owner is not None
        name = self.matrix.format
        if name not in FLOAT_FORMATS and name.lower() not in FORMATS:
            raise ValueError(f"cannot load into a weight in {name}: tilewise does not quantise to that")
        values = values.dense() if isinstance(values, ReadOnly) else values
        values = values.to("cpu", self.dtype).expand(self.shape)
        self.owner.replace(_matrix(values, None if name in FLOAT_FORMATS else name, self.is_transposed))

    def __deepcopy__(self, memo: Any) -> Tensor:
        copy = self._copy(self.dtype)
        return frozen(copy) if isinstance(self, torch.nn.Parameter) else copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return from_matrix, (self.matrix, tuple(self.shape), self.dtype, self.is_transposed)


def frozen(weight: Tensor) -> Any:
    return torch.nn.Parameter(weight, requires_grad=False)


def from_matrix(matrix: Matrix, shape: Sequence[int], dtype: torch.dtype, is_transposed: bool) -> Any:
    """A parameter. Pickles call this too."""
    with torch.inference_mode(False):
        return frozen(PackedWeight(Owner(matrix), shape, dtype, is_transposed))


def pack(weight: Tensor, format_name: str | None, is_transposed: bool = False) -> Any:
    """A parameter with a packed copy of `weight`, which is quantised if a format is named."""
    return from_matrix(_matrix(weight, format_name, is_transposed), weight.shape, weight.dtype, is_transposed)


def _matrix(weight: Tensor, format_name: str | None, is_transposed: bool) -> Matrix:
    # A tensor in a mapped checkpoint may lie at any address.
    weight = weight.detach().clone() if weight.data_ptr() % weight.element_size() else weight.detach()
    rows = (weight.mT if is_transposed else weight).flatten(0, -2)
    return Matrix(rows if format_name else _narrowest(rows), format_name, threads())


def _narrowest(rows: Tensor) -> Tensor:
    """Float32 weights often come from a 16-bit checkpoint. They are then held in half the memory, exactly."""
    for dtype in (torch.bfloat16, torch.float16) if rows.dtype == torch.float32 else ():
        # In pieces, so that the first one can already say no.
        if all(torch.equal(piece.to(dtype).float(), piece) for piece in rows.split(256)):
            return rows.to(dtype)
    return rows


def _swapped(shape: Sequence[int]) -> tuple[int, ...]:
    return *shape[:-2], shape[-1], shape[-2]


def _is_transposition(operator: Any, others: Any) -> bool:
    if operator is aten.transpose.int:
        return bool(others[0] % 2 != others[1] % 2)
    return operator is aten.t.default or (operator is aten.permute.default and others[0][0] % 2 == 1)


def set_weight(module: torch.nn.Module, name: str, weight: Any) -> None:
    """Gives a module a packed parameter, which its `state_dict` will show as an ordinary tensor."""
    setattr(module, name, weight)
    if _unpack_state not in module._state_dict_hooks.values():
        module.register_state_dict_post_hook(_unpack_state)


def _unpack_state(module: torch.nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, _parameter in module.named_parameters(recurse=False):
        weight = state.get(prefix + name)
        if not isinstance(weight, PackedWeight) or weight.owner is None or torch.compiler.is_compiling():
            continue
        # Tied weights stay one tensor, which is how `save_pretrained` recognises them.
        earlier = weight.owner.exported()
        is_tied = earlier is not None and any(earlier is tensor for tensor in state.values())
        state[prefix + name] = earlier if is_tied else weight.unpacked().contiguous()
        weight.owner.exported = weakref.ref(state[prefix + name])
