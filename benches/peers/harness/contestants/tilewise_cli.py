"""Tilewise on whole models: the `tilewise` binary, by the speeds that it reports.

Each call is a new process, so unlike the peers it gets no warm-up.
"""

import json
import re
import subprocess
from collections.abc import Callable
from functools import partial
from typing import Any

from .. import install, models
from ..worker import Variant, Variants
from ..workloads import Workload


def prepare(workload: Workload) -> Variants:
    """We round as far as a peer may. Each variant is a value for --weights and one for --activations."""
    if workload.op == "embed":
        kinds = {"f32": ("stored", "auto"), "bf16": ("bf16", "bf16")}
    elif workload.dtype == "bf16":
        kinds = {"f32": ("stored", "auto"), "bf16": ("stored", "bf16")}
    elif workload.dtype == "i8":
        kinds = {"i16": ("int8", "auto"), "i8": ("int8", "int8")}
    else:
        kinds = {"default": ("stored", "auto")}
    call = embed if workload.op == "embed" else generate
    return {
        name: partial(self_timed, partial(call, workload, ["--weights", weights, "--activations", rounding]))
        for name, (weights, rounding) in kinds.items()
    }


def self_timed(call: Callable[[int], tuple[Any, float]]) -> Variant:
    return Variant(call, lambda result: result[0], lambda result: result[1])


def tilewise(workload: Workload, *arguments: str) -> subprocess.CompletedProcess[str]:
    model = models.gguf_file(workload.dtype) if workload.suite == "gguf" else models.folder(workload)
    options = ["--json", "--threads", str(workload.threads), "--model", str(model)]
    command = [str(install.cli()), *arguments, *options]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True)


def generate(workload: Workload, flags: list[str], _: int) -> tuple[Any, float]:
    (texts, ids), new = models.inputs(workload), workload.shape[1]
    report = json.loads(tilewise(workload, "generate", texts[0], "--max-tokens", str(new + 1), *flags).stdout)
    if report["prompt_ids"] != ids[0] or len(report["ids"]) <= new // 2:
        raise RuntimeError("the prompt was tokenised differently, or the text ended too early to time")
    return report["ids"], new / report["decode_tokens_per_s"] if new else len(ids[0]) / report[
        "prefill_tokens_per_s"
    ]


def embed(workload: Workload, flags: list[str], _: int) -> tuple[Any, float]:
    done = tilewise(workload, "embed", *models.inputs(workload)[0], *flags)
    tokens, rate = re.findall(r"(\d+) tokens at (\d+)/s", done.stderr)[0]
    return [json.loads(line)["embedding"] for line in done.stdout.splitlines()], int(tokens) / int(rate)
