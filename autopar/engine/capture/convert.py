"""Converting a callable for capture: the user's functions are replaced by their rewritten versions."""

import ast
import functools
import importlib
import inspect
import linecache
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from ..ir.builder import is_tracing
from .locations import codes_in
from .rewrite import OPERATORS, rewrite
from .source import definition, is_users_file

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def convert(function: Callable[..., Any]) -> Callable[..., Any]:
    """An equivalent callable whose control flow may depend on traced tensors.

    Outside tracing, and for generators and functions without source, that is the callable itself.
    """
    if not is_tracing():
        return function
    if isinstance(function, FunctionType):
        return _convert_function(function) if is_users_file(function.__code__.co_filename) else function
    if isinstance(function, MethodType):
        return MethodType(convert(function.__func__), function.__self__)
    if isinstance(function, functools.partial):
        return functools.partial(convert(function.func), *function.args, **function.keywords)
    call = inspect.getattr_static(type(function), "__call__", None)
    if isinstance(call, FunctionType) and is_users_file(call.__code__.co_filename):
        return MethodType(convert(call), function)
    return function


def stays_unconverted(code: CodeType) -> bool:
    """Whether it is a generator or has no source. Special methods don't count, as `dataclasses` generates them."""
    has_source = code.co_name.startswith("__") or linecache.getlines(code.co_filename)
    return bool(code.co_flags & _SUSPENDS) or not has_source


def _convert_function(function: FunctionType) -> FunctionType:
    original = function.__code__
    if OPERATORS in original.co_freevars:
        return function
    cells = dict(zip(original.co_freevars, function.__closure__ or (), strict=True))
    code = _rewritten(original, original.co_filename)
    if code is None:
        return function
    cells[OPERATORS] = CellType(importlib.import_module(".operators", __package__))
    closure = tuple(cells.get(name, CellType()) for name in code.co_freevars)
    converted = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    converted.__kwdefaults__ = function.__kwdefaults__
    return converted


@functools.lru_cache(maxsize=4096)
def _rewritten(code: CodeType, file: str) -> CodeType | None:
    """The rewritten code object. `file` is in the cache key because code objects that differ only in it are equal."""
    found = None if code.co_flags & _SUSPENDS else definition(code)
    if found is None:
        return None
    node, owner = found
    # Compiled in scopes like its own, so that it has the same free variables and mangles `__names` alike.
    owner = owner or "_"
    outer = f"def _({', '.join([OPERATORS, *code.co_freevars])}):"
    module = ast.parse(
        f"{outer}\n {'pass' if owner in code.co_freevars else f'global {owner}'}\n class {owner}: pass"
    )
    module.body[0].body[1].body = [rewrite(node)]  # type: ignore[attr-defined]
    compiled = compile(module, file, "exec", dont_inherit=True)
    inner = next(inner for inner in codes_in(compiled) if inner.co_name == "_ap_function")
    return inner.replace(co_name=code.co_name, co_qualname=code.co_qualname)
