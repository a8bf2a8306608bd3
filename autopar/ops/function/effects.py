"""Functions with side effects, which happen in program order."""

from typing import Any

from ...common.parameter import overwrite
from ...common.tensor import Tensor
from ...engine.capture.printing import show
from .._base import Operand, op

__all__ = ["assign", "assign_add", "assign_sub", "depend", "identity", "print_"]


@op
def assign(variable: Tensor, value: Operand) -> Tensor:
    if not isinstance(variable, Tensor):
        raise TypeError(f"only a Parameter or a Tensor can be assigned to, but got {type(variable).__name__}")
    return Tensor(overwrite(variable, value))


@op
def assign_add(variable: Tensor, value: Operand) -> Tensor:
    return assign(variable, variable + value)


@op
def assign_sub(variable: Tensor, value: Operand) -> Tensor:
    return assign(variable, variable - value)


@op
def identity(x: Tensor) -> Tensor:
    """What `x` holds now, whatever is assigned to it later."""
    return Tensor(x)


def depend(value: Any, expr: Any) -> Any:
    """`value`. Effects keep their order without it."""
    return value


@op
def print_(*inputs: Any) -> None:
    """Write each argument on a line of its own, whenever the graph runs."""
    show(*inputs)
