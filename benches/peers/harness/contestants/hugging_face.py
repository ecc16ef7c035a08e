"""transformers on whole models."""

from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModel, AutoModelForCausalLM

from .. import models
from ..worker import Variant, Variants
from ..workloads import Workload

TYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


def prepare(workload: Workload) -> Variants:
    torch.set_num_threads(workload.threads)
    torch.set_grad_enabled(False)
    if workload.op == "embed":
        return {
            f"{name} in batches of {size}": partial(embed, workload, dtype, size)
            for name, dtype in TYPES.items()
            for size in (2, 4, 8)
        }
    types = {"dynamic int8": torch.float32} if workload.dtype == "i8" else TYPES
    return {name: partial(generate, workload, dtype) for name, dtype in types.items()}


def generate(workload: Workload, dtype: torch.dtype) -> Variant:
    model: Any = AutoModelForCausalLM.from_pretrained(models.folder(workload), dtype=dtype)
    if workload.dtype == "i8":
        model = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    prompt, new = torch.tensor(models.inputs(workload)[1]), workload.shape[1]
    if not new:
        return Variant(lambda _: model(prompt, logits_to_keep=1).logits.argmax(-1)[0])
    state = model(prompt, logits_to_keep=1)

    def decode(_: int) -> torch.Tensor:
        tokens = [state.logits.argmax(-1)]
        for _step in range(new):
            tokens.append(model(tokens[-1], past_key_values=state.past_key_values).logits.argmax(-1))
        state.past_key_values.crop(-new)
        return torch.cat(tokens).flatten()

    return Variant(decode)


def embed(workload: Workload, dtype: torch.dtype, size: int) -> Variant:
    model: Any = AutoModel.from_pretrained(models.folder(workload), dtype=dtype)
    texts = models.inputs(workload)[1]

    def pooled(batch: list[list[int]]) -> np.ndarray:
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(text) for text in batch], batch_first=True)
        real = ids != 0
        return (model(ids, attention_mask=real).last_hidden_state.float() * real[..., None]).sum(1).numpy()

    return Variant(lambda _: models.in_sorted_batches(texts, size, pooled))
