"""Derivatives in a direction, as Cells."""

from collections.abc import Callable
from typing import Any

from ..ops import gradients
from .cell import Cell

__all__ = ["Jvp", "Vjp"]


class Jvp(Cell):
    """`Jvp(fn)(*inputs, v)` gives `fn`'s result and its derivative along `v`, a tuple for several inputs."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__()
        self.fn = fn

    def construct(self, *args: Any) -> Any:
        *inputs, v = args
        if isinstance(v, tuple | list) != (len(inputs) > 1):
            raise TypeError(
                "For 'Jvp', the last argument should be a tensor for one input, and a tuple for several"
            )
        return gradients.jvp(self.fn, inputs, v)


class Vjp(Cell):
    """`Vjp(fn)(*inputs, v)` gives `fn`'s result, and the input's gradient (a tuple for several) for cotangent `v`."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__()
        self.fn = fn

    def construct(self, *args: Any) -> Any:
        result, pullback = gradients.vjp(self.fn, *gradients.tensors_of("Vjp", "inputs", args[:-1]))
        found = pullback(gradients.tensors_of("Vjp", "v", args[-1]))
        return result, found[0] if len(found) == 1 else found
