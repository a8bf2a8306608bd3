"""The lowered program: a rank's step as flat lists of calls."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ....ir.attribution import Attribution
from ....ir.primitives.experts import WEIGHTS, ExpertsBase
from ....ir.primitives.token_exchange import TokenExchange
from ....ir.tags import Part
from ....planner.cost.experts import expert_scratch_bytes
from .kernel import Argument, Kernel
from .statements import PrimitiveCall
from .views import Buffer


@dataclass(frozen=True, eq=False)
class KernelCall:
    kernel: Kernel
    arguments: tuple[Argument, ...]
    attributions: tuple[Attribution, ...]

    @property
    def buffers(self) -> list[Buffer]:
        return [argument.buffer for argument in self.arguments]

    @property
    def name(self) -> str:
        return str(self.kernel)


Call = KernelCall | PrimitiveCall


def _temporary_bytes(call: Call) -> int:
    """The most that a call allocates outside the arena, for arrays whose sizes depend on the experts' routing."""
    match call:
        case PrimitiveCall(ExpertsBase() as experts, _, operands):
            return expert_scratch_bytes(experts, operands[1].type, operands[WEIGHTS.start].type, widens=True)
        case PrimitiveCall(TokenExchange() as exchange, _, (x, choices)):
            return exchange.most_rows_in_flight(choices.shape[1]) * x.shape[1] * x.dtype.itemsize
    return 0


@dataclass(frozen=True, eq=False, repr=False)
class CpuProgram:
    parts: Mapping[Part, Sequence[Sequence[Call]]]
    """The calls of each part, for each activation slot. Micro-batch `i` uses slot `i` modulo their number."""
    inputs: tuple[Buffer, ...]
    state: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    offsets: Mapping[Buffer, int]
    """Where each buffer of the arena starts in it, in bytes."""
    arena_bytes: int
    message_bytes: int = 0

    @functools.cached_property
    def calls(self) -> tuple[Call, ...]:
        return tuple(call for slots in self.parts.values() for calls in slots for call in calls)

    @property
    def memory_bytes(self) -> int:
        ends = (*self.state, *self.inputs, *self.outputs)
        temporaries = max(map(_temporary_bytes, self.calls), default=0)
        return (
            self.arena_bytes + temporaries + sum(buffer.type.nbytes for buffer in ends) + self.message_bytes
        )

    def __repr__(self) -> str:
        return f"Program({len(self.calls)} calls, an arena of {self.arena_bytes} bytes)"

    def __str__(self) -> str:
        names = {buffer: f"@{offset}" for buffer, offset in self.offsets.items()}
        for buffers in (self.inputs, self.state, self.outputs):
            names.update((buffer, f"{buffer.home}{index}") for index, buffer in enumerate(buffers))
        lines = [repr(self)]
        for call in self.calls:
            used = ", ".join(f"{names.get(buffer, buffer.home)}: {buffer.type}" for buffer in call.buffers)
            lines.append(f"  {call.name}({used})")
        return "\n".join(lines)
