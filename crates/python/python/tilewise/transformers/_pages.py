"""One layer's keys and values for a batch of sequences, in the pages of a `KvCache`."""

import copy
import weakref
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._dispatch import threads
from .._options import Options
from .._read_only import ReadOnly

LOSSLESS = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


class Pages:
    """Holds the positions from `first` to before `end`. With a window, it drops those that fall out of it."""

    def __init__(
        self, keys: Tensor, values: Tensor, storage: str | None, left: int | None, first: int
    ) -> None:
        """Takes only its shapes and types from the tensors."""
        self.sequences: list[int] = []
        self.heads, self.dims = keys.shape[1], (keys.shape[3], values.shape[3])
        self.dtypes = keys.dtype, values.dtype
        self.left, self.first, self.end = left, first, first
        storage = storage or (LOSSLESS[keys.dtype] if keys.dtype == values.dtype else "f32")
        self._cache = _native.Cache([1, self.heads, *self.dims], storage, None)
        self._spans: list[weakref.ref[Span]] = []
        self.sequences = [self._cache.create(left) for _ in range(keys.shape[0])]

    def __del__(self) -> None:
        for sequence in self.sequences:
            self._cache.free(sequence)

    def __deepcopy__(self, memo: Any) -> "Pages":
        """The copy shares every page until one of the two writes to it."""
        sequences = [self._cache.fork(sequence) for sequence in self.sequences]
        other = copy.copy(self)
        other.sequences, other._spans = sequences, []
        return other

    def append(self, keys: Tensor, values: Tensor) -> None:
        if keys.shape[0] != len(self.sequences):
            raise ValueError(
                f"the keys are of {keys.shape[0]} sequences, but the cache has {len(self.sequences)}"
            )
        self._detach_spans()
        self._cache.append_batch(self.sequences, keys, values, threads())
        self.end += keys.shape[2]

    def truncate(self, end: int) -> None:
        self._detach_spans()
        for sequence in self.sequences:
            self._cache.truncate(sequence, end - self.first)
        self.end = end

    def select(self, indices: list[int]) -> None:
        """Makes the batch of these sequences. One that is named twice is forked, and nothing is copied."""
        self._detach_spans()
        chosen, unused = [self.sequences[index] for index in indices], set(self.sequences)
        for place, sequence in enumerate(chosen):
            if sequence not in unused:
                chosen[place] = self._cache.fork(sequence)
            unused.discard(sequence)
        self.sequences = chosen
        for sequence in unused:
            self._cache.free(sequence)

    def tensors(self, start: int) -> tuple["CachedTensor", "CachedTensor"]:
        """The keys and the values from `start` on, which are copied out only if an operator reads them."""
        span = Span(self, start)
        self._spans = [earlier for earlier in self._spans if earlier() is not None] + [weakref.ref(span)]
        return CachedTensor(span, 0), CachedTensor(span, 1)

    def export(self, start: int) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False):
            keys, values = (
                torch.empty(len(self.sequences), self.heads, self.end - start, dim, dtype=dtype, device="cpu")
                for dim, dtype in zip(self.dims, self.dtypes, strict=True)
            )
        for sequence, key, value in zip(
            self.sequences, keys.transpose(1, 2), values.transpose(1, 2), strict=True
        ):
            self._cache.export(sequence, start - self.first, key, value, threads())
        return keys, values

    def attend(self, query: Tensor, options: Options) -> Tensor:
        """From `[batch, heads, tokens, dim]` to `[batch, tokens, heads, dim]`."""
        batch, heads, tokens, _ = query.shape
        out = query.new_empty(batch, tokens, heads, self.dims[1])
        _native.attend(query, (self._cache, self.sequences, 0), out.transpose(1, 2), options, threads(), True)
        return out

    def _detach_spans(self) -> None:
        """A tensor that someone still holds must keep its elements when the pages change."""
        for reference in self._spans:
            if span := reference():
                span.copies()
                span.pages = None
        self._spans.clear()


class Span:
    """The keys and values from `start` to the end, as they were when it was made."""

    def __init__(self, pages: Pages, start: int) -> None:
        self.pages: Pages | None = pages
        self.start = start
        self._copies: tuple[Tensor, Tensor] | None = None

    def copies(self) -> tuple[Tensor, Tensor]:
        if self._copies is None:
            assert self.pages is not None
            self._copies = self.pages.export(self.start)
        return self._copies


class CachedTensor(ReadOnly):
    """A span's keys, if `part` is 0, or its values. Our attention reads them in their pages."""

    description = "the keys or values in tilewise's cache"
    span: Span
    part: int

    def __new__(cls, span: Span, part: int) -> "CachedTensor":
        pages: Any = span.pages
        shape = len(pages.sequences), pages.heads, pages.end - span.start, pages.dims[part]
        self: CachedTensor = Tensor._make_wrapper_subclass(cls, shape, dtype=pages.dtypes[part], device="cpu")
        self.span, self.part = span, part
        return self

    def dense(self) -> Tensor:
        return self.span.copies()[self.part]


def span_of(key: Tensor, value: Tensor) -> Span | None:
    """The span that holds both, if it is still in its pages."""
    if type(key) is not CachedTensor or type(value) is not CachedTensor or (key.part, value.part) != (0, 1):
        return None
    span, other = key.span, value.span
    return span if span.pages is other.pages is not None and span.start == other.start else None
