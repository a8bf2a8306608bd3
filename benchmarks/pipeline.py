"""The gpt workload on two hosts with a slow link: the automatic plan, beside PyTorch's DDP.

    python -m benchmarks.pipeline [--megabits 200] [--micro-batches 8] [--rounds 5]

The hosts are network namespaces with a core each, which takes Linux and root. The link and the cores are
calibrated first, and the plans are made for what that finds.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from autopar.engine.util.formatting import table, time_text
from tests.hosts import INTERFACE, Hosts, NoHosts, two_hosts

from .contenders import DDP
from .jobs import serving
from .workloads import FIRST_LOSSES


def measure(folder: Path, micro_batches: int, rounds: int) -> None:
    """On the first host."""
    cluster, host_file = folder / "cluster.toml", folder / "hosts"
    host_file.write_text("".join(f"{name}:1\n" for name in Hosts.names))
    calibrate = ["calibrate", "--hosts", ",".join(Hosts.names), "--seconds", "3", "--out", str(cluster)]
    subprocess.run([sys.executable, "-m", "autopar", *calibrate], check=True)
    contenders = {
        "PyTorch DDP": ["ddp"],
        "autopar, whole batch": [cluster, 1],
        f"autopar, {micro_batches} micro-batches": [cluster, micro_batches],
    }
    variables = {"HYDRA_HOST_FILE": str(host_file), "GLOO_SOCKET_IFNAME": INTERFACE}
    with ExitStack() as stack:
        jobs = {}
        for name, settings in contenders.items():
            own = variables | (DDP.variables if settings == ["ddp"] else {})
            jobs[name] = ask = stack.enter_context(
                serving(["benchmarks.pipeline_rank", *settings], 2, 1, own)
            )
            losses = [np.mean([loss for loss, _ in ask("step")]) for _ in range(2)]
            if not np.allclose(losses, FIRST_LOSSES["gpt"][:2], rtol=0, atol=5e-5):
                sys.exit(f"{name} starts with the losses {losses}, not {FIRST_LOSSES['gpt'][:2]}")
        # They take turns, since a machine's speed drifts.
        turns = [[max(seconds for _, seconds in ask("step")) for ask in jobs.values()] for _ in range(rounds)]
        times, rows = list(map(statistics.median, zip(*turns, strict=True))), []
        for (name, ask), seconds in zip(jobs.items(), times, strict=True):
            plan, predicted = ask("plan")[0]
            error = f"{time_text(predicted)} ({predicted / seconds - 1:+.0%})" if predicted else "-"
            rows.append((name, plan, time_text(seconds), f"{times[0] / seconds:.2f}x", error))
    print(table(("", "plan", "step", "speed", "predicted"), rows))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--megabits", type=int, default=200, help="a second, each way")
    parser.add_argument("--micro-batches", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--on-first-host", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.on_first_host:
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), arguments.micro_batches, arguments.rounds)
        return
    try:
        with two_hosts(arguments.megabits) as hosts:
            again = [sys.executable, "-m", "benchmarks.pipeline", *sys.argv[1:], "--on-first-host"]
            sys.exit(subprocess.run([*hosts.enter(0), *again]).returncode)
    except NoHosts as error:
        sys.exit(f"two hosts can't be made here, which takes Linux, root, ip and tc: {error}")


if __name__ == "__main__":
    main()
