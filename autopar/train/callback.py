"""Code that `Model` calls around each run, epoch and step."""

import time
from typing import Any, Self

import numpy as np

from .. import context
from .._namespace import _LeftOut
from ..engine.capture.trees import leaves
from ..ops._settings import at_least

__all__ = ["Callback", "CheckpointConfig", "LossMonitor", "ModelCheckpoint", "RunContext", "TimeMonitor"]

ModelCheckpoint = _LeftOut("autopar.train.ModelCheckpoint")
CheckpointConfig = _LeftOut("autopar.train.CheckpointConfig")


class _InternalCallbackParam(dict[str, Any]):
    """A dict whose items are its attributes."""

    def __init__(self, *args: Any, **items: Any) -> None:
        super().__init__(*args, **items)
        self.__dict__ = self


class RunContext:
    def __init__(self, original_args: dict[str, Any]) -> None:
        self._original_args, self._stop_requested = original_args, False

    def original_args(self) -> Any:
        """The state of the run: `cur_epoch_num`, `cur_step_num`, `batch_num`, `net_outputs`, `network`, ..."""
        return self._original_args

    def request_stop(self) -> None:
        """End the run after this step. One rank's request stops them all."""
        self._stop_requested = True

    def get_stop_requested(self) -> bool:
        return self._stop_requested


class Callback:
    """Override any of the six methods. To be called only in training or only in evaluation, name the method
    as MindSpore 2 does: `on_train_step_end`, `on_eval_begin`.

    A callback runs on every rank. It is also entered, as a context manager, for the length of the run.
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None: ...

    def begin(self, run_context: RunContext) -> None: ...

    def epoch_begin(self, run_context: RunContext) -> None: ...

    def step_begin(self, run_context: RunContext) -> None: ...

    def step_end(self, run_context: RunContext) -> None: ...

    def epoch_end(self, run_context: RunContext) -> None: ...

    def end(self, run_context: RunContext) -> None: ...


def _report(line: str) -> None:
    """Where results are global, every rank would say the same, so one does."""
    if not context._tensors_are_global() or context.get_auto_parallel_context("global_rank") == 0:
        print(line, flush=True)


class LossMonitor(Callback):
    """Prints the loss every `per_print_times` steps, or with 0 never, and ends the run if it isn't finite."""

    def __init__(self, per_print_times: int = 1) -> None:
        self._per_print_times = at_least("per_print_times", per_print_times, 0)

    def step_end(self, run_context: RunContext) -> None:
        run = run_context.original_args()
        loss = np.mean(leaves(run.net_outputs)[0].asnumpy())
        where = f"epoch: {run.cur_epoch_num} step: {(run.cur_step_num - 1) % max(run.batch_num, 1) + 1}"
        if not np.isfinite(loss):
            raise ValueError(f"{where}: the loss is {loss}, so the run ends. Try a lower learning rate.")
        if self._per_print_times and run.cur_step_num % self._per_print_times == 0:
            _report(f"{where}, loss is {loss!s}")


class TimeMonitor(Callback):
    """Prints each epoch's time. `data_size` isn't needed: the steps are counted."""

    def __init__(self, data_size: int | None = None) -> None:
        self.data_size = data_size

    def epoch_begin(self, run_context: RunContext) -> None:
        self._start, self._steps_before = time.perf_counter(), run_context.original_args().cur_step_num

    def epoch_end(self, run_context: RunContext) -> None:
        milliseconds = (time.perf_counter() - self._start) * 1000
        steps = max(run_context.original_args().cur_step_num - self._steps_before, 1)
        _report(f"epoch time: {milliseconds:.3f} ms, per step time: {milliseconds / steps:.3f} ms")
