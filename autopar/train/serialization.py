"""Saving a network's Parameters, and putting saved values into one."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from .._keys import warn_of_no_effect
from .._namespace import LeftOut, leave_out_names
from ..common.parameter import Parameter
from ..common.tensor import Tensor
from ..engine.capture.state import peek
from ..engine.ir.types import is_float
from ..nn import Cell, Optimizer
from . import _conversion, _position
from ._matching import current_names, prefixes_for
from ._random_state import random_state, restore_random_state
from ._sliced import build_searched_strategy, merge_sliced_parameter
from ._storage import saving

__all__ = [
    "build_searched_strategy",
    "ckpt_to_safetensors",
    "load_checkpoint",
    "load_param_into_net",
    "merge_sliced_parameter",
    "safetensors_to_ckpt",
    "save_checkpoint",
]

export = LeftOut("autopar.train.export")
leave_out_names(__name__, "load", "restore_group_info_list")

Prefixes = str | Sequence[str] | None


def save_checkpoint(
    save_obj: Any,
    ckpt_file_name: str | os.PathLike[str],
    integrated_save: bool = True,
    async_save: bool = False,
    append_dict: Mapping[str, Any] | None = None,
    enc_key: bytes | None = None,
    enc_mode: str = "AES-GCM",
    choice_func: Callable[[str], bool] | None = None,
    crc_check: bool = False,
    format: str | None = None,
) -> None:
    """Save a Cell, a list of Parameters or of `{"name": ..., "data": ...}`, or a dict, whole or not at all.

    The checkpoint is a folder to which each rank writes its shards. A name that ends in ".ckpt" or
    ".safetensors" gives one file instead, which rank 0 gathers a tensor at a time. In the automatic modes every
    rank must call this. `append_dict` adds numbers, strings and tensors; its key "random_op" stands for the
    state of the random numbers. Checksums are always written, whatever `crc_check` says. Values that are no
    longer finite don't replace a checkpoint in which they were.
    """
    path = _path_in(format, _as_path(ckpt_file_name))
    _check_options(path, integrated_save, async_save, enc_key)
    if (
        not format
        and saving.format_of(path) == "sharded"
        and os.path.exists(f"{path}.ckpt")
        and not path.exists()
    ):
        raise ValueError(
            f'{path}.ckpt exists, which MindSpore would replace. Give format="ckpt" to do that, or '
            f'format="sharded" for a folder {path} beside it.'
        )
    items = _named(save_obj)
    if saving.format_of(path) == "ckpt":
        for optimizer in _optimizers(save_obj):
            items = optimizer._as_mindspore_state(items)
    items = {name: item for name, item in items.items() if choice_func is None or choice_func(name)}
    weights, appended = dict(items), dict(append_dict or {})
    if "random_op" in appended:
        del appended["random_op"]
        appended |= random_state(_cells(save_obj), saving.participants_for(saving.SAVING, items))
    for name, value in appended.items():
        _add(items, name, value)
    if not items:
        raise ValueError("For 'save_checkpoint', there is nothing to save")
    saving.save(path, items, weights)


def _as_path(name: str | os.PathLike[str]) -> Path:
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"'ckpt_file_name' should be a path, but got {type(name).__name__}")
    if not os.fspath(name):
        raise ValueError("'ckpt_file_name' is empty")
    return Path(name).expanduser()


def _path_in(format: str | None, path: Path) -> Path:
    """The path, with the format's suffix."""
    if format in (None, saving.format_of(path)):
        return path
    if format not in saving.SUFFIXES:
        raise ValueError(f"'format' should be one of {list(saving.SUFFIXES)}, but got {format!r}")
    if saving.format_of(path) != "sharded":
        raise ValueError(f"'format' is {format!r}, but the name {path} is that of another format")
    return Path(f"{path}{saving.SUFFIXES[format]}")


def _check_options(path: Path, integrated_save: bool, async_save: bool, key: bytes | None) -> None:
    _refuse_key(key)
    if async_save:
        warn_of_no_effect("async_save", ": a checkpoint is on the disk when saving returns")
    if not integrated_save and saving.format_of(path) != "sharded":
        warn_of_no_effect("integrated_save=False", ': a file holds whole tensors. Use format="sharded"')


def _refuse_key(key: bytes | None) -> None:
    if key is not None:
        raise NotImplementedError("autopar doesn't encrypt or decrypt checkpoints: leave out the key")


def _named(save_obj: Any) -> dict[str, Any]:
    if isinstance(save_obj, Cell):
        save_obj = list(save_obj.get_parameters())
    elif isinstance(save_obj, Mapping):
        save_obj = [{"name": name, "data": value} for name, value in save_obj.items()]
    elif not isinstance(save_obj, list | tuple):
        raise TypeError(f"'save_obj' should be a Cell, a list or a dict, but got {type(save_obj).__name__}")
    items: dict[str, Any] = {}
    for each in save_obj:
        if isinstance(each, Parameter):
            _add(items, each.name, each)
        elif isinstance(each, Mapping) and each.keys() >= {"name", "data"}:
            _add(items, each["name"], each["data"])
        else:
            raise TypeError(
                f"a list to save holds Parameters or dicts of 'name' and 'data', but got {each!r}"
            )
    return items


def _add(items: dict[str, Any], name: str, value: Any) -> None:
    if not isinstance(name, str) or not isinstance(
        value, Tensor | str | int | float | np.ndarray | np.generic
    ):
        raise TypeError(
            f"a checkpoint holds tensors, numbers and strings by name, but got {name!r}: {value!r}"
        )
    if items.get(name, value) is not value:
        raise ValueError(
            f"two things to save are named '{name}'. Give each its own name; for a Cell, update_parameters_name() does."
        )
    items[name] = value if isinstance(value, Tensor | str) else Tensor(value)


def _cells(net: Any) -> list[Cell]:
    return [cell for _, cell in net.cells_and_names()] if isinstance(net, Cell) else []


def _optimizers(net: Any) -> list[Optimizer]:
    return [cell for cell in _cells(net) if isinstance(cell, Optimizer)]


def load_checkpoint(
    ckpt_file_name: str | os.PathLike[str],
    net: Cell | None = None,
    strict_load: bool = False,
    filter_prefix: Prefixes = None,
    dec_key: bytes | None = None,
    dec_mode: str = "AES-GCM",
    specify_prefix: Prefixes = None,
    choice_func: Callable[[str], bool] | None = None,
    crc_check: bool = False,
    remove_redundancy: bool = False,
    format: str | None = None,
) -> dict[str, Any]:
    """A checkpoint's Parameters and strings by name; with `net`, they are also put into it.

    The values stay on the disk until they are needed, and then each rank reads its shard. Only the names
    are taken that begin with `specify_prefix`, don't with `filter_prefix`, and that `choice_func` accepts.
    """
    _refuse_key(dec_key)
    if remove_redundancy:
        warn_of_no_effect("remove_redundancy", ": a checkpoint holds each value once")
    items = saving.load(_path_in(format, _as_path(ckpt_file_name)), crc_check)
    chosen: dict[str, Any] = {
        name: item if isinstance(item, str) else Parameter(item, name)
        for name, item in items.items()
        if name.startswith(_as_tuple(specify_prefix) or "")
        and not name.startswith(_as_tuple(filter_prefix))
        and (choice_func is None or choice_func(name))
    }
    if not chosen:
        raise ValueError(f"none of the {len(items)} names in {ckpt_file_name} is chosen")
    if net is not None:
        _load(net, chosen, strict_load, f"from {ckpt_file_name}", items.keys() - chosen.keys())
    return chosen


def ckpt_to_safetensors(
    file_path: str | os.PathLike[str],
    save_path: str | os.PathLike[str] | None = None,
    name_map: Mapping[str, str] | None = None,
    file_name_regex: str | None = None,
    processes_num: int = 1,
) -> None:
    """Write a ".ckpt" file, or each in a folder, as safetensors: beside it, or in the folder `save_path`."""
    _conversion.convert_files(file_path, "safetensors", save_path, name_map, file_name_regex)


def safetensors_to_ckpt(
    file_path: str | os.PathLike[str],
    save_path: str | os.PathLike[str] | None = None,
    name_map: Mapping[str, str] | None = None,
    file_name_regex: str | None = None,
    processes_num: int = 1,
) -> None:
    """The reverse of `ckpt_to_safetensors`."""
    _conversion.convert_files(file_path, "ckpt", save_path, name_map, file_name_regex)


def _as_tuple(prefixes: Prefixes) -> tuple[str, ...]:
    return (prefixes,) if isinstance(prefixes, str) else tuple(prefixes or ())


def load_param_into_net(
    net: Cell,
    parameter_dict: Mapping[str, Tensor],
    strict_load: bool = False,
    remove_redundancy: bool = False,
) -> tuple[list[str], list[str]]:
    """Give each Parameter the value under its name. Returns the names that got none, and the unused keys.

    Without `strict_load` a value is converted to another float or integer dtype, and the keys may have a
    prefix, such as "network.", if only one fits. If any value doesn't fit, nothing is loaded.
    """
    if remove_redundancy:
        warn_of_no_effect("remove_redundancy", ": a checkpoint holds each value once")
    return _load(net, parameter_dict, strict_load, "by load_param_into_net")


def _load(
    net: Cell, stored: Mapping[str, Any], is_strict: bool, source: str, left_out: Collection[str] = ()
) -> tuple[list[str], list[str]]:
    """`left_out` are the keys that the user filtered out, for which no other key may stand in."""
    if not isinstance(net, Cell) or not isinstance(stored, Mapping):
        kinds = f"{type(net).__name__} and {type(stored).__name__}"
        raise TypeError(f"to load Parameters, give a Cell and a dict, but got {kinds}")
    cells, optimizers, parameters = _cells(net), _optimizers(net), list(net.get_parameters())
    names = Counter(parameter.name for parameter in parameters)
    renamed = current_names(cells, names, stored)
    values = {renamed[key]: value for key, value in stored.items()}
    for optimizer in optimizers:
        values = optimizer._from_mindspore_state(values)
    lacking = names.keys() - values.keys() - set(current_names(cells, names, left_out).values())
    prefixes = [] if is_strict else prefixes_for(lacking, names, values)
    keys = {name: name for name in names} | {
        name: prefixes[0] + name for name in lacking if len(prefixes) == 1
    }
    found = {parameter: keys[parameter.name] for parameter in parameters if keys[parameter.name] in values}
    for parameter, key in found.items():
        if names[parameter.name] > 1:
            raise ValueError(
                f"two of the network's Parameters are named '{parameter.name}', so '{key}' could be either's. "
                "Give each its own name; update_parameters_name() does."
            )
        _require_fit(key, values[key], parameter, is_strict)
    position = _position.Position.of(values[_position.KEY]) if _position.KEY in values else None

    for parameter, key in found.items():
        parameter.set_data(values[key])
    if position and optimizers:  # weights alone leave the seed of a new run in force
        position.restore_random_keys(cells)
    used = {*found.values(), _position.KEY, *restore_random_state(cells, values)}
    _position.loaded.update(dict.fromkeys(cells, position))

    if missing := [parameter.name for parameter in parameters if parameter not in found]:
        listed = ", ".join(missing[:5]) + f" and {len(missing) - 5} more" * (len(missing) > 5)
        if len(prefixes) > 1:
            listed += (
                f". Both '{prefixes[0]}' and '{prefixes[1]}' have values for them: choose with specify_prefix"
            )
        warnings.warn(f"these Parameters were not loaded {source}: {listed}", stacklevel=3)
    used |= set(renamed.values()) - values.keys()  # what an optimizer has taken in another form
    return missing, [key for key in stored if renamed[key] not in used]


def _overflows(value: Tensor, dtype: np.dtype) -> bool:
    if ml_dtypes.finfo(dtype).maxexp >= ml_dtypes.finfo(value.dtype.dtype).maxexp:
        return False
    array = peek(value).read()  # which, unlike `asnumpy`, leaves the tensor on the disk
    with np.errstate(over="ignore"):
        return bool(np.isinf(array.astype(dtype)).sum() > np.isinf(array).sum())


def _require_fit(key: str, value: Any, parameter: Parameter, is_strict: bool) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"'{key}' should be a Parameter or a Tensor, but got {type(value).__name__}")
    fits = value.shape == parameter.shape or {value.shape, parameter.shape} == {(), (1,)}
    if fits and value.dtype is not parameter.dtype:
        given, own = value.dtype.dtype, parameter.dtype.dtype
        if is_strict or not {given.kind, own.kind} <= {"i", "u"}:
            fits = not is_strict and is_float(given) and is_float(own) and not _overflows(value, own)
        elif not np.can_cast(given, own):
            fits = np.array_equal(integers := value.asnumpy(), integers.astype(own))
    if not fits:
        raise RuntimeError(
            f"'{key}' is {value.dtype} of shape {value.shape}, but the network's Parameter is "
            f"{parameter.dtype} of shape {parameter.shape}"
            + ", which can't hold its values"
            * (value.shape == parameter.shape and not is_strict)
        )
