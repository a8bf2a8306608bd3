"""Reading a Model's data pass by pass, so that a later run can find the same place and tell other data."""

import itertools
import sys
import zlib
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any

import msgspec
import numpy as np

from ..dataset import Dataset
from ..engine.capture.trees import leaves
from ..engine.distributed.launch import LAUNCH
from ..engine.runtime.consistency import all_equal
from ..nn import Cell
from ._feeding import Batch, batches, from_all_ranks, has_company, on_any_rank, size_of
from ._position import KEY, DataPass, Generators, Position, Reading
from ._storage.files import bytes_of

Batches = Generator[Batch, None, None]
Place = tuple[int, int, int]
"""Of a checksum: its pass, its column, and whether it is a sum over rows."""


class Reader:
    """A dataset's batches, with a record of what was read. Checksums are kept only `with_checksums`."""

    def __init__(self, dataset: Any, with_checksums: bool) -> None:
        self._dataset, self._with_checksums = dataset, with_checksums
        self.size = size_of(dataset)
        self._shard = (LAUNCH.rank, LAUNCH.ranks) if has_company() else (0, 1)
        self._passes: list[DataPass] = []
        self._passes_adjoin = True
        """Whether in the last replay one pass left the generators as the next had found them."""

    @property
    def pass_count(self) -> int:
        """What a Dataset chooses its next order by."""
        return self._dataset._passes if isinstance(self._dataset, Dataset) else 0

    @pass_count.setter
    def pass_count(self, count: int) -> None:
        if isinstance(self._dataset, Dataset):
            self._dataset._passes = count

    def next_pass(self) -> Batches:
        self._passes = [*self._passes[-1:], record := DataPass(self.pass_count, Generators.now())]
        remaining = batches(self._dataset)
        try:
            for batch in remaining:
                if not record.batches:  # only now has a Dataset counted a pass that was left early
                    record.number = self.pass_count
                record.batches += 1
                if self._with_checksums:
                    _add_checksums(record, [column.asnumpy() for column in leaves(batch)])
                yield batch
        finally:
            remaining.close()

    def readings(self, callbacks: dict[str, str]) -> list[Reading]:
        """Every rank's progress. All ranks must ask."""
        shard = self._dataset._shard.number if isinstance(self._dataset, Dataset) else 0
        own = Reading(
            self._shard, self.size, self._passes, self.pass_count, Generators.now(), shard, callbacks
        )
        return msgspec.convert(
            from_all_ranks(msgspec.to_builtins(own, enc_hook=np.ndarray.tolist)), list[Reading]
        )

    def nearest(self, position: Position) -> Reading:
        """This rank's reading in that run, or the first rank's if that had another number of ranks."""
        return next((each for each in position.readings if each.shard == self._shard), position.readings[0])

    def has_size_of(self, position: Position) -> bool:
        """Whether the data has as many batches as that run's. All ranks must ask."""
        own = [each for each in position.readings if each.shard == self._shard]
        sizes = [each.size for each in own or position.readings]
        return not on_any_rank(self.size not in sizes)

    def resume(self, position: Position, cells: Sequence[Cell]) -> Batches | None:
        """The batches that the position's epoch has left, if any. All ranks must call this.

        Those before them are read again, and compared with what that run read. Then the random state is that
        run's, also in the ops of `cells`.
        """
        saved = self.nearest(position)
        next_number = max(saved.pass_count, saved.passes[-1].number + 1)
        is_dealt_anew = saved.shard != self._shard
        if not (is_dealt_anew and position.ends_epoch) and not self.has_size_of(position):
            raise _other_data(position, f"it had {saved.size} batches, and this has {self.size}")
        wanted = saved.passes[-1:] if position.ends_epoch else saved.passes
        with_checksums, self._with_checksums = self._with_checksums, True
        # On another number of ranks, generators can go on only if all ranks had, and have, the same.
        with_generators = not is_dealt_anew or all(
            all_equal([each.generators for each in readings])
            for readings in (position.readings, self.readings({}))
        )
        if is_dealt_anew:
            remaining = self._replay_other_shards(position, wanted, with_generators)
        else:
            remaining = self._replay_own_shard(position, wanted, saved)
        self._with_checksums, self.pass_count = with_checksums, saved.pass_count
        position.restore_random_keys(cells)
        if with_generators:
            saved.generators.restore()
        if first := next(remaining, None):
            return _chained(first, remaining)
        self.pass_count = next_number
        return None

    def _replay_own_shard(self, position: Position, wanted: list[DataPass], own: Reading) -> Batches:
        remaining, found = self._replay(wanted, True)
        differing = {place for place, crc in _checksums(wanted).items() if found.get(place) != crc}
        if not on_any_rank(bool(differing)):
            return remaining
        # A column that is new at each reading, as randomly augmented images are, proves nothing. Restored
        # generators repeat it, unless something else drew from them between the batches of that run.
        is_exact = own.generators.are_current() and self._passes_adjoin
        remaining.close()
        remaining, again = self._replay(wanted, is_exact)
        remaining.close()
        if on_any_rank(any(again.get(place) == found.get(place) for place in differing)):
            raise _other_data(position, "its batches had other values or another order")
        return self._replay(wanted, True)[0]

    def _replay_other_shards(
        self, position: Position, wanted: list[DataPass], with_generators: bool
    ) -> Batches:
        """The same on another number of ranks, where only the set of all ranks' rows can be compared."""
        if position.ends_epoch:
            wanted = [msgspec.structs.replace(wanted[-1], batches=sys.maxsize)]
        remaining, _ = self._replay(wanted, with_generators)
        rows, sums = _totals(position.readings, len(wanted))
        rows_now, sums_now = _totals(self.readings({}), len(wanted))
        if not sums or (rows, sums) == (rows_now, sums_now):
            return remaining
        remaining.close()
        if rows != rows_now:
            raise _other_data(position, f"it had read {rows} rows, and this has {rows_now}")
        self._set_salt(1)
        self._replay(wanted, False)[0].close()
        self._set_salt(0)
        _, again = _totals(self.readings({}), len(wanted))
        if any(again.get(place) == sums_now.get(place) != total for place, total in sums.items()):
            raise _other_data(position, "its rows had other values or another order")
        return self._replay(wanted, with_generators)[0]

    def _set_salt(self, salt: int) -> None:
        if isinstance(self._dataset, Dataset):
            self._dataset._salt = salt

    def _replay(self, passes: list[DataPass], with_generators: bool) -> tuple[Batches, dict[Place, int]]:
        """Read as much of these passes as was read then. Gives the rest of the last, and the checksums."""
        for earlier in passes:
            self.pass_count = earlier.number
            if with_generators:
                self._passes_adjoin = earlier is passes[0] or earlier.start.are_current()
                earlier.start.restore()
            remaining = self.next_pass()
            for _ in itertools.islice(remaining, earlier.batches):
                pass
            if earlier is not passes[-1]:
                remaining.close()
        return remaining, _checksums(self._passes[-len(passes) :])


def _chained(first: Batch, rest: Batches) -> Batches:
    with closing(rest):
        yield first
        yield from rest


def _add_checksums(record: DataPass, columns: Sequence[np.ndarray]) -> None:
    record.rows += next((len(column) for column in columns if column.ndim), 0)
    record.checksums, record.row_sums = (
        [*known, *[0] * (len(columns) - len(known))] for known in (record.checksums, record.row_sums)
    )
    for place, column in enumerate(columns):
        data = np.frombuffer(bytes_of(column), np.uint8)
        record.checksums[place] = zlib.crc32(data.data, record.checksums[place])
        if column.ndim and column.size:
            record.row_sums[place] += sum(zlib.crc32(row.data) for row in data.reshape(len(column), -1))


def _totals(readings: Sequence[Reading], passes: int) -> tuple[int, Counter[tuple[int, int]]]:
    """The number of rows in the last passes, and their sums by pass and column. What ranks share counts once."""
    distinct = {
        (at, reading.dataset_shard, each.rows, tuple(each.row_sums))
        for reading in readings
        for at, each in enumerate(reading.passes[-passes:])
    }
    sums = Counter[tuple[int, int]]()
    for at, _, _, row_sums in distinct:
        sums.update({(at, column): total for column, total in enumerate(row_sums)})
    return sum(rows for _, _, rows, _ in distinct), sums


def _checksums(passes: list[DataPass]) -> dict[Place, int]:
    """The sums don't depend on the order, so they also tell other data in a source that shuffles in its own way."""
    return {
        (at, column, is_sum): number
        for at, each in enumerate(passes)
        for is_sum, numbers in enumerate((each.checksums, each.row_sums))
        for column, number in enumerate(numbers)
    }


def _other_data(position: Position, difference: str) -> ValueError:
    return ValueError(
        f"training can't go on from step {position.step_in_epoch} of epoch {position.epoch}, since the "
        f"checkpoint's run read other data: {difference}. Give the same data, batch size and seed. "
        f"To train on this data from the start of an epoch, load with filter_prefix='{KEY}'."
    )
