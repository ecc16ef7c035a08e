"""The models and texts of the `model` suite."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from .install import ROOT
from .workloads import Workload

GENERATOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = (ROOT / "LICENSE-APACHE").read_text().split()


@cache
def folder(workload_op: str) -> str:
    name = ENCODER if workload_op == "embed" else GENERATOR
    return snapshot_download(name, allow_patterns=["*.json", "model.safetensors", "merges.txt", "vocab.txt"])


def inputs(workload: Workload) -> tuple[list[str], list[list[int]]]:
    """The texts, and their tokens."""
    saved = json.loads(Path(workload.folder, "texts.json").read_text())
    return saved["texts"], saved["ids"]


def reference(workload: Workload) -> np.ndarray:
    """transformers' embeddings, or its likeliest first tokens: more for 8 bits, which move the logits."""
    import torch
    from transformers import AutoModel, AutoModelForCausalLM

    tokenizer = Tokenizer.from_file(f"{folder(workload.op)}/tokenizer.json")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if workload.op == "embed":
        texts = [" ".join(WORDS[40 * i :][: 5 + 37 * i % 150]) for i in range(workload.shape[0])]
    else:
        texts = [tokenizer.decode(tokenizer.encode(" ".join(WORDS * 3)).ids[: workload.shape[0]])]
    ids = [tokenizer.encode(text).ids for text in texts]
    Path(workload.folder, "texts.json").write_text(json.dumps({"texts": texts, "ids": ids}))

    with torch.inference_mode():
        if workload.op == "embed":
            model: Any = AutoModel.from_pretrained(folder(workload.op))
            return normalised(
                [model(torch.tensor([text])).last_hidden_state[0].mean(0).numpy() for text in ids]
            )
        model = AutoModelForCausalLM.from_pretrained(folder(workload.op), dtype=torch.float32)
        logits = model(torch.tensor(ids), logits_to_keep=1).logits[0, -1]
        return logits.topk(20 if workload.dtype == "i8" else 3).indices.numpy()


def normalised(rows: Any) -> np.ndarray:
    return np.asarray(rows) / np.linalg.norm(rows, axis=-1, keepdims=True)


def in_sorted_batches(ids: list[list[int]], size: int, embed: Any) -> np.ndarray:
    """Embeds texts of like length together, as sentence-transformers does, to keep padding low."""
    order = np.argsort([len(text) for text in ids])
    batches = [embed([ids[i] for i in order[first : first + size]]) for first in range(0, len(ids), size)]
    return normalised(np.concatenate(batches)[np.argsort(order)])
