"""Activation functions and dropout."""

from dataclasses import dataclass

from ....common.tensor import Tensor
from ... import function as F
from ..._base import Axes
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


class ReLU(Primitive):
    compute = staticmethod(F.relu)


class ReLU6(Primitive):
    compute = staticmethod(F.relu6)


class PReLU(Primitive):
    compute = staticmethod(F.prelu)


class SeLU(Primitive):
    compute = staticmethod(F.selu)


class FastGeLU(Primitive):
    compute = staticmethod(F.fast_gelu)


class Sigmoid(Primitive):
    compute = staticmethod(F.sigmoid)


class Tanh(Primitive):
    compute = staticmethod(F.tanh)


class SiLU(Primitive):
    compute = staticmethod(F.silu)


class Softplus(Primitive):
    compute = staticmethod(F.softplus)


class Softsign(Primitive):
    compute = staticmethod(F.softsign)


class Mish(Primitive):
    compute = staticmethod(F.mish)


class HSigmoid(Primitive):
    compute = staticmethod(F.hardsigmoid)


class HSwish(Primitive):
    compute = staticmethod(F.hardswish)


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
