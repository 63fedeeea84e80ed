"""Tokenised samples on disk, in the layout of the native token cache that docs/formats.md has."""

import array
import dataclasses
import json
import os
import struct
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import xxhash

from ...errors import Invalid

Tokens = Any  # An array of int32: ids, with these marks.
CONTEXT = 1 << 30  # The token is read, but never predicted.
SECOND = 1 << 29  # The token is of a second text.
ID_BITS = SECOND - 1

VERSION, MAGIC = 2, b"HSTOKENS"
RECORD = struct.Struct("<3q2iq")
SIZES = struct.Struct("<3q16s")  # Words, records, bytes of JSON, and a checksum of the words.
ENDING = struct.Struct("<16sq8s")  # A checksum of all before it, the version and the magic.
BLOCK_BYTES = 16 << 10


@dataclasses.dataclass
class Tally:
    """What was cut, left out or otherwise noticed while text was tokenised."""

    cut: int = 0
    cut_tokens: int = 0
    empty: int = 0
    too_long: int = 0
    chats: int = 0
    unused_fields: set[str] = dataclasses.field(default_factory=set)
    added_tokens: set[int] = dataclasses.field(default_factory=set)

    def add(self, more: "Tally") -> None:
        for name, value in vars(more).items():
            own = getattr(self, name)
            setattr(self, name, own | value if isinstance(own, set) else own + value)


class Sample(NamedTuple):
    tokens: Tokens
    line: int = 0
    reference: str = ""  # A translation as it was written, for BLEU.


class Record(NamedTuple):
    begin: int
    offset: int
    line: int
    tokens: int
    predicted: int
    reference_bytes: int


def is_token_file(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - len(MAGIC)))
        return file.read() == MAGIC


def write_token_file(
    path: Path, samples: Iterable[Sample], tally: Tally, more: Callable[[], dict[str, Any]]
) -> None:
    """Writes `path` whole or not at all. `tally` and `more` are read after the last sample."""
    partial, checksum, words, count = Path(f"{path}.partial"), xxhash.xxh3_64(), 0, 0
    try:
        with partial.open("wb") as file, tempfile.TemporaryFile(dir=path.parent) as records:

            def write(content: bytes) -> None:
                checksum.update(content)
                file.write(content)

            for tokens, line, reference in samples:
                text, predicted = reference.encode(), int((tokens < CONTEXT).sum())
                records.write(RECORD.pack(words, 0, line, len(tokens), predicted, len(text)))
                write(content := tokens.astype("<i4").tobytes() + text + bytes(-len(text) % 4))
                words, count = words + len(content) // 4, count + 1
            fingerprint = checksum.hexdigest().encode()
            records.seek(0)
            while block := records.read(1 << 20):
                write(block)
            counts = json.dumps({**vars(tally), "reread": 0, **more()}, default=sorted).encode()
            write(counts + SIZES.pack(words, count, len(counts), fingerprint))
            file.write(ENDING.pack(checksum.hexdigest().encode(), VERSION, MAGIC))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class CheckedFile:
    """Reads a file once, and then refuses any part of it that has changed since."""

    def __init__(self, path: Path, tick: Callable[[], None], unhashed_bytes: int = 0) -> None:
        self.path, self.file = path, path.open("rb", buffering=0)
        self.size = os.fstat(self.file.fileno()).st_size
        self._checksums, whole = array.array("Q"), xxhash.xxh3_64()
        for offset in range(0, self.size, BLOCK_BYTES):
            block = os.pread(self.file.fileno(), BLOCK_BYTES, offset)
            self._checksums.append(xxhash.xxh3_64_intdigest(block))
            whole.update(block[: max(0, self.size - unhashed_bytes - offset)])
            tick()
        self.checksum = whole.hexdigest()

    def __del__(self) -> None:
        if hasattr(self, "file"):
            self.file.close()

    def read(self, offset: int, count: int) -> bytes:
        blocks = []
        for number in range(offset // BLOCK_BYTES, -(-(offset + count) // BLOCK_BYTES)):
            blocks.append(os.pread(self.file.fileno(), BLOCK_BYTES, number * BLOCK_BYTES))
            is_there = 0 <= number < len(self._checksums)
            if not is_there or xxhash.xxh3_64_intdigest(blocks[-1]) != self._checksums[number]:
                raise Invalid(
                    f"{self.path} has changed while the job was reading it; resume the job"
                )
        return b"".join(blocks)[offset % BLOCK_BYTES :][:count]


class TokenFile:
    """One such file, open for reading. One that is damaged or of another version is refused."""

    def __init__(self, path: Path, tick: Callable[[], None]) -> None:
        self.source = file = CheckedFile(path, tick, unhashed_bytes=ENDING.size)
        body = file.size - SIZES.size - ENDING.size
        ending = ENDING.pack(file.checksum.encode(), VERSION, MAGIC)
        if body < 0 or file.read(body + SIZES.size, ENDING.size) != ending:
            raise Invalid(f"{path} is damaged, or is from a later release")
        self.words, self.records, size, fingerprint = SIZES.unpack(file.read(body, SIZES.size))
        self.fingerprint = fingerprint.decode()
        self.details = json.loads(file.read(body - size, size))
        self.tally = Tally(
            **{name: type(zero)(self.details[name]) for name, zero in vars(Tally()).items()}
        )

    def record(self, index: int) -> Record:
        offset = 4 * self.words + RECORD.size * index
        return Record(*RECORD.unpack(self.source.read(offset, RECORD.size)))

    def read(self, first: int, count: int) -> Tokens:
        return numpy.frombuffer(self.source.read(4 * first, 4 * count), "<i4")

    def sample(self, index: int) -> Sample:
        record = self.record(index)
        reference = self.source.read(4 * (record.begin + record.tokens), record.reference_bytes)
        return Sample(self.read(record.begin, record.tokens), record.line, reference.decode())
