"""Callbacks that act when a metric has stopped improving."""

import math
from typing import Any

from ...common.parameter import Parameter
from ...common.tensor import Tensor
from ...ops._settings import at_least
from .._feeding import from_all_ranks
from ._base import Callback, RunContext
from ._monitors import _report, mean_loss
from ._rates import fixed_rate

_MINIMIZED = ("loss", "eval_loss", "mae", "mse", "perplexity")


class _Plateau(Callback):
    """Follows a metric of `Model.fit`, or with "loss" that of an epoch's last step, averaged over the ranks."""

    _SAVED: tuple[str, ...] = ("best", "wait")

    def __init__(self, monitor: str, min_delta: float, patience: int, verbose: bool, mode: str) -> None:
        if mode not in ("auto", "min", "max"):
            raise ValueError(f"'mode' should be 'auto', 'min' or 'max', but got {mode!r}")
        self.monitor, self.min_delta, self.verbose, self.mode = monitor, abs(min_delta), verbose, mode
        self.patience = at_least("patience", patience, 0)
        self._sign = 1 if mode == "min" or (mode == "auto" and monitor in _MINIMIZED) else -1
        self.best, self.wait = self._sign * math.inf, 0

    def on_train_begin(self, run_context: RunContext) -> None:
        self.best, self.wait = self._sign * math.inf, 0

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._SAVED}

    def _beats(self, value: float, other: float) -> bool:
        return self._sign * (other - value) > self.min_delta

    def _measured(self, run: Any) -> float | None:
        """The metric, or None after an epoch without an evaluation."""
        results = {"loss": mean_loss(run)} if self.monitor == "loss" else run.get("eval_results")
        if results is None or (results and self.monitor not in results):
            raise ValueError(
                f"'monitor' is {self.monitor!r}, but there is only {['loss', *(results or ())]}. "
                "Metrics come from Model.fit, under the names that the Model was given."
            )
        values = from_all_ranks(float(results[self.monitor]) if results else None)
        known = [value for value in values if value is not None]
        return math.fsum(known) / len(known) if known else None


class EarlyStopping(_Plateau):
    """Ends the run after `patience` epochs in which `monitor` beat neither its best nor `baseline`."""

    def __init__(
        self,
        monitor: str = "eval_loss",
        min_delta: float = 0,
        patience: int = 0,
        verbose: bool = False,
        mode: str = "auto",
        baseline: float | None = None,
        restore_best_weights: bool = False,
    ) -> None:
        super().__init__(monitor, min_delta, patience, verbose, mode)
        self.baseline, self.restore_best_weights, self.stopped_epoch = baseline, restore_best_weights, 0
        self._best_values: list[tuple[Parameter, Tensor]] = []

    def on_train_begin(self, run_context: RunContext) -> None:
        super().on_train_begin(run_context)
        self.stopped_epoch, self._best_values = 0, []

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.restore_best_weights and math.isfinite(state["best"]):
            raise ValueError(
                "EarlyStopping's best weights are in no checkpoint, so this run can't go on with "
                "restore_best_weights=True. Turn it off, and load the best epoch's checkpoint afterwards."
            )
        super().load_state_dict(state)

    def on_train_epoch_end(self, run_context: RunContext) -> None:
        if (value := self._measured(run := run_context.original_args())) is None:
            return
        self.wait += 1
        if self._beats(value, self.best):
            self.best = value
            if self.restore_best_weights:
                self._best_values = [(each, each.value()) for each in run.train_network.get_parameters()]
            if self.baseline is None or self._beats(value, self.baseline):
                self.wait = 0
        if self.wait >= max(self.patience, 1):
            self.stopped_epoch = run.cur_epoch_num
            run_context.request_stop()
            for parameter, best in self._best_values:
                parameter.set_data(best)
            if self.verbose:
                _report(f"Epoch {self.stopped_epoch:05d}: early stopping")


class ReduceLROnPlateau(_Plateau):
    """Multiplies the learning rate by `factor` after `patience` epochs in which `monitor` didn't improve."""

    _SAVED = (*_Plateau._SAVED, "cooldown_counter")

    def __init__(
        self,
        monitor: str = "eval_loss",
        factor: float = 0.1,
        patience: int = 10,
        verbose: bool = False,
        mode: str = "auto",
        min_delta: float = 1e-4,
        cooldown: int = 0,
        min_lr: float = 0,
    ) -> None:
        super().__init__(monitor, min_delta, patience, verbose, mode)
        if not 0 < factor < 1:
            raise ValueError(f"'factor' should be between 0 and 1, but got {factor}")
        self.factor, self.min_lr = factor, min_lr
        self.cooldown, self.cooldown_counter = at_least("cooldown", cooldown, 0), 0

    def on_train_begin(self, run_context: RunContext) -> None:
        super().on_train_begin(run_context)
        self.cooldown_counter = 0

    def on_train_epoch_end(self, run_context: RunContext) -> None:
        if (value := self._measured(run := run_context.original_args())) is None:
            return
        rate = fixed_rate(run, self)
        self.cooldown_counter = max(self.cooldown_counter - 1, 0)
        if self._beats(value, self.best):
            self.best, self.wait = value, 0
        elif not self.cooldown_counter:
            self.wait += 1
            if self.wait >= self.patience:
                self.wait, self.cooldown_counter = 0, self.cooldown
                if rate.item() > self.min_lr:
                    rate.set_data(Tensor(max(rate.item() * self.factor, self.min_lr), rate.dtype))
                    if self.verbose:
                        _report(f"Epoch {run.cur_epoch_num:05d}: the learning rate is now {rate.item():g}")
