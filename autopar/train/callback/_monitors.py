"""Callbacks that print or record how a run goes."""

import time
from typing import Any

import numpy as np

from ... import context
from ..._keys import warn_of_no_effect
from ...engine.capture.trees import leaves
from ...ops._settings import at_least
from ...ops.function._operands import widened
from ._base import Callback, RunContext, _step_in_epoch


def _report(line: str) -> None:
    """Where results are global, every rank would say the same, so one does."""
    if not context._tensors_are_global() or context.get_auto_parallel_context("global_rank") == 0:
        print(line, flush=True)


def mean_loss(run: Any) -> np.floating:
    """The last step's loss."""
    return np.mean(widened(leaves(run.net_outputs)[0]).asnumpy())


class History(Callback):
    """Lists each epoch's last loss in `history["net_output"]`, and the metrics of `Model.fit` under their names."""

    def __init__(self) -> None:
        self.history: dict[str, list[Any]] = {}
        self.epoch: dict[str, list[int]] | None = None

    def begin(self, run_context: RunContext) -> None:
        self.epoch = {"epoch": []}

    def epoch_end(self, run_context: RunContext) -> None:
        run = run_context.original_args()
        assert self.epoch is not None
        self.epoch["epoch"].append(run.cur_epoch_num)
        for name, value in {"net_output": mean_loss(run), **run.get("metrics", {})}.items():
            self.history.setdefault(name, []).append(value)

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history, "epoch": self.epoch}


class LossMonitor(Callback):
    """Prints the loss every `per_print_times` steps, or with 0 never, and ends the run if it isn't finite."""

    def __init__(self, per_print_times: int = 1) -> None:
        self._per_print_times = at_least("per_print_times", per_print_times, 0)

    def step_end(self, run_context: RunContext) -> None:
        run = run_context.original_args()
        loss = mean_loss(run)
        where = f"epoch: {run.cur_epoch_num} step: {_step_in_epoch(run)}"
        if not np.isfinite(loss):
            raise ValueError(f"{where}: the loss is {loss}, so the run ends. Try a lower learning rate.")
        if self._per_print_times and run.cur_step_num % self._per_print_times == 0:
            _report(f"{where}, loss is {loss!s}")

    def epoch_end(self, run_context: RunContext) -> None:
        if metrics := (run := run_context.original_args()).get("eval_results"):
            _report(f"Eval result: epoch {run.cur_epoch_num}, metrics: {metrics}")


class TimeMonitor(Callback):
    """Prints each epoch's time. `data_size` isn't needed: the steps are counted."""

    def __init__(self, data_size: int | None = None, data_time: bool = False) -> None:
        if data_time:
            warn_of_no_effect("data_time", ": an epoch's time includes reading its data")
        self.data_size = data_size

    def epoch_begin(self, run_context: RunContext) -> None:
        self._start, self._steps_before = time.perf_counter(), run_context.original_args().cur_step_num

    def epoch_end(self, run_context: RunContext) -> None:
        milliseconds = (time.perf_counter() - self._start) * 1000
        steps = max(run_context.original_args().cur_step_num - self._steps_before, 1)
        _report(f"epoch time: {milliseconds:.3f} ms, per step time: {milliseconds / steps:.3f} ms")
