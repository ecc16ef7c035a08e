"""ggml's attention, and llama.cpp on whole models."""

import ctypes
import weakref
from ctypes import POINTER, c_char_p, c_float, c_int, c_void_p
from functools import cache, partial
from typing import Any

import numpy as np

from .. import install, models
from ..worker import Variant, Variants, attention_inputs, visible
from ..workloads import Workload

VOCABULARY, EMBEDDING = 49152, 384


@cache
def shim() -> Any:
    library, floats = ctypes.CDLL(str(install.llama_cpp())), POINTER(c_float)
    signatures: dict[str, tuple[Any, list[Any]]] = {
        "attention_new": (c_void_p, [c_void_p] * 5 + [c_int, c_int, c_float, c_int]),
        "attention_run": (floats, [c_void_p]),
        "attention_free": (None, [c_void_p]),
        "model_new": (c_void_p, [c_char_p] + [c_int] * 5),
        "model_feed": (floats, [c_void_p, c_void_p, c_int, c_int]),
        "model_embed": (floats, [c_void_p, c_void_p, c_int]),
        "model_free": (None, [c_void_p]),
    }
    for name, signature in signatures.items():
        function = getattr(library, name)
        function.restype, function.argtypes = signature
    return library


def prepare(workload: Workload) -> Variants:
    if workload.suite == "model":
        make, types = (
            (embed, ["f16", "f32"])
            if workload.op == "embed"
            else (generate, ["q8_0" if workload.dtype == "i8" else "f16"])
        )
    else:
        make, types = attention, ["f16"] if workload.suite == "decode" else ["f16", "f32"]
    return {
        f"{dtype}{' flash' * flash}": partial(make, workload, dtype, flash)
        for dtype in types
        for flash in (True, False)
    }


def owning(variant: Variant, free: Any, *handles: int) -> Variant:
    for handle in handles:
        weakref.finalize(variant, free, handle)
    return variant


def attention(workload: Workload, dtype: str, flash: bool) -> Variant:
    batch, heads, _, queries, _, dim = workload.shape
    (q, k, v), narrow = attention_inputs(workload), np.float16 if dtype == "f16" else np.float32
    arrays = [
        np.array(workload.shape, np.int64),
        q,
        k.astype(narrow),
        np.ascontiguousarray(v if flash else v.swapaxes(2, 3), narrow),
    ]
    mask = np.where(visible(workload), 0, -np.inf).astype(np.float16)
    pointers = [array.ctypes.data for array in arrays] + [mask.ctypes.data if workload.causal else None]
    graphs = [
        shim().attention_new(*pointers, dtype == "f16", flash, workload.soft_cap, workload.threads)
        for _ in range(workload.copies)
    ]

    def answer(pointer: Any) -> np.ndarray:
        out = np.ctypeslib.as_array(pointer, (batch, queries, heads, dim))
        return out.swapaxes(1, 2) if flash else out

    run = shim().attention_run
    return owning(Variant(lambda copy: run(graphs[copy]), answer), shim().attention_free, *graphs)


def load(workload: Workload, dtype: str, positions: int, sequences: int, flash: bool) -> int:
    path = install.INSTALLED / f"{'encoder' if workload.op == 'embed' else 'generator'}-{dtype}.gguf"
    if not path.exists():
        converter, partial_path = install.LLAMA_SOURCE / "convert_hf_to_gguf.py", path.with_suffix(".part")
        install.run_quietly(
            install.PYTHON,
            converter,
            models.folder(workload.op),
            "--outtype",
            dtype,
            "--outfile",
            partial_path,
        )
        partial_path.rename(path)
    context = shim().model_new(str(path).encode(), positions, 512, sequences, flash, workload.threads)
    if not context:
        raise RuntimeError(f"cannot load {path.name}")
    return int(context)


def generate(workload: Workload, dtype: str, flash: bool) -> Variant:
    prompt, new = models.inputs(workload)[1][0], workload.shape[1]
    context = load(workload, dtype, max(512, len(prompt) + new), 1, flash)

    def feed(ids: list[int], position: int) -> int:
        logits = shim().model_feed(context, (c_int * len(ids))(*ids), len(ids), position)
        return int(np.ctypeslib.as_array(logits, (VOCABULARY,)).argmax())

    first = feed(prompt, 0)

    def decode(_: int) -> list[int]:
        token = first
        for position in range(len(prompt), len(prompt) + new):
            token = feed([token], position)
        return [first]

    return owning(Variant(decode if new else lambda _: [feed(prompt, 0)]), shim().model_free, context)


def embed(workload: Workload, dtype: str, flash: bool) -> Variant:
    """One text at a time: in a shared batch, llama.cpp scores every token against every other text."""
    context, texts = load(workload, dtype, 512, 2, flash), models.inputs(workload)[1]

    def one(ids: list[int]) -> np.ndarray:
        return np.ctypeslib.as_array(
            shim().model_embed(context, (c_int * len(ids))(*ids), len(ids)), (EMBEDDING,)
        ).copy()

    return owning(
        Variant(lambda _: models.normalised([one(ids) for ids in texts])), shim().model_free, context
    )
