"""Reading a Model's data pass by pass, so that a later run can find the same place and tell other data."""

import itertools
import zlib
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any

from .. import context
from ..dataset import Dataset
from ..engine.capture.trees import leaves
from ..engine.distributed.launch import LAUNCH
from ..nn import Cell
from ._feeding import Batch, batches, on_any_rank, size_of
from ._position import KEY, DataPass, Generators, Position, Reading
from ._storage.files import bytes_of

Batches = Generator[Batch, None, None]


class Reader:
    """A dataset's batches, with a record of what was read. Checksums are kept only `with_checksums`."""

    def __init__(self, dataset: Any, with_checksums: bool) -> None:
        self._dataset, self._with_checksums = dataset, with_checksums
        self.size = size_of(dataset)
        self._shard = (0, 1) if context._options().full_batch else (LAUNCH.rank, LAUNCH.ranks)
        self._passes: list[DataPass] = []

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
                    earlier = itertools.chain(record.checksums, itertools.repeat(0))
                    record.checksums = [
                        zlib.crc32(bytes_of(column.asnumpy()), crc)
                        for column, crc in zip(leaves(batch), earlier, strict=False)
                    ]
                yield batch
        finally:
            remaining.close()

    def reading(self) -> Reading:
        return Reading(self._shard, self.size, self._passes, self.pass_count, Generators.now())

    def _own(self, position: Position) -> Reading | None:
        return next((each for each in position.readings if each.shard == self._shard), None)

    def has_size_of(self, position: Position) -> bool:
        """Whether the data has as many batches as that run's. All ranks must ask."""
        sizes = [own.size] if (own := self._own(position)) else [each.size for each in position.readings]
        return not on_any_rank(self.size not in sizes)

    def resume(self, position: Position, cells: Sequence[Cell]) -> Batches | None:
        """The batches that the position's epoch has left, if any. All ranks must call this.

        Those before them are read again, and compared with what that run read. Then the random state is that
        run's, also in the ops of `cells`.
        """
        own = self._own(position)
        saved = own or position.readings[0]
        next_number = max(saved.pass_count, saved.passes[-1].number + 1)
        if position.ends_epoch and saved.shard[1] != self._shard[1]:  # other shards can't be compared
            position.restore_random_keys(cells)
            self.pass_count = next_number
            return None
        if not self.has_size_of(position):
            raise _other_data(position, f"it had {saved.size} batches, and this has {self.size}")
        wanted = saved.passes[-1:] if position.ends_epoch else saved.passes
        with_checksums, self._with_checksums = self._with_checksums, True
        remaining, found = self._replay(wanted, bool(own))
        differing = {place for place, crc in _checksums(wanted).items() if own and found.get(place) != crc}
        if on_any_rank(bool(differing)):
            # A column that is new at each reading, as randomly augmented images are, proves nothing.
            remaining.close()
            remaining, again = self._replay(wanted, False)
            remaining.close()
            if on_any_rank(any(again.get(place) == found.get(place) for place in differing)):
                raise _other_data(position, "its batches had other values or another order")
            remaining, _ = self._replay(wanted, bool(own))
        self._with_checksums, self.pass_count = with_checksums, saved.pass_count
        position.restore_random_keys(cells)
        if own:
            own.generators.restore()
        if first := next(remaining, None):
            return _chained(first, remaining)
        self.pass_count = next_number
        return None

    def _replay(
        self, passes: list[DataPass], with_generators: bool
    ) -> tuple[Batches, dict[tuple[int, int], int]]:
        """Read as much of these passes as was read then. Gives the rest of the last, and the checksums."""
        for earlier in passes:
            self.pass_count = earlier.number
            if with_generators:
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


def _checksums(passes: list[DataPass]) -> dict[tuple[int, int], int]:
    """By the places of the pass and of the column."""
    return {(at, column): crc for at, each in enumerate(passes) for column, crc in enumerate(each.checksums)}


def _other_data(position: Position, difference: str) -> ValueError:
    return ValueError(
        f"training can't go on from step {position.step_in_epoch} of epoch {position.epoch}, since the "
        f"checkpoint's run read other data: {difference}. Give the same data, batch size and seed. "
        f"To train on this data from the start of an epoch, load with filter_prefix='{KEY}'."
    )
