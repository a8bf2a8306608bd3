"""Tokenizing records and packing them into rows, streamed so that there may be any number of them."""

import itertools
import json
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from ..config import HUB_DATASET, JobConfig, paths_in
from ..errors import CommandError
from .files import are_records, format_of, size_of
from .messages import Chat, arguments_as_text
from .readers import BadExample, Record, interleaved, shards
from .records import Pair, Preference, example_of
from .tokenizer import Tokenizer

PADDING = ~0
"""A token that the loss doesn't count, being part of a prompt or padding, is stored as its complement."""
BEGINS = 1 << 30
"""The bit that marks the first token of each example in a packed row. That token is never counted."""

_SHARD_BYTES, _MOST_SHARDS, _OPEN_SHARDS = 2**20, 2**16, 32
_CHARACTERS_AT_ONCE = 2**19
"""The size of a batch for the tokenizer, which spreads it over the cores."""
_MOST_KEYS_NAMED = 20


def has_preferences(job: JobConfig) -> bool:
    return job.train.objective == "dpo"


def has_records(job: JobConfig) -> bool:
    """Whether the data is records, and not plain text. A folder is taken to be until a run sets `data.format`."""
    if job.data.format != "auto":
        return job.data.format != "text"
    return any(
        HUB_DATASET.fullmatch(path) or Path(path).is_dir() or format_of(Path(path)) != "text"
        for path in paths_in(job.data.path)
    )


def has_examples(job: JobConfig) -> bool:
    """Whether the token file holds rows of `model.context + 1`, and not one running text."""
    return has_records(job) or not job.data.pack


def has_segments(job: JobConfig) -> bool:
    """Whether a batch says which example each token is of."""
    return has_records(job) and job.data.pack and job.data.isolate and not has_preferences(job)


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


class Corpus:
    """Reads the files of `key` for a job, and tells `say` what it leaves out."""

    def __init__(self, job: JobConfig, tokenizer: Tokenizer, say: Callable[[str], None], key: str) -> None:
        self._job, self._tokenizer, self._say, self._key = job, tokenizer, say, key
        self._unused: set[str] = set()
        self._skipped = self._cut = 0
        self._forms: set[type] = set()
        self._has_seen_arguments = False

    def records(self, files: Sequence[Path], shuffles: bool = False) -> Iterator[Record]:
        """The files' records, in their order or from several random places at once. No files is the built-in text."""
        job = self._job
        if has_preferences(job) and not has_records(job):
            raise CommandError(f"{self._key}: DPO needs records with 'prompt', 'chosen' and 'rejected'")
        if not files:
            texts = python_manual().split("\n") if has_examples(job) else [python_manual()]
            return (Record(text, len(text), Path(), "line", 1) for text in texts if text.strip())
        if are_records(files, job.data) != has_records(job):
            raise CommandError(f"{self._key}: {files[0]} should be records or plain text as data.path is")
        plain = "lines" if has_examples(job) else "text"
        size = size_of(files)
        size = max(_SHARD_BYTES, size // _MOST_SHARDS) if shuffles else size + 1
        every = [
            shard
            for file in files
            for shard in shards(file, format_of(file, job.data.format) if has_records(job) else plain, size)
        ]
        if shuffles:
            order = random.Random(job.train.seed)
            every.sort(key=lambda _: order.random())  # `random` alone is the same in every Python
        return interleaved(every, _OPEN_SHARDS if shuffles and has_examples(job) else 1)

    def tokens(self, records: Iterable[Record]) -> Iterator[np.ndarray]:
        """The rows of these records, or the pieces of their running text."""
        job = self._job
        if not has_examples(job):
            yield from self._running_text(records)
            return
        examples = self._encoded(self._examples(records))
        for row in self._compared(examples) if has_preferences(job) else self._packed(examples):
            if has_preferences(job) or (row[1:] >= 0).any():
                yield np.concatenate([row, np.full(job.model.context + 1 - len(row), PADDING)])

    def report(self) -> None:
        if self._skipped:
            self._say(f"{self._key}: invalid records that were skipped: {self._skipped:,}")
        if self._cut:
            self._say(
                f"Examples longer than model.context = {self._job.model.context}, whose answers miss some "
                f"prompt{' or their end' * has_preferences(self._job)}: {self._cut:,}"
            )

    def _refuse(self, record: Record, error: BadExample) -> None:
        if not self._job.data.skip_invalid:
            raise CommandError(f"{self._key}: {record.place()}, {error}") from None
        if not self._skipped:
            self._say(f"{self._key}: the first record to be skipped, {record.place()}, {error}")
        self._skipped += 1

    def _running_text(self, records: Iterable[Record]) -> Iterator[np.ndarray]:
        """The end-of-text token comes between two files."""
        for number, (_, pieces) in enumerate(itertools.groupby(records, key=lambda record: record.path)):
            yield np.array([self._tokenizer.end] * bool(number), np.int32)
            texts = self._texts(pieces)
            yield from self._tokenizer.encode([next(texts, "")], begins=True)
            while group := list(itertools.islice(texts, 8)):
                yield from self._tokenizer.encode(group, begins=False)

    def _texts(self, records: Iterable[Record]) -> Iterator[str]:
        for record in records:
            try:
                yield record.text()
            except BadExample as error:
                self._refuse(record, error)

    def _examples(self, records: Iterable[Record]) -> Iterator[str | Pair | np.ndarray]:
        """The examples with something to learn, and of a preference both. Only encoding a chat shows it valid."""
        job, is_plain = self._job, not has_records(self._job)
        for record in records:
            try:
                example, unused = (
                    (record.text(), [])
                    if is_plain
                    else example_of(record.fields(), job.data, self._tokenizer.can_chat, has_preferences(job))
                )
                self._name_once(unused)
                sides = list(example) if isinstance(example, Preference) else [example or ""]
                if all(side.learnt if isinstance(side, Chat) else "".join(side).strip() for side in sides):
                    self._note_form(record, type(sides[0]))
                    yield from [self._of_chat(side) if isinstance(side, Chat) else side for side in sides]
            except BadExample as error:
                self._refuse(record, error)

    def _of_chat(self, chat: Chat) -> np.ndarray:
        tokens = self._tokenizer.encode_chat(chat)
        if not self._has_seen_arguments and (arguments := arguments_as_text(chat)):
            self._has_seen_arguments = True
            text = self._tokenizer.decode(np.maximum(tokens, ~tokens).tolist())
            if json.dumps(arguments[0], ensure_ascii=False) in text:
                self._say(
                    f"{self._key}: the chat template writes a tool call's arguments in quotes, since they are "
                    "given as text. For the model to learn an object, give them as one."
                )
        return tokens

    def _note_form(self, record: Record, form: type) -> None:
        if {Pair, Chat} - self._forms == {form}:
            self._say(
                f"{self._key}: from {record.place()}, there are both chats and plain pairs. For the pairs to be in "
                'the chat template too, set data.chat = "always".'
            )
        self._forms.add(form)

    def _name_once(self, unused: list[str]) -> None:
        if unused and len(self._unused) < _MOST_KEYS_NAMED and (new := sorted(set(unused) - self._unused)):
            self._unused.update(new)
            self._say(
                f"{self._key}: unused keys: {', '.join(repr(key[:40]) for key in new[:_MOST_KEYS_NAMED])}"
            )

    def _encoded(self, examples: Iterable[str | Pair | np.ndarray]) -> Iterator[np.ndarray]:
        """Each example's tokens, up to the last that counts. A prompt is encoded alone, as it is when sampling."""
        encode, end = self._tokenizer.encode, np.array([self._tokenizer.end])
        for group in _groups(examples):
            texts = [example for example in group if isinstance(example, str)]
            pairs = [example for example in group if isinstance(example, Pair)]
            of_texts = iter(encode(texts, begins=True))
            of_prompts = iter(encode([pair.prompt for pair in pairs], begins=True))
            of_answers = iter(encode([pair.answer for pair in pairs], begins=False))
            for example in group:
                if isinstance(example, str):
                    yield np.concatenate([next(of_texts), end])
                elif isinstance(example, Pair):
                    prompt = next(of_prompts)
                    yield np.concatenate([~(prompt if len(prompt) else end), next(of_answers), end])
                else:
                    yield example[: len(example) - np.argmax(example[::-1] >= 0)]

    def _packed(self, examples: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Rows of up to `context + 1` tokens. Each token that counts is a label in exactly one row."""
        context, packs, isolates = self._job.model.context, self._job.data.pack, has_segments(self._job)
        row = empty = np.empty(0, np.int32)
        for tokens in examples:
            is_pair = tokens[0] < 0  # or a chat
            self._cut += bool(is_pair) and len(tokens) > context + 1
            if isolates:
                tokens[0] = ~(max(tokens[0], ~tokens[0]) | BEGINS)
            if not packs or (is_pair and len(row) + len(tokens) > context + 1):
                yield row
                row = empty
            row = np.concatenate([row, tokens])
            while len(row) > context + 1:
                # A long pair's short row is its first, so that the answer has as much of the prompt as fits.
                split = (len(row) - 2) % context + 1 if is_pair else context
                yield row[: split + 1]
                row = row[split:]
        yield row

    def _compared(self, examples: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        """A row for each of a preference's two examples.

        If either is too long, both lose the same start of the prompt, down to half a row of it, and then their ends.
        """
        length = self._job.model.context + 1
        for sides in zip(examples, examples, strict=True):
            excess, prompt = max(map(len, sides)) - length, min(int(np.argmax(side >= 0)) for side in sides)
            self._cut += excess > 0
            start = max(0, min(excess, prompt - length // 2))
            yield from (side[start : start + length] for side in sides)


def _groups(examples: Iterable[str | Pair | np.ndarray]) -> Iterator[list[str | Pair | np.ndarray]]:
    group, size = [], 0
    for example in examples:
        group.append(example)
        size += 256 + (sum(map(len, example)) if isinstance(example, Pair) else len(example))
        if size > _CHARACTERS_AT_ONCE:
            yield group
            group, size = [], 0
    yield group
