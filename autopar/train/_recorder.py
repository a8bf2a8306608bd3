"""What a Model does around its callbacks, so that a run goes on from any checkpoint as if undisturbed."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ._feeding import on_any_rank
from ._position import Position
from ._reader import Reader
from .callback import Callback, ModelCheckpoint


class Recorder:
    """Gives each ModelCheckpoint the place of every rank, though in `data_parallel` only one rank may have it."""

    def __init__(self, callbacks: Sequence[Callback], dataset: Any) -> None:
        self._savers = [callback for callback in callbacks if isinstance(callback, ModelCheckpoint)]
        self._is_needed = on_any_rank(bool(self._savers))
        self.reader = Reader(dataset, with_checksums=self._is_needed)
        self._has_saved = False
        """Whether some rank has saved at this step."""
        self._callbacks: dict[str, Callback] = {}
        counts = Counter[str]()
        for callback in callbacks:
            counts[name := type(callback).__name__] += 1
            self._callbacks[f"{name}.{counts[name]}"] = callback

    def restore_callbacks(self, position: Position) -> None:
        for name, state in self.reader.nearest(position).callbacks.items():
            if name in self._callbacks:
                self._callbacks[name].load_state_dict(json.loads(state))

    def before(self, event: str, run: Any) -> None:
        if not self._is_needed:
            return
        if event == "step_begin":
            self._has_saved, run._readings = False, None
            for saver in self._savers:
                saver._forget_values()
        elif event == "step_end":
            self._has_saved = on_any_rank(any([saver._is_due(run) for saver in self._savers]))  # noqa: C419
            if self._has_saved:
                self._gather(run)
        elif event == "end":
            self._gather(run)
        elif event == "epoch_end" and run._is_cut_short:  # The run that goes on will end this epoch again.
            self._gather(run)
            for saver in self._savers:
                saver._save_last(run)

    def after(self, event: str, run: Any) -> None:
        """Save again if a later callback has changed something, such as the learning rate."""
        if self._has_saved and (event == "step_end" or (event == "epoch_end" and not run._is_cut_short)):
            self._gather(run)
            for saver in self._savers:
                saver._amend(run)

    def _gather(self, run: Any) -> None:
        states = {name: callback.state_dict() for name, callback in self._callbacks.items()}
        run._readings = self.reader.readings(
            {name: json.dumps(state, default=_plain) for name, state in states.items() if state}
        )


def _plain(item: Any) -> Any:
    if not hasattr(item, "tolist"):
        raise TypeError(
            f"a callback's state_dict holds numbers, strings, tensors, lists and dicts, but got {item!r}"
        )
    return item.tolist()
