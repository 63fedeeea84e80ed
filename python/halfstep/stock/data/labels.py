"""A classifier's classes, from the labels in its training data."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from ...errors import Invalid
from .fields import Fields
from .rows import ClassName

MAX_CLASSES = 10_000
LABEL_NAMES = ("label", "labels")
WHOLE_NUMBER = re.compile(r"(0|-?[1-9]\d*)(\.0+)?")


def label_of(fields: Fields, data: Any) -> str:
    """A row's label as text, or "" if it has none. 1, 1.0 and "1" are the same label."""
    name = data.target_field or fields.first_of(*LABEL_NAMES) or "label"
    if name.lower() not in map(str.lower, fields.row) and not fields.has(name):
        raise fields.missing(name, "data.target_field")
    value = fields.take(name)
    if isinstance(value, ClassName):
        return value
    if isinstance(value, list | dict):
        raise Invalid(f"has several values in `{name}`, but a sample must have one label")
    text = "" if value is None else str(value).strip()
    if re.fullmatch(r"-?\d*[.,]\d+", text) and not WHOLE_NUMBER.fullmatch(text):
        raise Invalid(
            f"has the label {text}, but a class is a name or a whole number; "
            "correct the row, or data.target_field"
        )
    if number := WHOLE_NUMBER.fullmatch(text):
        return number[1]
    return text.lower() if text.lower() in ("true", "false") else text


class Classes:
    """The classes' names in the order of their ids."""

    def __init__(self, names: list[str], by_number: bool = False) -> None:
        self.names = names
        self._ids = {name.lower(): i for i, name in enumerate(names)}
        self._ids |= {name: i for i, name in enumerate(names)}
        if by_number:
            self._ids = {str(i): i for i in range(len(names))} | self._ids

    def find(self, label: str) -> int | None:
        return self._ids.get(label, self._ids.get(label.lower()))

    def id_of(self, label: str) -> int:
        if (found := self.find(label)) is None:
            known = ", ".join(self.names[:20])
            raise Invalid(f'has the label "{label}", which data.train lacks; it has {known}')
        return found


def _as_meant(label: str) -> str:
    """Without what tells two typings of one name apart."""
    return " ".join(unicodedata.normalize("NFKC", label).lower().split()).rstrip(".")


def find_classes(labels: Iterable[str], own_names: list[str] | None) -> Classes:
    """`own_names` are those of a model that is a classifier already. They stay if they fit."""
    seen: set[str] = set()
    listed: list[str] = []
    for label in filter(None, labels):
        listed = getattr(label, "names", listed)
        seen.add(str(label))
        if len(seen) > MAX_CLASSES:
            raise Invalid(f"it has over {MAX_CLASSES:,} labels; is data.target_field right?")
    if own_names:
        own = Classes(own_names, by_number=True)
        if all(own.find(label) is not None for label in seen):
            return own
    if listed and seen <= set(listed):
        return Classes(list(listed), by_number=True)
    spellings = {_as_meant(label): label for label in sorted(seen)}
    if twins := sorted(seen - set(spellings.values())):
        other = spellings[_as_meant(twins[0])]
        raise Invalid(f'it has the labels "{twins[0]}" and "{other}"; spell each class one way')
    if len(seen) < 2:
        raise Invalid(f"a classifier needs two labels or more, but it has {len(seen)}")
    if not all(map(WHOLE_NUMBER.fullmatch, seen)):
        return Classes(sorted(seen))
    numbers = sorted(map(int, seen))
    if numbers[0] == -1 and len(numbers) > 2 and numbers[1] == 0 and numbers[-1] > 1:
        raise Invalid("it has the label -1, which often means none; remove such rows, or rename it")
    # Numbers from 0 are the ids themselves, even if the data lacks one of them.
    are_ids = numbers[0] == 0 and numbers[-1] < 2 * len(numbers)
    return Classes(list(map(str, range(numbers[-1] + 1) if are_ids else numbers)))
