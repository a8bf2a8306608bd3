"""Text as byte tokens: a part to train on, and a part that training never sees."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .errors import CommandError
from .job import Job

VOCABULARY = 256
IGNORED = -100
"""The label of a position that only fills a batch."""

_MAX_FILE_BYTES = 2**30
_MAX_HELD_OUT_BYTES = 2**16

Batch = tuple[np.ndarray, np.ndarray]


def python_manual() -> str:
    """CPython's help topics. They quote each other, so each paragraph is kept once, or it could be held out
    and trained on too."""
    from pydoc_data.topics import topics

    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    first_copies: dict[str, str] = {}
    for paragraph in paragraphs:
        first_copies.setdefault(" ".join(paragraph.split()), paragraph)
    return "\n\n".join(first_copies.values())


def _read(path: Path) -> str:
    if not path.is_file():
        raise CommandError(f"data.path: there is no file {path}")
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise CommandError(f"data.path: {path} is over 1 GiB, the most that a rank loads. Use a part of it.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise CommandError(f"data.path: {path}, line {line}, is not UTF-8 text. Save it as UTF-8.") from None


class TextData:
    def __init__(self, job: Job) -> None:
        self._rows, self._context, self._seed = job.train.batch, job.model.context, job.train.seed
        text = _read(Path(job.data.path)) if job.data.path else python_manual()
        tokens = np.frombuffer(text.encode(), np.uint8)
        kept = len(tokens) - min(math.ceil(len(tokens) * job.data.held_out), _MAX_HELD_OUT_BYTES)
        self.training, self.held_out = tokens[:kept], tokens[kept:]
        if len(self.training) <= self._context or len(self.held_out) < 2:
            raise CommandError(
                f"data.path: {job.data.path or 'the built-in text'} is too short. Its {len(tokens)} bytes leave "
                f"{len(self.training)} to train on and {len(self.held_out)} to hold out, but model.context = "
                f"{self._context} needs {self._context + 1} and 2."
            )

    def training_batch(self, step: int) -> Batch:
        """Inputs and labels. They depend on the seed and the step alone, so every rank draws the same."""
        random = np.random.default_rng([self._seed, step])
        starts = random.integers(len(self.training) - self._context, size=(self._rows, 1))
        windows = self.training[starts + np.arange(self._context + 1)].astype(np.int32)
        return windows[:, :-1], windows[:, 1:]

    def held_out_batches(self) -> Iterator[Batch]:
        """Batches of the training shape, in which each held-out byte after the first is a label once."""
        tokens, shape = self.held_out.astype(np.int32), (-1, self._rows, self._context)
        filling = (0, -(len(tokens) - 1) % (self._rows * self._context))
        inputs, labels = np.pad(tokens[:-1], filling), np.pad(tokens[1:], filling, constant_values=IGNORED)
        return zip(inputs.reshape(shape), labels.reshape(shape), strict=True)
