"""The job's communicator and its checked barriers. This is the one place that loads MPI.

All communication starts with `checked_barrier`, one tiny all-reduce of a fingerprint. So ranks that have diverged still
arrive in the same MPI call, detect the mismatch, and report where each of them is instead of hanging.

The members of a subgroup send each other their fingerprints instead, since the other ranks may be anywhere. A rank that
enters the world barrier tells its partners, so that one who waits for it in a subgroup follows it there.

What no barrier can catch, such as a hung rank, is left to the watchdog.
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
from os import _exit  # as it is before `shutdown` replaces it
from typing import Any, NoReturn

import numpy as np

from ..ir.origin import user_line
from . import signals
from .launch import LAUNCH, why_not_one_job
from .polling import poll
from .processes import shared_memory, unlink
from .resources import why_no_shared_memory
from .watchdog.hang_detection import by_rank, say
from .watchdog.init_watchdog import init_watchdog
from .watchdog.thread import PendingWait, Watchdog

_DISAGREEMENT = """the ranks are not doing the same thing, and would wait for each other for ever:
{ranks}
Every rank must make the same compiled calls, and read the same sharded tensors, in the same order."""

_OTHER_MPI = """the launcher started {ranks} ranks, but the MPI library sees {seen}: they belong to different MPIs. \
Start the job with `autopar run`, or with the mpirun of {vendor}."""

partners: set[int] = set()
"""The ranks that share a user-created group with this one."""


def fingerprint_of(*facts: Any) -> int:
    """A positive hash of the facts, stable across processes."""
    return 1 + int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=7).digest())


def at_user_line() -> str:
    return "at {}:{}".format(*user_line())


class Tag(IntEnum):
    """The MPI tags of control messages. Tensors use the first few numbers."""

    FAILURE = 100
    GROUP_BARRIER = 101
    WORLD_BARRIER = 102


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
            """For each rank, the lowest rank on its host."""
            processes = self._all_gather(f"process {os.getpid()} on {socket.gethostname()}")
        unlink(shared_memory(os.getpid()))
        self.ranks = tuple(range(self.size))
        self.watchdog = Watchdog(MPI, self.everyone, [each.decode() for each in processes], self.abort)
        self._barrier_wait = PendingWait(self.ranks, is_barrier=True)
        self.barriers = 0
        """The number of world barriers so far: a logical clock that all ranks share."""
        self._announced: dict[int, int] = {}
        """The latest world barrier that each partner is known to have entered."""
        self._groups = {self.ranks: self.everyone}
        self._mine, self._greatest = array.array("q", [0] * 3), array.array("q", [0] * 3)
        sides = (self._mine, MPI.INT64_T), (self._greatest, MPI.INT64_T)
        self._all_reduce: Callable[[], None] = lambda: poll(self.everyone.Iallreduce(*sides, MPI.MAX).Test)

    def use_all_reduce(self, bind: Callable[[np.ndarray, np.ndarray], Callable[[], None]]) -> None:
        """Run later barriers on a back end's faster max all-reduce. All ranks must call this together."""
        self._all_reduce = bind(np.asarray(self._mine), np.asarray(self._greatest))

    def group(self, ranks: tuple[int, ...]) -> Any:
        """The communicator of these ranks, in this order. All of them must ask for it."""
        if ranks not in self._groups:
            self._groups[ranks] = self.wait(
                ranks, self.everyone.Create_group, self.everyone.group.Incl(ranks)
            )
        return self._groups[ranks]

    def wait(self, ranks: Sequence[int], call: Callable[..., Any], *arguments: Any) -> Any:
        """Make a call that waits for these ranks, under the watchdog."""
        return self.watchdog.during(PendingWait(ranks), call, *arguments)

    def watched(self, ranks: Sequence[int], call: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        """`wait` as a callable, for a call that is made later and often."""
        return functools.partial(self.watchdog.during, PendingWait(ranks), call, *arguments)

    def checked_barrier(self, fingerprint: int, activity: str = "") -> bool:
        """A barrier that returns whether all ranks gave this fingerprint.

        If not, each must call `all_gather_object`.
        """
        self.barriers += 1
        for rank in partners:
            self.send(self.barriers, rank, Tag.WORLD_BARRIER)
            while self.everyone.Iprobe(rank, Tag.WORLD_BARRIER):
                self._announced[rank] = self.receive(rank, Tag.WORLD_BARRIER)
        self._mine[0], self._mine[1], self._mine[2] = fingerprint, -fingerprint, signals.is_requested
        self.watchdog.during(
            self._barrier_wait._replace(activity=activity) if activity else self._barrier_wait,
            self._all_reduce,
        )
        signals.is_agreed = bool(self._greatest[2])
        return self._greatest[0] == -self._greatest[1]

    def all_gather_object(
        self, activity: str, detail: Any = None, which: int = 0, where: str | None = None
    ) -> list[Any]:
        """All-gather `detail` as JSON. Aborts the job if the ranks differ in `activity` or `which`."""
        # Ranks that came with another fingerprint see the mismatch, and come here too.
        while not self.checked_barrier(0, activity):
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
                f"{task}{f' (#{tasks.index((task, number)) + 1})' * alike} {location}".rstrip()
                for task, number, location, _ in reports
            )
            self.stop(_DISAGREEMENT.format(ranks=by_rank(lines)))
        return [report[3] for report in reports]

    def group_barrier(self, ranks: tuple[int, ...], fingerprint: int, activity: str) -> None:
        """A checked barrier of a subgroup. Aborts the job unless all of `ranks` arrive with this fingerprint."""
        others = [rank for rank in ranks if rank != self.rank]
        for rank in others:
            self.send(fingerprint, rank, Tag.GROUP_BARRIER)
        hashes = (
            self.watchdog.during(PendingWait([rank], True, activity), self._fingerprint_from, rank)
            for rank in others
        )
        if not all(theirs == fingerprint for theirs in hashes):
            self.all_gather_object(activity)  # reports the mismatch

    def _fingerprint_from(self, rank: int) -> int | None:
        """The rank's fingerprint, or None if it has entered a world barrier instead."""
        while self._announced.get(rank, 0) <= self.barriers:
            if self.everyone.Iprobe(rank, Tag.GROUP_BARRIER):
                return self.receive(rank, Tag.GROUP_BARRIER)
            if self.everyone.Iprobe(rank, Tag.WORLD_BARRIER):
                self._announced[rank] = self.receive(rank, Tag.WORLD_BARRIER)
            else:
                os.sched_yield()
        # Its fingerprint, if it sent one, came first, but perhaps between the two probes.
        return (
            self.receive(rank, Tag.GROUP_BARRIER) if self.everyone.Iprobe(rank, Tag.GROUP_BARRIER) else None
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
        """Abort the job for a reason that every rank has just found. Rank 0 prints it."""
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

    if "mpi4py.MPI" not in sys.modules:  # MPI is initialized only once that is known not to abort.
        mpi4py.rc(initialize=False, finalize=True)
    from mpi4py import MPI

    if not MPI.Is_initialized():
        if (
            "PMIX_RANK" in os.environ
            and "OMPI_COMM_WORLD_SIZE" in os.environ
            and MPI.get_vendor()[0] == "MPICH"
        ):
            _refuse_to_start(_OTHER_MPI.format(ranks=LAUNCH.ranks, seen=1, vendor="MPICH"))
        if MPI.get_vendor()[0] == "MPICH" and (reason := why_no_shared_memory()):
            _refuse_to_start(reason)
        os.environ.setdefault("OMPI_MCA_osc", "^ucx")  # which would print an error for each shared window
        MPI.Init_thread()
    return MPI


def _refuse_to_start(reason: str) -> NoReturn:
    """Exit for a reason that all ranks of this host find. The first of them prints it, and ends the job."""
    if LAUNCH.local_rank == 0:
        say(reason)
    time.sleep(1 if LAUNCH.local_rank else 0.2)  # the launcher drops the output that it hasn't passed on yet
    _exit(1)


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


def require_one_job() -> None:
    """Refuse to act as a rank if the launcher's processes can't form a job."""
    if reason := why_not_one_job(os.environ):
        raise RuntimeError("{}:{}: ".format(*user_line()) + reason)


def require_launch(ranks: int, rank: int) -> None:
    """Refuse to run a program that was compiled for another rank or job size."""
    if ranks != LAUNCH.ranks:
        raise RuntimeError(
            f"device_num is {ranks}, but this job has {LAUNCH.ranks} rank{'s' * (LAUNCH.ranks > 1)}. Start it with "
            f"`autopar run -n {ranks}`, or leave device_num unset. To plan without running, use "
            "autopar.parallel.plan or set_context(precompile_only=True)."
        )
    if rank != LAUNCH.rank:
        raise RuntimeError(f"global_rank is {rank}, but this process is rank {LAUNCH.rank}. Leave it unset.")
