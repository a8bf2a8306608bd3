"""The training loop of each rank: `python -m autopar.cli.training.trainer FOLDER DEVICE [--verify]`.

It always resumes from the folder's newest checkpoint, so starting it again is all that a restart takes.
"""

import math
import sys
import time
from pathlib import Path

from ... import communication, context, nn, parallel
from ...engine.backend.base import backend_for
from ...engine.distributed.signals import should_stop, stop_on_signals
from ...engine.distributed.world import join
from ...engine.planner.memory.fitted_plan import DoesNotFit
from ...engine.planner.search.presets import StrategyError
from ...engine.sharding.cluster import load_cluster
from ..config import JobConfig, as_toml, best_dtype, load_job, with_dtype
from ..data.batches import IGNORED, TextData
from ..data.tokenizer import continuation
from ..devices import use_device
from ..errors import CommandError
from ..launch.launcher import EXIT_FATAL
from .build import ClippedStep, ScaledStep, build, changed_by, use_devices
from .checkpointer import Checkpointer, CheckpointError
from .run_folder import Metrics, RunFolder


def held_out_loss(loss: nn.Cell, data: TextData) -> float:
    loss.set_train(False)
    total = counted = 0.0
    for inputs, labels in data.held_out_batches():
        count = int((labels != IGNORED).sum())
        total, counted = total + float(loss(inputs, labels)) * count, counted + count
    loss.set_train()
    return total / counted


def _cap_memory_limit(job: JobConfig) -> None:
    """Cap the memory limit at the real device's, since a cluster file may describe larger ones."""
    stated = load_cluster(job.parallel.cluster).device.memory_bytes if job.parallel.cluster else None
    if stated and not job.parallel.memory_limit:
        real = backend_for(context._options().runs_on).memory_limit()
        context.set_auto_parallel_context(memory_limit=min(stated, real))


def _dtype_for_devices() -> str:
    """What "auto" stands for on these ranks: bfloat16 only if it does on each."""
    own = best_dtype(backend_for(context._options().runs_on).default_cluster.device)
    everyones = (
        join().all_gather_object("chose a dtype", own) if communication.get_group_size() > 1 else [own]
    )
    return own if set(everyones) == {own} else "float32"


def _checkpointer(job: JobConfig, folder: RunFolder, step: ClippedStep) -> Checkpointer:
    parameters, others = changed_by(step), {*step.network.get_parameters(), *step.optimizer.get_parameters()}
    of_loss_scale = [each.name for each in parameters if each not in others]  # it finds its level anew
    return Checkpointer(
        folder.path, parameters, job.checkpoint.keep, step.optimizer.master_weights, of_loss_scale
    )


def _take(step: ClippedStep, number: int, data: TextData) -> tuple[Metrics, str | None]:
    """Take a step. Returns its metrics, and the reason if the run can't go on."""
    started = time.perf_counter()
    results = step(*data.training_batch(number))
    loss, overflow, scale = results if isinstance(step, ScaledStep) else (results, False, 1)
    metrics = Metrics(number, float(loss), time.perf_counter() - started, skipped=bool(overflow))
    if metrics.skipped and float(scale) <= 1:
        return metrics, (
            f"Step {number} overflows float16 even without a loss scale. "
            "Try a lower train.learning_rate, or model.dtype bfloat16."
        )
    return metrics, None if metrics.skipped else _if_not_finite(float(loss), number)


def _if_not_finite(loss: float, step: int) -> str | None:
    fault = f"The loss is no longer finite: it is {loss} at step {step}. Try a lower train.learning_rate."
    return None if math.isfinite(loss) else fault


def train(job: JobConfig, folder: RunFolder, device: str, verifies: bool) -> None:
    is_writer = communication.get_rank() == 0

    def write(file: Path, text: str) -> None:
        if is_writer:
            folder.write(file, text)

    described = use_device(device)
    if job.model.dtype == "auto":  # The record holds for the rest of the run, on any device.
        job = with_dtype(job, _dtype_for_devices())
        write(folder.config, as_toml(job))
    mixed = f". Mixed precision, in {job.model.dtype}." if job.model.dtype != "float32" else ""
    write(folder.device, f"{described}{mixed}\n")
    use_devices(job.parallel, communication.get_group_size(), job.train.accumulate)
    _cap_memory_limit(job)
    data = TextData(job, folder.tokens)
    model, loss, take_step = build(job)
    checkpointer = _checkpointer(job, folder, take_step)
    done = checkpointer.restore()
    if is_writer:
        folder.truncate_metrics(done)
    try:
        plan = parallel.plan(take_step, *data.training_batch(1))
    except (DoesNotFit, StrategyError) as error:
        raise CommandError(f"The job can't be planned: {error}") from None
    write(folder.plan, f"{plan}\n")  # its first paragraph is the summary
    if verifies:
        with take_step.without_skips():
            checked = parallel.verify(take_step, *data.training_batch(done + 1))
        write(folder.verified, f"{checked}\n")
        if not checked:
            raise CommandError("The sharded step differs from one rank's, so nothing was trained.")

    before = held_out_loss(loss, data) if job.model.pretrained and not done else None
    for step in range(done + 1, job.train.steps + 1):
        metrics, fault = _take(take_step, step, data)
        if step == 1 and before is not None:
            metrics.eval_loss_before = before
        if not fault and (step % job.train.eval_every == 0 or step == job.train.steps):
            metrics.eval_loss = held_out = held_out_loss(loss, data)
            fault = _if_not_finite(held_out, step)
        if is_writer:
            folder.append_metrics(metrics)
        if fault:
            raise CommandError(fault)
        stops = should_stop()
        if stops or step % job.checkpoint.every == 0 or step == job.train.steps:
            checkpointer.save(step)
        if stops:
            raise CommandError(f"The job was asked to stop, and saved step {step}.")
    written = continuation(model, folder.tokenizer(job), job.sample, job.train.seed)
    write(folder.sample, job.sample.prompt + "".join(written))


def main(path: str, device: str, *flags: str) -> int:
    stop_on_signals()
    communication.init()
    folder = RunFolder(Path(path))
    try:
        train(load_job(folder.config), folder, device, "--verify" in flags)
    except (CommandError, CheckpointError) as error:  # every rank has raised it
        if communication.get_rank() == 0:
            print(error, file=sys.stderr)
        return EXIT_FATAL
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
