"""The model builder: from a job's config to its model and training step, which `plan` only compiles."""

from pathlib import Path
from typing import Any

from ... import context, nn
from ...common import dtype
from ...common.dtype import float32, int32
from ...common.parameter import Parameter
from ...common.seed import set_seed
from ...common.tensor import Tensor
from ...models import GPT, Llama, add_lora, from_pretrained
from ...models.adapters import Adapter, read_adapter
from ...models.lora import adapter_parameters
from ...models.pretrained import described_in, locate
from ..config import JobConfig, Lora, Model, Parallel, batch_shape
from ..data.corpus import has_segments
from ..errors import CommandError
from .objectives import BalancedLoss, NextTokenLoss, Objective, PreferenceLoss
from .step import ClippedStep, ScaledStep, adamw


def _dtype_of(model: Model) -> dtype.Type:
    """A job that has no device yet is built as on a CPU."""
    return float32 if model.dtype == "auto" else getattr(dtype, model.dtype)


def _new_model(sizes: Model) -> GPT | Llama:
    shared: dict[str, Any] = {
        "vocabulary": sizes.vocabulary,
        "context": sizes.context,
        "layers": sizes.layers,
        "width": sizes.width,
        "heads": sizes.heads,
        "mlp_width": sizes.mlp_width,
        "tie_embeddings": sizes.tie_embeddings,
        "dtype": _dtype_of(sizes),
    }
    if sizes.family == "llama":
        return Llama(**shared, kv_heads=sizes.kv_heads)
    if sizes.family == "mixtral":
        return Llama(**shared, kv_heads=sizes.kv_heads, experts=sizes.experts, top_k=sizes.top_k)
    return GPT(**shared, dropout=sizes.dropout)


def language_model(model: nn.Cell, name: str) -> GPT | Llama:
    if not isinstance(model, GPT | Llama):
        raise CommandError(
            f"{name} is no language model. In a script, autopar.models.from_pretrained loads it."
        )
    return model


def description_of(job: JobConfig) -> Path | None:
    """The folder of a pretrained model's config.json. Its weights aren't downloaded."""
    chosen = job.model
    return locate(chosen.pretrained, chosen.revision or None, weights=False) if chosen.pretrained else None


def adapter_of(lora: Lora) -> Adapter:
    try:
        return read_adapter(lora.adapter)
    except ValueError as error:
        raise CommandError(f"lora.adapter: {error}") from None


def model_of(job: JobConfig, description: Path | None = None) -> GPT | Llama:
    """The model as training starts from it. Given the folder of its config.json, a pretrained one lacks weights."""
    chosen, lora = job.model, job.lora
    if not chosen.pretrained:
        return _new_model(chosen)
    precision = _dtype_of(chosen)
    if description:
        loaded = described_in(description, precision, chosen.dropout)
    else:
        loaded = from_pretrained(
            chosen.pretrained, precision, revision=chosen.revision or None, dropout=chosen.dropout
        )
    model = language_model(loaded, chosen.pretrained)
    if chosen.context > model.context:
        raise CommandError(
            f"model.context is {chosen.context}, but {chosen.pretrained} takes at most {model.context}"
        )
    if lora.rank:
        try:
            add_lora(model, lora.rank, lora.alpha, lora.targets, lora.dropout)
            if lora.adapter:
                adapter_of(lora).fill(model)
        except ValueError as error:
            raise CommandError(f"lora.{'adapter' if lora.adapter else 'targets'}: {error}") from None
    return model


def objective_of(job: JobConfig, model: nn.Cell) -> Objective:
    train = job.train
    if train.objective == "dpo":
        return PreferenceLoss(model, train.dpo_beta)
    if not (isinstance(model, Llama) and model.experts):
        if train.balancing_weight not in ("auto", 0):
            raise CommandError("train.balancing_weight: the model has no experts. Leave the key out.")
        return NextTokenLoss(model)
    weight = model.balancing_weight if train.balancing_weight == "auto" else train.balancing_weight
    groups = train.batch // train.balancing_batch if train.balancing_batch else int(train.accumulate)
    return BalancedLoss(model, weight, groups)


def build(job: JobConfig, description: Path | None = None) -> tuple[GPT | Llama, Objective, ClippedStep]:
    """The model, its objective, and a training step. No weight is initialized or read until something runs."""
    set_seed(job.train.seed)
    model = model_of(job, description)
    objective = objective_of(job, model)
    optimizer = adamw(model.trainable_params(), job.train)
    step = (ScaledStep if job.model.dtype == "float16" else ClippedStep)(objective, optimizer).set_train()
    step.clip_norm = job.train.clip_norm or 0.0
    return model, objective.set_train(), step


def abstract_batch(job: JobConfig) -> list[Tensor]:
    """A step's inputs, without data."""
    return [Tensor(shape=batch_shape(job), dtype=int32)] * (2 + has_segments(job))


def use_devices(parallel: Parallel, devices: int, accumulate: int | str = 1) -> None:
    if parallel.stages:
        context.set_auto_parallel_context(pipeline_stages=parallel.stages)
    context.set_auto_parallel_context(
        parallel_mode="auto_parallel",
        device_num=devices,
        full_batch=True,
        gradient_compression=parallel.gradient_compression,
        grad_accumulation_step=accumulate,
        strategy=parallel.strategy,
        data_parallel=parallel.data or None,
        tensor_parallel=parallel.tensor or None,
        context_parallel=parallel.context or None,
        expert_parallel=parallel.expert or None,
        zero=None if parallel.zero == "auto" else parallel.zero,
        pipeline_scheduler=parallel.schedule,
        pipeline_chunks=parallel.chunks or None,
        recompute=parallel.recompute,
        framework=None if parallel.framework == "any" else parallel.framework,
        cluster=parallel.cluster or None,
        memory_limit=parallel.memory_limit or None,
    )


def changed_by(step: nn.TrainOneStepCell) -> list[Parameter]:
    """The Parameters that a checkpoint must hold. The frozen weights stay in the pretrained model's files."""
    frozen = set(step.network.untrainable_params()) - adapter_parameters(step.network)
    return [parameter for parameter in step.get_parameters() if parameter not in frozen]
