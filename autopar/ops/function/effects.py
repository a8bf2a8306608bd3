"""Functions with side effects, which happen in program order."""

from typing import Any

import numpy as np

from ...common.dtype import pytype_to_dtype
from ...common.parameter import Parameter
from ...common.tensor import Tensor
from ...engine.capture.state import read
from ...engine.capture.trees import leaves, map_leaves, with_leaves
from ...engine.ir.builder import bind
from ...engine.ir.primitives.host import Callback
from .._base import Operand, op

__all__ = ["assign", "assign_add", "assign_sub", "depend", "print_"]


@op
def assign(variable: Parameter, value: Operand) -> Tensor:
    if not isinstance(variable, Parameter):
        raise TypeError(f"only a Parameter can be assigned to, but got {type(variable).__name__}")
    return variable.set_data(value).value()


@op
def assign_add(variable: Parameter, value: Operand) -> Tensor:
    return assign(variable, variable + value)


@op
def assign_sub(variable: Parameter, value: Operand) -> Tensor:
    return assign(variable, variable - value)


def depend(value: Any, expr: Any) -> Any:
    """`value`. Effects keep their order without it."""
    return value


class _Shown:
    """A tensor in what is printed."""

    def __init__(self, array: np.ndarray | None = None) -> None:
        self.array = array

    def __repr__(self) -> str:
        assert self.array is not None
        separator = "\n" if self.array.ndim > 1 else " " if self.array.ndim else ""
        dtype = pytype_to_dtype(self.array.dtype)
        return f"Tensor(shape={list(self.array.shape)}, dtype={dtype}, value={separator}{self.array})"


@op
def print_(*inputs: Any, sep: str = "\n", end: str = "\n") -> None:
    """Write each argument on a line of its own, whenever the graph runs."""
    template = map_leaves(lambda _: _Shown(), inputs)

    def show(*arrays: np.ndarray) -> None:
        print(sep.join(map(str, with_leaves(template, map(_Shown, arrays), _Shown))), end=end, flush=True)

    bind(Callback(show), [read(leaf) for leaf in leaves(inputs)])
