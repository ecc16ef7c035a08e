"""Loading a GGUF file into a model of transformers, with its weights still in blocks."""

import os
import re
from math import prod
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from .. import _native, _products, nn
from .._dispatch import FLOATS, threads
from .._packed import from_matrix, frozen, set_weight
from .._report import Report
from ._gguf_config import read_config
from ._model import install

# The file's names of the modules outside the layers, and of those within one.
OUTER_NAMES = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
}
GEMMA_NAMES = LAYER_NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
FREQUENCY_DIVISORS = "rope_freqs.weight"


def load_gguf(path: str | os.PathLike[str], *, dtype: torch.dtype = torch.float32) -> Any:
    """The causal language model in a GGUF file, as `tilewise.optimize` would leave it.

    The weights stay in the file's blocks. Its architecture must be Llama (which includes Mistral), Qwen2,
    Qwen3, Qwen3 with experts, Gemma 2 or Gemma 3.

    Args:
        path: The file, or any one of its shards.
        dtype: The type of the activations.

    Raises:
        ValueError: If the file is damaged, or has a key or a tensor that is not implemented.
    """
    if dtype not in FLOATS:
        raise ValueError(f"dtype is {dtype}, but float32, float16 or bfloat16 is expected")
    file = _native.Gguf(path)
    config = read_config(file.metadata(), file.shapes())
    with torch.inference_mode(False):
        with torch.device("meta"):
            model: Any = AutoModelForCausalLM.from_config(config, dtype=dtype)
        _compute_buffers(model)
        Loader(file, config, dtype).fill(model)
    install(model.eval(), Report())
    return model


def _compute_buffers(model: Any) -> None:
    """The rotary frequencies and the like, which no checkpoint holds."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty_like(buffer, device="cpu"))
        if module._buffers:
            model._init_weights(module)


class Stored(NamedTuple):
    """A tensor as the file holds it."""

    format: str
    data: bytes

    def pieces(self, count: int) -> list[memoryview]:
        size = len(self.data) // count
        return [memoryview(self.data)[start : start + size] for start in range(0, len(self.data), size)]


class Loader:
    def __init__(self, file: _native.Gguf, config: Any, dtype: torch.dtype) -> None:
        self._file, self._config, self._dtype = file, config, dtype
        self._unread = file.shapes()
        self._is_gemma = config.model_type.startswith("gemma")

    def fill(self, model: Any) -> None:
        for name, module in model.named_modules():
            if module is model.lm_head and self._config.tie_word_embeddings:
                set_weight(module, "weight", model.model.embed_tokens.weight)
            elif name.endswith(".experts"):
                self._fill_experts(module, f"blk.{name.split('.')[2]}")
            elif module._parameters:
                self._fill_module(module, self._stem(name))
            if type(module) is torch.nn.Linear:
                module.__class__ = nn.Linear
        if FREQUENCY_DIVISORS in self._unread and not self._is_gemma:
            rotary = model.model.rotary_emb
            divisors = _floats(self._read(FREQUENCY_DIVISORS, rotary.inv_freq.shape), rotary.inv_freq.shape)
            rotary.inv_freq = rotary.original_inv_freq = rotary.inv_freq / divisors
        for name in self._unread:
            raise ValueError(f"the file has the tensor {name}, for which the model has no place")

    def _stem(self, name: str) -> str:
        within = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)
        names = GEMMA_NAMES if self._is_gemma else LAYER_NAMES
        return f"blk.{within[1]}.{names[within[2]]}" if within else OUTER_NAMES[name]

    def _fill_module(self, module: Any, stem: str) -> None:
        shape, is_linear = module.weight.shape, isinstance(module, torch.nn.Linear)
        weight = self._read(f"{stem}.weight", shape)
        if is_linear or isinstance(module, torch.nn.Embedding):
            set_weight(module, "weight", self._packed(weight, shape))
        else:
            # Gemma's norms add one to their weights, and the converter has already done so.
            module.weight = frozen((_floats(weight, shape) - int(self._is_gemma)).to(self._dtype))
        if is_linear and (module.bias is not None or f"{stem}.bias" in self._unread):
            module.bias = frozen(_floats(self._read(f"{stem}.bias", shape[:1]), shape[:1]).to(self._dtype))

    def _fill_experts(self, module: Any, block: str) -> None:
        experts, hidden, width = shape = module.down_proj.shape
        gate, up = (
            self._read(f"{block}.ffn_{name}_exps.weight", (experts, width, hidden)) for name in ("gate", "up")
        )
        if gate.format != up.format:
            raise ValueError(
                f"{block} has gates in {gate.format} and up projections in {up.format}: they must agree"
            )
        pairs = zip(gate.pieces(experts), up.pieces(experts), strict=True)
        both = Stored(gate.format, b"".join(piece for pair in pairs for piece in pair))
        set_weight(module, "gate_up_proj", self._packed(both, module.gate_up_proj.shape))
        set_weight(
            module, "down_proj", self._packed(self._read(f"{block}.ffn_down_exps.weight", shape), shape)
        )

    def _read(self, name: str, shape: Any) -> Stored:
        found = self._unread.pop(name, None)
        if found != list(shape):
            state = "is not in the file" if found is None else f"has shape {found}"
            raise ValueError(f"the tensor {name} {state}, but the model needs one of shape {list(shape)}")
        stored = Stored(*self._file.read(name))
        if self._config.model_type != "llama" or not re.search(r"\.attn_[qk]\.", name):
            return stored
        # The converter has interleaved the two halves of each head's rows, which transformers keeps apart.
        rows, dim = stored.pieces(shape[0]), self._config.head_dim
        halves = (
            rows[first + half : first + dim : 2] for first in range(0, len(rows), dim) for half in (0, 1)
        )
        return Stored(stored.format, b"".join(row for half in halves for row in half))

    def _packed(self, stored: Stored, shape: Any) -> Any:
        return from_matrix(_matrix(stored, shape), shape, self._dtype, False)


def _matrix(stored: Stored, shape: Any) -> _native.Matrix:
    return _native.Matrix.from_bytes(*stored, (prod(shape[:-1]), shape[-1]), threads())


def _floats(stored: Stored, shape: Any) -> torch.Tensor:
    ids = torch.arange(prod(shape[:-1]))
    return _products.rows(_matrix(stored, shape), shape[-1], ids, torch.float32).view(shape)
