"""Finding checkpoints in the folders of MindSpore's scripts, and copying them under other names and formats."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from .. import context
from ..common.tensor import Tensor
from ..engine.plan_file.format import saved_shardings
from ._storage import manifest, saving

PathName = str | os.PathLike[str]
Items = dict[str, Tensor | str]


def _alone() -> Any:
    """A block in which this rank reads and writes by itself: scripts convert on one rank, or on each for itself."""
    return context._using(context._ParallelSettings("a conversion"))


def checkpoints_in(path: PathName) -> list[Path]:
    """The checkpoint at `path`, or else those in that folder or, if it has one, in its `rank_0`."""
    path = Path(path).expanduser()
    if path.is_file() or (path / manifest.NAME).exists():
        return [path]
    folder = path / "rank_0" if (path / "rank_0").is_dir() else path
    found = [
        each
        for each in sorted(folder.glob("*"))
        if (each.is_file() and saving.format_of(each) != "sharded") or (each / manifest.NAME).exists()
    ]
    if not found:
        raise ValueError(f"there is no checkpoint in {folder}")
    return found


def only_checkpoint(path: PathName, suffix: str | None = None) -> Path:
    found = [each for each in checkpoints_in(path) if each.stem.endswith(suffix or "")]
    if len(found) != 1:
        names = [each.name for each in found]
        raise ValueError(f"{path} should have one checkpoint, but has {names}. Name the one that you mean.")
    return found[0]


def whole_tensors(path: PathName, plan: PathName | None) -> Items:
    """A checkpoint's contents. With the `plan` that it was trained by, it is checked to hold no mere slices."""
    shapes = {name: shape for name, (shape, _) in saved_shardings(plan).items()} if plan else {}
    with _alone():
        items = saving.load(Path(path).expanduser())
    for name, item in items.items():
        if isinstance(item, Tensor) and shapes.get(name, item.shape) != item.shape:
            raise ValueError(
                f"{path} has '{name}' in shape {item.shape}, but in {plan} it has {shapes[name]}. Join slices with "
                "merge_sliced_parameter."
            )
    return items


def save_copies(items: Items, paths: Iterable[Path]) -> None:
    with _alone():
        for path in paths:
            saving.save(path.expanduser(), items)


def renamed(items: Items, choose: Callable[[str], str | bool | None]) -> Items:
    """The items under the names that `choose` gives. True or None keeps a name, and False drops its item."""
    found: Items = {}
    for name, item in items.items():
        if (choice := choose(name)) is not False:
            new = choice if isinstance(choice, str) else name
            if found.setdefault(new, item) is not item:
                raise ValueError(f"two tensors would be named '{new}'")
    return found


def suffix_of(format: str) -> str:
    if format not in ("ckpt", "safetensors"):
        raise ValueError(f"the format should be 'ckpt' or 'safetensors', but got {format!r}")
    return saving.SUFFIXES[format]


def convert_files(
    source: PathName,
    format: str,
    folder: PathName | None,
    names: Mapping[str, str] | None,
    pattern: str | None,
) -> None:
    """Write a file, or each of the other format in a folder or its `rank_N`, in `format`."""
    source, suffix = Path(source).expanduser(), suffix_of(format)
    other = ".ckpt" if format == "safetensors" else ".safetensors"
    files = (
        [source]
        if source.is_file()
        else sorted([*source.glob(f"*{other}"), *source.glob(f"rank_*/*{other}")])
    )
    if not (files := [path for path in files if re.search(pattern or "", path.name)]):
        raise ValueError(f"{source} has no {other} file" + f" that matches {pattern!r}" * bool(pattern))
    root = source.parent if source.is_file() else source
    for path in files:
        target = Path(folder or root, path.relative_to(root)).with_suffix(suffix)
        save_copies(renamed(whole_tensors(path, None), (names or {}).get), [target])
