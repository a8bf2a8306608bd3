"""The callback that writes summaries."""

import os
from contextlib import nullcontext
from typing import Any, Self

import numpy as np

from ..._keys import warn_of_no_effect
from ...engine.capture.trees import leaves
from ...ops._settings import at_least
from ...ops.function._operands import widened
from ..summary import SummaryRecord
from ._base import Callback, RunContext


class SummaryCollector(Callback):
    """Records the loss and the summary ops' values at step 1 and every `collect_freq` steps, and an evaluation's
    metrics, for TensorBoard."""

    def __init__(self, summary_dir: str | os.PathLike[str], collect_freq: int = 10, **settings: Any) -> None:
        for name in (name for name, setting in settings.items() if setting):
            warn_of_no_effect(f"SummaryCollector's '{name}'", ": add other values with a SummaryRecord")
        self._folder, self._period = summary_dir, at_least("collect_freq", collect_freq)
        self._step = 0
        self._records: list[SummaryRecord] = []
        """One for each run that has entered it: `fit` evaluates inside its training."""

    def __enter__(self) -> Self:
        self._records.append(SummaryRecord(self._folder))
        return self

    def __exit__(self, *error: Any) -> None:
        self._records.pop().close()

    def on_train_step_end(self, run_context: RunContext) -> None:
        run = run_context.original_args()
        self._step = run.cur_step_num
        if self._step == 1 or self._step % self._period == 0:
            self._write({"loss": np.mean(widened(leaves(run.net_outputs)[0]).asnumpy())})

    def on_eval_end(self, run_context: RunContext) -> None:
        metrics = run_context.original_args().get("metrics") or {}
        self._write({name: value for name, value in metrics.items() if np.size(value) == 1})

    def _write(self, scalars: dict[str, Any]) -> None:
        with SummaryRecord(self._folder) if not self._records else nullcontext(self._records[-1]) as record:
            for name, value in scalars.items():
                record.add_value("scalar", name, value)
            record.record(self._step)
