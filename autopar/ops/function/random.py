"""Random functions. Their values depend on the seed and the order of calls, never on the plan."""

from ...common.seed import global_stream
from ...common.tensor import Tensor, wrap
from ...engine.ir import random
from .._base import op
from .elementwise import where

__all__ = ["dropout"]


@op
def dropout(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """Zero each element with probability `p`, and scale the others to keep the mean."""
    if not 0 <= p <= 1:
        raise ValueError(f"'p' should be from 0 to 1, but got {p}")
    if not training or p == 0:
        return input
    kept = wrap(random.uniform(random.bits(global_stream.draw(), input.shape))) >= p
    return where(kept, input * (1 / (1 - p) if p < 1 else 0.0), 0)
