"""The config of a training job: its keys, and reading it from a file and from `--set`."""

import contextlib
import operator
import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from ..engine.planner import STRATEGY_NAMES, load_cluster, parse_bytes
from ..engine.settings import SettingsError, convert, read_toml
from .launcher import MAX_RANKS

VERSION = 1

_CHOICES = {
    "model.family": ("gpt", "llama"),
    "model.dtype": ("float32", "bfloat16", "float16"),
    "parallel.strategy": STRATEGY_NAMES,
}
_PACKAGE = Path(__file__).parents[1]
# A wheel has the configs inside the package, and a checkout beside it.
_BUNDLED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

Size = Annotated[int, Meta(ge=1, le=2**20)]
SizeOrDefault = Annotated[int, Meta(ge=0, le=2**22)]
Steps = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Share = Annotated[float, Meta(ge=0, lt=1)]
Rate = Annotated[float, Meta(ge=0, le=1e38)]


class Model(msgspec.Struct, frozen=True):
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
    dtype: str = "float32"


class Data(msgspec.Struct, frozen=True):
    path: str = ""
    held_out: Annotated[float, Meta(gt=0, lt=1)] = 0.05


class Train(msgspec.Struct, frozen=True):
    steps: Steps = 800
    batch: Size = 16
    learning_rate: Rate = 0.004
    warmup: Share = 0.1
    weight_decay: Rate = 0.1
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    eval_every: Steps = 200


class Sample(msgspec.Struct, frozen=True):
    prompt: str = ""
    length: Annotated[int, Meta(ge=0, le=2**20)] = 300
    temperature: Rate = 0.7


class Parallel(msgspec.Struct, frozen=True):
    ranks: Annotated[int, Meta(ge=1, le=MAX_RANKS)] = 2
    strategy: str = "auto"
    cluster: str = ""
    memory_limit: int | str = ""


class Job(msgspec.Struct, frozen=True):
    version: Annotated[int, Meta(ge=1)] = 1
    model: Model = Model()
    data: Data = Data()
    train: Train = Train()
    sample: Sample = Sample()
    parallel: Parallel = Parallel()


def find_config(name: str, group: str = "", base: Path = Path()) -> Path:
    """The file of this name from `base`, or else the bundled one: `gpt-tiny`, or `configs/gpt-tiny.toml`."""
    path = base / os.path.expanduser(name)
    if path.exists() and not path.is_dir():
        return path
    bundled = {file.stem: file for file in sorted((_BUNDLED / group).glob("*.toml"))}
    stem = name.removeprefix(f"{Path('configs', group)}/").removesuffix(".toml")
    if stem not in bundled:
        raise SettingsError(f"there is no file {path}, and the bundled ones are: {', '.join(bundled)}")
    return bundled[stem]


def load_job(path: Path, changes: Sequence[str] = ()) -> Job:
    """The job in this file, with each KEY=VALUE of `changes` applied."""
    job = _checked(read_toml(path), str(path), path.parent)
    for change in changes:
        job = _checked(_changed(job, change), f"--set {change}", Path())
    _check_sizes(job.model)
    if job.parallel.cluster:
        load_cluster(job.parallel.cluster)
    return job


def as_toml(job: Job) -> str:
    return msgspec.toml.encode(job).decode()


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


def _checked(table: dict[str, Any], where: str, base: Path) -> Job:
    """The job, with its paths made absolute from `base`."""
    if isinstance(version := table.get("version"), int) and version > VERSION:
        raise SettingsError(f"{where}: version {version} is newer than this release reads. Upgrade autopar.")
    job = convert(table, Job, where)
    for key, choices in _CHOICES.items():
        if (chosen := operator.attrgetter(key)(job)) not in choices:
            raise SettingsError(f"{where}: {key}: expected one of {', '.join(choices)}; got {chosen!r}")
    data, parallel = job.data, job.parallel
    if parallel.memory_limit != "":
        try:
            parse_bytes(parallel.memory_limit)
        except ValueError as error:
            raise SettingsError(f"{where}: parallel.memory_limit: {error}") from None
    if data.path:
        data = replace(data, path=str((base / os.path.expanduser(data.path)).absolute()))
    if parallel.cluster:
        parallel = replace(parallel, cluster=str(find_config(parallel.cluster, "clusters", base).absolute()))
    return replace(job, data=data, parallel=parallel)


def _changed(job: Job, change: str) -> dict[str, Any]:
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
        table[section][name] = _value(text, is_text=isinstance(table[section].get(name), str))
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
