"""Applying a function to each micro-batch of its arguments, and adding up the results."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from ..ir.attribution import attributed_to
from ..ir.builder import Builder, current_builder, is_tracing
from ..ir.graph import Value
from ..ir.primitives.elementwise import equal, select
from ..ir.primitives.pipeline import (
    CannotLoop,
    Carried,
    Carry,
    LoopInvariant,
    MicroBatchIndex,
    accumulate,
    micro_batch,
)
from ..ir.primitives.shape import slice_axis
from .state import Scope, Variable, current_scope, read, write
from .trees import leaves, map_leaves, with_leaves

_unrolls = ContextVar("unrolls", default=False)


@contextmanager
def unrolling() -> Iterator[None]:
    """Unroll micro-batch loops inside the block, tracing each micro-batch by itself."""
    token = _unrolls.set(True)
    try:
        yield
    finally:
        _unrolls.reset(token)


def is_batch(leaf: Variable) -> bool:
    return not leaf._persistent and read(leaf).ndim > 0


def summed(function: Callable[..., Any], args: Sequence[Any], count: int) -> Any:
    """The sum of `function` over `count` micro-batches, which must divide the rows of each batch argument."""
    builder = current_builder()
    if count > 1 and is_tracing() and builder is current_scope().root.builder and not _unrolls.get():
        return _in_a_loop(function, args, count, builder)

    def part(x: Value, index: int) -> Value:
        rows = x.shape[0] // count
        return slice_axis(x, 0, range(index * rows, (index + 1) * rows))

    terms = []
    for index in range(count):
        result = function(*_parts(args, functools.partial(part, index=index)))
        terms.append(list(map(read, leaves(result))))
    return _holding(result, [functools.reduce(operator.add, each) for each in zip(*terms, strict=True)])


def _in_a_loop(function: Callable[..., Any], args: Sequence[Any], count: int, builder: Builder) -> Any:
    index = MicroBatchIndex(count)()
    start = len(builder.nodes)
    with Scope(builder) as scope, unrolling():
        result = function(*_parts(args, lambda x: micro_batch(x, index, count)))
        totals = [accumulate(read(leaf)) for leaf in leaves(result)]
    body = builder.nodes[start:]
    del builder.nodes[start:]

    # Only now is it known what the body reads from outside, and which of that it writes.
    written = {variable: value for variable, value in scope.writes.items() if value is not read(variable)}
    if not all(variable._persistent for variable in written):
        raise CannotLoop("it changes a tensor from outside that is no Parameter")
    carries = {
        read(variable): Carry(slot, getattr(variable, "name", ""), value.type)()
        for slot, (variable, value) in enumerate(written.items())
    }
    inside = {index: index} | {value: value for node in body for value in node.outputs}
    for value in (value for node in body for value in node.inputs):
        if (value.builder is builder or value in carries) and value not in inside:
            # Ahead of the body, so that its gradient is accumulated after the body's.
            inside[value] = LoopInvariant()(value)
    unread = dict(carries)
    for node in body:
        for value in filter(unread.__contains__, node.inputs):
            with attributed_to(node.attribution):  # so that it is in the stage of its first consumer
                inside[value] = select(equal(index, 0), inside[value], unread.pop(value))
        builder.nodes.append(replace(node, inputs=tuple(inside.get(value, value) for value in node.inputs)))
    for slot, (variable, value) in enumerate(written.items()):
        write(variable, Carried(slot)(carries[read(variable)], value))
    return _holding(result, totals)


def _parts(args: Sequence[Any], part: Callable[[Value], Value]) -> Any:
    return map_leaves(lambda leaf: leaf._like(part(read(leaf))) if is_batch(leaf) else leaf, tuple(args))


def _holding(result: Any, values: Sequence[Value]) -> Any:
    return with_leaves(
        result, [leaf._like(value) for leaf, value in zip(leaves(result), values, strict=True)]
    )
