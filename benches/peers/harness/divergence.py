"""How far each quantised file, or a 4-bit cache, moves a model's predictions, in llama.cpp and in Tilewise.

The reference is transformers in f32 on the 16-bit weights. Tilewise's side is a test of the command,
which prints the table. It fails if our divergence exceeds 1.05 times llama.cpp's, or for the cache 1.0 times,
by more than two standard errors.
"""

import json
import os
from ctypes import c_int
from pathlib import Path
from subprocess import check_output
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from . import install, models
from .shim import converted, shim

MIXTURES = ["Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0"]
# The tokens in one text.
TOKENS = 512
# A model is nearly sure of a text that it has learnt by heart, so these are pages of our own. They are
# taken from one commit, so that editing them moves no figure.
COMMIT = "21d04c5"
PAGES = ["architecture", "attention", "cache", "contributing", "ipu", "numerics", "performance", "primitives"]


def texts(folder: str, tokens: int) -> list[list[int]]:
    """The start of every page, then the next part of every page, and so on, up to `tokens` in all.

    Each is a user's turn, since the model is tuned for chat.
    """
    template: Any = AutoTokenizer.from_pretrained(folder)
    tokenizer = models.tokenizer_of(folder)
    show = [["git", "show", f"{COMMIT}:docs/{name}.md"] for name in PAGES]
    pages = [tokenizer.encode(check_output(git, cwd=install.ROOT, encoding="utf-8")).ids for git in show]
    starts = range(0, max(map(len, pages)), TOKENS)
    ids = []
    for rest in [page[start:] for start in starts for page in pages if start < len(page)]:
        turn = {"role": "user", "content": tokenizer.decode(rest)}
        ids.append(tokenizer.encode(template.apply_chat_template([turn], tokenize=False)).ids[:TOKENS])
    return ids[: max(1, tokens // TOKENS)]


def theirs(path: Path, ids: list[list[int]], exact: list[torch.Tensor], has_4_bit_cache: bool) -> list[float]:
    """The divergence at each token."""
    context = shim().model_new(bytes(path), TOKENS, TOKENS, 1, True, True, 2, has_4_bit_cache)
    each: list[float] = []
    for text, want in zip(ids, exact, strict=True):
        pointer = shim().model_score(context, (c_int * len(text))(*text), len(text))
        got = torch.from_numpy(np.ctypeslib.as_array(pointer, want.shape)).double().log_softmax(-1)
        each += (want.exp() * (want - got)).sum(-1).tolist()
    shim().model_free(context)
    return each


def measure(of_cache: bool, tokens: int, only: str) -> None:
    folder = models.snapshot(models.GENERATOR if of_cache else models.LARGER_GENERATOR)
    ids = texts(folder, tokens)
    with torch.inference_mode():
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        exact = [model(torch.tensor([text])).logits[0].double().log_softmax(-1).float() for text in ids]
        del model
    mixtures = [mixture for mixture in MIXTURES if only in mixture]
    paths = [converted(folder, "generator", "f32")] if of_cache else map(models.gguf_file, mixtures)
    files = [[str(path), theirs(path, ids, exact, of_cache)] for path in paths]
    with TemporaryDirectory(dir=install.INSTALLED) as work:
        torch.cat(exact).numpy().tofile(Path(work, "exact.f32"))
        Path(work, "files.json").write_text(json.dumps([ids, files, of_cache]))
        test = (
            "cargo test --release --package tilewise --bin tilewise beside_llama_cpp -- --ignored --nocapture"
        )
        variables = os.environ | {"TILEWISE_DIVERGENCE": work}
        if " 1 passed;" not in check_output(test.split(), cwd=install.ROOT, env=variables, text=True):
            raise RuntimeError("the command has no test beside_llama_cpp")
