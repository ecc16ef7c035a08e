"""A cache for transformers on our `KvCache`."""

import copy
import inspect
from typing import Any, Literal, get_args

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from .._arrays import check_arrays
from .._dispatch import FLOATS, can_call_directly
from .._read_only import ReadOnly
from ._pages import Pages

Storage = Literal["f32", "f16", "bf16", "int8", "int4"]
STOCK_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)
# In early releases of transformers 5, an argument that is not negative is the length to keep.
_CROPS_TO_LENGTH = "max_length" in inspect.signature(DynamicLayer.crop).parameters


class Cache(DynamicCache):
    """A `DynamicCache` whose keys and values lie in pages that are laid out for our attention.

    Beams and copies share pages, and a sliding window frees those behind it. Any other attention works
    too, on a copy that is made at each step. The state of layers of other kinds stays as it is.

    Args:
        config: The model's configuration.
        storage: By default the type of the keys, which loses nothing. `"int8"` and `"int4"` quantise.
    """

    layers: list[Any]

    def __init__(self, config: Any, *, storage: Storage | None = None) -> None:
        if storage is not None and storage not in get_args(Storage):
            raise ValueError(f"storage is {storage!r}, but one of {', '.join(get_args(Storage))} is expected")
        super().__init__(config=config)
        if not any(type(layer) in STOCK_LAYERS for layer in self.layers):
            raise ValueError(f"{config.model_type} models have no layer of plain keys and values to store")
        self.layers = [
            Layer(layer, storage) if type(layer) in STOCK_LAYERS else layer for layer in self.layers
        ]


def adopt(cache: Any) -> None:
    """Moves the layers of a stock `DynamicCache` into pages, once they hold tensors that suit those."""
    if isinstance(cache, EncoderDecoderCache):
        adopt(cache.self_attention_cache)
        adopt(cache.cross_attention_cache)
    elif type(cache) is DynamicCache and not cache.offloading:
        for index, layer in enumerate(cache.layers):
            if type(layer) in STOCK_LAYERS and layer.is_initialized and _suit_pages(layer.keys, layer.values):
                cache.layers[index] = Layer(layer, None)


def _suit_pages(keys: Tensor, values: Tensor) -> bool:
    return (
        can_call_directly(keys, values)
        and all(
            part.is_cpu and part.dim() == 4 and part.numel() and part.dtype in FLOATS
            for part in (keys, values)
        )
        and keys.shape[:3] == values.shape[:3]
    )


class Layer(DynamicLayer):
    """Stands in for a full or a sliding layer of transformers, and starts with what that holds."""

    def __init__(self, stock: Any, storage: Storage | None) -> None:
        self.storage, self.is_sliding = storage, stock.is_sliding
        self.record_past = getattr(stock, "record_past", False)
        if self.is_sliding:
            self.sliding_window, self._sliding_window_tensor = (
                stock.sliding_window,
                stock._sliding_window_tensor,
            )
        self.reset()
        if stock.is_initialized:
            self._store(stock.keys, stock.values, stock.get_seq_length())

    def reset(self) -> None:
        self.is_initialized = False
        self._pages: Pages | None = None
        # Keys and values that a caller has assigned. They are stored when the layer is next used.
        self._assigned: list[Any] = []

    def _store(self, keys: Tensor, values: Tensor, end: int) -> None:
        """Starts again with these, as the positions before `end`."""
        keys, values = (part.dense() if isinstance(part, ReadOnly) else part for part in (keys, values))
        # A rollback of any length needs the keys behind the window.
        left = self.sliding_window - 1 if self.is_sliding and not self.record_past else None
        pages = Pages(keys, values, self.storage, left, end - keys.shape[2])
        pages.append(keys, values)
        self._pages, self._assigned, self.is_initialized = pages, [], True
        self.dtype, self.device = keys.dtype, keys.device

    def _settled(self) -> Pages | None:
        if self._assigned:
            keys, values = self._assigned
            if keys is None or values is None:
                self.reset()
            else:
                self._store(
                    keys, values, self._pages.end if self.is_sliding and self._pages else keys.shape[2]
                )
        return self._pages

    def _window_start(self, length: int) -> int:
        """The first position that a query after `length` tokens may see."""
        return max(length - self.sliding_window + 1, 0) if self.is_sliding else 0

    def _part(self, part: int) -> Any:
        if self._assigned or self._pages is None:
            return self._assigned[part] if self._assigned else None
        return self._pages.tensors(self._window_start(self._pages.end))[part]

    def _assign(self, part: int, tensor: Tensor | None) -> None:
        self._assigned = [tensor if index == part else self._part(index) for index in range(2)]

    keys = property(lambda self: self._part(0), lambda self, keys: self._assign(0, keys))
    values = property(lambda self: self._part(1), lambda self, values: self._assign(1, values))

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        check_arrays(keys=key_states, values=value_states)
        if key_states.dim() != 4 or key_states.dtype not in FLOATS or value_states.dtype not in FLOATS:
            raise ValueError("the cache takes [batch, heads, tokens, dim] in float32, float16 or bfloat16")
        self._store(key_states[:, :, :0], value_states[:, :, :0], 0)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not can_call_directly(key_states, value_states):
            copies: tuple[Tensor, Tensor] = self._update_with_copies(key_states, value_states)
            return copies
        return self._update(key_states, value_states)

    def _update(self, keys: Tensor, values: Tensor) -> tuple[Any, Any]:
        if self._settled() is None:
            self.lazy_initialization(keys, values)
        assert self._pages is not None
        start = self._window_start(self._pages.end)
        self._pages.append(keys, values)
        return self._pages.tensors(start)

    @torch.compiler.disable
    def _update_with_copies(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """For the compiler, and for anything else that must see ordinary tensors."""
        check_arrays(keys=keys, values=values)
        span = self._update(
            *(part.dense() if isinstance(part, ReadOnly) else part for part in (keys, values))
        )[0].span
        copies: tuple[Tensor, Tensor] = span.copies()
        return copies

    def get_seq_length(self) -> int:
        pages = self._settled()
        return pages.end if pages else 0

    cumulative_length = property(get_seq_length)

    def get_mask_sizes(self, queries: Any) -> tuple[int, int]:
        """Early releases of transformers 5 pass the queries' positions, and not their number."""
        length = self.get_seq_length()
        start = self._window_start(length)
        return length - start + (len(queries) if isinstance(queries, Tensor) else queries), start

    def get_max_length(self) -> int:
        return int(self.sliding_window) if self.is_sliding else -1

    get_max_cache_shape = get_max_length

    def activate_past_recording(self, **_: Any) -> None:
        self.record_past = True
        if (pages := self._settled()) and pages.left is not None:
            self._store(self.keys, self.values, pages.end)

    def crop(self, tokens: int) -> None:
        """Removes `-tokens` from the end."""
        if tokens > 0 and not _CROPS_TO_LENGTH:
            raise ValueError(f"crop was given {tokens}, but it takes the negated number of tokens to remove")
        if pages := self._settled():
            end = min(tokens, pages.end) if tokens >= 0 and _CROPS_TO_LENGTH else max(pages.end + tokens, 0)
            if self._window_start(end) < pages.first:
                raise ValueError(
                    f"cannot crop to {end} tokens: the sliding window has dropped keys that are needed"
                )
            pages.truncate(end)

    def batch_select_indices(self, indices: Any) -> None:
        if pages := self._settled():
            pages.select(torch.arange(len(pages.sequences))[indices].tolist())

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        if pages := self._settled():
            pages.select([index for index in range(len(pages.sequences)) for _ in range(repeats)])

    def __deepcopy__(self, memo: Any) -> "Layer":
        other = Layer.__new__(Layer)
        other.__dict__.update(copy.deepcopy(vars(self), memo))
        return other

    def __getstate__(self) -> dict[str, Any]:
        pages = self._settled()
        start = pages and (pages.first if pages.left is None else self._window_start(pages.end))
        return vars(self) | {"_pages": pages and (*pages.export(start or 0), pages.end)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if state["_pages"]:
            self._store(*state["_pages"])
