"""Tilewise on whole models: the `tilewise` binary, by the speeds that it reports.

Each call is a new process, so unlike the peers it gets no warm-up.
"""

import json
import re
import subprocess
from functools import partial
from typing import Any

from .. import install, models
from ..worker import Variant, Variants
from ..workloads import Workload


def prepare(workload: Workload) -> Variants:
    call = partial(embed if workload.op == "embed" else generate, workload)
    return {"default": lambda: Variant(call, lambda result: result[0], lambda result: result[1])}


def tilewise(workload: Workload, *arguments: str) -> subprocess.CompletedProcess[str]:
    model = models.gguf_file(workload.dtype) if workload.suite == "gguf" else models.folder(workload)
    options = ["--json", "--threads", str(workload.threads), "--model", str(model)]
    return subprocess.run([install.cli(), *arguments, *options], capture_output=True, text=True, check=True)


def generate(workload: Workload, _: int) -> tuple[Any, float]:
    (texts, ids), new = models.inputs(workload), workload.shape[1]
    weights = "int8" if workload.dtype == "i8" else "stored"
    report = json.loads(
        tilewise(workload, "generate", texts[0], "--max-tokens", str(new + 1), "--weights", weights).stdout
    )
    if report["prompt_ids"] != ids[0] or len(report["ids"]) <= new // 2:
        raise RuntimeError("the prompt was tokenised differently, or the text ended too early to time")
    return report["ids"][:1], new / report["decode_tokens_per_s"] if new else len(ids[0]) / report[
        "prefill_tokens_per_s"
    ]


def embed(workload: Workload, _: int) -> tuple[Any, float]:
    done = tilewise(workload, "embed", *models.inputs(workload)[0])
    tokens, rate = re.findall(r"(\d+) tokens at (\d+)/s", done.stderr)[0]
    return [json.loads(line)["embedding"] for line in done.stdout.splitlines()], int(tokens) / int(rate)
