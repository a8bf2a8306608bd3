"""The Program of a step in micro-batches, or of one stage of a pipeline.

One micro-batch is lowered, as any graph is, but fused only within each part of the step. The Program's schedule
then repeats the forward and the backward part, which has a copy for each micro-batch that may be in flight.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from ....ir.attribution import Attribution
from ....ir.graph import Graph, Node, Value
from ....ir.primitives.collective import Collect, Dispatch
from ....ir.primitives.creation import Constant
from ....ir.primitives.elementwise import Cast
from ....ir.primitives.markers import Marker
from ....ir.primitives.pipeline import COMBINING, Accumulate, Carried, Carry, MicroBatchIndex, Receive, Send
from ....ir.primitives.reduction import neutral
from ....ir.tags import Phase
from ....passes.loop_phases import loop_of
from ....spmd.schedule import turns
from .arena import lay_out
from .fusion import fuse
from .in_place import written_in_place
from .kernel import Argument
from .lower import calls_of, lower
from .program import Call, KernelCall, Program
from .schedule import without_dead
from .statements import Operation, PrimitiveCall
from .translation import Translator, translate
from .views import Buffer, View


def lower_step(graph: Graph) -> Program:
    """`lower`, for a rank's graph that may loop over micro-batches, and send to other stages."""
    if any(isinstance(node.primitive, MicroBatchIndex | Receive | Send) for node in graph.nodes):
        graph = _in_running_order(graph)
    if not (loop := loop_of(graph)):
        return lower(graph)
    actions, inputs, state, outputs = translate(graph)
    cells = _Cells(actions)
    parts = [fuse(part) for part in _parts(written_in_place(without_dead(cells.actions)), loop.in_flight)]
    calls = iter(_renamed(calls_of([group for part in parts for group in part]), cells.homes))
    before, forward, backward, after = (list(itertools.islice(calls, len(part))) for part in parts)

    outside = _in_arena(before + after)
    lasting = [
        buffer for buffer in _in_arena(forward + backward) if buffer in outside or buffer in cells.held
    ]
    saved = _in_arena(forward).keys() & _in_arena(backward).keys() - set(lasting)
    saved_in_order = [buffer for buffer in _in_arena(forward) if buffer in saved]
    slots = [{buffer: Buffer(buffer.type) for buffer in saved_in_order} for _ in range(loop.in_flight - 1)]
    lasting += [*saved_in_order, *(buffer for slot in slots for buffer in slot.values())]
    holding = PrimitiveCall(Marker(), (), tuple(buffer.view for buffer in lasting), Attribution())
    offsets, arena_bytes = lay_out([*before, holding, *forward, *backward, holding, *after])

    passes = [forward, backward, *(_renamed(part, slot) for slot in slots for part in (forward, backward))]
    edges = itertools.accumulate(map(len, [before, *passes, after]), initial=0)
    first, *spans, last = itertools.starmap(range, itertools.pairwise(edges))
    repeated = [
        spans[2 * (index % loop.in_flight) + is_backward]
        for is_backward, index in turns(loop.count, loop.in_flight)
    ]
    return Program(
        tuple(itertools.chain(before, *passes, after)),
        *(inputs, state, outputs),
        MappingProxyType(offsets),
        arena_bytes,
        tuple(span for span in (first, *repeated, last) if span),
    )


def _in_running_order(graph: Graph) -> Graph:
    def own(node: Node) -> Node:
        match node.primitive:
            case Send(channel, copies):
                return replace(node, primitive=Dispatch((), 0, channel, copies))
            case Receive(channel, type, returns=returns):
                return replace(node, primitive=Collect((), 0, channel, type, returns))
            case Accumulate():
                return replace(node, tags=replace(node.tags, phase=Phase.LOOP))
        return node

    def time(node: Node) -> int:
        return -1 if isinstance(node.primitive, Constant) else node.tags.phase

    end = Node(
        Marker(), (), (), *Attribution().with_tags(phase=Phase.AFTER)
    )  # Results are written with the last node's attribution.
    return replace(graph, nodes=(*sorted(map(own, graph.nodes), key=time), end))


class _Cells:
    """Makes statements of the loop's primitives. Each keeps a cell of memory from one micro-batch to the next.

    While it is fused a cell counts as state, which may be read and then overwritten.
    """

    def __init__(self, actions: Sequence[Operation]) -> None:
        self.homes: dict[Buffer, Buffer] = {}
        """Where each cell lies in the arena."""
        calls = [action for action in actions if isinstance(action, PrimitiveCall)]
        self._carried = {
            call.primitive.slot: self._cell(*call.targets)
            for call in calls
            if isinstance(call.primitive, Carried)
        }
        writers = {target.buffer: action for action in actions for target in action.targets}
        placed: dict[Operation, list[Operation]] = defaultdict(list)
        for action in actions:
            placed[action].append(action)
            if isinstance(action, PrimitiveCall) and (statements := self._statements(action)) is not None:
                placed[action].pop()
                # A gradient is added as soon as it is made, and so in the kernel that makes it.
                maker = isinstance(action.primitive, Accumulate) and writers.get(action.operands[0].buffer)
                placed[maker if maker and maker.attribution.tags.phase is Phase.LOOP else action] += (
                    statements
                )
        self.actions = [each for action in actions for each in placed[action]]
        self.held = set(self.homes.values())

    def _cell(self, home: View) -> View:
        cell = Buffer(home.type, "state")
        self.homes[cell] = home.buffer
        return cell.view

    def _statements(self, call: PrimitiveCall) -> list[Operation] | None:
        out = Translator()

        def begin(cell: View, first: View) -> None:
            out.attribution = call.attribution.with_tags(phase=Phase.BEFORE, trip_count=1)
            out.assign(cell, first)
            out.attribution = call.attribution

        def applied(node: Node, *operands: View) -> View:
            return out.view(out.node(node, list(operands))[0])

        out.attribution = call.attribution
        match call.primitive, call.operands:
            case MicroBatchIndex(), ():
                (index,) = call.targets
                begin(cell := self._cell(Buffer(index.type).view), View.filled(index.type, 0))
                out.assign(index, cell)
                out.emit("add", cell, index, View.filled(index.type, 1))
            case Carry(slot), ():
                out.assign(call.targets[0], self._carried[slot])
            case Carried(slot), (_, following):
                out.assign(self._carried[slot], following)
            case Accumulate(combine), (term,):
                cell = self._cell(*call.targets)
                begin(cell, View.filled(cell.type, neutral(combine, cell.dtype)))
                if term.dtype != cell.dtype:
                    term = applied(
                        Node(Cast(cell.dtype), (Value(term.type),), (Value(cell.type),), *call.attribution),
                        term,
                    )
                order = sorted(range(len(term.shape)), key=lambda axis: -abs(term.strides[axis]))
                out.emit(
                    COMBINING[combine].function, *(view.transposed(order) for view in (cell, cell, term))
                )
            case _:
                return None
        return out.actions


def _parts(actions: Sequence[Operation], in_flight: int) -> list[list[Operation]]:
    """Before the loop, the forward part, the backward part, and after. With none in flight the two are one."""
    before, loop, after = (
        [each for each in actions if each.attribution.tags.phase is phase] for phase in Phase
    )
    returns = (
        place
        for place, action in enumerate(loop)
        if isinstance(action, PrimitiveCall)
        and isinstance(action.primitive, Collect)
        and action.primitive.returns
    )
    turn = next(returns) if in_flight > 1 else len(loop)
    return [before, loop[:turn], loop[turn:], after]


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
