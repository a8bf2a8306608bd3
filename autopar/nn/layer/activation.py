"""Activation functions as layers."""

from typing import Any

import numpy as np

from ... import ops
from ...common.dtype import float32, float_type
from ...common.parameter import Parameter
from ...common.tensor import Tensor
from ...ops._settings import at_least, typed
from ...ops.function._operands import like
from ..cell import Cell

__all__ = [
    "CELU",
    "ELU",
    "GELU",
    "GLU",
    "FastGelu",
    "HShrink",
    "HSigmoid",
    "HSwish",
    "Hardtanh",
    "LeakyReLU",
    "LogSigmoid",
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
    "Softmax2d",
    "Softmin",
    "Softplus",
    "Softsign",
    "Tanh",
    "Tanhshrink",
    "Threshold",
    "get_activation",
]


class _Activation(Cell):
    """Applies one op, which it keeps under MindSpore's name for it so that scripts can pin it."""

    def __init__(self, **named: ops.Primitive) -> None:
        super().__init__()
        ((self._op_name, op),) = named.items()
        setattr(self, self._op_name, op)

    def construct(self, x: Tensor) -> Tensor:
        return getattr(self, self._op_name)(x)


class ReLU(_Activation):
    def __init__(self) -> None:
        super().__init__(relu=ops.ReLU())


class ReLU6(_Activation):
    def __init__(self) -> None:
        super().__init__(relu6=ops.ReLU6())


class SeLU(_Activation):
    def __init__(self) -> None:
        super().__init__(selu=ops.SeLU())


class FastGelu(_Activation):
    def __init__(self) -> None:
        super().__init__(fast_gelu=ops.FastGeLU())


class Sigmoid(_Activation):
    def __init__(self) -> None:
        super().__init__(sigmoid=ops.Sigmoid())


class Tanh(_Activation):
    def __init__(self) -> None:
        super().__init__(tanh=ops.Tanh())


class SiLU(_Activation):
    def __init__(self) -> None:
        super().__init__(silu=ops.SiLU())


class Softsign(_Activation):
    def __init__(self) -> None:
        super().__init__(softsign=ops.Softsign())


class Mish(_Activation):
    def __init__(self) -> None:
        super().__init__(mish=ops.Mish())


class HSigmoid(_Activation):
    def __init__(self) -> None:
        super().__init__(hsigmoid=ops.HSigmoid())


class HSwish(_Activation):
    def __init__(self) -> None:
        super().__init__(hswish=ops.HSwish())


class Softplus(_Activation):
    def __init__(self) -> None:
        super().__init__(softplus=ops.Softplus())


class ELU(_Activation):
    def __init__(self, alpha: float = 1.0) -> None:
        super().__init__(elu=ops.Elu(alpha))


class CELU(_Activation):
    def __init__(self, alpha: float = 1.0) -> None:
        super().__init__(celu=ops.CeLU(alpha))


class HShrink(_Activation):
    def __init__(self, lambd: float = 0.5) -> None:
        super().__init__(hshrink=ops.HShrink(lambd))


class SoftShrink(_Activation):
    def __init__(self, lambd: float = 0.5) -> None:
        super().__init__(softshrink=ops.SoftShrink(lambd))


class Softmax(_Activation):
    def __init__(self, axis: Any = -1) -> None:
        super().__init__(softmax=ops.Softmax(axis))


class Softmax2d(Softmax):
    """Over the channels of images."""

    def __init__(self) -> None:
        super().__init__(-3)


class Softmin(Softmax):
    def construct(self, x: Tensor) -> Tensor:
        return super().construct(-x)


class Tanhshrink(Cell):
    def construct(self, x: Tensor) -> Tensor:
        return x - ops.tanh(x)


class Threshold(Cell):
    """Puts `value` in place of what is at most `threshold`."""

    def __init__(self, threshold: float, value: float) -> None:
        super().__init__()
        self.threshold, self.value = typed("threshold", threshold, float), typed("value", value, float)

    def construct(self, input_x: Tensor) -> Tensor:
        return ops.where(input_x <= self.threshold, self.value, input_x)


class LogSoftmax(_Activation):
    def __init__(self, axis: int = -1) -> None:
        super().__init__(log_softmax=ops.LogSoftmax(axis))


class GELU(Cell):
    """By tanh, or with `approximate=False` by the error function."""

    def __init__(self, approximate: bool = True) -> None:
        super().__init__()
        self.approximate = typed("approximate", approximate, bool)
        self.gelu = ops.GeLU()

    def construct(self, x: Tensor) -> Tensor:
        return self.gelu(x) if self.approximate else ops.gelu(x)


class LeakyReLU(Cell):
    def __init__(self, alpha: float = 0.2) -> None:
        super().__init__()
        self.alpha = typed("alpha", alpha, float)

    def construct(self, x: Tensor) -> Tensor:
        return ops.leaky_relu(x, self.alpha)


class LogSigmoid(Cell):
    def construct(self, x: Tensor) -> Tensor:
        return ops.logsigmoid(x)


class Hardtanh(Cell):
    def __init__(self, min_val: float = -1.0, max_val: float = 1.0) -> None:
        super().__init__()
        self.min_val, self.max_val = min_val, max_val

    def construct(self, x: Tensor) -> Tensor:
        return ops.hardtanh(x, self.min_val, self.max_val)


class GLU(Cell):
    def __init__(self, axis: int = -1) -> None:
        super().__init__()
        self.axis = self.dim = axis

    def construct(self, x: Tensor) -> Tensor:
        return ops.glu(x, self.axis)


class PReLU(Cell):
    """LeakyReLU with learnt slopes, which start at `w`: a number, or a list or Tensor of `channel`."""

    def __init__(self, channel: int = 1, w: Any = 0.25) -> None:
        super().__init__()
        at_least("channel", channel)
        if not isinstance(w, list | Tensor):
            w = np.full(channel, typed("w", w, float))
        slopes = w if isinstance(w, Tensor) and w.dtype in float_type else Tensor(w, float32)
        if slopes.shape != (channel,):
            raise ValueError(f"For 'PReLU', 'w' should have shape {(channel,)}, but has shape {slopes.shape}")
        self.w = Parameter(slopes, "a")
        self.prelu = ops.PReLU()

    def construct(self, x: Tensor) -> Tensor:
        return self.prelu(x, like(self.w, x))


def get_activation(name: str | None) -> Cell | None:
    """A new layer from its name, such as "relu" or "fast_gelu"."""
    if name is None:
        return None
    layers = {key.lower(): globals()[key] for key in __all__ if key not in ("Threshold", "get_activation")}
    key = name.lower().replace("_", "")
    if key not in layers:
        raise KeyError(f"there is no activation '{name}': choose from {', '.join(layers)}")
    return layers[key]()
