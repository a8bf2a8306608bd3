"""The callback that ends a run when it is asked to."""

import json
import os
import signal
from pathlib import Path
from typing import Any, Self

from .._feeding import on_any_rank
from ..serialization import save_checkpoint
from ._base import Callback, RunContext


class OnRequestExit(Callback):
    """Ends the run after the step in which any rank gets the signal `sig`, or finds `{"GracefulExit": 1}` in
    `config_file`. A training then saves FILE_NAME_train.ckpt, with "epoch_num" and "step_num". No MindIR is saved.

    Every rank needs this callback.
    """

    def __init__(
        self,
        save_ckpt: bool = True,
        save_mindir: bool = True,
        file_name: str = "Net",
        directory: str | os.PathLike[str] = "./",
        config_file: str | os.PathLike[str] | None = None,
        sig: int = signal.SIGTERM,
    ) -> None:
        self._path = (
            Path(directory).expanduser().absolute() / f"{file_name}_train.ckpt" if save_ckpt else None
        )
        self._config_file, self._signal = config_file, sig
        self._is_requested = False
        self._handlers: list[Any] = []

    def __enter__(self) -> Self:
        self._handlers.append(signal.signal(self._signal, lambda *_: setattr(self, "_is_requested", True)))
        return self

    def __exit__(self, *error: Any) -> None:
        signal.signal(self._signal, self._handlers.pop())
        self._is_requested &= bool(self._handlers)

    def _file_asks(self) -> bool:
        try:
            return bool(
                self._config_file and json.loads(Path(self._config_file).read_bytes())["GracefulExit"] == 1
            )
        except (FileNotFoundError, KeyError, ValueError):  # It may be half written.
            return False

    def step_end(self, run_context: RunContext) -> None:
        self._is_requested = self._file_asks() or self._is_requested
        if self._is_requested:
            run_context.request_stop()

    def on_train_end(self, run_context: RunContext) -> None:
        run = run_context.original_args()
        if on_any_rank(self._is_requested) and self._path:
            counts = {"epoch_num": run.cur_epoch_num, "step_num": run.cur_step_num}
            save_checkpoint(run.train_network, self._path, append_dict=counts)
