"""The folder of a training run. The ranks learn their job from it, and the command follows them through it."""

import itertools
import time
from pathlib import Path

import msgspec

from .errors import CommandError


class Metrics(msgspec.Struct, omit_defaults=True):
    """A line of metrics.jsonl. A loss that is not finite is written as null."""

    step: int
    loss: float | None
    step_seconds: float
    eval_loss: float | msgspec.UnsetType | None = msgspec.UNSET


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.toml"
        self.plan = path / "plan.txt"
        self.metrics = path / "metrics.jsonl"
        self.sample = path / "sample.txt"
        self.log = path / "ranks.log"
        self._metrics_read = 0

    @classmethod
    def create(cls, path: Path | None, name: str) -> "RunFolder":
        """Claim `path`, or a new folder under runs/. No file that exists is ever written to."""
        folder = cls(path or _new_folder(name))
        if folder.path.exists() and not folder.path.is_dir():
            raise CommandError(f"--out {folder.path} is a file. Give a folder.")
        for file in (folder.metrics, folder.config, folder.plan, folder.sample, folder.log):
            if file.exists():
                raise CommandError(
                    f"{folder.path} already holds {file.name}, which a run would overwrite. Give another --out."
                )
        folder.path.mkdir(parents=True, exist_ok=True)
        folder.metrics.touch(exist_ok=False)  # of two commands that got this far, one goes on
        return folder

    def write(self, file: Path, text: str) -> None:
        """The file appears whole, or not at all."""
        unfinished = file.with_name(f".{file.name}.part")
        unfinished.write_text(text, encoding="utf-8")
        unfinished.replace(file)

    def append_metrics(self, metrics: Metrics) -> None:
        with self.metrics.open("ab") as file:
            file.write(msgspec.json.encode(metrics) + b"\n")

    def new_metrics(self) -> list[Metrics]:
        """The lines that were completed since the last call."""
        with self.metrics.open("rb") as file:
            file.seek(self._metrics_read)
            lines = [line for line in file if line.endswith(b"\n")]
        self._metrics_read += sum(map(len, lines))
        return [msgspec.json.decode(line, type=Metrics) for line in lines]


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
