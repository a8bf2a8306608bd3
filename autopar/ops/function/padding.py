"""Padding."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...common.tensor import Tensor
from ...engine.ir.types import ShapeError
from .._base import op
from .._settings import choice, typed
from ._resampling import picked
from ._spatial import extended
from .slicing import part

__all__ = ["mirror_pad", "pad"]

_NUMPY_MODES: dict[str, Any] = {
    "reflect": "reflect",
    "symmetric": "symmetric",
    "replicate": "edge",
    "circular": "wrap",
}


def _padded(x: Tensor, sides: Mapping[int, Sequence[int]], mode: str, fill: Any = 0) -> Tensor:
    places = {}
    for axis, (before, after) in sides.items():
        if mode == "constant":
            x = extended(x, axis, before, after, fill)
        elif before or after:
            if mode != "replicate" and max(before, after) > x.shape[axis] - (mode == "reflect"):
                raise ShapeError(
                    f"axis {axis} of shape {x.shape} is too short to {mode} by {(before, after)}"
                )
            places[axis] = np.pad(np.arange(x.shape[axis]), (before, after), _NUMPY_MODES[mode])
    return picked(x, places)


def check_pairs(paddings: Any) -> None:
    if not isinstance(paddings, tuple):
        raise TypeError(f"'paddings' should be a tuple of pairs, but got {paddings!r}")
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in paddings):
        raise ValueError(f"'paddings' should have (before, after) for each axis, but got {paddings}")


def pad_each_axis(x: Tensor, paddings: Any, mode: str) -> Tensor:
    """`paddings` has a pair for each axis, from the first."""
    pairs = np.asarray(paddings)
    if pairs.shape != (x.ndim, 2):
        raise ShapeError(
            f"'paddings' should have a pair for each axis of shape {x.shape}, but got {paddings}"
        )
    if (pairs < 0).any():
        raise ValueError(f"'paddings' should not be negative, but got {pairs.tolist()}")
    sides = [[typed("paddings", side, int) for side in pair] for pair in pairs.tolist()]
    return _padded(x, dict(enumerate(sides)), mode)


@op
def pad(input_x: Tensor, padding: Sequence[int], mode: str = "constant", value: Any = None) -> Tensor:
    """`padding` is `(before, after)` for the last axis, then for the one before it, and so on. A negative
    amount crops. `mode` is "constant", "reflect", "symmetric", "replicate" or "circular".

    As `Pad` does, it also takes a tuple of pairs, one for each axis from the first.
    """
    x, mode = input_x, choice("mode", mode, ["constant", *_NUMPY_MODES])
    if np.shape(padding) == (x.ndim, 2):
        padding = np.asarray(padding)[::-1].ravel().tolist()
    sides = [typed("padding", side, int) for side in np.asarray(padding).tolist()]
    if len(sides) % 2 or len(sides) > 2 * x.ndim:
        raise ShapeError(
            f"'padding' should have pairs, at most one for each axis of {x.shape}, but got {sides}"
        )
    if value and mode != "constant":
        raise ValueError(f"'value' is for the mode 'constant', but the mode is {mode!r}")
    added = {}
    for axis, before, after in zip(range(x.ndim)[::-1], sides[::2], sides[1::2], strict=False):
        start, stop = max(0, -before), x.shape[axis] - max(0, -after)
        if stop < start:
            raise ShapeError(f"axis {axis} of shape {x.shape} is too short to crop by {(before, after)}")
        x, added[axis] = part(x, axis, start, stop), (max(0, before), max(0, after))
    return _padded(x, added, mode, value or 0)


@op
def mirror_pad(input_x: Tensor, paddings: Any, mode: str = "REFLECT") -> Tensor:
    """`paddings` has a constant pair for each axis. "SYMMETRIC" repeats the edge, and "REFLECT" doesn't."""
    return pad_each_axis(input_x, paddings, choice("mode", mode, ("reflect", "symmetric")))
