"""Tensors whose elements are held in another form, such as packed weights or the pages of a cache.

Any operator can read one, and is then given an ordinary copy. A write would change only that copy, so it is
refused.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


class ReadOnly(Tensor):
    __torch_function__: Any = torch._C._disabled_torch_function_impl
    # Completes the sentence "cannot change ... in place".
    description: str

    def dense(self) -> Tensor:
        """The elements, with this tensor's strides. The caller must not write to them."""
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        named = named or {}
        # In inference mode, composite operators such as `linear` and `to` arrive whole.
        result = operator.decompose(*arguments, **named)
        if result is NotImplemented:
            result = cls.intercept(operator, arguments, named)
        return _run_on_dense(operator, arguments, named) if result is NotImplemented else result

    @classmethod
    def intercept(cls, operator: Any, arguments: Any, named: dict[str, Any]) -> Any:
        """Runs an operator that needs no copy, or returns `NotImplemented`."""
        return NotImplemented

    def refuse_change(self) -> ValueError:
        return ValueError(f"cannot change {self.description} in place")

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, _: Tensor) -> None:
        raise self.refuse_change()

    def tolist(self) -> Any:
        return self.dense().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.dense().clone().numpy(force=force)

    def __dlpack__(self, **options: Any) -> Any:
        return self.dense().clone().__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dense().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.dense().clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype})"


class View(ReadOnly):
    """A view of a read-only tensor, which is read-only too."""

    _elements: Tensor

    def __new__(cls, elements: Tensor, base: ReadOnly) -> "View":
        with torch.inference_mode(base.is_inference()):
            self: View = Tensor._make_wrapper_subclass(
                cls,
                elements.shape,
                elements.stride(),
                elements.storage_offset(),
                dtype=elements.dtype,
                device="cpu",
            )
        self._elements, self.description = elements, base.description
        return self

    def dense(self) -> Tensor:
        return self._elements


def _run_on_dense(operator: Any, arguments: Any, named: dict[str, Any]) -> Any:
    for index, parameter in enumerate(operator._schema.arguments):
        if parameter.alias_info is not None and parameter.alias_info.is_write:
            for target in tree_leaves(
                arguments[index] if index < len(arguments) else named.get(parameter.name)
            ):
                if isinstance(target, ReadOnly):
                    raise target.refuse_change()
    plain, plain_named = tree_map_only(ReadOnly, lambda tensor: tensor.dense(), (arguments, named))
    result = operator(*plain, **plain_named)
    if not operator.is_view or not isinstance(arguments[0], ReadOnly):
        return result
    # The compiler's stand-ins for tensors are of other classes, and are never written.
    return tree_map_only(
        Tensor, lambda view: View(view, arguments[0]) if type(view) is Tensor else view, result
    )
