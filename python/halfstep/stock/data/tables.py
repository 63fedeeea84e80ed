"""Reads CSV and TSV as spreadsheets save them. Every cell is text, so 007 and NA stay as typed."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import Any

from ...errors import Invalid
from .files import MAX_LINE, DataFile

DELIMITERS = (",", ";", "\t", "|")
NO_DELIMITER = "\x1f"  # For a table of one column, whose cells may hold any of the others.
SAMPLE_ROWS = 100
WELL_QUOTED = re.compile(r'"([^"]|"")*"')
EXCEL_HINT = re.compile(r"sep=(.)\s*")


def _rows(file: DataFile, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows that are not blank, each with the line that it starts on."""
    csv.field_size_limit(MAX_LINE)
    lines = ("\n" if n == 1 and EXCEL_HINT.fullmatch(line) else line for n, line in file.lines())
    reader, start = csv.reader(lines, strict=True, **dialect), 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        if dialect["delimiter"] == NO_DELIMITER:
            raise Invalid(
                f"{file.name} has one column by its first line, but line {start} is not one "
                f"well-quoted cell ({error}); remove any title or Markdown fence above the header, "
                "or put the whole cell in quotation marks and double those within it"
            ) from None
        raise Invalid(
            f"{file.name} line {start} has a cell that is not well quoted ({error}); put the whole "
            "cell in quotation marks, and double those within it"
        ) from None


def _widths(file: DataFile, delimiter: str) -> list[int]:
    widths: list[int] = []
    try:
        for _, cells in itertools.islice(_rows(file, delimiter=delimiter), SAMPLE_ROWS):
            widths.append(len(cells))
    except Invalid:
        widths.append(0)
    return widths or [0]


def _find_delimiter(file: DataFile, usual: str, header: str) -> str:
    if hint := EXCEL_HINT.fullmatch(header):
        return hint[1]
    widths = {one: _widths(file, one) for one in DELIMITERS if one in header}
    even = [one for one, found in widths.items() if len(set(found)) == 1 and found[0] > 1]
    if len(even) > 1 and usual not in even:
        raise Invalid(
            f"{file.name} could have {' or '.join(map(repr, even))} between its columns; add a "
            f"first line such as sep={even[0]}"
        )
    if even:
        return max(even, key=lambda one: (widths[one][0], one == usual))
    best = max(widths, key=lambda one: widths[one][0], default=None)
    return best if best is not None and widths[best][0] != 1 else NO_DELIMITER


def _has_plain_quotes(file: DataFile) -> bool:
    """Spreadsheets quote a TSV's cells, but most data sets leave quotation marks as plain text."""
    widths, has_bare_quote = set(), False
    for _, line in file.lines():
        cells = line.rstrip("\n").split("\t")
        widths |= {len(cells)} if line.strip() else set()
        has_bare_quote |= any(c.startswith('"') and not WELL_QUOTED.fullmatch(c) for c in cells)
    return has_bare_quote and len(widths) == 1 and widths != {1}


def read_table(file: DataFile, kind: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each row by its columns' names, with the line that it starts on."""
    header = next((line for _, line in file.lines() if line.strip(",; \t\n")), "")
    delimiter = _find_delimiter(file, "\t" if kind == "tsv" else ",", header)
    is_plain = delimiter == "\t" and _has_plain_quotes(file)
    rows = _rows(
        file,
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL,
        # A cell's first space may matter, unless the header shows it to be the writer's habit.
        skipinitialspace=f"{delimiter} " in header,
    )
    _, first = next(rows, (0, []))
    names = [name.strip() for name in first]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise Invalid(f"{file.name} has two columns named `{repeated[0]}`; rename one")
    needed = max((place + 1 for place, name in enumerate(names) if name), default=0)
    for line, cells in rows:
        if len(cells) < needed or any(cell.strip() for cell in cells[max(needed, 1) :]):
            raise Invalid(
                f"{file.name} line {line} has {len(cells)} cells, but the header has {needed}; the "
                "file must start with its header, with no title above it, and a cell that holds "
                "the separator needs quotes"
            )
        if cells != first:  # Tables that were joined repeat their header.
            yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name}
