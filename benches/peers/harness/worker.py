"""Runs one Python contestant in a process of its own.

Requests and replies are JSON, one a line. `{"prepare": workload}` sets up each variant, writes its
answer to `answer-N.f32` in the workload's folder, and replies `{"variants": [names]}`.
`{"time": N}` replies `{"seconds": s}`. Either may reply `{"error": reason}`.
"""

import importlib
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from math import prod
from pathlib import Path
from statistics import median_low
from time import perf_counter
from typing import Any

import numpy as np

from .workloads import Workload

TIMING_SECONDS, EMPTY_SECONDS = 0.15, 0.01
# The contestants that are called as Python libraries, whose overhead is taken off.
PYTHON_LIBRARIES = ("pytorch", "numpy_peer", "onnx_runtime")


@dataclass
class Variant:
    # Runs once on the given copy of the inputs.
    call: Callable[[int], Any]
    # Turns what `call` returns into an array in the reference's order.
    answer: Callable[[Any], Any] = np.asarray
    # For a call that times itself: finds the seconds in what it returns.
    seconds: Callable[[Any], float] | None = None
    # The same call with next to nothing to do.
    empty: "Variant | None" = None


# Each is set up on demand, so that one that fails does not take the others with it.
Variants = dict[str, Callable[[], Variant]]


def read_input(workload: Workload, name: str, *shape: int) -> np.ndarray:
    return np.fromfile(Path(workload.folder, f"{name}.f32"), np.float32, prod(shape)).reshape(shape)


def attention_inputs(workload: Workload) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    batch, heads, kv_heads, queries, keys, dim = workload.shape
    k, v = (read_input(workload, name, batch, kv_heads, keys, dim) for name in "kv")
    return read_input(workload, "q", batch, heads, queries, dim), k, v


def visible(workload: Workload) -> np.ndarray:
    """Which keys each query sees."""
    queries, keys = workload.shape[3:5]
    behind = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    return (behind >= (0 if workload.causal else -keys)) & (behind < (workload.window or keys))


class Worker:
    def __init__(self, module: str) -> None:
        self.module = module
        self.variants: list[Variant] = []
        self.copies = 1
        self.calls = count(1)

    def prepare(self, workload: Workload) -> dict[str, Any]:
        self.variants, self.copies = [], workload.copies
        names: list[str] = []
        contestant = importlib.import_module(f"harness.contestants.{self.module}")
        for name, make in contestant.prepare(workload).items():
            try:
                variant = make()
                if self.module in PYTHON_LIBRARIES:
                    variant.empty = contestant.prepare(workload.emptied())[name]()
                    variant.empty.call(0)
                answer = np.asarray(variant.answer(variant.call(0)), np.float32)
            except Exception as error:
                print(
                    f"{workload.name}: {self.module} cannot run as {name}: {str(error)[:300]}",
                    file=sys.stderr,
                )
                continue
            answer.tofile(Path(workload.folder, f"answer-{len(names)}.f32"))
            self.variants.append(variant)
            names.append(name)
        return {"variants": names}

    def time(self, variant: Variant) -> dict[str, Any]:
        seconds = self.median_seconds(variant, self.copies, TIMING_SECONDS)
        overhead = self.median_seconds(variant.empty, 1, EMPTY_SECONDS) if variant.empty else 0
        # The machine's speed may change between the two, so something is always left.
        return {"seconds": max(seconds - overhead, seconds / 10)}

    def median_seconds(self, variant: Variant, copies: int, duration: float) -> float:
        started, times = perf_counter(), []
        while perf_counter() - started < duration:
            copy = next(self.calls) % copies
            call_started = perf_counter()
            result = variant.call(copy)
            elapsed = perf_counter() - call_started
            times.append(variant.seconds(result) if variant.seconds else elapsed)
        return median_low(times)


def main() -> None:
    # Whatever a peer prints goes to standard error, not into the replies.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    worker = Worker(sys.argv[1])
    for request in map(json.loads, sys.stdin):
        try:
            reply = (
                worker.prepare(Workload(**request["prepare"]))
                if "prepare" in request
                else worker.time(worker.variants[request["time"]])
            )
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
