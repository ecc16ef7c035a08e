"""The models and texts of the `model` and `gguf` suites."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from .install import ROOT
from .shim import quantized_model
from .workloads import Workload

GENERATOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_GENERATOR = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = (ROOT / "LICENSE-APACHE").read_text().split()


@cache
def snapshot(name: str) -> str:
    return snapshot_download(name, allow_patterns=["*.json", "model.safetensors", "merges.txt", "vocab.txt"])


def folder(workload: Workload) -> str:
    generator = LARGER_GENERATOR if workload.suite == "gguf" else GENERATOR
    return snapshot(ENCODER if workload.op == "embed" else generator)


def gguf_file(mixture: str) -> Path:
    return quantized_model(snapshot(LARGER_GENERATOR), "larger", mixture)


def tokenizer_of(model_folder: str) -> Tokenizer:
    tokenizer = Tokenizer.from_file(f"{model_folder}/tokenizer.json")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


@cache
def likeliest_after(model_folder: str, ids: tuple[int, ...]) -> np.ndarray:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    logits = model(torch.tensor([ids]), logits_to_keep=1).logits[0, -1]
    return logits.argsort(descending=True).numpy()


def inputs(workload: Workload) -> tuple[list[str], list[list[int]]]:
    """The texts, and their tokens."""
    saved = json.loads(Path(workload.folder, "texts.json").read_text())
    return saved["texts"], saved["ids"]


def reference(workload: Workload) -> np.ndarray:
    """transformers' embeddings, or its likeliest first tokens: more for quantised weights, which move the logits."""
    import torch
    from transformers import AutoModel

    tokenizer = tokenizer_of(folder(workload))
    if workload.op == "embed":
        texts = [" ".join(WORDS[40 * i :][: 5 + 37 * i % 150]) for i in range(workload.shape[0])]
    else:
        texts = [tokenizer.decode(tokenizer.encode(" ".join(WORDS * 3)).ids[: workload.shape[0]])]
    ids = [tokenizer.encode(text).ids for text in texts]
    Path(workload.folder, "texts.json").write_text(json.dumps({"texts": texts, "ids": ids}))

    with torch.inference_mode():
        if workload.op == "embed":
            model: Any = AutoModel.from_pretrained(folder(workload))
            return normalised(
                [model(torch.tensor([text])).last_hidden_state[0].mean(0).numpy() for text in ids]
            )
        return likeliest_after(folder(workload), tuple(ids[0]))[: 3 if workload.dtype == "bf16" else 20]


def normalised(rows: Any) -> np.ndarray:
    return np.asarray(rows) / np.linalg.norm(rows, axis=-1, keepdims=True)


def in_sorted_batches(ids: list[list[int]], size: int, embed: Any) -> np.ndarray:
    """Embeds texts of like length together, as sentence-transformers does, to keep padding low."""
    order = np.argsort([len(text) for text in ids])
    batches = [embed([ids[i] for i in order[first : first + size]]) for first in range(0, len(ids), size)]
    return normalised(np.concatenate(batches)[np.argsort(order)])
