"""Gradient ops, which old scripts call directly. Each is the gradient of its forward op.

Their arguments are in MindSpore's order. `x` is the forward op's input, `y` its output, and `dy` the gradient of that.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ...common.tensor import Tensor
from ...engine.ir.types import ShapeError
from .. import function as F
from .. import operations as P
from .._classes import class_for
from .._settings import Configured
from ..function._spatial import in_format
from ..gradients import linearize

# A class here extends its forward op for the settings alone, and takes other arguments.
# mypy: disable-error-code=override

__all__ = [
    "ACosGrad",
    "AbsGrad",
    "AcoshGrad",
    "AsinGrad",
    "AsinhGrad",
    "AtanGrad",
    "AvgPoolGrad",
    "BiasAddGrad",
    "BinaryCrossEntropyGrad",
    "Conv2DBackpropFilter",
    "Conv3DBackpropFilter",
    "DropoutGrad",
    "EluGrad",
    "GeLUGrad",
    "HSigmoidGrad",
    "HSwishGrad",
    "InvGrad",
    "L2NormalizeGrad",
    "LayerNormGrad",
    "LogSoftmaxGrad",
    "MaxPoolGrad",
    "MaximumGrad",
    "MinimumGrad",
    "PReLUGrad",
    "ReLU6Grad",
    "ReciprocalGrad",
    "ReluGrad",
    "ResizeBilinearGrad",
    "ResizeNearestNeighborGrad",
    "RsqrtGrad",
    "SigmoidCrossEntropyWithLogitsGrad",
    "SigmoidGrad",
    "SliceGrad",
    "SmoothL1LossGrad",
    "SoftplusGrad",
    "SqrtGrad",
    "StridedSliceGrad",
    "TanhGrad",
]


def _pulled_back(function: Callable[..., Tensor], dy: Tensor, *inputs: Tensor) -> Any:
    """The gradients of `function` by its inputs, or by the only one."""
    y, pullback = linearize(function, inputs)
    if y.shape != dy.shape and dy.size != 1:
        raise ShapeError(f"the gradient has shape {dy.shape}, but the forward op's output has {y.shape}")
    gradients, _ = pullback(dy)
    return gradients if len(inputs) > 1 else gradients[0]


def _transposed(function: Callable[[Tensor], Tensor], dy: Tensor, shape: Sequence[int]) -> Tensor:
    """The gradient of a linear function, which needs only its input's shape."""
    return _pulled_back(function, dy, F.zeros(shape, dy.dtype))


AbsGrad = class_for("AbsGrad", lambda x, dy: _pulled_back(F.abs, dy, x))
ACosGrad = class_for("ACosGrad", lambda x, dy: _pulled_back(F.acos, dy, x))
AsinGrad = class_for("AsinGrad", lambda x, dy: _pulled_back(F.asin, dy, x))
AtanGrad = class_for("AtanGrad", lambda x, dy: _pulled_back(F.atan, dy, x))
GeLUGrad = class_for("GeLUGrad", lambda dy, x, y: _pulled_back(P.GeLU(), dy, x))
HSigmoidGrad = class_for("HSigmoidGrad", lambda dy, x: _pulled_back(F.hardsigmoid, dy, x))
HSwishGrad = class_for("HSwishGrad", lambda dy, x: _pulled_back(F.hardswish, dy, x))
PReLUGrad = class_for("PReLUGrad", lambda dy, x, weight: _pulled_back(F.prelu, dy, x, weight))
ReluGrad = class_for("ReluGrad", lambda dy, x: _pulled_back(F.relu, dy, x))
ReLU6Grad = class_for("ReLU6Grad", lambda dy, x: _pulled_back(F.relu6, dy, x))
SoftplusGrad = class_for("SoftplusGrad", lambda dy, x: _pulled_back(F.softplus, dy, x))
SliceGrad = class_for(
    "SliceGrad", lambda dy, x, begin, size: _transposed(lambda x: F.slice(x, begin, size), dy, x.shape)
)
SigmoidCrossEntropyWithLogitsGrad = class_for(
    "SigmoidCrossEntropyWithLogitsGrad",
    lambda x, labels, dy: _pulled_back(F.sigmoid_cross_entropy_with_logits, dy, x, labels)[0],
)

# These get only the output, which may be one that no input gives, so their slopes are written out.
AcoshGrad = class_for("AcoshGrad", lambda y, dy: dy / F.sinh(y))
AsinhGrad = class_for("AsinhGrad", lambda y, dy: dy / F.cosh(y))
EluGrad = class_for("EluGrad", lambda dy, y: F.where(y > 0, dy, dy * (y + 1)))
InvGrad = class_for("InvGrad", lambda y, dy: -dy * y * y)
ReciprocalGrad = class_for("ReciprocalGrad", lambda y, dy: -dy * y * y)
RsqrtGrad = class_for("RsqrtGrad", lambda y, dy: (-0.5 * dy * y * y * y).astype(dy.dtype))
SigmoidGrad = class_for("SigmoidGrad", lambda y, dy: dy * y * (1 - y))
SqrtGrad = class_for("SqrtGrad", lambda y, dy: (dy / (2 * y)).astype(dy.dtype))
TanhGrad = class_for("TanhGrad", lambda y, dy: dy * (1 - y * y))


class LogSoftmaxGrad(P.LogSoftmax):
    def compute(self, y: Tensor, dy: Tensor) -> Tensor:
        return dy - F.exp(y) * F.sum(dy, self.axis, True)


@dataclass(eq=False)
class MaximumGrad(Configured):
    """Gives both gradients, whatever its settings say."""

    grad_x: bool = True
    grad_y: bool = True

    def compute(self, a: Tensor, b: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
        return _pulled_back(F.maximum, dy, a, b)


class MinimumGrad(MaximumGrad):
    def compute(self, a: Tensor, b: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
        return _pulled_back(F.minimum, dy, a, b)


class DropoutGrad(P.Dropout):
    def compute(self, dy: Tensor, mask: Tensor) -> Tensor:
        return dy * mask.astype(dy.dtype) * (1 / self.keep_prob)


class StridedSliceGrad(P.StridedSlice):
    def compute(self, dy: Tensor, shape: Sequence[int], begin: Any, end: Any, strides: Any) -> Tensor:
        return _transposed(lambda x: P.StridedSlice.compute(self, x, begin, end, strides), dy, shape)


class BiasAddGrad(P.BiasAdd):
    def compute(self, dy: Tensor) -> Tensor:
        return _transposed(lambda bias: P.BiasAdd.compute(self, dy, bias), dy, (dy.shape[self.axis],))


class Conv2DBackpropFilter(P.Conv2DTranspose):
    def compute(self, dy: Tensor, x: Tensor, filter_size: Sequence[int]) -> Tensor:
        dy, x = self.arranged(dout=dy, x=x)
        return in_format(self.sweep.kernel(dy, x, self.lengths(filter_size)), self.data_format)


class Conv3DBackpropFilter(P.Conv3D):
    def compute(self, x: Tensor, dy: Tensor, filter_size: Sequence[int]) -> Tensor:
        dy, x = self.arranged(dout=dy, x=x)
        return in_format(self.sweep.kernel(dy, x, self.lengths(filter_size)), self.data_format)


class MaxPoolGrad(P.MaxPool):
    def compute(self, x: Tensor, y: Tensor, dy: Tensor) -> Tensor:
        return _pulled_back(super().compute, dy, x)


class AvgPoolGrad(P.AvgPool):
    def compute(self, x: Tensor, y: Tensor, dy: Tensor) -> Tensor:
        return _pulled_back(super().compute, dy, x)


class L2NormalizeGrad(P.L2Normalize):
    def compute(self, x: Tensor, y: Tensor, dy: Tensor) -> Tensor:
        return _pulled_back(super().compute, dy, x)


@dataclass(eq=False)
class LayerNormGrad(P.LayerNorm):
    """Gives the gradients of `x`, gamma and beta."""

    epsilon: float = 1e-12

    def compute(self, x: Tensor, dy: Tensor, variance: Tensor, mean: Tensor, gamma: Tensor) -> Any:
        return _pulled_back(
            lambda *inputs: P.LayerNorm.compute(self, *inputs)[0], dy, x, gamma, F.zeros_like(gamma)
        )


class SmoothL1LossGrad(P.SmoothL1Loss):
    def compute(self, x: Tensor, target: Tensor, dy: Tensor) -> Tensor:
        return _pulled_back(super().compute, dy, x, target)[0]


class BinaryCrossEntropyGrad(P.BinaryCrossEntropy):
    def compute(self, x: Tensor, labels: Tensor, dy: Tensor, weight: Tensor | None = None) -> Tensor:
        return _pulled_back(lambda x: P.BinaryCrossEntropy.compute(self, x, labels, weight), dy, x)


class ResizeBilinearGrad(P.ResizeBilinearV2):
    def compute(self, dy: Tensor, x: Tensor) -> Tensor:
        return _transposed(lambda x: P.ResizeBilinearV2.compute(self, x, dy.shape[2:]), dy, x.shape)


class ResizeNearestNeighborGrad(P.ResizeBilinearV2):
    def compute(self, dy: Tensor, size: Sequence[int]) -> Tensor:
        settings = (dy.shape[2:], self.align_corners, self.half_pixel_centers)
        return _transposed(lambda x: F.resize_nearest_neighbor(x, *settings), dy, (*dy.shape[:2], *size))
