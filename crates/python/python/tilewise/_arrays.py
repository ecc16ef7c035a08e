"""What differs between torch's tensors and other arrays, without importing torch."""

import operator
import os
import sys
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


def check_tensor(name: str, tensor: Any, is_grad_enabled: bool) -> None:
    """Refuses a torch tensor that the kernels would get wrong, or could not read."""
    if tensor.requires_grad and is_grad_enabled:
        raise ValueError(f"{name} needs a gradient, but tilewise has no backward pass: use torch.no_grad()")
    if not tensor.is_cpu:
        raise ValueError(f"{name} is on {tensor.device}, but tilewise runs only on the CPU")
    if tensor.is_nested:
        raise ValueError(f"{name} is nested, but tilewise takes only dense tensors")


def check_arrays(**arrays: Any) -> None:
    for name, array in arrays.items():
        if is_torch(array):
            check_tensor(name, array, sys.modules["torch"].is_grad_enabled())


def shape_of(name: str, array: Any) -> tuple[int, ...]:
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"{name} is a {type(array).__name__}, but an array is expected")
    if len(array.shape) not in (3, 4):
        raise ValueError(f"{name} has {len(array.shape)} axes, but 3 or 4 are expected")
    return tuple(array.shape)


def result_for(query: Any, value_dim: int) -> Any:
    """An empty array of the query's library and type."""
    shape = (*shape_of("query", query)[:-1], value_dim)
    if is_torch(query):
        return query.new_empty(shape)
    return query.__array_namespace__().empty(shape, dtype=query.dtype)
