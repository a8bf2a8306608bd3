"""Run a Python script on several ranks, with the cores shared out among them."""

import argparse
import ast
import os
import traceback
from pathlib import Path

from ..errors import CommandError
from ..launch.hosts import add_host_arguments, chosen_hosts
from ..launch.launcher import Ranks, add_restart_argument, command_for, rank_count
from .profile import add_profile_argument, profiling


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-n RANKS] [OPTIONS] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument(
        "-n",
        "--ranks",
        type=rank_count,
        help="default: one for each of the hosts' slots, or 1, which needs no MPI",
    )
    add_host_arguments(parser)
    add_restart_argument(parser)
    add_profile_argument(parser)
    parser.add_argument("--as-mindspore", action="store_true", help="make `import mindspore` mean autopar")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS ...]", help="ARGS reach it untouched"
    )


def _syntax_error(script: Path) -> SyntaxError | None:
    try:
        if script.suffix == ".py" and script.is_file():
            ast.parse(script.read_bytes(), script)
    except SyntaxError as error:
        return error
    return None


def execute(arguments: argparse.Namespace) -> int | None:
    program = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not program:
        raise CommandError("give a script to run, or -m and a module")
    if not arguments.is_module and not os.path.exists(program[0]):
        raise CommandError(f"there is no script {program[0]}")
    if arguments.as_mindspore:
        folders = [str(Path(__file__).parents[1] / "launch/alias"), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    hosts = chosen_hosts(arguments, arguments.ranks)
    ranks = sum(hosts.values()) or arguments.ranks or 1
    command = command_for(ranks, ["-m" if arguments.is_module else "--", *program], hosts)
    if ranks == 1 and not (hosts or arguments.max_restarts or arguments.profile):
        os.execv(command[0], command)  # the terminal and the signals are the script's own
    if not arguments.is_module and (error := _syntax_error(Path(program[0]))):
        traceback.print_exception(error.with_traceback(None))  # once, where each rank would
        return 1
    with profiling(arguments.profile), Ranks(command, restarts=arguments.max_restarts) as job:
        return job.wait()
