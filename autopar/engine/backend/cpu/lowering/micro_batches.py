"""Lowering the parts of a step with a micro-batch loop into one arena.

One micro-batch is lowered, and fused only within each part. What a part saves for a later one then gets a slot
for each micro-batch that may be between the two, and the parts get a copy of their calls for each slot.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ....ir.attribution import Attribution
from ....ir.graph import Value
from ....ir.occupancy import Occupancy
from ....ir.primitive import Primitive
from ....ir.tags import EPILOGUE, PROLOGUE, Part
from ....spmd.outline import Outline
from .arena import lay_out
from .in_flight import received_in_place
from .kernel import Argument
from .program import Call, KernelCall
from .statements import Operation, PrimitiveCall
from .translation import Tensor, Translation, Translator
from .views import Buffer, View

_LONGEST_PERIOD = 3
"""The most copies of a part, over the most micro-batches in flight. More would save little memory."""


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
        if part == max(outline.parts):
            translator.write([*outputs, *targets], results)
        else:
            tensors.update(zip(graph.outputs, results, strict=False))
            translator.write(targets, results[len(graph.outputs) :])
        for value, first in outline.accumulators.items() if part == PROLOGUE else ():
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
    parts: Mapping[Part, Sequence[Call]], accumulators: Sequence[Buffer], occupancy: Occupancy
) -> tuple[dict[Part, list[list[Call]]], dict[Buffer, int], int]:
    """The calls of each part for each slot, the offsets in the arena, and the arena's size."""
    homes = {buffer: Buffer(buffer.type) for buffer in accumulators}
    loop = {part: _renamed(calls, homes) for part, calls in parts.items()}
    before, after = loop.pop(PROLOGUE, []), loop.pop(EPILOGUE, [])
    body, outside = [call for calls in loop.values() for call in calls], _in_arena(before + after)
    lasting = [buffer for buffer in _in_arena(body) if buffer in outside]
    slots = {
        buffer: [buffer, *(Buffer(buffer.type) for _ in range(count - 1))]
        for buffer, count in _slot_counts(loop, occupancy).items()
        if buffer not in outside
    }
    holding = _boundary([*lasting, *(buffer for own in slots.values() for buffer in own)])
    offsets, arena_bytes = lay_out([*before, holding, *body, holding, *after])

    def for_each_slot(calls: list[Call]) -> list[list[Call]]:
        own = {buffer: slots[buffer] for buffer in _in_arena(calls) if len(slots.get(buffer, ())) > 1}
        return [
            _renamed(calls, {buffer: each[index % len(each)] for buffer, each in own.items()})
            for index in range(math.lcm(*map(len, own.values())))
        ]

    copies = {PROLOGUE: [before], EPILOGUE: [after]} | {part: for_each_slot(loop[part]) for part in loop}
    return {part: copies[part] for part in parts}, offsets, arena_bytes


def _slot_counts(loop: Mapping[Part, Sequence[Call]], occupancy: Occupancy) -> dict[Buffer, int]:
    """The slots of each buffer that several parts use. All counts divide one period, which keeps the copies few."""
    spans: dict[Buffer, tuple[Part, Part]] = {}
    for part, calls in loop.items():
        spans.update({buffer: (spans.get(buffer, (part,))[0], part) for buffer in _in_arena(calls)})
    spans = {buffer: (first, last) for buffer, (first, last) in spans.items() if first != last}
    needed = {span: int(occupancy.between(*span).max()) for span in set(spans.values())}

    def dividing(period: int) -> dict[Buffer, int]:
        counts = {
            least: next(n for n in range(least, period + 1) if period % n == 0) for least in needed.values()
        }
        return {buffer: counts[needed[span]] for buffer, span in spans.items()}

    most = max(needed.values(), default=1)
    options = map(dividing, range(most, _LONGEST_PERIOD * most + 1))
    return min(
        options, key=lambda counts: sum(count * buffer.type.nbytes for buffer, count in counts.items())
    )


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
