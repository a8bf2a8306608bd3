"""Lowering the parts of a step with a micro-batch loop into one arena.

One micro-batch is lowered, and fused only within each part. The forward and the backward part then get a copy
of their calls for each micro-batch that may be in flight, with its own slot for the saved activations.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ....ir.attribution import Attribution
from ....ir.graph import Value
from ....ir.primitive import Primitive
from ....spmd.outline import Outline
from ....spmd.schedule import Part
from .arena import lay_out
from .in_flight import received_in_place
from .kernel import Argument
from .program import Call, KernelCall
from .statements import Operation, PrimitiveCall
from .translation import Tensor, Translation, Translator
from .views import Buffer, View


@dataclass(frozen=True)
class PartBoundary(Primitive):
    """Ends a part in a list of operations, and keeps its operands alive in the arena."""

    @property
    def has_effects(self) -> bool:
        return True


def _boundary(buffers: Iterable[Buffer] = ()) -> PrimitiveCall:
    return PrimitiveCall(PartBoundary(), (), tuple(buffer.view for buffer in buffers), Attribution())


def translate_parts(outline: Outline) -> tuple[Translation, list[Buffer]]:
    """The operations of all parts, each ended by a boundary, and the accumulators.

    Until fusion is done an accumulator counts as state, which may be read and then overwritten.
    """
    inputs = tuple(Buffer(value.type, "input") for value in outline.inputs)
    state = tuple(Buffer(value.type, "state") for value in outline.state)
    outputs = tuple(Buffer(value.type, "output") for value in outline.outputs)
    accumulators = [Buffer(value.type, "state") for value in outline.accumulators]
    homes = dict(
        zip(
            (*outline.inputs, *outline.state, *outline.accumulators),
            (*inputs, *state, *accumulators),
            strict=True,
        )
    )
    tensors: dict[Value, Tensor] = {value: buffer.view for value, buffer in homes.items()}
    translator = Translator()
    for part, graph in outline.parts.items():
        results = translator.graph(graph, [tensors[value] for value in (*graph.inputs, *graph.state)])
        targets = [homes[value] for value in graph.state]
        if part is max(outline.parts):
            translator.write([*outputs, *targets], results)
        else:
            tensors.update(zip(graph.outputs, results, strict=False))
            translator.write(targets, results[len(graph.outputs) :])
        for value, first in outline.accumulators.items() if part is Part.PROLOGUE else ():
            translator.assign(homes[value].view, View.filled(value.type, first))
        translator.operations.append(_boundary())
    return Translation(received_in_place(translator.operations), inputs, state, outputs), accumulators


def split_at_boundaries(operations: Sequence[Operation]) -> list[list[Operation]]:
    parts: list[list[Operation]] = [[]]
    for operation in operations:
        if isinstance(operation, PrimitiveCall) and isinstance(operation.primitive, PartBoundary):
            parts.append([])
        else:
            parts[-1].append(operation)
    return parts[:-1]


def lay_out_parts(
    parts: Mapping[Part, Sequence[Call]], accumulators: Sequence[Buffer], in_flight: int
) -> tuple[dict[Part, list[list[Call]]], dict[Buffer, int], int]:
    """The calls of each part for each slot, the offsets in the arena, and the arena's size."""
    homes = {buffer: Buffer(buffer.type) for buffer in accumulators}
    before, forward, backward, after = (_renamed(parts.get(part, ()), homes) for part in Part)
    outside = _in_arena(before + after)
    lasting = {buffer: None for buffer in _in_arena(forward + backward) if buffer in outside}
    read_back = _in_arena(backward)
    saved = [buffer for buffer in _in_arena(forward) if buffer in read_back and buffer not in lasting]
    slots = [{buffer: Buffer(buffer.type) for buffer in saved} for _ in range(in_flight - 1)]
    holding = _boundary([*lasting, *saved, *(buffer for slot in slots for buffer in slot.values())])
    offsets, arena_bytes = lay_out([*before, holding, *forward, *backward, holding, *after])
    passes = ([calls, *(_renamed(calls, slot) for slot in slots)] for calls in (forward, backward))
    copies = dict(zip(Part, ([before], *passes, [after]), strict=True))
    return {part: copies[part] for part in parts}, offsets, arena_bytes


def _in_arena(calls: Iterable[Call]) -> dict[Buffer, None]:
    return {buffer: None for call in calls for buffer in call.buffers if buffer.home == "arena"}


def _renamed(calls: Iterable[Call], names: Mapping[Buffer, Buffer]) -> list[Call]:
    def views(group: Sequence[View]) -> tuple[View, ...]:
        return tuple(view._replace(buffer=names.get(view.buffer, view.buffer)) for view in group)

    def renamed(call: Call) -> Call:
        if isinstance(call, KernelCall):
            arguments = (Argument(names.get(buffer, buffer), offset) for buffer, offset in call.arguments)
            return replace(call, arguments=tuple(arguments))
        return replace(call, targets=views(call.targets), operands=views(call.operands))

    return [call if names.keys().isdisjoint(call.buffers) else renamed(call) for call in calls]
