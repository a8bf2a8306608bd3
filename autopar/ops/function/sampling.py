"""Reading images at positions that are data: crops, and FlowNet2's warp and cost volume."""

from collections.abc import Callable, Sequence

from ...common.dtype import float_type, int32, int64
from ...common.tensor import Tensor
from ...engine.ir.primitives.contraction import contract
from ...engine.ir.primitives.elementwise import floor
from ...engine.ir.primitives.indexing import Gather
from ...engine.ir.primitives.windows import Unfold, Window
from ...engine.ir.types import ShapeError
from .._base import lift, op, promote
from .._settings import at_least, choice, per_axis
from ..gradients import stop_gradient
from ._operands import require_ndim, widened
from ._spatial import channels_first, extended, in_format, slides
from .array import cat, expand_dims
from .creation import arange
from .elementwise import first_maximum, first_minimum, where
from .indexing import checked
from .pooling import window_sums
from .slicing import part

__all__ = ["correlation", "crop_and_resize", "resample2d"]

CROP_METHODS = ("bilinear", "nearest", "bilinear_v2")


def _floor(x: Tensor) -> Tensor:
    return lift(floor, stop_gradient(x))


def _sampled(
    pixels: Callable[[Tensor], Tensor], lengths: Sequence[int], y: Tensor, x: Tensor, bilinear: bool
) -> Tensor:
    """An image at rows `y` and columns `x`, clamped into it. `pixels` gives the channels at flat positions."""

    def at(*position: Tensor) -> Tensor:
        row, column = (
            first_minimum(first_maximum(place, 0), length - 1).astype(int64)
            for place, length in zip(position, lengths, strict=True)
        )
        return pixels(row * lengths[1] + column)

    if not bilinear:
        return at(_floor(y + 0.5), _floor(x + 0.5))
    top, left = _floor(y), _floor(x)

    def blend(first: Tensor, second: Tensor, share: Tensor) -> Tensor:
        return first + (second - first) * expand_dims(share, -1)

    upper, lower = (blend(at(row, left), at(row, left + 1), x - left) for row in (top, top + 1))
    return blend(upper, lower, y - top)


def _crop_positions(
    start: Tensor, end: Tensor, length: int, count: int, method: str
) -> tuple[Tensor, Tensor]:
    """Along one axis, for each box: where its new pixels lie, and whether that is in the image."""
    steps = arange(count, dtype=start.dtype)
    if count > 1:
        positions = start * (length - 1) + steps * ((end - start) * (length - 1) / (count - 1))
    else:
        positions = 0.5 * (start + end) * (length - 1)
    if method == "bilinear_v2":  # the box is rounded to whole pixels, and resized with half-pixel centres
        first, last = (stop_gradient(edge * length).astype(int32).astype(edge.dtype) for edge in (start, end))
        span = first_maximum(last - first + 1, 1)
        positions = first + first_minimum(first_maximum((steps + 0.5) * (span / count) - 0.5, 0), span - 1)
        # It repeats the edge, and never extrapolates.
        positions = first_minimum(first_maximum(positions, 0), length - 1)
    return positions, (positions >= 0) & (positions <= length - 1)


@op
def crop_and_resize(
    image: Tensor,
    boxes: Tensor,
    box_indices: Tensor,
    crop_size: Sequence[int],
    method: str = "bilinear",
    extrapolation_value: float = 0.0,
) -> Tensor:
    """Boxes `(y1, x1, y2, x2)`, in fractions of a side, of the NHWC images that `box_indices` names: each
    resized to `crop_size`, in float32. Gradients reach the image and the boxes."""
    method = choice("method", method, CROP_METHODS)
    require_ndim("image", image, 4)
    require_ndim("box_indices", box_indices, 1)
    if boxes.shape != (len(box_indices), 4):
        raise ShapeError(f"'boxes' should have shape {(len(box_indices), 4)}, but has shape {boxes.shape}")
    if boxes.dtype not in float_type or box_indices.dtype in float_type:
        raise TypeError(
            f"boxes are floats and their indices integers, not {boxes.dtype} and {box_indices.dtype}"
        )
    batch, height, width, channels = image.shape
    boxes = widened(boxes)  # float64 boxes ask for a float64 result
    y1, x1, y2, x2 = (part(boxes, 1, place, place + 1) for place in range(4))
    rows, columns = per_axis("crop_size", crop_size, 2)
    y, y_inside = (expand_dims(item, 2) for item in _crop_positions(y1, y2, height, rows, method))
    x, x_inside = (expand_dims(item, 1) for item in _crop_positions(x1, x2, width, columns, method))
    table = image.reshape(batch * height * width, channels).astype(boxes.dtype)
    starts = checked(box_indices, range(batch)).astype(int64).reshape(-1, 1, 1) * (height * width)
    crops = _sampled(
        lambda flat: lift(Gather(), table, starts + flat), (height, width), y, x, method != "nearest"
    )
    return where(expand_dims(y_inside & x_inside, -1), crops, extrapolation_value)


@op
def resample2d(image: Tensor, flow: Tensor, kernel_size: int = 1, bilinear: bool = True) -> Tensor:
    """Warp an NCHW image: pixel (y, x) is read at `(y + flow[:, 1], x + flow[:, 0])`, clamped into the image."""
    require_ndim("image", image, 4)
    require_ndim("flow", flow, 4)
    if len(flow) != len(image) or flow.shape[1] < 2:
        raise ShapeError(f"the flow should have shape ({len(image)}, 2, height, width), but has {flow.shape}")
    if kernel_size != 1:
        raise ValueError(f"'kernel_size' should be 1, but got {kernel_size}")
    (image,) = promote(image, floating=True)
    wide, moves = promote(widened(image), flow)
    batch, channels, height, width = image.shape
    x = moves[:, 0] + arange(flow.shape[3], dtype=moves.dtype)
    y = moves[:, 1] + expand_dims(arange(flow.shape[2], dtype=moves.dtype), 1)
    table = in_format(wide, "NHWC").reshape(batch, height * width, channels)
    warped = _sampled(lambda flat: lift(Gather(1), table, flat), (height, width), y, x, bilinear)
    return channels_first(warped, "NHWC").astype(image.dtype)


@op
def correlation(
    a: Tensor,
    b: Tensor,
    pad_size: int = 20,
    kernel_size: int = 1,
    max_displacement: int = 20,
    stride1: int = 1,
    stride2: int = 2,
) -> Tensor:
    """The mean product of each patch of `a` with patches of `b` around it: a channel for each displacement,
    row by row. `stride1` is the step between patches of `a`, and `stride2` between displacements."""
    require_ndim("a", a, 4)
    if a.shape != b.shape:
        raise ShapeError(f"the images should have one shape, but have {a.shape} and {b.shape}")
    if at_least("kernel_size", kernel_size) % 2 == 0:
        raise ValueError(f"'kernel_size' should be odd, but got {kernel_size}")
    margin = at_least("max_displacement", max_displacement, 0) - at_least("pad_size", pad_size, 0)
    reach = max_displacement // at_least("stride2", stride2) * stride2
    shifts = range(0, 2 * reach + 1, stride2)
    a, b = promote(a, b, floating=True)
    if min(a.shape[2:]) - 2 * margin < kernel_size:
        raise ShapeError(f"images of shape {a.shape} need more 'pad_size' for that displacement and kernel")
    first, second = _trimmed(widened(a), margin), _trimmed(widened(b), margin - reach)
    batch, channels, height, width = first.shape
    # Whole rows are multiplied, which is a matrix product, and the band that is wanted is a strided view of it.
    band = Window(width * second.shape[3], len(shifts), second.shape[3] + 1, stride2)
    volume = []
    for shift in shifts:
        products = lift(contract, "ncyx,ncyu->nyxu", first, part(second, 2, shift, shift + height))
        volume.append(lift(Unfold(2, band), products.reshape(batch, height, band.length)))
    sums = window_sums(
        channels_first(cat(volume, 3), "NHWC"), slides((height, width), kernel_size, stride1, "valid")
    )
    return (sums / (channels * kernel_size**2)).astype(a.dtype)


def _trimmed(x: Tensor, margin: int) -> Tensor:
    """Without `margin` pixels on each side, or if that is negative with as many more zeros."""
    for axis in (2, 3):
        x = (
            extended(x, axis, -margin, -margin)
            if margin < 0
            else part(x, axis, margin, x.shape[axis] - margin)
        )
    return x
