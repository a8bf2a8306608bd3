"""A run's token file, which grows by parts, and the index beside it that says how far it can be read.

The first part is the evaluation data, which may be empty. The training data is the second, or if it is streamed,
the second and all that follow. The index outlives the file, so that tokens that are made again can be checked.
"""

import datetime
import itertools
import os
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec
import numpy as np

from ...engine.util.atomic_write import write_atomically
from ..config import JobConfig, paths_in
from ..errors import CommandError
from .corpus import Corpus, has_segments
from .files import evaluation_files, size_of, training_files
from .readers import Record
from .tokenizer import Tokenizer

VERSION = 1
STREAMED_ABOVE = 2**26
"""The size of the files above which `data.stream = "auto"` streams them."""
PART_SIZE, _LEAST_RECORD_SIZE = 2**23, 2**9
"""The characters in a part of streamed data, in which a short record counts for more, since it takes longer.

Stored runs depend on these, and on the sizes of shards.
"""


class Part(msgspec.Struct, array_like=True):
    end: int
    """In bytes."""
    crc: int


class Index(msgspec.Struct):
    version: int
    began: datetime.datetime
    streams: bool
    parts: list[Part]
    is_complete: bool = False
    failure: str = ""
    """Why no more parts will come."""


def stored_type(job: JobConfig) -> np.dtype:
    return np.dtype("<i4" if job.model.pretrained or has_segments(job) else "<i2")


def index_of(file: Path) -> Path:
    return file.with_suffix(".json")


def read_index(file: Path) -> Index:
    path = index_of(file)
    try:
        index = msgspec.json.decode(path.read_bytes(), type=Index)
    except msgspec.DecodeError as error:
        raise CommandError(
            f"{path} is damaged: {error}. Copy it again, or remove it and {file.name}."
        ) from None
    if index.version > VERSION:
        raise CommandError(
            f"{path}: version {index.version} is newer than this release reads. Upgrade autopar."
        )
    return index


def write_index(file: Path, index: Index) -> None:
    write_atomically(index_of(file), [msgspec.json.encode(index), b"\n"], fsync=True)


def new_index(job: JobConfig) -> Index:
    is_worth_it = size_of(training_files(job.data)) > STREAMED_ABOVE and not job.train.epochs
    streams = job.data.stream == "always" or (job.data.stream == "auto" and is_worth_it)
    return Index(VERSION, datetime.datetime.now(), streams, [])


def _part(first: Record, others: Iterator[Record]) -> Iterator[Record]:
    size = 0
    for record in itertools.chain([first], others):
        yield record
        if (size := size + max(record.size, _LEAST_RECORD_SIZE)) >= PART_SIZE:
            return


class TokenWriter:
    """Takes a token file up where its index says that it ends, making again what is missing of it."""

    def __init__(
        self, job: JobConfig, tokenizer: Tokenizer, file: Path, index: Index, say: Callable[[str], None]
    ) -> None:
        self._job, self._file, self.index = job, file, index
        self._training = Corpus(job, tokenizer, say, "data.path")
        self._evaluation = Corpus(job, tokenizer, say, "data.eval_path")
        self.cancelled = threading.Event()
        self._parts = self._all_parts()
        self._unskipped = len(index.parts)
        index.failure = ""

    def _all_parts(self) -> Iterator[tuple[Corpus, Iterable[Record]]]:
        data, corpus = self._job.data, self._evaluation
        yield corpus, corpus.records(evaluation_files(data)) if data.eval_path else []
        files = training_files(data)
        times = [file.stat().st_mtime_ns for file in files]
        records = self._training.records(files, self.index.streams)
        while self.index.streams and (first := next(records, None)):
            yield self._training, _part(first, records)
            for file, earlier in zip(files, times, strict=True):
                if file.stat().st_mtime_ns != earlier:
                    raise CommandError(f"data.path: {file} has changed while the run was reading it")
        if len(self.index.parts) < 2 or not self.index.streams:
            yield self._training, records

    def _until_cancelled(self, records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            if self.cancelled.is_set():
                raise CommandError("Tokenizing was stopped.")
            yield record

    def _append(self, file: Path, start: int, corpus: Corpus, records: Iterable[Record]) -> Part:
        crc = 0
        with file.open("ab") as written:
            written.truncate(start)  # a part that was left unfinished
            for tokens in corpus.tokens(self._until_cancelled(records)):
                chunk = tokens.astype(stored_type(self._job)).tobytes()
                start, crc = start + written.write(chunk), zlib.crc32(chunk, crc)
            written.flush()
            os.fsync(written.fileno())
        return Part(start, crc)

    def restore(self) -> None:
        """Check the parts that the index has, or if the file is gone, make them again."""
        if self._file.exists():
            self._check()
            return
        draft, start = self._file.with_name(f".{self._file.name}.part"), 0
        try:
            draft.touch()
            for recorded in self.index.parts:
                if self._append(draft, start, *next(self._parts, (self._training, []))) != recorded:
                    raise CommandError(
                        f"data.path: {', '.join(paths_in(self._job.data.path)) or 'the built-in text'} no longer "
                        f"gives the tokens of the run in {self._file.parent}. Use the data, and the versions of "
                        "Python and of the tokenizer, that it began with."
                    )
                start = recorded.end
            draft.replace(self._file)
        finally:
            draft.unlink(missing_ok=True)
        self._unskipped = 0

    def _check(self) -> None:
        with self._file.open("rb") as file:
            for part in self.index.parts:
                crc = 0
                while chunk := file.read(min(2**20, part.end - file.tell())):
                    crc = zlib.crc32(chunk, crc)
                if Part(file.tell(), crc) != part:
                    raise CommandError(
                        f"{self._file} is damaged or cut short. Remove it, and --resume makes it again."
                    )

    def extend(self) -> None:
        """Add the next part, or note that there is none."""
        while self._unskipped:
            for _ in self._until_cancelled(next(self._parts, (None, []))[1]):
                pass
            self._unskipped -= 1
        parts = self.index.parts
        if following := next(self._parts, None):
            parts.append(self._append(self._file, parts[-1].end if parts else 0, *following))
        self.index.is_complete = not following or (len(parts) == 2 and not self.index.streams)
        write_index(self._file, self.index)

    def fail(self, reason: str) -> None:
        self.index.failure = reason
        write_index(self._file, self.index)

    def report(self) -> None:
        self._evaluation.report()
        self._training.report()
