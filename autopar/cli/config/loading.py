"""Reading a job's config from a file and from `--set`, and writing it."""

import contextlib
import glob
import operator
import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from ...engine.sharding.cluster import parse_bytes
from ...engine.util.toml import SettingsError, convert, find_config, read_toml
from .checks import check
from .keys import ALTERNATIVES, CHOICES, HUB_DATASET, NUMBER_OR_AUTO, SIZES, JobConfig
from .versions import upgraded

_NEW_MODELS_CONTEXT = 64


def load_job(path: Path, changes: Sequence[str] = ()) -> JobConfig:
    """The job in this file, with each KEY=VALUE of `changes` applied."""
    return with_changes(_checked(_table_in(path), str(path), path.parent), changes)


def default_job(changes: Sequence[str]) -> JobConfig:
    return with_changes(JobConfig(), changes)


def with_changes(job: JobConfig, changes: Sequence[str]) -> JobConfig:
    for change in changes:
        job = _checked(_changed(job, change), f"--set {change}", Path())
    job = _with_defaults(job)
    check(job)
    return job


def load_without_devices(path: Path) -> JobConfig:
    """A run's job without [parallel], whose cluster file may be gone by now."""
    return _checked(_table_in(path) | {"parallel": {}}, str(path), path.parent)


def as_toml(job: JobConfig) -> str:
    table = msgspec.to_builtins(job)
    for key in SIZES if job.model.pretrained else ():
        del table["model"][key]
    return msgspec.toml.encode(table).decode()


def _table_in(path: Path) -> dict[str, Any]:
    is_of_run = path.name == "config.toml" and path.with_name("metrics.jsonl").exists()
    table = upgraded(read_toml(path), str(path), is_of_run)
    if isinstance(train := table.get("train"), dict):
        for first, second in ALTERNATIVES:
            if train.get(first) and train.get(second):
                raise SettingsError(f"{path}: train.{first} and train.{second} are alternatives. Remove one.")
        table["train"] = _replaced_by(train) | train
    return table


def _replaced_by(given: dict[str, Any]) -> dict[str, int]:
    """The alternatives to these keys of [train], as 0. No warm-up steps is no warm-up, but no epochs says nothing."""
    stated = {key for key, setting in given.items() if setting or key != "epochs"}
    return {key: 0 for pair in ALTERNATIVES if stated.intersection(pair) for key in pair}


def _with_defaults(job: JobConfig) -> JobConfig:
    """The job with the defaults that depend on its kind. A pretrained model's context is left to its own config."""
    model, train = job.model, job.train
    if not model.pretrained and not model.context:
        model = replace(model, context=_NEW_MODELS_CONTEXT)
    if train.learning_rate is None:
        rate = 5e-4 if job.lora.rank or job.lora.adapter else 5e-5 if model.pretrained else 0.004
        train = replace(train, learning_rate=rate / 100 if train.objective == "dpo" else rate)
    if not isinstance(train.accumulate, int) and not train.balancing_batch:
        train = replace(train, balancing_batch=1)  # so that the loss doesn't depend on the search
    if train.clip_norm is None:
        train = replace(train, clip_norm=1.0 if model.pretrained else 0.0)
    return replace(job, model=model, train=train)


def _checked(table: dict[str, Any], where: str, base: Path) -> JobConfig:
    """The job, with its paths made absolute from `base`."""
    job = convert(table, JobConfig, where)
    for key, choices in CHOICES.items():
        if (chosen := operator.attrgetter(key)(job)) not in choices:
            raise SettingsError(f"{where}: {key}: expected one of {', '.join(choices)}; got {chosen!r}")
    model, lora, data, parallel = job.model, job.lora, job.data, job.parallel
    if model.pretrained and (folder := base / os.path.expanduser(model.pretrained)).is_dir():
        model = replace(model, pretrained=str(folder.absolute()))
    if lora.adapter and (folder := base / os.path.expanduser(lora.adapter)).is_dir():
        lora = replace(lora, adapter=str(folder.absolute()))
    if isinstance(lora.targets, str):
        lora = replace(lora, targets=_listed(",".join(lora.targets.split())))
    if parallel.memory_limit != "":
        try:
            parse_bytes(parallel.memory_limit)
        except ValueError as error:
            raise SettingsError(f"{where}: parallel.memory_limit: {error}") from None
    data = replace(data, path=_data_paths(data.path, base), eval_path=_data_paths(data.eval_path, base))
    if data.chat_template:
        data = replace(data, chat_template=str((base / os.path.expanduser(data.chat_template)).absolute()))
    if isinstance(data.ignore, str):
        data = replace(data, ignore=_listed(data.ignore))
    if parallel.cluster:
        parallel = replace(parallel, cluster=str(find_config(parallel.cluster, "clusters", base).absolute()))
    return replace(job, model=model, lora=lora, data=data, parallel=parallel)


def _listed(text: str) -> tuple[str, ...]:
    """A list from --set, where the shell may have taken its quotes."""
    return tuple(filter(None, (each.strip("\"' ") for each in text.strip("[]").split(","))))


def _data_paths(given: str | tuple[str, ...], base: Path) -> str | tuple[str, ...]:
    """Each path or glob made absolute. ORG/NAME stays, as a dataset on the hub, unless the folder ORG is here."""
    if not isinstance(given, str):
        return tuple(str(_data_paths(each, base)) for each in given)
    if not given or (path := (base / os.path.expanduser(given)).absolute()).exists():
        return given and str(path)
    if given.startswith("[") and given.endswith("]"):
        return _data_paths(_listed(given), base)
    if HUB_DATASET.fullmatch(given) and ("@" in given or not path.parent.exists()):
        return given
    return str(Path(glob.escape(str(base.absolute())), os.path.expanduser(given)) if "*" in given else path)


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
        is_text = isinstance(table[section].get(name), str) and key.strip() not in NUMBER_OR_AUTO
        given = {name: _value(text, is_text)}
        table[section] |= (_replaced_by(given) if section == "train" else {}) | given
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
