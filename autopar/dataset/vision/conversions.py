"""Transforms between an image's encodings, kinds, layouts and scales."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..transforms.transforms import TensorOperation, TypeCast, numpy_dtype
from ._images import Image, ImageOperation, decoded, opened, to_pil

__all__ = ["HWC2CHW", "Decode", "Normalize", "Rescale", "ToNumpy", "ToPIL", "ToTensor", "ToType"]


@dataclass(eq=False)
class Decode(TensorOperation):
    """The RGB pixels of a file's bytes: an array, or a PIL image. EXIF's orientation isn't applied."""

    to_pil: bool = False

    def __call__(self, img: Any) -> Image:
        return opened(img) if self.to_pil else decoded(img)

    def _is_of_pillow(self) -> bool:
        return self.to_pil


class ToPIL(ImageOperation):
    """Makes a PIL image of an array."""

    def _apply(self, image: Image) -> Image:
        return to_pil(image)

    def _is_of_pillow(self) -> bool:
        return True


class ToNumpy(TensorOperation):
    """Makes an array of a PIL image."""

    def __call__(self, img: Image) -> np.ndarray:
        return np.array(img)


class ToType(TypeCast):
    """Another name of `TypeCast`."""


class HWC2CHW(ImageOperation):
    """Puts the channels first. An image without that dimension stays as it is."""

    def _apply(self, image: Image) -> np.ndarray:
        array = np.asarray(image)
        return (array.transpose(2, 0, 1) if array.ndim == 3 else array).copy()


@dataclass(eq=False)
class ToTensor(ImageOperation):
    """Divides by 255, and puts the channels first."""

    output_type: Any = np.float32

    def __post_init__(self) -> None:
        self.output_type = numpy_dtype(self.output_type)

    def _apply(self, image: Image) -> np.ndarray:
        planes = np.ascontiguousarray(np.atleast_3d(image).transpose(2, 0, 1))
        return np.divide(planes, 255, dtype=np.result_type(self.output_type, np.float32)).astype(
            self.output_type
        )


@dataclass(eq=False)
class Rescale(TensorOperation):
    """`image * rescale + shift`, in float32."""

    rescale: float
    shift: float

    def __call__(self, img: Image) -> np.ndarray:
        return np.asarray(img, np.float32) * np.float32(self.rescale) + np.float32(self.shift)


@dataclass(eq=False)
class Normalize(ImageOperation):
    """`(image - mean) / std` in float32, with one mean and one deviation for each channel, or for all."""

    mean: Sequence[float]
    std: Sequence[float]
    is_hwc: bool = True

    def __post_init__(self) -> None:
        if len(self.mean) != len(self.std) or min(self.std) <= 0:
            raise ValueError(
                f"'std' should be positive and as long as 'mean', but got {self.std} and {self.mean}"
            )

    def _apply(self, image: Image) -> np.ndarray:
        result = np.array(image, np.float32, order="C")
        channels = 1 if result.ndim == 2 else result.shape[-1 if self.is_hwc else 0]
        if len(self.mean) not in (1, channels):
            raise ValueError(
                f"For 'Normalize', there are {len(self.mean)} means, but an image of shape {result.shape} has "
                f"{channels} channels with is_hwc={self.is_hwc}"
            )
        rows = result.reshape(len(result), -1)  # NumPy is slow along a last dimension of 3
        mean, std = (
            np.tile(each, rows.shape[1] // len(each)) if self.is_hwc else each[:, None]
            for each in np.array([self.mean, self.std], np.float32)
        )
        rows -= mean
        rows /= std
        return result
