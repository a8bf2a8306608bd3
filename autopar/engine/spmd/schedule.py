"""Pipeline schedules as data: a list of actions for each stage, which the executor runs and the simulator times."""

from enum import IntEnum
from typing import NamedTuple

MOST_WARMUP_DEPTH = 2


class Part(IntEnum):
    """A part of a stage's step. The forward and the backward part run once for each micro-batch."""

    PROLOGUE = 0
    FORWARD = 1
    BACKWARD = 2
    EPILOGUE = 3


class Action(NamedTuple):
    part: Part
    micro_batch: int = 0


Actions = tuple[Action, ...]
Schedule = tuple[Actions, ...]
"""The actions of each stage, in order."""


def in_flight(count: int, later_stages: int, warmup_depth: int) -> int:
    """How many of `count` micro-batches a stage starts before its first backward pass.

    A `warmup_depth` of 1 keeps one in each later stage. With 2 there is one on each link too, so that messages
    travel while the stages compute, at the cost of more activations.
    """
    return min(count, 1 + warmup_depth * later_stages)


def one_forward_one_backward(count: int, in_flight: int) -> Actions:
    """One stage's 1F1B schedule (Narayanan et al., "Memory-Efficient Pipeline-Parallel DNN Training", 2021).

    After the warm-up, the stage frees one micro-batch's activations before it makes another's.
    """
    actions = [Action(Part.PROLOGUE), *(Action(Part.FORWARD, index) for index in range(in_flight))]
    for index in range(count):
        actions.append(Action(Part.BACKWARD, index))
        if index + in_flight < count:
            actions.append(Action(Part.FORWARD, index + in_flight))
    return (*actions, Action(Part.EPILOGUE))
