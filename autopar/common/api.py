"""Compiling: `jit`, and the rule for when a call is compiled."""

from __future__ import annotations

import functools
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from .. import context
from .._keys import warn_of_no_effect
from ..engine.capture.convert import convert
from ..engine.capture.effects import reached_twice
from ..engine.capture.errors import FROM_TRACING, CaptureError
from ..engine.capture.reach import PROGRAMS
from ..engine.capture.source import is_users_file
from ..engine.capture.state import Variable, current_scope, peek
from ..engine.capture.trees import children, inputs_of, map_leaves, replacing
from ..engine.driver.compiler import CompiledFunction
from ..engine.ir.builder import NeedsData, current_builder
from ..engine.ir.graph import Value
from ..engine.ir.origin import user_line
from ..engine.options import Options
from ..engine.runtime.call import BoundCall
from ..engine.runtime.compiled_step import CompiledStep
from ..engine.runtime.consistency import broadcast_once
from ..engine.runtime.input_sharding import whole_types
from ..engine.runtime.own_rows import own_part
from ._guarded import guard_library_state
from ._legacy_hooks import _CellGraphExecutor, parameter_layouts
from .tensor import Tensor

__all__ = ["JitConfig", "jit", "jit_class", "lazy_inline", "ms_function", "no_inline"]

_ONLY_TENSORS = frozenset({Tensor})
_op_by_op = ContextVar("op_by_op", default=False)
_chosen = context._general.chosen  # read directly, at every call
_TWO_SETTINGS = (
    "{}:{}: this call reaches an AutoParallel while other parallel settings are in force, but one graph has only "
    "one set. Call each AutoParallel from plain Python, or give the whole function to one."
)

R = TypeVar("R")


class Programs(dict[Hashable, CompiledFunction]):
    """What has been compiled from one Cell or function: itself, its methods, their gradients."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.settings: dict[Hashable, context._ParallelSettings | None] = {}
        """Those of the AutoParallel that each function calls."""

    def __deepcopy__(self, memo: Any) -> Programs:
        return Programs(None)


class OtherSettings(BaseException):
    """A trace has reached an AutoParallel, and must begin again with its settings. No user's handler catches it."""

    def __init__(self, settings: context._ParallelSettings) -> None:
        self.settings = settings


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

    def _parallel_settings(self) -> context._ParallelSettings | None:
        """The parallel settings that its calls have in place of the context's: those of the AutoParallel in it."""
        if not context._of_cells:
            return None
        programs, key = self._programs_and_key()
        if key not in programs.settings:
            cells: Iterable[Any] = getattr(programs.owner, "cells_and_names", tuple)()
            found = [context._of_cells[cell] for _, cell in cells if cell in context._of_cells]
            programs.settings[key] = found[0] if len(found) == 1 else None
        return programs.settings[key]

    def _with_parallel_settings(self, work: Callable[..., R], *args: Any) -> R:
        """`work(*args)` under its settings, which a trace may be the first to find."""
        settings = self._parallel_settings()
        try:
            if settings is None:
                return work(*args)
            with context._using(settings):
                return work(*args)
        except OtherSettings as reached:
            if settings or context._in_force.get() is not context._parallel:
                raise RuntimeError(_TWO_SETTINGS.format(*user_line())) from None
            programs, key = self._programs_and_key()
            programs.settings[key] = reached.settings
        return self._with_parallel_settings(work, *args)

    def _call_options(self) -> Options:
        options = context._options()
        return options if self._takes_rows else options._replace(full_batch=True)

    def _asks_for_graph(self) -> bool:
        return self._always_compiles() or _chosen.get("mode") == context.GRAPH_MODE

    def _traced(self, *args: Any, **kwargs: Any) -> Any:
        current_scope().asks_for_graph = self._asks_for_graph
        return self._inline(*args, **kwargs)

    def _programs_and_key(self) -> tuple[Programs, Hashable]:
        owner, key = self._home()
        programs = vars(owner).get(PROGRAMS)
        if (
            programs is None or programs.owner is not owner
        ):  # `copy.copy` and `functools.wraps` share attributes
            programs = vars(owner)[PROGRAMS] = Programs(owner)
        return programs, key

    def _compiled(self) -> CompiledFunction:
        programs, key = self._programs_and_key()
        if (compiled := programs.get(key)) is None:
            name = getattr(programs.owner, "__name__", type(programs.owner).__name__)
            compiled = programs[key] = CompiledFunction(self._traced, name)
        return compiled

    @property
    def parameter_layout_dict(self) -> dict[str, tuple[Any, ...]]:
        """Each Parameter's layout in the plan that was made last, in MindSpore's form."""
        return parameter_layouts(self._compiled().latest)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current_builder() is not None:
            return self._inline(*args, **kwargs)
        return self._with_parallel_settings(self._call_from_python, args, kwargs)

    def _call_from_python(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        options, is_graph_mode = self._call_options(), _chosen.get("mode") != context.PYNATIVE_MODE
        try:
            if (
                options.tensors_are_global
                or (is_graph_mode and not _op_by_op.get())
                or self._always_compiles()
            ):
                return self._call_compiled(args, kwargs, options)
            return self._call_op_by_op(args, kwargs, options)
        except RecursionError as error:
            file, line = user_line()
            raise RuntimeError(f"{file}:{line}: {_why_too_deep((args, kwargs))}") from error

    def _call_compiled(self, args: Sequence[Any], kwargs: dict[str, Any], options: Options) -> Any:
        compiled, arguments = self._compiled(), _as_tensors(args, kwargs)
        if _chosen.get("precompile_only"):
            compiled.compile(_as_whole(arguments, options), options)
            return None
        if compiled.needs_data and not options.tensors_are_global:
            return self._call_instead(args, kwargs, options)
        try:
            call, inputs = compiled.prepared(arguments, options)
            captured = call.step.captured
            for tensor in inputs:
                if tensor._base is not None and tensor._base in captured.written:
                    raise reached_twice()
            if captured.effects:
                own = replacing(Tensor, (args, kwargs), np.ndarray)
                targets = captured.effects.targets(own)
        except Exception as error:
            if options.tensors_are_global or not self._may_run_op_by_op(error):
                raise
            reason = str(error) if isinstance(error, NeedsData | CaptureError) else _described(error)
        else:
            if not captured.effects:
                return call.run(inputs)
            return captured.finish(call.run(inputs), targets, own, own_part if options.devices > 1 else None)
        # A mistake in the function is raised again here, and then deserves no warning.
        result = self._call_instead(args, kwargs, options)
        compiled.needs_data = True
        where = re.match(r"(.+?):(\d+): ", reason)
        file, line = (where[1], int(where[2])) if where else user_line()
        warnings.warn_explicit(
            f"{reason} Until then, the whole function runs op by op.", UserWarning, file, line
        )
        return result

    def _may_run_op_by_op(self, error: Exception) -> bool:
        """Whether to go on without a graph. A user who asked for one is told of most that it can't express."""
        return isinstance(error, NeedsData) or (FROM_TRACING in vars(error) and not self._asks_for_graph())

    def _call_instead(self, args: Sequence[Any], kwargs: dict[str, Any], options: Options) -> Any:
        """Run a function that has no graph, and the Cells that it calls, op by op."""
        token = _op_by_op.set(True)
        try:
            return self._call_op_by_op(args, kwargs, options)
        finally:
            _op_by_op.reset(token)

    def _call_op_by_op(self, args: Sequence[Any], kwargs: dict[str, Any], options: Options) -> Any:
        args, kwargs = replacing(Tensor, (args, kwargs), np.ndarray)
        if options.parameter_broadcast:
            broadcast_once(self._known_parameters(), options)
        return self._inline(*args, **kwargs)


def _described(error: Exception) -> str:
    """The error's message, after the user's line that raised it."""
    if re.match(r".+?:\d+: ", str(error)):
        return str(error)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_file(frame.filename)]
    file, line = (frames[-1].filename, frames[-1].lineno) if frames else user_line()
    return (
        f"{file}:{line}: this can't be part of a graph ({type(error).__name__}: {error}). Write it with ops."
    )


def _why_too_deep(arguments: Any) -> str:
    seen, pending = set(), [(arguments, ())]
    while pending:
        item, around = pending.pop()
        if id(item) in around:
            return "an argument contains itself. Pass tuples, lists and dicts that have no cycle."
        if id(item) not in seen:
            seen.add(id(item))
            pending += [(part, (*around, id(item))) for part in children(item) or ()]  # type: ignore[misc]
    return (
        f"Cells, calls or arguments are nested deeper than Python's recursion limit, {sys.getrecursionlimit()}, "
        "allows. Put the Cells side by side in a SequentialCell, or raise the limit with sys.setrecursionlimit."
    )


def _as_tensors(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not kwargs and _ONLY_TENSORS.issuperset(map(type, args)):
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


def jit(
    function: Callable[..., Any] | None = None,
    input_signature: Any = None,
    *,
    capture_mode: str = "ast",
    jit_level: str = "O0",
    dynamic: int = 0,
    fullgraph: bool = False,
    backend: str = "",
    **options: Any,
) -> Any:
    """Compile a function or method in pynative mode too. Use it as `@jit` or `@jit()`.

    The other arguments have no effect: the whole function becomes a graph for each signature that the calls have.
    """
    given = {"input_signature": input_signature, "dynamic": dynamic, "backend": backend, **options}
    given |= {"capture_mode": capture_mode != "ast", "jit_level": jit_level != "O0"}
    for name, value in given.items():
        if isinstance(value, Tensor) or value:
            warn_of_no_effect(f"jit's {name}")
    return jit if function is None else functools.update_wrapper(_Jitted(function), function, updated=())


ms_function = jit


class JitConfig:
    """Settings of MindSpore's compiler, for `Cell.set_jit_config`. They have no effect."""

    def __init__(self, jit_level: str = "", **settings: Any) -> None:
        self.jit_config_dict = {"jit_level": jit_level, **settings}


def jit_class(cls: type[R]) -> type[R]:
    """Gives the class as it is: a graph may use the objects of any."""
    if not isinstance(cls, type):
        raise TypeError(f"jit_class decorates a class, but got {cls!r}")
    return cls


def lazy_inline(fn: Callable[..., Any] | None = None, attrs: Any = None, policy: Any = None) -> Any:
    """Decorates a Cell's `__init__`, and changes nothing: only one micro-batch is compiled in any case."""
    return lazy_inline if fn is None else fn


def no_inline(fn: Callable[..., Any] | None = None) -> Any:
    """Decorates a function, and changes nothing."""
    return no_inline if fn is None else fn


def compile_only(net: Callable[..., Any], inputs: Sequence[Any]) -> tuple[CompiledStep, bool]:
    """Take `net` through every stage but the last, for inputs of their global shapes. Says if that was new."""
    compilable = _compilable(net)
    compile, arguments = compilable._compiled().compile, _as_tensors(tuple(inputs), {})
    return compilable._with_parallel_settings(lambda: compile(arguments, compilable._call_options()))


def prepare(net: Callable[..., Any], inputs: Sequence[Any]) -> tuple[BoundCall, Sequence[Variable]]:
    """Do all that a compiled call of `net` does before its program runs."""
    compilable = _compilable(net)
    prepared, arguments = compilable._compiled().prepared, _as_tensors(tuple(inputs), {})
    return compilable._with_parallel_settings(lambda: prepared(arguments, compilable._call_options()))


def settings_of(net: Callable[..., Any]) -> context._ParallelSettings | None:
    return _compilable(net)._parallel_settings()


def _compilable(net: Callable[..., Any]) -> Compilable:
    return net if isinstance(net, Compilable) else _Jitted(net)


guard_library_state()
_cell_graph_executor = _executor = _CellGraphExecutor(compile_only)
