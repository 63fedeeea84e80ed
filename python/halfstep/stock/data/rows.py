"""Reads JSON, Parquet, Arrow and tables as rows, with only a few in memory at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import pyarrow
import pyarrow.parquet

from ...errors import Invalid
from .files import MAX_LINE, DataFile
from .tables import read_table

Row = dict[str, Any]
Rows = Iterator[tuple[int, Row]]  # Each with its line, or in Parquet and Arrow its number from 1.
ROW_KINDS = ("jsonl", "csv", "tsv", "parquet", "arrow")
BATCH_ROWS = 256
PIECE = 1 << 16
BETWEEN_OBJECTS = re.compile(r"[\s,\[\]]*")
LONE_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class ClassName(str):
    """A label that Arrow stored as a number, with the names of all the classes in their order."""

    names: list[str]


def _read_json(file: DataFile) -> Rows:
    """Objects in a list, on a line each, or one after another in any layout."""
    pieces, decoder = file.pieces(PIECE), json.JSONDecoder()
    text, at, line, depth, has_ended = "", 0, 1, 0, False
    while True:
        gap = BETWEEN_OBJECTS.match(text, at)
        assert gap is not None
        at, line = gap.end(), line + gap[0].count("\n")
        depth += gap[0].count("[") - gap[0].count("]")
        try:
            row, end = decoder.raw_decode(text, at)
        except (json.JSONDecodeError, RecursionError) as error:
            if has_ended and at == len(text):
                break
            # With a whole line after the fault, more text would not cure it.
            place = getattr(error, "pos", at)
            if has_ended or text.find("\n", place, len(text) - 1) >= 0:
                where = line + text.count("\n", at, place)
                why = getattr(error, "msg", "it is nested too deeply")
                raise Invalid(f"{file.name} line {where} is not JSON: {why}") from None
            if len(text) - at > MAX_LINE:
                raise Invalid(f"{file.name} line {line} starts a sample of over 16 MiB") from None
            parts = [text[at:]]
            wanted = PIECE + len(parts[0])  # Doubling keeps a long sample from being read often.
            while wanted > 0 and not (has_ended := (piece := next(pieces, None)) is None):
                assert piece is not None
                parts.append(piece[1])
                wanted -= len(piece[1])
            text, at = "".join(parts), 0
            continue
        if not isinstance(row, dict):
            raise Invalid(f"{file.name} line {line} has a value that is not a JSON object")
        if LONE_SURROGATE.search(text, at, end) and not _is_whole(row):
            raise Invalid(f"{file.name} line {line} has half of a character, as a lone \\u escape")
        yield line, row
        at, line = end, line + text.count("\n", at, end)
    if depth:
        raise Invalid(f"{file.name} is a JSON list that is cut short")


def _is_whole(row: Row) -> bool:
    return not re.search("[\ud800-\udfff]", json.dumps(row, ensure_ascii=False))


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object all the keys that any has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    is_nested = isinstance(value, list) and value and not isinstance(value[0], int)
    return [_without_nulls(item) for item in value] if is_nested else value


def _batches(file: DataFile, kind: str) -> Iterator[Any]:
    with file.open() as source:
        if kind == "parquet":
            table = pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            yield from table.iter_batches(BATCH_ROWS, use_threads=False)
        elif file.head.startswith(b"ARROW1"):
            reader = pyarrow.ipc.open_file(source)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from pyarrow.ipc.open_stream(source)


def _read_arrow(file: DataFile, kind: str) -> Iterator[Row]:
    import datasets  # It takes a second or two, which other kinds of file can do without.

    features = None
    try:
        for batch in _batches(file, kind):
            features = features or datasets.Features.from_arrow_schema(batch.schema)
            for first in range(0, len(batch), BATCH_ROWS):
                for row in batch.slice(first, BATCH_ROWS).to_pylist():
                    yield {
                        name: _decode(_without_nulls(value), features[name])
                        for name, value in row.items()
                    }
    except pyarrow.ArrowException as error:
        raise Invalid(f"{file.name} is damaged, or is not {kind.title()}: {error}") from None


def _decode(value: Any, feature: Any) -> Any:
    """Gives a value what its feature in `datasets` knows of it. Images and audio stay bytes."""
    kind = type(feature).__name__
    if kind == "ClassLabel" and value is not None:
        label = ClassName(feature.names[value] if 0 <= value < len(feature.names) else "")
        label.names = feature.names
        return label
    if kind == "Json" and isinstance(value, str):
        return json.loads(value)
    if isinstance(feature, dict) and isinstance(value, dict):
        return {key: _decode(item, feature.get(key)) for key, item in value.items()}
    inner = getattr(feature, "feature", None)
    if isinstance(value, list) and type(inner).__name__ != "Value":
        return [_decode(item, inner) for item in value]
    return value


def read_rows(file: DataFile, kind: str) -> Rows:
    """`kind` is one of ROW_KINDS."""
    if kind == "jsonl":
        return _read_json(file)
    if kind in ("csv", "tsv"):
        return read_table(file, kind)
    return zip(itertools.count(1), _read_arrow(file, kind), strict=False)


def read_parallel(sources: DataFile, targets: DataFile) -> Rows:
    """Two text files that go line for line."""
    for number, pair in enumerate(itertools.zip_longest(sources.lines(), targets.lines()), 1):
        if None not in pair:
            yield number, {"source": pair[0][1], "target": pair[1][1]}
        elif (pair[0] or pair[1])[1].strip():
            short, long = (sources, targets) if pair[0] is None else (targets, sources)
            raise Invalid(
                f"{long.name} has a line {number}, but {short.name} ends before it; they must go "
                "line for line"
            )
