"""A rank's step as a flat list of calls."""

from collections.abc import Mapping
from dataclasses import dataclass

from ....ir.attribution import Attribution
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


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    calls: tuple[Call, ...]
    inputs: tuple[Buffer, ...]
    state: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    offsets: Mapping[Buffer, int]
    """Where each buffer of the arena starts in it, in bytes."""
    arena_bytes: int
    schedule: tuple[range, ...] = ()
    """The spans of `calls` that a step runs, in order, some many times. Empty for all of them, once."""

    @property
    def spans(self) -> tuple[range, ...]:
        return self.schedule or (range(len(self.calls)),)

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
