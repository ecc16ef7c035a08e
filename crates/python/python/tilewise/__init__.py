"""Attention on the CPU, for NumPy arrays and torch tensors.

`tilewise.torch`, `tilewise.transformers` and `tilewise.distributed` need torch, and are loaded on first use.
"""

import importlib
from types import ModuleType

from ._arrays import get_num_threads, set_num_threads
from ._attention import KvCache, attention
from ._native import simd_tier

__all__ = ["KvCache", "attention", "get_num_threads", "set_num_threads", "simd_tier"]


def __getattr__(name: str) -> ModuleType:
    if name in ("distributed", "torch", "transformers"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
