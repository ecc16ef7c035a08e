"""What `optimize` tells its caller."""

import re
import sys
from collections import defaultdict
from dataclasses import dataclass, field

BAR_WIDTH = 30
NAMES_SHOWN = 3


@dataclass(repr=False)
class Report:
    """Print it for a summary."""

    # By a module's name: what now runs in it.
    replaced: dict[str, str] = field(default_factory=dict)
    # By a module's name: why it is as it was.
    left: dict[str, str] = field(default_factory=dict)
    # The memory of the weights that were packed.
    bytes_before: int = 0
    bytes_after: int = 0

    def __repr__(self) -> str:
        lines = [
            f"Packed {self.bytes_before / 1e6:,.1f} MB of weights into {self.bytes_after / 1e6:,.1f} MB."
        ]
        for verb, entries in (("Replaced", self.replaced), ("Left", self.left)):
            groups = defaultdict(list)
            for name, remark in entries.items():
                groups[remark].append(name)
            lines += [f"{verb} {len(names)} ({_some(names)}): {remark}" for remark, names in groups.items()]
        return "\n".join(lines)


def _some(names: list[str]) -> str:
    """The names of like modules in different layers count as one."""
    patterns = list(dict.fromkeys(re.sub(r"\.\d+(?=\.)", ".*", name) or "the model" for name in names))
    return ", ".join(patterns[:NAMES_SHOWN] + ["..."] * (len(patterns) > NAMES_SHOWN))


class ProgressBar:
    """On standard error. It is redrawn only when it grows, so that a log stays short."""

    def __init__(self, title: str, total: int) -> None:
        self._title, self._total, self._done, self._drawn = title, total, 0, -1

    def advance(self, amount: int) -> None:
        self._done += amount
        cells = BAR_WIDTH * self._done // self._total
        if cells > self._drawn:
            self._drawn = cells
            line = f"\r{self._title} [{'#' * cells:{BAR_WIDTH}}] {self._done / self._total:4.0%}"
            print(line, end="\n" if cells == BAR_WIDTH else "", file=sys.stderr, flush=True)
