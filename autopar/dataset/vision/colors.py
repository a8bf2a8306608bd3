"""Transforms of an image's colors. A factor of 1 changes nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._draws import generator
from ._images import (
    Image,
    ImageOperation,
    Range,
    Size,
    by_numpy,
    by_pillow,
    interval,
    is_pil,
    like,
    pair,
    pillow,
    to_pil,
    uniform,
)
from ._resampling import filtered

__all__ = [
    "AutoContrast",
    "Equalize",
    "GaussianBlur",
    "Grayscale",
    "Invert",
    "RandomColor",
    "RandomColorAdjust",
    "RandomPosterize",
    "RandomSharpness",
    "RandomSolarize",
]


def _gray(image: np.ndarray) -> np.ndarray:
    if image.ndim == 2 or image.shape[2] == 1:
        return image
    red, green, blue = (image[..., channel, None].astype(np.float32) for channel in range(3))
    return like(0.299 * red + 0.587 * green + 0.114 * blue, image)


def _blended(image: np.ndarray, other: Any, factor: float) -> np.ndarray:
    return like(image * np.float32(factor) + other * np.float32(1 - factor), image)


def _brightness(image: Image, factor: float) -> Image:
    return (
        pillow().ImageEnhance.Brightness(image).enhance(factor)
        if is_pil(image)
        else _blended(image, 0, factor)
    )


def _contrast(image: Image, factor: float) -> Image:
    if is_pil(image):
        return pillow().ImageEnhance.Contrast(image).enhance(factor)
    return _blended(image, like(_gray(image).mean(keepdims=True), image), factor)


def _saturation(image: Image, factor: float) -> Image:
    if is_pil(image):
        return pillow().ImageEnhance.Color(image).enhance(factor)
    return _blended(image, _gray(image), factor)


def _hue(image: Image, turn: float) -> Image:
    if is_pil(image):
        if len(image.getbands()) == 1:
            return image
        hue, *others = image.convert("HSV").split()
        hue = hue.point([(level + int(turn * 255)) % 256 for level in range(256)])
        return pillow().Image.merge("HSV", (hue, *others)).convert(image.mode)
    if image.shape[2:] != (3,):
        return image
    red, green, blue = planes = np.moveaxis(image, 2, 0).astype(np.float32, order="C")
    most = planes.max(0)
    spread = most - planes.min(0)
    rising = np.select(
        [most == red, most == green], [green - blue, blue - red + 2 * spread], red - green + 4 * spread
    )
    sixths = rising / np.where(spread, spread, 1) + 6 * turn
    phases = [(sixths + start) % 6 for start in (5, 3, 1)]
    return like(
        np.stack([most - spread * np.minimum(each, 4 - each).clip(0, 1) for each in phases], 2), image
    )


def _bytes(operation: ImageOperation, image: Image) -> Image:
    if not is_pil(image) and image.dtype != np.uint8:
        raise TypeError(f"For '{type(operation).__name__}', an image should be uint8, but got {image.dtype}")
    return image


@dataclass(eq=False)
class RandomColorAdjust(ImageOperation):
    """Changes four properties in a random order, each within (min, max) or by at most a number. Hue is in turns."""

    brightness: float | Range = (1, 1)
    contrast: float | Range = (1, 1)
    saturation: float | Range = (1, 1)
    hue: float | Range = (0, 0)

    def __post_init__(self) -> None:
        changes = [
            (_brightness, interval("brightness", self.brightness, 0, around=1), 1),
            (_contrast, interval("contrast", self.contrast, 0, around=1), 1),
            (_saturation, interval("saturation", self.saturation, 0, around=1), 1),
            (_hue, interval("hue", self.hue, -0.5, 0.5, around=0), 0),
        ]
        self._changes = [(change, bounds) for change, bounds, none in changes if bounds != (none, none)]

    def _apply(self, image: Image) -> Image:
        for place in generator().permutation(len(self._changes)):
            change, bounds = self._changes[place]
            image = change(image, uniform(bounds))
        return image


@dataclass(eq=False)
class RandomColor(ImageOperation):
    """Changes the saturation by a factor within `degrees`; 0 gives gray."""

    degrees: Range = (0.1, 1.9)

    def __post_init__(self) -> None:
        interval("degrees", self.degrees, 0)

    def _apply(self, image: Image) -> Image:
        return _saturation(image, uniform(self.degrees))


class RandomSharpness(RandomColor):
    """Changes the sharpness by a factor within `degrees`; 0 blurs."""

    def _apply(self, image: Image) -> Image:
        if is_pil(image):
            return pillow().ImageEnhance.Sharpness(image).enhance(uniform(self.degrees))
        smooth, box = image.copy(), np.ones(3)
        smooth[1:-1, 1:-1] = like((filtered(image, box, box) + image * np.float32(4)) / 13, image)[1:-1, 1:-1]
        return _blended(image, smooth, uniform(self.degrees))


@dataclass(eq=False)
class GaussianBlur(ImageOperation):
    """Blurs with an odd kernel. Two sizes or sigmas are along x and y; without a sigma, the size decides it."""

    kernel_size: Size
    sigma: float | Sequence[float] | None = None

    def __post_init__(self) -> None:
        sizes, sigmas = pair("kernel_size", self.kernel_size), np.resize(self.sigma or 0, 2)
        if not sizes[0] % 2 == sizes[1] % 2 == 1 or sigmas.min() < 0:
            raise ValueError(
                f"'kernel_size' should be odd and 'sigma' not negative, but got {sizes} and {self.sigma}"
            )
        self._across, self._down = map(_gaussian, sizes, sigmas)

    def _apply(self, image: Image) -> np.ndarray:
        array = np.asarray(image)
        return like(filtered(array, self._down, self._across), array)


def _gaussian(size: int, sigma: float) -> np.ndarray:
    weights = np.exp(-0.5 * ((np.arange(size) - size // 2) / (sigma or 0.15 * size + 0.35)) ** 2)
    return weights / weights.sum()


@dataclass(eq=False)
class AutoContrast(ImageOperation):
    """Stretches each channel to 0..255, apart from `cutoff` percent at each end and the levels in `ignore`."""

    cutoff: float = 0.0
    ignore: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.cutoff < 50:
            raise ValueError(f"'cutoff' should be from 0 to below 50, but got {self.cutoff}")

    def _apply(self, image: Image) -> Image:
        stretch = pillow().ImageOps.autocontrast
        return by_pillow(lambda each: stretch(each, self.cutoff, self.ignore), _bytes(self, image))


class Equalize(ImageOperation):
    """Flattens each channel's histogram."""

    def _apply(self, image: Image) -> Image:
        if is_pil(image):
            return pillow().ImageOps.equalize(image)
        planes = np.moveaxis(np.atleast_3d(_bytes(self, image)), 2, 0)
        return np.stack(list(map(_equalized, planes)), 2).reshape(image.shape)


def _equalized(plane: np.ndarray) -> np.ndarray:
    up_to = np.bincount(plane.ravel()).cumsum()
    above = (up_to - up_to[plane.min()]).astype(np.float32)
    return like(above * (255 / above[-1]), plane)[plane] if above[-1] else plane


class Invert(ImageOperation):
    """Gives `255 - image`."""

    def _apply(self, image: Image) -> Image:
        return by_numpy(lambda array: 255 - array, image)


@dataclass(eq=False)
class RandomSolarize(ImageOperation):
    """Inverts the levels between two that are drawn within `threshold`; if those are equal, all from there up."""

    threshold: tuple[int, int] = (0, 255)

    def __post_init__(self) -> None:
        interval("threshold", self.threshold, 0, 255)

    def _apply(self, image: Image) -> np.ndarray:
        array = np.asarray(image)
        low, high = sorted(generator().integers(*self.threshold, size=2, endpoint=True).tolist())
        return np.where((array >= low) & ((array <= high) | (low == high)), 255 - array, array)


@dataclass(eq=False)
class RandomPosterize(ImageOperation):
    """Keeps the highest `bits` of each level: a number, or one within (min, max)."""

    bits: int | tuple[int, int] | None = (8, 8)

    def __post_init__(self) -> None:
        self._bits = pair("bits", 8 if self.bits is None else self.bits)
        interval("bits", self._bits, 1, 8)

    def _apply(self, image: Image) -> np.ndarray:
        dropped = 8 - int(generator().integers(*self._bits, endpoint=True))
        return np.asarray(_bytes(self, image)) >> dropped << dropped


@dataclass(eq=False)
class Grayscale(ImageOperation):
    """A gray PIL image, of 1 channel or of 3 equal ones."""

    num_output_channels: int = 1

    def __post_init__(self) -> None:
        if self.num_output_channels not in (1, 3):
            raise ValueError(f"'num_output_channels' should be 1 or 3, but got {self.num_output_channels}")

    def _is_of_pillow(self) -> bool:
        return True

    def _apply(self, image: Image) -> Image:
        return to_pil(image).convert("L").convert("L" if self.num_output_channels == 1 else "RGB")
