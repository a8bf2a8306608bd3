"""A run's metrics as TensorBoard's event files."""

import importlib.util
import itertools
import math
from collections.abc import Callable

import msgspec

from ...train.summary import SummaryRecord
from ..errors import CommandError
from .run_folder import Metrics, RunFolder

_SUFFIX = ".autopar"


def require_tensorboard() -> None:
    if not importlib.util.find_spec("tensorboardX"):
        raise CommandError("train.tensorboard needs tensorboardX: run `pip install 'autopar[summary]'`")


def _scalars(metrics: Metrics) -> list[tuple[int, str, float]]:
    """Each number's step, tag and value."""
    numbers = {
        name: number
        for name, number in msgspec.structs.asdict(metrics).items()
        if isinstance(number, float) and math.isfinite(number)
    }
    before = [(0, "eval/loss", numbers.pop("eval_loss_before"))] if "eval_loss_before" in numbers else []
    return before + [
        (
            metrics.step,
            name.replace("eval_", "eval/") if name.startswith("eval_") else f"train/{name}",
            number,
        )
        for name, number in numbers.items()
    ]


def event_writer(folder: RunFolder) -> Callable[[Metrics], None]:
    """A function that records a step. The run's events are first written anew, without the steps that are undone."""
    for outdated in folder.tensorboard.glob(f"*{_SUFFIX}"):
        outdated.unlink()
    record = SummaryRecord(folder.tensorboard, file_suffix=_SUFFIX)

    def write(metrics: Metrics) -> None:
        for step, scalars in itertools.groupby(_scalars(metrics), key=lambda scalar: scalar[0]):
            for _, tag, number in scalars:
                record.add_value("scalar", tag, number)
            record.record(step)

    for earlier in folder.history():
        write(earlier)
    return write
