"""llama.cpp with our plug-in, and its default settings."""

import ctypes
from functools import partial

from .. import install
from ..shim import shim
from ..worker import Variants
from ..workloads import Workload
from .llama_cpp import generate


def prepare(workload: Workload) -> Variants:
    # The plug-in looks for a ggml that is loaded already.
    shim()
    if not ctypes.CDLL(str(install.plugin())).ggml_tilewise_init():
        raise RuntimeError("the plug-in did not start")
    return {"default": partial(generate, workload, workload.dtype, flash=True)}
