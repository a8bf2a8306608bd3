"""The SPMD sharding search: the cheapest plan of a graph, by branch and bound over meshes and layouts."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...ir.graph import Graph
from ...sharding.cluster import Cluster
from ...sharding.layout import ParallelLayout
from ...sharding.mesh_candidates import FREE_AXES, MOST_AXES, meshes, named_mesh
from ...sharding.plan import ShardingPlan
from ...sharding.sharding import Mesh, Sharding
from ...sharding.strategies import OpFactor, Strategy, replicated_strategy
from ..cost.cost_model import CostModel
from ..solver.trws import MessageSchedule
from .classify import classify
from .coordinate_descent import CoordinateDescent
from .cost_graph import CostGraph, DecisionVariable
from .cost_tables import CostTables, Objective, ReshardCosts, StateObjective
from .mesh_layout import MeshLayout
from .presets import PRESETS, SearchSpace, StrategyError
from .solve_mesh import TOLERANCE, RelaxationSolver


def search(
    graph: Graph,
    devices: int,
    cluster: Cluster | None = None,
    input_shardings: Sequence[Sharding | None] | None = None,
    state_shardings: Sequence[Sharding | None] | None = None,
    strategy: str | SearchSpace = "auto",
    memory_price: float = 0.0,
) -> ShardingPlan:
    return Search(graph, devices, cluster, input_shardings, state_shardings).solve(memory_price, strategy)


class _Found(NamedTuple):
    cost: float
    layout: MeshLayout
    chosen: list[Strategy]

    @property
    def rank(self) -> float:
        return _rank(self.cost, self.layout)


class Search:
    """The plans of one graph for one cluster. Each solve reuses what the earlier ones built and proved."""

    def __init__(
        self,
        graph: Graph,
        devices: int,
        cluster: Cluster | None = None,
        input_shardings: Sequence[Sharding | None] | None = None,
        state_shardings: Sequence[Sharding | None] | None = None,
    ) -> None:
        """A sharding that is None is the search's to choose. For an input it means that every rank has it all."""
        self.graph, self.devices, self.cluster = graph, devices, cluster or Cluster()
        self._given = {
            value: sharding
            for values, shardings in ((graph.inputs, input_shardings), (graph.state, state_shardings))
            if shardings is not None
            for value, sharding in zip(values, shardings, strict=True)
            if sharding is not None
        }
        # What all ranks hold whole, such as the random key, is no reason to put them in another order.
        self._settled = {
            each.mesh
            for each in state_shardings or ()
            if each and not (each.is_replicated and each.mesh.ranks)
        }
        self.model = CostModel(graph, self.cluster)
        self._reshard_costs = ReshardCosts(self.cluster)
        self._tables: dict[Mesh, CostTables] = {}
        self._bounds: dict[MeshLayout, dict[float, float]] = {}
        """The lower bounds known for each layout, by the multiplier."""
        self._found: dict[tuple[MeshLayout, float], _Found] = {}
        self.layouts = functools.cache(self._layouts)

    def solve(
        self, memory_price: float = 0.0, space: str | SearchSpace = "auto", mesh: Mesh | None = None
    ) -> ShardingPlan:
        """The plan of the least `seconds + memory_price * held_bytes`. Raises StrategyError if there is none.

        With a `mesh`, one of those that suit the space, it tries no other.
        """
        space, start = SearchSpace(space) if isinstance(space, str) else space, time.perf_counter()
        if self.devices == 1:
            space.require_one_device()
            return _replicated(self.graph, self.cluster)
        cover = [each for each in self.cover(space) if mesh in (None, each.mesh)]
        best = next(self._cheapest_first(cover, memory_price, lambda: math.inf))
        if space.is_free and not mesh:  # Unless the plan is proved optimal, a layout might beat it.
            to_beat = best.rank
            best = next(self._cheapest_first(self.layouts(space), memory_price, lambda: to_beat), best)
        return self._plan(best, memory_price, cover, start)

    def fastest_first(
        self, layouts: Sequence[MeshLayout], to_beat: Callable[[], float]
    ) -> Iterator[ShardingPlan]:
        """The plan of each layout that is faster than `to_beat`, which is asked again before each."""
        for found in self._cheapest_first(layouts, 0.0, to_beat):
            yield self._plan(found, 0.0, layouts, time.perf_counter())

    def cover(self, space: SearchSpace) -> list[MeshLayout]:
        """The fewest layouts that have all the plans of the space between them."""
        if not space.is_free:
            return self.layouts(space)
        wide = (each._replace(zero=None) for each in self.layouts(space) if each.mesh not in self.meshes)
        return [*map(MeshLayout, self.meshes), *dict.fromkeys(wide)]

    def bound_with_state(self, price: float, space: SearchSpace) -> float:
        """A lower bound on every plan's cost under the StateObjective."""
        floors = {layout: price * self.least_state(layout) for layout in self.cover(space)}
        if any(map(_is_too_wide, floors)):
            return min(floors.values())
        solvers = [
            RelaxationSolver(
                StateObjective(self.tables(layout.mesh), price, layout),
                self._schedule,
                self._bound(layout, 0) + floor,
            )
            for layout, floor in floors.items()
        ]
        while (lowest := min(solvers, key=lambda solver: solver.bound)).advance():
            pass
        return lowest.bound * (1 - 1e-12) - self.costs.max_tie_break

    def least_state(self, layout: MeshLayout | None = None) -> float:
        """A lower bound on the bytes of state on the fullest device, in the layout or in any."""
        if layout is None or not layout.axes:
            return sum(value.type.nbytes for value in self.graph.state) / self.devices
        tables = self.tables(layout.mesh)

        def least(decision: DecisionVariable) -> float:
            options = tables.options_in(layout, decision)
            return (tables.own(decision, options)[1] + tables.penalty(layout, decision, options)).min()

        return sum(count * least(decision) for decision, count in self.costs.state.items())

    @functools.cached_property
    def costs(self) -> CostGraph:
        return CostGraph(self.graph, self.devices, self.model, self._given)

    @functools.cached_property
    def meshes(self) -> list[Mesh]:
        """Those on which any axis may do anything."""
        return meshes(self.devices, self._constraints, self._settled, self.costs.ranks)

    def tables(self, mesh: Mesh) -> CostTables:
        if mesh not in self._tables:
            self._tables[mesh] = CostTables(self.costs, mesh, self._reshard_costs)
        return self._tables[mesh]

    @functools.cached_property
    def _constraints(self) -> set[tuple[OpFactor, ...]]:
        return {decision.space.constrained for decision in self.costs.kinds} - {()}

    @functools.cached_property
    def _schedule(self) -> MessageSchedule:
        return MessageSchedule(self.costs.reduction())

    def _layouts(self, space: SearchSpace) -> list[MeshLayout]:
        """The space's layouts, each on the coarsest mesh that suits the constraints. Raises StrategyError."""
        found = space.layouts(self.devices, self.costs.extents)
        if space.is_free:
            for name in PRESETS:
                with contextlib.suppress(StrategyError):
                    found += SearchSpace(name).layouts(self.devices, self.costs.extents)
        placed = [each for layout in dict.fromkeys(found) if (each := self._placed(layout, space.is_free))]
        if not (placed or space.is_free):
            raise space.error("no mesh suits both it and the shardings that the graph already has")
        return placed

    def _placed(self, layout: ParallelLayout, is_optional: bool) -> MeshLayout | None:
        """The layout on a mesh. An optional one must do with a mesh that the constraints ask for anyway."""
        named = named_mesh(layout, self.meshes[0].ranks)
        plain = named._replace(names=())
        candidates = [mesh for mesh in self.meshes if plain.parts_in(mesh)]
        if not (self._constraints or self._settled):
            candidates = [plain]
        elif not (candidates or is_optional):
            candidates = meshes(self.devices, self._constraints, {*self._settled, plain}, plain.ranks)
        for mesh in candidates:
            if (parts := plain.parts_in(mesh)) and not (is_optional and len(mesh.shape) > MOST_AXES):
                axes = tuple(name for name, part in zip(named.names, parts, strict=True) for _ in part)
                return MeshLayout(mesh, axes, layout.zero)  # type: ignore[arg-type]
        return None

    def _cheapest_first(
        self, layouts: Sequence[MeshLayout], price: float, to_beat: Callable[[], float]
    ) -> Iterator[_Found]:
        """The layouts' plans in order, by best-first search: advance the lowest bound until a plan is below it."""
        solvers = {layout: self._solver(layout, price) for layout in layouts}

        def rank(layout: MeshLayout) -> float:
            found = self._found.get((layout, price))
            return found.rank if found else _rank(solvers[layout].bound * (1 + TOLERANCE), layout)

        while solvers and rank(layout := min(solvers, key=rank)) < to_beat():
            solver = solvers[layout]
            if found := self._found.get((layout, price)):
                del solvers[layout]
                yield found
                continue
            if not solver.advance():
                cost, chosen = solver.finish()
                self._found[layout, price] = _Found(cost, layout, chosen)
            self._bounds.setdefault(layout, {})[price] = solver.bound

    def _solver(self, layout: MeshLayout, price: float) -> RelaxationSolver | CoordinateDescent:
        objective, bound = Objective(self.tables(layout.mesh), price, layout), self._bound(layout, price)
        if _is_too_wide(layout):
            return CoordinateDescent(objective, bound)
        return RelaxationSolver(objective, self._schedule, bound)

    def _bound(self, layout: MeshLayout, price: float) -> float:
        """The best known bound. The optimum is concave and rising in the price, and no lower for fewer plans."""
        known = {0.0: self.costs.unsplit_seconds / self.devices} | self._bounds.get(layout, {})
        bounds = [bound for other, bound in known.items() if other <= price]
        bounds += [
            known[low] + (known[high] - known[low]) * (price - low) / (high - low)
            for low, high in itertools.product(known, known)
            if low < price < high
        ]
        if layout.axes:
            wider = MeshLayout(layout.mesh) if layout.zero is None else layout._replace(zero=None)
            bounds.append(self._bound(wider, price))
        return max(bounds)

    def _plan(self, found: _Found, price: float, cover: Sequence[MeshLayout], start: float) -> ShardingPlan:
        bound = min(self._bound(layout, price) for layout in cover)
        held = self.costs.held_bytes(found.chosen)
        nearest, is_exact = classify(self.tables(found.layout.mesh), found.layout, found.chosen)
        return replace(
            self.costs.plan(found.layout.mesh, found.chosen),
            is_exact=found.cost <= bound * (1 + 4 * TOLERANCE),
            search_seconds=time.perf_counter() - start,
            memory_price=price,
            seconds=found.cost - price * held,
            held_bytes=held,
            lower_bound=max(0.0, min(bound, found.cost) * (1 - 1e-12) - self.costs.max_tie_break),
            axes=nearest.axes,
            zero=nearest.zero,
            follows_layout=is_exact,
        )


def _is_too_wide(layout: MeshLayout) -> bool:
    """Whether its options are too many to list."""
    return not layout.axes and len(layout.mesh.shape) > FREE_AXES


def _rank(cost: float, layout: MeshLayout) -> float:
    """The cost by which plans are ranked. Of equal ones, that with fewer mesh axes wins."""
    return cost * (1 + 2 * TOLERANCE * len(layout.mesh.shape))


def _replicated(graph: Graph, cluster: Cluster) -> ShardingPlan:
    mesh = Mesh((1,))
    inputs, state, outputs = (
        tuple(Sharding.replicated(mesh, value.ndim) for value in group)
        for group in (graph.inputs, graph.state, graph.outputs)
    )
    strategies = tuple(replicated_strategy(node, mesh) for node in graph.nodes)
    return ShardingPlan(
        graph, mesh, cluster, inputs, state, outputs, strategies, {}, axes=("data",), follows_layout=True
    )
