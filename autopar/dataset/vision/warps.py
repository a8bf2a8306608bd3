"""Transforms that flip, rotate or shear. Angles are in degrees."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...ops._settings import fraction
from .._draws import generator
from ._images import (
    Color,
    Image,
    ImageOperation,
    Range,
    color_for,
    height_and_width,
    interval,
    is_pil,
    pillow,
    uniform,
)
from ._resampling import pillows, warped
from .utils import Inter

__all__ = [
    "HorizontalFlip",
    "RandomAffine",
    "RandomHorizontalFlip",
    "RandomRotation",
    "RandomVerticalFlip",
    "VerticalFlip",
]


class HorizontalFlip(ImageOperation):
    """Swaps left and right."""

    def _apply(self, image: Image) -> Image:
        if is_pil(image):
            return pillow().ImageOps.mirror(image)
        return image.take(np.arange(image.shape[1])[::-1], 1)


class VerticalFlip(ImageOperation):
    """Swaps top and bottom."""

    def _apply(self, image: Image) -> Image:
        return pillow().ImageOps.flip(image) if is_pil(image) else image[::-1].copy()


@dataclass(eq=False)
class _Sometimes(ImageOperation):
    prob: float = 0.5

    def __post_init__(self) -> None:
        fraction("prob", self.prob)

    def _apply(self, image: Image) -> Image:
        return super()._apply(image) if generator().random() < self.prob else image


class RandomHorizontalFlip(_Sometimes, HorizontalFlip):
    """Swaps left and right, with probability `prob`."""


class RandomVerticalFlip(_Sometimes, VerticalFlip):
    """Swaps top and bottom, with probability `prob`."""


def _around(inverse: np.ndarray, old: Sequence[float], new: Sequence[float]) -> np.ndarray:
    """The affine map with this linear part that takes the point `new` to `old`."""
    return np.column_stack([inverse, old - (inverse * new).sum(1)])


@dataclass(eq=False)
class RandomRotation(ImageOperation):
    """Rotates anticlockwise about `center`, which is (x, y). With `expand`, the result holds the whole image."""

    degrees: float | Range
    resample: Inter = Inter.NEAREST
    expand: bool = False
    center: tuple[float, float] | None = None
    fill_value: Color = 0

    def __post_init__(self) -> None:
        self._degrees, self.resample = interval("degrees", self.degrees, around=0), Inter(self.resample)

    def _apply(self, image: Image) -> Image:
        angle = uniform(self._degrees)
        if is_pil(image):
            fill = color_for(image, self.fill_value)
            return image.rotate(angle, pillows(self.resample), self.expand, self.center, fillcolor=fill)
        height, width = size = height_and_width(image)
        cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
        new = old = self.center or ((width - 1) / 2, (height - 1) / 2)
        if self.expand:
            across, down = width * abs(cos) + height * abs(sin), width * abs(sin) + height * abs(cos)
            size, new = (
                (round(down), round(across)),
                (old[0] + (across - width) / 2, old[1] + (down - height) / 2),
            )
        inverse = _around(np.array([[cos, -sin], [sin, cos]]), old, new)
        return warped(image, inverse, size, self.resample, self.fill_value)


@dataclass(eq=False)
class RandomAffine(ImageOperation):
    """Rotates clockwise, moves, scales and shears about the middle.

    `translate` is in fractions of the size. It and `shear` are (min, max) along x, and then perhaps along y. For a
    PIL image, two numbers of `translate` are the farthest moves along x and along y.
    """

    degrees: float | Range
    translate: Sequence[float] | None = None
    scale: Range | None = None
    shear: float | Sequence[float] | None = None
    resample: Inter = Inter.NEAREST
    fill_value: Color = 0

    def __post_init__(self) -> None:
        self._degrees, self.resample = interval("degrees", self.degrees, around=0), Inter(self.resample)
        self._scale = interval("scale", self.scale or (1, 1), 1e-9)
        shear = (
            self.shear if isinstance(self.shear, Sequence) else interval("shear", self.shear or 0, around=0)
        )
        self._shears, self._moves = (
            _along_axes("shear", shear),
            _along_axes("translate", self.translate or (0, 0)),
        )

    def _apply(self, image: Image) -> Image:
        height, width = size = height_and_width(image)
        angle, along_x, along_y = (math.radians(uniform(each)) for each in (self._degrees, *self._shears))
        moves, scale = self._moves, uniform(self._scale)
        if is_pil(image) and len(self.translate or ()) == 2:
            moves = [(-most, most) for most in moves[0]]
        move = np.multiply([uniform(each) for each in moves], (width, height))
        if is_pil(image):
            middle = np.array([width + 1, height + 1]) / 2
            a, b = math.cos(angle + along_y), -math.sin(angle + along_x)
            c, d = math.sin(angle + along_y), math.cos(angle + along_x)
            move = np.rint(move)
        else:
            middle = np.array([width - 1, height - 1]) / 2
            a, c = (
                math.cos(angle - along_y) / math.cos(along_y),
                math.sin(angle - along_y) / math.cos(along_y),
            )
            b, d = -a * math.tan(along_x) - math.sin(angle), -c * math.tan(along_x) + math.cos(angle)
        inverse = _around(np.array([[d, -b], [-c, a]]) / (scale * (a * d - b * c)), middle, middle + move)
        if not is_pil(image):
            return warped(image, inverse, size, self.resample, self.fill_value)
        kind, fill = pillow().Image.Transform.AFFINE, color_for(image, self.fill_value)
        return image.transform(image.size, kind, inverse.ravel(), pillows(self.resample), fillcolor=fill)


def _along_axes(name: str, bounds: Sequence[float]) -> list[Range]:
    if len(bounds) not in (2, 4):
        raise ValueError(f"'{name}' should be two or four numbers, but got {bounds}")
    first, second, third, fourth = (*bounds, 0, 0)[:4]
    return [(first, second), (third, fourth)]
