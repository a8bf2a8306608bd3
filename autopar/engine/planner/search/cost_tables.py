"""The cost graph's numbers on one mesh: the seconds and the held bytes of each option, and of each pair."""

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
from .cost_graph import CostGraph, DecisionVariable, ReshardEdge
from .presets import Holding, Preset

_ANY_MESH = Mesh(())


class ReshardCosts:
    """The reshardings between lists of shardings. Routes are shared by all tensors and meshes, so each is found
    once.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._numbers: dict[Hashable, int] = {}
        self._shardings: list[Sharding] = []
        self._steps: dict[ReshardStep, int] = {}
        """Their numbers begin at 1, for 0 pads a short route."""
        self._step_list: list[ReshardStep] = []
        self._step_on = functools.cache(self._step)
        self._routes: dict[tuple[int, int], list[int]] = {}
        self._grids: dict[tuple[tuple[int, ...], ...], tuple[list[int], np.ndarray]] = {}
        self._seconds: dict[tuple[Mesh, TensorType], dict[int, float]] = {}

    def number(self, sharding: Sharding) -> int:
        """The same for shardings that differ only in their mesh."""
        if (number := self._numbers.get(key := sharding[1:])) is None:
            number = self._numbers[key] = len(self._shardings)
            self._shardings.append(Sharding(_ANY_MESH, *key))
        return number

    def sharding(self, mesh: Mesh, number: int) -> Sharding:
        return Sharding(mesh, *self._shardings[number][1:])

    def seconds(
        self, mesh: Mesh, whole: TensorType, sources: tuple[int, ...], targets: tuple[int, ...]
    ) -> np.ndarray:
        if (sources, targets) not in self._grids:
            self._grids[sources, targets] = self._grid(sources, targets)
        steps, grid = self._grids[sources, targets]
        known = self._seconds.setdefault((mesh, whole), {0: 0.0})
        for number in steps:
            if number not in known:
                known[number] = step_seconds(self._step_on(mesh, number), whole, self._cluster)
        return np.array([known[number] for number in steps])[grid].sum(axis=0)

    def _step(self, mesh: Mesh, number: int) -> ReshardStep:
        kind, source, target, axes = self._step_list[number - 1]
        return ReshardStep(kind, Sharding(mesh, *source[1:]), Sharding(mesh, *target[1:]), axes)

    def _grid(self, sources: Sequence[int], targets: Sequence[int]) -> tuple[list[int], np.ndarray]:
        """The steps that occur, and the places among them of each route's first, second and later steps."""
        routes = [self._route(source, target) for source in sources for target in targets]
        padded = np.array(list(itertools.zip_longest([0], *routes, fillvalue=0)))[:, 1:]
        steps, places = np.unique(padded, return_inverse=True)
        return steps.tolist(), places.reshape(-1, len(sources), len(targets))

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
    """Some or all of those of a Menu."""

    assignments: list[AxisAssignment]
    strategies: list[Strategy]
    shardings: list[tuple[tuple[int, ...], np.ndarray]]
    """For each operand and result, the numbers of the shardings that occur, and which of them each option has."""
    elements: np.ndarray
    """`[operand or result, option]`: the most that a rank holds."""


class _Listing(NamedTuple):
    """Options, as far as they don't depend on sizes. A deal is given by its place."""

    assignments: list[int]
    strategies: list[Strategy]
    shardings: list[tuple[tuple[int, ...], np.ndarray]]


class CostTables:
    def __init__(self, costs: CostGraph, mesh: Mesh, routes: ReshardCosts) -> None:
        self.costs, self.mesh, self._routes = costs, mesh, routes
        self._options: dict[Hashable, Domain] = {}
        self._listings: dict[Hashable, _Listing] = {}
        self._elements = functools.cache(
            lambda shape, number: routes.sharding(mesh, number).most_bytes(TensorType(shape, BOOL))
        )
        self._own: dict[tuple[DecisionVariable, Domain], tuple[np.ndarray, np.ndarray]] = {}
        self._penalties: dict[Hashable, np.ndarray] = {}
        self._pairs: dict[Hashable, np.ndarray] = {}

    def options(
        self, choice: DecisionVariable, assignments: tuple[AxisAssignment, ...] | None = None
    ) -> Domain:
        """Those that come of `assignments`; by default, of every deal."""
        key = choice.space, choice.given, assignments
        if (found := self._options.get(key)) is None:
            found = self._options[key] = self._list_options(choice, assignments)
        return found

    def own(self, choice: DecisionVariable, options: Domain) -> tuple[np.ndarray, np.ndarray]:
        """The seconds and the held bytes of each option."""
        if (choice, options) not in self._own:
            sizes = np.array([whole.dtype.itemsize for whole in choice.types])[:, None] * options.elements
            seconds = self.costs.rent * sizes[choice.space.operands if choice.node else 0 :].sum(axis=0)
            if choice.node:
                seconds += [self.costs.model.seconds(choice.node, each) for each in options.strategies]
            self._own[choice, options] = seconds, sizes.sum(axis=0) * choice.held
        return self._own[choice, options]

    def penalty(self, rule: Preset, choice: DecisionVariable, options: Domain) -> np.ndarray:
        """Infinity for each option that the rule forbids."""
        if (key := (rule.name, choice.role, options)) not in self._penalties:
            self._penalties[key] = np.where(
                rule.allowed(choice.space, choice.role, options.assignments), 0, np.inf
            )
        return self._penalties[key]

    def between(
        self, passage: ReshardEdge, source: Domain, target: Domain
    ) -> tuple[np.ndarray, np.ndarray | float]:
        """The seconds and the held bytes of each pair of options."""
        whole = passage.source.types[passage.leaves]
        (sources, rows), (targets, columns) = (
            source.shardings[passage.leaves],
            target.shardings[passage.enters],
        )
        key = whole, source, passage.leaves, target, passage.enters, passage.detour, passage.runs
        if (seconds := self._pairs.get(key)) is None:
            seconds = self._routes.seconds(self.mesh, whole, sources, targets)[rows][:, columns]
            if any(passage.detour):
                before, after = (whole.dtype.itemsize * each for each in passage.detour)
                detours = (
                    before * source.elements[passage.leaves, :, None]
                    + after * target.elements[passage.enters]
                )
                seconds += (seconds > 0) * detours
            seconds = self._pairs[key] = seconds * passage.runs
        if not passage.is_second_copy:
            return seconds, 0.0
        differ = np.array(sources)[rows, None] != np.array(targets)[columns]
        return seconds, differ * target.elements[passage.enters] * whole.dtype.itemsize

    def _list_options(self, choice: DecisionVariable, some: tuple[AxisAssignment, ...] | None) -> Domain:
        space, mesh = choice.space, self.mesh
        assignments = list(some or space.assignments(mesh))
        if choice.given:
            # On a mesh that can't express it, the runtime moves the tensor before the step.
            sharding = choice.given.on(mesh, space.shapes[0]) or Sharding.replicated(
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
        assignments = [assignments[place] for place in listing.assignments]
        return Domain(
            assignments,
            listing.strategies,
            listing.shardings,
            np.array(elements).reshape(-1, len(assignments)),
        )

    def _listing(self, by_deal: Iterable[Iterable[Strategy]]) -> _Listing:
        found: dict[Strategy, int] = {}
        for place, strategies in enumerate(by_deal):
            for strategy in strategies:
                found.setdefault(strategy, place)
        shardings = []
        for column in zip(*(inputs + outputs for inputs, outputs in found), strict=True):
            numbers = list(map(self._routes.number, column))
            distinct = sorted(set(numbers))
            shardings.append((tuple(distinct), np.searchsorted(distinct, numbers)))
        return _Listing(list(found.values()), list(found), shardings)


class Objective:
    """Seconds, plus a price for each byte held. What a hand-made plan forbids costs infinity."""

    def __init__(self, tables: CostTables, price: float, rule: Preset | None) -> None:
        self.tables, self.price, self.rule = tables, price, rule

    def own(self, choice: DecisionVariable, options: Domain) -> np.ndarray:
        seconds, held = self.tables.own(choice, options)
        cost = seconds + self._price_of(choice) * held
        if self.rule:
            return cost + self.tables.penalty(self.rule, choice, options)
        return cost

    def between(self, passage: ReshardEdge, source: Domain, target: Domain) -> np.ndarray:
        seconds, held = self.tables.between(passage, source, target)
        return seconds + self.price * held if passage.is_second_copy else seconds

    def _price_of(self, choice: DecisionVariable) -> float:
        return self.price


class StateObjective(Objective):
    """It prices only what is certain to be held when the backward pass begins: state, and gathered copies of it."""

    def between(self, passage: ReshardEdge, source: Domain, target: Domain) -> np.ndarray:
        seconds, held = self.tables.between(passage, source, target)
        if passage.is_second_copy and passage.source.role.holding is Holding.PARAMETER:
            return seconds + self.price * held * (seconds > 0)  # A mere slice is a view.
        return seconds

    def _price_of(self, choice: DecisionVariable) -> float:
        return self.price * (choice in self.tables.costs.state)
