"""Bounding boxes `(x1, y1, x2, y2)`, whose corner pixels belong to them."""

import math
from collections.abc import Sequence

from ...common.tensor import Tensor
from ...engine.ir.types import ShapeError
from .._base import one_of, op
from ._operands import widened
from .array import cat
from .elementwise import clamp, exp, log, maximum, minimum

__all__ = ["bounding_box_decode", "bounding_box_encode", "check_valid", "iou"]

Four = Sequence[float]
ZEROS, ONES = (0.0,) * 4, (1.0,) * 4


def _corners(boxes: Tensor) -> tuple[Tensor, Tensor]:
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        raise ShapeError(f"boxes should have shape [count, 4], but have {boxes.shape}")
    return widened(boxes)[:, :2], widened(boxes)[:, 2:]


def _centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    low, high = _corners(boxes)
    return (low + high) / 2, high - low + 1


@op
def iou(anchor_boxes: Tensor, gt_boxes: Tensor, mode: str = "iou") -> Tensor:
    """`[truths, anchors]`: the intersection over the union, or with "iof" over the true box."""
    one_of(mode, "mode", "iou", "iof")
    (low, high), (true_low, true_high) = _corners(anchor_boxes), (x[:, None] for x in _corners(gt_boxes))
    common = clamp(minimum(high, true_high) - maximum(low, true_low) + 1, 0).prod(-1)
    own, true = (high - low + 1).prod(-1), (true_high - true_low + 1).prod(-1)
    return (common / ((own + true - common if mode == "iou" else true) + 1e-10)).astype(anchor_boxes.dtype)


@op
def check_valid(bboxes: Tensor, img_metas: Tensor) -> Tensor:
    """Whether each box is inside an image of `(height, width, ratio)`."""
    low, high = _corners(bboxes)
    return ((low >= 0) & (high <= img_metas[:2].flip(0) * img_metas[2] - 1)).all(1)


@op
def bounding_box_encode(
    anchor_box: Tensor, groundtruth_box: Tensor, means: Four = ZEROS, stds: Four = ONES
) -> Tensor:
    """Faster R-CNN's targets: the shift of the centre in anchor sizes, and the logarithm of the scale."""
    (centre, size), (true_centre, true_size) = map(_centre_and_size, (anchor_box, groundtruth_box))
    deltas = cat([(true_centre - centre) / size, log(true_size / size)], 1)
    return ((deltas - Tensor(means, deltas.dtype)) / Tensor(stds, deltas.dtype)).astype(anchor_box.dtype)


@op
def bounding_box_decode(
    anchor_box: Tensor,
    deltas: Tensor,
    max_shape: Sequence[int],
    means: Four = ZEROS,
    stds: Four = ONES,
    wh_ratio_clip: float = 0.016,
) -> Tensor:
    """The inverse of `bounding_box_encode`, clipped to an image of `(height, width)`."""
    (centre, size), limit = _centre_and_size(anchor_box), abs(math.log(wh_ratio_clip))
    shift, scale = _corners(deltas * Tensor(stds, size.dtype) + Tensor(means, size.dtype))
    centre, reach = centre + size * shift, (size * exp(clamp(scale, -limit, limit)) - 1) / 2
    ends = Tensor([max_shape[1], max_shape[0]] * 2, size.dtype) - 1
    return clamp(cat([centre - reach, centre + reach], 1), 0, ends).astype(anchor_box.dtype)
