"""NumPy. What it has no function for is made of those that it has."""

from functools import partial

import numpy as np

from ..reference import FUNCTIONS
from ..worker import Variant, Variants, read_input
from ..workloads import Workload


def prepare(workload: Workload) -> Variants:
    if workload.dtype == "bf16" or workload.op == "gelu":
        raise NotImplementedError("NumPy has no bf16" if workload.dtype == "bf16" else "NumPy has no erf")
    return {"default": partial(maths if workload.suite == "maths" else reduce, workload)}


def maths(workload: Workload) -> Variant:
    x, function = read_input(workload, "x", *workload.shape), FUNCTIONS[workload.op]
    weight, bias = (read_input(workload, name, workload.shape[1]) for name in ("weight", "bias"))
    out = np.empty_like(x)
    if isinstance(function, np.ufunc):
        return Variant(lambda _: function(x, out=out))
    if workload.op == "layer_norm":
        return Variant(lambda _: function(x) * weight + bias)
    return Variant(lambda _: function(x) * weight if workload.op == "rms_norm" else function(x))


def reduce(workload: Workload) -> Variant:
    x = read_input(workload, "x", *workload.shape)
    copies = [
        x.astype({"f32": "f4", "f16": "f2", "i8": "i1"}[workload.dtype]) for _ in range(workload.copies)
    ]
    if workload.op == "sum":
        total = np.int32 if workload.dtype == "i8" else np.float32
        return Variant(lambda copy: np.add.reduce(copies[copy], workload.axis, total))
    if workload.op == "max":
        return Variant(lambda copy: np.maximum.reduce(copies[copy], workload.axis))
    return Variant(lambda copy: copies[copy].argmax())
