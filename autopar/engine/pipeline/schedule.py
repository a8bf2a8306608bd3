"""One forward, one backward: the order in which a stage runs its passes, and when it does."""

from collections.abc import Sequence
from typing import Literal, NamedTuple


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
    """Seconds. Those of the two passes are for one micro-batch."""

    before: float
    forward: float
    backward: float
    after: float
    in_flight: int


class Span(NamedTuple):
    kind: Literal["before", "forward", "backward", "after"]
    micro_batch: int | None
    start: float
    end: float


def timeline(stages: Sequence[StageTimes], count: int) -> list[list[Span]]:
    """What each stage does when. A forward pass awaits the stage before, and a backward pass the one after."""
    spans = [[Span("before", None, 0.0, stage.before)] for stage in stages]
    pending = [turns(count, stage.in_flight)[::-1] for stage in stages]
    ends: dict[tuple[int, Turn], float] = {}
    returns = [stage.in_flight > 1 or count == 1 for stage in stages]
    while any(pending):
        for index, (stage, own, left) in enumerate(zip(stages, spans, pending, strict=True)):
            while left:
                turn = left[-1]
                other = index + 1 if turn.is_backward else index - 1
                awaits = 0 <= other < len(stages) and (not turn.is_backward or returns[index])
                if awaits and (other, turn) not in ends:
                    break
                start = max(own[-1].end, ends[other, turn] if awaits else 0.0)
                ends[index, turn] = start + (stage.backward if turn.is_backward else stage.forward)
                own.append(
                    Span(
                        "backward" if turn.is_backward else "forward",
                        turn.micro_batch,
                        start,
                        ends[index, turn],
                    )
                )
                left.pop()
    for stage, own in zip(stages, spans, strict=True):
        own.append(Span("after", None, own[-1].end, own[-1].end + stage.after))
    return spans
