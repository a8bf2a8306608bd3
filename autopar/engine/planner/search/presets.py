"""Presets: the standard parallel strategies, each as the search with restrictions on what the mesh axes may do.

`zero1` to `zero3` are the stages of ZeRO (Rajbhandari et al., "ZeRO", 2020), of which the third is FSDP. `megatron`
is tensor parallelism (Shoeybi et al., "Megatron-LM", 2019); the search picks column or row for each matmul.
"""

from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from ...ir.graph import Graph, Node, Value
from ...ir.masters import masters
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
"""Every name that a user may write."""


class StrategyError(ValueError):
    """A preset can't apply to this graph, or to this number of devices."""


class Holding(Enum):
    """The kind of a held value, by which the ZeRO stages differ."""

    PARAMETER = auto()
    OPTIMIZER_STATE = auto()
    WEIGHT = auto()
    """A Parameter as its consumers share it, or a value derived from Parameters alone, such as a cast of one."""
    GRADIENT = auto()


class AxisRole(NamedTuple):
    """All that the presets need to know of a node or a held value."""

    batch: tuple[OpFactor, ...] = ()
    """The factors that run over the batch."""
    weight: tuple[OpFactor, ...] = ()
    """For a matmul with a weight, the factors that run over the weight."""
    holding: Holding | None = None


class AxisRoles:
    """The AxisRoles of a graph. The batch is the inputs' first dimension, and a weight derives from state alone."""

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
        self._parameters -= masters(graph)
        self._weights -= set(graph.state) - self._parameters

    def of_node(self, node: Node, space: StrategySpace) -> AxisRole:
        weight: tuple[OpFactor, ...] = ()
        if isinstance(node.primitive, Contract | Convolution) and self._in_pass[node] is not Pass.UPDATE:
            indices = [index for index, value in enumerate(node.inputs) if value in self._weights]
            weight = tuple(
                factor
                for factor in space.factors
                if any(factor.dimensions[index] is not None for index in indices)
            )
        return AxisRole(self._batch_factors(node.inputs + node.outputs, space), weight)

    def of_state(self, value: Value) -> AxisRole:
        holding = Holding.PARAMETER if value in self._parameters else Holding.OPTIMIZER_STATE
        return AxisRole(holding=holding)

    def of_reshard_point(self, value: Value, space: StrategySpace, last_read: Pass | None) -> AxisRole:
        """The role of a reshard point. `last_read` is the last pass until which it holds the value, if it does."""
        batch, holding = self._batch_factors((value,), space), None
        if value in self._weights and last_read is not None:
            holding = Holding.WEIGHT
        elif value in self._gradients and last_read is Pass.UPDATE and not batch:
            holding = Holding.GRADIENT
        return AxisRole(batch, holding=holding)

    def _batch_factors(self, values: tuple[Value, ...], space: StrategySpace) -> tuple[OpFactor, ...]:
        if self._batched.isdisjoint(values):
            return ()
        return tuple(
            factor
            for factor in space.factors
            if not self._batch.isdisjoint(zip(values, factor.dimensions, strict=True))
        )


_SHARDED = {
    "data_parallel": set(),
    "zero1": {Holding.OPTIMIZER_STATE},
    "zero2": {Holding.OPTIMIZER_STATE, Holding.GRADIENT},
    "zero3": set(Holding),
}
"""What each data-parallel preset keeps sharded. It keeps the rest replicated."""


class Preset:
    """A named rule for what each mesh axis may do. A hybrid shards the batch on the first axis."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._by_tensor = name.startswith("megatron")
        self._by_batch = name.removeprefix("megatron").lstrip("_")

    def meshes(self, candidates: Sequence[Mesh], roles: Collection[AxisRole]) -> list[Mesh]:
        """The candidate meshes that suit the preset. Raises StrategyError."""
        is_hybrid = self._by_tensor and self._by_batch
        found = [mesh for mesh in candidates if len(mesh.shape) > 1] if is_hybrid else list(candidates[:1])
        if self._by_batch and not any(role.batch for role in roles):
            reason = "it shards the batch, but no input has more than one row"
        elif self._by_tensor and not any(role.weight for role in roles):
            reason = "it shards matmuls with a Parameter, but the graph has none"
        elif not found:
            reason = f"it needs a mesh of two axes, and there is none of these {candidates[0].size} devices"
        else:
            return found
        raise StrategyError(f"the strategy {self.name!r} can't apply: {reason}")

    def allowed(
        self, space: StrategySpace, role: AxisRole, assignments: Sequence[AxisAssignment]
    ) -> list[bool]:
        """Whether each assignment is allowed. A rule that would allow none, against a user's constraint, gives way."""
        kept, axes = [True] * len(assignments), len(assignments[0])
        for axis in range(axes):
            axis_uses = [assignment[axis] for assignment in assignments]
            allows = {axis_use: self._allows(space, role, axis, axis_use) for axis_use in set(axis_uses)}
            narrowed = [keep and allows[axis_use] for keep, axis_use in zip(kept, axis_uses, strict=True)]
            kept = narrowed if any(narrowed) else kept
        return kept

    def nearest(self, space: StrategySpace, role: AxisRole, assignment: AxisAssignment) -> AxisAssignment:
        """The assignment with each forbidden use of an axis replaced by an allowed one, constraints permitting."""
        return tuple(
            axis_use
            if axis_use in space.constrained
            else next(
                (other for other in (axis_use, *space.axis_uses) if self._allows(space, role, axis, other)),
                axis_use,
            )
            for axis, axis_use in enumerate(assignment)
        )

    def _allows(self, space: StrategySpace, role: AxisRole, axis: int, axis_use: AxisUse) -> bool:
        by_batch = self._by_batch and not (self._by_tensor and axis)
        return (self._shards_batch if by_batch else self._shards_weights)(space, role, axis_use)

    def _shards_batch(self, space: StrategySpace, role: AxisRole, axis_use: AxisUse) -> bool:
        if role.batch:
            return axis_use in role.batch
        sharded, is_sharded = _SHARDED[self._by_batch], isinstance(axis_use, OpFactor)
        if role.holding in sharded:
            return is_sharded or (
                self._by_tensor and len(space.factors) < 2
            )  # The other axis may have taken a vector's only factor.
        return not is_sharded or (bool(sharded) and role.holding is None)

    def _shards_weights(self, space: StrategySpace, role: AxisRole, axis_use: AxisUse) -> bool:
        if role.weight:
            return axis_use in role.weight
        if role.holding and len(space.factors) > 1:
            return isinstance(axis_use, OpFactor)
        return axis_use not in role.batch
