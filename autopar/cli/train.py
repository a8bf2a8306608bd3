"""Train the model that a config describes, sharded over several ranks."""

import argparse
import subprocess
import sys
from pathlib import Path

from ..engine.planner.units import size_text
from ..engine.runtime.capacity import own_memory
from .arguments import add_job_arguments, chosen_job
from .errors import CommandError
from .job import Job, as_toml
from .launcher import Ranks, command_for, rank_count
from .network import build
from .progress import Display, printable
from .run_folder import RunFolder
from .text_data import VOCABULARY, TextData

_SECONDS_BETWEEN_LOOKS = 0.25


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s CONFIG [-n RANKS] [--out DIR] [--set KEY=VALUE ...]"
    add_job_arguments(parser)
    parser.add_argument("-n", "--ranks", type=rank_count, help="default: parallel.ranks in the config, or 2")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: a new folder under runs/")


def _require_trainable(job: Job) -> None:
    if job.model.vocabulary < VOCABULARY:
        raise CommandError(f"model.vocabulary: training reads bytes, so it should be at least {VOCABULARY}")
    _, _, step = build(job)
    needed = sum(tensor.nbytes for tensor in step.get_parameters())
    available = own_memory()
    if needed > available:
        raise CommandError(
            f"this model is too large to train here: its weights and optimizer state alone take {size_text(needed)}, "
            f"and this machine has {size_text(available)}. `autopar plan` plans it without running it."
        )


def execute(arguments: argparse.Namespace) -> int:
    config, job = chosen_job(arguments, {"parallel.ranks": arguments.ranks})
    _require_trainable(job)
    data = TextData(job)
    folder = RunFolder.create(arguments.out, config.stem)
    folder.write(folder.config, as_toml(job))
    # -P: a file in the working directory must not stand in for a module that the trainer imports.
    command = command_for(job.parallel.ranks, ["-P", "-m", "autopar.cli.trainer", str(folder.path)])

    display = Display(job, folder)
    display.say(f"Training {config.stem} on {job.parallel.ranks} rank{'s' * (job.parallel.ranks > 1)}")
    display.say(f"Text: {len(data.training):,} bytes, and {len(data.held_out):,} held out")
    display.say(f"Output: {folder.path}")
    with (
        folder.log.open("xb") as log,
        Ranks(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as ranks,
        display,
    ):
        while (status := ranks.wait(_SECONDS_BETWEEN_LOOKS)) is None:
            display.catch_up()
        display.catch_up()

    if not ranks.stopped_by:
        sys.stderr.write(printable(folder.log.read_text(errors="replace")))
    latest = display.latest
    if status or latest is None:
        ending = "stopped" if ranks.stopped_by else "failed"
        when = f"after step {latest.step}" if latest else "before its first step"
        print(f"autopar train: the job {ending} {when}. Its files are in {folder.path}", file=sys.stderr)
        return status or 1
    display.say(f"\nHeld-out loss: {latest.eval_loss:.3f} nats a byte")
    if sample := folder.sample.read_bytes().decode():
        display.say(f"\nSample:\n{sample}")
    return 0
