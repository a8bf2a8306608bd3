"""SummaryRecord, over tensorboardX."""

import os
import secrets
import time
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..._keys import warn_of_no_effect
from ...engine.distributed.launch import LAUNCH
from ...ops._settings import at_least, choice
from ...ops.operations.debug_ops import pending

_KINDS = ("scalar", "histogram", "image", "tensor")


def _tensorboard() -> Any:
    try:
        import tensorboardX.event_file_writer
        import tensorboardX.summary
    except ImportError as error:
        raise ImportError("SummaryRecord needs tensorboardX: pip install 'autopar[summary]'") from error
    return tensorboardX


def _summaries(kind: str, name: str, array: np.ndarray) -> list[Any]:
    make = _tensorboard().summary
    if kind == "scalar":
        if array.size != 1:
            raise ValueError(
                f"the scalar summary '{name}' should have one element, but has shape {array.shape}"
            )
        return [make.scalar(name, float(array.item()))]
    if kind == "image":
        if array.ndim != 4 or array.shape[1] not in (1, 3):
            raise ValueError(
                f"the image summary '{name}' should be NCHW with 1 or 3 channels, but is {array.shape}"
            )
        if array.dtype != np.uint8:  # Normalized images are stretched to fit.
            array = array.astype(np.float32)
            low, high = min(array.min(), 0), max(array.max(), 1)
            array = (array - low) / (high - low)
        return [make.image(name, array, dataformats="NCHW")]
    values = array.astype(np.float64)
    return [make.histogram(name, finite, 30)] if (finite := values[np.isfinite(values)]).size else []


class SummaryRecord:
    """Writes a new file of TensorBoard's in `log_dir`, on each rank that makes one. It needs the extra `summary`."""

    def __init__(
        self,
        log_dir: str | os.PathLike[str],
        file_prefix: str = "events",
        file_suffix: str = "_MS",
        **settings: Any,
    ) -> None:
        for name in (name for name, setting in settings.items() if setting):
            warn_of_no_effect(f"SummaryRecord's '{name}'")
        library, folder = _tensorboard(), Path(log_dir).expanduser().absolute()
        folder.mkdir(parents=True, exist_ok=True)
        # The library's own name holds only the second and the host, so it could replace another record's file.
        suffix = f".rank_{LAUNCH.rank}.{secrets.token_hex(4)}{file_suffix}"
        self._file = library.event_file_writer.EventsWriter(str(folder / file_prefix), suffix)
        self.log_dir, self._is_open = str(folder), True
        self._added: list[Any] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self.close()

    def add_value(self, plugin: str, name: str, value: Any) -> None:
        """Keep a value for the next `record`: a "scalar", "image" or "histogram". A "tensor" is a histogram too."""
        self._added += _summaries(choice("plugin", plugin, _KINDS), name, np.asarray(value))

    def record(self, step: int, train_network: Any = None) -> bool:
        """Write the values that were added, and those of the summary ops, as those of this step."""
        if not self._is_open:
            raise ValueError(f"the SummaryRecord of {self.log_dir} is closed")
        step = at_least("step", step, 0)
        while pending:
            (kind, name), array = pending.popitem()
            self.add_value(kind, name, array)
        for summary in self._added:
            self._file.write_event(
                _tensorboard().proto.event_pb2.Event(wall_time=time.time(), step=step, summary=summary)
            )
        self._added = []
        self._file.flush()
        return True

    def set_mode(self, mode: str) -> None:
        choice("mode", mode, ("train", "eval"))

    def flush(self) -> None:
        """Nothing is left to do: `record` has flushed."""

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._file.close()
