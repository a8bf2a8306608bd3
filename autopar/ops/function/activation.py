"""Activation functions."""

from ...common.tensor import Tensor
from ...engine.ir.primitives import composite, elementwise
from .._base import Axes, axes_of, lift, op, promote
from .elementwise import maximum

__all__ = ["gelu", "log_softmax", "relu", "sigmoid", "softmax", "tanh"]


@op
def relu(x: Tensor) -> Tensor:
    return maximum(0, x)  # zero first, since the first operand takes the gradient of a tie


@op
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"'approximate' should be 'none' or 'tanh', but got {approximate!r}")
    return lift(composite.Gelu(approximate == "tanh"), *promote(x, floating=True))


@op
def sigmoid(x: Tensor) -> Tensor:
    return lift(elementwise.sigmoid, *promote(x, floating=True))


@op
def tanh(x: Tensor) -> Tensor:
    return lift(elementwise.tanh, *promote(x, floating=True))


@op
def softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    return lift(composite.Softmax(axes_of(axis, x.ndim)), *promote(x, floating=True))


@op
def log_softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    return lift(composite.LogSoftmax(axes_of(axis, x.ndim)), *promote(x, floating=True))
