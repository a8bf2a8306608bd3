"""Filling in the keys of a job that depend on files: a pretrained model's, an adapter's or the data's."""

import os

from msgspec.structs import replace

from ...common.dtype import float32
from ...models import GPT, Llama
from ...models.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, shortest_targets
from ...models.lora import adaptable
from ...models.pretrained import described_in, download, locate
from ..config import Data, JobConfig, Lora, paths_in
from ..data.corpus import has_records
from ..data.files import are_records, pinned, training_files, unread_files
from ..errors import CommandError
from .build import adapter_of, description_of, language_model
from .progress import announce

_KEPT_BY_A_RUN = ("format", "isolate", "tokenizer", "chat", "strict", "stream", "ignore", "skip_invalid")
_LONGEST_DEFAULT_CONTEXT = 1024
"""Models take up to a million tokens, which few examples have and no default batch could hold."""


def with_pinned_model(job: JobConfig) -> JobConfig:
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


def with_pinned_data(job: JobConfig) -> JobConfig:
    """The job with its datasets at their present commits, and with the kind of files that its folders hold."""
    data = job.data
    data = replace(
        data, path=pinned(data.path, "data.path"), eval_path=pinned(data.eval_path, "data.eval_path")
    )
    job, files = replace(job, data=data), training_files(data)
    if unread := unread_files(data, files):
        announce(
            f"data.path: {len(files):,} of {len(files) + len(unread):,} files are trained on. "
            f"The others, such as {unread[0]}, are of another split or kind."
        )
    if files and (found := are_records(files, data)) != has_records(job):
        job = replace(job, data=replace(data, format="records" if found else "text"))
    return job


def with_data_of(job: JobConfig, earlier: JobConfig) -> JobConfig:
    """A job that is to resume a run, with that run's commits, and its choices for the keys that the job leaves."""
    data, was = job.data, earlier.data
    kept = {key: getattr(was, key) for key in _KEPT_BY_A_RUN if getattr(data, key) == getattr(Data(), key)}
    for key in ("path", "eval_path"):
        now, then = paths_in(getattr(data, key)), paths_in(getattr(was, key))
        if len(now) == len(then) and all(
            b == a or b.startswith(f"{a}@") for a, b in zip(now, then, strict=True)
        ):
            kept[key] = getattr(was, key)
    return replace(job, data=replace(data, **kept))


def resolved(job: JobConfig) -> JobConfig:
    """The job as a new run records it."""
    return with_pinned_data(completed(with_pinned_model(job)))
