"""Runs programs with and without the plug-in, and reads its counts."""

import os
import re
import subprocess
import tempfile
from dataclasses import dataclass

import numpy as np


def environment(plugin, variable="GGML_BACKEND_PATH"):
    return os.environ | ({variable: str(plugin)} if plugin else {}) | {"TILEWISE_GGML_STATS": "1"}


def tallies(log):
    """For each operation, how many the plug-in took and how many it declined."""
    found = re.findall(r"tilewise: (\w+) taken (\d+), declined (\d+)", log)
    return {name: (int(taken), int(declined)) for name, taken, declined in found}


def execute(command, plugin=None, text="", variable="GGML_BACKEND_PATH"):
    words = [str(word) for word in command]
    done = subprocess.run(
        words, input=text, env=environment(plugin, variable), capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise RuntimeError(f"status {done.returncode}: {done.stdout[-2000:]}{done.stderr[-500:]}")
    return done


@dataclass
class Outcome:
    # A row for each token.
    logits: np.ndarray
    log: str

    @property
    def tallies(self):
        return tallies(self.log)


def logits(build, model, tokens, plugin=None, **settings):
    """`logits.cpp` lists the settings."""
    with tempfile.NamedTemporaryFile() as out:
        command = [build.program("logits"), model, out.name, *(f"{k}={v}" for k, v in settings.items())]
        log = execute(command, plugin, " ".join(map(str, tokens))).stderr
        rows = len(tokens) * settings.get("contexts", 1)
        return Outcome(np.fromfile(out.name, np.float32).reshape(rows, -1), log)


def quantize(build, model, out, file_type):
    execute([build.program("logits"), model, out, f"quantize={int(file_type)}"])
    return out


def typical_error(got, want):
    """The median over tokens of the normalised mean squared error.

    The two sides round differently, so now and then a router picks another expert for a token.
    """
    got, want = got.astype(np.float64), want.astype(np.float64)
    return float(np.median(np.square(got - want).sum(1) / np.square(want).sum(1)))
