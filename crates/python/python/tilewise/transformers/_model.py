"""The parts of `optimize` that are particular to transformers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.moe import ExpertsInterface
from transformers.pytorch_utils import Conv1D

from .._dispatch import FLOATS
from .._packed import PackedWeight
from .._report import Report
from . import _attention, _experts
from ._attention import NAME
from ._cache import adopt


def register() -> None:
    """Lets models be loaded with `attn_implementation="tilewise"`."""
    AttentionInterface.register(NAME, _attention.attention)
    # Without a mask function of the same name, transformers passes no mask at all.
    AttentionMaskInterface.register(NAME, _attention.mask)
    ExpertsInterface.register(NAME, _experts.forward)


def weights_of(module: Module) -> list[tuple[str, bool]]:
    """The parameters that one of transformers' own layers multiplies by, and whether each is transposed."""
    if type(module) is Conv1D:
        return [("weight", True)]
    return [(name, bool(module.is_transposed)) for name in _experts.weight_names(module)]


def output_layers(model: Module) -> list[Module]:
    return [inner.get_output_embeddings() for inner in model.modules() if isinstance(inner, PreTrainedModel)]


def install(model: Module, report: Report) -> None:
    """Has the models within `model` use our experts, attention and cache."""
    register()
    for name, outer in _outermost_models(model):
        modules: list[Any] = list(outer.modules())
        inner = [module for module in modules if isinstance(module, PreTrainedModel)]
        for module in modules:
            if any(
                isinstance(getattr(module, weight), PackedWeight) for weight in _experts.weight_names(module)
            ):
                module.config._experts_implementation_internal = NAME
        reason = _obstacle(outer, inner)
        if reason:
            report.left[name] = f"attention, since {reason}"
        else:
            outer.set_attn_implementation(NAME)
            report.replaced[name] = "attention and KV cache" if outer.can_generate() else "attention"
        # On the innermost models, a hook is within any region that is compiled.
        for module in inner:
            is_innermost = not any(_outermost_models(*module.children()))
            if is_innermost and not any(
                isinstance(hook, _CacheHook) for hook in module._forward_pre_hooks.values()
            ):
                module.register_forward_pre_hook(_CacheHook(), with_kwargs=True)


def _outermost_models(*roots: Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for root in roots:
        if isinstance(root, PreTrainedModel):
            yield prefix.removesuffix("."), root
        else:
            for name, child in root.named_children():
                yield from _outermost_models(child, prefix=f"{prefix}{name}.")


def _obstacle(outer: Any, inner: list[Any]) -> str | None:
    if not all(weight.is_cpu for weight in outer.parameters()) or outer.dtype not in FLOATS:
        return "the model is not all on the CPU, in float32, float16 or bfloat16"
    if getattr(outer.config, "output_attentions", False):
        return "its configuration asks for output_attentions"
    if not any("attention" in type(module).__name__.lower() for module in outer.modules()):
        return "the model has none"
    for model in inner:
        if not model._can_set_attn_implementation() or _attention.ignores_interface(
            type(model.config).__module__
        ):
            return f"{type(model).__name__} has attention of its own"
        if not model._supports_sdpa and not model._supports_attention_backend:
            return f"{type(model).__name__} does not say that it takes other attention"
    if any("Indexer" in type(module).__name__ for module in outer.modules()):
        return "it is sparse"
    return None


class _CacheHook:
    """Moves the cache that a model is called with into pages."""

    def __call__(self, model: Any, arguments: Any, named: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling() and model.config._attn_implementation == NAME:
            # Early releases of transformers 5 have only the second name.
            adopt(named.get("cache", named.get("past_key_values")))

    def __reduce__(self) -> Any:
        return _unpickled_hook, ()


def _unpickled_hook() -> _CacheHook:
    """The model's configuration names our functions, which another process does not know yet."""
    register()
    return _CacheHook()
