"""The backward pass over a tape of recorded nodes, whether they were traced or ran eagerly."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from ..ir.attribution import attributed_to
from ..ir.builder import Builder, current_builder
from ..ir.graph import Node, Value
from ..ir.primitive import Backward, Cotangents
from ..ir.primitives.markers import Watch
from ..ir.types import BOOL

Tape = list[Node]


@contextmanager
def recording() -> Iterator[Tape]:
    """Yield a tape, which holds the nodes bound inside the block once it has ended."""
    tape: Tape = []
    outer = current_builder()
    with nullcontext(outer) if outer else Builder(eager=True) as builder:
        start = len(builder.nodes)
        yield tape
        tape += builder.nodes[start:]


def watch(value: Value) -> Value:
    """An alias of the value, with respect to which to differentiate. Call it while recording."""
    return Watch()(value)


def pull_back(
    tape: Tape, results: Sequence[Value], cotangents: Cotangents, by: Sequence[Value]
) -> Cotangents:
    """The VJP of `tape`: from the cotangents of `results` to those of the watched values `by`."""
    active = _depending_on(by, tape)
    found: dict[Value, Value] = {}

    def accumulate(values: Sequence[Value], terms: Cotangents) -> None:
        for value, term in zip(values, terms, strict=True):
            if term is not None and value in active:
                found[value] = found[value] + term if value in found else term

    accumulate(results, cotangents)
    for node in reversed(tape):
        wanted = [value in active for value in node.inputs]
        if any(wanted) and any(value in found for value in node.outputs):
            arriving = [found.pop(value, None) for value in node.outputs]
            with attributed_to(node.attribution.with_tags(backward=True)):
                backward = Backward(node.inputs, node.outputs, arriving, wanted, through)
                accumulate(node.inputs, node.primitive.pull_back(backward))
    return [found.get(value) for value in by]


def through(
    function: Callable[..., Sequence[Value]],
    inputs: Sequence[Value],
    cotangents: Cotangents,
    wanted: Sequence[bool],
) -> Cotangents:
    """Apply `function` to `inputs`, and carry its results' cotangents back to the wanted inputs."""
    with recording() as tape:
        watched = [watch(value) for value in inputs]
        results = function(*watched)
    by = [value for value, is_wanted in zip(watched, wanted, strict=True) if is_wanted]
    found = dict(zip(by, pull_back(tape, results, cotangents, by), strict=True))
    return [found.get(value) for value in watched]


def _depending_on(sources: Sequence[Value], tape: Tape) -> set[Value]:
    """Activity analysis: the values that carry a gradient to `sources`. Integers can, as in MindSpore; bools can't."""
    active = {value for value in sources if value.dtype != BOOL}
    for node in tape:
        if not active.isdisjoint(node.inputs):
            active.update(value for value in node.outputs if value.dtype != BOOL)
    return active
