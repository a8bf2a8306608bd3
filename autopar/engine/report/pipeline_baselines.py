"""Baselines with Megatron-LM's tensor, pipeline and data parallelism (Narayanan et al., SC 2021).

Matmuls are sharded over the devices of a host, and the micro-batch over the hosts, with ZeRO-1. The stages are cut
between layers, and may have unequally many. Each baseline gets its best schedule, and recomputes no more than it must.
"""

import contextlib
from collections.abc import Sequence

from ..passes.loop_phases import loop_of
from ..planner.cost.micro_batches import batch_dimensions
from ..planner.memory.fit import Problem, fit_baseline
from ..planner.memory.fitted_plan import FittedPlan
from ..planner.pipeline.megatron import megatron_layout
from ..planner.pipeline.plan import Plan
from ..planner.pipeline.split import Stage
from ..planner.pipeline.stage_assignment import StageError
from ..planner.pipeline.stage_search import StageDoesNotFit, StageSearch
from ..planner.search.presets import StrategyError
from ..sharding.constraints import ConstraintError
from ..sharding.layout import ParallelLayout
from ..sharding.sharding import Sharding
from .comparison import Comparison
from .pipeline import PipelineReport
from .text import Report


def comparison_of(chosen: Report, input_shardings: Sequence[Sharding | None]) -> Comparison:
    """The plan's Comparison, with the pipelines among its baselines if the graph has micro-batches."""
    if not loop_of(chosen.graph):
        return Comparison(chosen, input_shardings)
    comparison = Comparison(chosen, ())
    stage_search = StageSearch(chosen.graph, chosen.devices, chosen.plan.cluster, whole_layers=True)
    rows = max((value.shape[axis] for value, axis in batch_dimensions(chosen.graph)), default=1)
    for count in stage_search.counts() if stage_search.stage_cuts.layers > 1 else ():
        layout = megatron_layout(chosen.devices // count, stage_search.cluster)
        if (layout.data or 1) <= rows:
            with contextlib.suppress(ConstraintError, StageError, StrategyError):
                report = PipelineReport(_megatron(stage_search, count, layout, chosen.memory_limit))
                comparison.baselines[f"megatron_t{layout.tensor}_p{count}_d{layout.data}"] = report
    return comparison


def _megatron(stage_search: StageSearch, count: int, layout: ParallelLayout, limit: int | None) -> Plan:
    def planned(stage: Stage, devices: int) -> FittedPlan:
        return fit_baseline(Problem(stage.graph, devices, stage_search.cluster), "auto", limit, layout)

    try:
        return stage_search.balanced(count, planned)
    except StageDoesNotFit as error:
        return error.pipeline
