"""Dropout. A mask depends on the seed and the order of calls, never on the plan."""

from collections.abc import Sequence

from ...common.seed import Stream, global_stream
from ...common.tensor import Tensor, wrap
from ...engine.ir import random
from .._base import Operand, op
from .._settings import fraction
from ._operands import require_ndim
from .elementwise import where

__all__ = ["dropout", "dropout1d", "dropout2d", "dropout3d"]


def check_keep_prob(keep_prob: float) -> None:
    if not fraction("keep_prob", keep_prob):
        raise ValueError("'keep_prob' should be above 0, since it is the share of elements that are kept")


def own_stream(*seeds: int) -> Stream:
    """An op's own random numbers, unless its seeds are all 0."""
    return Stream(*seeds) if any(seeds) else global_stream


def survivors(
    shape: Sequence[int], p: Operand, stream: Stream = global_stream, of: Tensor | None = None
) -> Tensor:
    """Booleans, each False with probability `p`, for the elements `of` a tensor."""
    return wrap(random.uniform(stream.bits(tuple(shape), of))) >= p


def rescaled(x: Tensor, kept: Tensor, p: float) -> Tensor:
    return where(kept, x * (1 / (1 - p) if p < 1 else 0.0), 0)


def _dropped(
    x: Tensor, shape: Sequence[int], p: float, training: bool, stream: Stream = global_stream
) -> Tensor:
    return rescaled(x, survivors(shape, p, stream, x), p) if fraction("p", p) and training else x


@op
def dropout(input: Tensor, p: float = 0.5, training: bool = True, seed: int | None = None) -> Tensor:
    """Zero each element with probability `p`, and scale the others to keep the mean. A `seed` fixes the mask."""
    return _dropped(input, input.shape, p, training, global_stream if seed is None else Stream(seed))


def _channels_dropped(x: Tensor, rank: int, p: float, training: bool) -> Tensor:
    require_ndim("input", x, rank + 1, rank + 2)
    return _dropped(x, x.shape[:-rank] + (1,) * rank, p, training)


@op
def dropout1d(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """`dropout` of whole channels."""
    return _channels_dropped(input, 1, p, training)


@op
def dropout2d(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """`dropout` of whole channels."""
    return _channels_dropped(input, 2, p, training)


@op
def dropout3d(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """`dropout` of whole channels."""
    return _channels_dropped(input, 3, p, training)
