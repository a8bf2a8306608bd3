"""Node tags: what a node means to the passes and the planner, besides its primitive."""

from dataclasses import dataclass
from enum import IntEnum

WITH_RESULTS = -1
"""As `recompute`: even the values that leave the marked Cell are rematerialized."""


class Phase(IntEnum):
    """When a node runs, in a step that loops over micro-batches. In any other step all are BEFORE."""

    BEFORE = 0
    LOOP = 1
    AFTER = 2


@dataclass(frozen=True, slots=True)
class NodeTags:
    call: int = 0
    """Tells the calls of public ops apart: the nodes of one call, and their gradients, share it."""
    backward: bool = False
    recompute: int = 0
    """Not 0 if the user wants it rematerialized: a number for the call of the marked Cell, or WITH_RESULTS."""
    is_remat: bool = False
    """Whether it is a node of the forward pass that the backward pass runs again."""
    stage: int | None = None
    """The `pipeline_stage` of its Cell, if that or one around it has one."""
    phase: Phase = Phase.BEFORE
    trip_count: int = 1
    """How often it runs in a step."""
