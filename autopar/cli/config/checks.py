"""The checks of a job that concern several keys, or an earlier run."""

import operator
from pathlib import Path

import msgspec

from ...engine.sharding.cluster import load_cluster
from ...engine.spmd.schedule import ScheduleRequest
from ...engine.util.toml import SettingsError
from .keys import FIELD, SIZES, Data, JobConfig, Lora, Model

_FREE_ON_RESUMING = (
    "parallel.",
    "checkpoint.",
    "sample.",
    "data.skip_invalid",
    "train.steps",
    "train.epochs",
    "train.tensorboard",
    "train.eval_every",
    "train.accumulate",
    "train.balancing_batch",
)


def check(job: JobConfig) -> None:
    _check_model(job)
    _check_templates(job.data)
    _check_training(job)
    _check_experts(job)
    if why := ScheduleRequest(job.parallel.schedule, job.parallel.chunks).misfit():
        raise SettingsError(f"parallel.chunks: {why}")
    if job.parallel.cluster:
        load_cluster(job.parallel.cluster)


def require_same_training(job: JobConfig, earlier: JobConfig, where: Path) -> None:
    """Refuse to resume a run with a config that would change its training."""
    for section in JobConfig.__struct_fields__[1:]:
        for name, was in msgspec.structs.asdict(getattr(earlier, section)).items():
            key, now = f"{section}.{name}", getattr(getattr(job, section), name)
            if now != was and not key.startswith(_FREE_ON_RESUMING):
                raise SettingsError(
                    f"--resume: {key} is {now!r}, but the run in {where} has {was!r}. "
                    f"To go on with it as it was: autopar train --resume {where}"
                )


def _check_model(job: JobConfig) -> None:
    if not job.model.pretrained:
        for key in ("lora.rank", "lora.adapter", "model.revision", "data.chat_template"):
            if operator.attrgetter(key)(job):
                raise SettingsError(f"{key} is for a pretrained model: set model.pretrained too")
        _check_sizes(job.model)
    elif given := [key for key in SIZES if getattr(job.model, key) != getattr(Model(), key)]:
        raise SettingsError(f"model.{given[0]}: a pretrained model has its own. Leave the key out.")
    if not (job.lora.rank or job.lora.adapter) and job.lora != Lora():
        raise SettingsError("[lora] has no effect while lora.rank is 0. Set it, to 8 for instance.")


def _check_templates(data: Data) -> None:
    if data.text and (data.prompt or data.answer):
        raise SettingsError(
            "data.text is for texts, and data.prompt and data.answer for pairs. Set one kind."
        )
    for part in ("text", "prompt", "answer"):
        if (template := getattr(data, part)) and not FIELD.search(template):
            raise SettingsError(f'data.{part} should name a key in braces, as in "{{{template}}}"')


def _check_sizes(model: Model) -> None:
    width, heads, kv_heads = model.width, model.heads, model.kv_heads or model.heads
    is_llama = model.family != "gpt"
    if width % heads:
        raise SettingsError(f"model.width ({width}) should be a multiple of model.heads ({heads})")
    if is_llama and width // heads % 2:
        raise SettingsError(
            f"model.width / model.heads ({width // heads}) should be even: rotary positions turn pairs"
        )
    if heads % kv_heads:
        raise SettingsError(f"model.heads ({heads}) should be a multiple of model.kv_heads ({kv_heads})")
    if is_llama and model.dropout:
        raise SettingsError(f"model.dropout: the {model.family!r} family has none. Set it to 0.")
    if not is_llama and kv_heads != heads:
        raise SettingsError("model.kv_heads: the 'gpt' family has as many as model.heads. Set it to 0.")


def _check_experts(job: JobConfig) -> None:
    model, train = job.model, job.train
    for key in ("experts", "top_k") if model.family != "mixtral" else ():
        if getattr(model, key) != getattr(Model(), key):
            raise SettingsError(f'model.{key} is for a mixture of experts: set model.family = "mixtral" too')
    if model.top_k > model.experts:
        raise SettingsError(f"model.top_k ({model.top_k}) should be at most model.experts ({model.experts})")
    if train.objective == "dpo" and train.balancing_weight not in ("auto", 0):
        raise SettingsError("train.balancing_weight: 'dpo' has no balancing loss. Leave the key out.")
    rows = train.batch // train.accumulate if isinstance(train.accumulate, int) else 1
    if train.balancing_batch and rows % train.balancing_batch:
        raise SettingsError(
            f"train.balancing_batch ({train.balancing_batch}) should divide the smallest micro-batch that "
            f"train.accumulate allows ({rows})"
        )


def _check_training(job: JobConfig) -> None:
    train = job.train
    if not train.steps and not train.epochs:
        raise SettingsError("train.steps or train.epochs should be above 0")
    if isinstance(train.accumulate, int) and train.batch % train.accumulate:
        raise SettingsError(
            f"train.batch ({train.batch}) is the whole step's, so it should be a multiple of "
            f"train.accumulate ({train.accumulate})"
        )
    if train.min_learning_rate > (train.learning_rate or 0):
        raise SettingsError(
            f"train.min_learning_rate ({train.min_learning_rate:g}) should be at most "
            f"train.learning_rate ({train.learning_rate:g})"
        )
    if train.objective == "dpo" and not job.model.pretrained:
        raise SettingsError("train.objective: 'dpo' is for a pretrained model: set model.pretrained too")
    if job.checkpoint.keep_best and not (job.data.held_out or job.data.eval_path):
        raise SettingsError("checkpoint.keep_best needs a held-out loss: set data.held_out or data.eval_path")
