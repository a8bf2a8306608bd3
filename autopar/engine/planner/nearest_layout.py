"""A finished plan in the terms of Megatron-LM and torchtitan."""

import math
from typing import NamedTuple

from ..ir.graph import Graph
from ..passes.loop_phases import loop_of
from ..sharding.layout import ParallelLayout, Recompute
from .cost.micro_batches import batch_dimensions
from .memory.fitted_plan import FittedPlan
from .pipeline.plan import Plan
from .search.factor_roles import PRODUCTS


class NearestLayout(NamedTuple):
    layout: ParallelLayout
    """With every field set."""
    micro_batch: int
    """The rows that a data-parallel rank has in one micro-batch."""
    micro_batches: int
    is_exact: bool
    """Whether the plan is that layout, in every stage. If not, it shards or recomputes some tensors otherwise."""


def nearest_layout(plan: Plan) -> NearestLayout:
    """The layout of the plan, or the commonest among its stages."""
    stages = [stage_layout(plan.found[representative]) for representative in plan.representatives]
    layouts = [layout for layout, _ in stages]
    layout = max(layouts, key=layouts.count)
    rows = max((value.shape[axis] for value, axis in batch_dimensions(plan.graph)), default=1)
    return NearestLayout(
        layout._replace(stages=plan.stage_count),
        math.ceil(rows / (layout.data or 1)),
        loop.count if (loop := loop_of(plan.graph)) else 1,
        set(stages) == {(layout, True)},
    )


def stage_layout(plan: FittedPlan) -> tuple[ParallelLayout, bool]:
    """The layout that one stage is nearest to, and whether it is exactly that."""
    data, tensor, context, expert = (
        math.prod(size for size, own in zip(plan.mesh.shape, plan.axes, strict=False) if own == name)
        for name in ("data", "tensor", "context", "expert")
    )
    recompute = plan.recompute or _nearest_mode(plan.graph)
    layout = ParallelLayout(data * expert, tensor, context, expert, None, plan.zero or 0, recompute)
    return layout, plan.follows_layout and (plan.recompute is not None or recompute == "none")


def pins_of(stage: FittedPlan) -> ParallelLayout:
    """The pins that give a stage its layout again. Data parallelism has the rest of its devices."""
    return stage_layout(stage)[0]._replace(data=None, recompute=stage.recompute)


def _nearest_mode(graph: Graph) -> Recompute:
    """Recomputation is "full" if most matmuls of the forward pass run twice."""
    if not any(node.tags.is_remat for node in graph.nodes):
        return "none"
    matmuls = [node.tags for node in graph.nodes if isinstance(node.primitive, PRODUCTS)]
    again, first = sum(tags.is_remat for tags in matmuls), sum(not tags.backward for tags in matmuls)
    return "full" if 2 * again > first else "selective"
