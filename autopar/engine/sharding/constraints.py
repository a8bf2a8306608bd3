"""The user's sharding constraints (`shard`), as a slice count, and maybe mesh axes, for each factor."""

import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..ir.graph import Graph, Node, Value
from ..ir.mesh import SubAxis
from ..ir.primitives.elementwise import Cast
from ..ir.primitives.markers import ShardingConstraint
from ..ir.primitives.pipeline import LoopInvariant
from ..ir.types import Shape
from .strategies import Dimension, OpFactor, StrategySpace


class ConstraintError(RuntimeError):
    """A user's sharding constraint that no plan for these devices can meet."""


class _Cut(NamedTuple):
    """What a constraint requires of one dimension."""

    slices: int
    sub_axes: tuple[SubAxis, ...]


def _cuts(constraint: ShardingConstraint) -> tuple[_Cut, ...]:
    named = constraint.sharding.sub_axes if constraint.sharding else [()] * len(constraint.slices)
    return tuple(map(_Cut, constraint.slices, named))


class _ConstrainedValue(NamedTuple):
    """A value whose sharding a constraint fixes."""

    constraint: ShardingConstraint
    shape: Shape
    """The shape of the operand that the user constrained."""
    cuts: tuple[_Cut | None, ...]
    """The cut of each dimension. None for one that doesn't come from that operand."""


class Constraints:
    def __init__(self, graph: Graph, devices: int) -> None:
        self._devices = devices
        self._constrained: dict[Value, _ConstrainedValue] = {}
        self._of_state: dict[Value, Node] = {}
        """The first constraint that binds each Parameter."""
        states = {value: value for value in graph.state}
        named = []
        for node in graph.nodes:
            if (
                isinstance(node.primitive, Cast | LoopInvariant | ShardingConstraint)
                and node.inputs[0] in states
            ):
                states[node.outputs[0]] = states[node.inputs[0]]
            if not isinstance(marker := node.primitive, ShardingConstraint):
                self._pass_on(node)
                continue
            (value,), (result,) = node.inputs, node.outputs
            self._constrained[result] = _ConstrainedValue(marker, value.shape, _cuts(marker))
            if marker.binds_state and value in states:
                self._of_state.setdefault(states[value], node)
            if marker.sharding:
                named.append(node)
        self.ranks = self._rank_order(named)
        """The order of the ranks in the constraints' meshes, as `Mesh.ranks`. None if they leave it open."""
        orders = (cut.sub_axes for each in self._constrained.values() for cut in each.cuts if cut)
        self.axis_orders = tuple(sorted({order for order in orders if order != tuple(sorted(order))}))
        _warn_of_inner_constraints(graph)

    def _rank_order(self, nodes: Sequence[Node]) -> tuple[int, ...] | None:
        found = None
        for node in nodes:
            constrained = self._constrained_operands(node)
            sharding = constrained[0].constraint.sharding
            assert sharding is not None
            if sharding.mesh.size != self._devices:
                reason = f"its Layout has {sharding.mesh.size} devices, but a stage has {self._devices}"
                raise _error(node, constrained, reason)
            if math.prod(sharding.slices) > 1:
                if found not in (None, sharding.mesh.ranks):
                    raise _error(node, constrained, "the Layouts of one stage must have the same rank_list")
                found = sharding.mesh.ranks
        return found

    def applied_to_state(self, value: Value, space: StrategySpace) -> StrategySpace:
        """The shardings in which a Parameter may be kept. Raises ConstraintError."""
        if (node := self._of_state.get(value)) is None:
            return space
        return self._narrowed(node, space, self._constrained_operands(node))

    def applied(self, node: Node, space: StrategySpace) -> StrategySpace:
        """The node's strategy space under the constraints. Raises ConstraintError.

        A dimension that the node needs replicated is sharded by the ShardingConstraint before it, and then gathered.
        """
        constrained = self._constrained_operands(node)
        return self._narrowed(node, space, constrained) if constrained else space

    def _narrowed(
        self, node: Node, space: StrategySpace, constrained: dict[int, _ConstrainedValue]
    ) -> StrategySpace:
        def cuts_along(dimensions: Sequence[int | None]) -> list[_Cut]:
            return [
                cut
                for index, operand in constrained.items()
                if (axis := dimensions[index]) is not None and (cut := operand.cuts[axis])
            ]

        factors = []
        for factor in space.factors:
            if factor.paired and (cuts := cuts_along(factor.paired)):
                factor = factor._replace(paired_slices=max(cuts).slices)
            cuts = cuts_along(factor.dimensions)
            if len({cut.slices for cut in cuts}) > 1 or len({cut.sub_axes for cut in cuts} - {()}) > 1:
                raise _error(
                    node, constrained, "the operands must be sharded alike in the dimensions that they share"
                )
            factors.append(factor._replace(**max(cuts)._asdict()) if cuts else factor)
        named = sorted(sub_axis for factor in factors for sub_axis in factor.sub_axes)
        if any(later.before < math.prod(earlier) for earlier, later in itertools.pairwise(named)):
            raise _error(
                node, constrained, "one mesh axis can't shard two of the op's independent dimensions"
            )
        if (fitted := _on_devices(factors, self._devices)) is None:
            raise _error(node, constrained, _misfit(factors, self._devices))
        linear = tuple(
            axis_use for axis_use in space.linear if constrained.keys().isdisjoint(axis_use.indices)
        )
        return space._replace(factors=fitted, linear=linear)

    def block_sizes(self) -> Iterator[tuple[Dimension, int]]:
        """The block sizes of constraints that leave devices empty. Neighbouring ops may need them too."""
        for value, (_, _, cuts) in self._constrained.items():
            factors = [
                OpFactor(size, (), slices=cut.slices if cut else None)
                for size, cut in zip(value.shape, cuts, strict=True)
            ]
            for axis, factor in enumerate(_on_devices(factors, self._devices) or ()):
                yield (value, axis), factor.block_sizes[0]

    def _constrained_operands(self, node: Node) -> dict[int, _ConstrainedValue]:
        """The operands that the node must read as constrained, by their index."""
        if isinstance(node.primitive, ShardingConstraint):
            return {0: self._constrained[node.outputs[0]]}
        return {
            index: operand
            for index, value in enumerate(node.inputs)
            if (operand := self._constrained.get(value))
            and operand.constraint.call == node.tags.call
            and not node.tags.backward
        }

    def _pass_on(self, node: Node) -> None:
        """Pass a constraint through a node that only reshapes or checks an operand, to the one that does the work."""
        constrained = self._constrained_operands(node)
        if len(constrained) != 1 or sum(value.ndim > 0 for value in node.inputs) != 1:
            return
        ((index, operand),) = constrained.items()
        if not operand.constraint.binds_work:
            return
        rule = node.primitive.factors(*node.input_types)
        cuts = dict(zip(rule.inputs[index], operand.cuts, strict=True))
        cuts.pop(None, None)
        for value, factors in zip(node.outputs, rule.outputs, strict=True):
            if cuts.keys() <= set(factors):  # else it is a reduction, and the work is done
                self._constrained[value] = operand._replace(cuts=tuple(map(cuts.get, factors)))


def _on_devices(factors: Sequence[OpFactor], devices: int) -> tuple[OpFactor, ...] | None:
    """The factors, with a total number of shards that divides `devices`, if there is a way.

    Where the constraint's own number doesn't, a factor gets more slices, in blocks that leave the added ones empty.
    """
    if devices % _parts(factors) == 0:
        return tuple(factors)

    def ways(factor: OpFactor) -> list[OpFactor]:
        count = factor.slices or 1
        if count == 1 or (factor.size > count and factor.size % count):
            return [factor]
        most = count * devices // _parts(factors)
        wider = [slices for slices in range(count + 1, most + 1) if devices % slices == 0]
        return [
            factor,
            *(factor._replace(slices=slices, block_sizes=(factor.size // count or 1,)) for slices in wider),
        ]

    fitting = (way for way in itertools.product(*map(ways, factors)) if devices % _parts(way) == 0)
    return min(fitting, key=_parts, default=None)


def _parts(factors: Sequence[OpFactor]) -> int:
    return math.prod(factor.slices or 1 for factor in factors)


def _misfit(factors: Sequence[OpFactor], devices: int) -> str:
    if (parts := _parts(factors)) > devices:
        return f"that makes {parts} parts, which is more than the {devices} devices"
    counts = " x ".join(str(factor.slices) for factor in factors if (factor.slices or 1) > 1)
    return (
        f"that makes {parts} parts, which doesn't divide the {devices} devices. Some can stay empty only if the "
        f"parts are equal, and the devices form a grid of at least {counts}"
    )


def _error(node: Node, constrained: dict[int, _ConstrainedValue], reason: str) -> ConstraintError:
    origin = node.origin
    what = " and ".join(
        f"shape {shape} into {constraint.sharding or constraint.slices}"
        for constraint, shape, _ in constrained.values()
    )
    return ConstraintError(f"{origin.file}:{origin.line}: For '{origin.op}', can't shard {what}: {reason}")


def _warn_of_inner_constraints(graph: Graph) -> None:
    bodies = [body for node in graph.nodes for body in node.primitive.bodies.values()]
    for body in bodies:
        for node in body.nodes:
            bodies += node.primitive.bodies.values()
            if isinstance(node.primitive, ShardingConstraint) and max(node.primitive.slices) > 1:
                message = (
                    f"shard() on '{node.origin.op}' has no effect in a branch or loop on a tensor's value"
                )
                warnings.warn_explicit(message, UserWarning, node.origin.file, node.origin.line)
