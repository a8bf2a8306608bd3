"""The callback that saves checkpoints."""

import itertools
import os
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..._keys import warn_of_no_effect
from ...engine.capture.state import peek
from ...engine.ir.graph import Value
from ...nn import Cell
from ...ops._settings import at_least
from .. import _position
from .._random_state import random_state
from .._storage import files, saving
from .._storage.finiteness import not_finite
from ..serialization import _cells, _check_options, _path_in, save_checkpoint
from ._base import Callback, RunContext, _step_in_epoch


@dataclass
class CheckpointConfig:
    """When `ModelCheckpoint` saves, what, and how many it keeps. Steps come before seconds, and a count to keep
    before minutes: set the first to 0 or None to use the second.

    `append_info` lists "epoch_num", "step_num", "random_op", and dicts of other things to save; in a dict,
    the first two are counts to start from. Rank 0 gathers each ".ckpt" file, a tensor at a time; with
    `format="sharded"` each checkpoint is a folder, and nothing is gathered.
    """

    save_checkpoint_steps: int | None = 1
    save_checkpoint_seconds: int | None = 0
    keep_checkpoint_max: int | None = 5
    keep_checkpoint_per_n_minutes: int | None = 0
    integrated_save: bool = True
    async_save: bool = False
    saved_network: Cell | None = None
    append_info: Sequence[str | Mapping[str, Any]] | None = None
    enc_key: bytes | None = None
    enc_mode: str = "AES-GCM"
    exception_save: bool = False
    crc_check: bool = False
    remove_redundancy: bool = False
    format: str = "ckpt"

    def __post_init__(self) -> None:
        for name in list(vars(self))[:4]:
            at_least(name, getattr(self, name) or 0, 0)
        if not (self.save_checkpoint_steps or self.save_checkpoint_seconds):
            raise ValueError("give either 'save_checkpoint_steps' or 'save_checkpoint_seconds'")
        for item in self.append_info or ():
            if not isinstance(item, Mapping) and item not in ("epoch_num", "step_num", "random_op"):
                raise ValueError(
                    f"'append_info' holds 'epoch_num', 'step_num', 'random_op' and dicts: {item!r}"
                )
        _check_options(
            _path_in(self.format, Path("any")), self.integrated_save, self.async_save, self.enc_key
        )
        if self.exception_save:
            raise NotImplementedError(
                "autopar saves nothing after an error, which may leave a step half done. "
                "Leave out 'exception_save', and set 'save_checkpoint_steps'."
            )
        if self.remove_redundancy:
            warn_of_no_effect("remove_redundancy", ": a checkpoint holds each value once")


class ModelCheckpoint(Callback):
    """Saves the network and its optimizer as PREFIX-EPOCH_STEP, as `config` says and after the last step.

    If the directory has checkpoints of this prefix already, they stay, and the new ones take PREFIX_1.
    Each holds the random state and the place in the data, for `Model.train`'s `initial_epoch`.
    Values that are no longer finite end the run, and aren't saved.
    """

    def __init__(
        self,
        prefix: str = "CKP",
        directory: str | os.PathLike[str] | None = None,
        config: CheckpointConfig | None = None,
    ) -> None:
        if not isinstance(prefix, str) or "/" in prefix:
            raise ValueError(f"'prefix' should be a string without '/', but got {prefix!r}")
        if not isinstance(config, CheckpointConfig | None):
            raise TypeError(f"'config' should be a CheckpointConfig, but got {type(config).__name__}")
        self._prefix, self._config = prefix, config or CheckpointConfig()
        self._directory = Path(directory or "").expanduser().absolute()
        self._kept: dict[Path, float] = {}
        """With the time at which each was saved."""
        self._were_not_finite: set[str] | None = None
        """In the last checkpoint, as a mask of -inf is."""
        self._saved: tuple[list[Value], Any] | None = None
        """The Parameters' values and the other state, if they were saved at this step."""
        self.latest_ckpt_file_name = ""

    def begin(self, run_context: RunContext) -> None:
        if (run := run_context.original_args()).get("mode") == "eval":
            return
        self._network = self._config.saved_network or run.train_network
        self._team = saving.participants_for(
            "chose whether to save a checkpoint", self._network.parameters_dict()
        )
        self._saved_step, self._saved_at = run.get("cur_step_num", 0), time.monotonic()
        taken = set(itertools.chain(*self._team.each(self._suffixes_taken)))
        suffixes = (f"_{number}" if number else "" for number in itertools.count())
        self._prefix += next(suffix for suffix in suffixes if suffix not in taken)

    def _suffixes_taken(self) -> list[str]:
        """What earlier runs added to the prefix. Each rank may have a prefix and a directory of its own."""
        pattern = re.compile(re.escape(self._prefix) + r"(|_\d+)-\d+_\d+(\.\w+)?")
        others = (path.name for path in self._directory.glob("*") if path not in self._kept)
        return [match[1] for match in map(pattern.fullmatch, others) if match]

    def step_end(self, run_context: RunContext) -> None:
        run = run_context.original_args()
        # A Model has asked `_is_due` already, and gathered the readings only if it was.
        if run.get("mode") != "eval" and run.get("_readings", ()) is not None and self._is_due(run):
            self._save(run)

    def end(self, run_context: RunContext) -> None:
        if (run := run_context.original_args()).get("mode") != "eval":
            self._save_last(run)

    def _is_due(self, run: Any) -> bool:
        config = self._config
        if config.save_checkpoint_steps:
            return run.cur_step_num - self._saved_step >= config.save_checkpoint_steps
        return self._team.first(  # by one clock
            lambda: time.monotonic() - self._saved_at >= (config.save_checkpoint_seconds or 0)
        )

    def _save_last(self, run: Any) -> None:
        if run.cur_step_num > self._saved_step:
            self._save(run)

    def _amend(self, run: Any) -> None:
        if self._saved and any(self._team.all_gather_object(self._saved != self._state(run))):
            self._save(run)

    def _forget_values(self) -> None:
        self._saved = None

    def _state(self, run: Any) -> tuple[list[Value], Any]:
        """All that a callback can change. A write gives a Parameter a new Value."""
        others = [(reading.generators, reading.callbacks) for reading in run._readings]
        return list(map(peek, self._network.get_parameters())), (self._position_of(run).random_keys, others)

    def _save(self, run: Any) -> None:
        config = self._config
        notes: dict[str, Any] = {}
        counts = {"epoch_num": run.cur_epoch_num, "step_num": run.cur_step_num}
        for item in config.append_info or ():
            notes.update(item if isinstance(item, Mapping) else {item: 0})
        notes |= {name: notes[name] + count for name, count in counts.items() if name in notes}
        name = f"{self._prefix}-{run.cur_epoch_num}_{_step_in_epoch(run)}"
        path = self._directory / (name + saving.SUFFIXES[config.format])
        self._require_finite(path)
        notes[_position.KEY] = self._position_of(run).as_tensor()
        save_checkpoint(self._network, path, append_dict=notes, format=config.format)
        self._saved_step, self._saved_at = run.cur_step_num, time.monotonic()
        self._saved = self._state(run) if "_readings" in run else None
        self._kept.pop(path, None)
        self._kept[path], self.latest_ckpt_file_name = self._saved_at, str(path)
        for place in self._team.first(self._outdated)[::-1]:
            del self._kept[outdated := list(self._kept)[place]]
            files.remove(outdated)

    def _position_of(self, run: Any) -> _position.Position:
        keys = {
            name: int(key.item()) for name, key in random_state(_cells(self._network), self._team).items()
        }
        readings = run.get("_readings", [])
        return _position.Position(
            _position.VERSION, run.cur_epoch_num, _step_in_epoch(run), run.cur_step_num, keys, readings
        )

    def _require_finite(self, path: Path) -> None:
        parameters = self._network.parameters_dict()
        names, excused = not_finite(parameters, self._team), self._were_not_finite
        if excused is None:
            excused = {name for name in names if not parameters[name].requires_grad}
        if spoiled := names - excused:
            last = f" The last good checkpoint is {self.latest_ckpt_file_name}." * bool(self._kept)
            raise ValueError(
                f"'{min(spoiled)}' is no longer finite, so {path} was not saved, and the run ends.{last} "
                "Check the data, or try a lower learning rate."
            )
        self._were_not_finite = names

    def _outdated(self) -> list[int]:
        """Places among the kept ones."""
        times, config = list(self._kept.values()), self._config
        if config.keep_checkpoint_max:
            return list(range(len(times) - config.keep_checkpoint_max))
        is_close = len(times) > 2 and times[-2] - times[-3] < 60 * (config.keep_checkpoint_per_n_minutes or 0)
        return [len(times) - 2] if is_close else []
