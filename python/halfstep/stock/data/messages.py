"""Brings the turns of a chat, in any of the usual forms, to the one that templates take."""

import difflib
import json
from typing import Any

from ...errors import Invalid
from .fields import Fields, parsed

Message = dict[str, Any]
MAX_MESSAGES = 1000
ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "chatbot", "model", "ai", "bard"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
    "function_call": "assistant",
}
# The keys with which fine-tuning tools mark a turn, each with the value that leaves it out.
MARKS = {
    **dict.fromkeys(("weight", "train", "training", "trainable", "learn", "loss"), False),
    **dict.fromkeys(("loss_mask", "step_loss_mask", "loss_weight", "loss_scale"), False),
    "masked": True,
}


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def is_learnt(message: Message) -> bool:
    is_left_out = any(message.get(key) == value for key, value in MARKS.items())
    return bool(message["role"] == "assistant") and not is_left_out


def _joined(parts: list[Any]) -> str:
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    for part, text in zip(parts, texts, strict=True):
        if not isinstance(text, str):
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            raise Invalid(f"with a part of the type {kind}, but only text can be learnt from")
    return "".join(texts)  # type: ignore[arg-type]


def _read_message(given: Any) -> Message:
    if not isinstance(given, dict):
        raise Invalid("that is not an object with a `role` and a `content`")
    message = dict(given)
    if "role" not in message and "from" in message:  # ShareGPT's names.
        message["role"], message["content"] = message.pop("from"), message.pop("value", None)
        if isinstance(speaker := message["role"], str) and speaker.strip().lower() not in ROLES:
            raise Invalid(f'from "{speaker[:40]}", who must be human, gpt, system or tool')
    if not isinstance(role := message.get("role"), str):
        raise Invalid("without a `role` that is text")
    if (name := role.strip().lower()) not in ROLES and difflib.get_close_matches(
        name, ["assistant"], cutoff=0.8
    ):
        raise Invalid(f'with the role "{role}", but only "assistant" is learnt; rename it')
    message["role"] = ROLES.get(name, role)
    if isinstance(message.get("content"), list):
        message["content"] = _joined(message["content"])
    calls = parsed(message.pop("function_call", None), "function_call")
    if name == "function_call":
        calls, message["content"] = parsed(message["content"], "value"), None
    if calls:
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    elif isinstance(message.get("tool_calls"), str):
        message["tool_calls"] = parsed(message["tool_calls"], "tool_calls")
    content = message.get("content")
    if not isinstance(content, str) and not (message.get("tool_calls") and content is None):
        raise Invalid("without a `content` that is text")
    for key in MARKS:
        if message.get(key) not in (None, 0, 1):
            raise Invalid(f"whose `{key}` is {message[key]}, but must be 1 or 0")
    if message.get("mask") is not None:
        raise Invalid(
            "with a `mask`, which some tools set to learn a turn and others to leave it out; "
            "rename it to `train` or to `masked`"
        )
    return message


def read_messages(value: Any, name: str) -> list[Message]:
    """`value` is the field `name`: a list of turns, one turn, or the JSON of either."""
    value = parsed(value, name)
    if not (turns := [value] if isinstance(value, dict) else value) or not isinstance(turns, list):
        raise Invalid(f"has a `{name}` that is not a list of turns")
    if len(turns) > MAX_MESSAGES:
        raise Invalid(f"has {len(turns)} messages, but the limit is {MAX_MESSAGES}; split the chat")
    messages = []
    for number, given in enumerate(turns, 1):
        try:
            messages.append(_read_message(given))
        except Invalid as error:
            raise Invalid(f"has a message, number {number}, {error}") from None
    return messages


def with_system(fields: Fields, messages: list[Message]) -> list[Message]:
    """Puts a row's own `system` field first, unless the chat has such a turn."""
    name = fields.first_of("system", "system_prompt")
    if name is None or messages[0]["role"] == "system" or not (text := fields.text(name, name)):
        return messages
    return [turn("system", text), *messages]


def with_parsed_arguments(messages: list[Message]) -> list[Message]:
    """OpenAI's form has a call's arguments as the text of their JSON, and most templates not."""

    def convert(call: Any) -> Any:
        if not isinstance(call, dict):
            return call
        if "function" in call:
            return call | {"function": convert(call["function"])}
        try:
            arguments = json.loads(call["arguments"])
        except (KeyError, TypeError, ValueError):
            return call
        return call | {"arguments": arguments} if isinstance(arguments, dict) else call

    return [
        m | {"tool_calls": list(map(convert, m["tool_calls"]))} if m.get("tool_calls") else m
        for m in messages
    ]
