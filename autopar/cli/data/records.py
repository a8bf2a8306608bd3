"""Turning a record into an example: a text, a prompt with its answer, a chat, or two of which one is preferred.

Each key is used, refused if it would change the example's meaning, or else reported as unused.
"""

import itertools
import re
from typing import Any, NamedTuple

from ..config import Data
from .fields import USUAL_KEYS, Fields
from .messages import (
    KNOWN_KEYS,
    Chat,
    Message,
    Turn,
    function_of,
    nested,
    plain_content,
    shared_length,
    shown,
    truth,
    turns,
)
from .readers import BadExample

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
    named = [key for key in unused if key not in _MEANINGFUL or parser.has(key)]
    return example if is_wanted else None, named + unknown


class _Parser(Fields):
    def __init__(self, record: dict[str, Any], data: Data, can_chat: bool) -> None:
        super().__init__(record, data)
        self._can_chat, self._templates = can_chat, data.text + data.prompt + data.answer

    def is_wanted(self) -> bool:
        is_text = self._data.text or (
            "text" in self.fields and not isinstance(self.fields.get("label"), bool)
        )
        if not (is_text or "{label}" in self._templates) and truth(self.fields.get("label")) is False:
            raise BadExample(
                f"has {shown(self.fields['label'])} for 'label', which marks an answer that is not to be learnt. "
                'To leave such records out, set data.skip_invalid = true; to learn them, data.ignore = ["label"].'
            )
        if "{weight}" in self._templates or not self.has("weight"):
            return True
        if (is_wanted := truth(weight := self.take("weight"))) is None:
            raise BadExample(
                f"has {shown(weight)} for 'weight', and only 0 and 1 are implemented. "
                'To count all examples alike, set data.ignore = ["weight"].'
            )
        return is_wanted

    def example(self) -> str | Pair | Chat:
        if not self._templates and (key := next(filter(self.has, _CHATS), "")):
            chat = self.turns(key)
            is_open = self._can_chat and chat and chat[-1][0]["role"] != "assistant"
            if is_open and any(map(self.has, USUAL_KEYS["answer"])):
                return self._joined(chat, self.text_or_turns("answer"))
            return self._chat(chat, [])
        is_answered = self._data.answer or any(key in self.fields for key in USUAL_KEYS["answer"])
        if self.has("chosen") and self.has("rejected") and not (is_answered or self._data.text):
            raise BadExample(
                "has 'chosen' and 'rejected'. To learn from them, set train.objective = \"dpo\"."
            )
        is_pair = is_answered or self._data.prompt or any(key in self.fields for key in USUAL_KEYS["prompt"])
        if self._data.text or not is_pair:
            return self.part("text")
        prompt, answer = self._prompt(), self.text_or_turns("answer")
        if self.lettered and (number := str(answer).strip()).isdigit() and number not in self.lettered:
            raise BadExample(
                f"has the answer {number}, but its choices are lettered. Write the letter or the choice's text."
            )
        return self._joined(prompt, answer)

    def preference(self) -> Preference:
        if not (self.has("chosen") and self.has("rejected")):
            raise BadExample(
                f"has no 'chosen' and 'rejected', which DPO needs. Its keys are: {self.key_names()}."
            )
        prompt: Any
        chosen: Any
        rejected: Any
        chosen, rejected = (
            self.turns(key) if self.holds_turns(key) else self.value(key) for key in ("chosen", "rejected")
        )
        if type(chosen) is not type(rejected):
            raise BadExample("has one of 'chosen' and 'rejected' as text, and the other as messages.")
        if isinstance(chosen, list) and chosen[0][0]["role"] != "assistant":  # two whole chats
            start = self.turns("prompt") if self.holds_turns("prompt") else []
            if chosen[: len(start)] != start:
                chosen, rejected = start + chosen, start + rejected
            pairs = zip(chosen[:-1], rejected[:-1], strict=False)
            prompt = [one for one, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
            chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
            self.used |= {"prompt", *_CHATS}
        elif not self._data.prompt and (key := next(filter(self.has, _CHATS), "")):
            prompt = self.turns(key)
        elif self._data.prompt or any(map(self.has, USUAL_KEYS["prompt"])) or isinstance(chosen, list):
            prompt = self._prompt()
        else:  # two whole texts, which part at a word
            prompt = re.sub(r"\s?\S*\Z", "", chosen[: shared_length(chosen, rejected)])
            chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
        used = set(self.used)
        first, self.used = self._joined(prompt, chosen), used
        return Preference(first, self._joined(prompt, rejected))

    def _is_alpaca(self) -> bool:
        is_free = not self._data.prompt and self._data.chat != "never"
        return is_free and "instruction" in self.fields and not (self.has("prompt") or self.has("question"))

    def _prompt(self) -> str | list[Turn]:
        if not self._is_alpaca():
            return self.text_or_turns("prompt")
        parts = {key: self.value(key) for key in ("instruction", "input", "context") if self.has(key)}
        self.used |= {"instruction", "input", "context"}
        if self._can_chat:
            return [({"role": "user", "content": "\n\n".join(parts.values())}, False)]
        return "".join(f"### {key.title()}:\n{text}\n\n" for key, text in parts.items()) + "### Response:\n"

    def _joined(self, prompt: Any, answer: Any) -> Pair | Chat:
        """A prompt and an answer, each a text or turns, as one example."""
        # Even an empty key makes a chat, or a file's records would be trained on in two forms.
        is_chat = self._data.chat == "always" or (
            self._can_chat and (self.fields.keys() & _OF_CHATS) - self.used
        )
        if isinstance(prompt, str) and isinstance(answer, str) and not is_chat:
            return Pair(prompt, answer)
        if isinstance(prompt, str):
            prompt = [({"role": "user", "content": prompt}, False)]
        if isinstance(answer, str):
            answer = [({"role": "assistant", "content": answer}, True)]
        return self._chat(answer, [message for message, _ in prompt])

    def _chat(self, answer: list[Turn], prompt: list[Message]) -> Chat:
        every = [*((message, False) for message in prompt), *answer]
        has_own = bool(every) and every[0][0]["role"] == "system"
        every[has_own:has_own] = self._history()
        if system := self.take(*_SYSTEM):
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

    def _history(self) -> list[Turn]:
        history = nested(self.take("history") or [], "history")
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
        variables = nested(self.take("chat_template_kwargs") or {}, "chat_template_kwargs")
        if not isinstance(variables, dict):
            raise BadExample(f"has {shown(variables)} for 'chat_template_kwargs', which should be an object.")
        for key in ("tools", "functions", "documents"):
            if not (given := nested(self.take(key), key)):
                continue
            listed = [nested(each, key) for each in given] if isinstance(given, list) else [None]
            if not all(isinstance(function_of(each), dict) for each in listed):
                raise BadExample(f"has {shown(given)} for {key!r}, which should be a list of objects.")
            if key == "functions":
                key, listed = "tools", [{"type": "function", "function": each} for each in listed]
            variables = variables | {key: variables.get(key, []) + listed}
        return variables
