"""Jobs that stay alive and answer requests. Between those they sleep, so several can take turns on the cores."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

RANK = int(os.environ.get("PMI_RANK") or os.environ.get("OMPI_COMM_WORLD_RANK") or 0)


@contextmanager
def serving(
    arguments: Sequence[object], ranks: int, threads: int = 1, variables: Mapping[str, str] = {}
) -> Iterator[Callable[..., list[Any]]]:
    """Runs `python -m ARGUMENTS FOLDER` on each rank, which must `serve` that folder.

    Gives a function that calls one of the job's by name, and returns each rank's result.
    """
    environment = {
        "GLOO_SOCKET_IFNAME": "lo",
        **os.environ,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        **{f"{library}_NUM_THREADS": str(threads) for library in ("OMP", "MKL", "OPENBLAS")},
        **variables,
    }
    failure = f"{' '.join(map(str, arguments))} ended early: see its messages above"
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        listener = stack.enter_context(socket.create_server(f"{folder}/socket", family=socket.AF_UNIX))
        command = [*(["mpirun", "-n", ranks] if ranks > 1 else []), sys.executable, "-m", *arguments, folder]
        job = stack.enter_context(
            subprocess.Popen(list(map(str, command)), env=environment, cwd=Path(__file__).parents[1])
        )
        listener.settimeout(1)
        links = []
        while len(links) < ranks:
            try:
                with listener.accept()[0] as connection:
                    links.append(stack.enter_context(connection.makefile("rw")))
            except TimeoutError:
                if job.poll() is not None:
                    sys.exit(failure)

        def ask(*request: Any) -> list[Any]:
            for link in links:
                print(json.dumps(request), file=link, flush=True)
            return [json.loads(link.readline() or sys.exit(failure)) for link in links]

        yield ask


def take_cores(threads: int = 1) -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[RANK * threads :][:threads])


def serve(folder: Path, *functions: Callable[..., Any]) -> None:
    by_name = {function.__name__: function for function in functions}
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(folder / "socket"))
        for line in connection.makefile():
            name, *arguments = json.loads(line)
            connection.sendall(f"{json.dumps(by_name[name](*arguments))}\n".encode())
