"""The backward pass over a tape of recorded nodes, whether they were traced or ran eagerly."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from ..ir.attribution import attributed_to
from ..ir.builder import Builder, current_builder
from ..ir.graph import Node, Value
from ..ir.primitive import Backward, Cotangents
from ..ir.primitives.elementwise import Cast, cast
from ..ir.primitives.markers import ShardingConstraint, Watch
from ..ir.primitives.pipeline import LoopInvariant
from ..ir.primitives.shape import Rearrangement, Slice, concat, pad
from ..ir.types import BOOL, FLOAT32, accumulator

Tape = list[Node]

_FEW_SLICES = 8
_PASS_WEIGHTS_ON = (Cast, LoopInvariant, Rearrangement, ShardingConstraint, Watch)
"""The primitives whose VJP rules take a cotangent of any dtype."""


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
    tape: Tape,
    results: Sequence[Value],
    cotangents: Cotangents,
    by: Sequence[Value],
    masters: Collection[Value] = (),
) -> Cotangents:
    """The VJP of `tape`: from the cotangents of `results` to those of the watched values `by`.

    Those that are `masters` get float32 cotangents. Their sums over the batch are never rounded to 16 bits, so
    neither are the parts that micro-batches and ranks add up.
    """
    active, weights = _depending_on(by, tape), _forms_of(masters, tape)
    many_slices = _many_slices(tape)
    found: dict[Value, Value] = {}
    slices: dict[Value, list[tuple[Slice, Value]]] = defaultdict(list)
    """The cotangents of a value's slices, which are joined only when its own is needed."""

    def total(value: Value) -> Value | None:
        for term in _joined(value, slices.pop(value, [])):
            accumulate([value], [term])
        return found.get(value)

    def accumulate(values: Sequence[Value], terms: Cotangents) -> None:
        for value, term in zip(values, terms, strict=True):
            if term is not None and value in active:
                own = cast(term, FLOAT32) if value in weights else term
                found[value] = found[value] + own if value in found else own

    accumulate(results, cotangents)
    for node in reversed(tape):
        wanted = [value in active for value in node.inputs]
        if any(wanted) and any(value in found or value in slices for value in node.outputs):
            with attributed_to(node.attribution.with_tags(backward=True)):
                arriving = list(map(total, node.outputs))
                for value in node.outputs:
                    found.pop(value, None)
                if node in many_slices:
                    slices[node.inputs[0]].append((node.primitive, arriving[0]))  # type: ignore[arg-type]
                    continue
                backward = Backward(node.inputs, node.outputs, arriving, wanted, through, weights)
                accumulate(node.inputs, node.primitive.pull_back(backward))
    return list(map(total, by))


def _many_slices(tape: Tape) -> set[Node]:
    """The slices of tensors that an unrolled loop reads piece by piece. Padding each cotangent would be quadratic."""
    nodes = [node for node in tape if isinstance(node.primitive, Slice) and node.primitive.indices.step == 1]
    counts = Counter(node.inputs[0] for node in nodes)
    return {node for node in nodes if counts[node.inputs[0]] > _FEW_SLICES and node.outputs[0].type.size}


def _joined(x: Value, terms: Sequence[tuple[Slice, Value]]) -> Iterator[Value]:
    """Terms of `x`'s cotangent, each the concatenation of the cotangents of slices that don't overlap."""
    pending = sorted(terms, key=lambda term: (term[0].axis, term[0].indices.start))
    while pending:
        axis, end, parts, left = pending[0][0].axis, 0, [], []
        for piece, term in pending:
            if piece.axis != axis or piece.indices.start < end:
                left.append((piece, term))
            else:
                span = piece.indices
                parts.append(pad(term, axis, range(span.start - end, span.stop - end), span.stop - end))
                end = span.stop
        yield pad(concat(parts, axis), axis, range(end), x.shape[axis])
        pending = left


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


def _forms_of(masters: Collection[Value], tape: Tape) -> set[Value]:
    """The masters, and their views and casts to 16 bits."""
    found = set(masters)
    for node in tape:
        if isinstance(node.primitive, _PASS_WEIGHTS_ON) and found.issuperset(node.inputs):
            found.update(value for value in node.outputs if accumulator(value.dtype) == FLOAT32)
    return found


def _depending_on(sources: Sequence[Value], tape: Tape) -> set[Value]:
    """Activity analysis: the values that carry a gradient to `sources`. Integers can, as in MindSpore; bools can't."""
    active = {value for value in sources if value.dtype != BOOL}
    for node in tape:
        if not active.isdisjoint(node.inputs):
            active.update(value for value in node.outputs if value.dtype != BOOL)
    return active
