"""The two kinds of image, Pillow, and the checks of settings."""

import functools
import io
import numbers
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ...ops._settings import at_least
from .._draws import drawing_for, generator
from ..transforms.transforms import TensorOperation

Image = Any
"""An array or a PIL image."""
Size = int | tuple[int, int]
Range = tuple[float, float]
Color = int | tuple[int, int, int]


@functools.cache
def pillow() -> Any:
    """The package PIL, with every part loaded: a process that is forked during an import would wait for ever."""
    try:
        import PIL.Image
        import PIL.ImageEnhance
        import PIL.ImageOps
    except ImportError:
        raise ImportError("this needs the package Pillow: run `pip install 'autopar[vision]'`") from None
    PIL.Image.preinit()  # the common formats first, since `open` tries them in order
    PIL.Image.init()
    return PIL


def is_pil(image: Image) -> bool:
    return isinstance(image, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def to_pil(image: Image) -> Image:
    if is_pil(image):
        return image
    image = image[..., 0] if image.shape[2:] == (1,) else image
    if image.ndim != 2 and (image.ndim != 3 or image.dtype != np.uint8 or image.shape[2] > 4):
        raise TypeError(
            f"a PIL image has one channel, or up to four of uint8, but got {image.dtype} {image.shape}"
        )
    return pillow().Image.fromarray(image)


def by_pillow(function: Callable[[Image], Image], image: Image) -> Image:
    """A function of PIL images, for either kind."""
    if is_pil(image):
        return function(image)
    result = np.array(function(to_pil(image)))
    return result.reshape(result.shape[:2] + image.shape[2:])


def by_numpy(function: Callable[[np.ndarray], np.ndarray], image: Image) -> Image:
    """A function of arrays, for either kind."""
    if not is_pil(image):
        return function(image)
    result = to_pil(function(np.asarray(image)))
    if image.mode == "P":
        result.putpalette(image.getpalette())
    return result


def height_and_width(image: Image) -> tuple[int, int]:
    return image.size[::-1] if is_pil(image) else image.shape[:2]


def opened(data: Any, name: str = "this image") -> Image:
    """The RGB PIL image that these bytes encode."""
    if isinstance(data, np.ndarray) and data.dtype.kind != "S" and (data.ndim, data.dtype) != (1, np.uint8):
        raise TypeError(
            f"an encoded image is 1-D uint8, but got {data.dtype} {data.shape}: is it decoded already?"
        )
    package = pillow()
    try:
        image = package.Image.open(io.BytesIO(data if isinstance(data, bytes) else data.tobytes()))
        image.load()
    except (OSError, SyntaxError, ValueError) as error:
        reason = "it is in no known format" if isinstance(error, package.UnidentifiedImageError) else error
        raise ValueError(
            f"{name} can't be decoded: {reason}. ImageFolderDataset names such a file if decode=True, "
            "and skips those without one of its 'extensions'."
        ) from None
    if image.mode.startswith("I;16"):  # Pillow would clip
        image = package.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image if image.mode == "RGB" else image.convert("RGB")


def decoded(data: Any, name: str = "this image") -> np.ndarray:
    return np.array(opened(data, name))


def like(values: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Floats in the image's dtype: rounded and clipped, if that is an integer one."""
    if image.dtype.kind in "iu":
        values = np.rint(values).clip(np.iinfo(image.dtype).min, np.iinfo(image.dtype).max)
    return values.astype(image.dtype, copy=False)


def color_for(image: Image, color: Color) -> Any:
    """A fill, for as many channels as the image has."""
    channels = len(image.getbands()) if is_pil(image) else (*image.shape, 1)[2]
    parts = tuple(np.resize(color, channels).tolist())
    return parts if channels > 1 else parts[0]


def pair(name: str, size: Any) -> tuple[int, int]:
    sizes = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sizes) != 2:
        raise ValueError(f"'{name}' should be an int or two, but got {size!r}")
    return at_least(name, sizes[0]), at_least(name, sizes[1])


def interval(
    name: str, value: Any, least: float = -np.inf, most: float = np.inf, around: float | None = None
) -> Range:
    """The pair (min, max). If it is `around` a center, a single number is the distance from that."""
    if around is not None and isinstance(value, numbers.Real):
        value = (max(around - float(value), least), around + float(value))
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"'{name}' should be a pair (min, max), but got {value!r}")
    if not least <= value[0] <= value[1] <= most:
        raise ValueError(f"'{name}' should be (min, max) within [{least}, {most}], but got {value}")
    return value[0], value[1]


def uniform(bounds: Range) -> float:
    return bounds[0] if bounds[0] == bounds[1] else generator().uniform(min(bounds), max(bounds))


class ImageOperation(TensorOperation):
    """A transform of images. Several columns get the same random numbers, and so do the images of a batch."""

    def __call__(self, *images: Image) -> Any:
        for image in images:
            if not is_pil(image) and (not isinstance(image, np.ndarray) or image.ndim < 2):
                got = f"shape {image.shape}" if isinstance(image, np.ndarray) else type(image).__name__
                raise TypeError(
                    f"For '{type(self).__name__}', an image is a PIL image or an array [height, width, channels], "
                    f"but got {got}. A file's bytes need Decode() first."
                )
        if len(images) == 1 and (is_pil(images[0]) or images[0].ndim < 4):
            return self._apply(images[0])
        seed = int(generator().integers(2**63))
        results = tuple(self._with_seed(image, seed) for image in images)
        return results[0] if len(results) == 1 else results

    def _with_seed(self, image: Image, seed: int) -> Image:
        if not is_pil(image) and image.ndim > 3:
            return np.stack([self._with_seed(each, seed) for each in image])
        with drawing_for(0, seed):
            return self._apply(image)

    def _apply(self, image: Image) -> Any:
        raise NotImplementedError
