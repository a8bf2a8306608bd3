"""Rendering a chat as the text that a model was trained on, with the Jinja template of its tokenizer."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from jinja2 import TemplateSyntaxError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...models.pretrained import read_json
from ..errors import CommandError
from .records import BadExample, Chat

NO_TEMPLATE = "a chat needs a pretrained model with a chat template, as most that are named Instruct have"


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)


class ChatTemplate:
    def __init__(self, folder: Path) -> None:
        file, own_file = folder / "tokenizer_config.json", folder / "chat_template.jinja"
        config = read_json(file) if file.exists() else {}
        source = own_file.read_text("utf-8-sig") if own_file.exists() else config.get("chat_template")
        if isinstance(source, list):
            source = next((each["template"] for each in source if each["name"] == "default"), None)
        if not source:
            raise CommandError(NO_TEMPLATE)
        # It was downloaded, so it runs in a sandbox. The settings and names are those that its author relied on.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime, "tools": None}
        environment.globals |= {
            key: token["content"] if isinstance(token, dict) else token
            for key, token in config.items()
            if key.endswith("_token") and token
        }
        try:
            self._template = environment.from_string(source)
        except TemplateSyntaxError as error:
            raise CommandError(f"the model's chat template can't be read: {error}") from None

    def text(self, chat: Chat, awaits_answer: bool = False) -> str:
        try:
            return self._template.render(messages=chat, add_generation_prompt=awaits_answer)
        except Exception as error:  # a template is a program
            raise BadExample(f"doesn't suit the model's chat template: {error}") from None

    def answers(self, chat: Chat, text: str) -> Iterator[range]:
        """The spans of the chat's text that the assistant writes, each with its end-of-turn marker."""
        for turn, message in enumerate(chat):
            if message["role"] == "assistant":
                before, after = self.text(chat[:turn], True).rstrip(" "), self.text(chat[: turn + 1]).rstrip()
                if not (text.startswith(after) and after.startswith(before)):
                    raise BadExample(
                        "has earlier turns that the model's chat template rewrites. Give it as a prompt and an answer."
                    )
                yield range(len(before), len(after))
