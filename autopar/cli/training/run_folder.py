"""The folder of a training run. The ranks read their job from it, and the command reads their progress."""

import contextlib
import datetime
import fcntl
import itertools
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from ...engine.util.atomic_write import write_atomically
from ..config import JobConfig
from ..data.corpus import has_examples
from ..data.sampling import Draw
from ..data.token_file import index_of, read_index
from ..data.tokenizer import Bytes, Subwords, Tokenizer
from ..errors import CommandError

Measured = float | msgspec.UnsetType | None


class Metrics(msgspec.Struct, omit_defaults=True):
    """A line of metrics.jsonl. A number that is not finite is written as null."""

    step: int
    loss: float | None
    step_seconds: float
    learning_rate: Measured = msgspec.UNSET
    gradient_norm: Measured = msgspec.UNSET
    tokens_per_second: Measured = msgspec.UNSET
    mfu: Measured = msgspec.UNSET
    balancing_loss: Measured = msgspec.UNSET
    reward_margin: Measured = msgspec.UNSET
    reward_accuracy: Measured = msgspec.UNSET
    eval_loss: Measured = msgspec.UNSET
    eval_reward_margin: Measured = msgspec.UNSET
    eval_reward_accuracy: Measured = msgspec.UNSET
    eval_loss_before: Measured = msgspec.UNSET
    skipped: bool = False
    """Whether float16 overflowed, so that the step only lowered the loss scale."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.toml"
        self.device = path / "device.txt"
        self.plan = path / "plan.txt"
        self.verified = path / "verify.txt"
        self.metrics = path / "metrics.jsonl"
        self.curve = path / "loss.svg"
        self.sample = path / "sample.txt"
        self.draw = path / "sample.json"
        self.log = path / "ranks.log"
        self.tokens = path / "tokens.bin"
        self.token_index = index_of(self.tokens)
        self.inputs = path / "inputs.json"
        self.pretrained = path / "pretrained"
        self.checkpoints = path / "checkpoints"
        self.tensorboard = path / "tensorboard"
        self._history: list[Metrics] = []
        self._inode = self._metrics_read = 0

    def _contents(self) -> list[Path]:
        return [file for file in vars(self).values() if isinstance(file, Path) and file is not self.path]

    @classmethod
    @contextlib.contextmanager
    def create(cls, path: Path | None, name: str) -> Iterator["RunFolder"]:
        """Claim `path`, or a new folder under runs/, to set a run up in. If that fails, nothing is left of it.

        No file that exists is ever written to.
        """
        wanted = path or Path("runs", name)
        made = [each for each in (wanted, *wanted.parents) if not each.exists()]
        folder = cls(path or _new_folder(name))
        if folder.path.exists() and not folder.path.is_dir():
            raise CommandError(f"--out {folder.path} is a file. Give a folder.")
        for file in folder._contents():
            if file.exists():
                raise CommandError(
                    f"{folder.path} already holds {file.name}, which a run would overwrite. "
                    "Give another --out, or --resume to go on with that run."
                )
        folder.path.mkdir(parents=True, exist_ok=True)
        folder.metrics.touch(exist_ok=False)  # of two commands that got this far, one goes on
        try:
            yield folder
        except BaseException:
            for file in folder._contents():
                shutil.rmtree(file) if file.is_dir() else file.unlink(missing_ok=True)
            for each in made if path else [folder.path, *made]:
                with contextlib.suppress(OSError):  # another run may be there by now
                    each.rmdir()
            raise

    def locked_log(self) -> BinaryIO:
        """The log, open for appending. While it is open, no other command can resume this run."""
        log = self.log.open("ab")
        # Some clusters' file systems have no locks.
        with contextlib.suppress(OSError):
            try:
                fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.close()
                raise CommandError(f"the run in {self.path} is still going. Stop it first.") from None
        return log

    def tokenizer(self, job: JobConfig, now: datetime.datetime | None = None) -> Tokenizer:
        """A chat template's date is by default that on which the run began."""
        if not job.model.pretrained:
            return Bytes(has_examples(job))
        now = now or (read_index(self.tokens).began if self.token_index.exists() else None)
        return Subwords(self.pretrained, now, as_saved=job.data.tokenizer == "json")

    def write(self, file: Path, content: str | Iterable[bytes]) -> None:
        """Write a file atomically."""
        draft = file.with_name(f".{file.name}.part")
        draft.unlink(missing_ok=True)  # left by a killed process
        write_atomically(file, [content.encode()] if isinstance(content, str) else content, draft=draft)

    def write_draw(self, draw: Draw) -> None:
        self.write(self.draw, [msgspec.json.encode(draw)])

    def read_draw(self) -> Draw:
        return msgspec.json.decode(self.draw.read_bytes(), type=Draw)

    def append_metrics(self, metrics: Metrics) -> None:
        with self.metrics.open("ab") as file:
            file.write(msgspec.json.encode(metrics) + b"\n")

    def truncate_metrics(self, steps: int) -> None:
        """Drop the lines of the steps after these, which are about to be taken again."""
        kept = [metrics for metrics in self.history() if metrics.step <= steps]
        self.write(self.metrics, (msgspec.json.encode(metrics) + b"\n" for metrics in kept))

    def history(self) -> list[Metrics]:
        """The complete lines of metrics.jsonl. Only the new ones are read."""
        with self.metrics.open("rb") as file:
            if (inode := os.fstat(file.fileno()).st_ino) != self._inode:  # it was rewritten
                self._history, self._inode, self._metrics_read = [], inode, 0
            file.seek(self._metrics_read)
            lines = [line for line in file if line.endswith(b"\n")]
        self._metrics_read += sum(map(len, lines))
        for line in lines:
            with contextlib.suppress(msgspec.DecodeError):  # a host that went down may have left half of one
                self._history.append(msgspec.json.decode(line, type=Metrics))
        return self._history


def _new_folder(name: str) -> Path:
    first = f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    path, copies = Path(first), itertools.count(2)
    path.parent.mkdir(exist_ok=True)
    while True:
        try:
            path.mkdir()
        except FileExistsError:
            path = Path(f"{first}-{next(copies)}")
        else:
            return path
