"""A run's checkpoints, in FOLDER/checkpoints/step-N: all that it takes to resume exactly.

The schedule follows from the optimizer's step count, and the position in the data from N. A 16-bit weight follows
from its float32 master, so that is saved in its place, and under its name.
"""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from ...common.parameter import Parameter
from ...common.stored import read_as
from ...common.tensor import Tensor
from ...train._random_state import random_state, restore_random_state
from ...train._storage import files, saving
from ...train._storage.finiteness import not_finite
from ...train.serialization import _named
from .run_folder import RunFolder


class CheckpointError(Exception):
    """A failed save or restore, raised on every rank alike, with a message for the user."""


def saved_steps(run: Path) -> dict[int, Path]:
    """The run's checkpoints, oldest first. Each is complete, since it gets its name last."""
    matches = {
        path: re.fullmatch(r"step-([1-9][0-9]*)", path.name) for path in (run / "checkpoints").glob("step-*")
    }
    return dict(sorted((int(match[1]), path) for path, match in matches.items() if match))


def newest(run: Path) -> tuple[int, Path] | None:
    return max(saved_steps(run).items(), default=None)


def best(run: RunFolder, steps: Collection[int]) -> int | None:
    """Which of these steps has the lowest held-out loss, and of equal ones the first. None if none has one."""
    measured = [(each.eval_loss, each.step) for each in run.history() if isinstance(each.eval_loss, float)]
    return min((each for each in measured if each[1] in steps), default=(0, None))[1]


class Checkpointer:
    """Saves and restores a run's checkpoints. Every rank has one, and makes the same calls."""

    def __init__(
        self,
        run: Path,
        parameters: Iterable[Parameter],
        keep: int,
        masters: Iterable[Parameter] = (),
        optional: Collection[str] = (),
        keeps_best: bool = False,
    ) -> None:
        """`keep` is the number of newest checkpoints to keep, or 0 for all. One may lack the `optional` names."""
        self._run, self._keep, self._optional = run, keep, optional
        self._keeps_best, self._folder = keeps_best, RunFolder(run)
        self._parameters = _named(list(parameters))
        self._rounded: dict[str, Parameter] = {}
        for master in masters:
            weight = master._kept_for
            assert weight is not None
            self._rounded[weight.name] = weight
            self._parameters[weight.name] = self._parameters.pop(master.name)
        self._team = saving.participants_for("looked through the run's checkpoints", {})
        self.step = 0
        """The last step that was saved or restored."""

    def restore(self) -> int:
        """Load the newest checkpoint, if there is one. Returns the number of steps that are done."""
        if steps := self._team.first(lambda: list(saved_steps(self._run))):
            try:
                self._load(self._path(steps[-1]))
            except (OSError, ValueError) as error:
                remedy = (
                    f" To go on from step {steps[-2]}, remove {self._path(steps[-1])}." if steps[1:] else ""
                )
                raise CheckpointError(
                    f"The run can't go on from step {steps[-1]}: {error}.{remedy}"
                ) from None
            self.step = steps[-1]
        return self.step

    def _load(self, path: Path) -> None:
        saved: dict[str, Any] = {name: self._parameters[name].value() for name in self._optional}
        saved |= saving.load(path)
        for name, own in self._parameters.items():
            if not isinstance(value := saved.get(name), Tensor) or value.shape != own.shape:
                raise ValueError(
                    f"{path} is of another model or optimizer: it has no '{name}' of shape {own.shape}"
                )
        for name, parameter in (*self._parameters.items(), *self._rounded.items()):
            parameter.set_data(read_as(saved[name], parameter.dtype))
        restore_random_state([], saved)

    def is_best(self, step: int) -> bool:
        """Whether this step's held-out loss, which is in the metrics, beats that of every checkpoint."""
        return self._team.first(lambda: best(self._folder, {step, *saved_steps(self._run)})) == step

    def save(self, step: int) -> None:
        """Save a checkpoint, unless a value isn't finite. Older ones are removed only once it is on the disk."""
        if step == self.step:
            return
        try:
            if names := not_finite(self._parameters, self._team):
                raise ValueError(f"'{min(names)}' is no longer finite, so no checkpoint was saved")
            saving.save(self._path(step), self._parameters | random_state([], self._team))
            self.step = step
            self._team.first(self._prune)
        except (OSError, ValueError) as error:
            last = f" The last good one is {self._path(self.step)}." if self.step else ""
            raise CheckpointError(f"At step {step}, {error}.{last}") from None

    def _path(self, step: int) -> Path:
        return self._run / "checkpoints" / f"step-{step}"

    def _prune(self) -> None:
        saved = saved_steps(self._run)
        spared = best(self._folder, saved) if self._keeps_best else None
        for step in list(saved)[: -self._keep]:
            if step != spared:
                files.remove(saved[step])
        for leftover in (self._run / "checkpoints").glob(".step-*.part"):  # of saves that were killed
            files.discard(leftover)
