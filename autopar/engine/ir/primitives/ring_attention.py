"""Ring attention (Liu, Zaharia and Abbeel, 2023): the partition rule of attention whose keys are sharded too.

Each rank keeps its queries, and the keys and values go round the ring while it attends to those that it has. The
results are merged by their log-sum-exps. In the backward pass the keys' gradients follow the keys, a step behind.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from .. import random
from ..builder import bind
from ..factors import Peers
from ..graph import Value
from ..types import TensorType, accumulator
from .elementwise import cast, exp, log, maximum
from .ring_messages import Message
from .ring_schedule import Block, RingSchedule, Spans
from .shape import concat, full, pad, slice_axis

if TYPE_CHECKING:
    from .attention import Attention, AttentionGrad

Chunks = list[list[Value]]
"""Some tensors, by chunk of the sequence, which is their last axis but one."""

_Place = tuple[int, int]
"""An operand's index, and one of its chunks."""
_Sums = dict[_Place, Value]

_KEYS = (1, 2)
"""The operands that travel. A term's axis of keys is whole on every rank."""


class RingAttention:
    """Records one rank's part of an Attention, or of its gradient."""

    def __init__(self, attention: Attention, peers: Peers, operands: Sequence[Value]) -> None:
        self._attention, self._peers, self._operands = attention, peers, operands
        self._own, self._ranks = peers.position, len(peers.group)
        self._spans = [tuple(each.inputs[index][-2] for each in peers.shards) for index in (0, 1)]
        self._schedule = RingSchedule.of(attention.band, *self._spans)
        first, last = peers.shards[0].inputs, peers.shards[-1].inputs
        sharded = [index for index in range(len(operands)) if first[index] != last[index]]
        self._chunks = dict(zip(sharded, self._in_chunks(sharded), strict=True))
        """The chunks of each operand that runs along the sequence."""

    def forward(self) -> Sequence[Value]:
        totals: dict[int, tuple[Value, Value]] = {}
        spans = self._schedule.queries[self._own]
        for step, keys in self._rotating_keys():
            for block, attention, operands in self._blocks(step, keys):
                out, lse = bind(attention, operands)
                chunk, span = block.query_chunk, spans[block.query_chunk]
                found = (
                    _placed(cast(out, lse.dtype), block.queries, span),
                    _placed_lse(lse, block.queries, span),
                )
                totals[chunk] = _merged(*totals[chunk], *found) if chunk in totals else found
        out_type, lse_type = self._attention.infer(*(x.type for x in self._operands[:3]))
        results: Chunks = [[], []]
        for chunk, span in enumerate(spans):
            out, lse = totals.get(chunk) or (_filled(out_type, span, 0), _filled(lse_type, span, -math.inf))
            results[0].append(cast(out, out_type.dtype))
            results[1].append(lse)
        return self._in_order(results, [0, 0])

    def backward(self, gradient: AttentionGrad) -> Sequence[Value]:
        steps, wanted = self._schedule.steps, gradient.wanted
        travelling = [index for index in wanted if index in _KEYS and len(steps) > 1]
        sums: _Sums = {}
        arrival: Callable[[], Message] | None = None

        def receive() -> None:
            if arrival:
                places = itertools.product(travelling, range(len(self._schedule.keys[0])))
                _add(sums, zip(places, arrival().values(), strict=True))

        for (step, keys), following in zip(self._rotating_keys(), (*steps[1:], 0), strict=True):
            _add(sums, self._gradients(gradient, step, keys))
            receive()
            if leaving := [x for index in travelling for x in self._taken(sums, index, step)]:
                arrival = self._passed_on(Message.of(leaving), step, following)
        receive()
        results = [
            [cast(x, self._operands[index].dtype) for x in self._taken(sums, index, 0)] for index in wanted
        ]
        return self._in_order(results, wanted)

    def _gradients(self, gradient: AttentionGrad, step: int, keys: Chunks) -> Iterator[tuple[_Place, Value]]:
        """One step's terms of the gradients."""
        for block, attention, operands in self._blocks(step, keys):
            terms = bind(replace(gradient, attention=attention), operands)
            for index, term in zip(gradient.wanted, terms, strict=True):
                chunk, part, span = self._locate(block, index, step)
                yield (index, chunk), _placed(cast(term, accumulator(term.dtype)), part, span)

    def _taken(self, sums: _Sums, index: int, step: int) -> list[Value]:
        """Remove the chunks of an operand's gradient from `sums`. One that has had no term is zeros."""
        type = self._operands[index].type
        wide = TensorType(type.shape, accumulator(type.dtype))
        return [
            sums.pop((index, chunk)) if (index, chunk) in sums else _filled(wide, span, 0)
            for chunk, span in enumerate(self._held(index, step))
        ]

    def _held(self, index: int, step: int) -> Spans:
        """The spans of the chunks of an operand that this rank has in a step."""
        schedule = self._schedule
        return schedule.key_chunks(self._own, step) if index in _KEYS else schedule.queries[self._own]

    def _locate(self, block: Block, index: int, step: int) -> tuple[int, range, range]:
        """The block's chunk of an operand, its rows, and the chunk's."""
        chunk, part = (block.key_chunk, block.keys) if index in _KEYS else (block.query_chunk, block.queries)
        return chunk, part, self._held(index, step)[chunk]

    def _rotating_keys(self) -> Iterator[tuple[int, Chunks]]:
        """Each step with its keys and values. While the caller attends to them, the next are on their way."""
        steps, keys = self._schedule.steps, [self._chunks[index] for index in _KEYS]
        if len(steps) > 1:
            message = Message.of([*keys[0], *keys[1]])
        for step, following in itertools.pairwise(steps):
            arrival = self._passed_on(message, step, following)
            yield step, keys
            values = (message := arrival()).values()
            keys = [values[: len(values) // 2], values[len(values) // 2 :]]
        yield steps[-1], keys

    def _passed_on(self, message: Message, step: int, following: int) -> Callable[[], Message]:
        """Start to send the chunks of one step's keys to the rank that has them in the `following` step."""
        spans = itertools.cycle(self._schedule.key_chunks(self._own, following))
        types = list(map(_resized, message.types, spans))
        target, source = ((self._own + sign * (following - step)) % self._ranks for sign in (1, -1))
        return message.start(self._peers, target, source, types)

    def _blocks(self, step: int, keys: Chunks) -> Iterator[tuple[Block, Attention, list[Value]]]:
        """The blocks of a step, each with its attention and the operands."""
        schedule, roles = self._schedule, dict(enumerate(self._attention.roles, 3))
        for block in schedule.blocks(self._own, step):
            operands = list(self._operands)
            for index, chunks in (self._chunks | dict(zip(_KEYS, keys, strict=True))).items():
                chunk, part, span = self._locate(block, index, step)
                operands[index] = _part(chunks[chunk], part, span)
            for index, role in roles.items():
                if role == "counters":
                    operands[index] = random.advanced(operands[index], block.keys.start)
                elif (term := operands[index]).shape[-1:] not in ((), (1,)):
                    operands[index] = slice_axis(term, term.ndim - 1, block.keys)
            band = schedule.band.shifted(block.queries.start - block.keys.start)
            yield (
                block,
                replace(self._attention, band=band.within(len(block.queries), len(block.keys))),
                operands,
            )

    def _in_chunks(self, indices: Sequence[int]) -> Chunks:
        """These operands in the schedule's chunks."""
        operands = [self._operands[index] for index in indices]
        if not self._schedule.band.is_one_sided:
            return [[x] for x in operands]
        kept, leaving, arriving = [], [], []
        for index, x in zip(indices, operands, strict=True):
            span, chunks = self._spans[index in _KEYS][self._own], self._all_chunks(index)
            kept.append(_part(x, chunks[self._own][0], span))
            leaving.append(_part(x, chunks[-1 - self._own][1], span))
            arriving.append(chunks[self._own][1])
        return list(map(list, zip(kept, self._traded(leaving, arriving), strict=True)))

    def _in_order(self, results: Chunks, likes: Sequence[int]) -> list[Value]:
        """The inverse of `_in_chunks`, for results that are sharded like these operands."""
        if not self._schedule.band.is_one_sided:
            return [x for (x,) in results]
        arriving = [self._all_chunks(index)[-1 - self._own][1] for index in likes]
        traded = self._traded([second for _, second in results], arriving)
        return [concat([first, x], x.ndim - 2) for (first, _), x in zip(results, traded, strict=True)]

    def _all_chunks(self, index: int) -> tuple[Spans, ...]:
        return self._schedule.keys if index in _KEYS else self._schedule.queries

    def _traded(self, leaving: Sequence[Value], arriving: Sequence[range]) -> list[Value]:
        """Trade chunks with the rank's mirror image in the ring."""
        message, mirror = Message.of(leaving), self._ranks - 1 - self._own
        types = list(map(_resized, message.types, arriving))
        permutes = message.permutes(self._peers, mirror, mirror, types)
        return Message(
            [permute(x) for permute, x in zip(permutes, message.buffers, strict=True)], types
        ).values()


def _add(sums: _Sums, terms: Iterable[tuple[_Place, Value]]) -> None:
    for place, term in terms:
        sums[place] = sums[place] + term if place in sums else term


def _merged(out: Value, lse: Value, other_out: Value, other_lse: Value) -> tuple[Value, Value]:
    """Attention over two sets of keys, from that over each."""
    largest = maximum(maximum(lse, other_lse), float(np.finfo(lse.dtype).min))
    weight, other_weight = exp(lse - largest), exp(other_lse - largest)
    total = weight + other_weight
    # Unless the query has seen no key, the total includes exp(0).
    scale = 1 / maximum(total, 1)
    return out * (weight * scale) + other_out * (other_weight * scale), largest + log(total)


def _resized(type: TensorType, span: range) -> TensorType:
    return type.resized(type.ndim - 2, len(span))


def _filled(like: TensorType, span: range, fill: float) -> Value:
    return full(_resized(like, span), fill)


def _part(x: Value, part: range, span: range) -> Value:
    """The rows `part` of a tensor that has the rows `span`."""
    return slice_axis(x, x.ndim - 2, range(part.start - span.start, part.stop - span.start))


def _placed(x: Value, part: range, span: range) -> Value:
    """The inverse of `_part`, with zeros in the other rows."""
    return pad(x, x.ndim - 2, range(part.start - span.start, part.stop - span.start), len(span))


def _placed_lse(lse: Value, part: range, span: range) -> Value:
    before, after = (
        [_filled(lse.type, rows, -math.inf)] if rows else []
        for rows in (range(span.start, part.start), range(part.stop, span.stop))
    )
    return concat([*before, lse, *after], lse.ndim - 2)
