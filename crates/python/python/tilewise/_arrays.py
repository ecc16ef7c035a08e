"""What differs between torch's tensors and other arrays, without importing torch."""

import operator
import os
import sys
from types import SimpleNamespace
from typing import Any

MAX_THREADS = 256

_threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def set_num_threads(threads: int) -> None:
    """Sets the threads of calls on NumPy arrays. Calls on torch tensors obey `torch.set_num_threads`."""
    global _threads
    if not 1 <= operator.index(threads) <= MAX_THREADS:
        raise ValueError(f"threads is {threads}, but it must be from 1 to {MAX_THREADS}")
    _threads = threads


def get_num_threads() -> int:
    """The threads of calls on NumPy arrays: at first, one for each core."""
    return min(_threads, MAX_THREADS)


def is_torch(array: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def threads_for(array: Any) -> tuple[int, bool]:
    """How many, and whether they are torch's."""
    return (sys.modules["torch"].get_num_threads(), True) if is_torch(array) else (_threads, False)


def check_no_derivative(name: str, tensor: Any) -> None:
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} needs a gradient, but tilewise has no backward pass: use torch.no_grad()")
    forward_ad = torch.autograd.forward_ad
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise ValueError(f"{name} has a tangent, but tilewise has no forward-mode derivative")


def check_tensor(name: str, tensor: Any) -> None:
    """Refuses a torch tensor that the kernels could not read."""
    if not tensor.is_cpu:
        raise ValueError(f"{name} is on {tensor.device}, but tilewise runs only on the CPU")
    if tensor.is_nested:
        raise ValueError(f"{name} is nested, but tilewise takes only dense tensors")


def check_arrays(**arrays: Any) -> None:
    for name, array in arrays.items():
        if is_torch(array):
            check_no_derivative(name, array)
            check_tensor(name, array)
            # A trace would record the allocation of the result, but not the kernel that fills it.
            if sys.modules["torch"]._C._is_tracing():
                raise ValueError(f"{name} is being traced: use tilewise.torch.scaled_dot_product_attention")


def is_numpy(array: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(array, numpy.ndarray)


def exportable(array: Any) -> Any:
    """An alias of an input that older libraries agree to hand to DLPack.

    PyTorch 2.6 refuses a tensor that requires a gradient, even under `no_grad`. Before 2.1, NumPy refuses a
    read-only array, so its alias is writable, although we only read it.
    """
    if is_torch(array):
        return array.detach() if array.requires_grad else array
    if not is_numpy(array) or array.flags.writeable:
        return array
    interface = array.__array_interface__
    alias = SimpleNamespace(
        base=array, __array_interface__=interface | {"data": (interface["data"][0], False)}
    )
    return sys.modules["numpy"].asarray(alias)


def check_is_array(name: str, array: Any) -> None:
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"{name} is a {type(array).__name__}, but an array is expected")


def shape_of(name: str, array: Any) -> tuple[int, ...]:
    check_is_array(name, array)
    if len(array.shape) not in (3, 4):
        raise ValueError(f"{name} has {len(array.shape)} axes, but 3 or 4 are expected")
    return tuple(array.shape)


def result_for(query: Any, value_dim: int) -> Any:
    shape_of("query", query)
    return empty_like(query, value_dim)


def empty_like(array: Any, last_extent: int) -> Any:
    """An empty array of the same library and type, and of the same shape but for the last axis."""
    shape = (*array.shape[:-1], last_extent)
    if is_torch(array):
        return array.new_empty(shape)
    library = sys.modules["numpy"] if is_numpy(array) else array.__array_namespace__()
    return library.empty(shape, dtype=array.dtype)
