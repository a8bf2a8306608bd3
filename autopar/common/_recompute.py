"""Rematerialization of one call."""

from collections.abc import Callable
from typing import Any

from ..engine.capture.convert import convert
from ..engine.ir.attribution import marked

__all__ = ["recompute"]


def recompute(
    block: Callable[..., Any],
    *args: Any,
    use_reentrant: bool = True,
    output_recompute: bool = False,
    early_stop: bool = True,
    **kwargs: Any,
) -> Any:
    """`block(*args, **kwargs)`, recomputed in the backward pass as `Cell.recompute` has it, for this call alone."""
    with marked(True, output_recompute):
        return convert(block)(*args, **kwargs)
