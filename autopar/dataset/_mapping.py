"""Applying functions to rows: with which random numbers, and in which workers.

autopar's own transforms have no state and release the GIL, so they run in threads. A user's function runs in the
reader, or in forked processes if several workers were asked for and it keeps no state. The results are the same.
"""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..common.seed import global_stream
from ..engine.capture.state import peek
from ..engine.distributed.resources import own_cores
from ..engine.ir.origin import user_line
from ..ops._settings import at_least
from . import config
from ._draws import digest, drawing_for, global_states, seeded_globals
from ._passes import Pass, Shard
from ._processes import Function, Values
from ._state import Snapshot
from ._workers import Job, in_processes, in_reader, in_threads, size_of, window_for

_SMALL_ROW = 16 * 2**10
"""Below so many bytes, a row's time goes to Python, and threads would only take turns."""


class Step(NamedTuple):
    """Functions that are applied one after another. All are autopar's own, or all the user's."""

    functions: Sequence[Callable[..., Any]]
    is_own: bool
    holder: object = None
    """The user's object, if the functions are only autopar's way to call it."""


def chained(functions: Iterable[Callable[..., Any]], values: Values) -> Values:
    for function in functions:
        values = result if isinstance(result := function(*values), tuple) else (result,)
    return values


class Mapper:
    """The steps of one stage. `finish` makes arrays of the last one's results."""

    def __init__(
        self,
        steps: Sequence[Step],
        finish: Callable[[Values], Values],
        workers: int | None,
        forks: bool | None,
    ) -> None:
        self._steps, self._finish, self._forks, self._line = steps, finish, forks, user_line()
        self._workers = None if workers is None else at_least("num_parallel_workers", workers)

    def __call__(
        self, rows: Iterable[Any], select: Callable[[Any], Values], now: Pass, shard: Shard, stage: int
    ) -> Iterator[Job]:
        """Each row, with the results for the values that `select` takes from it."""
        jobs: Iterator[Job] = (
            Job(count * shard.total + shard.number, select(row), row) for count, row in enumerate(rows)
        )
        functions = [self._function(number, now, shard, stage) for number in range(len(self._steps))]
        asked = self._workers or config._workers
        has_users = not all(step.is_own for step in self._steps)
        if asked and asked > 1 and (has_users if self._forks is None else self._forks):
            return self._forked(_composed(functions), jobs, now, asked)
        for step, function in zip(self._steps, functions, strict=True):
            jobs = _threaded(function, jobs, now, asked) if step.is_own else in_reader(function, jobs)
        return jobs

    def _function(self, number: int, now: Pass, shard: Shard, stage: int) -> Function:
        functions, is_own, _ = self._steps[number]
        finish = self._finish if number == len(self._steps) - 1 else tuple if is_own else _copied
        key, shared, seeds = (
            (config.get_seed(), now.key, now.salt, stage, number),
            now.shared,
            now.shared.seeds,
        )
        spare = None if is_own else np.random.MT19937(0)

        def apply(place: int, values: Values) -> Values:
            seed = digest(key, shared.order, place)
            if spare is None:
                with drawing_for(shard.number, seed):
                    return finish(chained(functions, values))
            with (
                drawing_for(shard.number, seed ^ seeds.ops) as row,
                seeded_globals(spare, digest(seed, seeds.numpy), digest(seeds.python, seed), shared.is_look),
            ):
                if place != shard.number:
                    return finish(chained(functions, values))
                before, stream = global_states(), peek(global_stream)
                results = finish(chained(functions, values))
                shared.has_swapped = True
                shared.has_drawn |= row.has_drawn or before != global_states()
                shared.reads_ahead &= stream is peek(global_stream)  # a compiled call draws as the step does
                return results

        return apply

    def _forked(self, function: Function, jobs: Iterator[Job], now: Pass, count: int) -> Iterator[Job]:
        """The first row is computed here, which shows whether the user's functions keep state."""
        if (job := next(jobs, None)) is None:
            return
        users = [
            step.functions if step.holder is None else step.holder for step in self._steps if not step.is_own
        ]
        before = Snapshot(users)
        first = job._replace(values=function(job.place, job.values))
        after = Snapshot(users)
        obstacle = after.obstacle or (after.differs_from(before) and "changes its state from row to row")
        now.shared.has_workers |= not obstacle
        yield first
        if not now.shared.reads_ahead:
            yield from in_reader(function, jobs)
        elif obstacle:
            message = f"this dataset's function {obstacle}, so it runs in the reading thread, without workers"
            warnings.warn_explicit(message, UserWarning, *self._line, registry=_warned)
            yield from in_reader(function, jobs)
        else:
            yield from in_processes(
                function, jobs, now, count, window_for(first.values, count, now), self._line
            )


def _copied(values: Values) -> Values:
    """A user's results, safe from its next call, which may come before the next step has read them."""
    return tuple(value.copy() if isinstance(value, np.ndarray) else value for value in values)


_warned: dict[Any, Any] = {}


def _composed(functions: Sequence[Function]) -> Function:
    def apply(place: int, values: Values) -> Values:
        for function in functions:
            values = function(place, values)
        return values

    return apply


def _threaded(function: Function, jobs: Iterator[Job], now: Pass, asked: int | None) -> Iterator[Job]:
    """The first row is computed here, which shows how large rows are."""
    for first in in_reader(function, itertools.islice(jobs, 1)):
        now.shared.has_workers = True
        yield first
        usual = min(config.get_num_parallel_workers(), own_cores())
        count = asked or (usual if size_of(first.values) > _SMALL_ROW else 1)
        if now.shared.reads_ahead:
            yield from in_threads(function, jobs, now, count, window_for(first.values, count, now))
        else:
            yield from in_reader(function, jobs)
