"""ggml and llama.cpp, through the C entry points of `contestants/shim.cpp`."""

import ctypes
from ctypes import POINTER, c_char_p, c_float, c_int, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, LlamaFileType

from . import install


@cache
def shim() -> Any:
    library = ctypes.CDLL(str(install.llama_cpp()))
    floats = POINTER(c_float)
    signatures: dict[str, tuple[Any, list[Any]]] = {
        "attention_new": (c_void_p, [c_void_p] * 5 + [c_int, c_int, c_float, c_int]),
        "graph_run": (floats, [c_void_p]),
        "graph_free": (None, [c_void_p]),
        "recurrence_new": (c_void_p, [c_char_p, c_int, c_void_p, c_void_p, c_int]),
        "blocks_quantize": (None, [c_int, c_void_p, c_void_p, c_int, c_int]),
        "product_new": (c_void_p, [c_void_p] * 3 + [c_int] * 3),
        "product_run": (floats, [c_void_p, c_void_p]),
        "product_free": (None, [c_void_p]),
        "model_quantize": (c_int, [c_char_p, c_char_p, c_int]),
        "model_new": (c_void_p, [c_char_p] + [c_int] * 7),
        "model_feed": (floats, [c_void_p, c_void_p, c_int, c_int]),
        "model_score": (floats, [c_void_p, c_void_p, c_int]),
        "model_embed": (floats, [c_void_p, c_void_p, c_int]),
        "model_free": (None, [c_void_p]),
    }
    for name, signature in signatures.items():
        function = getattr(library, name)
        function.restype, function.argtypes = signature
    return library


def quantized(weights: np.ndarray, format_name: str) -> np.ndarray:
    """The rows of a matrix as ggml's quantiser makes them."""
    kind = GGMLQuantizationType[format_name]
    block_len, block_bytes = GGML_QUANT_SIZES[kind]
    rows, columns = weights.shape
    blocks = np.empty((rows, columns // block_len * block_bytes), np.uint8)
    shim().blocks_quantize(kind, weights.ctypes.data, blocks.ctypes.data, rows, columns)
    return blocks


def converted(folder: str, stem: str, dtype: str) -> Path:
    """A model as llama.cpp's converter writes it."""
    path = install.INSTALLED / f"{stem}-{dtype}.gguf"
    if not path.exists():
        part = path.with_suffix(".part")
        converter = install.LLAMA_SOURCE / "convert_hf_to_gguf.py"
        install.run_quietly(install.PYTHON, converter, folder, "--outtype", dtype, "--outfile", part)
        part.rename(path)
    return path


def quantized_model(folder: str, stem: str, mixture: str) -> Path:
    """A model as llama.cpp's quantiser writes it, in a mixture of formats such as Q4_K_M."""
    path = install.INSTALLED / f"{stem}-{mixture}.gguf"
    if not path.exists():
        part = path.with_suffix(".part")
        source = converted(folder, stem, "bf16")
        if shim().model_quantize(bytes(source), bytes(part), LlamaFileType[f"MOSTLY_{mixture}"]):
            raise RuntimeError(f"cannot quantise {source.name} to {mixture}")
        part.rename(path)
    return path
