"""The layout that a plan of the search is nearest to, and whether the plan follows it."""

from collections import Counter
from collections.abc import Sequence
from typing import get_args

from ...ir.primitives.markers import ShardingConstraint
from ...sharding.layout import ZERO_STAGES, Axis
from ...sharding.strategies import Strategy
from .cost_graph import DecisionVariable
from .cost_tables import CostTables
from .mesh_layout import SHARDED_BY_ZERO, MeshLayout

Choices = Counter[tuple[DecisionVariable, Strategy]]


def classify(tables: CostTables, searched: MeshLayout, chosen: Sequence[Strategy]) -> tuple[MeshLayout, bool]:
    """`searched` with what it left open read off the `chosen` strategies, and whether those keep all its rules."""
    if searched.zero is not None and not any(map(_is_dictated, tables.costs.kinds)):
        return searched, True
    choices = Counter(zip(tables.costs.decisions, chosen, strict=True))
    axes = searched.axes or tuple(_role(axis, choices) for axis in range(len(searched.mesh.shape)))

    def is_allowed(layout: MeshLayout, decision: DecisionVariable, strategy: Strategy) -> bool:
        if decision.given:  # The search could shard a vector either way.
            return decision.types[0].ndim < 2 or not _axes_held_otherwise(layout, decision, strategy)
        options = tables.options_in(layout, decision)
        if strategy not in options.strategies:
            return False
        index = options.strategies.index(strategy)
        is_overruled = _is_dictated(decision) and not layout.allows(
            decision.space, decision.role, options.assignments[index]
        )
        return not (is_overruled or tables.penalty(layout, decision, options)[index])

    def is_followed(layout: MeshLayout) -> bool:
        return all(is_allowed(layout, *choice) for choice in choices)

    def distance(layout: MeshLayout) -> int:
        return sum(
            count * decision.types[0].nbytes * _axes_held_otherwise(layout, decision, strategy)
            for (decision, strategy), count in choices.items()
            if decision.role.holding
        )

    if searched.zero is not None and is_followed(searched):
        return searched, True
    nearest = min((MeshLayout(searched.mesh, axes, zero) for zero in ZERO_STAGES), key=distance)
    return nearest, is_followed(nearest)


def _is_dictated(decision: DecisionVariable) -> bool:
    """Whether a constraint or an earlier graph has a say in it, to which the layout's rules give way."""
    if decision.node and isinstance(decision.node.primitive, ShardingConstraint):
        return False  # It only hands an operand to the op that it constrains.
    return bool(decision.given and decision.role.holding) or any(
        factor.slices for factor in decision.space.factors
    )


def _role(axis: int, choices: Choices) -> Axis:
    """What the mesh axis shards in most matmuls with a weight, by their size."""
    votes: Counter[Axis] = Counter()
    for (decision, strategy), count in choices.items():
        if not (roles := decision.role).weight:
            continue
        along = [(index, sharding.dimension(axis)) for index, sharding in enumerate(strategy.inputs)]
        for name, factors in zip(
            get_args(Axis), (roles.batch, roles.experts, roles.sequence, roles.weight), strict=True
        ):
            if any(
                at is not None and at == factor.dimensions[index] for factor in factors for index, at in along
            ):
                votes[name] += count * sum(whole.size for whole in decision.types)
    shards_experts = votes.pop("expert", 0)
    votes["data"] += 0  # An axis that shards no such matmul replicates the model.
    ((name, _),) = votes.most_common(1)
    return "expert" if name == "data" and shards_experts else name


def _axes_held_otherwise(layout: MeshLayout, decision: DecisionVariable, strategy: Strategy) -> int:
    """How many axes shard state or a gradient that the stage of ZeRO replicates, or the reverse."""
    if not (holding := decision.role.holding):
        return 0
    is_sharded = holding in SHARDED_BY_ZERO[layout.zero or 0]
    axes = layout.replica_axes(decision.role)
    return sum((strategy.inputs[0].dimension(axis) is not None) != is_sharded for axis in axes)
