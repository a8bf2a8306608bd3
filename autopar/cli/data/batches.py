"""The data loader: a run's token file as fixed-shape batches, split into training and held-out parts."""

import bisect
import hashlib
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from ..config import JobConfig, paths_in
from ..errors import CommandError
from .corpus import BEGINS, PADDING, Corpus, has_examples, has_preferences, has_segments
from .files import evaluation_files
from .token_file import read_index, stored_type
from .tokenizer import Tokenizer

IGNORED = -100
"""The label of a position that the loss doesn't count."""
_POLL_SECONDS = 0.1
_LONGEST_SHOWN = 400

Batch = tuple[np.ndarray, ...]
"""Inputs and labels, and if the job `has_segments`, the number of each input's example in its row.

Each is [rows, context], or with preferences [pairs, 2, context], the chosen one first.
"""


class NoMoreData(CommandError):
    """The tokenizing of streamed data has failed before the rows that a step needs."""


def batch_bytes(job: JobConfig) -> int:
    """The memory that each rank needs to make a batch: five arrays of int32 at once."""
    return 20 * job.train.batch * _row_length(job)


def _row_length(job: JobConfig) -> int:
    return (job.model.context + 1) * (1 + has_preferences(job))


def _stride(job: JobConfig) -> int:
    """Rows of a running text overlap by a token, which is a label in one and an input in the next."""
    return _row_length(job) if has_examples(job) else job.model.context


def _batch_of(job: JobConfig, rows: Iterable[np.ndarray], count: int) -> Batch:
    tokens: np.ndarray = np.full((count, _row_length(job)), PADDING, np.int32)
    for padded, row in zip(tokens, rows, strict=False):
        padded[: len(row)] = row
    tokens = tokens.reshape(count, 2, -1) if has_preferences(job) else tokens
    inputs, labels = np.maximum(tokens, ~tokens)[..., :-1], tokens[..., 1:]
    batch = inputs & ~BEGINS, np.where(labels < 0, IGNORED, labels)
    return (*batch, np.cumsum(inputs >= BEGINS, -1, np.int32)) if has_segments(job) else batch


def _micro_batches(job: JobConfig, rows: Iterator[np.ndarray]) -> Iterator[Batch]:
    batch, accumulate = job.train.batch, job.train.accumulate
    count = min(batch, job.parallel.ranks) if accumulate == "auto" else batch // accumulate
    while group := list(itertools.islice(rows, count)):
        yield _batch_of(job, group, count)


def evaluation_batches(
    job: JobConfig, tokenizer: Tokenizer, say: Callable[[str], None] = print
) -> Iterator[Batch]:
    """The micro-batches of all of `data.eval_path`, straight from its files."""
    corpus = Corpus(job, tokenizer, say, "data.eval_path")

    def rows() -> Iterator[np.ndarray]:
        rest = np.empty(0, np.int32)
        for tokens in corpus.tokens(corpus.records(evaluation_files(job.data))):
            rest = np.concatenate([rest, tokens])
            while len(rest) >= _row_length(job):
                yield rest[: _row_length(job)]
                rest = rest[_stride(job) :]
        if len(rest) > 1:
            yield rest

    yield from _micro_batches(job, rows())
    corpus.report()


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
    """The batches of a token file. If that is still being written, a batch waits for its rows."""

    def __init__(self, job: JobConfig, file: Path) -> None:
        self._job, self._file, self._type = job, file, stored_type(job)
        self._index, data = read_index(file), job.data
        evaluation, first = self._parts()[:2]
        granule = _row_length(job) if has_examples(job) else 1
        held = min(math.ceil(len(first) // granule * data.held_out), max(1, data.held_out_tokens // granule))
        held = 0 if data.eval_path else held * granule
        self.training = first[: len(first) - held]
        self.held_out = evaluation if data.eval_path else first[len(first) - held :]
        self.has_held_out = bool(data.eval_path or data.held_out)
        self._count_rows()
        if data.eval_path and len(self.held_out) < 2:
            raise CommandError(f"data.eval_path: {', '.join(paths_in(data.eval_path))} has nothing to score")
        if not self._starts[0] or (self.has_held_out and len(self.held_out) < 2):
            raise self._too_short(len(first), held)

    def _parts(self) -> list[range]:
        ends = [0, *(part.end // self._type.itemsize for part in self._index.parts)]
        return list(itertools.starmap(range, itertools.pairwise(ends)))

    def _count_rows(self) -> None:
        parts = [self.training, *self._parts()[2:]]
        self._starts = [part[: -self._job.model.context : _stride(self._job)] for part in parts]
        self._rows_before = [0, *itertools.accumulate(map(len, self._starts))]
        self.rows = self._rows_before[-1]
        """The rows to train on, so far as they are tokenized."""

    def _too_short(self, total: int, held: int) -> CommandError:
        job, context = self._job, self._job.model.context
        if not has_examples(job):
            found = (
                f"Its {total} tokens leave {total - held} to train on and {held} to hold out, but "
                f"model.context = {context} needs {context + 1}{' and 2' * self.has_held_out}."
            )
        elif not total:
            found = "It has no example with anything to learn."
        else:
            found = (
                f"It takes a row to train on and one to hold out, and its examples fill {total // _stride(job)} of "
                f"model.context = {context}. With data.held_out=0, none is held out."
                + " With data.pack=false, each has its own."
                * job.data.pack
            )
        name = ", ".join(paths_in(job.data.path)) or "the built-in text"
        return CommandError(f"data.path: {name} is too short. {found}")

    def steps_for(self, epochs: float) -> int:
        """The steps that make this many passes over the data, all of which is tokenized."""
        return max(1, math.ceil(round(epochs * self.rows / self._job.train.batch, 9)))

    def describe(self, unit: str) -> str:
        job, rows = self._job, self._job.train.steps * self._job.train.batch
        if has_examples(job):
            kind = "pairs of answers" if has_preferences(job) else "rows of examples"
            sizes = f"{self.rows:,} {kind}, and {len(self.held_out) // _stride(job):,} held out"
        else:
            total = sum(map(len, [self.training, *self._parts()[2:]]))
            sizes = f"{total:,} {unit}s, and {len(self.held_out):,} held out"
        if not self._index.is_complete:
            return f"{sizes}, so far. The job trains on {rows:,} rows, which are tokenized while it runs."
        if (passes := rows / self.rows) < 0.1:
            return f"{sizes}. The job trains on {rows:,} of {self.rows:,} rows."
        return f"{sizes}. The job makes {passes:,.2f} passes over them."

    def first_example(self, tokenizer: Tokenizer) -> str:
        """The first example as the model gets it, with the tokens that the loss counts between [[ and ]]."""
        (row,) = self._read([self.training.start], self.training.stop)
        texts = []
        for tokens in row.reshape(1 + has_preferences(self._job), -1):
            ids, counts = np.maximum(tokens, ~tokens), tokens >= 0
            counts[0] = False
            if has_segments(self._job):  # a row may begin with what is left of an example
                examples = np.cumsum(ids >= BEGINS)
                is_kept = examples == examples[np.argmax(counts)]
                ids, counts = ids[is_kept] & ~BEGINS, counts[is_kept]
            text, before = "", 0
            for stop in np.flatnonzero(np.diff(counts, append=False)) + 1:
                whole = tokenizer.decode(ids[:stop].tolist())
                run, before = whole[before:], len(whole)
                if len(run) > _LONGEST_SHOWN:
                    run = f"{run[: _LONGEST_SHOWN // 2]} (...) {run[-_LONGEST_SHOWN // 2 :]}"
                text += f"[[{run}]]" if counts[stop - 1] else run
            texts.append(text)
        return "\nRejected:\n".join(texts)

    def _read(self, starts: Iterable[int], end: float = math.inf) -> Iterator[np.ndarray]:
        with self._file.open("rb") as file:
            for start in starts:
                file.seek(start * self._type.itemsize)
                count = int(min(_row_length(self._job), end - start))
                yield np.frombuffer(file.read(count * self._type.itemsize), self._type).astype(np.int32)

    def _wait_for(self, rows: int) -> None:
        while self.rows < rows and not self._index.is_complete:
            self._index = read_index(self._file)
            self._count_rows()
            if self.rows < rows and not self._index.is_complete:
                if self._index.failure:
                    raise NoMoreData(self._index.failure)
                time.sleep(_POLL_SECONDS)

    def _start_of(self, position: int) -> int:
        """The first pass shuffles within each part, since the later ones needn't exist. The others shuffle all."""
        (epoch, row), seed = divmod(position, self.rows), self._job.train.seed
        row = shuffled(row, self.rows, seed, epoch) if epoch else row
        part = bisect.bisect(self._rows_before, row) - 1
        starts, row = self._starts[part], row - self._rows_before[part]
        return starts[row if epoch else shuffled(row, len(starts), seed, -part)]

    def training_batch(self, step: int) -> Batch:
        """A step's batch. It depends only on the seed and the step, so any ranks can resume at any step."""
        job, rows = self._job, self._job.train.batch
        starts: Sequence[int]
        if job.model.pretrained or has_examples(job) or self._index.streams:  # sampling without replacement
            self._wait_for(step * rows)
            starts = list(map(self._start_of, range((step - 1) * rows, step * rows)))
        else:  # a new model takes many epochs, and learns more if the rows start anywhere
            random = np.random.default_rng([job.train.seed, step])
            offsets = random.integers(len(self.training) - job.model.context, size=rows)
            starts = (self.training.start + offsets).tolist()
        return _batch_of(job, self._read(starts), rows)

    def held_out_batches(self) -> Iterator[Batch]:
        """The held-out micro-batches. Each held-out token that counts, except the first, is a label once."""
        starts = self.held_out[: -1 : _stride(self._job)]
        return _micro_batches(self._job, self._read(starts, self.held_out.stop))
