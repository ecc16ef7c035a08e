"""ggml's attention, block products and recurrences, and llama.cpp on whole models."""

import weakref
from ctypes import c_int
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, quantize

from .. import models, recurrence
from ..results import has_amx
from ..shim import converted, shim
from ..worker import Variant, Variants, attention_inputs, read_input, visible
from ..workloads import GGUF_SUITES, Workload

VOCABULARY, EMBEDDING = 49152, 384


def prepare(workload: Workload) -> Variants:
    if workload.suite == "blocks":
        layouts = ["plain", *["for AMX"] * has_amx(), "repacked"]
        return {name: partial(product, workload, index) for index, name in enumerate(layouts)}
    if workload.suite == "recurrent":
        return {"default": partial(recur, workload)}
    if workload.suite in GGUF_SUITES:
        return {
            f"{'repacked' if repack else 'plain'}{' flash' * flash}": partial(
                generate, workload, workload.dtype, flash, repack
            )
            for repack in (True, False)
            for flash in (True, False)
        }
    if workload.suite != "model":
        types = ["f16", "bf16"] + ["f32"] * (workload.suite == "prefill")
        is_grouped = workload.suite == "decode" and workload.shape[1] > workload.shape[2]
        return {
            f"{dtype}{' flash' * flash}{' folded' * fold}": partial(attention, workload, dtype, flash, fold)
            for dtype in types
            for flash in (True, False)
            for fold in {False, is_grouped}
        }
    make = embed if workload.op == "embed" else generate
    types = ["q8_0"] if workload.dtype == "i8" else ["f16", "bf16"] + ["f32"] * (workload.op == "embed")
    return {
        f"{dtype}{' flash' * flash}": partial(make, workload, dtype, flash)
        for dtype in types
        for flash in (True, False)
    }


def owning(variant: Variant, free: Any, *handles: int) -> Variant:
    for handle in handles:
        weakref.finalize(variant, free, handle)
    return variant


def stored(values: np.ndarray, dtype: str) -> np.ndarray:
    return quantize(np.ascontiguousarray(values), GGMLQuantizationType[dtype.upper()])


def attention(workload: Workload, dtype: str, flash: bool, fold: bool) -> Variant:
    """Folded, the heads that share keys are one head with more queries."""
    batch, heads, kv_heads, queries, keys, dim = workload.shape
    group = heads // kv_heads if fold else 1
    heads, queries = heads // group, queries * group
    q, k, v = attention_inputs(workload)
    arrays = [
        np.array((batch, heads, kv_heads, queries, keys, dim), np.int64),
        q,
        stored(k, dtype),
        stored(v if flash else v.swapaxes(2, 3), dtype),
    ]
    mask = np.where(np.tile(visible(workload), (group, 1)), 0, -np.inf).astype(np.float16)
    pointers = [array.ctypes.data for array in arrays] + [mask.ctypes.data if workload.causal else None]
    graphs = [
        shim().attention_new(
            *pointers, GGMLQuantizationType[dtype.upper()], flash, workload.soft_cap, workload.threads
        )
        for _ in range(workload.copies)
    ]

    def answer(pointer: Any) -> np.ndarray:
        out = np.ctypeslib.as_array(pointer, (batch, queries, heads, dim))
        return out.swapaxes(1, 2) if flash else out

    run = shim().graph_run
    return owning(Variant(lambda copy: run(graphs[copy]), answer), shim().graph_free, *graphs)


def product(workload: Workload, repack: int) -> Variant:
    shape = m, n, k, choices, experts = (*workload.shape, 1, 1)[:5]
    blocks = np.fromfile(Path(workload.folder, "b.blocks"), np.uint8)
    arrays = [np.array(shape, np.int64), read_input(workload, "a", m, k), blocks]
    arguments = [array.ctypes.data for array in arrays] + [GGMLQuantizationType[workload.dtype], repack]
    routings = [b""]
    if experts > 1:
        routings = [ids.astype(np.int32).tobytes() for ids in read_input(workload, "ids", -1, m, choices)]
    graphs = [
        shim().product_new(*arguments, workload.threads) for _ in range(workload.copies // len(routings))
    ]
    if not all(graphs):
        raise RuntimeError(f"ggml does not repack {workload.dtype} on this CPU")
    run, calls = shim().product_run, [(graph, ids or None) for graph in graphs for ids in routings]
    variant = Variant(lambda copy: run(*calls[copy]), lambda out: np.ctypeslib.as_array(out, (m, choices, n)))
    return owning(variant, shim().product_free, *graphs)


def recur(workload: Workload) -> Variant:
    x = recurrence.inputs(workload)
    if workload.op == "conv":
        like, sources = x["x"], [np.pad(x["x"].T, ((0, 0), (workload.shape[2] - 1, 0))), x["weight"]]
    elif workload.op == "delta":
        like, sources = x["v"], [x["q"], x["k"], x["v"], x["g"][..., None], x["factors"][..., None]]
        sources.append(x["state"].swapaxes(2, 3))
    else:
        # ggml applies softplus to the step size.
        like, steps = x["v"], np.log(np.expm1(x["factors"]))
        sources = [
            x["state"].swapaxes(2, 3),
            x["v"],
            steps,
            recurrence.rates(workload)[:, None],
            x["k"],
            x["q"],
        ]
    sources = [np.ascontiguousarray(source) for source in sources]
    extents = np.array([(*source.shape[::-1], 1, 1)[:4] for source in sources], np.int64)
    pointers = np.array([source.ctypes.data for source in sources], np.uintp)
    arguments = (
        workload.op.encode(),
        len(sources),
        extents.ctypes.data,
        pointers.ctypes.data,
        workload.threads,
    )
    graphs, run = [shim().recurrence_new(*arguments) for _ in range(workload.copies)], shim().graph_run
    variant = Variant(lambda copy: run(graphs[copy]), lambda out: np.ctypeslib.as_array(out, like.shape))
    return owning(variant, shim().graph_free, *graphs)


def load(workload: Workload, dtype: str, positions: int, sequences: int, flash: bool, repack: bool) -> int:
    if workload.suite in GGUF_SUITES:
        path = models.gguf_file(dtype)
    else:
        path = converted(models.folder(workload), "encoder" if workload.op == "embed" else "generator", dtype)
    context = shim().model_new(bytes(path), positions, 512, sequences, flash, repack, workload.threads, False)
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
        tokens = [first]
        for position in range(len(prompt), len(prompt) + new):
            tokens.append(feed(tokens[-1:], position))
        return tokens

    call = decode if new else lambda _: [feed(prompt[workload.depth :], workload.depth)]
    return owning(Variant(call), shim().model_free, context)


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
