"""From the user's text or JSON Lines file to a file of tokens, a piece at a time, so it may be of any size.

A token that the loss doesn't count, being part of a prompt or padding, is stored as its complement, `~token`.
"""

import io
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import msgspec
import numpy as np

from .errors import CommandError
from .job import Data, Job
from .tokenizer import Tokenizer

PADDING = ~0

_CHUNK = 2**16
_LONGEST_LINE = 2**24
_CHUNKS_AT_ONCE, _EXAMPLES_AT_ONCE = 8, 64
"""A tokenizer shares them out among the cores."""
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_UP_TO_LAST_WORD = re.compile(r".*\w(?= \w)", re.DOTALL)


class Example(NamedTuple):
    prompt: str | None
    """None for a plain text."""
    text: str


def looks_like_json_lines(job: Job) -> bool:
    return job.data.format == "auto" and Path(job.data.path).suffix.lower() in (".jsonl", ".ndjson", ".json")


def is_json_lines(job: Job) -> bool:
    """A model that starts from nothing learns the bytes of any file, unless `data.format` says otherwise."""
    return job.data.format == "jsonl" or (looks_like_json_lines(job) and bool(job.model.pretrained))


def has_examples(job: Job) -> bool:
    """If so, the token file holds rows of `model.context + 1`. If not, it is one running text."""
    return is_json_lines(job) or not job.data.pack


def python_manual() -> str:
    """CPython's help topics. They quote each other, so each paragraph is kept once, or it could be held out
    and trained on too."""
    from pydoc_data.topics import topics

    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    first_copies: dict[str, str] = {}
    for paragraph in paragraphs:
        first_copies.setdefault(" ".join(paragraph.split()), paragraph)
    return "\n\n".join(first_copies.values())


def _opened(data: Data) -> TextIO:
    if not data.path:
        return io.StringIO(python_manual())
    if not Path(data.path).is_file():
        raise CommandError(f"data.path: there is no file {data.path}")
    # Bad bytes are kept for now, so that the message can give their line.
    return open(data.path, encoding="utf-8-sig", errors="surrogateescape")


def _mistake(data: Data, line: int, what: str) -> CommandError:
    return CommandError(f"data.path: {data.path}, line {line}, {what}")


def _require_utf8(text: str, data: Data, first_line: int) -> None:
    if found := _NOT_UTF8.search(text):
        line = first_line + text.count("\n", 0, found.start())
        raise _mistake(data, line, "is not UTF-8 text. Save it as UTF-8.")


def _chunks(file: TextIO, data: Data) -> Iterator[str]:
    """Cut before a word's space, where a tokenizer cuts anyway."""
    rest, line = "", 1
    while more := file.read(_CHUNK):
        _require_utf8(more, data, line)
        text, line = rest + more, line + more.count("\n")
        cut = found.end() if (found := _UP_TO_LAST_WORD.match(text)) else len(text)
        rest = text[cut:]
        yield text[:cut]
    yield rest


def _lines(file: TextIO, data: Data) -> Iterator[tuple[int, str]]:
    """Those that aren't blank, with their numbers."""
    for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE + 1), ""), 1):
        _require_utf8(line, data, number)
        if len(line) > _LONGEST_LINE:
            raise _mistake(
                data, number, f"is over {_LONGEST_LINE:,} characters. Put one example on each line."
            )
        line = line.removeprefix("\ufeff").removesuffix("\n")  # files that were joined keep their marks
        if line.strip():
            yield number, line


def _parsed(line: str, number: int, data: Data) -> Example:
    advice = "JSON Lines has one whole object on each line, with no brackets or commas between them."
    try:
        record = msgspec.json.decode(line)
    except (msgspec.DecodeError, RecursionError) as error:
        raise _mistake(data, number, f"can't be read: {error}. {advice}") from None
    if not isinstance(record, dict):
        raise _mistake(data, number, f"is no JSON object. {advice}")

    def text_at(setting: str) -> str:
        key = getattr(data, setting)
        if key not in record:
            keys = ", ".join(repr(key[:40]) for key in itertools.islice(record, 10)) or "none"
            pairs = ", or for pairs data.prompt_key and data.answer_key" * (setting == "text_key")
            raise _mistake(data, number, f"has no {key!r}. Its keys are: {keys}. Set data.{setting}{pairs}.")
        if not isinstance(record[key], str):
            found = msgspec.json.encode(record[key]).decode()[:40]
            raise _mistake(data, number, f"has {found} for {key!r}, which should be text in quotes.")
        return record[key]

    if data.prompt_key in record or data.answer_key in record:
        return Example(text_at("prompt_key"), text_at("answer_key"))
    return Example(None, text_at("text_key"))


def _encoded(examples: Iterator[Example], tokenizer: Tokenizer) -> Iterator[tuple[np.ndarray, bool]]:
    """Each example's tokens, and whether it is a pair. A prompt is encoded alone, as it is when sampling."""
    examples = (example for example in examples if example.prompt or example.text.strip())
    while group := list(itertools.islice(examples, _EXAMPLES_AT_ONCE)):
        firsts = tokenizer.encode([text if prompt is None else prompt for prompt, text in group], begins=True)
        answers = tokenizer.encode(["" if prompt is None else text for prompt, text in group], begins=False)
        for example, first, answer in zip(group, firsts, answers, strict=True):
            if is_pair := example.prompt is not None:
                first = ~(first if len(first) else np.array([tokenizer.end]))
            yield np.concatenate([first, answer, [tokenizer.end]]), is_pair


def _rows(examples: Iterable[tuple[np.ndarray, bool]], context: int, pack: bool) -> Iterator[np.ndarray]:
    """Of up to `context + 1` tokens. Each token that counts is in one row, anywhere but in its first place."""
    row = empty = np.empty(0, np.int32)
    for tokens, is_pair in examples:
        if not pack or (is_pair and len(row) + len(tokens) > context + 1):
            yield row
            row = empty
        row = np.concatenate([row, tokens])
        while len(row) > context + 1:
            # The short piece of a long pair is its first, so that the answer has as much of the prompt as fits.
            cut = (len(row) - 2) % context + 1 if is_pair else context
            yield row[: cut + 1]
            row = row[cut:]
    yield row


def token_arrays(job: Job, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """The contents of the job's token file."""
    data, context = job.data, job.model.context
    with _opened(data) as file:
        if not has_examples(job):
            chunks = _chunks(file, data)
            yield from tokenizer.encode([next(chunks)], begins=True)
            while group := list(itertools.islice(chunks, _CHUNKS_AT_ONCE)):
                yield from tokenizer.encode(group, begins=False)
            return
        is_json = is_json_lines(job)
        examples = (
            _parsed(line, number, data) if is_json else Example(None, line)
            for number, line in _lines(file, data)
        )
        for row in _rows(_encoded(examples, tokenizer), context, data.pack):
            if (row[1:] >= 0).any():
                yield np.concatenate([row, np.full(context + 1 - len(row), PADDING)])
