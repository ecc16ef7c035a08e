"""`tilewise.optimize` against stock transformers, end to end from Python: speed, memory and accuracy.

The variants of a model share one process, and so PyTorch's threads. They take turns, and medians are compared.
"""

import gc
import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from time import perf_counter
from typing import Any

import tilewise
import torch
import transformers
from sentence_transformers import SentenceTransformer

from . import models
from .report import duration, table

THREADS, ROUNDS = 2, 3
PROMPT, NEW_TOKENS, TRANSCRIPT_TOKENS, TEXTS = 512, 32, 64, 128
WHISPER = "openai/whisper-small"
TYPES = {
    "f32": torch.float32,
    "bf16": torch.bfloat16,
    "dynamic int8": torch.float32,
    "ours": "auto",
    "ours, loaded in bf16": torch.bfloat16,
}
Seconds = dict[str, float]


@dataclass
class Task:
    name: str
    weights: Any
    load: Callable[[Any], Any]
    # Runs a model once, and times each phase.
    time: Callable[[Any], Seconds]
    outputs: Callable[[Any], torch.Tensor]
    # How far outputs are from those in f32.
    error: Callable[[torch.Tensor, torch.Tensor], str]
    # Whether the checkpoint is, so that our last variant would repeat the one before.
    is_bf16: bool = False


def divergence(exact: torch.Tensor, logits: torch.Tensor) -> str:
    p, q = exact.log_softmax(-1), logits.log_softmax(-1)
    return f"KL {(p.exp() * (p - q)).sum(-1).mean():.1e}"


def cosine_distance(exact: torch.Tensor, embeddings: torch.Tensor) -> str:
    return f"1 - cosine {1 - torch.cosine_similarity(exact.double(), embeddings.double()).mean():.1e}"


def timed(call: Callable[[], Any]) -> float:
    start = perf_counter()
    call()
    return perf_counter() - start


def text_ids(tokenizer: Any, count: int) -> torch.Tensor:
    return torch.tensor([tokenizer(" ".join(models.WORDS[:count])).input_ids[:count]])


def generation(name: str, repository: str, weights: str | None) -> Task:
    folder = models.snapshot(repository)
    ids = text_ids(transformers.AutoTokenizer.from_pretrained(folder), PROMPT)

    def time(model: Any) -> Seconds:
        times = [perf_counter()]

        def note_time(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            times.append(perf_counter())
            return scores

        length = {"min_new_tokens": NEW_TOKENS + 1, "max_new_tokens": NEW_TOKENS + 1}
        model.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=[note_time], **length)
        return {"prompt": times[1] - times[0], "decode": times[-1] - times[1]}

    def load(dtype: Any) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)

    return Task(name, weights, load, time, lambda model: model(ids).logits, divergence, is_bf16=True)


def embedding() -> Task:
    texts = [" ".join(models.WORDS[5 * i :][: 5 + 37 * i % 150]) for i in range(TEXTS)]

    def load(dtype: Any) -> Any:
        return SentenceTransformer(
            models.snapshot(models.ENCODER), device="cpu", model_kwargs={"dtype": dtype}
        )

    def encode(model: Any) -> Any:
        return model.encode(texts, convert_to_tensor=True)

    return Task(
        "all-MiniLM-L6-v2",
        "q8_0",
        load,
        lambda model: {"batch": timed(lambda: encode(model))},
        encode,
        cosine_distance,
    )


def transcription() -> Task:
    """Thirty seconds of noise, and as many tokens as so much speech has. The time depends on nothing else."""
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    sound = torch.randn(30 * 16_000, generator=torch.Generator().manual_seed(1)) / 10
    features = processor(sound.numpy(), sampling_rate=16_000, return_tensors="pt").input_features
    ids = text_ids(processor.tokenizer, TRANSCRIPT_TOKENS)

    def load(dtype: Any) -> Any:
        return transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER, dtype=dtype)

    def time(model: Any) -> Seconds:
        length = {"min_new_tokens": TRANSCRIPT_TOKENS, "max_new_tokens": TRANSCRIPT_TOKENS}
        return {
            "transcription": timed(lambda: model.generate(features.to(model.dtype), language="en", **length))
        }

    def outputs(model: Any) -> Any:
        return model(features.to(model.dtype), decoder_input_ids=ids).logits

    return Task("whisper-small", "q8_0", load, time, outputs, divergence)


TASKS: dict[str, Callable[[], Task]] = {
    "SmolLM2-1.7B": lambda: generation("SmolLM2-1.7B", models.LARGER_GENERATOR, "q4_k"),
    "SmolLM2-135M": lambda: generation("SmolLM2-135M", models.GENERATOR, None),
    "all-MiniLM-L6-v2": embedding,
    "whisper-small": transcription,
}


def variant(task: Task, name: str) -> Any:
    model = task.load(TYPES[name])
    if name.startswith("ours"):
        tilewise.optimize(model, weights=task.weights, progress=False)
    elif name == "dynamic int8":
        torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, inplace=True)
    return model


@torch.inference_mode()
def rows_of(task: Task, variants: dict[str, Any]) -> list[list[str]]:
    # This also warms each variant up.
    outputs = {name: task.outputs(model).float() for name, model in variants.items()}
    rounds = [{name: task.time(model) for name, model in variants.items()} for _ in range(ROUNDS)]
    rows = []
    for phase in rounds[0]["ours"]:
        seconds = {name: median(times[name][phase] for times in rounds) for name in variants}
        ratio = min(seconds["f32"], seconds["bf16"]) / seconds["ours"]
        rows.append(
            [
                f"{task.name}, {task.weights or 'as stored'}",
                phase,
                f"{ratio:.2f}",
                *map(duration, seconds.values()),
            ]
        )
    errors = ["" if name == "f32" else task.error(outputs["f32"], outputs[name]) for name in variants]
    return [row + [""] * (len(TYPES) - len(variants)) for row in [*rows, ["", "error", "", *errors]]]


def measure(only: str) -> None:
    torch.set_num_threads(THREADS)
    rows = []
    for name in (name for name in TASKS if only in name):
        task = TASKS[name]()
        rows += rows_of(
            task, {kind: variant(task, kind) for kind in list(TYPES)[: -1 if task.is_bf16 else None]}
        )
        gc.collect()
    print(table(["Model and our weights", "Phase", "Ratio", *TYPES], rows))
    if only in "SmolLM2-1.7B":
        resident, private = (size / 1e9 for size in resident_bytes())
        print(
            f"\nWith SmolLM2-1.7B in q4_k, {resident:.2f} GB are resident, and {private:.2f} GB are private."
        )


def resident_bytes() -> list[int]:
    """In all, and without mapped libraries, in a process that has imported only what a user would."""
    program = """
import sys, tilewise, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
tilewise.optimize(model, weights="q4_k", progress=False)
print(open("/proc/self/status").read())
"""
    command = [sys.executable, "-c", program, models.snapshot(models.LARGER_GENERATOR)]
    status = subprocess.check_output(command, text=True)
    return [1024 * int(size) for size in re.findall(r"(?:VmRSS|RssAnon):\s*(\d+)", status)]
