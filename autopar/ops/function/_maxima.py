"""The greatest element of each window along one axis, with a gradient that takes one pass over memory."""

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np

from ...common.tensor import Tensor
from ...engine.ir.graph import Value, constant
from ...engine.ir.primitive import Cotangents
from ...engine.ir.primitives.elementwise import equal, maximum, select
from ...engine.ir.primitives.markers import OwnGradient
from ...engine.ir.primitives.shape import pad, slice_axis
from .._base import lift
from ._spatial import Slide


def greatest_along(x: Tensor, way: Slide) -> Tensor:
    taps = way.taps(x, -math.inf)
    if len(taps) == 1:
        return taps[0]
    greatest, winner = lift(_contest, taps)
    return lift(OwnGradient(2, functools.partial(_gradient, way)), x, winner, greatest)


def _contest(taps: Sequence[Value]) -> tuple[Value, Value]:
    """The greatest of the taps, and its number. A tie goes to the first."""
    numbers = [
        constant(number) for number in np.arange(len(taps), dtype=np.min_scalar_type(-len(taps)))[:, None]
    ]
    greatest, winner = taps[0], numbers[0]
    for number, tap in zip(numbers[1:], taps[1:], strict=True):
        greatest, winner = maximum(greatest, tap), select(greatest >= tap, winner, number)
    return greatest, winner


def _gradient(
    way: Slide, arguments: Sequence[Value], _: Sequence[Value], cotangents: Sequence[Value]
) -> Cotangents:
    """Elements a stride apart are found by the same taps, so each such phase is a sum of shifted slices."""
    axis, window, length = way.axis, way.window, len(way.inside)
    before = max(0, (window.span - 1 - way.inside.start) // window.stride)
    size = before + max(window.count, (way.inside.stop - 1) // window.stride + 1)
    d_out, winner = (
        pad(x, axis, range(before, before + window.count), size) for x in (*cotangents, arguments[1])
    )
    phases = []
    for phase in range(min(window.stride, length)):
        places, shares = range(phase, length, window.stride), []
        for tap in range(window.size):
            first, miss = divmod(way.inside.start + phase - tap * window.dilation, window.stride)
            if not miss:
                finders = range(before + first, before + first + len(places))
                won = equal(slice_axis(winner, axis, finders), tap)
                shares.append(select(won, slice_axis(d_out, axis, finders), 0))
        if shares:
            phases.append(pad(functools.reduce(operator.add, shares), axis, places, length))
    return [functools.reduce(operator.add, phases) if phases else None, None]
