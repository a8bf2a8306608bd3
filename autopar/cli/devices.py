"""The `--device` flag of `train` and `generate`."""

import argparse

from .. import context
from ..engine.backend.base import backend_for
from ..engine.distributed.launch import LAUNCH
from ..engine.distributed.world import join
from ..engine.driver.devices import BACKEND_VARIABLE, named_device, why_no_gpu
from .errors import CommandError


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=("auto", "cpu", "gpu"),
        default="auto",
        help="auto, the default, takes GPUs if they can be used",
    )


def why_on_cpu(flag: str) -> str | None:
    """Why this process can't or mustn't take a GPU; None if it takes one. `--device gpu` leaves no choice."""
    named = named_device()
    if flag == "cpu" and named and named.is_gpu:
        raise CommandError(f"--device cpu contradicts {BACKEND_VARIABLE}=gpu. Unset that.")
    if flag == "cpu":
        return "as --device asks"
    if flag == "auto" and named and not named.is_gpu:
        return f"as {BACKEND_VARIABLE} asks"
    return (reason := why_no_gpu()) and f"because {reason}"


def require_device(flag: str, reason: str | None) -> None:
    if flag == "gpu" and reason:
        raise CommandError(f"--device gpu: no GPU can be used, {reason}")


def use_device(flag: str) -> str:
    """Have all ranks run on GPUs, or else all on the CPU, and describe that."""
    reason = why_on_cpu(flag)
    if LAUNCH.ranks > 1:
        reasons = join().all_gather_object("chose a device", reason)
        rank, reason = next(((rank, each) for rank, each in enumerate(reasons) if each), (0, None))
        reason = reason if len(set(reasons)) == 1 else f"{reason} (rank {rank})"
    require_device(flag, reason)
    context.set_device("CPU" if reason else "GPU")
    name = backend_for(context._options().runs_on).name
    return f"Device: {name}, {reason}" if reason else f"Device: {name}"
