"""Computing rows ahead of their reader, in order.

There is no feeder. Whenever the reader takes a row, its own thread tops up a window of rows under way. So memory
is bounded, and whatever has state (a source, a sampler, a shuffle) runs in that thread only.
"""

import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from . import config
from ._passes import Pass
from ._processes import Function, Message, Process, Values, can_send

_WINDOW_BYTES = 256 * 2**20
_MOST_IN_CHUNK = 16


class Job(NamedTuple):
    place: int
    """Among the rows of all shards."""
    values: Values
    row: Any
    """What the stage needs again when the values are done."""


def size_of(values: Values) -> int:
    return sum(getattr(value, "nbytes", 0) for value in values)


def in_reader(function: Function, jobs: Iterable[Job]) -> Iterator[Job]:
    return (job._replace(values=function(job.place, job.values)) for job in jobs)


def window_for(first: Values, workers: int, now: Pass) -> int:
    """How many rows like `first` may be under way: a batch at least, so that one is made during each step."""
    affordable = _WINDOW_BYTES // max(size_of(first), 1)
    return max(min(config.get_prefetch_size(), affordable), now.batch_rows, workers + 1)


def in_threads(function: Function, jobs: Iterator[Job], now: Pass, count: int, window: int) -> Iterator[Job]:
    def work(rows: Message) -> Message:
        results = []
        with suppress(Exception):  # the reader repeats that row
            for place, values in rows:
                results.append((place, function(place, values)))
        return results

    with ExitStack() as stack:
        yield from _ahead(function, jobs, now, [work] * count, window, stack)


def beside_workers(function: Function, jobs: Iterator[Job], now: Pass, count: int) -> Iterator[Job]:
    """In `count` threads, each one job ahead, if the stages before it turn out to have workers."""
    yield from in_reader(function, itertools.islice(jobs, 1))
    if now.shared.has_workers and now.shared.reads_ahead:
        yield from in_threads(function, jobs, now, count, count)
    else:
        yield from in_reader(function, jobs)


def in_processes(
    function: Function, jobs: Iterator[Job], now: Pass, count: int, window: int, line: tuple[str, int]
) -> Iterator[Job]:
    def through(process: Process) -> Callable[[Message], Message]:
        stack.callback(process.close)
        return lambda rows: process(list(itertools.takewhile(lambda row: can_send(row[1]), rows)))

    with ExitStack() as stack:
        workers = [through(Process(function, line)) for _ in range(count)]
        yield from _ahead(function, jobs, now, workers, window, stack)


def _ahead(
    function: Function,
    jobs: Iterator[Job],
    now: Pass,
    workers: Sequence[Callable[[Message], Message]],
    window: int,
    stack: ExitStack,
) -> Iterator[Job]:
    """Each worker gets a thread, and chunks of rows. Closing the `stack` or the pass ends them."""
    tasks: queue.SimpleQueue[tuple[Future[Message], Message] | None] = queue.SimpleQueue()
    pending: deque[tuple[list[Job], Future[Message]]] = deque()
    per_chunk = min(max(window // (2 * len(workers)), 1), _MOST_IN_CHUNK)
    failure: Exception | None = None

    def stop() -> None:
        now.shared.workers.discard(stack)
        for _, future in pending:
            future.cancel()
        for _ in workers:
            tasks.put(None)

    def top_up() -> None:
        nonlocal failure
        while len(pending) * per_chunk < window and not failure:
            chunk: list[Job] = []
            try:
                chunk.extend(itertools.islice(jobs, per_chunk))
            except Exception as error:  # raised after the rows before it, as it would be without workers
                failure = error
            if not chunk:
                return
            pending.append((chunk, future := Future[Message]()))
            tasks.put((future, [job[:2] for job in chunk]))

    stack.callback(stop)
    now.shared.workers.add(stack)
    for worker in workers:  # daemons, unlike an Executor's threads, which would finish their queue at exit
        threading.Thread(target=_work, args=(worker, tasks), name="dataset worker", daemon=True).start()
    top_up()
    while pending:
        chunk, future = pending.popleft()
        top_up()
        results = future.result()
        yield from (job._replace(values=values) for job, (_, values) in zip(chunk, results, strict=False))
        yield from in_reader(function, chunk[len(results) :])
    if failure:
        raise failure


def _work(worker: Callable[[Message], Message], tasks: "queue.SimpleQueue[Any]") -> None:
    for future, rows in iter(tasks.get, None):
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(worker(rows))
            except BaseException as error:
                future.set_exception(error)
