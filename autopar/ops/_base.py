"""What every public op is written with: its name in errors, its arguments, and the way down to primitives."""

import functools
import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from ..common.tensor import Tensor, wrap
from ..common.view import detached
from ..engine.capture.state import read
from ..engine.capture.trees import map_leaves
from ..engine.ir.attribution import attributed_to, current_origin, new_call
from ..engine.ir.builder import NeedsData, bind, is_tracing
from ..engine.ir.graph import Value
from ..engine.ir.primitives.host import Callback
from ._promotion import promote as promote

Operand = Tensor | float
Axes = int | Sequence[int] | None

P = ParamSpec("P")
R = TypeVar("R")

# MindSpore's names for one argument differ from op to op and from release to release. Every op takes them all.
_SYNONYMS = (
    ("x", "input", "input_x", "inputs", "tensor", "x1", "params", "input_params", "logits"),
    ("y", "other", "input_y", "x2", "exponent", "mat2", "vec2", "tensor2"),
    ("axis", "dim", "dims", "axes"),
    ("keepdims", "keep_dims", "keepdim"),
    ("indices", "index", "input_indices"),
    ("shape", "size", "input_shape"),
    ("split_size_or_sections", "split_size"),
    ("num_samples", "num_sample"),
    ("padding", "paddings"),
)


def call_as(name: str, function: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    """Call `function` as the op `name`: its nodes, and its errors, get that name and the user's line."""
    if current_origin().op:
        return function(*args, **kwargs)
    with attributed_to(new_call(name)) as origin:
        try:
            return function(*args, **kwargs)
        except AttributeError as error:
            is_operand = any(error.obj is given for given in (*args, *kwargs.values()))
            if is_operand and not isinstance(error.obj, Tensor) and hasattr(Tensor, error.name or ""):
                raise TypeError(
                    f"{origin.blame}it takes a Tensor, but got {type(error.obj).__name__}"
                ) from None
            raise
        except (ValueError, TypeError, IndexError) as error:
            message, where = str(error), f"{origin.file}:{origin.line}: "
            if not message.startswith(where):
                named = message if message.startswith("For '") else f"For '{name}', {message}"
                error.args = (where + named,)
            raise


def refuse_when_run(reason: str) -> None:
    """Raise at the user's line when the op would run. A graph that has it can still be compiled and planned."""
    message = current_origin().blame + reason

    def refuse() -> None:
        raise RuntimeError(message)

    bind(Callback(refuse), [])


def op(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function a public op, whose result is never a view of an operand."""
    return _public(function, detached)


def view_op(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function a public op that may give views."""
    return _public(function, lambda result: result)


def _public(function: Callable[P, R], finish: Callable[[R], R]) -> Callable[P, R]:
    code = inspect.unwrap(function).__code__
    own = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    spellings = {
        other: name
        for group in _SYNONYMS
        for name in group
        if name in own
        for other in group
        if other not in own
    }

    @functools.wraps(function)
    def public(*args: P.args, **kwargs: P.kwargs) -> R:
        named = {spellings.get(name, name): value for name, value in kwargs.items()}
        given = named if len(named) == len(kwargs) else kwargs
        return finish(call_as(function.__name__, function, *args, **given))

    return public


def op_named(name: str, function: Callable[..., R]) -> Callable[..., R]:
    """One of a family of ops that a function makes."""
    function.__name__ = function.__qualname__ = name
    return op(function)


def lift(function: Callable[..., Any], *args: Any) -> Any:
    """Apply a primitive, or any function of the engine's Values, to Tensors."""
    return map_leaves(wrap, function(*map_leaves(read, args)), Value)


def as_tensor(x: Any) -> Tensor:
    return x if isinstance(x, Tensor) else Tensor(x)


def has_data(x: Tensor) -> bool:
    return not is_tracing() or read(x).data is not None


def known(x: Any) -> Any:
    """A tensor's data, on which a result's shape depends. Anything else is returned as it is."""
    if not isinstance(x, Tensor):
        return x
    if not has_data(x):
        raise NeedsData(
            f"{current_origin().blame}the result's shape depends on a tensor's values, "
            "so it can't be compiled. Keep the shape fixed, with ops.where or a mask, or use Python numbers."
        )
    return x.asnumpy()


def int_of(number: Any, name: str, least: int | None = None) -> int:
    """An argument that is an int, or a tensor that holds one."""
    number = np.asarray(known(number)).item() if isinstance(number, Tensor) and number.size == 1 else number
    if isinstance(number, bool) or not isinstance(number, numbers.Integral):
        raise TypeError(f"'{name}' should be int, but got {number!r}")
    if least is not None and int(number) < least:
        raise ValueError(f"'{name}' should be at least {least}, but got {number}")
    return int(number)


def ints_of(items: Any, name: str, least: int | None = None) -> tuple[int, ...]:
    """An argument that is an int or several, in a sequence or a tensor."""
    items = known(items)
    items = items.tolist() if isinstance(items, np.ndarray) else items
    listed = items if isinstance(items, tuple | list | range) else [items]
    return tuple(int_of(item, name, least) for item in listed)


def one_of(choice: Any, name: str, *choices: Any) -> None:
    if choice not in choices:
        raise ValueError(f"'{name}' should be one of {', '.join(map(repr, choices))}, but got {choice!r}")


def axis_of(axis: int, ndim: int) -> int:
    """An axis counted from the front."""
    axis = int_of(axis, "axis")
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis {axis} is out of range for a tensor of {ndim} dimensions")
    return axis % ndim


def axes_of(axes: Axes, ndim: int) -> tuple[int, ...]:
    """Sorted axes counted from the front. None, or none at all, means every axis."""
    listed = () if axes is None else ints_of(axes, "axis")
    if ndim == 0 and all(axis in (0, -1) for axis in listed):
        return ()
    return tuple(sorted({axis_of(axis, ndim) for axis in listed})) or tuple(range(ndim))
