"""Composite primitives: one node to autodiff and the planner, decomposed into their bodies only in lowering."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ..builder import bind, evaluate, trace
from ..factors import FactorRule, axis_factors
from ..graph import Graph, Value
from ..primitive import Backward, Cotangents, Primitive
from ..types import TensorType, accumulator, with_headroom
from .elementwise import cast, erf, exp, log, maximum, sigmoid, sqrt
from .reduction import reduce


@dataclass(frozen=True)
class Composite(Primitive):
    """A primitive defined by a decomposition. Unless it has a simpler gradient, autodiff differentiates that."""

    body: ClassVar[Callable[..., Sequence[Value]]]
    """`(*operands)`: the results."""

    def decompose(self, *operands: Value) -> Sequence[Value]:
        """Bind the body, upcasting 16-bit floats to float32."""
        results = self.body(*(cast(operand, accumulator(operand.dtype)) for operand in operands))
        return [cast(result, operands[0].dtype) for result in results]

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return tuple(result.type for result in body_graph(self, operands).outputs)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        types = tuple(TensorType(operand.shape, operand.dtype) for operand in operands)
        return tuple(evaluate(body_graph(self, types), operands))

    def pull_back(self, backward: Backward) -> Cotangents:
        if type(self).gradient is not Primitive.gradient:
            return super().pull_back(backward)
        return backward.through(self.decompose, backward.inputs, backward.cotangents, backward.wanted)

    def flops(self, *operands: TensorType) -> int:
        return sum(node.primitive.flops(*node.input_types) for node in body_graph(self, operands).nodes)


@functools.lru_cache(maxsize=4096)
def body_graph(composite: Composite, operands: tuple[TensorType, ...]) -> Graph:
    return trace(composite.decompose, operands)


@dataclass(frozen=True)
class AlongAxes(Composite):
    """A unary composite that treats each slice along `axes` independently."""

    axes: tuple[int, ...]

    def factors(self, x: TensorType) -> FactorRule:
        rest = axis_factors(x.ndim, replicated=self.axes)
        return FactorRule(inputs=[rest], outputs=[rest] * len(self.infer(x)))

    def total(self, x: Value) -> Value:
        return reduce("sum", x, self.axes)

    def count(self, x: Value) -> int:
        return max(1, math.prod(x.shape[axis] for axis in self.axes))

    def mean(self, x: Value) -> Value:
        return cast(self.total(cast(x, with_headroom(x.dtype))) * (1 / self.count(x)), x.dtype)


@dataclass(frozen=True)
class Softmax(AlongAxes):
    def body(self, x: Value) -> Sequence[Value]:
        weights = exp(x - reduce("max", x, self.axes))
        return [weights * (1 / self.total(weights))]

    def gradient(self, d_out: Value, out: Value, x: Value) -> Value:
        return out * (d_out - self.total(d_out * out))


@dataclass(frozen=True)
class MaskedSoftmax(Softmax):
    """A softmax that gives zeros, and not NaN, where a whole slice is -inf."""

    def body(self, x: Value) -> Sequence[Value]:
        weights = exp(x - maximum(reduce("max", x, self.axes), float(np.finfo(x.dtype).min)))
        # The total of any other slice includes exp(0).
        return [weights * (1 / maximum(self.total(weights), 1))]


@dataclass(frozen=True)
class LogSoftmax(AlongAxes):
    def body(self, x: Value) -> Sequence[Value]:
        shifted = x - reduce("max", x, self.axes)
        return [shifted - log(self.total(exp(shifted)))]

    def gradient(self, d_out: Value, out: Value, x: Value) -> Value:
        d_out, out = (cast(value, with_headroom(x.dtype)) for value in (d_out, out))
        return cast(d_out - exp(out) * self.total(d_out), x.dtype)


@dataclass(frozen=True)
class LayerNorm(AlongAxes):
    """Layer or RMS norm without the affine part. Returns the normalized operand and the reciprocal deviation."""

    epsilon: float
    centres: bool = True
    """Whether the mean is subtracted. False gives an RMS norm."""

    def centred(self, x: Value) -> Value:
        return x - self.mean(x) if self.centres else x

    def body(self, x: Value) -> Sequence[Value]:
        centred = self.centred(x)
        scale = 1 / sqrt(self.mean(centred * centred) + self.epsilon)
        return [centred * scale, scale]

    def pull_back(self, backward: Backward) -> Cotangents:
        (out, scale), (d_out, d_scale) = backward.outputs, backward.cotangents
        terms = []
        if d_out is not None:
            terms.append(scale * (self.centred(d_out) - out * self.mean(d_out * out)))
        if d_scale is not None:
            terms.append(out * (d_scale * scale * scale * (-1 / self.count(out))))
        return [functools.reduce(Value.__add__, terms)]


def standardize(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    return bind(LayerNorm(tuple(axes), epsilon), [x])[0]


@dataclass(frozen=True)
class _Activation(Composite):
    def factors(self, x: TensorType) -> FactorRule:
        return FactorRule(inputs=[axis_factors(x.ndim)], outputs=[axis_factors(x.ndim)])


@dataclass(frozen=True)
class Silu(_Activation):
    def body(self, x: Value) -> Sequence[Value]:
        return [x * sigmoid(x)]

    def gradient(self, d_out: Value, out: Value, x: Value) -> Value:
        return d_out * SiluGrad()(x)


@dataclass(frozen=True)
class SiluGrad(_Activation):
    def body(self, x: Value) -> Sequence[Value]:
        gate = sigmoid(x)
        return [gate + x * (gate * (1 - gate))]


@dataclass(frozen=True)
class _Gaussian(_Activation):
    """A function of the normal distribution, exact or in its tanh approximation."""

    approximate: bool

    LINEAR: ClassVar[float] = 2 * math.sqrt(2 / math.pi)
    CUBIC: ClassVar[float] = 0.044715 * LINEAR

    def cumulative(self, x: Value) -> Value:
        if self.approximate:  # (1 + tanh(u)) / 2 is sigmoid(2u)
            return sigmoid(x * (self.LINEAR + self.CUBIC * (x * x)))
        return 0.5 + 0.5 * erf(x * math.sqrt(0.5))


@dataclass(frozen=True)
class Gelu(_Gaussian):
    def body(self, x: Value) -> Sequence[Value]:
        return [x * self.cumulative(x)]

    def gradient(self, d_out: Value, out: Value, x: Value) -> Value:
        return d_out * GeluGrad(self.approximate)(x)


@dataclass(frozen=True)
class GeluGrad(_Gaussian):
    """GELU's derivative, recomputed from its operand so that the forward pass saves nothing else."""

    def body(self, x: Value) -> Sequence[Value]:
        below = self.cumulative(x)
        if self.approximate:
            density = below * (1 - below) * (self.LINEAR + 3 * self.CUBIC * (x * x))
        else:
            density = exp(-0.5 * (x * x)) * (1 / math.sqrt(2 * math.pi))
        return [below + x * density]
