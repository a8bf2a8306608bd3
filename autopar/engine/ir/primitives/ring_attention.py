"""Ring attention (Liu, Zaharia and Abbeel, 2023): the partition rule of attention whose keys are sharded too.

Each rank keeps its queries, and the keys and values go round the ring while it attends to those that it has. The
results are merged by their log-sum-exps. In the backward pass the keys' gradients follow the keys, a step behind.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .. import random
from ..builder import bind
from ..factors import Peers
from ..graph import Value
from ..types import TensorType, accumulator
from .collective import CollectivePermute, Start, Wait
from .elementwise import cast, exp, log, maximum
from .ring_schedule import Block, RingSchedule, Spans
from .shape import concat, full, pad, reshape, slice_axis

if TYPE_CHECKING:
    from .attention import Attention, AttentionGrad

Chunks = list[list[Value]]
"""Some tensors, by chunk of the sequence, which is their last axis but one."""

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
        totals: dict[int, Sequence[Value]] = {}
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
        schedule, wanted = self._schedule, gradient.wanted
        travelling = [index for index in wanted if index in _KEYS]
        sums: dict[tuple[int, int], Value] = {}
        """The gradients so far, by operand and chunk."""
        arrival: Callable[[], _Message] | None = None

        def total(index: int, chunk: int, span: range) -> Value:
            type = self._operands[index].type
            wide = TensorType(type.shape, accumulator(type.dtype))
            return sums.pop((index, chunk)) if (index, chunk) in sums else _filled(wide, span, 0)

        def add(key: tuple[int, int], term: Value) -> None:
            sums[key] = sums[key] + term if key in sums else term

        def receive() -> None:
            keys = itertools.product(travelling, range(len(schedule.keys[0])))
            for key, term in zip(keys, arrival().values() if arrival else (), strict=False):
                add(key, term)

        for (step, keys), following in zip(self._rotating_keys(), (*schedule.steps[1:], 0), strict=True):
            queries, spans = schedule.queries[self._own], schedule.key_chunks(self._own, step)
            for block, attention, operands in self._blocks(step, keys):
                for index, term in zip(
                    wanted, bind(replace(gradient, attention=attention), operands), strict=True
                ):
                    chunk, part = (
                        (block.key_chunk, block.keys) if index else (block.query_chunk, block.queries)
                    )
                    span = (spans if index else queries)[chunk]
                    add((index, chunk), _placed(cast(term, accumulator(term.dtype)), part, span))
            if travelling and len(schedule.steps) > 1:
                receive()
                leaving = [total(index, *each) for index in travelling for each in enumerate(spans)]
                arrival = self._passed_on(_Message.of(leaving), step, following)
        receive()
        results = [
            [
                cast(total(index, *each), self._operands[index].dtype)
                for each in enumerate((schedule.keys if index else schedule.queries)[self._own])
            ]
            for index in wanted
        ]
        return self._in_order(results, wanted)

    def _rotating_keys(self) -> Iterator[tuple[int, Chunks]]:
        """Each step with its keys and values. While the caller attends to them, the next are on their way."""
        steps, keys = self._schedule.steps, [self._chunks[index] for index in _KEYS]
        if len(steps) > 1:
            message = _Message.of([*keys[0], *keys[1]])
        for step, following in itertools.pairwise(steps):
            arrival = self._passed_on(message, step, following)
            yield step, keys
            values = (message := arrival()).values()
            keys = [values[: len(values) // 2], values[len(values) // 2 :]]
        yield steps[-1], keys

    def _passed_on(self, message: _Message, step: int, following: int) -> Callable[[], _Message]:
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
            for index, chunks in self._chunks.items():
                if index in _KEYS:
                    span = schedule.key_chunks(self._own, step)[block.key_chunk]
                    operands[index] = _part(keys[index - 1][block.key_chunk], block.keys, span)
                else:
                    span = schedule.queries[self._own][block.query_chunk]
                    operands[index] = _part(chunks[block.query_chunk], block.queries, span)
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
        message, mirror = _Message.of(leaving), self._ranks - 1 - self._own
        types = list(map(_resized, message.types, arriving))
        permutes = message.permutes(self._peers, mirror, mirror, types)
        return _Message(
            [permute(x) for permute, x in zip(permutes, message.buffers, strict=True)], types
        ).values()


class _Message(NamedTuple):
    """Tensors of these types, packed into a flat buffer for each dtype."""

    buffers: Sequence[Value]
    types: Sequence[TensorType]

    @staticmethod
    def of(values: Sequence[Value]) -> _Message:
        dtypes = dict.fromkeys(x.dtype for x in values)
        buffers = [
            concat([reshape(x, [x.type.size]) for x in values if x.dtype == each], 0) for each in dtypes
        ]
        return _Message(buffers, [x.type for x in values])

    def values(self) -> list[Value]:
        buffers = {x.dtype: x for x in self.buffers}
        values, offsets = [], dict.fromkeys(buffers, 0)
        for type in self.types:
            start, offsets[type.dtype] = offsets[type.dtype], offsets[type.dtype] + type.size
            values.append(
                reshape(slice_axis(buffers[type.dtype], 0, range(start, start + type.size)), type.shape)
            )
        return values

    def permutes(
        self, peers: Peers, target: int, source: int, types: Sequence[TensorType]
    ) -> list[CollectivePermute]:
        """For each buffer, the collective that sends it to `target`, and receives its share of `types`."""
        sizes = [
            (x.type.size, sum(each.size for each in types if each.dtype == x.dtype)) for x in self.buffers
        ]
        return [CollectivePermute.between(peers.group, peers.rank, target, source, *each) for each in sizes]

    def start(
        self, peers: Peers, target: int, source: int, types: Sequence[TensorType]
    ) -> Callable[[], _Message]:
        """Start those collectives. Gives the function that waits for them."""
        permutes = [(peers.group, peers.rank, each) for each in self.permutes(peers, target, source, types)]
        started = [(Wait(*each), Start(*each)(x)) for each, x in zip(permutes, self.buffers, strict=True)]
        return lambda: _Message([wait(handle) for wait, handle in started], types)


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
