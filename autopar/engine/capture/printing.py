"""Output from a graph: `print`, `logging` and warnings, each time that it runs."""

import logging
import sys
import warnings
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from ..ir.builder import bind
from ..ir.graph import constant
from ..ir.primitives.host import Callback
from .state import current_scope, depend_on, read
from .trees import leaves, map_leaves, with_leaves

_LEVELS = {name.lower(): level for name, level in logging.getLevelNamesMapping().items()}
_LEVELS["exception"] = logging.ERROR


class _Verbatim(str):
    """Text that gets no quotes inside a tuple or list."""

    __repr__ = str.__str__


def show(
    *items: Any, sep: str | None = "\n", end: str | None = "\n", file: Any = None, flush: bool = True
) -> None:
    """`print`, in the format of MindSpore's graphs."""

    def write(*items: Any) -> None:
        texts = map_leaves(lambda tensor: _Verbatim(tensor._printed()), items)
        print(*texts, sep=sep, end=end, file=file, flush=flush)

    _when_run(write, items, {}, keeps_tensors=True)


def output_call(function: Any) -> Callable[..., None] | None:
    """What a trace calls in place of a function that only writes a message, or None for any other."""
    if function is print:
        return _print
    if function is warnings.warn:
        return lambda *args, **kwargs: _when_run(_as_if_from_caller(function), args, kwargs)
    if getattr(function, "__module__", None) != "logging" or function.__name__ not in (*_LEVELS, "log"):
        return None
    logger = getattr(function, "__self__", logging.root)

    def log(*args: Any, **kwargs: Any) -> None:
        level = _LEVELS.get(function.__name__) or args[0]
        depend_on((logger, level), lambda: logger.isEnabledFor(level))
        if logger.isEnabledFor(level):
            _when_run(_as_if_from_caller(function), args, kwargs)

    return log


def _print(*items: Any, **options: Any) -> None:
    asks_for_graph = current_scope().root.asks_for_graph
    depend_on(print, asks_for_graph)
    if asks_for_graph():
        show(*items, **options)
    else:
        _when_run(print, items, options)


def _as_if_from_caller(function: Callable[..., None]) -> Callable[..., None]:
    """The function, called from a frame with the file, line and module of the user's call, which messages name."""
    frame = sys._getframe(2)
    code = (lambda function, args, kwargs: function(*args, **kwargs)).__code__.replace(
        co_filename=frame.f_code.co_filename, co_firstlineno=frame.f_lineno, co_name=frame.f_code.co_name
    )
    caller = FunctionType(code, frame.f_globals)
    return lambda *args, **kwargs: caller(function, args, kwargs)


def _when_run(function: Callable[..., None], args: Any, kwargs: Any, keeps_tensors: bool = False) -> None:
    """Record a call that gets the values which its tensors have when the graph runs."""
    frozen = map_leaves(lambda tensor: tensor, (args, kwargs))  # the caller may change its lists afterwards
    tensors = leaves(frozen)

    def call(*arrays: np.ndarray) -> None:
        filled = (
            array.item() if tensor._is_number and not keeps_tensors else tensor._like(constant(array))
            for tensor, array in zip(tensors, arrays, strict=True)
        )
        args, kwargs = with_leaves(frozen, filled)
        function(*args, **kwargs)

    bind(Callback(call), list(map(read, tensors)))
