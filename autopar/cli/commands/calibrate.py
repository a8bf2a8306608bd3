"""Measure this machine, or these hosts, with all ranks busy, and write a cluster file to plan with."""

import argparse
import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from ...engine.sharding.cluster import load_cluster
from ...engine.util.atomic_write import write_atomically
from ...engine.util.toml import SettingsError, read_toml
from ..devices import add_device_argument, require_device, why_on_cpu
from ..errors import CommandError
from ..launch.hosts import add_host_arguments, chosen_hosts
from ..launch.launcher import Ranks, command_for, rank_count

_MOST_SECONDS = 3600


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-n RANKS] [--hosts A,B | --hostfile FILE] --out FILE [--device D] [--seconds S]"
    parser.add_argument(
        "-n", "--ranks", type=rank_count, help="as many as you train on; default: the hosts' slots, or 2"
    )
    add_host_arguments(parser)
    add_device_argument(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="the cluster file to write")
    parser.add_argument("--seconds", type=_duration, default=10.0, help="how long to measure; default: 10")


def execute(arguments: argparse.Namespace) -> int:
    hosts = chosen_hosts(arguments, arguments.ranks)
    out, ranks = arguments.out.expanduser(), sum(hosts.values()) or arguments.ranks or 2
    earlier = _earlier_table(out)
    if not hosts:  # Other hosts may have the GPUs that this one lacks.
        require_device(arguments.device, why_on_cpu(arguments.device))
    target = out.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    # Beside the target, so that a folder that can't be written fails at once.
    with tempfile.TemporaryDirectory(prefix=".autopar-", dir=target.parent) as folder:
        results = Path(folder, "cluster.toml")
        print(f"Measuring on {ranks} rank{'s' * (ranks > 1)} for {arguments.seconds:g} s", flush=True)
        program = ["-P", "-m", "autopar.cli.commands.calibrate_rank"]
        command = command_for(
            ranks, [*program, str(arguments.seconds), str(results), arguments.device], hosts
        )
        with Ranks(command, stdin=subprocess.DEVNULL) as job:
            if status := job.wait():
                print(
                    f"autopar calibrate: the measuring ended early, so {out} wasn't written", file=sys.stderr
                )
                return status
        measured = read_toml(results)
    kinds = [table.get("device", {}).get("kernels", "cpu") for table in (earlier, measured)]
    if earlier and kinds[0] != kinds[1]:
        raise CommandError(
            f'{out} describes another kind of device: its device.kernels is "{kinds[0]}", and that of the '
            f'measured one "{kinds[1]}". Choose another --out or --device, or remove the file first.'
        )
    text = msgspec.toml.encode(_merged(earlier, measured)).decode()
    write_atomically(target, [f"# Measured by `autopar calibrate -n {ranks}`.\n{text}".encode()])
    print(f"\n{text}\n{'Replaced the measured rates in' if earlier else 'Wrote'} {out}")
    if ranks == 1:
        print("One rank has no link to measure. For that, use -n 2 or more.")
    return 0


def _merged(earlier: dict[str, Any], measured: dict[str, Any]) -> dict[str, Any]:
    """The measured keys, and the earlier file's others."""
    table = earlier | measured | {"device": earlier.get("device", {}) | measured["device"]}
    return table | (
        {"overlap": earlier["overlap"]} if "overlap" in earlier else {}
    )  # which no probe measures


def _duration(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= _MOST_SECONDS:
            return float(text)
    raise argparse.ArgumentTypeError(f"should be a number from 0 to {_MOST_SECONDS}, but got {text!r}")


def _earlier_table(out: Path) -> dict[str, Any]:
    """The keys of the cluster file that is there, so that those which aren't measured can be kept."""
    if not out.exists() or (out.is_file() and not out.stat().st_size):
        return {}
    refusal = f"{out} exists and isn't a cluster file. Choose another --out, or remove it first."
    if not out.is_file():
        raise CommandError(refusal)
    try:
        load_cluster(out)
    except SettingsError as error:
        raise CommandError(f"{refusal}\n{error}") from None
    return read_toml(out)
