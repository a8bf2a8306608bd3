"""Calls into libraries whose results or effects lie where no guard sees them: clocks, files, settings, entropy."""

import functools
import io
import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import BuiltinMethodType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from ..ir.origin import is_library_file, user_line
from .convert import convert
from .errors import CaptureError, refusal
from .locations import BufferCopy
from .source import is_users_code, is_users_file, module_of
from .state import current_scope, depend_on

_SYSTEM = frozenset(
    {"time", "posix", "io", "_io", "resource", "select", "_socket", "_sqlite3", "_posixsubprocess"}
)
"""The C modules whose functions ask or tell the operating system something."""
_SYSTEM_METHODS = frozenset({"now", "utcnow", "today"})
_HARMLESS = frozenset(
    {"fspath", "_path_normpath", "_path_splitroot_ex", "getpid", "get_terminal_size", "urandom"}
)
_GUARDED = frozenset(
    {"builtins", "collections", "numpy", "torch", "_random", "_contextvars", "_thread"}
    | {"re", "_struct", "datetime", "decimal"}
)
"""The packages whose C objects are either Locations or immutable."""
_BOOKKEEPING = frozenset({"importlib", "_frozen_importlib", "linecache", "inspect", "logging", "warnings"})
_SEEDED = frozenset(map(id, [random.Random, np.random.default_rng, np.random.RandomState]))
"""Without a seed, these take one from the system."""
_TORCH_DRAWS = ("rand", "normal", "bernoulli", "multinomial", "poisson")


def impure_call(function: Any) -> Callable[..., Any] | None:
    """What a trace calls in place of a library's function that may be impure, or None for any other."""
    if id(function) in _SEEDED or _draws(function):
        return functools.partial(_draw, function)
    if isinstance(function, BuiltinMethodType):
        is_global = isinstance(function.__self__, ModuleType | None)
        if not _is_pure(function):
            raise _must_run(function.__name__)
        return functools.partial(_get, function) if is_global and _is_getter(function) else None
    plain = function.__func__ if isinstance(function, MethodType) else function
    if not isinstance(plain, FunctionType):
        return None
    if is_library_file(file := plain.__code__.co_filename) or is_users_code(file, plain.__globals__):
        return None
    return functools.partial(_get if plain is function and _is_getter(plain) else _watched, function)


def _is_pure(builtin: BuiltinMethodType) -> bool:
    owner, name = builtin.__self__, builtin.__name__
    if isinstance(owner, ModuleType):
        return (owner.__name__ not in _SYSTEM or name in _HARMLESS) and builtin is not input
    if isinstance(owner, type):
        return name not in _SYSTEM_METHODS
    if isinstance(owner, io.IOBase) or id(owner) not in current_scope().root.outside:
        return not isinstance(owner, io.IOBase)
    home = next((kind for kind in type(owner).__mro__ if name in vars(kind)), object)
    return module_of(home).partition(".")[0] in _GUARDED or BufferCopy.fits(owner)


def _watched(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a library's Python function, and refuse it just before it makes an impure call, however deep down."""
    start, where = sys._getframe(), user_line()

    def check(frame: FrameType | None, builtin: Any) -> None:
        if _is_pure(builtin):
            return
        while frame and frame is not start:
            if _is_exempt(frame):
                return
            frame = frame.f_back
        raise _must_run(function.__name__, where)

    with _checking_c_calls(check):
        return convert(function)(*args, **kwargs)


def watching_unconverted() -> AbstractContextManager[None]:
    """Refuse the impure calls of the user's generators and functions without source, which no rewrite sees."""

    def check(frame: FrameType, builtin: Any) -> None:
        if is_users_file(frame.f_code.co_filename) and (builtin is print or not _is_pure(builtin)):
            raise _must_run(builtin.__name__, (frame.f_code.co_filename, frame.f_lineno))

    return _checking_c_calls(check)


@contextmanager
def _checking_c_calls(check: Callable[[FrameType, Any], None]) -> Iterator[None]:
    refusals: list[Exception] = []

    def hook(frame: FrameType, event: str, builtin: Any) -> None:
        try:
            if event == "c_call":
                check(frame, builtin)
        except CaptureError as error:
            refusals.append(error)
            raise

    before = sys.getprofile()
    if before is not None and not callable(before):  # a profiler in C, which couldn't be put back
        yield
        return
    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(before)
        if refusals:  # the code in between may have caught it
            raise refusals[0]


def _is_exempt(frame: FrameType) -> bool:
    """Whether it imports a module, reads source for a message or is autopar's own, and so changes no result."""
    module = frame.f_globals.get("__name__", "").partition(".")[0]
    return module in _BOOKKEEPING or is_library_file(frame.f_code.co_filename)


def _must_run(name: str, where: tuple[Any, ...] = ()) -> Exception:
    return refusal(f"'{name}' must run at each call, which a graph can't do. Call it outside.", True, where)


def _is_getter(function: Any) -> bool:
    return function.__name__.startswith(("get", "is_")) and function is not getattr


def _get(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a getter, such as `os.getenv`. What one without objects to look at returns is a setting, and is guarded."""
    result = _watched(function, *args, **kwargs)
    if all(isinstance(item, str | int | float | None) for item in (*args, *kwargs.values())):
        observe = functools.partial(function, *args, **kwargs)
        if repr(result) == repr(observe()):  # and not an object that it makes anew
            depend_on((function, args, *kwargs.items()), lambda: repr(observe()))
    return result


def _draws(function: Any) -> bool:
    if type(function) not in (type(len), type(_draws), type(random.seed)):
        return False
    module = function.__module__
    return (
        function is os.urandom
        or module in ("secrets", "uuid")
        or (module == "torch" and function.__name__.startswith(_TORCH_DRAWS))
        or isinstance(getattr(function, "__self__", None), random.SystemRandom)
    )


def _draw(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if id(function) not in _SEEDED or all(seed is None for seed in (*args, *kwargs.values())):
        root = current_scope().root
        if not root.asks_for_graph():
            raise refusal(DRAWS, runs_op_by_op=True)
        root.constant_draw = user_line()
    return function(*args, **kwargs)


DRAWS = "a Python random draw differs at each call, which a graph can't do. Draw with ops, or pass it in."
