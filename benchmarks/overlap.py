"""The PyTorch back end's collectives on two hosts with a slow link, beside PyTorch's DDP and FSDP2.

    python -m benchmarks.overlap [--megabits 400] [--rounds 5] [--no-compile]

It trains the gpt workload on Gloo, data parallel and fully sharded: with each collective alone and awaited at once,
and with buckets that overlap. The hosts are network namespaces with a core each, which takes Linux and root.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import SupportsFloat
from unittest import mock

import numpy as np

from autopar import Tensor, context
from autopar.engine.distributed.world import join
from autopar.engine.util.formatting import size_text, table, time_text
from tests.hosts import INTERFACE, NoHosts, two_hosts

from . import environment, workloads
from .with_autopar import share_between, training_cell

Step = Callable[[], SupportsFloat]


def with_autopar(strategy: str, overlaps: bool) -> Step:
    from autopar.engine.backend.torch.backend import TorchBackend

    workload = workloads.load("gpt")
    cell, batch = training_cell(workload), [Tensor(workload.x), Tensor(workload.y)]
    lower = TorchBackend.lower

    def step() -> SupportsFloat:
        context.set_auto_parallel_context(strategy=strategy)
        if overlaps:
            return cell(*batch)
        with mock.patch.object(TorchBackend, "lower", lambda *arguments: lower(*arguments[:-1], 0)):
            return cell(*batch)

    return step


def with_torch(is_sharded: bool) -> Step:
    import torch
    from torch.distributed import device_mesh, fsdp

    from .torch_models import network
    from .with_torch import make_forward

    workload = workloads.load("gpt")
    net = network(workload, 1)
    if (
        is_sharded
    ):  # Block by block, so that it prefetches. Like zero3, it gathers again for the backward pass.
        mesh = device_mesh.init_device_mesh("cpu", (2,))
        for module in (*net.get_submodule("blocks").children(), net):
            fsdp.fully_shard(module, mesh=mesh)
    else:  # Its default of 25 MiB would make this model one bucket, which can't overlap.
        net = torch.nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True, bucket_cap_mb=3)
    optimizer = torch.optim.AdamW(
        net.parameters(), workload.learning_rate, weight_decay=workload.weight_decay, fused=True
    )
    x, y = (torch.tensor(array).chunk(2)[join().rank] for array in (workload.x, workload.y))
    forward = make_forward(net, workload, x, y, is_mixed=False)

    def step() -> SupportsFloat:
        (loss := forward()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def bytes_sent() -> int:
    return int(Path(f"/sys/class/net/{INTERFACE}/statistics/tx_bytes").read_text())


def measure(folder: Path, rounds: int) -> None:
    """On each rank. The contenders take turns, since a machine's speed drifts."""
    from torch import distributed

    share_between(2)
    world = join()
    distributed.init_process_group("gloo", (folder / "store").as_uri(), world_size=2, rank=world.rank)
    steps = {
        "data parallel, one by one": with_autopar("data_parallel", False),
        "data parallel, overlapped": with_autopar("data_parallel", True),
        "PyTorch DDP": with_torch(False),
        "zero3, one by one": with_autopar("zero3", False),
        "zero3, overlapped": with_autopar("zero3", True),
        "PyTorch FSDP2": with_torch(True),
    }
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    sent, expected = {}, workloads.FIRST_LOSSES["gpt"]
    for turn in range(1 + rounds):
        for name, step in steps.items():
            distributed.barrier()
            start, before = time.perf_counter(), bytes_sent()
            loss = float(step())
            losses, times = zip(*world.everyone.allgather((loss, time.perf_counter() - start)), strict=True)
            if turn < len(expected) and abs(np.mean(losses) - expected[turn]) > 1e-4:
                sys.exit(f"{name} has the loss {np.mean(losses)} in step {turn}, not {expected[turn]}")
            seconds[name].append(max(times))
            sent[name] = bytes_sent() - before
    if world.rank == 0:
        rows = [
            (name, time_text(statistics.median(seconds[name][1:])), size_text(sent[name])) for name in steps
        ]
        print(table(("", "step", "sent by a rank"), rows))
    distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--megabits", type=int, default=400, help="a second, each way; 0 for no limit")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--no-compile", action="store_true", help="run autopar's graphs op by op, as the peers run"
    )
    parser.add_argument("--as-rank", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank:
        measure(arguments.as_rank, arguments.rounds)
        return
    variables = environment.for_peer() | {
        "AUTOPAR_BACKEND": "torch",
        "AUTOPAR_TORCH_COMPILE": str(int(not arguments.no_compile)),
        "GLOO_SOCKET_IFNAME": INTERFACE,
        "OMP_NUM_THREADS": "1",
    }
    try:
        with two_hosts(arguments.megabits) as hosts, tempfile.TemporaryDirectory() as folder:
            run = [
                sys.executable,
                "-m",
                "autopar",
                "run",
                "--hosts",
                ",".join(hosts.names),
                "-m",
                __spec__.name,
            ]
            command = [*hosts.enter(0), *run, *sys.argv[1:], "--as-rank", folder]
            sys.exit(subprocess.run(command, env=os.environ | variables).returncode)
    except NoHosts as error:
        sys.exit(f"two hosts can't be made here, which takes Linux, root, ip and tc: {error}")


if __name__ == "__main__":
    main()
