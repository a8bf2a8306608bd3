"""The training loop of each rank: `python -m autopar.cli.training.trainer FOLDER DEVICE [--verify]`.

It always resumes from the folder's newest checkpoint, so starting it again is all that a restart takes.
"""

import math
import sys
import time
from pathlib import Path

from ... import communication, context, parallel
from ...engine.backend.base import backend_for
from ...engine.distributed.signals import should_stop, stop_on_signals
from ...engine.distributed.world import join
from ...engine.planner.cost.model_flops import model_flops, peak_flops
from ...engine.planner.memory.fitted_plan import DoesNotFit
from ...engine.planner.pipeline.stage_assignment import StageError
from ...engine.planner.search.presets import StrategyError
from ...engine.sharding.cluster import load_cluster
from ..config import JobConfig, as_toml, batch_shape, best_dtype, load_job, with_dtype
from ..data.batches import NoMoreData, TextData
from ..devices import use_device
from ..errors import CommandError
from ..launch.launcher import EXIT_FATAL
from .build import build, changed_by, use_devices
from .checkpointer import Checkpointer, CheckpointError
from .evaluation import evaluate
from .objectives import Objective
from .run_folder import Metrics, RunFolder
from .step import ClippedStep
from .tensorboard import event_writer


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
    masters, saving = step.optimizer.master_weights, job.checkpoint
    return Checkpointer(folder.path, parameters, saving.keep, masters, of_loss_scale, saving.keep_best)


def _seconds_at_peak(plan: parallel.Plan) -> float:
    """The time of a step at an MFU of 1: at the devices' peak, or if none is stated, their rate in large matmuls."""
    graph, device = plan._chosen.graph, plan._chosen.fullest.cluster.device
    return model_flops(graph) / plan._chosen.devices / (peak_flops(graph, device) or 1e9 * device.gflops)


def _take(step: ClippedStep, number: int, data: TextData) -> tuple[Metrics, str | None]:
    """Take a step. Returns its metrics, and the reason if the run can't go on."""
    started = time.perf_counter()
    results = {name: result.item() for name, result in step(*data.training_batch(number)).items()}
    scale = results.pop("loss_scale", 1)
    metrics = Metrics(step=number, step_seconds=time.perf_counter() - started, **results)
    if metrics.skipped and scale <= 1:
        return metrics, (
            f"Step {number} overflows float16 even without a loss scale. "
            "Try a lower train.learning_rate, or model.dtype bfloat16."
        )
    return metrics, None if metrics.skipped else _if_not_finite(results["loss"], number)


def _add_held_out(metrics: Metrics, objective: Objective, data: TextData) -> str | None:
    """Add the held-out means to a step's metrics. Returns the reason if the run can't go on."""
    means, _ = evaluate(objective, data.held_out_batches())
    for name, mean in means.items():
        setattr(metrics, f"eval_{name}", mean)
    return _if_not_finite(means["loss"], metrics.step) if means else None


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
    data, draw = TextData(job, folder.tokens), folder.read_draw()
    model, objective, take_step = build(job)
    checkpointer = _checkpointer(job, folder, take_step)
    done = checkpointer.restore()
    if is_writer:
        folder.truncate_metrics(done)
    try:
        batch = data.training_batch(1)
        plan = parallel.plan(take_step, *batch, tokens=job.train.steps * batch[0].size)
    except (DoesNotFit, StageError, StrategyError) as error:
        raise CommandError(f"The job can't be planned: {error}") from None
    write(folder.plan, f"{plan}\n")  # its first paragraph is the summary
    if verifies:
        with take_step.without_skips():
            checked = parallel.verify(take_step, *data.training_batch(done + 1))
        write(folder.verified, f"{checked}\n")
        if not checked:
            raise CommandError("The sharded step differs from one rank's, so nothing was trained.")

    seconds_at_peak = _seconds_at_peak(plan)
    record = event_writer(folder) if is_writer and job.train.tensorboard else None
    before = evaluate(objective, data.held_out_batches())[0] if job.model.pretrained and not done else {}
    for step in range(done + 1, job.train.steps + 1):
        try:
            metrics, fault = _take(take_step, step, data)
        except NoMoreData:
            checkpointer.save(step - 1)
            raise
        metrics.tokens_per_second = math.prod(batch_shape(job)) / metrics.step_seconds
        metrics.mfu = seconds_at_peak / metrics.step_seconds
        if step == 1 and before:
            metrics.eval_loss_before = before["loss"]
        evaluates = step % job.train.eval_every == 0 or step == job.train.steps
        if evaluates and not fault:
            fault = _add_held_out(metrics, objective, data)
        if is_writer:
            folder.append_metrics(metrics)
        if record:
            record(metrics)
        if fault:
            raise CommandError(fault)
        stops = should_stop()
        is_best = evaluates and job.checkpoint.keep_best and checkpointer.is_best(step)
        if stops or is_best or step % job.checkpoint.every == 0 or step == job.train.steps:
            checkpointer.save(step)
        if stops:
            raise CommandError(f"The job was asked to stop, and saved step {step}.")
    draw.drawn = list(draw.tokens(model, job.sample, job.train.seed))
    if is_writer:
        folder.write_draw(draw)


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
