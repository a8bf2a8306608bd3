"""The model builder: from a job's config to its model and training step, which `plan` only compiles."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ... import context, nn, ops
from ...common import dtype
from ...common.dtype import float32
from ...common.parameter import Parameter
from ...common.seed import set_seed
from ...common.tensor import Tensor
from ...models import GPT, Llama, add_lora, from_pretrained
from ...models.pretrained import described_in, locate
from ..config import JobConfig, Model, Parallel, Train
from ..data.batches import IGNORED
from ..errors import CommandError


class NextTokenLoss(nn.Cell):
    """Cross-entropy in nats, averaged over the labels that count."""

    def construct(self, logits: Tensor, labels: Tensor) -> Tensor:
        return ops.cross_entropy(
            logits.astype(float32).reshape(-1, logits.shape[-1]), labels.reshape(-1), ignore_index=IGNORED
        )


class WarmUpAndDecay(nn.Cell):
    """A learning-rate schedule: linear warm-up to the peak, then decay towards zero."""

    def __init__(self, train: Train) -> None:
        super().__init__()
        self.peak, self.steps, self.decay = train.learning_rate, train.steps, train.decay
        self.peak_step = max(1, round(train.warmup * train.steps))

    def construct(self, steps_taken: Tensor) -> Tensor:
        taken = steps_taken.astype(float32)
        left = ops.minimum((self.steps - taken) / (self.steps - self.peak_step + 1), 1.0)
        falling = {"linear": left, "cosine": ops.square(ops.sin(left * (math.pi / 2))), "none": 1.0}
        return self.peak * ops.minimum((taken + 1) / self.peak_step, falling[self.decay])


class ClippedStep(nn.TrainOneStepCell):
    """A step whose gradients have a joint norm of at most `clip_norm`, if that isn't 0."""

    clip_norm = 0.0

    def _update(self, gradients: Sequence[Tensor]) -> None:
        self.optimizer(ops.clip_by_global_norm(gradients, self.clip_norm) if self.clip_norm else gradients)

    @contextmanager
    def without_skips(self) -> Iterator[None]:
        """Inside the block a step makes its update, so that there is one to verify."""
        yield


class ScaledStep(nn.TrainOneStepWithLossScaleCell, ClippedStep):
    """The step for float16, with dynamic loss scaling. It clips the gradients once they are unscaled."""

    def __init__(self, loss: nn.Cell, optimizer: nn.Optimizer) -> None:
        super().__init__(loss, optimizer, nn.DynamicLossScaleUpdateCell(2**16, 2, 2000))  # as PyTorch's

    @contextmanager
    def without_skips(self) -> Iterator[None]:
        scale = float(self.scale_sense)
        self.scale_sense.set_data(min(scale, 2.0**8))
        yield
        self.scale_sense.set_data(scale)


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
            add_lora(model, lora.rank, lora.alpha, lora.targets)
        except ValueError as error:
            raise CommandError(f"lora.targets: {error}") from None
    return model


def build(job: JobConfig, description: Path | None = None) -> tuple[GPT | Llama, nn.Cell, ClippedStep]:
    """The model, its loss, and a training step. No weight is initialized or read until something runs."""
    set_seed(job.train.seed)
    model = model_of(job, description)
    loss = nn.WithLossCell(model, NextTokenLoss())
    weights = model.trainable_params()
    groups = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": job.train.weight_decay},
        {"params": [weight for weight in weights if weight.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = nn.AdamW(groups, WarmUpAndDecay(job.train), beta2=0.99)
    step = (ScaledStep if job.model.dtype == "float16" else ClippedStep)(loss, optimizer)
    step.clip_norm = job.train.clip_norm
    return model, loss, step.set_train()


def use_devices(parallel: Parallel, devices: int, accumulate: int = 1) -> None:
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
        recompute=parallel.recompute,
        framework=None if parallel.framework == "any" else parallel.framework,
        cluster=parallel.cluster or None,
        memory_limit=parallel.memory_limit or None,
    )


def changed_by(step: nn.TrainOneStepCell) -> list[Parameter]:
    """The Parameters that a checkpoint must hold. The frozen weights stay in the pretrained model's files."""
    frozen = set(step.network.untrainable_params())
    return [parameter for parameter in step.get_parameters() if parameter not in frozen]
