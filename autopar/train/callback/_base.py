"""What a callback is, and what it is told."""

from collections.abc import Callable
from typing import Any, Self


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

    def state_dict(self) -> dict[str, Any]:
        """What `ModelCheckpoint` saves of it, such as the best loss so far. Tensors become numbers and lists."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called after `begin`, in a run that goes on from a checkpoint. By default it sets attributes."""
        vars(self).update(state)


class LambdaCallback(Callback):
    """A callback of functions of the RunContext, each given by its method's name: `on_train_epoch_end=...`."""

    _NAMES = tuple(
        f"on_{mode}_{part}{end}"
        for mode in ("train", "eval")
        for part in ("epoch_", "step_", "")
        for end in ("begin", "end")
    )

    def __init__(
        self, *in_order: Callable[[RunContext], Any] | None, **by_name: Callable[[RunContext], Any] | None
    ) -> None:
        if unknown := by_name.keys() - set(self._NAMES[len(in_order) :]):
            raise TypeError(f"LambdaCallback takes each of {self._NAMES} once, but got {sorted(unknown)}")
        given = dict(zip(self._NAMES, in_order, strict=False)) | by_name
        vars(self).update({name: function for name, function in given.items() if function})


def _step_in_epoch(run: Any) -> int:
    """A Model counts it, since ranks may differ in `batch_num`. A user's own loop gives only the latter."""
    return run.get("step_in_epoch") or (run.cur_step_num - 1) % max(run.batch_num, 1) + 1
