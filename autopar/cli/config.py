"""The config of a training job: its keys, and reading it from a file and from `--set`."""

import contextlib
import operator
import os
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from ..engine.planner.search.presets import STRATEGY_NAMES
from ..engine.sharding.cluster import Device, load_cluster, parse_bytes
from ..engine.sharding.layout import FRAMEWORKS, MAX_DEVICES, RECOMPUTE_MODES
from ..engine.util.toml import SettingsError, convert, find_config, read_toml

VERSION = 1
FIELD = re.compile(r"\{(\w[\w .-]*)\}")
"""A placeholder in `data.text`, `data.prompt` or `data.answer`, for a record's value under a key."""

_CHOICES = {
    "model.family": ("gpt", "llama"),
    "model.dtype": ("auto", "float32", "bfloat16", "float16"),
    "data.format": ("auto", "text", "jsonl"),
    "train.decay": ("linear", "cosine", "none"),
    "parallel.gradient_compression": ("none", "bfloat16"),
    "parallel.strategy": STRATEGY_NAMES,
    "parallel.recompute": ("auto", *RECOMPUTE_MODES),
    "parallel.framework": ("any", *FRAMEWORKS),
}
_NUMBER_OR_AUTO = ("parallel.zero", "train.accumulate")
_SIZES = ("family", "layers", "width", "heads", "vocabulary", "kv_heads", "mlp_width", "tie_embeddings")
"""The keys of [model] that a pretrained one decides for itself."""
_FREE_ON_RESUMING = (
    "parallel.",
    "checkpoint.",
    "sample.",
    "train.steps",
    "train.eval_every",
    "train.accumulate",
)

Size = Annotated[int, Meta(ge=1, le=2**20)]
SizeOrDefault = Annotated[int, Meta(ge=0, le=2**22)]
Degree = Annotated[int, Meta(ge=0, le=MAX_DEVICES)]
"""0 leaves it to the search."""
Steps = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Share = Annotated[float, Meta(ge=0, lt=1)]
Rate = Annotated[float, Meta(ge=0, le=1e38)]


class Model(msgspec.Struct, frozen=True):
    pretrained: str = ""
    revision: str = ""
    family: str = "gpt"
    layers: Annotated[int, Meta(ge=1, le=4096)] = 3
    width: Size = 128
    heads: Size = 4
    context: Size = 64
    dropout: Share = 0.0
    vocabulary: Size = 256
    kv_heads: SizeOrDefault = 0
    mlp_width: SizeOrDefault = 0
    tie_embeddings: bool = False
    dtype: str = "auto"


class Lora(msgspec.Struct, frozen=True):
    rank: Annotated[int, Meta(ge=0, le=4096)] = 0
    alpha: Annotated[float, Meta(gt=0, le=1e38)] = 16.0
    targets: tuple[str, ...] | str = ()


class Data(msgspec.Struct, frozen=True):
    path: str = ""
    format: str = "auto"
    pack: bool = True
    text: str = ""
    prompt: str = ""
    answer: str = ""
    held_out: Annotated[float, Meta(gt=0, lt=1)] = 0.05
    held_out_tokens: Annotated[int, Meta(ge=2)] = 2**16


class Train(msgspec.Struct, frozen=True):
    steps: Steps = 800
    batch: Size = 16
    accumulate: Size = 1
    learning_rate: Rate | None = None
    """If None, `load_job` fills in a rate that suits the kind of job."""
    warmup: Share = 0.1
    decay: str = "linear"
    clip_norm: Rate = 0.0
    weight_decay: Rate = 0.1
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    eval_every: Steps = 200


class Checkpoint(msgspec.Struct, frozen=True):
    every: Steps = 200
    keep: Annotated[int, Meta(ge=0)] = 2


class Sample(msgspec.Struct, frozen=True):
    prompt: str = ""
    length: Annotated[int, Meta(ge=0, le=2**20)] = 300
    temperature: Rate = 0.7
    top_k: SizeOrDefault = 0
    chat: bool = False


class Parallel(msgspec.Struct, frozen=True):
    ranks: Annotated[int, Meta(ge=1, le=MAX_DEVICES)] = 2
    strategy: str = "auto"
    data: Degree = 0
    tensor: Degree = 0
    context: Degree = 0
    expert: Degree = 0
    stages: Degree = 0
    zero: Annotated[int, Meta(ge=0, le=3)] | Literal["auto"] = "auto"
    recompute: str = "auto"
    framework: str = "any"
    cluster: str = ""
    memory_limit: int | str = ""
    gradient_compression: str = "none"


class JobConfig(msgspec.Struct, frozen=True):
    version: Annotated[int, Meta(ge=1)] = 1
    model: Model = Model()
    lora: Lora = Lora()
    data: Data = Data()
    train: Train = Train()
    checkpoint: Checkpoint = Checkpoint()
    sample: Sample = Sample()
    parallel: Parallel = Parallel()


def load_job(path: Path, changes: Sequence[str] = ()) -> JobConfig:
    """The job in this file, with each KEY=VALUE of `changes` applied."""
    job = _checked(read_toml(path), str(path), path.parent)
    for change in changes:
        job = _checked(_changed(job, change), f"--set {change}", Path())
    _check_model(job)
    _check_templates(job.data)
    if job.train.batch % job.train.accumulate:
        raise SettingsError(
            f"train.batch ({job.train.batch}) is the whole step's, so it should be a multiple of "
            f"train.accumulate ({job.train.accumulate})"
        )
    if job.train.learning_rate is None:
        rate = 5e-4 if job.lora.rank else 5e-5 if job.model.pretrained else 0.004
        job = replace(job, train=replace(job.train, learning_rate=rate))
    if job.parallel.cluster:
        load_cluster(job.parallel.cluster)
    return job


def load_without_devices(path: Path) -> JobConfig:
    """A run's job without [parallel], whose cluster file may be gone by now."""
    return _checked(read_toml(path) | {"parallel": {}}, str(path), path.parent)


def with_dtype(job: JobConfig, dtype: str) -> JobConfig:
    """The job with `dtype` in place of "auto"."""
    return replace(job, model=replace(job.model, dtype=dtype)) if job.model.dtype == "auto" else job


def best_dtype(device: Device) -> str:
    """What "auto" stands for: bfloat16 on a GPU that has matmuls of it."""
    has_it = device.kernels == "gpu" and device.matmul_gflops and device.matmul_gflops.bfloat16
    return "bfloat16" if has_it else "float32"


def as_toml(job: JobConfig) -> str:
    table = msgspec.to_builtins(job)
    for key in _SIZES if job.model.pretrained else ():
        del table["model"][key]
    return msgspec.toml.encode(table).decode()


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
        if job.lora.rank or job.model.revision:
            key = "lora.rank" if job.lora.rank else "model.revision"
            raise SettingsError(f"{key} is for a pretrained model: set model.pretrained too")
        _check_sizes(job.model)
    elif given := [key for key in _SIZES if getattr(job.model, key) != getattr(Model(), key)]:
        raise SettingsError(f"model.{given[0]}: a pretrained model has its own. Leave the key out.")
    if not job.lora.rank and job.lora != Lora():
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
    is_llama = model.family == "llama"
    if width % heads:
        raise SettingsError(f"model.width ({width}) should be a multiple of model.heads ({heads})")
    if is_llama and width // heads % 2:
        raise SettingsError(
            f"model.width / model.heads ({width // heads}) should be even: rotary positions turn pairs"
        )
    if heads % kv_heads:
        raise SettingsError(f"model.heads ({heads}) should be a multiple of model.kv_heads ({kv_heads})")
    if is_llama and model.dropout:
        raise SettingsError("model.dropout: the 'llama' family has none. Set it to 0.")
    if not is_llama and kv_heads != heads:
        raise SettingsError("model.kv_heads: the 'gpt' family has as many as model.heads. Set it to 0.")


def _checked(table: dict[str, Any], where: str, base: Path) -> JobConfig:
    """The job, with its paths made absolute from `base`."""
    if isinstance(version := table.get("version"), int) and version > VERSION:
        raise SettingsError(f"{where}: version {version} is newer than this release reads. Upgrade autopar.")
    job = convert(table, JobConfig, where)
    for key, choices in _CHOICES.items():
        if (chosen := operator.attrgetter(key)(job)) not in choices:
            raise SettingsError(f"{where}: {key}: expected one of {', '.join(choices)}; got {chosen!r}")
    model, lora, data, parallel = job.model, job.lora, job.data, job.parallel
    if model.pretrained and (folder := base / os.path.expanduser(model.pretrained)).is_dir():
        model = replace(model, pretrained=str(folder.absolute()))
    if isinstance(lora.targets, str):  # from --set, where the shell takes a list's quotes
        lora = replace(lora, targets=tuple(re.findall(r"[^][,\s]+", lora.targets)))
    if parallel.memory_limit != "":
        try:
            parse_bytes(parallel.memory_limit)
        except ValueError as error:
            raise SettingsError(f"{where}: parallel.memory_limit: {error}") from None
    if data.path:
        data = replace(data, path=str((base / os.path.expanduser(data.path)).absolute()))
    if parallel.cluster:
        parallel = replace(parallel, cluster=str(find_config(parallel.cluster, "clusters", base).absolute()))
    return replace(job, model=model, lora=lora, data=data, parallel=parallel)


def _changed(job: JobConfig, change: str) -> dict[str, Any]:
    try:
        change.encode()
    except UnicodeEncodeError:
        raise SettingsError(f"--set {change!a}: it isn't UTF-8 text") from None
    key, equals, text = change.partition("=")
    if not equals:
        raise SettingsError(f"--set {change}: expected KEY=VALUE, as in train.steps=100")
    section, dot, name = key.strip().partition(".")
    table = msgspec.to_builtins(job)
    if dot and isinstance(table.get(section), dict):
        is_text = isinstance(table[section].get(name), str) and key.strip() not in _NUMBER_OR_AUTO
        table[section][name] = _value(text, is_text)
    else:
        table[section] = {name: text} if dot else _value(text, is_text=False)
    return table


def _value(text: str, is_text: bool) -> Any:
    """A TOML value, except that text needs no quotes: the shell would have taken them."""
    with contextlib.suppress(tomllib.TOMLDecodeError):
        value = tomllib.loads(f"value = {text}")["value"]
        if isinstance(value, str) or not is_text:
            return value
    for number in () if is_text else (int, float):  # as people type them and TOML doesn't: .001, 1., 05
        with contextlib.suppress(ValueError):
            return number(text)
    return text
