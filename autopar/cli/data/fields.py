"""A record's fields, by any case of their keys, and which of them have been used."""

import itertools
import re
from typing import Any

from ..config import FIELD, Data
from .messages import Turn, shown, turns
from .readers import BadExample

USUAL_KEYS = {
    "text": ("text",),
    "prompt": ("prompt", "question", "instruction", "input", "context"),
    "answer": ("answer", "completion", "response", "output"),
}
_TURNS_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']\s*:""")
"""How messages begin in a table's cell: as JSON, or as Python prints them, which is refused."""


class Fields:
    def __init__(self, record: dict[str, Any], data: Data) -> None:
        self._record, self._data = record, data
        ignored = [key.lower() for key in data.ignore]
        # Of "Text" and "text", the second counts.
        by_case = sorted(record.items(), key=lambda item: item[0].islower())
        self.fields = {key.lower(): value for key, value in by_case if key.lower() not in ignored}
        self.used: set[str] = set()
        self.lettered: list[str] = []
        """The texts of a list that `value` has given letters."""

    def has(self, key: str) -> bool:
        return self.fields.get(key) not in (None, "", [], {}, "[]")

    def take(self, *keys: str) -> Any:
        """The value of the first of the keys that is filled, unless a template has used it."""
        key = next((key for key in keys if self.has(key) and key not in self.used), "")
        self.used.add(key)
        return self.fields[key] if key else None

    def turns(self, key: str) -> list[Turn]:
        self.used.add(key)
        return turns(self.fields[key], key, self._data)

    def holds_turns(self, key: str) -> bool:
        if isinstance(value := self.fields.get(key), str):
            return bool(_TURNS_AS_TEXT.match(value)) and self._data.chat != "never"
        return isinstance(value, list | dict) and self.has(key)

    def text_or_turns(self, part: str) -> str | list[Turn]:
        filled = list(filter(self.has, USUAL_KEYS[part]))
        if not getattr(self._data, part) and len(filled) == 1 and self.holds_turns(filled[0]):
            return self.turns(filled[0])
        return self.part(part)

    def key_names(self) -> str:
        return ", ".join(repr(key[:40]) for key in itertools.islice(self._record, 10)) or "none"

    def _lacking(self, what: str, part: str) -> BadExample:
        return BadExample(
            f"has no {what}. Its keys are: {self.key_names()}. Name them in data.text, or in data.prompt and "
            f'data.answer, as in data.{part} = "{{KEY}}".'
        )

    def value(self, key: str) -> str:
        """A key's value as text. A list of texts is given as lettered lines."""
        self.used.add(key.lower())
        match value := self._record[key] if key in self._record else self.fields[key.lower()]:
            case str():
                return value
            case int() if not isinstance(value, bool):
                return str(value)
            case [str(), *_] if len(value) <= 26 and all(isinstance(each, str) for each in value):
                self.lettered += value
                return "\n".join(f"{chr(ord('A') + place)}. {each}" for place, each in enumerate(value))
        raise BadExample(f"has {shown(value)} for {key!r}, which should be text in quotes.")

    def part(self, part: str) -> str:
        """The text, prompt or answer: by the config's template, or else from the one usual key that is filled."""

        def text_at(field: re.Match[str]) -> str:
            if field[1] not in self._record and field[1].lower() not in self.fields:
                raise self._lacking(repr(field[1]), part)
            return self.value(field[1])

        if template := getattr(self._data, part):
            return FIELD.sub(text_at, template)
        if not (usual := [key for key in USUAL_KEYS[part] if key in self.fields]):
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
        return self.value(first)
