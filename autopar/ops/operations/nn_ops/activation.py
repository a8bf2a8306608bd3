"""Activation functions and dropout."""

from dataclasses import dataclass

from ....common.tensor import Tensor
from ... import function as F
from ..._base import Axes
from ..._classes import class_for
from ..._settings import Configured
from ...function.dropouts import check_keep_prob, own_stream, rescaled, survivors
from ...primitive import Primitive

__all__ = [
    "CeLU",
    "Dropout",
    "Elu",
    "FastGeLU",
    "GeLU",
    "HShrink",
    "HSigmoid",
    "HSwish",
    "LogSoftmax",
    "Mish",
    "PReLU",
    "ReLU",
    "ReLU6",
    "SeLU",
    "SiLU",
    "Sigmoid",
    "SoftShrink",
    "Softmax",
    "Softplus",
    "Softsign",
    "Tanh",
]


ReLU = class_for("ReLU", F.relu)
ReLU6 = class_for("ReLU6", F.relu6)
PReLU = class_for("PReLU", F.prelu)
SeLU = class_for("SeLU", F.selu)
FastGeLU = class_for("FastGeLU", F.fast_gelu)
Sigmoid = class_for("Sigmoid", F.sigmoid)
Tanh = class_for("Tanh", F.tanh)
SiLU = class_for("SiLU", F.silu)
Softplus = class_for("Softplus", F.softplus)
Softsign = class_for("Softsign", F.softsign)
Mish = class_for("Mish", F.mish)
HSigmoid = class_for("HSigmoid", F.hardsigmoid)
HSwish = class_for("HSwish", F.hardswish)


class GeLU(Primitive):
    """The tanh approximation."""

    def compute(self, x: Tensor) -> Tensor:
        return F.gelu(x, "tanh")


@dataclass(eq=False)
class Elu(Configured):
    alpha: float = 1.0

    def compute(self, x: Tensor) -> Tensor:
        return F.elu(x, self.alpha)


@dataclass(eq=False)
class CeLU(Configured):
    alpha: float = 1.0

    def compute(self, x: Tensor) -> Tensor:
        return F.celu(x, self.alpha)


@dataclass(eq=False)
class HShrink(Configured):
    lambd: float = 0.5

    def compute(self, x: Tensor) -> Tensor:
        return F.hardshrink(x, self.lambd)


@dataclass(eq=False)
class SoftShrink(Configured):
    lambd: float = 0.5

    def compute(self, x: Tensor) -> Tensor:
        return F.softshrink(x, self.lambd)


@dataclass(eq=False)
class Softmax(Configured):
    axis: Axes = -1

    def compute(self, x: Tensor) -> Tensor:
        return F.softmax(x, self.axis)


@dataclass(eq=False)
class LogSoftmax(Configured):
    axis: int = -1

    def compute(self, x: Tensor) -> Tensor:
        return F.log_softmax(x, self.axis)


@dataclass(eq=False)
class Dropout(Configured):
    """Gives the output, and a mask of ones and zeros like it. With a seed, it has its own random numbers."""

    keep_prob: float = 0.5
    Seed0: int = 0
    Seed1: int = 0

    def check(self) -> None:
        check_keep_prob(self.keep_prob)
        self._stream = own_stream(self.Seed0, self.Seed1)

    def compute(self, x: Tensor) -> tuple[Tensor, Tensor]:
        kept = survivors(x.shape, 1 - self.keep_prob, self._stream)
        return rescaled(x, kept, 1 - self.keep_prob), kept.astype(x.dtype)
