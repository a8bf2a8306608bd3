"""Tokenizing and packing a text or JSON Lines file into a token file, streamed so that it may be of any size.

A token that the loss doesn't count, being part of a prompt or padding, is stored as its complement, `~token`.
"""

import io
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TextIO

import numpy as np
import rich.progress

from ..config import Data, JobConfig
from ..errors import CommandError
from .records import BadExample, Pair, parsed
from .tokenizer import Tokenizer

PADDING = ~0

_CHUNK = 2**16
_LONGEST_LINE = 2**24
_CHUNKS_AT_ONCE, _EXAMPLES_AT_ONCE = 8, 64
"""The batch sizes for the tokenizer, which spreads a batch over the cores."""
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_UP_TO_LAST_WORD = re.compile(r".*\w(?= \w)", re.DOTALL)


def looks_like_json_lines(job: JobConfig) -> bool:
    return job.data.format == "auto" and Path(job.data.path).suffix.lower() in (".jsonl", ".ndjson", ".json")


def is_json_lines(job: JobConfig) -> bool:
    """Whether to parse JSON Lines.

    A model trained from scratch reads any file as bytes, unless `data.format` is set.
    """
    return job.data.format == "jsonl" or (looks_like_json_lines(job) and bool(job.model.pretrained))


def has_examples(job: JobConfig) -> bool:
    """Whether the token file holds rows of `model.context + 1`, and not one running text."""
    return is_json_lines(job) or not job.data.pack


def python_manual() -> str:
    """The built-in text: CPython's help topics.

    They quote each other, so paragraphs are deduplicated, or one could be both held out and trained on.
    """
    from pydoc_data.topics import topics

    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    first_copies: dict[str, str] = {}
    for paragraph in paragraphs:
        first_copies.setdefault(" ".join(paragraph.split()), paragraph)
    return "\n\n".join(first_copies.values())


def _opened(data: Data) -> AbstractContextManager[TextIO]:
    if not data.path:
        return io.StringIO(python_manual())
    if not Path(data.path).is_file():
        raise CommandError(f"data.path: there is no file {data.path}")
    return rich.progress.open(
        data.path,
        "r",
        encoding="utf-8-sig",
        errors="surrogateescape",  # bad bytes are kept for now, so that the message can give their line
        description="Tokenizing",
        transient=True,
        disable=not sys.stdout.isatty(),
    )


def _line_error(data: Data, line: int, what: str) -> CommandError:
    return CommandError(f"data.path: {data.path}, line {line}, {what}")


def _require_utf8(text: str, data: Data, first_line: int) -> None:
    if found := _NOT_UTF8.search(text):
        line = first_line + text.count("\n", 0, found.start())
        raise _line_error(data, line, "is not UTF-8 text. Save it as UTF-8, uncompressed.")


def _chunks(file: TextIO, data: Data) -> Iterator[str]:
    """The text in chunks, split before a word's space, where a tokenizer splits anyway."""
    rest, line = "", 1
    while more := file.read(_CHUNK):
        _require_utf8(more, data, line)
        text, line = rest + more, line + more.count("\n")
        split = found.end() if (found := _UP_TO_LAST_WORD.match(text)) else len(text)
        rest = text[split:]
        yield text[:split]
    yield rest


def _lines(file: TextIO, data: Data) -> Iterator[tuple[int, str]]:
    """The non-blank lines, with their numbers."""
    for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE + 1), ""), 1):
        _require_utf8(line, data, number)
        if len(line) > _LONGEST_LINE:
            raise _line_error(
                data, number, f"is over {_LONGEST_LINE:,} characters. Put one example on each line."
            )
        line = line.removeprefix("\ufeff").removesuffix(
            "\n"
        )  # concatenated files keep their byte order marks
        if line.strip():
            yield number, line


def _examples(file: TextIO, job: JobConfig, tokenizer: Tokenizer) -> Iterator[str | Pair | np.ndarray]:
    """The non-empty examples. A chat comes as tokens, since only encoding it shows whether its line is valid."""
    is_json = is_json_lines(job)
    for number, line in _lines(file, job.data):
        try:
            match parsed(line, job.data) if is_json else line:
                case list() as chat:
                    yield tokenizer.encode_chat(chat)
                case example if "".join(example).strip():
                    yield example
        except BadExample as error:
            raise _line_error(job.data, number, str(error)) from None


def _encoded(examples: Iterator[str | Pair | np.ndarray], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """Each example's tokens. A prompt is encoded alone, as it is when sampling."""
    while group := list(itertools.islice(examples, _EXAMPLES_AT_ONCE)):
        texts = [example for example in group if isinstance(example, str)]
        pairs = [example for example in group if isinstance(example, Pair)]
        of_texts = iter(tokenizer.encode(texts, begins=True))
        of_prompts = iter(tokenizer.encode([pair.prompt for pair in pairs], begins=True))
        of_answers = iter(tokenizer.encode([pair.answer for pair in pairs], begins=False))
        end = np.array([tokenizer.end])
        for example in group:
            if isinstance(example, str):
                yield np.concatenate([next(of_texts), end])
            elif isinstance(example, Pair):
                prompt = next(of_prompts)
                yield np.concatenate([~(prompt if len(prompt) else end), next(of_answers), end])
            else:
                yield example


def _rows(examples: Iterable[np.ndarray], context: int, pack: bool) -> Iterator[np.ndarray]:
    """Pack examples into rows of up to `context + 1` tokens. Each token that counts is a label in exactly one row."""
    row = empty = np.empty(0, np.int32)
    split_count = 0
    for tokens in examples:
        is_pair = tokens[0] < 0  # or a chat
        split_count += is_pair and len(tokens) > context + 1
        if not pack or (is_pair and len(row) + len(tokens) > context + 1):
            yield row
            row = empty
        row = np.concatenate([row, tokens])
        while len(row) > context + 1:
            # A long pair's short row is its first, so that the answer has as much of the prompt as fits.
            split = (len(row) - 2) % context + 1 if is_pair else context
            yield row[: split + 1]
            row = row[split:]
    yield row
    if split_count:
        print(
            f"Examples longer than model.context = {context}, whose answers miss some prompt: {split_count:,}"
        )


def token_arrays(job: JobConfig, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """The contents of the job's token file."""
    data, context = job.data, job.model.context
    with _opened(data) as file:
        if not has_examples(job):
            chunks = _chunks(file, data)
            yield from tokenizer.encode([next(chunks)], begins=True)
            while group := list(itertools.islice(chunks, _CHUNKS_AT_ONCE)):
                yield from tokenizer.encode(group, begins=False)
            return
        for row in _rows(_encoded(_examples(file, job, tokenizer), tokenizer), context, data.pack):
            if (row[1:] >= 0).any():
                yield np.concatenate([row, np.full(context + 1 - len(row), PADDING)])
