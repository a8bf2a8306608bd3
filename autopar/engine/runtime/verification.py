"""Checking a sharded step against the unsharded graph, which each rank computes with the reference kernels.

Sharding changes the order of sums, and a step can magnify that: Adam turns a gradient that is only rounding error into
a full step. So the reference runs twice, the second time with its sums in float64, and with a perturbation, a little
above the rounding error, of each result that may round differently. A tensor's tolerance is a multiple of the effect
that this has on it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ..backend.base import DeviceArray, Executable
from ..distributed.world import join
from ..ir.graph import Graph, Node, Value
from ..ir.primitives.composite import Composite
from ..ir.primitives.elementwise import Cast, Elementwise
from ..ir.primitives.reduction import Reduce
from ..ir.types import FLOAT32, is_float, region_slices
from ..passes.loop_phases import unrolled
from ..sharding.sharding import Sharding
from .compiled_step import CompiledStep
from .placements import Placement
from .shards import place

_PERTURBATION = 8
"""In units in the last place (ULPs)."""

_TOLERANCE = 16
"""The tolerance, as a multiple of the perturbation's effect."""

_EXACT = {
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "sqrt"),
    *("maximum", "minimum", "select", "negative", "absolute", "sign", "floor", "rint"),
}
"""The exactly rounded functions. For any other, a generated kernel may use another approximation than NumPy."""


class Difference(NamedTuple):
    """One tensor's error and tolerance, relative to its largest element."""

    found: float
    allowed: float

    @property
    def is_rounding(self) -> bool:
        return self.found <= self.allowed


class VerifyResult(NamedTuple):
    results: list[Difference]
    """One for each output, and then for each update."""
    first_divergence: tuple[Node, Difference] | None
    """The first node that diverges, if some result differs by more than rounding. Unknown with micro-batches."""


def verify(step: CompiledStep, inputs: Sequence[DeviceArray]) -> VerifyResult:
    """Verify one step on this rank's input shards. The state is unchanged, and all ranks get the same findings."""
    backend, is_staged = step.backend, step.plan.stage_count > 1
    graph = unrolled(step.graph if is_staged else step.stage_plan.graph)
    state = [place(*pair, backend).array for pair in zip(step.captured.variables, step.state, strict=True)]
    ranks = step.plan.devices

    def on_host(arrays: Sequence[DeviceArray], values: Sequence[Value]) -> list[np.ndarray]:
        return [backend.to_host(array, value.dtype) for array, value in zip(arrays, values, strict=True)]

    def state_copy() -> list[DeviceArray]:
        return [backend.from_host(array.copy()) for array in on_host(state, graph.state)]

    operands = on_host([*inputs, *state], (*graph.inputs, *graph.state))
    whole = list(map(Placement.gathered, (*step.inputs, *step.state), operands))
    updated = state_copy()
    arrays = on_host([*step.run(inputs, updated), *updated], (*graph.outputs, *graph.updates))
    ends, placements = (*graph.outputs, *graph.updates), (*step.outputs, *step.state)
    shards = [
        (value, region_slices(own.mine), array)
        for value, own, array in zip(ends, placements, arrays, strict=True)
    ]
    results = _compare(graph, whole, shards, ranks)
    if all(difference.is_rounding for difference in results) or graph is not step.stage_plan.graph:
        return VerifyResult(results, None)

    values = tuple(graph.producers)
    arrays = on_host(_with_outputs(step, values).run(inputs, state_copy()), values)
    differences = _compare(
        graph, whole, [(value, (), array) for value, array in zip(values, arrays, strict=True)], ranks
    )
    diverged = (
        pair for pair in zip(graph.producers.values(), differences, strict=True) if not pair[1].is_rounding
    )
    return VerifyResult(results, next(diverged, None))


def _with_outputs(step: CompiledStep, values: tuple[Value, ...]) -> Executable:
    """An executable of the step's plan whose outputs are `values`, replicated."""
    plan = step.stage_plan.as_fed
    shardings = tuple(Sharding.replicated(plan.mesh, value.ndim) for value in values)
    plan = replace(plan, graph=replace(plan.graph, outputs=values), output_shardings=shardings)
    return step.backend.load(step.backend.lower(plan, step.rank))


def _compare(
    graph: Graph,
    operands: Sequence[np.ndarray],
    shards: Sequence[tuple[Value, tuple[slice, ...], np.ndarray]],
    ranks: int,
) -> list[Difference]:
    """For each value, the largest difference of any rank's shard of it."""
    indices: dict[Value, list[int]] = {}
    for index, (value, *_) in enumerate(shards):
        indices.setdefault(value, []).append(index)
    own = [(0.0, 0.0)] * len(shards)
    for value, exact, perturbed in _references(graph, operands):
        for index in indices.get(value, ()):
            _, region, array = shards[index]
            size = _distance(np.where(np.isfinite(exact), exact, 0), np.zeros(())) or 1.0
            allowed = _TOLERANCE * (_distance(exact, perturbed) / size + _epsilon(value.dtype) / 2)
            own[index] = _distance(array, exact[region]) / size, allowed
    everyones = join().all_gather_object("began to verify a step", own) if ranks > 1 else [own]
    return [Difference(*max(pairs)) for pairs in zip(*everyones, strict=True)]


def _references(
    graph: Graph, operands: Sequence[np.ndarray]
) -> Iterator[tuple[Value, np.ndarray, np.ndarray]]:
    """Each value with its reference and its perturbed reference. Each is freed after its last use."""
    noise = np.random.default_rng(0)
    last_use = {value: node for node in graph.nodes for value in node.inputs}
    known = {
        value: (array, array) for value, array in zip((*graph.inputs, *graph.state), operands, strict=True)
    }
    yield from ((value, *pair) for value, pair in known.items())
    for node in (node for node in graph.nodes if node.outputs):  # so nothing is printed again
        plain, moved = ([known[value][which] for value in node.inputs] for which in (0, 1))
        if _sums(node):  # NumPy's own error grows with the number of terms, and with how they cancel.
            moved = [array.astype(np.float64) if array.dtype == FLOAT32 else array for array in moved]
        both = node.primitive.results(*plain), node.primitive.results(*moved)
        for value, exact, perturbed in zip(node.outputs, *both, strict=True):
            if (
                isinstance(node.primitive, Reduce)
                and node.primitive.combine == "sum"
                and value.dtype == FLOAT32
            ):
                # Both references add in float64. A float32 total is rounded at the size of terms that later cancel.
                perturbed = perturbed + node.primitive.evaluate(np.abs(moved[0])) * _epsilon(FLOAT32) / 4
            if is_float(value.dtype) and (most := _perturbation(node, value.dtype)):
                share = noise.uniform(-most, most, value.shape)
                share = (share + np.copysign(most, share)) / 2  # never near zero, even for a scalar
                perturbed = np.asarray(perturbed * (1 + share), value.dtype)
            known[value] = exact, perturbed
            yield value, exact, perturbed
        for value in (*node.inputs, *node.outputs):
            if last_use.get(value, node) is node:
                known.pop(value, None)


def _perturbation(node: Node, dtype: np.dtype) -> float:
    """The relative perturbation of a result. Those that every kernel rounds alike get none: they may be compared."""
    primitive = node.primitive
    if isinstance(primitive, Cast):
        # The last place of a 16-bit number is uncertain, but a smaller change is lost until it is upcast.
        source = node.inputs[0].dtype
        return _epsilon(source) / 2 if source.itemsize == 2 < dtype.itemsize else 0.0
    is_series = isinstance(primitive, Elementwise) and primitive.function not in _EXACT
    if is_series or primitive.bodies or isinstance(primitive, Composite) or _sums(node):
        # Sums of 16-bit numbers are made in float32, so their order changes a result by one unit at most.
        return _epsilon(dtype) * (_PERTURBATION if dtype.itemsize > 2 else 1 / 2)
    return 0.0


def _sums(node: Node) -> bool:
    """Whether the node is a sum or product over some factor, whose order may vary."""
    if node.primitive.bodies or isinstance(node.primitive, Composite):
        return False
    rule = node.primitive.factors(*node.input_types)
    summed = {factor for operand in rule.inputs for factor in operand} - {None, *rule.outputs[0]}
    return bool(summed) and rule.combine in ("sum", "prod")


def _epsilon(dtype: np.dtype) -> float:
    return float(ml_dtypes.finfo(dtype).eps) if is_float(dtype) else 0.0


def _distance(a: np.ndarray, b: np.ndarray) -> float:
    """The largest absolute difference. Matching NaNs and infinities count as 0, and mismatched ones as infinite."""
    with np.errstate(invalid="ignore"):
        gaps = np.abs(a.astype(np.float64) - b.astype(np.float64))
    is_alike = (a == b) | ((a != a) & (b != b))
    return float(np.where(is_alike, 0, np.where(np.isnan(gaps), np.inf, gaps)).max(initial=0))
