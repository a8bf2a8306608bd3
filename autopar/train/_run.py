"""The steps of an epoch, and the calls of the callbacks around them."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from .. import context, nn
from ._feeding import on_any_rank
from ._reader import Batches
from ._recorder import Recorder
from .callback import Callback, RunContext


class EvalOnly(Callback):
    """A callback's `on_eval_...` methods, and no others."""

    def __init__(self, callback: Callback) -> None:
        vars(self).update(
            {name: getattr(callback, name) for name in dir(callback) if name.startswith("on_eval_")}
        )


class Run:
    """One call of `train` or `eval`."""

    def __init__(
        self, network: nn.Cell, callbacks: list[Callback], state: dict[str, Any], recorder: Recorder | None
    ) -> None:
        self.network, self.callbacks, self.state, self.recorder = network, callbacks, state, recorder
        self.context = RunContext(state)
        self.is_training = state["mode"] == "train"
        self.cells = [cell for _, cell in network.cells_and_names()]

    def notify(self, event: str) -> None:
        if self.recorder:
            self.recorder.before(event, self.state)
        for callback in self.callbacks:
            getattr(callback, f"on_{self.state['mode']}_{event}", getattr(callback, event))(self.context)
        if self.recorder:
            self.recorder.after(event, self.state)

    def should_stop(self) -> bool:
        stop = self.context.get_stop_requested()
        # Replicas evaluate each on its own, and perhaps only one of them does.
        if on_any_rank(stop) if self.is_training or context._tensors_are_global() else stop:
            self.context.request_stop()
        return self.context.get_stop_requested()

    def epoch(self, number: int, take_outputs: Callable[[Any], None], taken: int, remaining: Batches) -> None:
        """Take a step for each remaining batch of an epoch, in which `taken` steps already are."""
        state = self.state
        state.update(cur_epoch_num=number, step_in_epoch=taken)
        self.notify("epoch_begin")
        with closing(remaining):
            for step, batch in enumerate(remaining, taken + 1):
                state["cur_step_num"] += 1
                state.update(step_in_epoch=step, train_dataset_element=batch)
                self.notify("step_begin")
                if any(cell.training != self.is_training for cell in self.cells):  # a callback may evaluate
                    self.network.set_train(self.is_training)
                state["net_outputs"] = self.network(*batch)
                take_outputs(state["net_outputs"])
                self.notify("step_end")
                if self.should_stop():
                    state["_is_cut_short"] = self.is_training and on_any_rank(
                        not 0 <= state["batch_num"] <= step
                    )
                    break
        if not state["step_in_epoch"]:
            raise ValueError(f"the dataset gave no batches in epoch {number}")
