"""The pipelines that Megatron-LM makes, to compare a plan with.

Each stage has as many layers, and recomputes each of them. Its products are split among the devices of a host,
and its micro-batch among the hosts.
"""

import contextlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from ..ir.graph import Graph, Node
from ..planner import FittedPlan, Layout, Mesh, StrategyError, fit
from ..planner.comparison import Comparison
from ..planner.repetition import batch_dimensions, loop_of
from ..planner.report import Report
from .choice import Stager
from .plan import Pipeline
from .report import PipelineReport
from .splitting import Stage
from .staging import StageError, is_everywhere


def comparison_of(chosen: Report, input_layouts: Sequence[Layout | None]) -> Comparison:
    """With the pipelines among its baselines, if the graph has micro-batches."""
    if not loop_of(chosen.graph):
        return Comparison(chosen, input_layouts)
    comparison = Comparison(chosen, ())
    stager = Stager(_recomputing_each_layer(chosen.graph), chosen.devices, chosen.plan.cluster)
    layers = list(dict.fromkeys(filter(None, map(_layer, stager.line))))
    rows = max((value.shape[axis] for value, axis in batch_dimensions(chosen.graph)), default=1)
    for count in stager.counts() if layers else ():
        width = chosen.devices // count
        tensor = math.gcd(width, stager.cluster.devices_per_host or width)
        if len(layers) % count == 0 and width // tensor <= rows:
            stage_of = {layer: place * count // len(layers) for place, layer in enumerate(layers)}
            wishes = list(itertools.accumulate((stage_of.get(_layer(node), 0) for node in stager.line), max))
            with contextlib.suppress(StageError, StrategyError):
                pipeline = _megatron(stager, count, wishes, tensor, chosen.memory_limit)
                comparison.baselines[f"megatron_t{tensor}_p{count}_d{width // tensor}"] = PipelineReport(
                    pipeline
                )
    return comparison


def _megatron(stager: Stager, count: int, wishes: list[int], tensor: int, limit: int | None) -> Pipeline:
    def planned(stage: Stage, devices: int) -> FittedPlan:
        mesh = Mesh((devices // tensor, tensor) if 1 < tensor < devices else (devices,))
        strategy = (
            "data_parallel" if tensor == 1 else "megatron" if tensor == devices else "megatron_data_parallel"
        )
        # A scalar's layout leaves nothing to choose but the mesh.
        state = [
            Layout.replicated(mesh, value.ndim) if is_everywhere(value) else None
            for value in stage.graph.state
        ]
        return fit(stage.graph, devices, stager.cluster, None, state, strategy).but(memory_limit=limit)

    pipeline = stager.pipeline(count, wishes, planned)
    assert pipeline is not None
    return pipeline


def _layer(node: Node) -> tuple[str, ...]:
    """The path of the outermost numbered Cell that it is in, if any."""
    cells = node.origin.cells
    return next(
        (cells[:depth] for depth, cell in enumerate(cells, 1) if cell.partition("-")[0].isdecimal()), ()
    )


def _recomputing_each_layer(graph: Graph) -> Graph:
    marks: dict[tuple[str, ...], int] = {(): 0}
    nodes = (
        node
        if node.origin.backward
        else replace(node, origin=replace(node.origin, recompute=marks.setdefault(_layer(node), len(marks))))
        for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))
