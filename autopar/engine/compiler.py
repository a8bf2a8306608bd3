"""The stages in order, and the cache of what they made."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from .capture.state import peek, read, write
from .capture.tracing import Captured, capture, inputs_of, signature
from .ir.builder import evaluate
from .ir.graph import Graph, constant
from .ir.simplify import simplify
from .options import Options

_VERSIONS_KEPT = 8


@dataclass(frozen=True)
class Compiled:
    captured: Captured
    graph: Graph


def compile_function(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], options: Options
) -> Compiled:
    types = [peek(tensor).type for tensor in inputs_of((args, kwargs))]
    captured = capture(function, args, kwargs, types)
    return Compiled(captured, simplify(captured.graph))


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
        variables = compiled.captured.variables
        operands = [read(tensor).read() for tensor in (*inputs_of((args, kwargs)), *variables)]
        results = [constant(array) for array in evaluate(compiled.graph, operands)]
        outputs = len(compiled.graph.outputs)
        for variable, value in zip(variables, results[outputs:], strict=True):
            write(variable, value)
        return compiled.captured.results(results[:outputs])
