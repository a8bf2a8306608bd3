"""Run a Python script on several ranks, with the cores shared out among them."""

import argparse
import os
from pathlib import Path

from .errors import CommandError
from .launcher import Ranks, command_for, rank_count


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-n RANKS] [--as-mindspore] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument("-n", "--ranks", type=rank_count, default=1, help="default: 1, which needs no MPI")
    parser.add_argument("--as-mindspore", action="store_true", help="make `import mindspore` mean autopar")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS ...]", help="ARGS reach it untouched"
    )


def execute(arguments: argparse.Namespace) -> int | None:
    program = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not program:
        raise CommandError("give a script to run, or -m and a module")
    if not arguments.is_module and not os.path.exists(program[0]):
        raise CommandError(f"there is no script {program[0]}")
    environment = dict(os.environ)
    if arguments.as_mindspore:
        folders = [str(Path(__file__).with_name("alias")), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    command = command_for(arguments.ranks, ["-m" if arguments.is_module else "--", *program])
    if arguments.ranks == 1:
        os.execve(command[0], command, environment)  # the terminal and the signals are the script's own
    with Ranks(command, env=environment) as ranks:
        return ranks.wait()
