"""transformers on whole models."""

from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModel, AutoModelForCausalLM

from .. import models
from ..worker import Variant, Variants
from ..workloads import Workload


def prepare(workload: Workload) -> Variants:
    torch.set_num_threads(workload.threads)
    torch.set_grad_enabled(False)
    if workload.op == "embed":
        return {f"batches of {size}": partial(embed, workload, size) for size in (2, 4, 8)}
    return {"dynamic int8" if workload.dtype == "i8" else "f32": partial(generate, workload)}


def generate(workload: Workload) -> Variant:
    model: Any = AutoModelForCausalLM.from_pretrained(models.folder(workload), dtype=torch.float32)
    if workload.dtype == "i8":
        model = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    prompt, new = torch.tensor(models.inputs(workload)[1]), workload.shape[1]
    if not new:
        return Variant(lambda _: model(prompt, logits_to_keep=1).logits.argmax(-1)[0])
    state = model(prompt, logits_to_keep=1)

    def decode(_: int) -> torch.Tensor:
        token = first = state.logits.argmax(-1)
        for _step in range(new):
            token = model(token, past_key_values=state.past_key_values).logits.argmax(-1)
        state.past_key_values.crop(-new)
        return first[0]

    return Variant(decode)


def embed(workload: Workload, size: int) -> Variant:
    model: Any = AutoModel.from_pretrained(models.folder(workload))
    texts = models.inputs(workload)[1]

    def pooled(batch: list[list[int]]) -> np.ndarray:
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(text) for text in batch], batch_first=True)
        real = ids != 0
        return (model(ids, attention_mask=real).last_hidden_state * real[..., None]).sum(1).numpy()

    return Variant(lambda _: models.in_sorted_batches(texts, size, pooled))
