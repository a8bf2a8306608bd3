"""The streams of random numbers. They depend on the seed and the order of draws, never on the plan."""

import contextvars
import functools
import itertools

import numpy as np

from .. import context
from ..engine.capture.state import Variable, peek, read, write
from ..engine.capture.trees import leaves
from ..engine.ir import random
from ..engine.ir.builder import current_builder
from ..engine.ir.graph import Rows, Value, constant
from ..engine.ir.primitives.elementwise import splitmix64
from ..engine.ir.types import UINT64, Shape

__all__ = ["get_seed", "set_seed"]


def _key(*parts: int) -> Value:
    key = np.zeros((), UINT64)
    for part in parts:
        (key,) = splitmix64.results(np.add(key, np.uint64((part + 1) % 2**64)))
    return constant(key)


class DatasetRow:
    """A row that a dataset is computing, perhaps ahead of the step and in a worker, with its own random numbers."""

    def __init__(self, shard: int, seed: int) -> None:
        self.shard, self._seed, self.has_drawn = shard, seed, False

    @functools.cached_property
    def generator(self) -> np.random.Generator:
        self.has_drawn = True
        return np.random.default_rng(self._seed)


dataset_row = contextvars.ContextVar[DatasetRow | None]("dataset_row", default=None)


class Stream(Variable):
    """The key of the next random op. It is state, so a compiled step draws anew each time that it runs."""

    _persistent = True
    name = "random_key"

    def __init__(self, *seeds: int) -> None:
        super().__init__(_key(*seeds))
        self.seeds = seeds

    def draw(self, *operands: object, rows: Rows | None = None) -> Value:
        """The next key. The state is alike on all ranks, but those with rows of their own get different keys.

        The `operands` are those of the op that draws, and may be such rows.
        """
        if (row := dataset_row.get()) and current_builder() is None:
            return _key(*self.seeds, int(row.generator.integers(2**63)))
        key = read(self)
        write(self, random.next_key(key))
        options = context._options()
        shards = [each.shard for each in (rows, *(peek(item).rows for item in leaves(operands))) if each]
        share = options.rank if options.is_replica else max([row.shard if row else 0, *shards])
        return key + _key(share) if share else key

    def bits(self, shape: Shape, *operands: object, rows: Rows | None = None) -> Value:
        """Random bits of a shape to which the `operands` broadcast. They are a rank's rows if one of those is."""
        for value in map(peek, leaves(operands)):
            if value.rows:
                axis = value.rows.axis
                rows = value.rows._replace(axis=None if axis is None else axis + len(shape) - value.ndim)
        drawn = random.bits(self.draw(rows=rows), shape)
        return Value(drawn.type, drawn.data, rows=rows) if rows and current_builder() is None else drawn


_seed: int | None = None
_initializers = itertools.count()
global_stream = Stream(0)
streams_by_seed: dict[int, Stream] = {}


def lasting_stream(*seeds: int) -> Stream:
    """A new stream that goes on from call to call, even if it is made while a graph is being built."""
    return contextvars.Context().run(Stream, *seeds)


def stream_for(seed: int) -> Stream:
    """The stream of the random functions that are given this seed."""
    if seed not in streams_by_seed:
        streams_by_seed[seed] = lasting_stream(seed, seed)
    return streams_by_seed[seed]


def set_seed(seed: int) -> None:
    """Restart the random numbers of initializers, of ops and of `numpy.random`. Without it, the seed is 0."""
    global _seed, _initializers
    if isinstance(seed, bool) or not isinstance(seed, int):
        raise TypeError(f"For 'set_seed', the seed should be int, but got {seed!r}")
    if seed < 0:
        raise ValueError(f"For 'set_seed', the seed should not be negative, but got {seed}")
    _seed, _initializers = seed, itertools.count()
    write(global_stream, _key(seed))
    for own_seed, stream in streams_by_seed.items():
        write(stream, _key(own_seed, own_seed))
    np.random.seed(seed % 2**32)


def get_seed() -> int | None:
    return _seed


def _get_graph_seed(op_seed: int | None, kernel_name: str) -> tuple[int, int]:
    """The two seeds that old scripts give a random op. With (0, 0) it follows `set_seed`, as they intend."""
    return (_seed or 0, op_seed) if op_seed else (0, 0)


def initializer_key() -> Value:
    return _key(_seed or 0, next(_initializers))
