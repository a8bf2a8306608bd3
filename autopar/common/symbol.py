"""Sizes that vary from call to call."""

from dataclasses import dataclass
from typing import Any

__all__ = ["Symbol"]


@dataclass(eq=False)
class Symbol:
    """A size in a Tensor's `shape` that varies: from `min` to `max` if that is given, and `remainder` modulo `divisor`.

    Each shape that the calls have gets its own graph, so such a Tensor only stands for the smallest.
    """

    max: int = 0
    min: int = 1
    divisor: int = 1
    remainder: int = 0
    unique: bool = False

    def __post_init__(self) -> None:
        for name, given in vars(self).items():
            if type(given) is not (kind := bool if name == "unique" else int):
                raise TypeError(f"For 'Symbol', '{name}' should be {kind.__name__}, but got {given!r}")
        if self.min < 1 or self.remainder not in range(self.divisor):
            raise ValueError(
                f"'min' should be positive, and 'remainder' from 0 to below 'divisor', but got {self}"
            )


def least_size(size: Any) -> Any:
    """The smallest size that a Symbol or None allows. Any other size is itself."""
    if isinstance(size, Symbol):
        return size.min + (size.remainder - size.min) % size.divisor
    return 1 if size is None else size
