"""Compiling: `jit`, and the rule for when a call is compiled."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from .. import context
from ..engine.capture.convert import convert
from ..engine.capture.trees import map_leaves
from ..engine.compiler import CompiledFunction
from ..engine.ir.builder import NeedsData, current_builder
from .tensor import Tensor

__all__ = ["jit", "ms_function"]


class Programs(dict[Hashable, CompiledFunction]):
    """What has been compiled from one Cell or function: itself, its methods, their gradients."""

    def __init__(self) -> None:
        self.uncompilable: set[Hashable] = set()
        """The keys of those in which a shape depends on data."""

    def __deepcopy__(self, memo: Any) -> Programs:
        return Programs()


class Compilable:
    """A callable that becomes one graph when called from plain Python, and is inlined when called from one."""

    def _inline(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _home(self) -> tuple[Any, Hashable]:
        """The object that keeps its programs, and their key there. Equal callables made anew share them."""
        return self, None

    def _always_compiles(self) -> bool:
        return False

    def _compiled(self) -> CompiledFunction:
        owner, key = self._home()
        programs = vars(owner).setdefault("_programs", Programs())
        if key not in programs:
            programs[key] = CompiledFunction(self._inline)
        return programs[key]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current_builder() is not None or not (self._always_compiles() or _compiles_by_default()):
            return self._inline(*args, **kwargs)
        args, kwargs = map_leaves(Tensor, (args, kwargs), np.ndarray)
        if context.get_context("precompile_only"):
            self._compiled().compile(args, kwargs, context._options())
            return None
        if context._tensors_are_global():
            return self._compiled().run(args, kwargs, context._options())
        return self._run_compiled_if_possible(args, kwargs)

    def _run_compiled_if_possible(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        compiled, (owner, key) = self._compiled(), self._home()
        if key not in owner._programs.uncompilable:
            try:
                return compiled.run(args, kwargs, context._options())
            except NeedsData as error:
                owner._programs.uncompilable.add(key)
                warnings.warn(f"{error} Until then, the whole function runs op by op.", stacklevel=3)
        return self._inline(*args, **kwargs)


def _compiles_by_default() -> bool:
    return context.get_context("mode") == context.GRAPH_MODE or context._tensors_are_global()


def home_of(function: Callable[..., Any]) -> tuple[Any, Hashable]:
    """`Compilable._home`, for any callable."""
    if isinstance(function, Compilable):
        return function._home()
    if hasattr(function, "__func__") and hasattr(function.__self__, "__dict__"):  # type: ignore[attr-defined]
        return function.__self__, function.__func__  # type: ignore[attr-defined]
    return (function, None) if hasattr(function, "__dict__") else (functools.partial(function), None)


class _Jitted(Compilable):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def _inline(self, *args: Any, **kwargs: Any) -> Any:
        return convert(self._function)(*args, **kwargs)

    def _home(self) -> tuple[Any, Hashable]:
        return home_of(self._function)

    def _always_compiles(self) -> bool:
        return True

    def __get__(self, instance: Any, owner: type) -> _Jitted:
        return self if instance is None else _Jitted(self._function.__get__(instance, owner))


def jit(fn: Callable[..., Any] | None = None, input_signature: Any = None) -> Any:
    """Compile a function or method in pynative mode too. Use it as `@jit` or `@jit()`.

    `input_signature` is not needed: a graph is built for each signature that the calls have.
    """
    return jit if fn is None else functools.update_wrapper(_Jitted(fn), fn, updated=())


ms_function = jit


def compile_only(net: Callable[..., Any], inputs: Sequence[Any]) -> tuple[Any, bool]:
    """Take `net` through every stage but the last, for inputs of their global shapes. Says if that was new."""
    compilable = net if isinstance(net, Compilable) else _Jitted(net)
    return compilable._compiled().compile(
        map_leaves(Tensor, tuple(inputs), np.ndarray), {}, context._options()
    )


class _CellGraphExecutor:
    def compile(
        self, obj: Callable[..., Any], *args: Any, phase: str = "predict", auto_parallel_mode: bool = False
    ) -> tuple[str, bool]:
        """Compile without running, loading MPI or reading data. Gives a key, and whether the program is new."""
        compiled, is_new = compile_only(obj, args)
        return f"{phase}.{id(compiled)}", is_new


_cell_graph_executor = _executor = _CellGraphExecutor()
