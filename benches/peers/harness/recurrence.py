"""The inputs of the suite `recurrent`, and its answers in f64.

Queries and keys come normalised, and head h reads key head h % key_heads, as ggml has it.
"""

from pathlib import Path

import numpy as np

from .worker import read_input
from .workloads import Workload


def shapes(workload: Workload) -> dict[str, tuple[int, ...]]:
    if workload.op == "conv":
        tokens, channels, taps = workload.shape
        return {"x": (tokens, channels), "weight": (channels, taps)}
    sequences, tokens, key_heads, heads, key_dim, value_dim = workload.shape
    keys, scalars = (sequences, tokens, key_heads, key_dim), (sequences, tokens, heads)
    state = (sequences, heads, key_dim, value_dim)
    return {
        "q": keys,
        "k": keys,
        "v": (*scalars, value_dim),
        "g": scalars,
        "factors": scalars,
        "state": state,
    }


def inputs(workload: Workload) -> dict[str, np.ndarray]:
    return {name: read_input(workload, name, *shape) for name, shape in shapes(workload).items()}


def rates(workload: Workload) -> np.ndarray:
    """Mamba-2's A: each head's log decay over its step size."""
    return -np.linspace(0.05, 1, workload.shape[3], dtype=np.float32)


def prepare(workload: Workload) -> np.ndarray:
    rng = np.random.default_rng(0)
    x = {name: rng.standard_normal(shape) for name, shape in shapes(workload).items()}
    if workload.op != "conv":
        x |= {name: x[name] / np.linalg.norm(x[name], axis=-1, keepdims=True) for name in "qk"}
        x["factors"] = rng.uniform(0.1, 0.9, x["factors"].shape)
        x["g"] = x["factors"] * rates(workload)
    for name, values in x.items():
        values.astype(np.float32).tofile(Path(workload.folder, f"{name}.f32"))
    if workload.op == "conv":
        tokens, _, taps = workload.shape
        padded = np.pad(x["x"], ((taps - 1, 0), (0, 0)))
        return np.sum([padded[tap : tap + tokens] * x["weight"][:, tap] for tap in range(taps)], axis=0)

    _, tokens, key_heads, heads, key_dim, _ = workload.shape
    q, k = (np.tile(x[name], (heads // key_heads, 1))[..., None, :] for name in "qk")
    state, out = x["state"], np.empty_like(x["v"])
    for t in range(tokens):
        state *= np.exp(x["g"][:, t, :, None, None])
        error = x["v"][:, t, :, None] - (k[:, t] @ state if workload.op == "delta" else 0)
        state += k[:, t].swapaxes(2, 3) * (x["factors"][:, t, :, None, None] * error)
        out[:, t] = (q[:, t] @ state)[:, :, 0]
    return out / np.sqrt(key_dim) if workload.op == "delta" else out
