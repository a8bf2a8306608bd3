"""What every public op is written with: its name in errors, promotion, and the way down to primitives."""

import functools
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from ..common.tensor import Tensor, wrap
from ..engine.capture.state import read
from ..engine.capture.trees import map_leaves
from ..engine.ir.graph import Value, constant
from ..engine.ir.origin import attributed_to, current_origin, new_call
from ..engine.ir.primitives.elementwise import cast
from ..engine.ir.types import BOOL, FLOAT32, INT64, is_float

Operand = Tensor | float
Axes = int | Sequence[int] | None

P = ParamSpec("P")
R = TypeVar("R")


def call_as(name: str, function: Callable[..., R], *args: Any, **kwargs: Any) -> R:
    """Call `function` as the op `name`: its nodes, and its errors, get that name and the user's line."""
    if current_origin().op:
        return function(*args, **kwargs)
    with attributed_to(new_call(name)) as origin:
        try:
            return function(*args, **kwargs)
        except (ValueError, TypeError, IndexError) as error:
            message, where = str(error), f"{origin.file}:{origin.line}: "
            if not message.startswith(where):
                named = message if message.startswith("For '") else f"For '{name}', {message}"
                error.args = (where + named,)
            raise


def op(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function a public op."""

    @functools.wraps(function)
    def public(*args: P.args, **kwargs: P.kwargs) -> R:
        return call_as(function.__name__, function, *args, **kwargs)

    return public


def lift(function: Callable[..., Any], *args: Any) -> Any:
    """Apply a primitive, or any function of the engine's Values, to Tensors."""
    return map_leaves(wrap, function(*map_leaves(read, args)), Value)


def as_tensor(x: Any) -> Tensor:
    return x if isinstance(x, Tensor) else Tensor(x)


def _kind(dtype: np.dtype) -> int:
    return 0 if dtype == BOOL else 3 if dtype.kind == "c" else 2 if is_float(dtype) else 1


def promote(*operands: Any, floating: bool = False) -> list[Tensor]:
    """The operands in one dtype, a float one if `floating`.

    Floats win over integers whatever their widths, and a Python number takes the tensors' dtype if that is
    of its own kind or a wider one.
    """
    items = [x if isinstance(x, bool | int | float) else read(as_tensor(x)) for x in operands]
    dtypes = [item.dtype for item in items if isinstance(item, Value)]
    weak = [
        FLOAT32 if isinstance(x, float) else BOOL if isinstance(x, bool) else INT64
        for x in items
        if not isinstance(x, Value)
    ]
    weak += [FLOAT32] * floating
    kind = max(map(_kind, dtypes + weak))
    widest = {dtype for dtype in dtypes if _kind(dtype) == kind} or {d for d in weak if _kind(d) == kind}
    # NumPy has no common type for float16 and bfloat16.
    common = (
        widest.pop()
        if len(widest) == 1
        else np.result_type(*(FLOAT32 if kind == 2 and d.itemsize < 4 else d for d in widest))
    )
    return [wrap(cast(item, common) if isinstance(item, Value) else constant(item, common)) for item in items]


def axis_of(axis: int, ndim: int) -> int:
    """An axis counted from the front."""
    if isinstance(axis, bool) or not isinstance(axis, numbers.Integral | Tensor):
        raise TypeError(f"an axis should be int, but got {axis!r}")
    if not -ndim <= operator.index(axis) < ndim:
        raise ValueError(f"axis {axis} is out of range for a tensor of {ndim} dimensions")
    return operator.index(axis) % ndim


def axes_of(axes: Axes, ndim: int) -> tuple[int, ...]:
    """Sorted axes counted from the front. None, or none at all, means every axis."""
    listed = axes if isinstance(axes, tuple | list) else () if axes is None else (axes,)
    if ndim == 0 and all(axis in (0, -1) for axis in listed):
        return ()
    return tuple(sorted({axis_of(axis, ndim) for axis in listed})) or tuple(range(ndim))
