"""Putting our kernels into a loaded model."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from . import _native, nn
from ._dispatch import FLOATS
from ._formats import BLOCK_LENGTHS, Format, checked_format
from ._packed import PackedWeight, pack, set_weight
from ._report import ProgressBar, Report

# PyTorch gives these modules' weights to fused kernels of its own, which cannot read ours in place.
FUSED = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer)
# A router is tiny, and an error in it sends a token to the wrong expert.
ROUTERS = ("gate", "router")


class Site(NamedTuple):
    """A parameter that a module multiplies by."""

    name: str
    module: Module
    attribute: str = "weight"
    is_transposed: bool = False

    @property
    def weight(self) -> Any:
        return self.module._parameters.get(self.attribute)


def optimize(
    model: Module, *, weights: Format | None = None, skip: Iterable[str] = (), progress: bool = True
) -> Report:
    """Puts Tilewise's linear layers, experts, attention and KV cache into a model, in place.

    The model is then for inference on the CPU: it is put in evaluation mode, and its parameters are frozen.
    With no other argument, results change only by rounding.

    Args:
        model: Any module. Experts, attention and the cache are replaced in models of transformers.
        weights: Quantises the layers to this format of ggml's, and has them round their inputs to 8 bits.
            Under a 4-bit format the output layer gets `"q8_0"`, and routers stay as they are stored. Rows
            that are not whole blocks get `"q4_0"` in place of `"q4_k"`, or else stay as stored.
        skip: The names of layers to leave, with `*` for any text, such as `"*.down_proj"`.
        progress: Whether quantising shows a progress bar.

    Returns:
        What was replaced, and what was left and why.

    Raises:
        ValueError: If the format is unknown, or a name in `skip` matches no layer. Nothing has changed then.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}, but a torch.nn.Module is expected")
    weights, report = checked_format(weights), Report()
    groups = _chosen_sites(model, [skip] if isinstance(skip, str) else list(skip), report)
    holders = defaultdict(list)
    for module in model.modules():
        for attribute, weight in module._parameters.items():
            holders[_identity(weight)].append((module, attribute))
    heads = _adapter().output_layers(model) if _has_transformers() else []
    bar = ProgressBar(f"Quantising to {weights}", sum(sites[0].weight.numel() for sites in groups.values()))
    for identity, sites in groups.items():
        count = sites[0].weight.numel()
        is_head = any(
            module in heads or isinstance(module, torch.nn.Embedding) for module, _ in holders[identity]
        )
        _replace(sites, holders[identity], *_format_for(sites[0], weights, is_head), report)
        if weights and progress:
            bar.advance(count)
    model.eval().requires_grad_(False)
    if _has_transformers():
        _adapter().install(model, report)
    if groups:
        _release_checkpoint(model)
    return report


def _has_transformers() -> bool:
    return "transformers.modeling_utils" in sys.modules


def _adapter() -> Any:
    from .transformers import _model

    return _model


def _identity(weight: Any) -> Any:
    """Equal for tied weights, even if they are different objects."""
    if type(weight) is not torch.nn.Parameter or weight.layout != torch.strided or not weight.is_cpu:
        return id(weight)
    return weight.data_ptr(), weight.shape, weight.stride(), weight.dtype


def _chosen_sites(model: Module, skip: list[str], report: Report) -> dict[Any, list[Site]]:
    """The sites to pack, by their weights. The others go into the report."""
    sites = list(_sites(model))
    for pattern in skip:
        if not any(fnmatchcase(site.name, pattern) for site in sites):
            raise ValueError(f"skip has {pattern!r}, which is the name of no linear layer or experts")
    fused = {inner for outer in model.modules() if isinstance(outer, FUSED) for inner in outer.modules()}
    groups, reasons = defaultdict(list), {}
    for site in sites:
        identity = _identity(site.weight)
        groups[identity].append(site)
        if any(fnmatchcase(site.name, pattern) for pattern in skip):
            reasons[identity] = "skip names it"
        elif site.module in fused:
            reasons[identity] = "its parent gives its weights to a fused kernel of PyTorch's"
        elif reason := _obstacle(site):
            reasons[identity] = reason
    for identity, reason in reasons.items():
        report.left |= {site.name: reason for site in groups.pop(identity)}
    return groups


def _sites(model: Module) -> Iterator[Site]:
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            yield Site(name, module)
        elif _has_transformers():
            yield from (Site(name, module, *place) for place in _adapter().weights_of(module))


def _obstacle(site: Site) -> str | None:
    weight, kind = site.weight, type(site.module)
    if isinstance(weight, PackedWeight):
        return "it is packed already"
    if type(weight) is not torch.nn.Parameter or weight.layout != torch.strided:
        return "its weight is no ordinary parameter"
    if isinstance(site.module, torch.nn.Linear) and kind.forward is not torch.nn.Linear.forward:
        return f"its class, {kind.__name__}, has a forward of its own"
    if not weight.is_cpu:
        return f"it is on {weight.device}"
    if weight.dtype not in FLOATS:
        return f"it holds {weight.dtype}"
    return "it is empty" if weight.numel() == 0 else None


def _format_for(site: Site, wanted: Format | None, is_head: bool) -> tuple[Format | None, str]:
    """The format, and why it is not the wanted one."""
    inputs = site.weight.shape[-2 if site.is_transposed else -1]
    if wanted is None:
        return None, ""
    if inputs % BLOCK_LENGTHS["q8_0"]:
        return None, f", since its inputs are no multiple of {BLOCK_LENGTHS['q8_0']}"
    if site.name.rpartition(".")[2] in ROUTERS:
        return None, ", since it is a router"
    if is_head and wanted != "q8_0":
        return "q8_0", ", since its errors reach the logits directly"
    if inputs % BLOCK_LENGTHS[wanted]:
        return "q4_0", f", since its inputs are no multiple of {BLOCK_LENGTHS[wanted]}"
    return wanted, ""


def _replace(
    sites: list[Site],
    holders: list[tuple[Module, str]],
    format_name: Format | None,
    remark: str,
    report: Report,
) -> None:
    """Packs one weight, and gives it to every module that holds it, which frees the original."""
    original = sites[0].weight
    try:
        packed = pack(original, format_name, sites[0].is_transposed)
    except ValueError as error:
        report.left |= {site.name: str(error) for site in sites}
        return
    report.bytes_before += original.nbytes
    report.bytes_after += packed.matrix.size_bytes
    for module, attribute in holders:
        set_weight(module, attribute, packed)
    for site in sites:
        if type(site.module) is torch.nn.Linear:
            # The module stays the same object, so hooks on it and references to it hold.
            site.module.__class__ = nn.Linear
        kind = "experts" if packed.dim() == 3 else "linear layer"
        report.replaced[site.name] = f"{kind} in {packed.matrix.format}{remark}"


def _release_checkpoint(model: Module) -> None:
    """A checkpoint stays mapped, and counts as the process's memory, while any tensor lies in it."""
    copies: dict[Any, torch.Tensor] = {}
    for weight in model.parameters():
        if isinstance(identity := _identity(weight), tuple) and not weight.untyped_storage().resizable():
            if identity not in copies:
                with torch.inference_mode(weight.is_inference()):
                    copies[identity] = weight.detach().clone()
            weight.data = copies[identity]
    _native.release_freed_memory()
