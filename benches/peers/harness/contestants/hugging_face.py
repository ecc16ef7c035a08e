"""transformers on whole models, and its recurrences in PyTorch."""

from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModel, AutoModelForCausalLM
from transformers.models.mamba2 import modeling_mamba2 as mamba
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from .. import models, recurrence
from ..worker import Variant, Variants
from ..workloads import Workload

TYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


def prepare(workload: Workload) -> Variants:
    torch.set_num_threads(workload.threads)
    torch.set_grad_enabled(False)
    if workload.suite == "recurrent":
        return {"default": partial(recur, workload)}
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


def recur(workload: Workload) -> Variant:
    """The chunked form on a prompt, and the single step on one token."""
    x: dict[str, Any] = {name: torch.from_numpy(array) for name, array in recurrence.inputs(workload).items()}
    if workload.op == "conv":
        by_channel = x["x"].T.contiguous()[None]
        return Variant(lambda _: qwen.causal_conv1d_fn(by_channel, x["weight"]), lambda out: out[0].T)
    _, tokens, key_heads, heads, key_dim, value_dim = workload.shape
    q, k, v, g, factors = (x[name] for name in ("q", "k", "v", "g", "factors"))
    if workload.op == "delta":
        states = [x["state"].clone() for _ in range(workload.copies)]
        q, k = (tensor.repeat(1, 1, heads // key_heads, 1) for tensor in (q, k))
        rule = qwen.torch_chunk_gated_delta_rule if tokens > 1 else qwen.torch_recurrent_gated_delta_rule
        return Variant(
            lambda copy: rule(q, k, v, g, factors, initial_state=states[copy], output_final_state=True)[0]
        )
    states = [x["state"].transpose(2, 3).contiguous() for _ in range(workload.copies)]
    rates = torch.from_numpy(recurrence.rates(workload))
    if tokens > 1:
        scan = partial(mamba.mamba2_chunk_scan, v, factors, rates, k, q, 64, return_final_states=True)
        return Variant(lambda _: scan(initial_states=states[0])[0])
    steps, rates = (
        factors[:, 0, :, None].expand(-1, -1, value_dim),
        rates[:, None, None].expand(-1, value_dim, key_dim),
    )
    return Variant(
        lambda copy: mamba.mamba2_selective_state_update(
            states[copy], v[:, 0], steps, rates, k[:, 0], q[:, 0]
        )
    )
