"""One forward, one backward: the order in which a stage runs its passes, and when it does."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

MOST_WARMUP_DEPTH = 2


def in_flight(count: int, later_stages: int, warmup_depth: int) -> int:
    """How many of `count` micro-batches a stage starts before its first backward pass.

    A `warmup_depth` of 1 keeps one in each later stage. With 2 there is one on each link too, so that messages travel
    while the stages compute, at the price of more activations.
    """
    return min(count, 1 + warmup_depth * later_stages)


class Turn(NamedTuple):
    is_backward: bool
    micro_batch: int


def turns(count: int, in_flight: int) -> list[Turn]:
    """A stage fills the pipeline behind it, and then frees one micro-batch's activations before it makes more."""
    found = [Turn(False, index) for index in range(in_flight)]
    for index in range(count):
        found += [Turn(True, index), *([Turn(False, index + in_flight)] if index + in_flight < count else [])]
    return found


class StageTimes(NamedTuple):
    """Seconds. The pairs are for one micro-batch: forward, and backward."""

    before: float
    passes: tuple[float, float]
    messages: tuple[float, float]
    """On the link, for what each pass receives."""
    after: float


class Span(NamedTuple):
    kind: Literal["before", "forward", "backward", "after"]
    micro_batch: int | None
    start: float
    end: float


def timeline(stages: Sequence[StageTimes], in_flight_counts: Sequence[int], count: int) -> list[list[Span]]:
    """What each stage does when, with so many in flight.

    A forward pass awaits the message of the stage before, and a backward pass that of the one after. Each way,
    a link carries one message at a time.
    """
    spans = [[Span("before", None, 0.0, stage.before)] for stage in stages]
    pending = [turns(count, in_flight_count)[::-1] for in_flight_count in in_flight_counts]
    ends: dict[tuple[int, Turn], float] = {}
    arrivals = [[0.0, 0.0] for _ in stages]
    while any(pending):
        for index, (stage, own, left) in enumerate(zip(stages, spans, pending, strict=True)):
            while left:
                way, micro_batch = turn = left[-1]
                other = index + 1 if way else index - 1
                if 0 <= other < len(stages) and (not way or in_flight_counts[index] > 1 or count == 1):
                    if (other, turn) not in ends:
                        break
                    arrivals[index][way] = max(arrivals[index][way], ends[other, turn]) + stage.messages[way]
                start = max(own[-1].end, arrivals[index][way])
                ends[index, left.pop()] = end = start + stage.passes[way]
                own.append(Span("backward" if way else "forward", micro_batch, start, end))
    for stage, own in zip(stages, spans, strict=True):
        own.append(Span("after", None, own[-1].end, own[-1].end + stage.after))
    return spans
