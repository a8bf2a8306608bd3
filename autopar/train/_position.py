"""The record of where training had got to, which `ModelCheckpoint` saves and `Model.train` goes on from."""

import random
import weakref
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from ..common.dtype import uint64
from ..common.tensor import Tensor
from ..nn import Cell
from ._random_state import restore_random_state

KEY = "train_position"
"""Its name in a checkpoint. It is JSON in a tensor of bytes, which every format and MindSpore can hold."""
VERSION = 1


class Generators(msgspec.Struct):
    """The state of `numpy.random` and of `random`, from which datasets and callbacks draw."""

    numpy: dict[str, Any]
    python: tuple[int, tuple[int, ...], float | None]

    @staticmethod
    def now() -> "Generators":
        return Generators(dict(np.random.get_state(legacy=False)), random.getstate())

    def are_current(self) -> bool:
        now, then = (msgspec.json.encode(each, enc_hook=np.ndarray.tolist) for each in (self.now(), self))
        return now == then

    def restore(self) -> None:
        np.random.set_state(self.numpy)
        random.setstate(self.python)


class DataPass(msgspec.Struct):
    """What was read of one pass over the data."""

    number: int
    start: Generators
    batches: int = 0
    checksums: list[int] = []
    """For each column, the CRC-32 of those batches."""
    rows: int = 0
    row_sums: list[int] = []
    """For each column, the sum of its rows' CRC-32s. Over all shards, that is the same however rows are dealt."""


class Reading(msgspec.Struct):
    """One rank's progress through its data."""

    shard: tuple[int, int]
    """The rank, and the number of ranks that trained together."""
    size: int
    passes: list[DataPass]
    """The current one, after the one before it."""
    pass_count: int
    generators: Generators
    dataset_shard: int = 0
    callbacks: dict[str, str] = {}
    """What each callback's `state_dict` gave, as Python's JSON, which has infinities."""


class _Heading(msgspec.Struct):
    version: int


class Position(_Heading):
    epoch: int
    step_in_epoch: int
    step: int
    random_keys: dict[str, int]
    readings: list[Reading]
    """Those of the ranks that saved together. A loop of the user's own has none."""

    @property
    def ends_epoch(self) -> bool:
        return all(0 <= reading.size <= self.step_in_epoch for reading in self.readings)

    def as_tensor(self) -> Tensor:
        return Tensor(np.frombuffer(msgspec.json.encode(self, enc_hook=np.ndarray.tolist), np.uint8))

    @staticmethod
    def of(stored: Tensor) -> "Position":
        text = stored.asnumpy().tobytes()
        try:
            if (version := msgspec.json.decode(text, type=_Heading).version) > VERSION:
                raise ValueError(
                    f"'{KEY}': version {version} is newer than this release reads. Upgrade autopar."
                )
            return msgspec.json.decode(text, type=Position)
        except msgspec.DecodeError as error:
            raise ValueError(f"'{KEY}' is damaged: {error}. Load with filter_prefix='{KEY}'.") from None

    def restore_random_keys(self, cells: Sequence[Cell]) -> None:
        restore_random_state(cells, {name: Tensor(key, uint64) for name, key in self.random_keys.items()})


loaded: weakref.WeakKeyDictionary[Cell, Position | None] = weakref.WeakKeyDictionary()
"""The position of the checkpoint that was last loaded into a Cell, until a Model trains it."""
