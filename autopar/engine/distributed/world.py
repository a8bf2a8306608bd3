"""The ranks of a job, and how they agree on what to do next. This is the one place that loads MPI.

Whatever communicates starts with `checked_barrier`, one tiny all-reduce. So ranks that have parted ways still meet in
the same MPI call, find out, and can say where each of them is, where they would otherwise hang.

The members of a smaller group send each other tokens instead, since the other ranks may be anywhere. A rank
that goes to the all-reduce tells its partners, so that one who waits for it in a group follows it there.

What no meeting can catch, such as a rank that is stuck, is left to the watchdog.
"""

import array
import functools
import hashlib
import json
import os
import socket
import sys
import time
from collections.abc import Callable, Sequence
from enum import IntEnum
from os import _exit  # as it is before `endings` replaces it
from typing import Any, NoReturn

import numpy as np

from ..ir.origin import user_line
from . import signals
from .launch import LAUNCH
from .processes import shared_memory, unlink
from .watchdog.hang_detection import by_rank, say
from .watchdog.init_watchdog import init_watchdog
from .watchdog.thread import Wait, Watchdog

_DISAGREEMENT = """the ranks are not doing the same thing, and would wait for each other for ever:
{ranks}
Every rank must make the same compiled calls, and read the same sharded tensors, in the same order."""

_OTHER_MPI = """the launcher started {ranks} ranks, but the MPI library sees {seen}: they belong to different MPIs. \
Start the job with `autopar run`, or with the mpirun of {vendor}."""

partners: set[int] = set()
"""The ranks that share a group of the user's with this one."""


def fingerprint_of(*facts: Any) -> int:
    """A positive number that is the same in every process that has the same facts."""
    return 1 + int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=7).digest())


def at_user_line() -> str:
    return "at {}:{}".format(*user_line())


class Tag(IntEnum):
    """What a message between two ranks is for. Tensors travel under the first few numbers."""

    FAILURE = 100
    GROUP_MEETING = 101
    WORLD_MEETING = 102


class ReportedElsewhere(RuntimeError):
    """Another rank has failed, with an error that says more."""


class World:
    def __init__(self) -> None:
        with init_watchdog():
            MPI = _load_mpi()
            self.mpi: Any = MPI
            self.rank, self.size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
            # A communicator of our own, so that a script's own MPI calls can't be mistaken for ours.
            self.everyone: Any = MPI.COMM_WORLD.Dup()
            host = self.everyone.Split_type(MPI.COMM_TYPE_SHARED)
            (first,) = host.group.Translate_ranks([0], self.everyone.group)
            self.hosts = list(map(int, self._all_gather(str(first))))
            """For each rank, the first on its host."""
            processes = self._all_gather(f"process {os.getpid()} on {socket.gethostname()}")
        unlink(shared_memory(os.getpid()))
        self.ranks = tuple(range(self.size))
        self.watchdog = Watchdog(MPI, self.everyone, [each.decode() for each in processes], self.abort)
        self._meeting = Wait(self.ranks, is_barrier=True)
        self.barriers = 0
        """How often the ranks have met: a name for this moment that all of them share."""
        self._announced: dict[int, int] = {}
        """The last of those meetings that each partner is known to have gone to."""
        self._groups = {self.ranks: self.everyone}
        self._mine, self._greatest = array.array("q", [0] * 3), array.array("q", [0] * 3)
        sides = (self._mine, MPI.INT64_T), (self._greatest, MPI.INT64_T)
        self._meet: Callable[[], None] = functools.partial(self.everyone.Allreduce, *sides, MPI.MAX)

    def use_all_reduce(self, bind: Callable[[np.ndarray, np.ndarray], Callable[[], None]]) -> None:
        """From now on, barriers use a back end's quicker all-reduce of maxima. All ranks must call this together."""
        self._meet = bind(np.asarray(self._mine), np.asarray(self._greatest))

    def group(self, ranks: tuple[int, ...]) -> Any:
        """The communicator of these ranks, in this order. All of them must ask for it."""
        if ranks not in self._groups:
            self._groups[ranks] = self.wait(
                ranks, self.everyone.Create_group, self.everyone.group.Incl(ranks)
            )
        return self._groups[ranks]

    def wait(self, ranks: Sequence[int], call: Callable[..., Any], *arguments: Any) -> Any:
        """Make a call that waits for these ranks, under the watchdog."""
        return self.watchdog.during(Wait(ranks), call, *arguments)

    def watched(self, ranks: Sequence[int], call: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        """The same, to be made later and often."""
        return functools.partial(self.watchdog.during, Wait(ranks), call, *arguments)

    def checked_barrier(self, token: int, activity: str = "") -> bool:
        """Whether every rank gave this token. If not, each must go on to `all_gather_object`."""
        self.barriers += 1
        for rank in partners:
            self.send(self.barriers, rank, Tag.WORLD_MEETING)
            while self.everyone.Iprobe(rank, Tag.WORLD_MEETING):
                self._announced[rank] = self.receive(rank, Tag.WORLD_MEETING)
        self._mine[0], self._mine[1], self._mine[2] = token, -token, signals.is_asked
        self.watchdog.during(
            self._meeting._replace(activity=activity) if activity else self._meeting, self._meet
        )
        signals.is_agreed = bool(self._greatest[2])
        return self._greatest[0] == -self._greatest[1]

    def all_gather_object(
        self, activity: str, detail: Any = None, which: int = 0, where: str | None = None
    ) -> list[Any]:
        """Every rank's `detail`, by way of JSON. It ends the job if they differ in `activity` or `which`."""
        while not self.checked_barrier(
            0, activity
        ):  # those that hoped for a token give up, and come here too
            pass
        said = self.wait(
            self.ranks,
            self._all_gather,
            json.dumps([activity, which, at_user_line() if where is None else where, detail]),
        )
        reports = [json.loads(text) for text in said]
        if any(report[:2] != [activity, which] for report in reports):
            tasks = list(dict.fromkeys(tuple(report[:2]) for report in reports))
            alike = len({task for task, _ in tasks}) < len(tasks)
            lines = (
                f"{task}{f' (#{tasks.index((task, number)) + 1})' * alike} {place}".rstrip()
                for task, number, place, _ in reports
            )
            self.stop(_DISAGREEMENT.format(ranks=by_rank(lines)))
        return [report[3] for report in reports]

    def group_barrier(self, ranks: tuple[int, ...], token: int, activity: str) -> None:
        """End the job unless all of these ranks come here with this token."""
        others = [rank for rank in ranks if rank != self.rank]
        for rank in others:
            self.send(token, rank, Tag.GROUP_MEETING)
        tokens = (
            self.watchdog.during(Wait([rank], True, activity), self._token_from, rank) for rank in others
        )
        if not all(theirs == token for theirs in tokens):
            self.all_gather_object(activity)  # if all were doing the same, they would have met

    def _token_from(self, rank: int) -> int | None:
        """None if the rank has gone to a meeting of the world instead."""
        while self._announced.get(rank, 0) <= self.barriers:
            if self.everyone.Iprobe(rank, Tag.GROUP_MEETING):
                return self.receive(rank, Tag.GROUP_MEETING)
            if self.everyone.Iprobe(rank, Tag.WORLD_MEETING):
                self._announced[rank] = self.receive(rank, Tag.WORLD_MEETING)
            else:
                os.sched_yield()
        # Its token, if it sent one, came first, but perhaps between the two probes.
        return (
            self.receive(rank, Tag.GROUP_MEETING) if self.everyone.Iprobe(rank, Tag.GROUP_MEETING) else None
        )

    def send(self, number: int, rank: int, tag: Tag) -> None:
        self.everyone.Send(array.array("q", [number]), rank, tag)

    def receive(self, rank: int, tag: Tag) -> int:
        number = array.array("q", [0])
        self.everyone.Recv(number, rank, tag)
        return number[0]

    def _all_gather(self, text: str) -> list[bytes]:
        mine, lengths = text.encode(), np.empty(self.size, np.int64)
        self.everyone.Allgather(np.array([len(mine)], np.int64), lengths)
        joined = np.empty(lengths.sum(), np.uint8)
        self.everyone.Allgatherv((mine, self.mpi.BYTE), (joined, lengths.tolist(), self.mpi.BYTE))
        return [part.tobytes() for part in np.split(joined, np.cumsum(lengths)[:-1])]

    def stop(self, message: str) -> NoReturn:
        """End the job, for a reason that every rank has just found, and that one of them prints."""
        sys.stdout.flush()
        if self.rank == 0:
            say(message)
        self.wait(self.ranks, self.everyone.Barrier)
        if self.rank != 0:
            time.sleep(5)  # rank 0 ends the job, so that MPI reports it once
        self.abort()

    def abort(self, status: int = 1) -> NoReturn:
        time.sleep(0.2)  # the launcher drops the output that it hasn't passed on yet
        self.mpi.COMM_WORLD.Abort(status)
        _exit(status)


def _load_mpi() -> Any:
    import mpi4py

    if "mpi4py.MPI" not in sys.modules:  # Starting MPI waits until it is known not to abort.
        mpi4py.rc(initialize=False, finalize=True)
    from mpi4py import MPI

    if not MPI.Is_initialized():
        if (
            "PMIX_RANK" in os.environ
            and "OMPI_COMM_WORLD_SIZE" in os.environ
            and MPI.get_vendor()[0] == "MPICH"
        ):
            if LAUNCH.rank == 0:
                say(_OTHER_MPI.format(ranks=LAUNCH.ranks, seen=1, vendor="MPICH"))
            time.sleep(5 if LAUNCH.rank else 0)  # rank 0 ends the job
            _exit(1)
        os.environ.setdefault("OMPI_MCA_osc", "^ucx")  # which would print an error for each shared window
        MPI.Init_thread()
    return MPI


_world: World | None = None


def has_joined() -> bool:
    return _world is not None


def join() -> World:
    """The job's ranks. The first call loads MPI, and waits for the others."""
    global _world
    if _world is None:
        assert LAUNCH.ranks > 1, "one rank needs no MPI"
        _world = World()
    if _world.size != LAUNCH.ranks:
        vendor = _world.mpi.get_vendor()[0]
        raise RuntimeError(_OTHER_MPI.format(ranks=LAUNCH.ranks, seen=_world.size, vendor=vendor))
    return _world


def require_launch(ranks: int, rank: int) -> None:
    """Refuse to run what was compiled for another place in another job."""
    if ranks != LAUNCH.ranks:
        raise RuntimeError(
            f"device_num is {ranks}, but this job has {LAUNCH.ranks} rank{'s' * (LAUNCH.ranks > 1)}. Start it with "
            f"`autopar run -n {ranks}`, or leave device_num unset. To plan without running, use "
            "autopar.parallel.plan or set_context(precompile_only=True)."
        )
    if rank != LAUNCH.rank:
        raise RuntimeError(f"global_rank is {rank}, but this process is rank {LAUNCH.rank}. Leave it unset.")
