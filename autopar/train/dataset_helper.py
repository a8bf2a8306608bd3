"""A dataset's batches, for training loops that are written by hand."""

import itertools
from collections.abc import Iterator
from typing import Any

from ..nn import Cell
from ..ops._settings import typed
from ._feeding import Batch, batches, size_of

__all__ = ["DatasetHelper", "connect_network_with_dataset"]


class DatasetHelper:
    """Iterating it gives the network's inputs for each step of an epoch, with the ranks kept in step.

    An epoch is one pass. With `dataset_sink_mode` and a `sink_size`, it is that many batches, which go on where
    the last epoch ended. There may be any number of epochs, whatever `epoch_num` says.
    """

    def __init__(
        self, dataset: Any, dataset_sink_mode: bool = True, sink_size: int = -1, epoch_num: int = 1
    ) -> None:
        if typed("sink_size", sink_size, int) < 1 and sink_size != -1:
            raise ValueError(
                f"For 'DatasetHelper', 'sink_size' should be -1 or positive, but got {sink_size}"
            )
        self._dataset = dataset
        self._steps = sink_size if typed("dataset_sink_mode", dataset_sink_mode, bool) else -1
        self._stream = self._pass_after_pass()

    def __iter__(self) -> Iterator[Batch]:
        return batches(self._dataset) if self._steps == -1 else itertools.islice(self._stream, self._steps)

    def _pass_after_pass(self) -> Iterator[Batch]:
        while first := next(this_pass := batches(self._dataset), None):
            yield first
            yield from this_pass

    def sink_size(self) -> int:
        """The number of steps in an epoch."""
        return size_of(self._dataset) if self._steps == -1 else self._steps

    def stop_send(self) -> None:
        """Does nothing: a batch is read only when it is asked for."""

    continue_send = release = stop_send


def connect_network_with_dataset(network: Cell, dataset_helper: DatasetHelper) -> Cell:
    """The network itself: call it with what the helper gives, `network(*inputs)`."""
    return network
