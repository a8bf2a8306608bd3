"""The arguments that name a job, for the commands that take one."""

import argparse
from collections.abc import Mapping
from pathlib import Path

from ..config import JobConfig, find_config, load_job
from ..errors import CommandError

_CONFIG = "a TOML file, or a bundled one's name, such as gpt-tiny"


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", metavar="CONFIG", help=_CONFIG)
    parser.add_argument(
        "--set",
        action="extend",
        nargs="+",
        default=[],
        metavar="KEY=VALUE",
        help="replace values of the config, as in --set train.batch=32",
    )


def chosen_job(
    arguments: argparse.Namespace, flags: Mapping[str, object], default: Path | None = None
) -> tuple[Path, JobConfig]:
    """The config's file, and its job. `flags` has the keys that have a flag of their own, None if not given.

    With --resume, a run's folder may stand for its config, and `default` is the one to take if none is named.
    """
    name, changes = arguments.config, list(arguments.set)
    if name is None:  # if it comes after --set, it was read as one more change
        name = next((word for word in changes if "=" not in word), default)
        if name is None:
            raise CommandError(f"give a config: {_CONFIG}")
        changes = [word for word in changes if word != name]
    changes += [f"{key}={value}" for key, value in flags.items() if value is not None]
    of_run = Path(name, "config.toml")
    if name is default and not of_run.exists():
        raise CommandError(f"{name} holds no run to resume. To start one, give a config: {_CONFIG}")
    config = of_run if getattr(arguments, "resume", False) and of_run.exists() else find_config(str(name))
    return config, load_job(config, changes)
