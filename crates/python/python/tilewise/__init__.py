"""Fast inference on the CPU for NumPy, PyTorch and transformers.

`optimize` and the modules `nn`, `torch`, `transformers` and `distributed` need torch, and are loaded on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from . import _native
from ._arrays import get_num_threads, set_num_threads
from ._attention import KvCache, attention
from ._linear import Linear
from ._native import simd_tier

if TYPE_CHECKING:
    from ._optimize import optimize as optimize

__all__ = ["KvCache", "Linear", "attention", "get_num_threads", "set_num_threads", "simd_tier"]
__version__ = _native.VERSION


def __getattr__(name: str) -> Any:
    if name == "optimize":
        return importlib.import_module("._optimize", __name__).optimize
    if name in ("distributed", "nn", "torch", "transformers"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
