"""A layout on a mesh: a role for each axis, which narrows what the axis may do at each variable of the search.

The data axis shards the batch, and the context axis the sequence. The tensor axis shards every matmul's weight
(Shoeybi et al., "Megatron-LM", 2019), and the sequence between the matmuls (Korthikanti et al., 2022). The expert axis
shards the batch too, and the experts. The stage of ZeRO (Rajbhandari et al., 2020) says which state is sharded over
the axes that would replicate it. The search settles the rest, such as which matmuls are split by columns.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ...ir.graph import Node
from ...sharding.layout import Axis
from ...sharding.pairs import paired_axes
from ...sharding.sharding import Mesh
from ...sharding.strategies import (
    AxisAssignment,
    AxisUse,
    OpFactor,
    PassPartial,
    Strategy,
    StrategySpace,
    constrained_assignments,
)
from .factor_roles import FactorRoles, Holding, Kind

SHARDED_BY_ZERO: tuple[set[Holding], ...] = (
    set(),
    {Holding.OPTIMIZER_STATE},
    {Holding.OPTIMIZER_STATE, Holding.GRADIENT},
    set(Holding),
)
"""What each stage keeps sharded. It keeps the rest replicated."""

_CONSTRAINED_ASSIGNMENTS = 24
"""The most ways tried of giving mesh axes to an op's sharding constraint."""


class MeshLayout(NamedTuple):
    """A part of the search space. Without `axes` it is all the plans on the mesh."""

    mesh: Mesh
    axes: tuple[Axis, ...] = ()
    zero: int | None = None
    """None lets each tensor have its own stage."""

    def assignments(self, space: StrategySpace, roles: FactorRoles) -> tuple[AxisAssignment, ...]:
        """Those that the axes' roles allow. A rule gives way to a user's constraint."""
        allowed = {name: _allowed(name, space, roles) for name in self.axes}
        # Axes that act as one, as those that replicate a weight do, keep the tables as small as for two axes.
        groups = [name if name == "tensor" or _own_factors(name, roles) else "" for name in self.axes]

        def agreement(fixed: AxisAssignment) -> int:
            return sum(use in allowed[name] for name, use in zip(self.axes, fixed, strict=True) if use)

        every = constrained_assignments(space.constrained, self.mesh.shape)
        starts = list(itertools.islice(every, _CONSTRAINED_ASSIGNMENTS))
        best, found = max(map(agreement, starts)), list[AxisAssignment]()
        for fixed in (each for each in starts if agreement(each) == best):
            free = {
                group: [use for use in allowed[name] if use in space.axis_uses] or space.axis_uses
                for group, name, use in zip(groups, self.axes, fixed, strict=True)
                if use is None
            }
            for uses in itertools.product(*free.values()):
                chosen = dict(zip(free, uses, strict=True))
                found.append(tuple(use or chosen[group] for group, use in zip(groups, fixed, strict=True)))
        return tuple(found)

    def allows(self, space: StrategySpace, roles: FactorRoles, assignment: AxisAssignment) -> bool:
        return all(
            use in _allowed(name, space, roles) for name, use in zip(self.axes, assignment, strict=True)
        )

    def replica_axes(self, roles: FactorRoles) -> list[int]:
        """The axes over which ZeRO may shard a variable."""
        if roles.batch or roles.sequence:
            return []
        return [
            axis for axis, name in enumerate(self.axes) if name != "tensor" and not _own_factors(name, roles)
        ]

    def follows_experts(self, node: Node, strategies: Sequence[Strategy]) -> list[bool]:
        """Whether each strategy of a mixture of experts sends the tokens along just the expert axes."""
        own = {axis for axis, name in enumerate(self.axes) if name == "expert"}
        return _best([len(own.symmetric_difference(paired_axes(node, each))) for each in strategies])

    def follows_zero(
        self, space: StrategySpace, roles: FactorRoles, assignments: Sequence[AxisAssignment]
    ) -> list[bool]:
        """Whether the stage of ZeRO allows each assignment. If it would allow none, it gives way."""
        is_sum = roles.kind is Kind.ACCUMULATOR
        if self.zero is None or (self.zero and not (roles.holding or is_sum)):
            return [True] * len(assignments)
        is_sharded = (Holding.GRADIENT if is_sum else roles.holding) in SHARDED_BY_ZERO[self.zero]
        # Below ZeRO-2 each rank adds up its own gradients, and they are reduced once, after the last micro-batch.
        # ZeRO-1 then scatters them, even where an all-reduce would hide better.
        stays_partial = is_sum or (self.zero == 1 and roles.holding is Holding.GRADIENT)
        wanted = OpFactor if is_sharded else PassPartial if stays_partial else PassPartial | None
        # The tensor axis may have taken a vector's only factor.
        is_optional = is_sharded and "tensor" in self.axes and len(space.factors) < 2
        axes = [] if is_optional else self.replica_axes(roles)
        return _best([sum(not isinstance(each[axis], wanted) for axis in axes) for each in assignments])


def _best(misses: list[int]) -> list[bool]:
    fewest = min(misses)
    return [count == fewest for count in misses]


def _own_factors(name: Axis, roles: FactorRoles) -> tuple[OpFactor, ...]:
    """The factors that a data, expert or context axis is there to shard."""
    return {"data": roles.batch, "expert": roles.batch or roles.experts, "context": roles.sequence}[name]


def _allowed(name: Axis, space: StrategySpace, roles: FactorRoles) -> Sequence[AxisUse]:
    taken = roles.batch + roles.sequence + roles.experts + roles.width
    features = [factor for factor in space.factors if factor not in taken and factor.size > 1]
    if name == "tensor":
        return _by_tensor(space, roles, features)
    if not (own := _own_factors(name, roles)):
        return [use for use in space.axis_uses if use not in roles.experts]
    if name == "context" and roles.kind is Kind.ATTENTION:
        return [*own, *features]  # Sharding the heads instead is Ulysses (Jacobs et al., 2023).
    return [*own, None] if roles.kind is Kind.CONSTANT else own


def _by_tensor(space: StrategySpace, roles: FactorRoles, features: list[OpFactor]) -> Sequence[AxisUse]:
    if roles.weight:
        return [factor for factor in roles.weight if factor in features] or roles.sequence or roles.weight
    if roles.sequence and roles.kind in (Kind.MATMUL, Kind.ATTENTION):
        return features or roles.sequence
    if roles.holding and len(space.factors) > 1 and features:
        return [*features, *roles.sequence]
    must_shard = roles.sequence and (features or roles.width) and roles.kind is Kind.ACTIVATION
    return [*[None] * (not must_shard), *roles.sequence, *features, *space.linear]
