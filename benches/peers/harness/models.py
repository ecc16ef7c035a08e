"""The models and texts of the `model` and `gguf` suites."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from .install import ROOT
from .shim import quantized_model
from .workloads import GGUF_SUITES, Workload

GENERATOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_GENERATOR = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
COMMON_FILES = ["model.safetensors", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
GENERATOR_FILES = ["generation_config.json", "vocab.json", "merges.txt"]
ENCODER_FILES = ["modules.json", "sentence_bert_config.json", "1_Pooling/config.json", "vocab.txt"]
WORDS = (ROOT / "LICENSE-APACHE").read_text().split()


@cache
def snapshot(name: str) -> str:
    """Fetched a file at a time, since mirrors may lack the listing that `snapshot_download` needs."""
    for file in COMMON_FILES + (ENCODER_FILES if name == ENCODER else GENERATOR_FILES):
        hf_hub_download(name, file)
    return str(Path(hf_hub_download(name, "config.json")).parent)


def folder(workload: Workload) -> str:
    generator = LARGER_GENERATOR if workload.suite in GGUF_SUITES else GENERATOR
    return snapshot(ENCODER if workload.op == "embed" else generator)


def gguf_file(mixture: str) -> Path:
    return quantized_model(snapshot(LARGER_GENERATOR), "larger", mixture)


def tokenizer_of(model_folder: str) -> Tokenizer:
    tokenizer = Tokenizer.from_file(f"{model_folder}/tokenizer.json")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


@cache
def judge(model_folder: str) -> Any:
    """In f32, since a CPU without bf16 instructions must emulate that type."""
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model_folder, dtype="float32")


@cache
def ranks(model: Any, prompt: tuple[int, ...], new: tuple[int, ...]) -> list[int]:
    """How many tokens transformers prefers to each new one, when it is fed those before."""
    import torch

    with torch.inference_mode():
        logits = model(torch.tensor([prompt + new[:-1]]), logits_to_keep=len(new)).logits[0]
        return (logits > logits.gather(1, torch.tensor(new)[:, None])).sum(1).tolist()


def unlikely_token(workload: Workload, new: tuple[int, ...]) -> str | None:
    """Why a generator's tokens are wrong, if they are. Quantised weights move the logits more."""
    first, later = (3, 10) if workload.dtype == "bf16" else (20, 100)
    model = judge(folder(workload))
    for place, rank in enumerate(ranks(model, tuple(inputs(workload)[1][0]), new)):
        if rank >= (later if place else first):
            return f"transformers prefers {rank} others to its new token {place}"
    return None


def inputs(workload: Workload) -> tuple[list[str], list[list[int]]]:
    """The texts, and their tokens."""
    saved = json.loads(Path(workload.folder, "texts.json").read_text())
    return saved["texts"], saved["ids"]


def reference(workload: Workload) -> np.ndarray:
    """Writes the texts, and returns transformers' embeddings. Generators are checked by their own tokens."""
    import torch
    from transformers import AutoModel

    tokenizer = tokenizer_of(folder(workload))
    if workload.op == "embed":
        texts = [" ".join(WORDS[40 * i :][: 5 + 37 * i % 150]) for i in range(workload.shape[0])]
    else:
        texts = [tokenizer.decode(tokenizer.encode(" ".join(WORDS * 3)).ids[: workload.shape[0]])]
    ids = [tokenizer.encode(text).ids for text in texts]
    Path(workload.folder, "texts.json").write_text(json.dumps({"texts": texts, "ids": ids}))

    if workload.op != "embed":
        return np.empty(0)
    with torch.inference_mode():
        model: Any = AutoModel.from_pretrained(folder(workload))
        return normalised([model(torch.tensor([text])).last_hidden_state[0].mean(0).numpy() for text in ids])


def normalised(rows: Any) -> np.ndarray:
    return np.asarray(rows) / np.linalg.norm(rows, axis=-1, keepdims=True)


def in_sorted_batches(ids: list[list[int]], size: int, embed: Any) -> np.ndarray:
    """Embeds texts of like length together, as sentence-transformers does, to keep padding low."""
    order = np.argsort([len(text) for text in ids])
    batches = [embed([ids[i] for i in order[first : first + size]]) for first in range(0, len(ids), size)]
    return normalised(np.concatenate(batches)[np.argsort(order)])
