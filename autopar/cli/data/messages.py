"""Chats in OpenAI's and ShareGPT's forms, as the messages that a chat template takes."""

import os
from typing import Any, NamedTuple

import msgspec

from ..config import Data
from .readers import BadExample

Message = dict[str, Any]
Turn = tuple[Message, bool]
"""A message, and whether the loss counts it."""

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user", "function": "tool", "observation": "tool", "function_response": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant")
_WEIGHTS = ("weight", "train", "loss")
"""The keys by which a message says whether it is to be learnt."""
REASONING = ("reasoning_content", "reasoning", "thinking")
KNOWN_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", *REASONING}


class Chat(NamedTuple):
    messages: list[Message]
    learnt: list[int]
    """The places of the assistant's turns that the loss counts."""
    variables: dict[str, Any]
    """What else the template is given, such as `tools`."""
    is_strict: bool
    """Whether it is refused if the template leaves some of it out."""


def shown(value: Any) -> str:
    return msgspec.json.encode(value, enc_hook=repr).decode()[:40]


def shared_length(one: str, other: str) -> int:
    """The length of the start that two texts have in common."""
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071


def nested(value: Any, key: str) -> Any:
    """A list or an object, which a table's cell holds as JSON."""
    try:
        return msgspec.json.decode(value) if isinstance(value, str) else value
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadExample(f"has {shown(value)} for {key!r}, which can't be read as JSON: {error}.") from None


def truth(value: Any) -> bool | None:
    """What a flag says, as any format spells it, or None if it is no flag."""
    return {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}.get(
        str(value).strip().lower()
    )


def turns(given: Any, key: str, data: Data) -> list[Turn]:
    given = nested(given, key)
    listed = given if isinstance(given, list) else [given]
    if not all(isinstance(each, dict) and ("role" in each or "from" in each) for each in listed):
        raise BadExample(f'has {key!r} that aren\'t a list of {{"role": "...", "content": "..."}}.')
    return [
        _turn(
            {name: value for name, value in each.items() if value is not None and name not in data.ignore},
            data.strict,
        )
        for each in listed
    ]


def _turn(message: Message, is_strict: bool) -> Turn:
    message = {{"from": "role", "value": "content"}.get(key, key): value for key, value in message.items()}
    if (role := str(message.get("role")).strip().lower()) not in _ROLES and is_strict:
        raise BadExample(
            f"has the unknown role {shown(message.get('role'))}. Use system, user, assistant or tool."
        )
    message["role"] = _ROLES.get(role, message.get("role"))
    calls = message.pop("content", None) if role == "function_call" else message.pop("function_call", None)
    if calls:
        calls = nested(calls, "function_call")
        listed = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [{"type": "function", "function": call} for call in listed]
    if calls := message.get("tool_calls"):
        calls = message["tool_calls"] = nested(calls, "tool_calls")
        if not (isinstance(calls, list) and all(isinstance(function_of(call), dict) for call in calls)):
            raise BadExample(f"has {shown(calls)} for 'tool_calls', which should be a list of objects.")
    if "content" not in message and not calls:
        raise BadExample(f"has a message of the {message['role']} without 'content'.")
    plain_content(message)
    flags = {key: message.pop(key) for key in _WEIGHTS if key in message}
    if isinstance(message.get("label"), bool):  # any other label names a class
        flags["label"] = message.pop("label")
    for key, flag in flags.items():
        if truth(flag) is None:
            raise BadExample(f"has a message whose {key!r} is {shown(flag)}. Only 0 and 1 are implemented.")
    return message, message["role"] == "assistant" and all(map(truth, flags.values()))


def function_of(call: Any) -> Any:
    """The object with the name of a tool or of a call, which OpenAI's form wraps in another."""
    return call.get("function", call) if isinstance(call, dict) else None


def arguments_as_text(chat: Chat) -> list[str]:
    """The arguments of those tool calls that have them as JSON in a text, as OpenAI's do."""
    calls = (function_of(call) for message in chat.messages for call in message.get("tool_calls") or [])
    return [call["arguments"] for call in calls if isinstance(call.get("arguments"), str)]


def plain_content(message: Message) -> str:
    """The message's content as one text."""
    match content := message.get("content", ""):
        case str():
            return content
        case list() if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            return "".join(part["text"] for part in content)
        case dict() | list() if message["role"] in ("tool", "ipython"):
            return msgspec.json.format(msgspec.json.encode(content), indent=0).decode()
    raise BadExample(f"has a message whose content is {shown(content)}. Only text can be trained on.")
