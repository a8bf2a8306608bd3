"""Turning a record into an example: a text, a prompt with its answer, a chat, or two of which one is preferred.

Each key is used, refused if it would change the example's meaning, or else reported as unused.
"""

import itertools
import re
from typing import Any, NamedTuple

from ..config import FIELD, Data
from .messages import (
    KNOWN_KEYS,
    Chat,
    Message,
    function_of,
    nested,
    plain_content,
    shared_length,
    shown,
    truth,
    turns,
)
from .readers import BadExample

_USUAL_KEYS = {
    "text": ("text",),
    "prompt": ("prompt", "question", "instruction", "input", "context"),
    "answer": ("answer", "completion", "response", "output"),
}
_CHATS = ("messages", "conversations", "conversation")
_SYSTEM = ("system", "system_prompt", "system_message")
_OF_CHATS = (*_SYSTEM, "history", "tools", "functions", "documents", "chat_template_kwargs")
_IN_A_TEMPLATE = 'Put it in the prompt, as in data.prompt = "{{question}}\\n{{{key}}}\\n"'
_MEANINGFUL = {
    **dict.fromkeys(_OF_CHATS, "It needs a prompt and an answer, and a model with a chat template"),
    **dict.fromkeys(_SYSTEM, _IN_A_TEMPLATE + ", or use a model with a chat template"),
    **dict.fromkeys(("choices", "options"), _IN_A_TEMPLATE),
    **dict.fromkeys(("image", "images", "audio", "video"), "Only text can be trained on"),
}
"""The keys that can't be left out unasked, with what to do instead."""


class Pair(NamedTuple):
    prompt: str
    answer: str


class Preference(NamedTuple):
    chosen: Pair | Chat
    rejected: Pair | Chat


Example = str | Pair | Chat | Preference


def example_of(
    record: dict[str, Any], data: Data, can_chat: bool, prefers: bool
) -> tuple[Example | None, list[str]]:
    """The record's example, or None if it has no weight, and the keys that play no part in it."""
    parser = _Parser(record, data, can_chat and data.chat != "never")
    is_wanted = parser.is_wanted()
    example = parser.preference() if prefers else parser.example()
    unused = [key for key in parser.fields if key not in parser.used]
    for key in unused:
        if key in _MEANINGFUL and parser.has(key) and data.strict:
            raise BadExample(
                f"has {key!r}, which would be left out. {_MEANINGFUL[key].format(key=key)}. "
                f'To train without it, set data.ignore = ["{key}"].'
            )
    chats = [each for each in (example if prefers else [example]) if isinstance(each, Chat)]
    unknown = [key for chat in chats for message in chat.messages for key in message if key not in KNOWN_KEYS]
    return example if is_wanted else None, [
        key for key in unused if key not in _MEANINGFUL or parser.has(key)
    ] + unknown


class _Parser:
    def __init__(self, record: dict[str, Any], data: Data, can_chat: bool) -> None:
        self._record, self._data, self._can_chat = record, data, can_chat
        self._has_templates = bool(data.text or data.prompt or data.answer)
        ignored = [key.lower() for key in data.ignore]
        by_case = sorted(
            record.items(), key=lambda item: item[0].islower()
        )  # of "Text" and "text", the second
        self.fields = {key.lower(): value for key, value in by_case if key.lower() not in ignored}
        self.used: set[str] = set()

    def has(self, key: str) -> bool:
        return self.fields.get(key) not in (None, "", [], {}, "[]")

    def _take(self, *keys: str) -> Any:
        """The value of the first of the keys that is filled, unless a template has used it."""
        key = next((key for key in keys if self.has(key) and key not in self.used), "")
        self.used.add(key)
        return self.fields[key] if key else None

    def is_wanted(self) -> bool:
        is_text = self._data.text or (
            "text" in self.fields and not isinstance(self.fields.get("label"), bool)
        )
        is_named = "{label}" in self._data.prompt + self._data.answer + self._data.text
        if not (is_text or is_named) and truth(self.fields.get("label")) is False:
            raise BadExample(
                f"has {shown(self.fields['label'])} for 'label', which marks an answer that is not to be learnt. "
                'To leave such records out, set data.skip_invalid = true; to learn them, data.ignore = ["label"].'
            )
        if "{weight}" in self._data.prompt + self._data.answer + self._data.text or not self.has("weight"):
            return True
        if (is_wanted := truth(weight := self._take("weight"))) is None:
            raise BadExample(
                f"has {shown(weight)} for 'weight', and only 0 and 1 are implemented. "
                'To count all examples alike, set data.ignore = ["weight"].'
            )
        return is_wanted

    def example(self) -> str | Pair | Chat:
        if not self._has_templates and (key := next(filter(self.has, _CHATS), "")):
            return self._chat(self._turns(key), [])
        is_answered = self._data.answer or any(key in self.fields for key in _USUAL_KEYS["answer"])
        if self.has("chosen") and self.has("rejected") and not (is_answered or self._data.text):
            raise BadExample(
                "has 'chosen' and 'rejected'. To learn from them, set train.objective = \"dpo\"."
            )
        is_pair = is_answered or self._data.prompt or any(key in self.fields for key in _USUAL_KEYS["prompt"])
        if self._data.text or not is_pair:
            return self._part("text")
        return self._joined(self._prompt(), self._text_or_turns("answer"))

    def preference(self) -> Preference:
        if not (self.has("chosen") and self.has("rejected")):
            raise BadExample(
                f"has no 'chosen' and 'rejected', which DPO needs. Its keys are: {self._keys()}."
            )
        prompt: Any
        chosen: Any
        rejected: Any
        chosen, rejected = (
            self._turns(key) if self._holds_turns(key) else self._value(key) for key in ("chosen", "rejected")
        )
        if type(chosen) is not type(rejected):
            raise BadExample("has one of 'chosen' and 'rejected' as text, and the other as messages.")
        if isinstance(chosen, list) and chosen[0][0]["role"] != "assistant":  # two whole chats
            pairs = zip(chosen[:-1], rejected[:-1], strict=False)
            prompt = [one for one, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
            chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
            self.used |= {"prompt", *_CHATS}
        elif not self._data.prompt and (key := next(filter(self.has, _CHATS), "")):
            prompt = self._turns(key)
        elif self._data.prompt or any(map(self.has, _USUAL_KEYS["prompt"])) or isinstance(chosen, list):
            prompt = self._prompt()
        else:  # two whole texts, which part at a word
            prompt = re.sub(r"\s?\S*\Z", "", chosen[: shared_length(chosen, rejected)])
            chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
        used = set(self.used)
        first, self.used = self._joined(prompt, chosen), used
        return Preference(first, self._joined(prompt, rejected))

    def _is_alpaca(self) -> bool:
        others = ("prompt", "question")
        is_free = not self._data.prompt and self._data.chat != "never"
        return is_free and self.has("instruction") and not any(map(self.has, others))

    def _prompt(self) -> str | list[tuple[Message, bool]]:
        if not self._is_alpaca():
            return self._text_or_turns("prompt")
        parts = {key: self._value(key) for key in ("instruction", "input", "context") if self.has(key)}
        self.used |= {"input", "context"}
        if self._can_chat:
            return [({"role": "user", "content": "\n\n".join(parts.values())}, False)]
        return "".join(f"### {key.title()}:\n{text}\n\n" for key, text in parts.items()) + "### Response:\n"

    def _joined(self, prompt: Any, answer: Any) -> Pair | Chat:
        """A prompt and an answer, each a text or turns, as one example."""
        needs_chat = self._can_chat and any(self.has(key) and key not in self.used for key in _OF_CHATS)
        if (
            isinstance(prompt, str)
            and isinstance(answer, str)
            and not (needs_chat or self._data.chat == "always")
        ):
            return Pair(prompt, answer)
        if isinstance(prompt, str):
            prompt = [({"role": "user", "content": prompt}, False)]
        if isinstance(answer, str):
            answer = [({"role": "assistant", "content": answer}, True)]
        return self._chat(answer, [message for message, _ in prompt])

    def _chat(self, answer: list[tuple[Message, bool]], prompt: list[Message]) -> Chat:
        every = [*((message, False) for message in prompt), *answer]
        has_own = bool(every) and every[0][0]["role"] == "system"
        every[has_own:has_own] = self._history()
        if system := self._take(*_SYSTEM):
            ((message, _),) = turns([{"role": "system", "content": system}], "system", self._data)
            if has_own and plain_content(every[0][0]) != plain_content(message):
                raise BadExample("has one system prompt among its messages, and another beside them.")
            every[:has_own] = [(message, False)]
        if not any(message["role"] == "assistant" for message, _ in answer):
            raise BadExample(
                "has no message with the role 'assistant', so there is nothing to learn from it."
            )
        learnt = [place for place, (_, counts) in enumerate(every) if counts]
        return Chat([message for message, _ in every], learnt, self._variables(), self._data.strict)

    def _history(self) -> list[tuple[Message, bool]]:
        history = nested(self._take("history") or [], "history")
        if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            history = [
                {"role": role, "content": text}
                for pair in history
                for role, text in zip(("user", "assistant"), pair, strict=True)
            ]
        found = turns(history, "history", self._data)
        # Of two answers that are compared, the turns before them are the prompt.
        return [(message, counts and "chosen" not in self.used) for message, counts in found]

    def _variables(self) -> dict[str, Any]:
        variables = nested(self._take("chat_template_kwargs") or {}, "chat_template_kwargs")
        if not isinstance(variables, dict):
            raise BadExample(f"has {shown(variables)} for 'chat_template_kwargs', which should be an object.")
        for key in ("tools", "functions", "documents"):
            if not (given := nested(self._take(key), key)):
                continue
            listed = [nested(each, key) for each in given] if isinstance(given, list) else [None]
            if not all(isinstance(function_of(each), dict) for each in listed):
                raise BadExample(f"has {shown(given)} for {key!r}, which should be a list of objects.")
            if key == "functions":
                key, listed = "tools", [{"type": "function", "function": each} for each in listed]
            variables = variables | {key: variables.get(key, []) + listed}
        return variables

    def _turns(self, key: str) -> list[tuple[Message, bool]]:
        self.used.add(key)
        return turns(self.fields[key], key, self._data)

    def _holds_turns(self, key: str) -> bool:
        if isinstance(value := self.fields.get(key), str):  # as a table's cell has them
            return bool(re.match(r'\[\s*\{\s*"(role|content|from)"\s*:', value)) and self._can_chat
        return isinstance(value, list | dict) and self.has(key)

    def _text_or_turns(self, part: str) -> str | list[tuple[Message, bool]]:
        filled = list(filter(self.has, _USUAL_KEYS[part]))
        if not getattr(self._data, part) and len(filled) == 1 and self._holds_turns(filled[0]):
            return self._turns(filled[0])
        return self._part(part)

    def _keys(self) -> str:
        return ", ".join(repr(key[:40]) for key in itertools.islice(self._record, 10)) or "none"

    def _lacking(self, what: str, part: str) -> BadExample:
        return BadExample(
            f"has no {what}. Its keys are: {self._keys()}. Name them in data.text, or in data.prompt and "
            f'data.answer, as in data.{part} = "{{KEY}}".'
        )

    def _value(self, key: str) -> str:
        """A key's value as text. A list of texts is given as lettered lines."""
        self.used.add(key.lower())
        match value := self._record[key] if key in self._record else self.fields[key.lower()]:
            case str():
                return value
            case int() if not isinstance(value, bool):
                return str(value)
            case [str(), *_] if len(value) <= 26 and all(isinstance(each, str) for each in value):
                return "\n".join(f"{chr(ord('A') + place)}. {each}" for place, each in enumerate(value))
        raise BadExample(f"has {shown(value)} for {key!r}, which should be text in quotes.")

    def _part(self, part: str) -> str:
        """The text, prompt or answer: by the config's template, or else from the one usual key that is filled."""

        def text_at(field: re.Match[str]) -> str:
            if field[1] not in self._record and field[1].lower() not in self.fields:
                raise self._lacking(repr(field[1]), part)
            return self._value(field[1])

        if template := getattr(self._data, part):
            return FIELD.sub(text_at, template)
        if not (usual := [key for key in _USUAL_KEYS[part] if key in self.fields]):
            raise self._lacking(part, part)
        self.used.update(usual)
        first, *others = filled = list(filter(self.has, usual)) or usual[:1]
        if others:
            template = r"\n".join(f"{{{key}}}" for key in filled)
            raise BadExample(
                f'has {" and ".join(map(repr, filled))}. Say what the {part} is, as in data.{part} = "{template}".'
            )
        if isinstance(self.fields[first], list):
            raise BadExample(
                f"has {shown(self.fields[first])} for {first!r}, which should be text in quotes."
            )
        return self._value(first)
