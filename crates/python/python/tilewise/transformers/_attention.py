"""`attn_implementation="tilewise"`: the functions for transformers' interfaces of attention and masks."""

import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.masking_utils import sdpa_mask

from .. import _operator
from .._dispatch import can_call_directly
from .._options import Options
from ._pages import span_of

NAME = "tilewise"
# What some models hand to any attention but their own, and we cannot obey.
UNSUPPORTED = ("block_indices", "cache", "head_mask", "indices")


def mask(*, config: Any = None, dtype: torch.dtype = torch.float32, **arguments: Any) -> Tensor | None:
    """The mask of PyTorch's attention for a model that supports that, and else a bias as for eager."""
    family = type(config).__module__
    if ignores_interface(family):
        raise ValueError(f"{config.model_type} models have attention of their own, and cannot use {NAME}")
    if _supports_sdpa(family):
        # Early releases of transformers 5 pass the queries' positions, and not their number.
        queries = arguments["q_length"] if "q_length" in arguments else arguments["cache_position"].shape[0]
        # Several queries at the start of a static cache are not its last positions, so they need a mask.
        if queries != 1 and queries != arguments["kv_length"]:
            arguments["allow_is_causal_skip"] = False
        return sdpa_mask(**arguments)
    keep = sdpa_mask(**arguments | {"allow_is_causal_skip": False})
    # Eager's finite minimum would not let the kernels skip a hidden block.
    return None if keep is None else torch.where(keep, keep.new_zeros((), dtype=dtype), -torch.inf)


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    for name in UNSUPPORTED:
        if others.get(name) is not None:
            raise ValueError(f"the model passes {name} to its attention, which {NAME} does not take")
    if others.get("output_attentions"):
        raise ValueError(
            f'{NAME} never forms the weights: output_attentions needs attn_implementation="eager"'
        )
    sinks = others.get("s_aux", others.get("sinks"))
    _operator.check_no_dropout("dropout", dropout)
    _operator.check_tensors(
        query=query,
        key=key,
        value=value,
        attention_mask=attention_mask,
        position_bias=position_bias,
        sinks=sinks,
    )

    if is_causal is None:
        config = getattr(module, "config", None)
        is_trusted = config is None or _supports_sdpa(type(config).__module__)
        is_causal = is_trusted and getattr(module, "is_causal", True)
    # With no mask, the queries are the last positions. That holds too if a model has dropped its first
    # queries since the mask was left out, as Gemma 4 does for `logits_to_keep`.
    is_masked_here = attention_mask is None and is_causal and query.shape[2] > 1
    # Learned queries come as a batch of one.
    query = query.expand(key.shape[0], -1, -1, -1) if query.shape[0] == 1 != key.shape[0] else query
    bias = _with_bias(attention_mask, position_bias)
    span = span_of(key, value) if can_call_directly(query, bias, sinks) else None
    # Several queries that see only the last of a cache's keys would each need a window of their own.
    if span and span.pages and (span.start == span.pages.first or query.shape[2] == 1):
        hidden, window = span.start - span.pages.first, None
        if hidden:
            window = span.pages.end - span.start - 1, None
            bias = None if bias is None else torch.nn.functional.pad(bias, (hidden, 0))
        listed_sinks = None if sinks is None else sinks.tolist()
        out = span.pages.attend(
            query, Options(is_masked_here, window, None, scaling, softcap, bias, None, listed_sinks)
        )
    else:
        causal_start = key.shape[2] - query.shape[2] if is_masked_here else None
        arguments = query, key, value, bias, sinks, causal_start, scaling, softcap, _operator.TOKEN_MAJOR
        out = _operator.attention(*arguments).transpose(1, 2)
    # Under autocast the queries may be wider than the values.
    return out if out.dtype == value.dtype else out.to(value.dtype), None


def _with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else mask + bias


def _model_source(family: str) -> Any:
    """The module that holds the models whose configuration is in the module `family`, if it is known."""
    source = family.replace(".configuration_", ".modeling_")
    return sys.modules.get(source) if source != family else None


@torch.compiler.assume_constant_result
def ignores_interface(family: str) -> bool:
    """Such a model would add our mask to its scores, and be silently wrong."""
    source = _model_source(family)
    return (
        source is not None
        and any(map(_is_attention, vars(source)))
        and not hasattr(source, "ALL_ATTENTION_FUNCTIONS")
    )


def _is_attention(name: str) -> bool:
    return name.endswith("Attention")


@torch.compiler.assume_constant_result
def _supports_sdpa(family: str) -> bool:
    """Only then can its models take a boolean mask, and is their layers' `is_causal` sure to be right."""
    return _all_models_support_sdpa(_model_source(family))


@cache
def _all_models_support_sdpa(source: Any) -> bool:
    classes: list[Any] = [item for item in vars(source).values() if isinstance(item, type)] if source else []
    models: list[Any] = [
        item for item in classes if issubclass(item, PreTrainedModel) and item is not PreTrainedModel
    ]
    return bool(models) and all(model._supports_sdpa for model in models)
