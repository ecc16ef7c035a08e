"""Attention, a cache and GGUF files for Hugging Face's transformers."""

from ._cache import Cache
from ._gguf import load_gguf
from ._model import register

__all__ = ["Cache", "load_gguf", "register"]
