"""Streams of tokens: plain text, tokenised a run at a time, and files of bare ids."""

import bisect
import itertools
import re
import struct
from collections.abc import Callable, Iterator

import numpy

from ...errors import Invalid
from ..codec import Codec
from .files import MAX_LINE, DataFile
from .recipe import Recipe, check_ids
from .token_file import CheckedFile, Sample, Tokens

RUN = 128 << 10
MARGIN = 256  # A cut is tried on this much text to either side.
MAX_TRIES = 16
SEAM = re.compile(r"(?<=\S)(?=\s)|(?<=\S\n)(?=\S)")  # At a word's end, or after a single newline.
LLM_C_WIDTHS = {(20240520, 1): 2, (20240801, 7): 4}  # By the first words of its header.
LLM_C_HEADER_BYTES = 1024


def _find_cut(text: str, start: int, codec: Codec) -> int | None:
    """A place from `start` on at which a cut changes none of the tokens."""
    if codec.tokenizer is None:
        return start
    for seam in itertools.islice(SEAM.finditer(text, start, len(text) - MARGIN), MAX_TRIES):
        at = seam.start()
        before, after = text[at - MARGIN : at], text[at : at + MARGIN]
        whole, *parts = (
            codec.encode(one, continued=True) for one in (before + after, before, after)
        )
        if whole == parts[0] + parts[1]:
            return at
    return None


def _runs(file: DataFile, codec: Codec) -> Iterator[str]:
    parts, size, start = [], 0, RUN
    for line, piece in file.pieces(RUN, any_bytes=codec.tokenizer is None):
        parts.append(piece)
        if (size := size + len(piece)) < start + 8 * MARGIN:
            continue
        text = "".join(parts)
        if (at := _find_cut(text, start, codec)) is not None:
            yield text[:at]
            parts, size, start = [text[at:]], size - at, RUN
        elif (start := size) > MAX_LINE:
            raise Invalid(f"{file.name} line {line} has over 16 MiB with no space to cut it at")
    yield "".join(parts)


def tokenise_text(file: DataFile, recipe: Recipe) -> Iterator[Sample]:
    for number, run in enumerate(_runs(file, recipe.codec)):
        ids = numpy.array(recipe.codec.encode(run, continued=number > 0), numpy.int32)
        try:
            check_ids(ids, recipe)
        except Invalid as error:
            raise Invalid(f"{file.name} {error}") from None
        yield Sample(ids)


class BareIds:
    """Files of ids as nanoGPT or llm.c writes them, read in place as one stream."""

    def __init__(self, files: list[DataFile], recipe: Recipe, tick: Callable[[], None]) -> None:
        self._files = [self._open(file, recipe.data.format, tick) for file in files]
        sizes = [(file.size - start) // width for file, start, width in self._files]
        self._starts = [0, *itertools.accumulate(sizes)]
        self.total = self._starts[-1]
        self.fingerprint = str([file.checksum for file, _, _ in self._files])
        for first in range(0, self.total, RUN):
            try:
                check_ids(self._read_raw(first, min(RUN, self.total - first)), recipe)
            except Invalid as error:
                raise Invalid(f"a token file {error}, or correct data.format") from None
            tick()

    @staticmethod
    def _open(file: DataFile, given: str, tick: Callable[[], None]) -> tuple[CheckedFile, int, int]:
        checked = CheckedFile(file.path, tick)
        if checked.read(0, min(16, checked.size)) != file.head[:16]:
            raise Invalid(
                f"{file.name} is compressed, but token files are read in place; unpack it"
            )
        *magic, count = struct.unpack("<3i", file.head[:12].ljust(12, b"\0"))
        if width := LLM_C_WIDTHS.get((magic[0], magic[1])):
            start, is_whole = LLM_C_HEADER_BYTES, checked.size == LLM_C_HEADER_BYTES + count * width
        elif given.startswith("uint"):
            start, width = 0, int(given[4:]) // 8
            is_whole = checked.size % width == 0
        else:
            raise Invalid(f"{file.name} has bare ids; set data.format to uint16, uint32 or uint64")
        if not is_whole:
            raise Invalid(f"{file.name} is cut short, or its ids are not {8 * width} bits wide")
        return checked, start, width

    def _read_raw(self, first: int, count: int) -> Tokens:
        parts = []
        while count > 0:
            number = bisect.bisect_right(self._starts, first) - 1
            file, start, width = self._files[number]
            size = min(count, self._starts[number + 1] - first)
            content = file.read(start + (first - self._starts[number]) * width, size * width)
            parts.append(numpy.frombuffer(content, f"<u{width}"))
            first, count = first + size, count - size
        return numpy.concatenate(parts)

    def read(self, first: int, count: int) -> Tokens:
        return self._read_raw(first, count).astype(numpy.int32)
