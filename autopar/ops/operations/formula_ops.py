"""The classes of ops that only hand their settings to a function."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...common.dtype import float32
from ...common.tensor import Tensor
from .. import function as F
from .._classes import class_for
from .._settings import Configured
from ..function.boxes import ONES, ZEROS
from ..function.transformer import NO_LIMIT
from ..gradients import stop_gradient
from ..primitive import Primitive

__all__ = [
    "IOU", "Addcdiv", "Addcmul", "BoundingBoxDecode", "BoundingBoxEncode", "CheckValid", "Dense", "FillV2",
    "FlashAttentionScore", "FloatStatus", "GridSampler2D", "GridSampler3D", "Lerp", "LpNorm", "Meshgrid",
    "ReverseSequence", "RmsNorm", "Roll", "SplitWithSize", "StopGradient", "Tril", "Triu", "Xlogy",
]  # fmt: skip

Addcdiv = class_for("Addcdiv", F.addcdiv)
Addcmul = class_for("Addcmul", F.addcmul)
CheckValid = class_for("CheckValid", F.check_valid)
Dense = class_for("Dense", F.dense)
FillV2 = class_for("FillV2", F.full)
Lerp = class_for("Lerp", F.lerp)
SplitWithSize = class_for("SplitWithSize", F.split)
StopGradient = class_for("StopGradient", stop_gradient)
Xlogy = class_for("Xlogy", F.xlogy)


class FloatStatus(Primitive):
    """`[1]` if any element is NaN or infinite, and else `[0]`."""

    def compute(self, x: Tensor) -> Tensor:
        return (~F.isfinite(x).all()).astype(float32).reshape(1)


@dataclass(eq=False)
class LpNorm(Configured):
    """`epsilon` is the least result."""

    axis: Any
    p: float = 2
    keep_dims: bool = False
    epsilon: float = 1e-12

    def compute(self, x: Tensor) -> Tensor:
        return F.clamp(F.vector_norm(x, self.p, self.axis, self.keep_dims), self.epsilon)


@dataclass(eq=False)
class RmsNorm(Configured):
    epsilon: float = 1e-6

    def compute(self, x: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
        return F.rms_norm(x, gamma, self.epsilon)


@dataclass(eq=False)
class FlashAttentionScore(Configured):
    """Gives None for the three statistics of Ascend's kernel, and then `flash_attention_score`."""

    head_num: int
    keep_prob: float = 1.0
    scale_value: float = 1.0
    pre_tokens: int = NO_LIMIT
    next_tokens: int = NO_LIMIT
    inner_precise: int = 0
    input_layout: str = "BSH"
    sparse_mode: int = 0

    def compute(
        self, query: Tensor, key: Tensor, value: Tensor, *masks: Any, **named: Any
    ) -> tuple[Any, ...]:
        named |= {name: getattr(self, name) for name in ("keep_prob", "pre_tokens", "next_tokens")}
        named |= {
            "scalar_value": self.scale_value,
            "input_layout": self.input_layout,
            "sparse_mode": self.sparse_mode,
        }
        return None, None, None, F.flash_attention_score(query, key, value, self.head_num, *masks, **named)


@dataclass(eq=False)
class GridSampler2D(Configured):
    interpolation_mode: str = "bilinear"
    padding_mode: str = "zeros"
    align_corners: bool = False

    def compute(self, input_x: Tensor, grid: Tensor) -> Tensor:
        return F.grid_sample(input_x, grid, self.interpolation_mode, self.padding_mode, self.align_corners)


class GridSampler3D(GridSampler2D):
    pass


@dataclass(eq=False)
class ReverseSequence(Configured):
    seq_dim: int
    batch_dim: int = 0

    def compute(self, x: Tensor, seq_lengths: Tensor) -> Tensor:
        return F.reverse_sequence(x, seq_lengths, self.seq_dim, self.batch_dim)


@dataclass(eq=False)
class Roll(Configured):
    shifts: Any
    dims: Any = None

    def compute(self, x: Tensor) -> Tensor:
        return F.roll(x, self.shifts, self.dims)


@dataclass(eq=False)
class Meshgrid(Configured):
    indexing: str = "xy"

    def compute(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return F.meshgrid(*inputs, indexing=self.indexing)


@dataclass(eq=False)
class Tril(Configured):
    diagonal: int = 0

    def compute(self, x: Tensor) -> Tensor:
        return F.tril(x, self.diagonal)


class Triu(Tril):
    def compute(self, x: Tensor) -> Tensor:
        return F.triu(x, self.diagonal)


@dataclass(eq=False)
class IOU(Configured):
    mode: str = "iou"

    def compute(self, anchor_boxes: Tensor, gt_boxes: Tensor) -> Tensor:
        return F.iou(anchor_boxes, gt_boxes, self.mode)


@dataclass(eq=False)
class BoundingBoxEncode(Configured):
    means: Sequence[float] = ZEROS
    stds: Sequence[float] = ONES

    def compute(self, anchor_box: Tensor, groundtruth_box: Tensor) -> Tensor:
        return F.bounding_box_encode(anchor_box, groundtruth_box, self.means, self.stds)


@dataclass(eq=False)
class BoundingBoxDecode(Configured):
    max_shape: Sequence[int]
    means: Sequence[float] = ZEROS
    stds: Sequence[float] = ONES
    wh_ratio_clip: float = 0.016

    def compute(self, anchor_box: Tensor, deltas: Tensor) -> Tensor:
        return F.bounding_box_decode(
            anchor_box, deltas, self.max_shape, self.means, self.stds, self.wh_ratio_clip
        )
