"""The schedule of ring attention: which queries meet which keys on each rank at each step.

The ranks hold successive spans of the sequence, and at step s each has the keys of the rank s places before it.
Under a causal mask the last rank would do twice the mean work. So each first trades the second half of its span with
its mirror image in the ring, after which all have an early and a late chunk: the zigzag order. Outside attention
the tokens stay in their own order.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from ..factors import Exchange, Transfer
from ..types import TensorType, accumulator
from .attention_body import Band

Spans = tuple[range, ...]

_PERMUTE: Final = "collective-permute"


class Block(NamedTuple):
    """The part of the scores of two chunks outside which the band hides all."""

    query_chunk: int
    key_chunk: int
    queries: range
    keys: range


class RingSchedule(NamedTuple):
    band: Band
    queries: tuple[Spans, ...]
    """Each rank's chunks."""
    keys: tuple[Spans, ...]
    steps: tuple[int, ...] = ()
    """The steps in which some rank has work. A window needs only the nearest ranks' keys."""

    @staticmethod
    @functools.lru_cache(maxsize=64)
    def of(band: Band, queries: Spans, keys: Spans) -> "RingSchedule":
        """The schedule of ranks that hold these spans."""
        ranks, band = len(queries), band.within(queries[-1].stop, keys[-1].stop)
        of_queries, of_keys = (_zigzag(x) if band.is_one_sided else tuple(zip(x)) for x in (queries, keys))
        schedule = RingSchedule(band, of_queries, of_keys)
        busy = (step for step in range(1, ranks) if any(any(schedule.blocks(x, step)) for x in range(ranks)))
        return schedule._replace(steps=(0, *busy))

    def key_chunks(self, position: int, step: int) -> Spans:
        return self.keys[(position - step) % len(self.keys)]

    def blocks(self, position: int, step: int) -> Iterator[Block]:
        for query_chunk, queries in enumerate(self.queries[position]):
            for key_chunk, keys in enumerate(self.key_chunks(position, step)):
                if all(visible := self.band.bounds(queries, keys)):
                    yield Block(query_chunk, key_chunk, *visible)


def ring_exchange(
    band: Band, ranks: int, operands: Sequence[TensorType], results: Sequence[TensorType], travelling: int
) -> Exchange:
    """The cost of a ring of equal spans. The last `travelling` results are gradients of keys or values."""
    q, k, v, *others = operands
    span, keys = q.shape[-2], k.nbytes + v.nbytes
    steps, is_zigzag = _step_count(band, span, ranks), band.within(span * ranks, span * ranks).is_one_sided
    wide = [x.size * accumulator(x.dtype).itemsize for x in results]
    narrow, sums = sum(x.nbytes for x in results), sum(wide[len(wide) - travelling :])
    transfers = [Transfer(_PERMUTE, keys, steps - 1, overlaps=True)]
    if sums and steps > 1:
        transfers += [Transfer(_PERMUTE, sums, steps - 1, overlaps=True), Transfer(_PERMUTE, sums)]
    traded = 0
    if is_zigzag:
        traded = (keys + sum(x.nbytes for x in (q, *others) if x.shape[-2:-1] == (span,))) // 2
        transfers += [Transfer(_PERMUTE, traded), Transfer(_PERMUTE, narrow // 2)]
    return Exchange(
        tuple(each for each in transfers if each.calls),
        # Keys and their sums are double-buffered, and each block's results are merged into totals.
        scratch_bytes=traded + 2 * (keys + sums) + sum(wide) + narrow,
        copied_bytes=2 * (traded + keys + narrow) + (steps - 1) * (narrow + 2 * sum(wide)),
        kernels=2 * steps * (1 + is_zigzag),
    )


def _step_count(band: Band, span: int, ranks: int) -> int:
    """The number of steps for equal spans, in constant time."""
    low, high = band.within(span * ranks, span * ranks)
    if low is None or high is None:
        return ranks
    return min(ranks, 1 + sum(-(max(reach, 0) // -span) for reach in (-low, high)))


def _zigzag(spans: Spans) -> tuple[Spans, ...]:
    mirrored = zip(spans, reversed(spans), strict=True)
    return tuple((own[: len(own) // 2], other[len(other) // 2 :]) for own, other in mirrored)
