"""The plans that experts make by hand: each is the search, with what the mesh axes may do restricted."""

from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from ...ir.graph import Graph, Node, Value
from ...ir.primitives.contraction import Contract
from ...ir.primitives.windows import Convolution
from ...ir.uses import Pass
from ...sharding.sharding import Mesh
from ...sharding.strategies import AxisAssignment, AxisUse, OpFactor, StrategySpace, StrategySpaces
from ..cost.micro_batches import SOURCES, batch_dimensions

STRATEGIES = (
    "auto",
    "data_parallel",
    "zero1",
    "zero2",
    "zero3",
    "megatron",
    "megatron_data_parallel",
    "megatron_zero1",
    "megatron_zero2",
    "megatron_zero3",
)
ALIASES = {"fully_sharded": "zero3", "tensor_parallel": "megatron"}
STRATEGY_NAMES = (*STRATEGIES, *ALIASES)
"""All that a user may write."""


class StrategyError(ValueError):
    """A hand-made plan that can't apply to this graph, or to so many devices."""


class Holding(Enum):
    """What a held value is."""

    PARAMETER = auto()
    OPTIMIZER_STATE = auto()
    WEIGHT = auto()
    """A Parameter as its readers share it, or something made of Parameters alone, such as a cast of one."""
    GRADIENT = auto()


class AxisRole(NamedTuple):
    """All that the hand-made plans need to know of a node or a held value."""

    batch: tuple[OpFactor, ...] = ()
    """Its loops that run over the batch."""
    weight: tuple[OpFactor, ...] = ()
    """For a product with a weight, the loops that run over the weight."""
    holding: Holding | None = None


class AxisRoles:
    """The batch is the first dimension of the inputs, and a weight is what the passes make of state alone."""

    def __init__(self, graph: Graph, spaces: StrategySpaces, in_pass: Mapping[Node, Pass]) -> None:
        self._batch = spaces.tied_to(batch_dimensions(graph))
        self._batched = {value for value, _ in self._batch}
        self._in_pass = in_pass
        from_inputs, self._weights = set(graph.inputs), set(graph.state)
        self._gradients: set[Value] = set()
        self._parameters: set[Value] = set()
        for node in graph.nodes:
            if in_pass[node] is Pass.BACKWARD:
                self._gradients.update(node.outputs)
            if in_pass[node] is Pass.FORWARD:
                self._parameters.update(node.inputs)
            if isinstance(node.primitive, SOURCES) or not from_inputs.isdisjoint(node.inputs):
                from_inputs.update(node.outputs)
            elif in_pass[node] is not Pass.UPDATE and not self._weights.isdisjoint(node.inputs):
                self._weights.update(value for value in node.outputs if value not in self._batched)
        self._weights -= set(graph.state) - self._parameters

    def of_node(self, node: Node, space: StrategySpace) -> AxisRole:
        weight: tuple[OpFactor, ...] = ()
        if isinstance(node.primitive, Contract | Convolution) and self._in_pass[node] is not Pass.UPDATE:
            places = [place for place, value in enumerate(node.inputs) if value in self._weights]
            weight = tuple(
                loop for loop in space.loops if any(loop.dimensions[place] is not None for place in places)
            )
        return AxisRole(self._batch_loops(node.inputs + node.outputs, space), weight)

    def of_state(self, value: Value) -> AxisRole:
        holding = Holding.PARAMETER if value in self._parameters else Holding.OPTIMIZER_STATE
        return AxisRole(holding=holding)

    def of_stop(self, value: Value, space: StrategySpace, last_read: Pass | None) -> AxisRole:
        """`last_read` is the last pass for which the value waits here, if it waits."""
        batch, holding = self._batch_loops((value,), space), None
        if value in self._weights and last_read is not None:
            holding = Holding.WEIGHT
        elif value in self._gradients and last_read is Pass.UPDATE and not batch:
            holding = Holding.GRADIENT
        return AxisRole(batch, holding=holding)

    def _batch_loops(self, values: tuple[Value, ...], space: StrategySpace) -> tuple[OpFactor, ...]:
        if self._batched.isdisjoint(values):
            return ()
        return tuple(
            loop
            for loop in space.loops
            if not self._batch.isdisjoint(zip(values, loop.dimensions, strict=True))
        )


_SHARDED = {
    "data_parallel": set(),
    "zero1": {Holding.OPTIMIZER_STATE},
    "zero2": {Holding.OPTIMIZER_STATE, Holding.GRADIENT},
    "zero3": set(Holding),
}
"""What each way of splitting the batch keeps cut. It keeps the rest whole."""


class Preset:
    """A strategy's name, as a rule for what each mesh axis may do. A hybrid splits the batch on the first axis."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._by_tensor = name.startswith("megatron")
        self._by_batch = name.removeprefix("megatron").lstrip("_")

    def meshes(self, candidates: Sequence[Mesh], roles: Collection[AxisRole]) -> list[Mesh]:
        """Those of the `candidates` that suit it."""
        is_hybrid = self._by_tensor and self._by_batch
        found = [mesh for mesh in candidates if len(mesh.shape) > 1] if is_hybrid else list(candidates[:1])
        if self._by_batch and not any(role.batch for role in roles):
            reason = "it splits the batch, but no input has more than one row"
        elif self._by_tensor and not any(role.weight for role in roles):
            reason = "it splits products with a Parameter, but the graph has none"
        elif not found:
            reason = f"it needs a mesh of two axes, and there is none of these {candidates[0].size} devices"
        else:
            return found
        raise StrategyError(f"the strategy {self.name!r} can't apply: {reason}")

    def allowed(
        self, space: StrategySpace, role: AxisRole, assignments: Sequence[AxisAssignment]
    ) -> list[bool]:
        """A rule that would leave no deal, as where the user has pinned another, gives way."""
        kept, axes = [True] * len(assignments), len(assignments[0])
        for axis in range(axes):
            tasks = [assignment[axis] for assignment in assignments]
            allows = {task: self._allows(space, role, axis, task) for task in set(tasks)}
            narrowed = [keep and allows[task] for keep, task in zip(kept, tasks, strict=True)]
            kept = narrowed if any(narrowed) else kept
        return kept

    def nearest(self, space: StrategySpace, role: AxisRole, assignment: AxisAssignment) -> AxisAssignment:
        """The deal, with each task that the rule forbids replaced by one that it allows, pins permitting."""
        return tuple(
            task
            if task in space.pinned
            else next(
                (other for other in (task, *space.tasks) if self._allows(space, role, axis, other)), task
            )
            for axis, task in enumerate(assignment)
        )

    def _allows(self, space: StrategySpace, role: AxisRole, axis: int, task: AxisUse) -> bool:
        by_batch = self._by_batch and not (self._by_tensor and axis)
        return (self._splits_batch if by_batch else self._splits_weights)(space, role, task)

    def _splits_batch(self, space: StrategySpace, role: AxisRole, task: AxisUse) -> bool:
        if role.batch:
            return task in role.batch
        sharded, dims = _SHARDED[self._by_batch], isinstance(task, OpFactor)
        if role.holding in sharded:
            return dims or (
                self._by_tensor and len(space.loops) < 2
            )  # the other axis may have a vector's one loop
        return not dims or (bool(sharded) and role.holding is None)

    def _splits_weights(self, space: StrategySpace, role: AxisRole, task: AxisUse) -> bool:
        if role.weight:
            return task in role.weight
        if role.holding and len(space.loops) > 1:
            return isinstance(task, OpFactor)
        return task not in role.batch
