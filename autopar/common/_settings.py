"""Checks of the numbers that optimizers, schedules, datasets and callbacks are made with."""

import math
import numbers
from typing import Any


def number(
    name: str,
    value: Any,
    *,
    above: float = -math.inf,
    at_least: float = -math.inf,
    below: float = math.inf,
    at_most: float = math.inf,
) -> float:
    """`value`, which must be a finite number within the bounds."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"'{name}' should be a number, but got {value!r}")
    if not (above < float(value) < below and at_least <= float(value) <= at_most):
        bounds = {"above": above, "at least": at_least, "below": below, "at most": at_most}
        wanted = " and ".join(f"{word} {bound}" for word, bound in bounds.items() if math.isfinite(bound))
        raise ValueError(f"'{name}' should be {wanted or 'finite'}, but got {value}")
    return float(value)


def count(name: str, value: Any, at_least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"'{name}' should be int, but got {value!r}")
    number(name, value, at_least=at_least)
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"'{name}' should be bool, but got {value!r}")
    return value
