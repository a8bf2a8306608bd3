"""Compiling: `jit`, and the rule for when a call is compiled."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from .. import context
from ..engine.capture.convert import convert
from ..engine.capture.state import Variable, peek
from ..engine.capture.tracing import inputs_of
from ..engine.capture.trees import map_leaves
from ..engine.driver.compiler import CompiledFunction
from ..engine.ir.builder import NeedsData, current_builder
from ..engine.ir.graph import Value
from ..engine.options import Options
from ..engine.runtime.call import BoundCall
from ..engine.runtime.compiled_step import CompiledStep
from ..engine.runtime.consistency import broadcast_once
from ..engine.runtime.input_sharding import whole_types
from ._legacy_hooks import _CellGraphExecutor, parameter_layouts
from .tensor import Tensor

__all__ = ["jit", "ms_function"]


class Programs(dict[Hashable, CompiledFunction]):
    """What has been compiled from one Cell or function: itself, its methods, their gradients."""

    def __deepcopy__(self, memo: Any) -> Programs:
        return Programs()


class Compilable:
    """A callable that becomes one graph when called from plain Python, and is inlined when called from one."""

    _takes_rows = True
    """Whether, with `full_batch=False`, its inputs are this rank's rows of a batch."""

    def _inline(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _home(self) -> tuple[Any, Hashable]:
        """The object that keeps its programs, and their key there. Equal callables made anew share them."""
        return self, None

    def _always_compiles(self) -> bool:
        return False

    def _known_parameters(self) -> Iterable[Variable]:
        """Those that it is known to use without being traced."""
        return ()

    def _call_options(self) -> Options:
        options = context._options()
        return options if self._takes_rows else options._replace(full_batch=True)

    def _compiled(self) -> CompiledFunction:
        owner, key = self._home()
        try:
            return vars(owner)["_programs"][key]
        except KeyError:
            compiled = CompiledFunction(self._inline, getattr(owner, "__name__", type(owner).__name__))
            return vars(owner).setdefault("_programs", Programs()).setdefault(key, compiled)

    @property
    def parameter_layout_dict(self) -> dict[str, tuple[Any, ...]]:
        """Each Parameter's layout in the plan that was made last, in MindSpore's form."""
        return parameter_layouts(self._compiled().latest)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current_builder() is not None:
            return self._inline(*args, **kwargs)
        options, is_graph_mode = self._call_options(), context.get_context("mode") == context.GRAPH_MODE
        if options.tensors_are_global or is_graph_mode or self._always_compiles():
            compiled, arguments = self._compiled(), _as_tensors(args, kwargs)
            if context.get_context("precompile_only"):
                compiled.compile(_as_whole(arguments, options), options)
                return None
            if options.tensors_are_global:
                return compiled.run(arguments, options)
            if not compiled.needs_data:
                try:
                    return compiled.run(arguments, options)
                except NeedsData as error:
                    compiled.needs_data = True
                    warnings.warn(f"{error} Until then, the whole function runs op by op.", stacklevel=2)
        args, kwargs = map_leaves(Tensor, (args, kwargs), np.ndarray)
        if options.parameter_broadcast:
            broadcast_once(self._known_parameters(), options)
        return self._inline(*args, **kwargs)


def _as_tensors(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not kwargs and set(map(type, args)) == {Tensor}:
        return args, kwargs
    # Not copied: a program only reads its inputs.
    return map_leaves(Tensor.from_numpy, (args, kwargs), np.ndarray)


def _as_whole(arguments: Any, options: Options) -> Any:
    """Stand-ins of the global shapes, for the arguments of one rank."""
    types = iter(whole_types(list(map(peek, inputs_of(arguments))), options))

    def whole(leaf: Variable) -> Variable:
        is_same = leaf._persistent or (type := next(types)) == peek(leaf).type
        return leaf if is_same else leaf._like(Value(type))

    return map_leaves(whole, arguments)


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

    `input_signature` has no effect: a graph is built for each signature that the calls have.
    """
    if input_signature is not None:
        warnings.warn("jit's input_signature has no effect in autopar", stacklevel=2)
    return jit if fn is None else functools.update_wrapper(_Jitted(fn), fn, updated=())


ms_function = jit


def compile_only(net: Callable[..., Any], inputs: Sequence[Any]) -> tuple[CompiledStep, bool]:
    """Take `net` through every stage but the last, for inputs of their global shapes. Says if that was new."""
    compilable = _compilable(net)
    return compilable._compiled().compile(_as_tensors(tuple(inputs), {}), compilable._call_options())


def prepare(net: Callable[..., Any], inputs: Sequence[Any]) -> tuple[BoundCall, Sequence[Variable]]:
    """Do all that a compiled call of `net` does before its program runs."""
    compilable = _compilable(net)
    return compilable._compiled().prepared(_as_tensors(tuple(inputs), {}), compilable._call_options())


def _compilable(net: Callable[..., Any]) -> Compilable:
    return net if isinstance(net, Compilable) else _Jitted(net)


_cell_graph_executor = _executor = _CellGraphExecutor(compile_only)
