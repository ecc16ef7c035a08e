"""The formats to which weights can be quantised."""

from typing import Literal, get_args

Format = Literal["q8_0", "q4_0", "q4_k"]
FORMATS: tuple[Format, ...] = get_args(Format)
# A row of weights is a whole number of blocks.
BLOCK_LENGTHS = {"q8_0": 32, "q4_0": 32, "q4_k": 256}


def checked_format(weights: str | None) -> Format | None:
    """Takes a name in either case."""
    found = [name for name in FORMATS if name == str(weights).lower()]
    if weights is not None and not found:
        raise ValueError(f"weights is {weights!r}, but None or one of {', '.join(FORMATS)} is expected")
    return found[0] if found else None
