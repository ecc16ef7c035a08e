"""How far each quantised file moves a model's predictions, in llama.cpp and in Tilewise.

The reference is transformers in f32 on the 16-bit weights. Tilewise's side is a test of the command,
which prints the table and fails if our divergence is more than 5% above llama.cpp's.
"""

import json
from ctypes import c_int
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from . import install, models
from .shim import shim

MIXTURES = ["Q8_0", "Q4_K_M", "Q4_0"]
TOKENS = 256


def theirs(path: Path, ids: list[int], exact: torch.Tensor) -> float:
    context = shim().model_new(bytes(path), 512, 512, 1, True, True, 2)
    total = 0.0
    for position, token in enumerate(ids):
        pointer = shim().model_feed(context, (c_int * 1)(token), 1, position)
        got = torch.from_numpy(np.ctypeslib.as_array(pointer, exact.shape[1:])).double().log_softmax(-1)
        total += float((exact[position].exp() * (exact[position] - got)).sum())
    shim().model_free(context)
    return total / len(ids)


def measure() -> None:
    folder = models.snapshot(models.LARGER_GENERATOR)
    ids = models.tokenizer_of(folder).encode(" ".join(models.WORDS)).ids[:TOKENS]
    with torch.inference_mode():
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        exact = model(torch.tensor([ids])).logits[0].double().log_softmax(-1)
        del model
    paths = [models.gguf_file(mixture) for mixture in MIXTURES]
    files = [[str(path), theirs(path, ids, exact)] for path in paths]
    with TemporaryDirectory(dir=install.INSTALLED) as work:
        exact.float().numpy().tofile(Path(work, "exact.f32"))
        Path(work, "files.json").write_text(json.dumps([ids, files]))
        test = "test --release --package tilewise --bin tilewise beside_llama_cpp -- --ignored --nocapture"
        install.run("cargo", *test.split(), folder=install.ROOT, TILEWISE_DIVERGENCE=work)
