"""Transforms that crop, pad, resize or erase. A size is (height, width)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...ops._settings import at_least, fraction
from .._draws import generator
from ._images import (
    Color,
    Image,
    ImageOperation,
    Range,
    Size,
    by_numpy,
    color_for,
    height_and_width,
    interval,
    is_pil,
    opened,
    pair,
    uniform,
)
from ._resampling import resized
from .utils import Border, Inter, SliceMode

__all__ = [
    "CenterCrop",
    "Crop",
    "CutOut",
    "Pad",
    "RandomCrop",
    "RandomCropDecodeResize",
    "RandomErasing",
    "RandomResizedCrop",
    "Resize",
    "SlicePatches",
]

Padding = int | Sequence[int]


def _cropped(image: Image, top: int, left: int, height: int, width: int) -> Image:
    if is_pil(image):
        return image.crop((left, top, left + width, top + height))
    return image[top : top + height, left : left + width].copy()


def _sides(padding: Padding) -> tuple[int, ...]:
    """Left, top, right and bottom."""
    sides = tuple(padding) if isinstance(padding, Sequence) else (padding,)
    if len(sides) not in (1, 2, 4):
        raise ValueError(f"'padding' should be an int, two or four, but got {padding}")
    return tuple(at_least("padding", side, 0) for side in sides) * (4 // len(sides))


def _padded(image: Image, sides: Sequence[int], fill: Color = 0, mode: Border = Border.CONSTANT) -> Image:
    left, top, right, bottom = sides

    def pad(array: np.ndarray) -> np.ndarray:
        if mode != Border.CONSTANT:
            widths = [(top, bottom), (left, right), (0, 0)][: array.ndim]
            return np.pad(array, widths, Border(mode).value)
        height, width = array.shape[:2]
        shape = (top + height + bottom, left + width + right, *array.shape[2:])
        result = np.full(shape, color_for(array, fill), array.dtype)
        result[top : top + height, left : left + width] = array
        return result

    return by_numpy(pad, image) if any(sides) else image


def _place(outer: tuple[int, int], inner: tuple[int, int]) -> list[int]:
    """A random corner for the `inner` size."""
    return [int(generator().integers(whole - part + 1)) for whole, part in zip(outer, inner, strict=True)]


@dataclass(eq=False)
class Resize(ImageOperation):
    """Resizes to a size, or the shorter side to an int."""

    size: Size
    interpolation: Inter = Inter.LINEAR

    def __post_init__(self) -> None:
        pair("size", self.size)
        self.interpolation = Inter(self.interpolation)

    def _apply(self, image: Image) -> Image:
        size, (height, width) = pair("size", self.size), height_and_width(image)
        if not isinstance(self.size, Sequence):
            size = (height * self.size // min(height, width), width * self.size // min(height, width))
        return resized(image, size, self.interpolation)


@dataclass(eq=False)
class Pad(ImageOperation):
    """Pads all sides alike, or by (left and right, top and bottom), or by (left, top, right, bottom)."""

    padding: Padding
    fill_value: Color = 0
    padding_mode: Border = Border.CONSTANT

    def __post_init__(self) -> None:
        self.padding = _sides(self.padding)

    def _apply(self, image: Image) -> Image:
        return _padded(image, _sides(self.padding), self.fill_value, self.padding_mode)


@dataclass(eq=False)
class Crop(ImageOperation):
    """The part whose upper left corner is at (y, x)."""

    coordinates: tuple[int, int]
    size: Size

    def _apply(self, image: Image) -> np.ndarray:
        size = pair("size", self.size)
        if (
            min(self.coordinates) < 0
            or (part := _cropped(np.asarray(image), *self.coordinates, *size)).shape[:2] != size
        ):
            raise ValueError(f"For 'Crop', {size} at {self.coordinates} is outside {height_and_width(image)}")
        return part


@dataclass(eq=False)
class CenterCrop(ImageOperation):
    """The middle of an image. One that is too small is padded with zeros."""

    size: Size

    def __post_init__(self) -> None:
        pair("size", self.size)

    def _apply(self, image: Image) -> Image:
        size = pair("size", self.size)
        spare = np.subtract(height_and_width(image), size)
        if is_pil(image):
            top, left = np.rint(spare / 2).astype(int).tolist()
        else:
            short = (-spare).clip(0)[::-1]
            image = _padded(image, [*(short - short // 2), *(short // 2)])
            top, left = spare.clip(0) // 2
        return _cropped(image, top, left, *size)


@dataclass(eq=False)
class RandomCrop(ImageOperation):
    """A part at a random place, after padding as `Pad` does. `pad_if_needed` pads an image that is too small."""

    size: Size
    padding: Padding | None = None
    pad_if_needed: bool = False
    fill_value: Color = 0
    padding_mode: Border = Border.CONSTANT

    def __post_init__(self) -> None:
        self.size, self.padding = pair("size", self.size), _sides(self.padding or 0)

    def _apply(self, image: Image) -> Image:
        size = pair("size", self.size)
        image = _padded(image, _sides(self.padding or 0), self.fill_value, self.padding_mode)
        short = np.subtract(size, height_and_width(image)).clip(0)[::-1].tolist()
        if any(short) and not self.pad_if_needed:
            raise ValueError(
                f"For 'RandomCrop', {size} is larger than the image's {height_and_width(image)}: "
                "resize it first, or give pad_if_needed=True"
            )
        image = _padded(image, short * 2, self.fill_value, self.padding_mode)
        top, left = _place(height_and_width(image), size)
        return _cropped(image, top, left, *size)


@dataclass(eq=False)
class RandomResizedCrop(ImageOperation):
    """A random part, resized. `scale` bounds its share of the area, and `ratio` its width over its height."""

    size: Size
    scale: Range = (0.08, 1.0)
    ratio: Range = (3.0 / 4.0, 4.0 / 3.0)
    interpolation: Inter = Inter.BILINEAR
    max_attempts: int = 10

    def __post_init__(self) -> None:
        self.size, self.interpolation = pair("size", self.size), Inter(self.interpolation)
        interval("scale", self.scale, 0)
        interval("ratio", self.ratio, 1e-9)
        at_least("max_attempts", self.max_attempts)

    def _part(self, image: Image) -> Image:
        height, width = height_and_width(image)
        for _ in range(self.max_attempts):
            area = uniform(self.scale) * height * width
            ratio = math.exp(uniform((math.log(self.ratio[0]), math.log(self.ratio[1]))))
            across = round(math.sqrt(area * ratio))
            if 0 < (down := round(across / ratio)) <= height and across <= width:
                top, left = _place((height, width), (down, across))
                return _cropped(image, top, left, down, across)
        down = max(min(height, round(width / self.ratio[0])), 1)
        across = max(min(width, round(height * self.ratio[1])), 1)
        return _cropped(image, round((height - down) / 2), round((width - across) / 2), down, across)

    def _apply(self, image: Image) -> Image:
        return resized(self._part(image), pair("size", self.size), self.interpolation)


class RandomCropDecodeResize(RandomResizedCrop):
    """`Decode`, then `RandomResizedCrop`."""

    def __call__(self, *images: Any) -> np.ndarray:
        return resized(np.asarray(self._part(opened(*images))), pair("size", self.size), self.interpolation)


@dataclass(eq=False)
class SlicePatches(ImageOperation):
    """Cuts an image into a grid of patches, which are that many columns, row by row."""

    num_height: int = 1
    num_width: int = 1
    slice_mode: SliceMode = SliceMode.PAD
    fill_value: int = 0

    def _apply(self, image: Image) -> tuple[np.ndarray, ...]:
        array, rows, columns = (
            np.asarray(image),
            at_least("num_height", self.num_height),
            at_least("num_width", self.num_width),
        )
        if self.slice_mode == SliceMode.PAD:
            array = _padded(array, (0, 0, -array.shape[1] % columns, -len(array) % rows), self.fill_value)
        down, across = len(array) // rows, array.shape[1] // columns
        return tuple(
            _cropped(array, y * down, x * across, down, across) for y, x in np.ndindex(rows, columns)
        )


@dataclass(eq=False)
class CutOut(ImageOperation):
    """Zeroes squares at random places, which may reach over the edges."""

    length: int
    num_patches: int = 1
    is_hwc: bool = True

    def __post_init__(self) -> None:
        at_least("length", self.length)
        at_least("num_patches", self.num_patches)

    def _apply(self, image: Image) -> np.ndarray:
        result = np.array(image)
        view = result if self.is_hwc else np.moveaxis(result, 0, -1)
        for _ in range(self.num_patches):
            bottom, right = generator().integers(np.add(view.shape[:2], self.length + 1))
            view[max(bottom - self.length, 0) : bottom, max(right - self.length, 0) : right] = 0
        return result


@dataclass(eq=False)
class RandomErasing(ImageOperation):
    """With probability `prob`, fills a rectangle of an array [channels, height, width].

    `value` is a number, one for each channel, or "random" for normal noise.
    """

    prob: float = 0.5
    scale: Range = (0.02, 0.33)
    ratio: Range = (0.3, 3.3)
    value: Any = 0
    inplace: bool = False
    max_attempts: int = 10

    def __post_init__(self) -> None:
        fraction("prob", self.prob)
        interval("scale", self.scale, 0)
        interval("ratio", self.ratio, 1e-9)
        if isinstance(self.value, str) and self.value != "random":
            raise ValueError(f"'value' should be numbers or 'random', but got {self.value!r}")

    def _is_of_pillow(self) -> bool:
        return True

    def _apply(self, image: Image) -> np.ndarray:
        if is_pil(image) or image.ndim != 3:
            raise TypeError(
                "For 'RandomErasing', an image is an array [channels, height, width]: use ToTensor first"
            )
        _, height, width = image.shape
        for _ in range(self.max_attempts if generator().random() < self.prob else 0):
            ratio = uniform(self.ratio)
            across = round(math.sqrt(uniform(self.scale) * height * width * ratio))
            if (down := round(across / ratio)) < height and across < width:
                top, left = _place((height, width), (down, across))
                image = image if self.inplace else image.copy()
                part, is_noise = image[:, top : top + down, left : left + across], isinstance(self.value, str)
                part[...] = (
                    generator().normal(size=part.shape) if is_noise else np.reshape(self.value, (-1, 1, 1))
                )
                break
        return image
