"""The stages in order, and the cache of what they made."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .capture.state import Variable, peek, read, write
from .capture.tracing import Captured, capture, inputs_of, signature
from .ir.graph import Graph, Value, constant
from .ir.simplify import simplify
from .lowering import Program, lower
from .options import Options
from .runtime.executable import Executable
from .runtime.shards import Shard

_VERSIONS_KEPT = 8


@dataclass(frozen=True)
class Compiled:
    captured: Captured
    graph: Graph
    program: Program

    @functools.cached_property
    def executable(self) -> Executable:
        return Executable(self.program, _no_collectives)


def _no_collectives(*collective: Any) -> Callable[[], None]:
    raise RuntimeError("a collective needs several ranks")


def compile_function(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], options: Options
) -> Compiled:
    types = [peek(tensor).type for tensor in inputs_of((args, kwargs))]
    captured = capture(function, args, kwargs, types)
    graph = simplify(captured.graph)
    return Compiled(captured, graph, lower(graph))


class CompiledFunction:
    """A function with its programs: one for each signature, and for each state of what tracing looked at."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._programs: dict[Hashable, list[Compiled]] = {}

    def compile(self, args: Sequence[Any], kwargs: dict[str, Any], options: Options) -> tuple[Compiled, bool]:
        """The program for these arguments, and whether it is new. Nothing runs, and no data is read."""
        versions = self._programs.setdefault((signature((args, kwargs)), options), [])
        for compiled in versions:
            if compiled.captured.is_current():
                return compiled, False
        versions.insert(0, compile_function(self.function, args, kwargs, options))
        del versions[_VERSIONS_KEPT:]
        return versions[0], True

    def run(self, args: Sequence[Any], kwargs: dict[str, Any], options: Options) -> Any:
        compiled, _ = self.compile(args, kwargs, options)
        inputs = [np.asarray(read(tensor).read(), order="C") for tensor in inputs_of((args, kwargs))]
        outputs = compiled.executable.run(inputs, list(map(_own_array, compiled.captured.variables)))
        return compiled.captured.results(list(map(constant, outputs)))


def _own_array(variable: Variable) -> np.ndarray:
    value = peek(variable)
    if isinstance(value.data, Shard):
        return value.data.array
    shard = Shard(value)
    write(variable, Value(value.type, shard))
    return shard.array
