"""Filling in the keys of a job that depend on a pretrained model's or an adapter's files."""

import os

from msgspec.structs import replace

from ...common.dtype import float32
from ...models import GPT, Llama
from ...models.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, shortest_targets
from ...models.lora import adaptable
from ...models.pretrained import described_in, download, locate
from ..config import JobConfig, Lora
from ..errors import CommandError
from .build import adapter_of, description_of, language_model

_LONGEST_DEFAULT_CONTEXT = 1024
"""Models take up to a million tokens, which few examples have and no default batch could hold."""


def pinned(job: JobConfig) -> JobConfig:
    """The job with its pretrained model pinned to the present folder or commit, so that it stays the same."""
    if not (name := job.model.pretrained):
        return job
    folder = locate(name, job.model.revision or None)
    if os.path.isdir(name):
        return replace(job, model=replace(job.model, pretrained=str(folder.absolute())))
    return replace(job, model=replace(job.model, revision=folder.name))


def with_context(job: JobConfig, model: GPT | Llama) -> JobConfig:
    context = job.model.context or min(model.context, _LONGEST_DEFAULT_CONTEXT)
    return replace(job, model=replace(job.model, context=context))


def completed(job: JobConfig) -> JobConfig:
    """The job with a context that suits its model, and with the rank, alpha and targets of `lora.adapter`."""
    if not (folder := description_of(job)):
        return job
    if (folder / ADAPTER_CONFIG).exists():
        raise CommandError(
            f"model.pretrained: {job.model.pretrained} holds an adapter. To train it further, give it as "
            "lora.adapter, and a folder with only its base model as model.pretrained."
        )
    model, lora = language_model(described_in(folder, float32, 0.0), job.model.pretrained), job.lora
    if lora.adapter:
        if not os.path.exists(lora.adapter):
            lora = replace(lora, adapter=str(download(lora.adapter, None, ADAPTER_CONFIG, ADAPTER_WEIGHTS)))
        adapter = adapter_of(lora)
        targets = tuple(shortest_targets(adapter.targets, adaptable(model)))
        lora = replace(lora, rank=adapter.rank, alpha=adapter.alpha, targets=targets)
        for key in ("rank", "alpha", "targets"):
            if (given := getattr(job.lora, key)) not in (getattr(Lora(), key), getattr(lora, key)):
                raise CommandError(
                    f"lora.{key} is {given!r}, but lora.adapter has {getattr(lora, key)!r}. Leave the key out."
                )
    return with_context(replace(job, lora=lora), model)
