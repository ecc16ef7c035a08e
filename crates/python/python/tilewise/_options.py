"""Attention's options, in the form that the native module reads."""

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

from ._arrays import check_arrays

Window = tuple[int | None, int | None]


class Options(NamedTuple):
    causal: bool | None = False
    window: Window | None = None
    query_start: int | None = None
    scale: float | None = None
    soft_cap: float | None = None
    mask: Any = None
    alibi: Any = None
    sinks: Any = None
    round_to_bf16: bool | None = None

    def checked(self) -> "Options":
        """With plain Python numbers in place of whatever stood for them."""
        check_arrays(mask=self.mask, alibi=self.alibi, sinks=self.sinks)
        return Options(
            bool(self.causal),
            None if self.window is None else _window(self.window),
            None if self.query_start is None else in_range("query_start", self.query_start, -(2**63)),
            None if self.scale is None else float(self.scale),
            None if self.soft_cap is None else float(self.soft_cap),
            self.mask,
            _floats(self.alibi),
            _floats(self.sinks),
            None if self.round_to_bf16 is None else bool(self.round_to_bf16),
        )

    def check_causal_is_stated(self, queries: int) -> None:
        """A cache holds the queries' own keys, and showing a query the later ones is rarely what is meant."""
        if self.causal is not None or (queries <= 1 and self.query_start is None):
            return
        has_right_side = self.window is not None and _window(self.window)[1] is not None
        has_mask_for_each = tuple(getattr(self.mask, "shape", ()))[-2:-1] not in ((), (1,))
        if not has_right_side and not has_mask_for_each:
            raise ValueError(
                "a query could see the keys after its own: pass causal=True, or causal=False if that is meant"
            )


def in_range(name: str, number: int, least: int = 0) -> int:
    number = operator.index(number)
    if not least <= number < 2**63:
        raise ValueError(f"{name} is {number}, but it must be from {least} to 2**63 - 1")
    return number


def _window(window: Window) -> Window:
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise ValueError(f"window is {window!r}, but (left, right) is expected")
    left, right = (None if side is None else in_range("a side of window", side) for side in window)
    return left, right


def _floats(values: Iterable[float] | None) -> list[float] | None:
    if values is None:
        return None
    return [float(value) for value in (values.tolist() if hasattr(values, "tolist") else values)]
