"""Finding the files that `data.path` names: a file, a folder, a glob, a dataset on the hub, or a list of these."""

import fnmatch
import functools
import glob
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ...models.pretrained import PretrainedError, download, from_hub_extra
from ..config import HUB_DATASET, Data, paths_in
from ..errors import CommandError

_COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
_FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
}
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)(\.\w+)?|dataset_(infos?|dict)\.json|state\.json|_.*", re.IGNORECASE
)
_SPLITS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval"}
"""The words by which a file's name says which split it is of."""


def _suffix(path: Path) -> str:
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in _COMPRESSED else name).suffix


def format_of(path: Path, chosen: str = "auto") -> str:
    """The format that was chosen, or else that of the file's last known suffix, as in a.jsonl.gz or a.jsonl.1."""
    known = (_FORMATS[suffix] for suffix in map(str.lower, reversed(path.suffixes)) if suffix in _FORMATS)
    return next(known, "text") if chosen in ("auto", "records") else chosen


def are_records(files: Sequence[Path], data: Data) -> bool:
    """Whether the files hold records, and not plain text."""
    kinds = {format_of(file, data.format) != "text": file for file in files}
    if len(kinds) > 1:
        raise CommandError(
            f"data.path: {kinds[True]} holds records, but {kinds[False]} plain text. Name one kind with a "
            f"glob, as in {kinds[True].with_name('*' + kinds[True].suffix)}, or set data.format."
        )
    return True in kinds


def size_of(files: Sequence[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def training_files(data: Data) -> list[Path]:
    """The files of `data.path`. Of a folder or a glob, those of `data.eval_path` are left out."""
    files, named = _files("data.path", data.path, [data.split], data), paths_in(data.path)
    if not (files and data.eval_path):
        return files
    held_out = {file.resolve() for file in evaluation_files(data)}
    if kept := [file for file in files if str(file) in named or file.resolve() not in held_out]:
        return kept
    raise CommandError("data.eval_path names every file of data.path, which leaves none to train on")


def evaluation_files(data: Data) -> list[Path]:
    splits = [data.eval_split] if data.eval_split else ["validation", "test"]
    return _files("data.eval_path", data.eval_path, splits, data)


def pinned(given: str | tuple[str, ...], key: str) -> str | tuple[str, ...]:
    """The paths, with each dataset on the hub at its present commit."""
    paths = [
        f"{found['name']}@{_download(key, path, ['README.md']).name}"
        if (found := HUB_DATASET.fullmatch(path))
        else path
        for path in paths_in(given)
    ]
    return "".join(paths) if isinstance(given, str) else tuple(paths)


def _files(key: str, given: str | tuple[str, ...], splits: list[str], data: Data) -> list[Path]:
    files: list[Path] = []
    for name in paths_in(given):
        if HUB_DATASET.fullmatch(name):
            files += _on_hub(key, name, splits, data)
        elif (path := Path(name)).is_dir():
            names = [str(file.relative_to(path)) for file in _outside_runs(path.rglob("*"))]
            files += [path / each for each in _of_split(f"{key}: {name}", path, names, splits, data)]
        elif found := _matches(name):
            files += found
        else:
            raise CommandError(f"{key}: there is no file {name}")
    return files


def _matches(pattern: str) -> list[Path]:
    if Path(pattern).is_file():
        return [Path(pattern)]
    return _outside_runs(map(Path, glob.glob(pattern, recursive=True)))


def _outside_runs(paths: Iterable[Path]) -> list[Path]:
    """The files, but for a run's own, which may lie among the data."""
    is_run = functools.cache(lambda folder: (folder / "ranks.log").exists())
    return sorted(path for path in paths if path.is_file() and not any(map(is_run, path.parents)))


def unread_files(data: Data, read: Sequence[Path]) -> list[Path]:
    """The files in the folders of `data.path` that aren't among those that are read."""
    folders = filter(Path.is_dir, map(Path, paths_in(data.path)))
    return sorted({file for folder in folders for file in _outside_runs(folder.rglob("[!.]*"))} - {*read})


def _download(key: str, name: str, patterns: list[str]) -> Path:
    repository, _, revision = name.partition("@")
    try:
        return download(repository, revision or None, *patterns, kind="dataset")
    except PretrainedError as error:
        raise CommandError(f"{key}: {error}") from error


def _on_hub(key: str, name: str, splits: list[str], data: Data) -> list[Path]:
    """Download one split of a dataset into the hub's cache."""
    folder, repository = _download(key, name, ["README.md"]), name.partition("@")[0]
    tree = from_hub_extra("huggingface_hub").get_cached_repo_tree
    names = [file.path for file in tree(repository, repo_type="dataset", revision=folder.name)]
    chosen = _of_split(f"{key}: {name}", folder, names, splits, data)
    _download(key, f"{repository}@{folder.name}", list(map(glob.escape, chosen)))
    return [folder / each for each in chosen]


def _of_split(where: str, folder: Path, names: list[str], splits: list[str], data: Data) -> list[str]:
    """Of a folder's files, those of the first of `splits` that it has. One that has no splits is taken whole."""
    names = sorted(
        name
        for name in names
        if not any(part.startswith(".") for part in Path(name).parts)
        and not _NOT_DATA.fullmatch(Path(name).name)
        and (data.format not in ("auto", "records", "text") or _suffix(Path(name)) in _FORMATS)
    )
    if declared := _declared_splits(where, folder, data.subset):
        found = {
            split: [name for name in names if any(_is_match(name, pattern) for pattern in patterns)]
            for split, patterns in declared.items()
        }
    else:
        names = [name for name in names if not data.subset or data.subset in Path(name).parts[:-1]]
        found = {
            split: [name for name in names if re.search(rf"(?<![a-z])({words})(?![a-z])", name.lower())]
            for split, words in ({split: re.escape(split.lower()) for split in splits} | _SPLITS).items()
        }
        others = {*found["validation"], *found["test"]}
        found["train"] = [name for name in found["train"] or names if name not in others]
    found = {split: files for split, files in found.items() if files}
    if not found:
        raise CommandError(f"{where} has no file of text, JSON, Parquet, CSV or TSV")
    if splits == ["validation", "test"] and list(found) == ["train"] and "train" not in declared:
        splits = ["train"]  # a folder of evaluation files alone
    for split in splits:
        if split in found:
            return found[split]
    key = "data.eval_split" if where.startswith("data.eval_path") else "data.split"
    raise CommandError(f"{where} has no split {splits[0]!r}. Set {key} to one of: {', '.join(found)}")


def _is_match(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(name, pattern.replace("**/", "*"))


def _declared_splits(where: str, folder: Path, subset: str) -> dict[str, list[str]]:
    """The patterns of each split's files, if the dataset's card gives them."""
    card = folder / "README.md"
    if not card.is_file() or not card.read_bytes().startswith(b"---"):
        return {}
    try:
        configs = (from_hub_extra("huggingface_hub").metadata_load(card) or {}).get("configs") or []
        subsets = {each["config_name"]: each for each in configs}
        usual = [name for name, each in subsets.items() if each.get("default") or name == "default"]
    except Exception as error:  # of its YAML parser, or a card of another shape
        raise CommandError(f"{where}: the header of {card} can't be read: {error}") from None
    if not subsets:
        return {}
    if (subset := subset or (usual or [next(iter(subsets))] * (len(subsets) == 1) or [""])[0]) not in subsets:
        raise CommandError(f"{where} has several subsets. Set data.subset to one of: {', '.join(subsets)}")
    config, splits = subsets[subset], dict[str, list[str]]()
    for entry in _listed(config.get("data_files", "*" if "data_dir" in config else [])):
        split, patterns = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
        within = Path(config.get("data_dir", ""))
        splits.setdefault(split, []).extend(str(within / pattern) for pattern in _listed(patterns))
    return splits


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
