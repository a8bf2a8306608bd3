"""Reading data files as a stream of records, in bounded memory.

A file is divided into shards that can be read apart: runs of lines, or Parquet's row groups. A compressed file, a
CSV file and a JSON array are one shard each.
"""

import collections
import contextlib
import csv
import functools
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import ijson
import msgspec
import xopen

from ...models.pretrained import PretrainedError, from_hub_extra
from ..errors import CommandError

_PIECE = 2**16
_LONGEST_LINE = 2**24
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_UP_TO_LAST_WORD = re.compile(r".*\w(?= \w)", re.DOTALL)
_SAVE_AS_UTF8 = "is not UTF-8 text. Save it as UTF-8."
_ONE_A_LINE = "JSON Lines has one whole object on each line."


class BadExample(Exception):
    """An invalid record. Its message continues a sentence that begins "line 3, "."""


class Record(NamedTuple):
    """A line or a row, not yet parsed, or a piece of running text."""

    content: Any
    size: int
    path: Path
    unit: str
    number: int
    offset: int = 0
    """The byte of the file from which `number` counts."""

    def place(self) -> str:
        before = 0
        with self.path.open("rb") as file:
            for start in range(0, self.offset, _LONGEST_LINE):
                before += file.read(min(_LONGEST_LINE, self.offset - start)).count(b"\n")
        return f"{self.path}, {self.unit} {before + self.number}"

    def text(self) -> str:
        if isinstance(self.content, BadExample):
            raise self.content
        return self.content

    def fields(self) -> dict[str, Any]:
        fields: Any = self.text()
        if self.unit == "line" and isinstance(fields, str):
            try:
                fields = msgspec.json.decode(fields)
            except (msgspec.DecodeError, RecursionError) as error:
                raise BadExample(f"can't be read: {error}. {_ONE_A_LINE}") from None
        if not isinstance(fields, dict):
            raise BadExample('is no JSON object, such as {"text": "..."}.')
        return fields


Shard = Callable[[], Iterator[Record]]


def shards(path: Path, form: str, size: int) -> list[Shard]:
    """The file's shards. `form` is a format, or "lines" for a text whose lines are its examples."""
    if path.stat().st_size <= size:  # Of a million small files, none is opened before its turn.
        return [lambda: interleaved(_divided(path, form, size), 1)]
    return _divided(path, form, size)


def _divided(path: Path, form: str, size: int) -> list[Shard]:
    with _blamed_on(path):
        if form == "parquet":
            with _parquet(path) as file:
                groups = [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)]
            firsts = itertools.accumulate(groups, initial=1)
            return [functools.partial(_rows, path, n, next(firsts)) for n in range(len(groups))]
        with xopen.xopen(path, "rb", threads=0) as file, path.open("rb") as raw:
            head = file.read(_PIECE)
            is_compressed = head != raw.read(_PIECE)
    if form in ("csv", "tsv"):
        return [functools.partial(_table, path, "\t,;|" if form == "tsv" else ",;\t|")]
    if form == "jsonl" and (opening := re.match(rb"(\xef\xbb\xbf)?\s*(?=\[)", head)):
        return [functools.partial(_array, path, opening.end())]
    read, end = _pieces if form == "text" else _lines, path.stat().st_size
    spans = [None] if is_compressed else [range(at, min(at + size, end)) for at in range(0, end, size)]
    return [functools.partial(read, path, span) for span in spans]


def interleaved(each: Iterable[Shard], at_once: int) -> Iterator[Record]:
    """The records of `at_once` open shards in turn."""
    waiting = (shard() for shard in each)
    reading = collections.deque(itertools.islice(waiting, at_once))
    while reading:
        if (record := next(reading[0], None)) is None:
            reading.popleft()
            reading.extend(itertools.islice(waiting, 1))
        else:
            reading.rotate(-1)
            yield record


@contextlib.contextmanager
def _blamed_on(path: Path) -> Iterator[None]:
    try:
        yield
    except (CommandError, PretrainedError, MemoryError):
        raise
    except Exception as error:  # each codec and parser has errors of its own
        reason = str(error).strip().partition("\n")[0]
        raise CommandError(f"{path} can't be read: {reason}") from None


class _WholeLines(io.RawIOBase):
    """The lines of a file that begin in a span of its bytes."""

    def __init__(self, file: IO[bytes], span: range) -> None:
        self._file, self._stop, self._is_mid_line = file, span.stop, False
        if span.start:
            file.seek(span.start - 1)
            file.readline(len(span) + 1)
        self.start = file.tell()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if (left := self._stop - self._file.tell()) > 0:
            data = self._file.read(min(left, len(buffer)))
        else:
            data = self._file.readline(len(buffer)) if self._is_mid_line else b""
        self._is_mid_line = data[-1:] not in (b"", b"\n")
        buffer[: len(data)] = data
        return len(data)


@contextlib.contextmanager
def _opened(path: Path, span: range | None = None) -> Iterator[tuple[IO[str], int]]:
    """The text, and the byte at which it starts. Bad bytes are kept, so that a message can give their line."""
    with _blamed_on(path), path.open("rb") if span else xopen.xopen(path, "rb", threads=0) as file:
        lines = span and _WholeLines(file, span)
        source = io.BufferedReader(lines, _PIECE) if lines else file
        yield io.TextIOWrapper(source, "utf-8-sig", "surrogateescape"), lines.start if lines else 0


def _pieces(path: Path, span: range | None) -> Iterator[Record]:
    """A running text in pieces, split before a word's space, where a tokenizer splits anyway."""
    with _opened(path, span) as (file, offset):
        rest, line = "", 1
        while more := file.read(_PIECE):
            if found := _NOT_UTF8.search(more):
                number = line + more.count("\n", 0, found.start())
                yield Record(BadExample(_SAVE_AS_UTF8), len(more), path, "line", number, offset)
                more = ""
            text, line = rest + more, line + more.count("\n")
            split = found.end() if (found := _UP_TO_LAST_WORD.match(text)) else len(text)
            rest = text[split:]
            yield Record(text[:split], split, path, "line", line, offset)
        yield Record(rest, len(rest), path, "line", line, offset)


def _lines(path: Path, span: range | None) -> Iterator[Record]:
    with _opened(path, span) as (file, offset):
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE + 1), ""), 1):
            text = line.removeprefix("\ufeff").removesuffix("\n")  # joined files keep their byte order marks
            record = Record(text, len(line), path, "line", number, offset)
            if len(line) > _LONGEST_LINE:
                raise CommandError(
                    f"{record.place()}, is over {_LONGEST_LINE:,} characters. Put one example on each line."
                )
            if not line.isascii() and _NOT_UTF8.search(line):
                yield record._replace(content=BadExample(_SAVE_AS_UTF8))
            elif text.strip():
                yield record


def _array(path: Path, skipped: int) -> Iterator[Record]:
    number = 0
    with _blamed_on(path), xopen.xopen(path, "rb", threads=0) as file:
        file.read(skipped)
        try:
            for number, item in enumerate(ijson.items(file, "item", use_float=True, multiple_values=True), 1):
                yield Record(item, len(msgspec.json.encode(item)), path, "record", number)
        except ijson.JSONError as error:
            reason = (
                error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
            )
            raise CommandError(
                f"{path} is not a JSON array in UTF-8 after record {number}: {reason.splitlines()[0]}"
            ) from None


def _table(path: Path, delimiters: str) -> Iterator[Record]:
    """The rows of a CSV or TSV file, by the names in its header."""
    csv.field_size_limit(_LONGEST_LINE)
    with _opened(path) as (file, _):
        lines, top = iter(lambda: file.readline(2 * _LONGEST_LINE), ""), []
        for line in lines:
            top.append(line)
            if line.strip(f"{delimiters} \n") and not re.fullmatch(r"sep=.\n", line):
                break
            top[-1] = "\n"
        delimiter = max(delimiters, key="".join(top).count)
        is_spaced = f"{delimiter} " in "".join(top)  # otherwise a cell's first space is part of its text
        reader = csv.reader(
            itertools.chain(top, lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
        )
        header: list[str] = []
        number = 1
        try:
            for row in reader:
                text, names = "".join(row), [cell.strip("\ufeff \xa0") for cell in row]
                record = Record(None, len(text), path, "line", number)
                number = reader.line_num + 1
                if _NOT_UTF8.search(text):
                    yield record._replace(content=BadExample(_SAVE_AS_UTF8))
                elif not header and text.strip():
                    header = names
                    if twice := [name for name in header if name and header.count(name) > 1]:
                        raise CommandError(f"{record.place()}, has two columns named {twice[0]!r}")
                elif text.strip() and names != header:
                    yield record._replace(content=_by_name(row, header, delimiter))
        except csv.Error as error:
            raise CommandError(
                f'{path}, line {number}, can\'t be read: {error}. In a cell that is in quotes, write " as "".'
            ) from None


def _by_name(row: list[str], header: list[str], delimiter: str) -> dict[str, str] | BadExample:
    # A first column without a name is an index, as pandas writes it.
    pairs = list(itertools.zip_longest(header, row))[not header[0] :]
    if any(cell is None if name else cell for name, cell in pairs):
        names = list(filter(None, header))
        return BadExample(
            f"has {len(row)} cells, but the header has {len(names)}: {', '.join(names)[:80]}. "
            f"The first row should name the columns, and a cell with {delimiter!r} in it should be in quotes."
        )
    return {name: cell for name, cell in zip(header, row, strict=False) if name}


def _parquet(path: Path) -> Any:
    return from_hub_extra("pyarrow.parquet").ParquetFile(path, buffer_size=_PIECE, pre_buffer=False)


def _rows(path: Path, group: int, first: int) -> Iterator[Record]:
    with _blamed_on(path), _parquet(path) as file:
        numbers, columns = itertools.count(first), from_hub_extra("pyarrow").struct(file.schema_arrow)
        for batch in file.iter_batches(64, [group], use_threads=False):
            for row in (_as_written(row, columns) for row in batch.to_pylist(maps_as_pydicts="strict")):
                yield Record(row, len(repr(row)), path, "row", next(numbers))


def _as_written(value: Any, kind: Any) -> Any:
    """A Parquet value of this Arrow type, with JSON parsed, and without the nulls that fill an object's absent keys."""
    if isinstance(value, str):
        return msgspec.json.decode(value) if getattr(kind, "extension_name", "") == "arrow.json" else value
    if isinstance(value, dict):
        of_map = getattr(kind, "item_type", None)
        return {
            key: _as_written(each, kind[key].type if of_map is None else of_map)
            for key, each in value.items()
            if each is not None
        }
    return [_as_written(each, kind.value_type) for each in value] if isinstance(value, list) else value
