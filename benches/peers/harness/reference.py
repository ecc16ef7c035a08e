"""Writes a workload's random inputs, and works out the answer that every contestant must give."""

from collections.abc import Callable
from math import erf
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, dequantize

from . import models, recurrence
from .shim import quantized
from .worker import visible
from .workloads import MODEL_SUITES, Workload


def softmax(x: np.ndarray) -> np.ndarray:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def rms_norm(x: np.ndarray) -> np.ndarray:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)


FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "tanh": np.tanh,
    "gelu": lambda x: x * (1 + np.vectorize(erf)(x / np.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
    "swish": lambda x: x / (1 + np.exp(-x)),
    "softmax": softmax,
    "layer_norm": lambda x: rms_norm(x - x.mean(-1, keepdims=True)),
    "rms_norm": rms_norm,
}


def prepare(workload: Workload) -> np.ndarray:
    rng = np.random.default_rng(0)

    def write(name: str, *shape: int, dtype: str = "f32", positive: bool = False) -> np.ndarray:
        """Values that `dtype` holds exactly, stored as f32."""
        x = rng.standard_normal(shape, np.float32)
        if dtype == "i8":
            x = np.clip(np.rint(x * 25), -128, 127)
        elif dtype != "f32":
            x = (x.view(np.uint32) & 0xFFFF0000).view(np.float32)
            x = x.astype(np.float16).astype(np.float32) if dtype == "f16" else x
        x = np.abs(x) + np.float32(1e-3) if positive else x
        x.tofile(Path(workload.folder, f"{name}.f32"))
        return x

    def write_blocks(n: int, k: int) -> np.ndarray:
        blocks = quantized(rng.standard_normal((n, k), np.float32) / np.float32(50), workload.dtype)
        blocks.tofile(Path(workload.folder, "b.blocks"))
        return dequantize(blocks, GGMLQuantizationType[workload.dtype])

    if workload.suite in MODEL_SUITES:
        return models.reference(workload)
    if workload.suite == "recurrent":
        return recurrence.prepare(workload)
    if workload.suite == "gemm":
        m, n, k = workload.shape
        return write("a", m, k) @ write("b", n, k, dtype=workload.dtype).T
    if workload.op == "experts":
        m, n, k, choices, experts = workload.shape
        b, a = write_blocks(experts * n, k), write("a", m, k)
        ids = rng.random((m, experts)).argsort(1).reshape(m, -1, choices).swapaxes(0, 1)
        ids.astype(np.float32).tofile(Path(workload.folder, "ids.f32"))
        return np.take_along_axis((a @ b.T).reshape(m, experts, n), ids[0][..., None], 1)
    if workload.suite == "blocks":
        m, n, k = workload.shape
        b = write_blocks(n, k)
        return write("a", m, k) @ b.T
    if workload.suite == "maths":
        y = FUNCTIONS[workload.op](
            write("x", *workload.shape, positive=workload.op == "log").astype(np.float64)
        )
        weight, bias = write("weight", workload.shape[1]), write("bias", workload.shape[1])
        return {"rms_norm": y * weight, "layer_norm": y * weight + bias}.get(workload.op, y)
    if workload.suite == "reduce":
        return getattr(write("x", *workload.shape, dtype=workload.dtype), workload.op)(workload.axis)

    batch, heads, kv_heads, queries, keys, dim = workload.shape
    q, (key, value) = (
        write("q", batch, heads, queries, dim),
        (write(name, batch, kv_heads, keys, dim) for name in "kv"),
    )
    out, seen, cap = np.empty_like(q), visible(workload), workload.soft_cap
    for b, h in np.ndindex(batch, heads):
        scores = q[b, h] @ key[b, h * kv_heads // heads].T / np.float32(np.sqrt(dim))
        scores = cap * np.tanh(scores / cap) if cap else scores
        out[b, h] = softmax(np.where(seen, scores, -np.inf)) @ value[b, h * kv_heads // heads]
    return out


def disagreement(workload: Workload, variant: str, got: np.ndarray, want: np.ndarray) -> str | None:
    """Why an answer is wrong, if it is."""
    if workload.op in ("prefill", "decode"):
        return models.unlikely_token(workload, tuple(map(int, got)))
    if got.size != want.size:
        return f"it has {got.size} elements, not {want.size}"
    narrow = any(mark in variant or mark in workload.dtype for mark in ("16", "8"))
    narrow |= workload.suite == "blocks"
    error = np.abs(got - want.ravel()).max() / np.abs(want).max()
    # llama.cpp looks GELU up in a table of f16 values, whatever the weights are.
    tolerance = 5e-2 if narrow else 5e-3 if workload.op == "embed" else 1e-3
    return None if error <= tolerance else f"it is off by {error:.1e} of the largest value"
