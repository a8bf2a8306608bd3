"""The layout that a plan of the search is nearest to, and whether the plan follows it."""

from collections import Counter
from collections.abc import Sequence
from typing import get_args

from ...sharding.layout import ZERO_STAGES, Axis
from ...sharding.strategies import Strategy
from .cost_graph import DecisionVariable
from .cost_tables import CostTables
from .mesh_layout import SHARDED_BY_ZERO, MeshLayout

Choices = Counter[tuple[DecisionVariable, Strategy]]


def classify(tables: CostTables, searched: MeshLayout, chosen: Sequence[Strategy]) -> tuple[MeshLayout, bool]:
    """`searched` with what it left open read off the `chosen` strategies, and whether those keep all its rules."""
    if searched.axes and searched.zero is not None:
        return searched, True
    choices = Counter(zip(tables.costs.decisions, chosen, strict=True))
    axes = searched.axes or tuple(_role(axis, choices) for axis in range(len(searched.mesh.shape)))
    layout = min(
        (MeshLayout(searched.mesh, axes, zero) for zero in ZERO_STAGES),
        key=lambda each: _bytes_held_otherwise(each, choices),
    )

    def is_allowed(decision: DecisionVariable, strategy: Strategy) -> bool:
        options = tables.options_in(layout, decision)
        penalties = tables.penalty(layout, decision, options)
        return strategy in options.strategies and not penalties[options.strategies.index(strategy)]

    return layout, all(is_allowed(*choice) for choice in choices)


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
    name = max(votes, key=votes.__getitem__, default="data")
    return "expert" if name == "data" and shards_experts else name


def _bytes_held_otherwise(layout: MeshLayout, choices: Choices) -> int:
    """The bytes of state and gradients that are sharded where the stage of ZeRO replicates them, or the reverse."""
    sharded = SHARDED_BY_ZERO[layout.zero or 0]
    return sum(
        count * decision.types[0].nbytes
        for (decision, strategy), count in choices.items()
        if decision.role.holding
        for axis in layout.replica_axes(decision.role)
        if (strategy.inputs[0].dimension(axis) is not None) != (decision.role.holding in sharded)
    )
