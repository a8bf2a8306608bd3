"""Node tags: what a node means to the passes and the planner, besides its primitive."""

from dataclasses import dataclass
from enum import IntEnum

WITH_RESULTS = -1
"""A value of `recompute`: even the outputs of the marked Cell are rematerialized."""


class Phase(IntEnum):
    """When a node runs, in a step that loops over micro-batches. In any other step all are BEFORE."""

    BEFORE = 0
    LOOP = 1
    AFTER = 2


@dataclass(frozen=True, slots=True)
class NodeTags:
    call: int = 0
    """The id of a public op's call, which that call's nodes and their gradients share."""
    backward: bool = False
    recompute: int = 0
    """Nonzero if the user asked for rematerialization: the id of the marked Cell's call, or WITH_RESULTS."""
    is_remat: bool = False
    """Whether it is a node of the forward pass that the backward pass runs again."""
    stage: int | None = None
    """The `pipeline_stage` of the innermost enclosing Cell that has one."""
    phase: Phase = Phase.BEFORE
    trip_count: int = 1
    """How often it runs in a step."""
