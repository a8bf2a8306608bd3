"""The data loader: a run's token file as fixed-shape batches, split into training and held-out parts."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ..config import JobConfig
from ..errors import CommandError
from .corpus import PADDING, has_examples, token_arrays
from .tokenizer import Tokenizer

IGNORED = -100
"""The label of a position that the loss doesn't count."""

Batch = tuple[np.ndarray, np.ndarray]


def _stored_type(job: JobConfig) -> np.dtype:
    return np.dtype("<i4" if job.model.pretrained else "<i2")


def token_bytes(job: JobConfig, tokenizer: Tokenizer) -> Iterator[bytes]:
    return (tokens.astype(_stored_type(job)).tobytes() for tokens in token_arrays(job, tokenizer))


def batch_bytes(job: JobConfig) -> int:
    """The memory that each rank needs to make a batch: four arrays of int32 at once."""
    return 16 * job.train.batch * (job.model.context + 1)


def shuffled(index: int, count: int, *seeds: int) -> int:
    """The image of `index` under a random permutation of `range(count)`: a Feistel network with cycle walking."""
    bits = (count.bit_length() + 1) // 2
    while True:
        left, right = divmod(index, 1 << bits)
        for round_number in range(6):
            digest = hashlib.blake2b(repr((*seeds, round_number, right)).encode(), digest_size=8).digest()
            left, right = right, left ^ int.from_bytes(digest) % (1 << bits)
        if (index := left << bits | right) < count:
            return index


class TextData:
    def __init__(self, job: JobConfig, file: Path) -> None:
        self._job, self._file, self._type = job, file, _stored_type(job)
        context, data = job.model.context, job.data
        total = file.stat().st_size // self._type.itemsize
        granule = context + 1 if has_examples(job) else 1
        held = (
            min(math.ceil(total // granule * data.held_out), max(1, data.held_out_tokens // granule))
            * granule
        )
        self.training, self.held_out = range(total - held), range(total - held, total)
        # Rows of a running text overlap by a token, which is a label in one and an input in the next.
        self._stride = max(granule, context)
        self._starts = self.training[: -context : self._stride]
        if not self._starts or held < 2:
            found = (
                "It takes a row to train on and one to hold out, and its examples fill "
                f"{total // granule} of model.context = {context}."
                + " With data.pack=false, each has its own."
                * (data.pack and total > 0)
                if has_examples(job)
                else f"Its {total} tokens leave {total - held} to train on and {held} to hold out, but "
                f"model.context = {context} needs {context + 1} and 2."
            )
            raise CommandError(f"data.path: {data.path or 'the built-in text'} is too short. {found}")

    def describe(self, unit: str) -> str:
        train = self._job.train
        if has_examples(self._job):
            sizes = (
                f"{len(self._starts):,} rows of examples, and {len(self.held_out) // self._stride:,} held out"
            )
        else:
            sizes = f"{len(self.training):,} {unit}s, and {len(self.held_out):,} held out"
        rows = train.steps * train.batch
        if (passes := rows / len(self._starts)) < 0.1:
            return f"{sizes}. The job trains on {rows:,} of {len(self._starts):,} rows."
        return f"{sizes}. The job makes {passes:,.2f} passes over them."

    def _batch(self, starts: Iterable[int], rows: int, end: int) -> Batch:
        tokens = np.full((rows, self._job.model.context + 1), PADDING, np.int32)
        with self._file.open("rb") as file:
            for row, start in zip(tokens, starts, strict=False):
                file.seek(start * self._type.itemsize)
                count = min(len(row), end - start)
                row[:count] = np.frombuffer(file.read(count * self._type.itemsize), self._type)
        inputs, labels = tokens[:, :-1], tokens[:, 1:]
        return np.where(inputs < 0, ~inputs, inputs), np.where(labels < 0, IGNORED, labels)

    def training_batch(self, step: int) -> Batch:
        """A step's inputs and labels.

        They depend only on the seed and the step, so any ranks can resume at any step.
        """
        job, count = self._job, len(self._starts)
        rows, seed = job.train.batch, job.train.seed
        if job.model.pretrained or has_examples(job):  # epochs: sampling without replacement
            positions = (divmod(drawn, count) for drawn in range((step - 1) * rows, step * rows))
            starts = [self._starts[shuffled(index, count, seed, epoch)] for epoch, index in positions]
        else:  # a new model takes many epochs, and learns more if the rows start anywhere
            random = np.random.default_rng([seed, step])
            starts = random.integers(len(self.training) - job.model.context, size=rows).tolist()
        return self._batch(starts, rows, self.training.stop)

    def held_out_batches(self) -> Iterator[Batch]:
        """The held-out micro-batches. Each held-out token that counts, except the first, is a label once."""
        starts, rows = self.held_out[: -1 : self._stride], self._job.train.batch // self._job.train.accumulate
        for first in range(0, len(starts), rows):
            yield self._batch(starts[first : first + rows], rows, self.held_out.stop)
