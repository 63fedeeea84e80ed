"""A data file: what it holds, and its bytes or lines, however it is compressed or encoded."""

import bz2
import contextlib
import functools
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import IO, Any

import pyarrow

from ...errors import Invalid
from .token_file import is_token_file

MAX_LINE = 16 << 20
HEAD_BYTES = 128 << 10
KINDS_BY_SUFFIX = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **{".csv": "csv", ".tsv": "tsv", ".parquet": "parquet", ".arrow": "arrow", ".txt": "text"},
    ".bin": "tokens",
}
PACKED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".lz4")
UNPACKERS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh.1AY&SY": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
    rb"\x28\xb5\x2f\xfd": functools.partial(pyarrow.CompressedInputStream, compression="zstd"),
    rb"\x04\x22\x4d\x18": functools.partial(pyarrow.CompressedInputStream, compression="lz4"),
}
REFUSED = {
    rb"version https://git-lfs": "a Git LFS pointer; fetch the file with `git lfs pull`",
    rb".{257}ustar[ \0]": "a tar archive; unpack it",
    rb"\xd0\xcf\x11\xe0": "an Office document; save it as CSV UTF-8",
    rb"%PDF-": "a PDF; extract its text",
    rb"\x80[\x02-\x05]": "a pickle, which can run code and is not read; save it as Parquet",
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "UTF-32; save it as UTF-8",
    rb"\x1f\x8b": "compressed twice; unpack it",
}


def kind_by_name(name: str) -> str | None:
    path = PurePath(name.lower())
    return KINDS_BY_SUFFIX.get(
        (path.with_suffix("") if path.suffix in PACKED_SUFFIXES else path).suffix
    )


@dataclass(frozen=True)
class DataFile:
    path: Path
    name: str  # For people, and for its suffix.
    member: str | None = None  # Of a zip archive.

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Yields the unpacked bytes. Damage that shows while they are read names the file."""
        try:
            with contextlib.ExitStack() as stack:
                file: Any = stack.enter_context(self.path.open("rb"))
                if self.member is not None:
                    file = stack.enter_context(zipfile.ZipFile(file).open(self.member))
                head = file.peek(16)
                for magic, unpack in UNPACKERS.items():
                    if re.match(magic, head, re.DOTALL):
                        file = stack.enter_context(unpack(file))
                yield file
        except UnicodeError:
            raise Invalid(f"{self.name} is UTF-16 with half of a character in it") from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            raise Invalid(f"cannot read {self.name}: {error}") from None

    @functools.cached_property
    def head(self) -> bytes:
        with self.open() as file:
            return file.read(HEAD_BYTES)

    def kind(self, given: str) -> str:
        """A value of KINDS_BY_SUFFIX, or "prepared". `given` is data.format."""
        if self.member is None and is_token_file(self.path):
            return "prepared"
        if self.head.startswith(b"PAR1"):
            return "parquet"
        if self.head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
            return "arrow"
        kind = "tokens" if given.startswith("uint") else given or kind_by_name(self.name) or "text"
        if given == "text" or kind == "tokens":
            return kind
        for magic, what in REFUSED.items():
            if re.match(magic, self.head, re.DOTALL):
                raise Invalid(f"{self.name} is {what}")
        if b"\0" in self.head[:4096] and self._encoding == "utf-8":
            raise Invalid(
                f"{self.name} has zero bytes, so it is not text, or is UTF-16 with no byte order "
                "mark; save it as UTF-8"
            )
        text = self.head.decode(self._encoding, errors="ignore")
        if kind in ("text", "csv", "tsv") and re.match(
            r'[\s\ufeff]*(\[\s*)?\{\s*"[^"\n]*"\s*:', text
        ):
            if kind != "text":
                return "jsonl"
            raise Invalid(
                f"{self.name} holds JSON; set data.format to jsonl, or to text to learn it as it is"
            )
        return kind

    @property
    def _encoding(self) -> str:
        return "utf-16" if self.head.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8"

    def pieces(self, size: int, any_bytes: bool = False) -> Iterator[tuple[int, str]]:
        """Yields lines that end in LF, with their numbers. A line over `size` comes in parts."""
        head = self.head.decode(self._encoding, errors="ignore")
        newline = "\r" if "\r" in head and "\n" not in head else "\n"
        number, at_start = 1, True
        with self.open() as file:
            text = io.TextIOWrapper(file, self._encoding, "surrogateescape", newline)
            while piece := text.readline(size):
                if piece.endswith("\r") and newline == "\n":
                    piece += text.readline(1)
                # Files that were joined have their byte order marks at the starts of lines.
                piece = piece.lstrip("\ufeff") if at_start else piece
                at_start = piece.endswith(newline)
                if not any_bytes and not piece.isascii() and re.search("[\udc80-\udcff]", piece):
                    raise Invalid(
                        f"{self.name} line {number} is not UTF-8; save the file in that encoding, "
                        "which a spreadsheet calls CSV UTF-8"
                    )
                yield number, piece[:-1].removesuffix("\r") + "\n" if at_start else piece
                number += at_start

    def lines(self) -> Iterator[tuple[int, str]]:
        for number, line in self.pieces(MAX_LINE + 1):
            if len(line) > MAX_LINE:
                raise Invalid(f"{self.name} line {number} is longer than the limit of 16 MiB")
            yield number, line


def files_at(path: Path, name: str) -> list[DataFile]:
    """The file itself, or the data files in it if it is a zip archive."""
    whole = DataFile(path, name)
    if not whole.head.startswith(b"PK\3\4"):
        return [whole]
    with whole.open() as file:
        members = sorted(zipfile.ZipFile(file).namelist())
    if "[Content_Types].xml" in members or "mimetype" in members:
        raise Invalid(f"{name} is a spreadsheet or a document; save it as CSV UTF-8")
    members = [m for m in members if kind_by_name(m) and not re.search(r"(^|/)(\.|__MACOSX)", m)]
    if not members:
        raise Invalid(f"{name} is a zip archive with no data file in it")
    return [DataFile(path, f"{name}/{member}", member) for member in members]
