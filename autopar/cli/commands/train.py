"""Train or fine-tune the model that a config describes, sharded over several ranks."""

import argparse
import contextlib
import shutil
import subprocess
import sys
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from ...engine.distributed.resources import memory_for
from ...engine.sharding.layout import ParallelLayout
from ...engine.util.formatting import size_text
from ..config import JobConfig, as_toml, load_without_devices, require_same_training, with_dtype
from ..data.batches import batch_bytes
from ..data.tokenizer import Bytes
from ..devices import add_device_argument, require_device, why_on_cpu
from ..errors import CommandError
from ..launch.hosts import Hosts, add_host_arguments, chosen_hosts
from ..launch.launcher import EXIT_FATAL, Ranks, add_restart_argument, command_for, rank_count
from ..training.build import build
from ..training.checkpointer import best, newest, saved_steps
from ..training.inputs import require_same_data, require_same_weights
from ..training.loss_curve import loss_curve
from ..training.preparation import PreparedData
from ..training.progress import Display
from ..training.resolving import completed, resolved, with_data_of, with_pinned_model
from ..training.run_folder import RunFolder
from ..training.tensorboard import require_tensorboard
from .arguments import add_job_arguments, chosen_job
from .profile import add_profile_argument, profiling

_POLL_SECONDS = 0.25


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s CONFIG [-n RANKS] [--out DIR] [--resume] [--set KEY=VALUE ...] [OPTIONS]"
    add_job_arguments(parser)
    parser.add_argument("-n", "--ranks", type=rank_count, help="default: parallel.ranks in the config, or 2")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: a new folder under runs/")
    parser.add_argument(
        "--resume", action="store_true", help="go on with the run in --out, or in a folder given as CONFIG"
    )
    parser.add_argument("--verify", action="store_true", help="first check a step against one rank's")
    add_device_argument(parser)
    add_host_arguments(parser)
    add_restart_argument(parser)
    add_profile_argument(parser)


def _require_trainable(job: JobConfig, hosts: Hosts, device: str) -> None:
    reason = why_on_cpu(device)
    pins = job.parallel
    layout = ParallelLayout(
        pins.data or None, pins.tensor or None, pins.context or None, pins.expert or None, pins.stages or None
    )
    if pins.ranks > 1 and layout.pins_sharding and (why := layout.misfit(pins.ranks)):
        raise CommandError(f"the degrees under [parallel] are impossible: {why}")
    if not hosts:  # Other hosts may have GPUs that this one lacks, and their ranks will say.
        require_device(device, reason)
    if job.train.tensorboard:
        require_tensorboard()
    if job.model.vocabulary < Bytes.size:
        raise CommandError(f"model.vocabulary: training reads bytes, so it should be at least {Bytes.size}")
    ranks_here = max(hosts.values()) if hosts else job.parallel.ranks
    memory = memory_for(ranks_here)
    if (for_tokens := batch_bytes(job) * ranks_here) > memory:
        raise CommandError(
            f"train.batch = {job.train.batch} rows of model.context = {job.model.context} are too many: their "
            f"tokens alone take {size_text(for_tokens)}, and there is {size_text(memory)} of memory. Lower one."
        )
    *_, step = build(job)
    needed = sum(tensor.nbytes for tensor in step.get_parameters())
    available = memory * max(1, len(hosts))
    if needed > available and reason and device != "gpu":  # On GPUs, the ranks' planner will say.
        raise CommandError(
            f"this model is too large to train here: its weights and optimizer state alone take {size_text(needed)}, "
            f"and there is {size_text(available)} of memory. `autopar plan` plans it without running it."
        )


def _prepare(job: JobConfig, folder: RunFolder, done: int) -> PreparedData:
    """Write what the ranks need."""
    data = PreparedData(job, folder)
    if done > data.job.train.steps:
        raise CommandError(f"train.steps is {data.job.train.steps}, but the run has taken {done} already")
    folder.write_draw(data.draw)
    folder.write(folder.config, as_toml(data.job))
    return data


def _to_resume(job: JobConfig, folder: RunFolder) -> tuple[JobConfig, int]:
    """The job, checked against that of the folder's run, and the number of steps that are done."""
    done, _ = newest(folder.path) or (0, None)
    if not done and folder.history() and not folder.tokens.exists():
        raise CommandError(
            f"the run in {folder.path} has no checkpoint, and would be lost. Give another --out."
        )
    if not folder.config.exists():  # it was killed while it was being set up
        for file in (folder.tokens, folder.token_index, folder.inputs):
            file.unlink(missing_ok=True)
        return resolved(job), done
    earlier = load_without_devices(folder.config)
    job = replace(job, model=replace(job.model, revision=job.model.revision or earlier.model.revision))
    job = with_dtype(completed(with_pinned_model(with_data_of(job, earlier))), earlier.model.dtype)
    require_same_training(job, with_dtype(earlier, job.model.dtype), folder.path)
    require_same_data(job, folder)
    require_same_weights(job, folder)
    return job, done


def execute(arguments: argparse.Namespace) -> int:
    hosts = chosen_hosts(arguments, arguments.ranks)
    flags = {"parallel.ranks": sum(hosts.values()) or arguments.ranks}
    config, job = chosen_job(arguments, flags, arguments.out if arguments.resume else None)
    folder = RunFolder(arguments.out or config.parent)
    # An --out that holds no run gets a new one, so that one command line can both start a job and go on with it.
    resumes = arguments.resume and folder.metrics.exists()
    if arguments.resume and not resumes and not arguments.out:
        raise CommandError("--resume needs the run's folder: autopar train --resume DIR")
    with contextlib.ExitStack() as stack:
        if resumes:
            log = stack.enter_context(folder.locked_log())
            job, done = _to_resume(job, folder)
            _require_trainable(job, hosts, arguments.device)
            data, activity = _prepare(job, folder, done), f"Resuming {folder.path} after step {done}"
            stack.enter_context(profiling(arguments.profile))
            folder.truncate_metrics(done)
            for outdated in (folder.device, folder.plan, folder.verified):
                outdated.unlink(missing_ok=True)
        else:
            job, done = resolved(job), 0
            _require_trainable(job, hosts, arguments.device)
            with RunFolder.create(arguments.out, config.stem) as folder:
                log = stack.enter_context(folder.locked_log())
                data, activity = _prepare(job, folder, done), f"Training {config.stem}"
                stack.enter_context(profiling(arguments.profile))
        job = data.job
        display = Display(job, folder, done)
        display.say(f"{activity} on {job.parallel.ranks} rank{'s' * (job.parallel.ranks > 1)}")
        display.say(data.describe())
        display.say(f"Output: {folder.path}")
        return _follow(data, folder, arguments, hosts, log, display)


def _follow(
    data: PreparedData,
    folder: RunFolder,
    arguments: argparse.Namespace,
    hosts: Hosts,
    log: BinaryIO,
    display: Display,
) -> int:
    # -P: a file in the working directory must not stand in for a module that the trainer imports.
    trainer = ["-P", "-m", "autopar.cli.training.trainer", str(folder.path), arguments.device]
    trainer += ["--verify"] * arguments.verify
    job = data.job
    command = command_for(job.parallel.ranks, trainer, hosts)
    streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
    with (
        Ranks(command, True, arguments.max_restarts, display.say, **streams) as ranks,
        data.streaming(display.say),
        display,
    ):
        while (status := ranks.wait(_POLL_SECONDS)) is None:
            display.catch_up()
        display.catch_up()

    if not ranks.stopped_by:
        sys.stderr.write(display.messages())
    history, unit = folder.history(), "pair" if job.train.objective == "dpo" else data.tokenizer.unit
    if any(metrics.loss is not None for metrics in history):
        with contextlib.suppress(OSError) if status else contextlib.nullcontext():  # the failure matters more
            folder.write(folder.curve, loss_curve(history, unit))
    if status or not history:
        ending = "stopped" if ranks.stopped_by else "failed"
        when = f"after step {history[-1].step}" if history else "before its first step"
        print(f"autopar train: the job {ending} {when}. Its files are in {folder.path}", file=sys.stderr)
        if is_full := shutil.disk_usage(folder.path).free < 2**20:
            print(f"The disk of {folder.path} is full. Its checkpoints are unharmed.", file=sys.stderr)
        if (is_full or status != EXIT_FATAL) and (saved := newest(folder.path)):
            print(f"To go on after step {saved[0]}: autopar train --resume {folder.path}", file=sys.stderr)
        return 1 if status in (0, EXIT_FATAL) else status
    draw = folder.read_draw()
    sample = job.sample.prompt + "".join(draw.text(draw.drawn, job.sample, data.tokenizer))
    folder.write(folder.sample, sample)
    folder.draw.unlink()
    folder.tokens.unlink()
    if isinstance(history[-1].eval_loss, float):
        display.say(f"\nHeld-out loss: {history[-1].eval_loss:.3f} nats a {unit}")
    if job.checkpoint.keep_best and (lowest := best(folder, saved_steps(folder.path))):
        display.say(f"The best checkpoint is that of step {lowest}, which eval, generate and export take.")
    if sample:
        display.say(f"\nSample:\n{sample}")
    return 0
