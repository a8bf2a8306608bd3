"""The readers of image data sets."""

import gzip
import math
import os
import zlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ._mapping import Mapper, Step
from ._passes import Row
from .pipeline import refuse_cache
from .samplers import select_sampler
from .sources import IndexedDataset, Slices
from .vision._images import decoded

__all__ = ["Cifar10Dataset", "Cifar100Dataset", "FashionMnistDataset", "ImageFolderDataset", "MnistDataset"]

Folder = str | os.PathLike[str]


class ImageFolderDataset(IndexedDataset):
    """The files in a folder of class folders: "image" is a file's bytes, or with `decode` RGB pixels.

    "label" is int32: the folder's place in the order of the names, or its number in `class_indexing`.
    """

    def __init__(
        self,
        dataset_dir: Folder,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | None = None,
        sampler: Any = None,
        extensions: Collection[str] | None = None,
        class_indexing: Mapping[str, int] | None = None,
        decode: bool = False,
        num_shards: int | None = None,
        shard_id: int | None = None,
        cache: None = None,
        decrypt: Callable[[str], bytes] | None = None,
    ) -> None:
        refuse_cache(cache)
        root = _existing(dataset_dir)
        folders = sorted(entry.name for entry in os.scandir(root) if entry.is_dir())
        if missing := sorted(set(class_indexing or ()) - set(folders)):
            raise ValueError(f"'class_indexing' names {missing}, but {root} has no such folders")
        classes = dict(
            sorted((class_indexing or {name: label for label, name in enumerate(folders)}).items())
        )
        files = [(path, label) for name, label in classes.items() for path in _files(root / name, extensions)]
        if not files:
            raise ValueError(f"there are no images in {root}: it should have a folder of them for each class")

        def load(index: Any) -> tuple[Any, ...]:
            path = files[index][0]
            return index, np.frombuffer(decrypt(path) if decrypt else Path(path).read_bytes(), np.uint8)

        def finish(index: Any, data: np.ndarray) -> Row:
            path, label = files[index]
            return np.array(decoded(data, path) if decode else data), np.array(label, np.int32)

        steps = [Step([load], False), Step([finish], True)] if decrypt else [Step([load, finish], True)]
        super().__init__(
            ["image", "label"],
            np.arange(len(files)),
            Mapper(steps, tuple, num_parallel_workers, False),
            select_sampler(num_samples, sampler, shuffle, num_shards, shard_id),
            np.array([label for _, label in files]),
        )
        self._classes = classes


def _existing(folder: Folder) -> Path:
    if not os.path.isdir(folder):
        raise ValueError(f"'dataset_dir' should be a folder, but there is none at {folder}")
    return Path(folder).absolute()


def _files(folder: Path, extensions: Collection[str] | None) -> list[str]:
    return sorted(
        entry.path
        for entry in os.scandir(folder)
        if entry.is_file() and (not extensions or os.path.splitext(entry.name)[1] in extensions)
    )


class _InMemory(IndexedDataset):
    """A small data set that is read whole. `usage` is "train", "test" or "all", which is whichever the folder has."""

    def __init__(
        self,
        dataset_dir: Folder,
        usage: str | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | None = None,
        sampler: Any = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
        cache: None = None,
    ) -> None:
        refuse_cache(cache)
        if usage not in (None, "train", "test", "all"):
            raise ValueError(f"'usage' should be 'train', 'test' or 'all', but got {usage!r}")
        columns = self._columns(_existing(dataset_dir), usage or "all")
        slices, labels = Slices(columns.values()), list(columns.values())[-1]
        sampling = select_sampler(num_samples, sampler, shuffle, num_shards, shard_id)
        super().__init__(list(columns), np.arange(len(slices)), slices, sampling, labels)

    def _columns(self, folder: Path, usage: str) -> dict[str, np.ndarray]:
        raise NotImplementedError


class MnistDataset(_InMemory):
    """MNIST's IDX files in a folder, gzipped or not: "image" is uint8 [28, 28, 1], and "label" uint32."""

    def _columns(self, folder: Path, usage: str) -> dict[str, np.ndarray]:
        prefixes = {"train": ["train"], "test": ["t10k"], "all": ["t10k", "train"]}[usage]
        present = [prefix for prefix in prefixes if _find(folder, f"{prefix}-images")] or prefixes[-1:]
        images = np.concatenate([_read_idx(folder, f"{prefix}-images", 3) for prefix in present])
        labels = np.concatenate([_read_idx(folder, f"{prefix}-labels", 1) for prefix in present])
        return {"image": images[..., None], "label": labels.astype(np.uint32)}


class FashionMnistDataset(MnistDataset):
    """Fashion-MNIST, whose files and columns are like MNIST's."""


class Cifar10Dataset(_InMemory):
    """CIFAR-10's binary files: "image" is uint8 [32, 32, 3], and "label" uint32."""

    _labels: tuple[str, ...] = ("label",)
    _stems = ("data_batch", "test_batch")

    def _columns(self, folder: Path, usage: str) -> dict[str, np.ndarray]:
        stems = {"train": self._stems[:1], "test": self._stems[1:], "all": self._stems}[usage]
        if not (paths := sorted(path for stem in stems for path in folder.glob(f"*{stem}*.bin"))):
            raise ValueError(
                f"there is no file {stems[0]}*.bin in {folder}: get the data set's binary version"
            )
        count = len(self._labels)
        width = count + 3 * 32 * 32
        for path in paths:
            if (size := path.stat().st_size) % width or not size:
                raise ValueError(f"{path} is cut short, or is not of this data set: download it again")
        records = np.concatenate([np.fromfile(path, np.uint8) for path in paths]).reshape(-1, width)
        images = np.ascontiguousarray(records[:, count:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
        return {
            "image": images,
            **dict(zip(self._labels, records[:, :count].T.astype(np.uint32), strict=True)),
        }


class Cifar100Dataset(Cifar10Dataset):
    """CIFAR-100's binary files: "image" is uint8 [32, 32, 3], and "coarse_label" and "fine_label" are uint32."""

    _labels = ("coarse_label", "fine_label")
    _stems = ("train", "test")


def _find(folder: Path, stem: str) -> Path | None:
    return min((path for path in folder.glob(f"{stem}[-.]idx?-ubyte*") if path.is_file()), default=None)


def _read_idx(folder: Path, stem: str, ndim: int) -> np.ndarray:
    if (path := _find(folder, stem)) is None:
        raise ValueError(f"there is no file {stem}-idx{ndim}-ubyte in {folder}")
    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is damaged ({error}): download it again") from None
    start = 4 + 4 * ndim
    shape = [int.from_bytes(data[place : place + 4]) for place in range(4, start, 4)]
    if data[:4] != bytes([0, 0, 8, ndim]) or len(data) != start + math.prod(shape):
        raise ValueError(f"{path} is cut short, or is not an IDX file of bytes: download it again")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)
