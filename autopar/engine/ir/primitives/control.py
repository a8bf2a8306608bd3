"""Control flow on tensor values (JAX's `cond` and `while_loop`). It is replicated, so all ranks take one path."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import numpy as np

from ..attribution import attributed_to
from ..builder import Builder, bind, evaluate, replay
from ..graph import Graph, Value, constant
from ..primitive import Backward, Cotangents, Opaque, Primitive
from ..types import BOOL, INT64, TensorType
from .row_windows import RowWindows, branch_on_windows, with_row_windows
from .shape import or_zeros

T = TypeVar("T")

RunGraph = Callable[[Graph, Sequence[Any]], Sequence[Any]]
"""Applies a graph to arrays: NumPy's, or a back end's."""

Arm = tuple[Builder, Sequence[Value]]
"""A branch's recorded nodes, and its results."""


def without_effects(graph: Graph) -> Graph:
    """The graph without its side effects, for a recomputation that must not print again."""
    nodes = (
        replace(node, primitive=node.primitive.with_bodies(without_effects))
        for node in graph.nodes
        if node.outputs or not node.primitive.has_effects
    )
    return replace(graph, nodes=tuple(nodes))


@dataclass(frozen=True)
class ControlFlow(Opaque):
    """A primitive that decides on the host which of its bodies to run, and how often."""

    foldable = False

    interpret: ClassVar[Callable[..., Sequence[Any]]]
    """`(run: RunGraph, *arrays)`: runs the bodies through `run`, and returns the results."""

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(self.interpret(evaluate, *operands))

    @property
    def has_effects(self) -> bool:
        return any(body.has_effects for body in self.bodies.values())

    def flops(self, *operands: TensorType) -> int:
        """The FLOPs of running each body once."""
        return sum(
            node.primitive.flops(*node.input_types) for body in self.bodies.values() for node in body.nodes
        )


@dataclass(frozen=True)
class Branch(ControlFlow):
    """Runs one of two graphs on all its operands but the first, which is the condition."""

    then: Graph
    otherwise: Graph

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return tuple(value.type for value in self.then.outputs)

    def interpret(self, run: RunGraph, condition: Any, *operands: Any) -> Sequence[Any]:
        return run(self.then if condition else self.otherwise, operands)

    def pull_back(self, backward: Backward) -> Cotangents:
        (condition, *operands), wanted = backward.inputs, backward.wanted[1:]
        builders, found = [Builder(), Builder()], []
        for builder, body in zip(builders, (self.then, self.otherwise), strict=True):
            with builder:
                found.append(backward.through(_recomputed(body), operands, backward.cotangents, wanted))
        reached = [
            index for index in range(len(operands)) if any(terms[index] is not None for terms in found)
        ]
        arms = []
        for builder, terms in zip(builders, found, strict=True):
            with builder:
                arms.append(
                    (
                        builder,
                        or_zeros([terms[index] for index in reached], [operands[index] for index in reached]),
                    )
                )
        joined = dict(zip(reached, branch(condition, *arms), strict=True))
        return [None, *map(joined.get, range(len(operands)))]


def _recomputed(body: Graph) -> Callable[..., Sequence[Value]]:
    return lambda *operands: replay(without_effects(body), operands)


def branch(condition: Value, *arms: Arm) -> Sequence[Value]:
    """Bind a Branch between two arms, which may use the values of enclosing graphs."""
    free = list(dict.fromkeys(value for builder, results in arms for value in builder.free_values(results)))
    return bind(Branch(*(builder.finish(free, results) for builder, results in arms)), [condition, *free])


@dataclass(frozen=True)
class Loop(ControlFlow):
    """A while loop: applies `body` as long as its first operand is true.

    The body's results replace the leading, loop-carried operands. The others are loop-invariant.
    """

    body: Graph
    rows: Graph | None = None
    tables: tuple[int, ...] = ()
    """The operands of which the body gets only the window that `rows` computes."""

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return operands[: len(self.body.outputs)]

    def interpret(self, run: RunGraph, *operands: Any) -> Sequence[Any]:
        return _run_trips(self, run, operands, lambda trip: None)

    def pull_back(self, backward: Backward) -> Cotangents:
        count = len(self.body.outputs)
        initial, fixed = backward.inputs[:count], backward.inputs[count:]
        wanted = [*(value.dtype != BOOL for value in initial), *backward.wanted[count:]]
        arriving = [*backward.cotangents, *[None] * len(fixed)]
        # Each iteration may carry a cotangent to one more operand, so trace to a fixed point.
        reached = [index for index, term in enumerate(arriving) if term is not None]
        while True:
            with Builder() as builder:
                operands = [builder.input(value.type) for value in self.body.inputs]
                later = {index: builder.input(operands[index].type) for index in reached}
                found = backward.through(
                    _recomputed(self.body), operands, list(map(later.get, range(count))), wanted
                )
                earlier = or_zeros([found[index] for index in reached], list(later.values()))
                sums = [
                    term + later[index] if index >= count else term
                    for index, term in zip(reached, earlier, strict=True)
                ]
            if not (
                more := [index for index, term in enumerate(found) if term is not None and index not in later]
            ):
                break
            reached += more
        free = builder.free_values(sums)
        step = builder.finish([*operands, *free, *later.values()], sums)
        start = or_zeros(
            [arriving[index] for index in reached], [backward.inputs[index] for index in reached]
        )
        gradient = LoopGradient(without_effects(self.body), step, tuple(reached), self.rows, self.tables)
        results = bind(gradient, [*backward.inputs, *free, *start])
        return list(map(dict(zip(reached, results, strict=True)).get, range(len(backward.inputs))))


def _run_trips(
    loop: "Loop | LoopGradient", run: RunGraph, operands: Sequence[Any], save: Callable[[Any], None]
) -> list[Any]:
    """Run a loop to its end. `save` gets each trip's windows and the body's operands."""
    places = range(len(loop.body.outputs))
    state = RowWindows.writable(loop.tables, places, operands[: len(places)]) + list(operands[len(places) :])
    while state[0]:
        windows = RowWindows.of_trip(loop.rows, loop.tables, state, run)
        seen = windows.read(range(len(state)), state)
        save((windows, seen))
        state[: len(places)] = windows.write(places, state[: len(places)], run(loop.body, seen))
    return state[: len(places)]


def loop(
    builder: Builder, inputs: Sequence[Value], results: Sequence[Value], initial: Sequence[Value]
) -> Sequence[Value]:
    """Bind a Loop whose body `builder` recorded, from `inputs` and the values of enclosing graphs."""
    free = builder.free_values(results)
    whole = builder.finish([*inputs, *free], results)
    body, rows, layouts = with_row_windows(_indexing_outside_branches(whole)) or (whole, None, {})
    operands = [*initial, *free]
    for place, layout in layouts.items():
        operands[place] = layout.applied(operands[place])
    outputs = bind(Loop(body, rows, tuple(layouts)), operands)
    return [
        layouts[place].undone(value) if place in layouts else value for place, value in enumerate(outputs)
    ]


def _indexing_outside_branches(graph: Graph) -> Graph:
    """An equivalent graph, whose branches get only the rows that they index."""
    if not any(isinstance(node.primitive, Branch) for node in graph.nodes):
        return graph
    with Builder() as builder:
        values = {value: builder.input(value.type) for value in graph.inputs}
        for node in graph.nodes:
            with attributed_to(node.attribution):
                results = _bind_on_windows(node.primitive, [values[value] for value in node.inputs])
            values.update(zip(node.outputs, results, strict=True))
        return builder.finish(*([values[value] for value in end] for end in (graph.inputs, graph.outputs)))


def _bind_on_windows(primitive: Primitive, operands: Sequence[Value]) -> Sequence[Value]:
    if not isinstance(primitive, Branch):
        return bind(primitive, operands)
    arms = list(map(_indexing_outside_branches, (primitive.then, primitive.otherwise)))
    return branch_on_windows(arms, operands[1:], lambda arms, own: bind(Branch(*arms), [operands[0], *own]))


def _repeat(body: Callable[..., Sequence[Value]], *initial: Value) -> Sequence[Value]:
    with Builder() as builder:
        inputs = [builder.input(value.type) for value in initial]
        results = body(*inputs[1:])
    return loop(builder, inputs, results, initial)[1:]


@dataclass(frozen=True)
class LoopGradient(ControlFlow):
    """A Loop's backward pass, in time linear in the trip count.

    Its operands are the Loop's, whatever else `step` uses, and last the cotangents. It reruns the loop and saves each
    iteration's state, then applies `step`, the VJP of one iteration, to those states in reverse.
    """

    body: Graph
    step: Graph
    reached: tuple[int, ...]
    """For each cotangent, the place of its operand."""
    rows: Graph | None
    tables: tuple[int, ...]

    def _groups(self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T], list[T]]:
        """The operands in four groups: loop-carried, loop-invariant, those only for `step`, and cotangents."""
        edges = 0, len(self.body.outputs), len(self.body.inputs), len(operands) - len(self.step.outputs), None
        carried, fixed, extra, cotangents = (list(operands[a:b]) for a, b in itertools.pairwise(edges))
        return carried, fixed, extra, cotangents

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return operands[len(operands) - len(self.step.outputs) :]

    def interpret(self, run: RunGraph, *operands: Any) -> Sequence[Any]:
        carried, fixed, extra, cotangents = self._groups(operands)
        saved: list[tuple[RowWindows, list[Any]]] = []
        _run_trips(self, run, [*carried, *fixed], saved.append)
        cotangents = RowWindows.writable(self.tables, self.reached, cotangents)
        while saved:
            windows, seen = saved.pop()
            earlier = run(self.step, [*seen, *extra, *windows.read(self.reached, cotangents)])
            cotangents = windows.write(self.reached, cotangents, earlier)
        return cotangents

    def pull_back(self, backward: Backward) -> Cotangents:
        return backward.through(self._by_recomputing, backward.inputs, backward.cotangents, backward.wanted)

    def _by_recomputing(self, *operands: Value) -> Sequence[Value]:
        """An equivalent made of plain Loops, which is differentiable but quadratic in the trip count."""
        initial, fixed, extra, cotangents = self._groups(operands)

        def trip(carried: Sequence[Value]) -> tuple[RowWindows, list[Value]]:
            state = [*carried, *fixed]
            windows = RowWindows.of_trip(self.rows, self.tables, state, replay)
            return windows, windows.read(range(len(state)), state)

        def forward(carried: Sequence[Value]) -> list[Value]:
            windows, seen = trip(carried)
            return windows.write(range(len(carried)), carried, replay(self.body, seen))

        def count(trips: Value, *carried: Value) -> Sequence[Value]:
            following = forward(carried)
            return [following[0], trips + 1, *following]

        def advance(left: Value, *carried: Value) -> Sequence[Value]:
            return [left > 1, left - 1, *forward(carried)]

        def retreat(left: Value, *later: Value) -> Sequence[Value]:
            _, *carried = _repeat(advance, left > 1, left - 1, *initial)
            windows, seen = trip(carried)
            earlier = _recomputed(self.step)(*seen, *extra, *windows.read(self.reached, later))
            return [left > 1, left - 1, *windows.write(self.reached, later, earlier)]

        trips, *_ = _repeat(count, initial[0], constant(0, INT64), *initial)
        return _repeat(retreat, trips > 0, trips, *cotangents)[1:]
