"""Baselines with Megatron-LM's tensor, pipeline and data parallelism (Narayanan et al., SC 2021).

The stages have equally many layers, with activation checkpointing of each. Matmuls are sharded over the devices of a
host, and the micro-batch over the hosts.
"""

import contextlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from ..ir.graph import Graph, Node
from ..passes.loop_phases import loop_of
from ..planner.cost.micro_batches import batch_dimensions
from ..planner.memory.fit import Problem, fit
from ..planner.memory.fitted_plan import FittedPlan
from ..planner.pipeline.plan import Plan
from ..planner.pipeline.split import Stage
from ..planner.pipeline.stage_assignment import StageError, is_everywhere
from ..planner.pipeline.stage_search import StageSearch
from ..planner.search.presets import StrategyError
from ..sharding.constraints import ConstraintError
from ..sharding.sharding import Mesh, Sharding
from .comparison import Comparison
from .pipeline import PipelineReport
from .text import Report


def comparison_of(chosen: Report, input_shardings: Sequence[Sharding | None]) -> Comparison:
    """The plan's Comparison, with the pipelines among its baselines if the graph has micro-batches."""
    if not loop_of(chosen.graph):
        return Comparison(chosen, input_shardings)
    comparison = Comparison(chosen, ())
    stage_search = StageSearch(_recomputing_each_layer(chosen.graph), chosen.devices, chosen.plan.cluster)
    layers = list(dict.fromkeys(filter(None, map(_layer, stage_search.forward_nodes))))
    rows = max((value.shape[axis] for value, axis in batch_dimensions(chosen.graph)), default=1)
    for count in stage_search.counts() if layers else ():
        ranks_per_stage = chosen.devices // count
        tensor = math.gcd(ranks_per_stage, stage_search.cluster.devices_per_host or ranks_per_stage)
        if len(layers) % count == 0 and ranks_per_stage // tensor <= rows:
            stage_of = {layer: index * count // len(layers) for index, layer in enumerate(layers)}
            preferred_stages = list(
                itertools.accumulate(
                    (stage_of.get(_layer(node), 0) for node in stage_search.forward_nodes), max
                )
            )
            with contextlib.suppress(ConstraintError, StageError, StrategyError):
                pipeline = _megatron(stage_search, count, preferred_stages, tensor, chosen.memory_limit)
                comparison.baselines[f"megatron_t{tensor}_p{count}_d{ranks_per_stage // tensor}"] = (
                    PipelineReport(pipeline)
                )
    return comparison


def _megatron(
    stage_search: StageSearch, count: int, preferred_stages: list[int], tensor: int, limit: int | None
) -> Plan:
    def planned(stage: Stage, devices: int) -> FittedPlan:
        mesh = Mesh((devices // tensor, tensor) if 1 < tensor < devices else (devices,))
        strategy = (
            "data_parallel" if tensor == 1 else "megatron" if tensor == devices else "megatron_data_parallel"
        )
        # A scalar's sharding leaves nothing to choose but the mesh.
        state = [
            Sharding.replicated(mesh, value.ndim) if is_everywhere(value) else None
            for value in stage.graph.state
        ]
        return fit(Problem(stage.graph, devices, stage_search.cluster, None, state), strategy).annotated(
            memory_limit=limit
        )

    pipeline = stage_search.pipeline(count, preferred_stages, planned)
    assert pipeline is not None
    return pipeline


def _layer(node: Node) -> tuple[str, ...]:
    """The path of the outermost numbered Cell that the node is in, if any."""
    cells = node.origin.cells
    return next(
        (cells[:depth] for depth, cell in enumerate(cells, 1) if cell.partition("-")[0].isdecimal()), ()
    )


def _recomputing_each_layer(graph: Graph) -> Graph:
    marks: dict[tuple[str, ...], int] = {(): 0}
    nodes = (
        node
        if node.tags.backward
        else replace(node, tags=replace(node.tags, recompute=marks.setdefault(_layer(node), len(marks))))
        for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))
