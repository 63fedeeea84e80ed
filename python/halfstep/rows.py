"""Messages as the plain values that `halfstep --json` prints."""

import math
from typing import Any

Row = dict[str, Any]


def _number(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _config(value: Any) -> Any:
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    if hasattr(value, "keys"):
        return {key: _config(value[key]) for key in sorted(value.keys())}
    return [_config(item) for item in value] if hasattr(value, "items") else value


def _value(field: Any, value: Any) -> Any:
    if field.enum_type:
        # Every name has the prefix of the first, which ends in UNSPECIFIED.
        prefix = field.enum_type.values[0].name.rindex("_") + 1
        return field.enum_type.values_by_number[value].name[prefix:].lower()
    if not field.message_type:
        return _number(value) if isinstance(value, float) else value
    if field.message_type.name == "Timestamp":
        return (value.seconds * 10**6 + value.nanos // 1000) / 1e6
    return _config(value) if field.message_type.name == "Struct" else row(value)


def row(message: Any) -> Row:
    values: Row = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.has_presence:
            if message.HasField(field.name):
                values[field.name] = _value(field, value)
        elif isinstance(value, str | int | float):
            values[field.name] = _value(field, value)
        elif field.message_type and field.message_type.GetOptions().map_entry:
            if value:
                values[field.name] = {key: _number(value[key]) for key in sorted(value)}
        elif value or not field.message_type:
            values[field.name] = [_value(field, item) for item in value]
    return values


def event_row(event: Any) -> Row:
    """A line of history.jsonl."""
    values, kind = row(event), event.WhichOneof("kind")
    return {"event": kind, "time": values["time"], **values[kind]}
