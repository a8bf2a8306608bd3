"""The `autopar` command. Each subcommand is a module with `configure(parser)` and `execute(arguments)`."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from .. import __version__
from ..engine.planner.memory.fitted_plan import DoesNotFit
from ..engine.planner.pipeline.stage_assignment import StageError
from ..engine.planner.search.presets import StrategyError
from ..engine.util.toml import SettingsError
from ..models.pretrained import PretrainedError
from .commands import calibrate, eval, export, generate, plan, run, train
from .errors import CommandError

_COMMANDS = {
    "train": train,
    "eval": eval,
    "generate": generate,
    "export": export,
    "plan": plan,
    "calibrate": calibrate,
    "run": run,
}


def main(argv: Sequence[str] | None = None) -> int | None:
    parser = argparse.ArgumentParser(prog="autopar", description="Train a model on several MPI ranks.")
    parser.add_argument("--version", action="version", version=f"autopar {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        # Without abbreviations, a flag that is added later can't change what a command line means.
        module.configure(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        )
    arguments = parser.parse_args(argv)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        return _COMMANDS[arguments.command].execute(arguments)
    except BrokenPipeError:  # the reader, such as `head`, has all it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (
        CommandError,
        PretrainedError,
        SettingsError,
        StageError,
        StrategyError,
        DoesNotFit,
        OSError,
    ) as error:
        print(f"autopar {arguments.command}: {error}", file=sys.stderr)
        return 1 if isinstance(error, DoesNotFit) else 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
