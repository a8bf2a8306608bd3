"""Parsing a JSON Lines record: a text, a prompt with its answer, or a chat."""

import itertools
import re
from typing import Any, NamedTuple

import msgspec

from ..config import FIELD, Data

_USUAL_KEYS = {
    "text": ("text",),
    "prompt": ("prompt", "question", "instruction", "input", "context"),
    "answer": ("answer", "completion", "response", "output"),
}
_ONE_A_LINE = "JSON Lines has one whole object on each line. `jq -c '.[]'` makes that of a JSON array."


class BadExample(Exception):
    """An invalid record. Its message continues a sentence that begins "line 3, "."""


class Pair(NamedTuple):
    prompt: str
    answer: str


Chat = list[dict[str, Any]]
Example = str | Pair | Chat


def parsed(line: str, data: Data) -> Example:
    try:
        record = msgspec.json.decode(line)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadExample(f"can't be read: {error}. {_ONE_A_LINE}") from None
    if not isinstance(record, dict):
        raise BadExample(f"is no JSON object. {_ONE_A_LINE}")
    if "messages" in record and not (data.text or data.prompt or data.answer):
        return _chat(record["messages"])
    has_pair_key = not record.keys().isdisjoint(_USUAL_KEYS["prompt"] + _USUAL_KEYS["answer"])
    if data.prompt or data.answer or (has_pair_key and not data.text):
        return Pair(_part("prompt", record, data), _part("answer", record, data))
    return _part("text", record, data)


def _chat(messages: Any) -> Chat:
    for message in messages if isinstance(messages, list) else [None]:
        match message:
            case {"role": str(), "content": str()}:
                continue
        raise BadExample('has "messages" that aren\'t a list of {"role": "...", "content": "..."}.')
    if not any(message["role"] == "assistant" for message in messages):
        raise BadExample("has no message with the role 'assistant', so there is nothing to learn from it.")
    return messages


def _part(part: str, record: dict[str, Any], data: Data) -> str:
    """A record's text, prompt or answer: by the config's template, or else from the one usual key that it has."""

    def lacking(what: str) -> BadExample:
        keys = ", ".join(repr(key[:40]) for key in itertools.islice(record, 10)) or "none"
        return BadExample(
            f"has no {what}. Its keys are: {keys}. Name them in data.text, or in data.prompt and data.answer, "
            f'as in data.{part} = "{{KEY}}".'
        )

    def text_at(field: re.Match[str]) -> str:
        if (key := field[1]) not in record:
            raise lacking(repr(key))
        if not isinstance(record[key], str):
            found = msgspec.json.encode(record[key]).decode()[:40]
            raise BadExample(f"has {found} for {key!r}, which should be text in quotes.")
        return record[key]

    if not (template := getattr(data, part)):
        usual = [key for key in _USUAL_KEYS[part] if key in record]
        if not usual:
            raise lacking(part)
        filled = [key for key in usual if record[key]] or usual[:1]
        template = r"\n".join(f"{{{key}}}" for key in filled)
        if filled[1:]:
            raise BadExample(
                f'has {" and ".join(map(repr, filled))}. Say what the {part} is, as in data.{part} = "{template}".'
            )
    return FIELD.sub(text_at, template)
