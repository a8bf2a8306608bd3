"""`--profile FILE`: a trace of every rank's kernels and collectives, and predicted beside measured time."""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec

from ...engine.runtime.profiler import FOLDER_VARIABLE, RecordedStep, chrome_trace
from ...engine.util.formatting import table, time_text
from ..errors import CommandError


def add_profile_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--profile", type=Path, metavar="FILE", help="write a trace in Chrome's format")


@contextmanager
def profiling(path: Path | None) -> Iterator[None]:
    """Record the jobs that start inside the block with this process's environment, and write their trace."""
    if path is None:
        yield
        return
    with ExitStack() as stack:
        try:
            path.open("a").close()
            # Beside the file, since other hosts are likelier to share that folder than /tmp.
            folder = stack.enter_context(
                tempfile.TemporaryDirectory(prefix=".ranks-", dir=path.absolute().parent)
            )
        except OSError as error:
            raise CommandError(f"--profile: can't write {path}: {error.strerror}") from None
        os.environ[FOLDER_VARIABLE] = folder
        stack.callback(os.environ.pop, FOLDER_VARIABLE)
        yield
        # A rank that was killed may have left half a line.
        lines = [
            line for file in sorted(Path(folder).iterdir()) for line in file.read_bytes().split(b"\n")[:-1]
        ]
    steps = [msgspec.json.decode(line, type=RecordedStep) for line in lines]
    path.write_bytes(chrome_trace(steps))
    print(
        _summary(steps),
        f"The trace is in {path}. Open it in Perfetto, or chrome://tracing.",
        sep="\n",
        file=sys.stderr,
    )


def _summary(steps: Sequence[RecordedStep]) -> str:
    if not steps:
        return "The profile is empty: the job ran no compiled step."
    by_program: dict[tuple[int, str], dict[int, list[RecordedStep]]] = defaultdict(lambda: defaultdict(list))
    for step in steps:
        by_program[step.program, step.whole.name][step.rank].append(step)
    header, rows = ["graph", "steps", "predicted", "measured", "collectives: predicted", "measured"], []
    for (_, name), by_rank in sorted(by_program.items()):
        whole, communication = zip(*map(_medians, by_rank.values()), strict=True)
        first = next(itertools.chain(*by_rank.values()))
        # The rank that waits least is the one that the others wait for, so its time is the collectives' own.
        times = first.predicted_seconds, max(whole), first.predicted_comm_seconds, min(communication)
        rows.append([name, str(len(by_rank[first.rank])), *map(time_text, times)])
    advice = "Predictions are for the job's cluster file. `autopar calibrate` makes one for this machine."
    return f"{table(header, rows)}\n{advice}"


def _medians(steps: Sequence[RecordedStep]) -> tuple[float, float]:
    """One rank's median times of a step and of its collectives, without the first step, which touches new memory."""
    warm = steps[1:] or steps
    communication = (sum(call.seconds for call in step.calls if call.communicates) for step in warm)
    return statistics.median(step.whole.seconds for step in warm), statistics.median(communication)
