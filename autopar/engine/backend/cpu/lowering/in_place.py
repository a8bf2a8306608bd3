"""Results that are written straight to where they would otherwise be copied or added."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ....ir.primitives.attention import Attention
from .statements import Operation, PrimitiveCall, Statement
from .views import Buffer, View


def written_in_place(actions: Sequence[Operation]) -> Sequence[Operation]:
    attending = [x for x in actions if isinstance(x, PrimitiveCall) and isinstance(x.primitive, Attention)]
    scatters = [x for x in actions if isinstance(x, Statement) and x.table and x.operation == "combine"]
    if not attending and not scatters:
        return actions
    rewrite = _InPlaceRewrite(actions)
    for call in attending:
        rewrite.changed[call] = replace(call, targets=tuple(map(rewrite.destination, call.targets)))
    for scatter in scatters:
        rewrite.scatter_onto_addend(scatter)
    return list(filter(None, (rewrite.changed.get(action, action) for action in actions)))


def _is_whole(view: View) -> bool:
    return view.buffer.home == "arena" and view == view.buffer.view.flattened()


class _InPlaceRewrite:
    def __init__(self, actions: Sequence[Operation]) -> None:
        self.place = {action: place for place, action in enumerate(actions)}
        self.changed: dict[Operation, Operation | None] = {}
        self.readers: dict[Buffer, list[Operation]] = defaultdict(list)
        self.writers: dict[Buffer, list[Operation]] = defaultdict(list)
        for action in actions:
            for view in action.operands:
                self.readers[view.buffer].append(action)
            for view in action.targets:
                self.writers[view.buffer].append(action)

    def destination(self, result: View) -> View:
        """Where a result of attention is copied to, such as its part of the gradient of a joint projection."""
        match self.readers[result.buffer]:
            case [Statement("convert", target, (source,)) as copy] if (
                _is_whole(source)
                and (target.dtype, target.buffer.home) == (source.dtype, "arena")
                and (whole := target.reshaped(result.buffer.type.shape))
            ):
                self.changed[copy] = None
                axes = list(zip(result.buffer.type.shape, result.buffer.view.strides, strict=True))
                return whole.transposed([axes.index(axis) for axis in zip(*result[2:], strict=True)])
        return result

    def scatter_onto_addend(self, scatter: Statement) -> None:
        """A tied embedding's gradient is a dense tensor plus a few rows, which need no table of their own."""
        match self.readers[scatter.target.buffer]:
            case [Statement("add", total, terms) as addition] if all(map(_is_whole, (total, *terms))):
                dense = terms[terms[0].buffer is scatter.target.buffer].buffer
            case _:
                return
        match self.writers[dense]:
            case [Statement() as first] if (
                scatter.combine == "sum"
                and self.readers[dense] == [addition]
                and not first.accumulates
                and self.place[first] < self.place[scatter]
                and self.changed.keys().isdisjoint((first, addition))
            ):
                self.changed[addition] = None
                self.changed[first] = replace(first, target=first.target._replace(buffer=total.buffer))
                self.changed[scatter] = replace(
                    scatter, target=scatter.target._replace(buffer=total.buffer), continues=True
                )
