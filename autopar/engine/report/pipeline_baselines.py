"""Baselines with Megatron-LM's tensor, pipeline and data parallelism (Narayanan et al., SC 2021).

Matmuls are sharded over the devices of a host, and the micro-batch over the hosts, with ZeRO-1. The stages are cut
between layers, and may have unequally many. Each baseline gets its best schedule, and recomputes no more than it must.
"""

import contextlib
import math
from collections.abc import Sequence

from ..passes.loop_phases import loop_of
from ..planner.cost.micro_batches import batch_dimensions
from ..planner.memory.fit import Problem, fit_baseline
from ..planner.memory.fitted_plan import FittedPlan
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
        ranks_per_stage = chosen.devices // count
        tensor = math.gcd(ranks_per_stage, stage_search.cluster.devices_per_host or ranks_per_stage)
        if ranks_per_stage // tensor <= rows:
            with contextlib.suppress(ConstraintError, StageError, StrategyError):
                pipeline = _megatron(stage_search, count, tensor, chosen.memory_limit)
                comparison.baselines[f"megatron_t{tensor}_p{count}_d{ranks_per_stage // tensor}"] = (
                    PipelineReport(pipeline)
                )
    return comparison


def _megatron(stage_search: StageSearch, count: int, tensor: int, limit: int | None) -> Plan:
    def planned(stage: Stage, devices: int) -> FittedPlan:
        layout = ParallelLayout(data=devices // tensor, tensor=tensor, context=1, zero=int(devices > tensor))
        return fit_baseline(Problem(stage.graph, devices, stage_search.cluster), "auto", limit, layout)

    try:
        return stage_search.balanced(count, planned)
    except StageDoesNotFit as error:
        return error.pipeline
