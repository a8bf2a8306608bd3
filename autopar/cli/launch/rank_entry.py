"""The entry point of each rank under mpiexec: pins it to its cores, and runs and supervises the real program.

If the program is killed, it reports the rank, which no launcher does. It doesn't import autopar, since BLAS sizes its
thread pool when it is loaded. Each argument comes with a "+" in front, or mpiexec would read a lone ":" as its own.
"""

import contextlib
import ctypes
import os
import resource
import runpy
import signal
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

_FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_CAUSES: dict[int, str] = {
    signal.SIGKILL: ". If no other message says why, memory may have run out",
    signal.SIGBUS: ". /dev/shm may be full",
}
_PR_SET_PDEATHSIG = 1


def share(cores: Sequence[int], rank: int, ranks: int) -> tuple[Sequence[int], int]:
    """A rank's cores and thread count. Ranks wait for the slowest, so all get equally many, or else all share."""
    each = len(cores) // ranks
    return (cores[rank * each : (rank + 1) * each], each) if each else (cores, 1)


def in_hardware_order(cores: Iterable[int], folder: str = "/sys/devices/system/cpu") -> list[int]:
    """The cores by socket and physical core. Linux numbers SMT siblings far apart, and they belong to one rank."""

    def topology(core: int) -> list[int]:
        numbers = []
        for name in ("physical_package_id", "core_id"):
            with contextlib.suppress(OSError), open(f"{folder}/cpu{core}/topology/{name}") as file:
                numbers.append(int(file.read()))
        return [*numbers, core]

    return sorted(cores, key=topology)


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _load(module: str) -> dict[str, Any]:
    """The globals of a module in `engine/distributed`, loaded by path so that autopar isn't imported."""
    return runpy.run_path(os.path.join(os.path.dirname(__file__), f"../../engine/distributed/{module}.py"))


def _take_share(rank: int, ranks: int) -> None:
    if sys.platform == "linux":
        cores, threads = share(in_hardware_order(os.sched_getaffinity(0)), rank, ranks)
        os.sched_setaffinity(0, cores)
    else:
        _, threads = share(range(os.cpu_count() or 1), rank, ranks)
    threads = min([threads, *(max(1, limit // ranks) for limit in _load("cgroups")["core_limits"]())])
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))  # OpenBLAS and MKL read it too


def _supervise(rank: int, command: list[str], is_mpich_on_several_hosts: bool) -> None:
    """Run the rank, and exit as it does. Launchers signal the whole process group, so it misses no signal."""
    usual = signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
    if (child := os.fork()) == 0:
        die_with_parent()
        signal.pthread_sigmask(signal.SIG_SETMASK, usual)
        os.execv(command[0], command)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    who = f"rank {rank} (process {child} on {os.uname().nodename})"
    if status < 0 and -status not in signal.sigpending():
        name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
        _say(f"{who} was killed by {name}{_CAUSES.get(-status, '')}")
    if os.getpgrp() == os.getpid():
        # Stop what the rank left running, since the launcher would wait for its output.
        os.killpg(0, signal.SIGTERM)
    if status < 0:
        processes = _load("processes")  # A script that loads MPI by itself doesn't clean up.
        for process in processes["descendants"](os.getppid()):
            processes["unlink"](processes["shared_memory"](process))
        _die_of(-status)
    if status and is_mpich_on_several_hosts:
        _end_other_hosts(who, status)
    os._exit(status)


def _end_other_hosts(who: str, status: int) -> None:
    """Abort the job over PMI. MPICH's launcher misses a rank that fails before MPI_Init, and so do other hosts."""
    time.sleep(2)  # for ranks that fail alike to say why
    with contextlib.suppress(OSError, KeyError):
        launcher = int(os.environ["PMI_FD"])
        os.write(launcher, b"")  # This fails if the rank has started and finished MPI.
        _say(f"{who} exited before joining the job, with status {status}")
        os.write(launcher, f"cmd=abort exitcode={status}\n".encode())


def _say(message: str) -> None:
    os.write(2, f"autopar: {message}\n".encode())
    time.sleep(0.2)  # the launcher drops the output that it hasn't passed on yet


def _die_of(number: int) -> None:
    """Die of the signal, since only that makes every launcher end the other ranks."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)


if __name__ == "__main__":
    program = [sys.executable, *(argument[1:] for argument in sys.argv[1:])]
    table = _load("launch")
    launcher, launch = table["LAUNCHER"], table["LAUNCH"]
    if launcher in (table["MPICH"], table["OPEN_MPI"]):  # srun binds cores and reports deaths itself
        _take_share(launch.local_rank, launch.on_this_host)
        _supervise(launch.rank, program, launcher == table["MPICH"] and launch.on_this_host < launch.ranks)
    os.execv(program[0], program)
