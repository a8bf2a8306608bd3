"""The SPMD sharding search: the cheapest plan of a graph, by branch and bound over meshes."""

import contextlib
import functools
import itertools
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...ir.graph import Graph
from ...sharding.cluster import Cluster
from ...sharding.mesh_candidates import FREE_AXES, meshes
from ...sharding.plan import ShardingPlan
from ...sharding.sharding import Mesh, Sharding
from ...sharding.strategies import Strategy, replicated_strategy
from ..cost.cost_model import CostModel
from ..solver.trws import MessageSchedule
from .coordinate_descent import CoordinateDescent
from .cost_graph import CostGraph, DecisionVariable
from .cost_tables import CostTables, Objective, ReshardCosts, StateObjective
from .presets import ALIASES, STRATEGIES, STRATEGY_NAMES, Preset, StrategyError
from .solve_mesh import TOLERANCE, RelaxationSolver


def search(
    graph: Graph,
    devices: int,
    cluster: Cluster | None = None,
    input_shardings: Sequence[Sharding | None] | None = None,
    state_shardings: Sequence[Sharding | None] | None = None,
    strategy: str = "auto",
    memory_price: float = 0.0,
) -> ShardingPlan:
    return Search(graph, devices, cluster, input_shardings, state_shardings).solve(memory_price, strategy)


class _Found(NamedTuple):
    cost: float
    mesh: Mesh
    chosen: list[Strategy]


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
        self._bounds: dict[tuple[str, Mesh], dict[float, float]] = {}
        """The lower bounds known for each strategy and mesh, by the multiplier."""
        self._found: dict[tuple[str, Mesh, float], _Found] = {}

    def solve(
        self, memory_price: float = 0.0, strategy: str = "auto", mesh: Mesh | None = None
    ) -> ShardingPlan:
        """The plan of the least `seconds + memory_price * held_bytes`. Raises StrategyError if there is none.

        With a `mesh`, one of those that suit the strategy, it tries no other.
        """
        if strategy not in STRATEGY_NAMES:
            raise ValueError(
                f"the strategy should be one of {', '.join(STRATEGY_NAMES)}, but is {strategy!r}"
            )
        if self.devices == 1:
            return _replicated(self.graph, self.cluster)
        name, start = ALIASES.get(strategy, strategy), time.perf_counter()
        suiting = [mesh] if mesh else self._suiting(name)
        best = self._best([(name, mesh) for mesh in suiting], memory_price)
        if name == "auto" and not mesh:  # Unless the plan is proved optimal, a preset might beat it.
            best = self._best(self._preset_candidates(), memory_price, best)
        bound = min(self._bound(name, mesh, memory_price) for mesh in suiting)
        held = self.costs.held_bytes(best.chosen)
        return replace(
            self.costs.plan(best.mesh, best.chosen),
            is_exact=best.cost <= bound * (1 + 4 * TOLERANCE),
            search_seconds=time.perf_counter() - start,
            memory_price=memory_price,
            seconds=best.cost - memory_price * held,
            held_bytes=held,
            lower_bound=max(0.0, min(bound, best.cost) * (1 - 1e-12) - self.costs.max_tie_break),
        )

    def bound_with_state(self, price: float, strategy: str = "auto") -> float:
        """A lower bound on every plan's cost under the StateObjective."""
        name = ALIASES.get(strategy, strategy)
        preset, floor = None if name == "auto" else Preset(name), price * self.least_state(name)
        if len(self.meshes[0].shape) > FREE_AXES:
            return floor
        solvers = [
            RelaxationSolver(
                StateObjective(self.tables(mesh), price, preset),
                self._schedule,
                self._bound(name, mesh, 0) + floor,
            )
            for mesh in self._suiting(name)
        ]
        while (lowest := min(solvers, key=lambda solver: solver.bound)).advance():
            pass
        return lowest.bound * (1 - 1e-12) - self.costs.max_tie_break

    def least_state(self, strategy: str = "auto") -> float:
        """A lower bound on the bytes of state on the fullest device, under the strategy."""
        name = ALIASES.get(strategy, strategy)
        if name == "auto" or self.devices == 1 or len(self.meshes[0].shape) > FREE_AXES:
            return sum(value.type.nbytes for value in self.graph.state) / self.devices

        def least(tables: CostTables, decision: DecisionVariable) -> float:
            options = tables.options(decision)
            return (tables.own(decision, options)[1] + tables.penalty(Preset(name), decision, options)).min()

        return min(
            sum(count * least(tables, decision) for decision, count in self.costs.state.items())
            for tables in map(self.tables, self._suiting(name))
        )

    @functools.cached_property
    def costs(self) -> CostGraph:
        return CostGraph(self.graph, self.devices, self.model, self._given)

    @functools.cached_property
    def meshes(self) -> list[Mesh]:
        constraints = {decision.space.constrained for decision in self.costs.kinds}
        return meshes(self.devices, constraints, self._settled, self.costs.ranks)

    def tables(self, mesh: Mesh) -> CostTables:
        if mesh not in self._tables:
            self._tables[mesh] = CostTables(self.costs, mesh, self._reshard_costs)
        return self._tables[mesh]

    @functools.cached_property
    def _schedule(self) -> MessageSchedule:
        return MessageSchedule(self.costs.reduction())

    def _suiting(self, name: str) -> list[Mesh]:
        if name == "auto":
            return self.meshes
        return Preset(name).meshes(self.meshes, {decision.role for decision in self.costs.kinds})

    def _preset_candidates(self) -> list[tuple[str, Mesh]]:
        """The presets that apply, with their meshes. Where constraints need many axes, little is left of any."""
        found = []
        for name in STRATEGIES[1:] if len(self.meshes[0].shape) <= FREE_AXES else ():
            with contextlib.suppress(StrategyError):
                found += [(name, mesh) for mesh in self._suiting(name)]
        return found

    def _best(self, candidates: list[tuple[str, Mesh]], price: float, best: _Found | None = None) -> _Found:
        """The best plan, by best-first search: advance the lowest bound until it can't beat the incumbent."""
        solvers = {candidate: self._solver(*candidate, price) for candidate in candidates}
        while solvers:
            candidate = min(solvers, key=lambda candidate: _rank(solvers[candidate].bound, candidate[1]))
            solver, mesh = solvers[candidate], candidate[1]
            if best and _rank(solver.bound * (1 + TOLERANCE), mesh) >= _rank(best.cost, best.mesh):
                break
            if (*candidate, price) not in self._found and not solver.advance():
                cost, chosen = solver.finish()
                self._found[*candidate, price] = _Found(cost, mesh, chosen)
            self._bounds.setdefault(candidate, {})[price] = solver.bound
            if found := self._found.get((*candidate, price)):
                del solvers[candidate]
                best = min(best or found, found, key=lambda each: _rank(each.cost, each.mesh))
        assert best is not None
        return best

    def _solver(self, name: str, mesh: Mesh, price: float) -> RelaxationSolver | CoordinateDescent:
        objective = Objective(self.tables(mesh), price, None if name == "auto" else Preset(name))
        bound = self._bound(name, mesh, price)
        if len(mesh.shape) > FREE_AXES:
            return CoordinateDescent(objective, bound)
        return RelaxationSolver(objective, self._schedule, bound)

    def _bound(self, name: str, mesh: Mesh, price: float) -> float:
        """The best known bound. The optimum is concave and rising in the price, and no preset's is below auto's."""
        known = {0.0: self.costs.unsplit_seconds / self.devices} | self._bounds.get((name, mesh), {})
        bounds = [bound for other, bound in known.items() if other <= price]
        bounds += [
            known[low] + (known[high] - known[low]) * (price - low) / (high - low)
            for low, high in itertools.product(known, known)
            if low < price < high
        ]
        return max(*bounds, 0.0 if name == "auto" else self._bound("auto", mesh, price))


def _rank(cost: float, mesh: Mesh) -> float:
    """The cost by which plans are ranked. Of equal ones, that with fewer mesh axes wins."""
    return cost * (1 + 2 * TOLERANCE * len(mesh.shape))


def _replicated(graph: Graph, cluster: Cluster) -> ShardingPlan:
    mesh = Mesh((1,))
    inputs, state, outputs = (
        tuple(Sharding.replicated(mesh, value.ndim) for value in group)
        for group in (graph.inputs, graph.state, graph.outputs)
    )
    return ShardingPlan(
        graph,
        mesh,
        cluster,
        inputs,
        state,
        outputs,
        tuple(replicated_strategy(node, mesh) for node in graph.nodes),
        {},
    )
