"""Node tags: what a node means to the passes and the planner, besides its primitive."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

WITH_RESULTS = -1
"""A value of `recompute`: even the outputs of the marked Cell are rematerialized."""


class Phase(IntEnum):
    """When a node runs, in a step that loops over micro-batches. In any other step all are BEFORE."""

    BEFORE = 0
    LOOP = 1
    AFTER = 2


class PartKind(IntEnum):
    PROLOGUE = 0
    FORWARD = 1
    BACKWARD = 2
    WEIGHT_GRADIENT = 3
    """The matmuls of the backward pass that no other stage waits for, if a zero-bubble schedule defers them."""
    EPILOGUE = 4


class Part(NamedTuple):
    """A piece of a stage's step that runs without a break. All but the first and the last run for each micro-batch."""

    kind: PartKind
    chunk: int = 0
    """Which of the stage's runs of layers it belongs to. Only an interleaved pipeline has several."""

    def position(self) -> tuple[int, ...]:
        """The sort key of the order in which one micro-batch goes through the parts."""
        is_backward = self.kind in (PartKind.BACKWARD, PartKind.WEIGHT_GRADIENT)
        return (PartKind.BACKWARD, -self.chunk, self.kind) if is_backward else self


PROLOGUE, FORWARD, EPILOGUE = Part(PartKind.PROLOGUE), Part(PartKind.FORWARD), Part(PartKind.EPILOGUE)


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
    part: Part = FORWARD
    """Its part, if it runs in the loop. FORWARD holds the backward pass too, if nothing runs between the two."""
