"""ggml's attention and block products, and llama.cpp on whole models."""

import weakref
from ctypes import c_int
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType

from .. import models
from ..shim import converted, shim
from ..worker import Variant, Variants, attention_inputs, read_input, visible
from ..workloads import Workload

VOCABULARY, EMBEDDING = 49152, 384


def prepare(workload: Workload) -> Variants:
    if workload.suite == "blocks":
        return {"plain": partial(product, workload, False), "repacked": partial(product, workload, True)}
    if workload.suite == "gguf":
        return {
            f"{'repacked' if repack else 'plain'}{' flash' * flash}": partial(
                generate, workload, workload.dtype, flash, repack
            )
            for repack in (True, False)
            for flash in (True, False)
        }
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


def product(workload: Workload, repack: bool) -> Variant:
    m, n, k = workload.shape
    blocks = np.fromfile(Path(workload.folder, "b.blocks"), np.uint8)
    arrays = [np.array(workload.shape, np.int64), read_input(workload, "a", m, k), blocks]
    arguments = [array.ctypes.data for array in arrays] + [GGMLQuantizationType[workload.dtype], repack]
    graphs = [shim().product_new(*arguments, workload.threads) for _ in range(workload.copies)]
    if not all(graphs):
        raise RuntimeError(f"ggml does not repack {workload.dtype} on this CPU")
    run = shim().product_run
    variant = Variant(lambda copy: run(graphs[copy]), lambda out: np.ctypeslib.as_array(out, (m, n)))
    return owning(variant, shim().product_free, *graphs)


def load(workload: Workload, dtype: str, positions: int, sequences: int, flash: bool, repack: bool) -> int:
    if workload.suite == "gguf":
        path = models.gguf_file(dtype)
    else:
        path = converted(models.folder(workload), "encoder" if workload.op == "embed" else "generator", dtype)
    context = shim().model_new(bytes(path), positions, 512, sequences, flash, repack, workload.threads)
    if not context:
        raise RuntimeError(f"cannot load {path.name}")
    return int(context)


def generate(workload: Workload, dtype: str, flash: bool, repack: bool = True) -> Variant:
    prompt, new = models.inputs(workload)[1][0], workload.shape[1]
    context = load(workload, dtype, max(512, len(prompt) + new), 1, flash, repack)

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
    context, texts = load(workload, dtype, 512, 2, flash, True), models.inputs(workload)[1]

    def one(ids: list[int]) -> np.ndarray:
        return np.ctypeslib.as_array(
            shim().model_embed(context, (c_int * len(ids))(*ids), len(ids)), (EMBEDDING,)
        ).copy()

    return owning(
        Variant(lambda _: models.normalised([one(ids) for ids in texts])), shim().model_free, context
    )
