"""A chat's tokens, as transformers' `apply_chat_template` gives them, and which of them the assistant writes.

A template is a program, so what it does with a message is found by putting a mark in the message and rendering it.
"""

import copy
import datetime
import functools
import inspect
import json
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ..errors import CommandError
from .messages import REASONING, Chat, Message, function_of, nested, plain_content, shared_length
from .readers import BadExample

NO_TEMPLATE = (
    "a chat needs a pretrained model with a chat template, as most that are named Instruct have, "
    "or else data.chat_template"
)
_MARK = "@7f3a@"
_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")

Spelling = Callable[[Message], Message]


class _LeftOut(BadExample):
    """A chat of which the template writes only a part."""


def _with_plain_content(message: Message) -> Message:
    return message | {"content": plain_content(message)}


def _with_parsed_arguments(message: Message) -> Message:
    message = copy.deepcopy(_with_plain_content(message))
    for function in map(function_of, message.get("tool_calls") or []):
        function["arguments"] = nested(function.get("arguments") or {}, "arguments")
    return message


_SPELLINGS: tuple[Spelling, ...] = (dict, _with_plain_content, _with_parsed_arguments)
"""Ways to hand a message to a template: as it is, and for a template that can't take it so, in simpler forms."""


class ChatTemplate:
    def __init__(self, tokenizer: Any, now: datetime.datetime) -> None:
        """`now` is the time for a template that writes the date, so that a run's tokens can be made again."""
        if not tokenizer.chat_template:
            raise CommandError(NO_TEMPLATE)
        if not tokenizer.is_fast:
            raise CommandError(
                f"a chat needs a tokenizer.json, which {type(tokenizer).__name__} doesn't read"
            )
        self._tokenizer, self._spellings = tokenizer, dict[str, Spelling]()
        self._dated = functools.cache(
            lambda source: _TODAY.sub(lambda call: json.dumps(now.strftime(call[2])), source)
        )
        self._arguments = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"}
        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self._closing = re.compile(rf"\s*({'|'.join(map(re.escape, added)) or '(?!)'})")

    def _source(self, variables: dict[str, Any]) -> str:
        return self._dated(self._tokenizer.get_chat_template(tools=variables.get("tools")))

    def _applied(self, messages: list[Message], variables: dict[str, Any], **options: Any) -> Any:
        try:
            source = self._source(variables)
            return self._tokenizer.apply_chat_template(messages, chat_template=source, **variables, **options)
        except Exception as error:
            if hasattr(error, "lineno"):  # a fault of syntax
                raise CommandError(f"the chat template can't be read: line {error.lineno}: {error}") from None
            raise BadExample(f"doesn't suit the model's chat template: {error}") from None

    def _text(self, messages: list[Message], variables: dict[str, Any], awaits_answer: bool = False) -> str:
        return self._applied(messages, variables, tokenize=False, add_generation_prompt=awaits_answer)

    def prompt(self, text: str) -> list[int]:
        """The tokens of a user's message, up to where the answer begins."""
        messages = [{"role": "user", "content": text}]
        return self._applied(messages, {}, add_generation_prompt=True, return_dict=False)

    def turn_ends(self) -> set[str]:
        """What follows an answer, at the end of a chat and before another turn: a special token, or else text."""
        chat = [{"role": role, "content": _MARK + role} for role in ("user", "assistant", "user")]
        ends = set()
        for messages in (chat[:2], chat):
            after = self._text(messages, {}).partition(f"{_MARK}assistant")[2].partition(_MARK)[0]
            ends.add(found[1] if (found := self._closing.match(after)) else after.rstrip())
        return ends - {""}

    def tokens(self, chat: Chat) -> np.ndarray:
        """The chat's tokens. One that the loss doesn't count is given as `~token`."""
        variables = chat.variables
        if taken := (variables.keys() & self._arguments) - {"tools", "documents"}:
            raise BadExample(
                f"has {min(taken)!r} in 'chat_template_kwargs', which is no variable of a template."
            )
        messages = list(map(self._spelling(chat), chat.messages))
        if _GENERATION_TAG.search(self._source(variables)):
            encoded = self._applied(messages, variables, return_dict=True, return_assistant_tokens_mask=True)
            ids, counts = encoded["input_ids"], _of_turns(np.array(encoded["assistant_masks"], bool), chat)
        else:
            text = self._text(messages, variables)
            encoded = self._tokenizer(
                text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
            )
            ids, (starts, ends) = encoded["input_ids"], np.reshape(encoded["offset_mapping"], (-1, 2)).T
            counts = np.zeros(len(ids), bool)
            for turn in chat.learnt:
                start, stop = self._span(messages, variables, turn, text)
                counts |= (start < ends) & (starts < stop)  # a turn's last token may take in the line end
        escapes = getattr(self._tokenizer, "sanitize_control_tokens", False)
        if escapes and ids != self._applied(messages, variables, return_dict=False):
            raise BadExample("has a special token in its text, which this tokenizer doesn't allow there.")
        return np.where(counts, ids, np.invert(ids))

    def _spelling(self, chat: Chat) -> Spelling:
        """The first spelling in which the template writes all of the chat. Chats of one shape share it."""
        turns = [
            (message["role"], [(key, type(value), bool(value)) for key, value in message.items()])
            for message in chat.messages
        ]
        calls = [
            [type(function_of(call).get("arguments")) for call in message.get("tool_calls") or []]
            for message in chat.messages
        ]
        if (shape := repr((turns, calls, list(chat.variables)))) not in self._spellings:
            if len(self._spellings) > 1024:
                self._spellings.clear()
            self._spellings[shape] = self._first_spelling(chat)
        return self._spellings[shape]

    def _first_spelling(self, chat: Chat) -> Spelling:
        faults: dict[Spelling, BadExample] = {}
        for spelling in _SPELLINGS:
            try:
                self._require_whole(list(map(spelling, chat.messages)), chat.variables)
            except BadExample as fault:
                faults[spelling] = fault
            else:
                return spelling
        partial = [spelling for spelling, fault in faults.items() if isinstance(fault, _LeftOut)]
        if partial and not chat.is_strict:
            return partial[0]
        raise faults[partial[-1] if partial else _with_plain_content]

    def _require_whole(self, messages: list[Message], variables: dict[str, Any]) -> None:
        """Refuse a chat of which the template leaves something out."""
        messages, variables = copy.deepcopy((messages, variables))
        marks: dict[str, str] = {}

        def mark(holder: dict[str, Any], key: str, what: str) -> None:
            marks[tag := f"{_MARK}{len(marks)}@"] = what
            holder[key] = f"{holder.get(key, '')}{tag}"

        for tool in variables.get("tools", []):
            mark(function_of(tool), "name", "'tools'")
        for document in variables.get("documents", []):
            mark(document, "text", "'documents'")
        last = max(place for place, message in enumerate(messages) if message["role"] == "assistant")
        for place, message in enumerate(messages):
            what, content = f"a message of the {message['role']}", message.get("content")
            for call in message.get("tool_calls") or []:
                mark(function_of(call), "name", "'tool_calls'")
            for key in REASONING:  # templates drop that of earlier turns on purpose
                if place == last and message.get(key):
                    mark(message, key, repr(key))
            if isinstance(content, list) and all(
                isinstance(part, dict) and "text" in part for part in content
            ):
                for part in content:
                    mark(part, "text", what)
            elif isinstance(content, str) and content and not message.get("tool_calls"):
                mark(message, "content", what)
        text = self._text(messages, variables)
        if any(
            not isinstance(content := each.get("content", ""), str) and str(content) in text
            for each in messages
        ):
            raise BadExample("has content that the model's chat template writes as Python would.")
        for tag, what in marks.items():
            if tag not in text:
                raise _LeftOut(
                    f"has {what}, which the model's chat template leaves out. Name one that writes it in "
                    "data.chat_template, or to train on what this one writes, set data.strict = false."
                )

    def _span(
        self, messages: list[Message], variables: dict[str, Any], turn: int, text: str
    ) -> tuple[int, int]:
        """Where in the chat's text the assistant's turn is, with the marker that ends it."""
        if turn:
            before = self._text(messages[:turn], variables, awaits_answer=True).rstrip(" ")
            after = (
                text if turn == len(messages) - 1 else self._text(messages[: turn + 1], variables)
            ).rstrip()
            if text.startswith(after) and after.startswith(before):
                return len(before), len(after)
        # The template writes a turn by what follows it, or opens an answer otherwise than it records one.
        # So the turn is what changes when another takes its place.
        stand_in = [*messages[:turn], {"role": "assistant", "content": _MARK}]
        head, found, rest = self._text(stand_in + messages[turn + 1 :], variables).partition(_MARK)
        if closing := self._closing.match(rest):
            rest = rest[closing.end() :]
        else:
            rest = rest[shared_length(self._text(stand_in, variables).partition(_MARK)[2].rstrip(), rest) :]
        start, stop = shared_length(head.rstrip(" "), text), len(text) - len(rest)
        if not found or not text.endswith(rest) or start >= stop:
            raise BadExample(
                "has turns that can't be told apart in the model's chat template. Name one in data.chat_template "
                "that has each answer between {% generation %} and {% endgeneration %}."
            )
        return start, stop


def _of_turns(mask: np.ndarray, chat: Chat) -> np.ndarray:
    """A mask of all of the assistant's turns, less those that aren't to be learnt."""
    turns = [place for place, message in enumerate(chat.messages) if message["role"] == "assistant"]
    if not mask.any():
        raise BadExample("has no answer that the chat template puts in {% generation %}.")
    if turns == chat.learnt:
        return mask
    runs = np.cumsum(np.diff(mask.astype(int), prepend=0) > 0)
    if runs[-1] != len(turns):
        raise BadExample(
            "has turns that aren't to be learnt, but not one {% generation %} block for each turn."
        )
    return mask & np.isin(turns, chat.learnt)[runs - 1]
