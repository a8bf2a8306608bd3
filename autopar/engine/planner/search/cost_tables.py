"""The cost graph's tables on one mesh: the seconds and the held bytes of each option, and of each pair."""

import functools
import itertools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...ir.types import BOOL, TensorType
from ...sharding.cluster import Cluster
from ...sharding.reshard import ReshardStep, next_step
from ...sharding.sharding import Mesh, Sharding
from ...sharding.strategies import AxisAssignment, Strategy
from ..cost.collectives import step_seconds
from ..cost.overlap import NO_WINDOW, Window
from .cost_graph import CostGraph, DecisionVariable, ReshardEdge
from .factor_roles import Holding, Kind
from .mesh_layout import MeshLayout

_ANY_MESH = Mesh(())


class ReshardCosts:
    """The costs of reshards between lists of shardings. Each sequence of steps serves all tensors and meshes."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._numbers: dict[Hashable, int] = {}
        self._shardings: list[Sharding] = []
        self._steps: dict[ReshardStep, int] = {}
        """The number of each step, from 1, since 0 pads a short sequence."""
        self._step_list: list[ReshardStep] = []
        self._step_on = functools.cache(self._step)
        self._routes: dict[tuple[int, int], list[int]] = {}
        self._grids: dict[tuple[tuple[int, ...], ...], tuple[list[int], np.ndarray]] = {}
        self._seconds: dict[tuple[Mesh, TensorType], dict[int, float]] = {}

    def number(self, sharding: Sharding) -> int:
        """A sharding's number, which is equal for shardings that differ only in their mesh."""
        if (number := self._numbers.get(key := sharding[1:])) is None:
            number = self._numbers[key] = len(self._shardings)
            self._shardings.append(Sharding(_ANY_MESH, *key))
        return number

    def sharding(self, mesh: Mesh, number: int) -> Sharding:
        return Sharding(mesh, *self._shardings[number][1:])

    def seconds(
        self,
        mesh: Mesh,
        whole: TensorType,
        sources: tuple[int, ...],
        targets: tuple[int, ...],
        window: Window,
    ) -> np.ndarray:
        if (sources, targets) not in self._grids:
            self._grids[sources, targets] = self._grid(sources, targets)
        steps, grid = self._grids[sources, targets]
        known = self._seconds.setdefault((mesh, whole), {0: 0.0})
        for number in steps:
            if number not in known:
                known[number] = step_seconds(self._step_on(mesh, number), whole, self._cluster)
        seconds = [known[number] for number in steps]
        if window != NO_WINDOW:
            overlap = self._cluster.overlap
            seconds = [
                each and each - window.hidden_seconds(self._step_on(mesh, number), each, overlap)
                for number, each in zip(steps, seconds, strict=True)
            ]
        return np.array(seconds)[grid].sum(axis=0)

    def _step(self, mesh: Mesh, number: int) -> ReshardStep:
        kind, source, target, axes = self._step_list[number - 1]
        return ReshardStep(kind, Sharding(mesh, *source[1:]), Sharding(mesh, *target[1:]), axes)

    def _grid(self, sources: Sequence[int], targets: Sequence[int]) -> tuple[list[int], np.ndarray]:
        """The steps that occur, and the indices among them of each reshard's first, second and later steps."""
        routes = [self._route(source, target) for source in sources for target in targets]
        padded = np.array(list(itertools.zip_longest([0], *routes, fillvalue=0)))[:, 1:]
        steps, indices = np.unique(padded, return_inverse=True)
        return steps.tolist(), indices.reshape(-1, len(sources), len(targets))

    def _route(self, source: int, target: int) -> list[int]:
        if source == target:
            return []
        if (found := self._routes.get((source, target))) is None:
            step = next_step(self._shardings[source], self._shardings[target])
            if (number := self._steps.setdefault(step, len(self._steps) + 1)) > len(self._step_list):
                self._step_list.append(step)
            found = self._routes[source, target] = [number, *self._route(self.number(step.target), target)]
        return found


@dataclass(frozen=True, eq=False)
class Domain:
    """The options of a variable: some or all strategies of its StrategySpace."""

    assignments: list[AxisAssignment]
    strategies: list[Strategy]
    shardings: list[tuple[tuple[int, ...], np.ndarray]]
    """For each operand and result, the numbers of the shardings that occur, and which of them each option has."""
    elements: np.ndarray
    """The size of the largest shard, by `[operand or result, option]`."""


class _Listing(NamedTuple):
    """The part of a Domain that doesn't depend on sizes. An axis assignment is given by its index."""

    assignments: list[int]
    strategies: list[Strategy]
    shardings: list[tuple[tuple[int, ...], np.ndarray]]


class CostTables:
    def __init__(self, costs: CostGraph, mesh: Mesh, routes: ReshardCosts) -> None:
        self.costs, self.mesh, self._routes = costs, mesh, routes
        self._options: dict[Hashable, Domain] = {}
        self._by_roles: dict[Hashable, Domain] = {}
        self._listings: dict[Hashable, _Listing] = {}
        self._elements = functools.cache(
            lambda shape, number: routes.sharding(mesh, number).most_bytes(TensorType(shape, BOOL))
        )
        self._own: dict[tuple[DecisionVariable, Domain], tuple[np.ndarray, np.ndarray]] = {}
        self._penalties: dict[Hashable, np.ndarray] = {}
        self._pairs: dict[Hashable, np.ndarray] = {}

    def options(
        self, decision: DecisionVariable, assignments: tuple[AxisAssignment, ...] | None = None
    ) -> Domain:
        """The variable's domain under `assignments`; by default, under all axis assignments."""
        key = decision.space, decision.given, assignments
        if (found := self._options.get(key)) is None:
            found = self._options[key] = self._list_options(decision, assignments)
        return found

    def options_in(self, layout: MeshLayout, decision: DecisionVariable) -> Domain:
        """The variable's domain under the roles of the layout's axes. All stages of ZeRO share it, and its tables."""
        if (found := self._by_roles.get(key := (layout.axes, decision))) is None:
            is_open = not layout.axes or decision.given
            assignments = None if is_open else layout.assignments(decision.space, decision.role)
            found = self._by_roles[key] = self.options(decision, assignments)
        return found

    def own(self, decision: DecisionVariable, options: Domain) -> tuple[np.ndarray, np.ndarray]:
        """The seconds and the held bytes of each option."""
        if (decision, options) not in self._own:
            sizes = np.array([whole.dtype.itemsize for whole in decision.types])[:, None] * options.elements
            seconds = self.costs.tie_break * sizes[decision.space.operands if decision.node else 0 :].sum(
                axis=0
            )
            if decision.node:
                seconds += [self.costs.model.seconds(decision.node, each) for each in options.strategies]
            self._own[decision, options] = seconds, sizes.sum(axis=0) * decision.held
        return self._own[decision, options]

    def penalty(self, layout: MeshLayout, decision: DecisionVariable, options: Domain) -> np.ndarray:
        """Infinity for each option that the layout's stage of ZeRO, or its expert parallelism, forbids."""
        if (key := (layout, decision, options)) not in self._penalties:
            node, role = decision.node, decision.role
            if node and role.experts and role.kind is Kind.MATMUL:
                allowed = layout.follows_experts(node, options.strategies)
            else:
                allowed = layout.follows_zero(decision.space, role, options.assignments)
            self._penalties[key] = np.where(allowed, 0, np.inf)
        return self._penalties[key]

    def between(
        self, edge: ReshardEdge, source: Domain, target: Domain
    ) -> tuple[np.ndarray, np.ndarray | float]:
        """The seconds and the held bytes of each pair of options."""
        whole = edge.source.types[edge.source_slot]
        (sources, rows), (targets, columns) = (
            source.shardings[edge.source_slot],
            target.shardings[edge.target_slot],
        )
        key = (
            whole,
            source,
            edge.source_slot,
            target,
            edge.target_slot,
            edge.staging,
            edge.trip_count,
            edge.window,
        )
        if (seconds := self._pairs.get(key)) is None:
            seconds = self._routes.seconds(self.mesh, whole, sources, targets, edge.window)[rows][:, columns]
            if any(edge.staging):
                before, after = (whole.dtype.itemsize * each for each in edge.staging)
                staging_seconds = (
                    before * source.elements[edge.source_slot, :, None]
                    + after * target.elements[edge.target_slot]
                )
                seconds += (seconds > 0) * staging_seconds
            seconds = self._pairs[key] = seconds * edge.trip_count
        if not edge.is_second_copy:
            return seconds, 0.0
        differ = np.array(sources)[rows, None] != np.array(targets)[columns]
        return seconds, differ * target.elements[edge.target_slot] * whole.dtype.itemsize

    def _list_options(self, decision: DecisionVariable, some: tuple[AxisAssignment, ...] | None) -> Domain:
        space, mesh = decision.space, self.mesh
        assignments = list(some or space.assignments(mesh))
        if decision.given:
            # On a mesh that can't express it, the runtime moves the tensor before the step.
            sharding = decision.given.on(mesh, space.shapes[0]) or Sharding.replicated(
                mesh, len(space.shapes[0])
            )
            assignments, listing = [(None,) * len(mesh.shape)], self._listing([[Strategy((sharding,), ())]])
        else:
            if (key := (space.pattern, some)) not in self._listings:
                self._listings[key] = self._listing(
                    space.strategies(assignment, mesh) for assignment in assignments
                )
            listing = self._listings[key]
        elements = [
            np.array([self._elements(shape, number) for number in numbers], float)[which]
            for shape, (numbers, which) in zip(space.shapes, listing.shardings, strict=True)
        ]
        assignments = [assignments[index] for index in listing.assignments]
        return Domain(
            assignments,
            listing.strategies,
            listing.shardings,
            np.array(elements).reshape(-1, len(assignments)),
        )

    def _listing(self, by_assignment: Iterable[Iterable[Strategy]]) -> _Listing:
        found: dict[Strategy, int] = {}
        for index, strategies in enumerate(by_assignment):
            for strategy in strategies:
                found.setdefault(strategy, index)
        shardings = []
        for column in zip(*(inputs + outputs for inputs, outputs in found), strict=True):
            numbers = list(map(self._routes.number, column))
            distinct = sorted(set(numbers))
            shardings.append((tuple(distinct), np.searchsorted(distinct, numbers)))
        return _Listing(list(found.values()), list(found), shardings)


class Objective:
    """The Lagrangian: seconds, plus `price` for each byte held. What the layout forbids costs infinity."""

    def __init__(self, tables: CostTables, price: float, layout: MeshLayout | None = None) -> None:
        self.tables, self.price, self.layout = tables, price, layout or MeshLayout(tables.mesh)

    def options(self, decision: DecisionVariable) -> Domain:
        return self.tables.options_in(self.layout, decision)

    def own(self, decision: DecisionVariable, options: Domain) -> np.ndarray:
        seconds, held = self.tables.own(decision, options)
        cost = seconds + self._price_of(decision) * held
        if self.layout.axes:
            return cost + self.tables.penalty(self.layout, decision, options)
        return cost

    def between(self, edge: ReshardEdge, source: Domain, target: Domain) -> np.ndarray:
        seconds, held = self.tables.between(edge, source, target)
        return seconds + self.price * held if edge.is_second_copy else seconds

    def _price_of(self, decision: DecisionVariable) -> float:
        return self.price


class StateObjective(Objective):
    """An Objective that prices only what is surely live when the backward pass begins: state and its gathered
    copies.
    """

    def between(self, edge: ReshardEdge, source: Domain, target: Domain) -> np.ndarray:
        seconds, held = self.tables.between(edge, source, target)
        if edge.is_second_copy and edge.source.role.holding is Holding.PARAMETER:
            return seconds + self.price * held * (seconds > 0)  # A mere slice is a view.
        return seconds

    def _price_of(self, decision: DecisionVariable) -> float:
        return self.price * (decision in self.tables.costs.state)
