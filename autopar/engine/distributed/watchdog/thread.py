"""The watchdog: a thread on each rank, which aborts the job if ranks wait for one that will never arrive.

A wait only records the ranks that it is for. The thread polls a few times a second, and once one wait has lasted, it
queries the other ranks' threads. So a healthy job sends nothing, and a stopped rank shows by its silence.
"""

import json
import math
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ...ir.origin import is_library_file
from ...util import disk_cache
from .hang_detection import TIMEOUT, Status, blocking_ranks, by_rank, deadlocked, name_ranks, say

_TICK_SECONDS = 0.25
_QUERY_SECONDS = 2
"""How long a wait lasts before the ranks are queried, and the interval between queries."""
_ANSWERING_SECONDS = 3
"""The time that a rank on a crowded host gets to answer, however short the timeout."""
_NOTICE_SECONDS = 300
_QUESTION, _ANSWER = 110, 111

_INSTALLED = ("<frozen", *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))
_GENERATED = ("<eval_with_key", str(disk_cache.directory() / "inductor"))
"""How the paths begin of the Python code that FX and Inductor write."""

_PACKAGE = Path(__file__).parents[3]
_TERMINATING = tuple(
    str(_PACKAGE / part)
    for part in (
        "engine/driver/planning",
        "engine/spmd",
        "engine/planner",
        "engine/report",
        "engine/backend/cpu/lowering",
        "engine/backend/cpu/codegen",
        "engine/backend/torch/fx_graph",
        "engine/backend/torch/regions",
        "engine/backend/torch/segments",
        "train/_storage",
    )
)
"""Path prefixes of code that terminates: planning, compiling, saving, loading. Tracing and steps run user loops."""
_COMPILING = str(_PACKAGE / "engine/backend/torch/inductor")
"""Code that terminates although this process may be idle: it waits for compilers, its own or another rank's."""

_TIMED_OUT = """{culprits} kept the others waiting for more than the timeout of {seconds:g} s:
{ranks}
If it only needs longer, raise the timeout: set_auto_parallel_context(timeout=SECONDS), or AUTOPAR_TIMEOUT."""

_DEADLOCK = """the ranks wait for each other, and none can go on:
{ranks}
All members of a group must create it, and must use their groups in the same order. If they do, check the network."""

_NO_THREADS = """MPI was started without MPI_THREAD_MULTIPLE, so a rank that hangs could not be found.
Leave mpi4py.rc.thread_level unset, or use an MPI with threads. To run with no timeout, set AUTOPAR_TIMEOUT=inf."""


class PendingWait(NamedTuple):
    awaited: Sequence[int]
    is_barrier: bool = False
    activity: str = ""


class Watchdog:
    def __init__(
        self, mpi: Any, everyone: Any, processes: Sequence[str], abort: Callable[[], NoReturn]
    ) -> None:
        """`processes` has each rank's process id and host, for messages."""
        self._mpi, self._everyone, self._processes, self._abort = mpi, everyone, processes, abort
        self._wait: PendingWait | None = None
        self._passed = 0
        """How many waits have ended."""
        self._watched = threading.get_ident()
        self._now = 0.0
        """A clock that stands still while this process does, so that a suspended job can be resumed."""
        self._status = Status(0, "")
        self._answers: dict[int, Status] = {}
        self._unanswered: dict[int, float] = {}
        self._asked_at = self._questioned_at = self._led_at = -float("inf")
        self._has_noticed = False
        self._sending: list[Any] = []
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="autopar watchdog", daemon=True)
        if mpi.Query_thread() != mpi.THREAD_MULTIPLE:
            if math.isinf(TIMEOUT.seconds):
                return
            if everyone.rank == 0:
                say(_NO_THREADS)
            time.sleep(1 if everyone.rank else 0)  # so that the first rank has said why
            abort()
        self._thread.start()
        # MPI deletes this attribute first when it is finalized, which a script may do itself.
        key = mpi.Comm.Create_keyval(delete_fn=lambda *_: self.stop())
        mpi.COMM_SELF.Set_attr(key, True)

    def stop(self) -> None:
        self._leaving.set()
        if self._thread.is_alive():
            self._thread.join()

    def during(self, wait: PendingWait, call: Callable[..., Any], *arguments: Any) -> Any:
        """Make a call that blocks on other ranks. Every such call must go through here."""
        outer = self._wait
        self._wait = outer or wait
        try:
            return call(*arguments)
        finally:
            self._wait = outer
            self._passed += 1

    def _watch(self) -> None:
        passed, clock, work = self._passed, time.monotonic(), _work_of_others()
        while not self._leaving.wait(_TICK_SECONDS):
            elapsed, clock = min(time.monotonic() - clock, 4 * _TICK_SECONDS), time.monotonic()
            computes, work = _work_of_others() - work > elapsed / 100, _work_of_others()
            self._now += elapsed
            wait, has_passed, passed = self._wait, passed != self._passed, self._passed
            if has_passed or bool(wait) != bool(self._status.awaited):
                self._status, self._has_noticed, elapsed = Status(0, ""), False, 0
                self._answers.clear()
            self._status = self._observe(wait, elapsed, computes)
            self._read_messages()
            if wait and self._is_leader():
                self._judge()
                self._ask()

    def _observe(self, wait: PendingWait | None, elapsed: float, computes: bool) -> Status:
        location, will_end = _location_of(self._watched, computes)
        seconds = self._status.seconds
        if wait:
            whom = (
                "all ranks" if len(wait.awaited) == len(self._processes) else name_ranks(sorted(wait.awaited))
            )
            description = (
                f"{wait.activity}{location}, waiting for {whom}"
                if wait.activity
                else f"waiting for {whom}{location}"
            )
            return Status(seconds + elapsed, description, wait.awaited, wait.is_barrier)
        if self._now > self._questioned_at + 2 * _QUERY_SECONDS:  # Nobody waits, so this time doesn't count.
            seconds = 0
        description = (
            f"{'computing' if computes else 'idle'}{location} ({self._processes[self._everyone.rank]})"
        )
        return Status(seconds if will_end else seconds + elapsed, description)

    def _is_leader(self) -> bool:
        """Whether this rank queries and judges for all. The lowest waiting rank does, since it gets a head start."""
        head_start = 1 + self._everyone.rank / self._everyone.size
        return (
            self._status.seconds >= min(_QUERY_SECONDS, TIMEOUT.seconds / 2) * head_start
            and self._now > self._led_at + 3 * _QUERY_SECONDS
        )

    def _ask(self) -> None:
        if self._now >= self._asked_at + min(_QUERY_SECONDS, TIMEOUT.seconds / 4):
            self._asked_at = self._now
            for rank in range(self._everyone.size):
                if rank != self._everyone.rank and rank not in self._unanswered:
                    self._unanswered[rank] = self._now
                    self._sending.append(self._everyone.Isend(b"", rank, _QUESTION))

    def _read_messages(self) -> None:
        envelope = self._mpi.Status()
        for tag in (_QUESTION, _ANSWER):
            # A probe may only make progress on a message, which the next probe then finds.
            while any(self._everyone.Iprobe(tag=tag, status=envelope) for _ in range(2)):
                rank, message = envelope.source, bytearray(envelope.count)
                self._everyone.Recv(message, rank, tag)
                if tag == _ANSWER:
                    self._answers[rank] = self._decoded(message)
                    del self._unanswered[rank]
                    continue
                self._sending.append(self._everyone.Isend(self._encoded(), rank, _ANSWER))
                self._questioned_at = self._now
                if rank < self._everyone.rank:
                    self._led_at = self._now
        self._sending = [request for request in self._sending if not request.Test()]

    def _encoded(self) -> bytes:
        """This rank's status as a message. "All ranks" is a flag, which keeps it small enough for an eager send."""
        is_all = len(self._status.awaited) == self._everyone.size
        return json.dumps(
            [is_all, *self._status._replace(awaited=[] if is_all else [*self._status.awaited])]
        ).encode()

    def _decoded(self, message: bytearray) -> Status:
        is_all, *fields = json.loads(message)
        return Status(*fields)._replace(awaited=range(self._everyone.size)) if is_all else Status(*fields)

    def _judge(self) -> None:
        statuses = {**self._answers, self._everyone.rank: self._status}
        for rank, since in self._unanswered.items():
            if self._now - since >= _ANSWERING_SECONDS:
                silent = f"silent: stopped, frozen or cut off ({self._processes[rank]})"
                statuses[rank] = Status(self._now - since, silent)
        if len(statuses) < self._everyone.size:
            return
        ranks = by_rank(statuses[rank].description for rank in range(self._everyone.size))
        if culprits := blocking_ranks(statuses, TIMEOUT.seconds):
            self._end(_TIMED_OUT.format(culprits=name_ranks(culprits), seconds=TIMEOUT.seconds, ranks=ranks))
        if deadlocked(statuses, TIMEOUT.seconds):
            self._end(_DEADLOCK.format(ranks=ranks))
        if self._status.seconds >= _NOTICE_SECONDS and not self._has_noticed:
            self._has_noticed = True
            say(f"still waiting after {_NOTICE_SECONDS} s:\n{ranks}")

    def _end(self, message: str) -> NoReturn:
        say(message)
        self._abort()


def _work_of_others() -> float:
    """The CPU seconds of the process's other threads."""
    return time.process_time() - time.thread_time()


def _location_of(thread: int, computes: bool) -> tuple[str, bool]:
    """The user's line that a thread is at, and whether the code that it has called there is sure to terminate."""
    will_end = False
    if top := sys._current_frames().get(thread):
        for frame, line in traceback.walk_stack(top):
            file = frame.f_code.co_filename
            will_end |= file.startswith(_COMPILING) or (computes and file.startswith(_TERMINATING))
            if not is_library_file(file) and not file.startswith(_INSTALLED + _GENERATED):
                return f" at {file}:{line}", will_end
    return "", will_end
