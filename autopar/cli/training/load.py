"""Loading a run's trained model, for `generate`, `eval` and `export`."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from ...common.parameter import Parameter
from ...common.stored import read_as
from ...models import GPT, Llama
from ...models.lora import adapter_parameters
from ...train.serialization import load_checkpoint
from ..config import JobConfig, has_frozen_weights, load_without_devices
from ..errors import CommandError
from .build import model_of, objective_of
from .checkpointer import best, saved_steps
from .inputs import require_same_weights
from .objectives import Objective
from .run_folder import RunFolder


def add_step_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--step",
        metavar="N|best|last",
        help="which checkpoint of a run. Default: the best with checkpoint.keep_best, and otherwise the last",
    )


def job_of(folder: RunFolder) -> JobConfig:
    """The run's job, without `lora.adapter`: its checkpoints have all that it took from there."""
    if not folder.config.exists():
        raise CommandError(f"{folder.path} is no folder of `autopar train`: it has no {folder.config.name}")
    job = load_without_devices(folder.config)
    return replace(job, lora=replace(job.lora, adapter=""))


def _chosen_checkpoint(folder: RunFolder, job: JobConfig, choice: str | None) -> tuple[int, Path]:
    """The step and the path of the checkpoint that `--step` names."""
    if not (saved := saved_steps(folder.path)):
        again = f"--resume {folder.path}" if folder.tokens.exists() else folder.config
        raise CommandError(f"the run in {folder.path} has no checkpoint. `autopar train {again}` trains it.")
    steps = {str(step): step for step in saved} | {"last": max(saved)}
    if folder.metrics.exists() and (lowest := best(folder, saved)):
        steps["best"] = lowest
    choice = choice or ("best" if job.checkpoint.keep_best and "best" in steps else "last")
    if choice not in steps:
        raise CommandError(f"--step {choice}: the run in {folder.path} has only {', '.join(steps)}")
    return steps[choice], saved[steps[choice]]


def _restore(parameters: Iterable[Parameter], checkpoint: Path) -> None:
    try:
        weights = load_checkpoint(checkpoint)
    except ValueError as error:
        raise CommandError(str(error)) from None
    for parameter in parameters:
        if parameter.name not in weights or weights[parameter.name].shape != parameter.shape:
            raise CommandError(
                f"{checkpoint} isn't of the run's model: it has no {parameter.name} of shape {parameter.shape}"
            )
        parameter.set_data(read_as(weights[parameter.name], parameter.dtype))


def _starting_model(folder: RunFolder, job: JobConfig, needs_weights: bool) -> GPT | Llama:
    """Where the checkpoint has all the weights that are needed, the pretrained ones needn't exist."""
    if needs_weights:
        require_same_weights(job, folder)
    return model_of(job, None if needs_weights else folder.pretrained)


def trained_model(
    folder: RunFolder, dtype: str | None = None, choice: str | None = None
) -> tuple[JobConfig, GPT | Llama, int]:
    """The run's job, its model as the checkpoint of `choice` has it, and that checkpoint's step.

    `dtype` replaces the run's `model.dtype`.
    """
    job = job_of(folder)
    job = replace(job, model=replace(job.model, dtype=dtype or job.model.dtype))
    step, checkpoint = _chosen_checkpoint(folder, job, choice)
    model = _starting_model(folder, job, bool(job.lora.rank))
    _restore(model.trainable_params(), checkpoint)
    return job, model, step


def trained_objective(folder: RunFolder, job: JobConfig, choice: str | None) -> tuple[Objective, int]:
    """The job's objective as the checkpoint of `choice` has it, and that checkpoint's step."""
    step, checkpoint = _chosen_checkpoint(folder, job, choice)
    objective = objective_of(job, _starting_model(folder, job, has_frozen_weights(job)))
    _restore({*objective.trainable_params(), *adapter_parameters(objective)}, checkpoint)
    return objective, step
