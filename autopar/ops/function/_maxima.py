"""The greatest element of each window along one axis, with a gradient that takes one pass over memory."""

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np

from ...common.tensor import Tensor, wrap
from ...engine.capture.state import read
from ...engine.ir.graph import Value, constant
from ...engine.ir.primitive import Cotangents
from ...engine.ir.primitives.elementwise import equal, maximum, select
from ...engine.ir.primitives.markers import OwnGradient
from .._base import lift
from ._resampling import Taps, at_places
from ._spatial import Slide, along
from .elementwise import first_maximum


def greatest_along(x: Tensor, way: Slide) -> Tensor:
    taps = way.taps(x, -math.inf)
    if len(taps) == 1:
        return taps[0]

    def gradient(arguments: Sequence[Value], _: Sequence[Value], cotangents: Sequence[Value]) -> Cotangents:
        return [way.overlap_added(_if_won, *cotangents, arguments[1]), None]

    greatest, winner = lift(_contest, taps)
    return lift(OwnGradient(2, gradient), x, winner, greatest)


def greatest_among(x: Tensor, axis: int, places: np.ndarray) -> Tensor:
    """The same for windows at any `places[tap, window]`."""
    taps = [at_places(x, axis, each) for each in places]
    if len(taps) == 1 or not x.size or not (finders := Taps(places).transposed(x.shape[axis])):
        return functools.reduce(first_maximum, taps)

    def gradient(arguments: Sequence[Value], _: Sequence[Value], cotangents: Sequence[Value]) -> Cotangents:
        d_out, winner, shares = wrap(cotangents[0]), wrap(arguments[1]), []
        for windows in finders.places:
            own = along(np.arange(len(windows)) - places[0, windows], axis, winner)
            found = (own, at_places(d_out, axis, windows), at_places(winner, axis, windows))
            shares.append(lift(_if_won, *found))
        return [read(functools.reduce(operator.add, shares)), None]

    # As numbers of a window's elements, since a short window repeats its last.
    column = (len(places), -1) + (1,) * (x.ndim - axis - 1)
    numbers = list(map(Tensor, (places - places[0]).astype(np.int32).reshape(column)))
    greatest, winner = lift(_contest, taps, numbers)
    return lift(OwnGradient(2, gradient), x, winner, greatest)


def _contest(taps: Sequence[Value], numbers: Sequence[Value] = ()) -> tuple[Value, Value]:
    """The greatest of the taps, and its number. A tie goes to the first."""
    counting = np.arange(len(taps), dtype=np.min_scalar_type(-len(taps)))
    numbers = numbers or list(map(constant, counting[:, None]))
    greatest, winner = taps[0], numbers[0]
    for number, tap in zip(numbers[1:], taps[1:], strict=True):
        greatest, winner = maximum(greatest, tap), select(greatest >= tap, winner, number)
    return greatest, winner


def _if_won(tap: Value | int, d_out: Value, winner: Value) -> Value:
    return select(equal(winner, tap), d_out, 0)
