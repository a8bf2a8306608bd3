"""Normalizations. As in MindSpore, no gradient flows back from the statistics that they also give."""

from dataclasses import dataclass

from ....common.tensor import Tensor
from ....engine.ir.types import ShapeError
from ... import function as F
from ..._base import Axes, axis_of
from ..._settings import Configured, choice, fraction
from ...function._operands import widened
from ...function._spatial import FORMATS, channels_first, in_format
from ...function.normalization import batch_normalized
from ...gradients import stop_gradient

__all__ = ["BatchNorm", "L2Normalize", "LayerNorm"]


@dataclass(eq=False)
class BatchNorm(Configured):
    """Gives the output, the mean and variance that it used, and those two again.

    In training it moves `mean` and `variance`, if they are Parameters; `momentum` weights the new values.
    """

    is_training: bool = False
    epsilon: float = 1e-5
    momentum: float = 0.1
    data_format: str = "NCHW"

    def check(self) -> None:
        fraction("epsilon", self.epsilon)
        fraction("momentum", self.momentum)
        self.data_format = choice("data_format", self.data_format, FORMATS[2] + FORMATS[3])

    def compute(
        self, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor
    ) -> tuple[Tensor, ...]:
        x = channels_first(x, self.data_format)
        y, *used = batch_normalized(
            x, (mean, variance), scale, bias, self.is_training, self.momentum, self.epsilon
        )
        return (in_format(y, self.data_format), *stop_gradient(used * 2))


@dataclass(eq=False)
class LayerNorm(Configured):
    """Normalizes the axes from `begin_norm_axis` on. Gives the output, the mean and the variance."""

    begin_norm_axis: int = 1
    begin_params_axis: int = 1
    epsilon: float = 1e-7

    def compute(self, x: Tensor, gamma: Tensor, beta: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        axes = tuple(range(axis_of(self.begin_norm_axis, x.ndim), x.ndim))
        shape = x.shape[axis_of(self.begin_params_axis, x.ndim) :]
        if gamma.shape != shape or beta.shape != shape:
            raise ShapeError(
                f"with 'begin_params_axis' {self.begin_params_axis}, an input of shape {x.shape} needs gamma "
                f"and beta of shape {shape}, but they have {gamma.shape} and {beta.shape}"
            )
        y = F.layer_norm(x, x.shape[axes[0] :], eps=self.epsilon)
        wide = widened(stop_gradient(x))
        mean = F.mean(wide, axes, True)
        variance = F.mean(F.square(wide - mean), axes, True)
        return (
            y * gamma.astype(y.dtype) + beta.astype(y.dtype),
            mean.astype(y.dtype),
            variance.astype(y.dtype),
        )


@dataclass(eq=False)
class L2Normalize(Configured):
    axis: Axes = 0
    epsilon: float = 1e-4

    def compute(self, x: Tensor) -> Tensor:
        return F.l2_normalize(x, self.axis, self.epsilon)
