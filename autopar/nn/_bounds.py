"""The check of a real setting, such as a rate or a scale."""

import math
from typing import Any

from ..ops._settings import typed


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
    typed(name, value, float)
    if not (above < float(value) < below and at_least <= float(value) <= at_most):
        bounds = {"above": above, "at least": at_least, "below": below, "at most": at_most}
        wanted = " and ".join(f"{word} {bound}" for word, bound in bounds.items() if math.isfinite(bound))
        raise ValueError(f"'{name}' should be {wanted or 'finite'}, but got {value}")
    return float(value)
