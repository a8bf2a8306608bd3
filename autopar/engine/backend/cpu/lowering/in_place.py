"""Copy elision: results that are written straight to where they would otherwise be copied or added."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ....ir.primitives.fused_scores import WIDTH, FusedScores
from .statements import Operation, PrimitiveCall, Statement
from .views import Buffer, View


def written_in_place(operations: Sequence[Operation]) -> Sequence[Operation]:
    attending = [
        x for x in operations if isinstance(x, PrimitiveCall) and isinstance(x.primitive, FusedScores)
    ]
    scatters = [x for x in operations if isinstance(x, Statement) and x.table and x.operation == "combine"]
    if not attending and not scatters:
        return operations
    rewrite = _InPlaceRewrite(operations)
    for call in attending:
        assert isinstance(call.primitive, FusedScores)
        results = zip(call.targets, call.primitive.result_axes, strict=True)
        targets = (rewrite.destination(target) if WIDTH in axes else target for target, axes in results)
        rewrite.changed[call] = replace(call, targets=tuple(targets))
    for scatter in scatters:
        rewrite.scatter_onto_addend(scatter)
    return list(filter(None, (rewrite.changed.get(operation, operation) for operation in operations)))


def _is_whole(view: View) -> bool:
    return view.buffer.home == "arena" and view == view.buffer.view.flattened()


class _InPlaceRewrite:
    def __init__(self, operations: Sequence[Operation]) -> None:
        self.position = {operation: position for position, operation in enumerate(operations)}
        self.changed: dict[Operation, Operation | None] = {}
        self.consumers: dict[Buffer, list[Operation]] = defaultdict(list)
        self.producers: dict[Buffer, list[Operation]] = defaultdict(list)
        for operation in operations:
            for view in operation.operands:
                self.consumers[view.buffer].append(operation)
            for view in operation.targets:
                self.producers[view.buffer].append(operation)

    def destination(self, result: View) -> View:
        """The view that a result of attention is copied to, such as its slice of a fused QKV projection's gradient."""
        match self.consumers[result.buffer]:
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
        """Scatter straight into the dense tensor that the result is added to, as in a tied embedding's gradient."""
        match self.consumers[scatter.target.buffer]:
            case [Statement("add", total, terms) as addition] if all(map(_is_whole, (total, *terms))):
                dense = terms[terms[0].buffer is scatter.target.buffer].buffer
            case _:
                return
        match self.producers[dense]:
            case [Statement() as first] if (
                scatter.combine == "sum"
                and self.consumers[dense] == [addition]
                and not first.accumulates
                and self.position[first] < self.position[scatter]
                and self.changed.keys().isdisjoint((first, addition))
            ):
                self.changed[addition] = None
                self.changed[first] = replace(first, target=first.target._replace(buffer=total.buffer))
                self.changed[scatter] = replace(
                    scatter, target=scatter.target._replace(buffer=total.buffer), continues=True
                )
