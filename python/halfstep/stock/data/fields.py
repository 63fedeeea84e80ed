"""The fields of one row, and which of them the model sees. Errors are worded to follow "line 3"."""

import json
from typing import Any

from ...errors import Invalid
from .rows import Row

# What public data sets call the parts of a prompt, in the order in which they are read.
PROMPT_NAMES = (
    *("system", "system_prompt", "instruction", "context", "article", "document", "input"),
    *("question", "query", "problem", "prompt"),
)
ANSWER_NAMES = (
    *("completion", "output", "response", "answer", "target", "solution", "summary", "chosen"),
)
OTHER_CONTENT = (
    *("text", "text_pair", "title", "body", "content", "rejected", "answers", "messages"),
    *("conversations", "tools", "labels", "label", "choices", "reasoning", "reasoning_content"),
    *("thinking", "history", "input_ids"),
)
PROSE_SPACES = 8  # Dates, titles of sources and the like have fewer words.


def looks_like_content(name: str, value: Any) -> bool:
    if value is None or (isinstance(value, str | list | dict) and not value):
        return False
    is_prose = isinstance(value, str) and value.count(" ") >= PROSE_SPACES
    return is_prose or name.lower() in (*PROMPT_NAMES, *ANSWER_NAMES, *OTHER_CONTENT)


def _lookup(row: Any, name: str) -> Any:
    if not isinstance(row, dict):
        return None
    if name in row:
        return row[name]
    for key, value in row.items():
        if key.lower() == name.lower():
            return value
    outer, dot, inner = name.partition(".")
    return _lookup(_lookup(row, outer), inner) if dot else None


def parsed(value: Any, name: str) -> Any:
    """A list or an object, which a table or a data set may hold as the text of its JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise Invalid(f"has a `{name}` that is text, but must be a list or its JSON") from None


class Fields:
    """A name may be in any letter case, and a dot in it goes into an object."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self._used: set[str] = set()
        self._texts: list[str] = []

    def has(self, name: str) -> bool:
        return _lookup(self.row, name) is not None

    def first_of(self, *names: str) -> str | None:
        return next(filter(self.has, names), None)

    def peek(self, name: str) -> Any:
        return _lookup(self.row, name)

    def take(self, name: str | None) -> Any:
        """Returns the value, or None, and counts the field as seen."""
        if name is None:
            return None
        self._used |= {name.lower(), name.lower().partition(".")[0]}
        return self.peek(name)

    def require(self, name: str, setting: str) -> Any:
        if not self.has(name):
            raise self.missing(name, setting)
        return self.take(name)

    def text(self, name: str, setting: str) -> str:
        """A plus in `name` joins fields, with a line for each that has text."""
        parts = [name] if self.has(name) else name.split("+")
        if not any(map(self.has, parts)):
            raise self.missing(name, setting)
        text = ""
        for part in filter(self.has, parts):
            if not isinstance(value := self.take(part), str):
                raise Invalid(f"has a `{part}` that is a {type(value).__name__}, but must be text")
            self._texts.append(value)
            text += value + "\n" * (len(parts) > 1 and bool(value))
        return text

    def missing(self, name: str, setting: str) -> Invalid:
        names = ", ".join(key for key, value in self.row.items() if value is not None)[:200]
        texts = {key.lower(): key for key, value in self.row.items() if isinstance(value, str)}
        prompts = [texts[known] for known in PROMPT_NAMES if known in texts]
        answers = [texts[known] for known in ANSWER_NAMES if known in texts]
        lists = [k for k, v in self.row.items() if v and isinstance(v, list | dict)]
        if setting == "data.rejected_field" or name == "chosen":
            advice = f"preference pairs need it, so set {setting}, or else another `task`"
        elif prompts and answers:
            advice = f"set data.text_field={'+'.join(prompts)} and data.target_field={answers[0]}"
        elif lists and isinstance(inner := self.row[lists[0]], dict):
            advice = f"set {setting}, in which a dot goes into an object: {lists[0]}.{min(inner)}"
        elif lists and isinstance(inner[0], dict):
            advice = f"if `{lists[0]}` is a chat, set data.messages_field={lists[0]}"
        else:
            advice = f"set {setting} to one of those (a table's first row must name its columns)"
        return Invalid(f"has no `{name}`, only {{{names}}}; {advice}")

    def unused(self) -> set[str]:
        """The fields that look like content or a label, and that the model sees nothing of."""
        return {
            key[:40]
            for key, value in self.row.items()
            if key.lower() not in self._used
            and looks_like_content(key, value)
            # Some data sets have the parts of their `text` beside it.
            and (
                not isinstance(value, str)
                or key.lower().startswith("label")
                or not any(value in text for text in self._texts)
            )
        }
