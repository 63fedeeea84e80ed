"""A model's tokenizer and special tokens, as worker/tokenizer/codec.h has them."""

import abc
import functools
import json
from pathlib import Path
from typing import Any

import tokenizers
import transformers
import xxhash

from ..errors import Invalid
from .access import Access
from .hub import ModelFolder, find_folder, read_json

Ids = list[int]
FIRST_TEXT, SECOND_TEXT = -1, -2
# Each slot is a token's id or one of the two texts, with its token type.
Frame = list[tuple[int, int]]
TOKENIZER_FILES = ("tokenizer*.json", "tekken.json", "vocab.*", "*.model", "*.spm")


def ids_under(settings: Any, key: str) -> Ids:
    """A config has no id, one, or a list."""
    value = getattr(settings, key, None)
    return [i for i in (value if isinstance(value, list) else [value]) if isinstance(i, int)]


class Codec(abc.ABC):
    size: int
    end: int | None  # Of a document.
    stops: Ids  # Those that end generation.
    mask: int | None
    single_frame: Frame
    pair_frame: Frame
    target_frame: Frame  # Of a translation.
    added_ids: frozenset[int] = frozenset()
    special_ids: frozenset[int] = frozenset()
    tokenizer: Any = None  # That of `transformers`, unless bytes are the tokens.

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str:
        """Of all that the ids depend on."""

    @abc.abstractmethod
    def encode(self, text: str, continued: bool = False) -> Ids:
        """Without the frame. A text that is `continued` gets no space put before it."""

    @abc.abstractmethod
    def decode(self, ids: Ids, with_special: bool = False) -> str:
        """The text that `ids` stand for."""

    def encode_with_ends(self, text: str) -> tuple[Ids, Ids]:
        """Also returns the index in `text` at which each token ends."""
        raise Invalid("chats need a tokenizer that has a tokenizer.json; set data.tokenizer")

    def decode_after(self, before: Ids, ids: Ids, with_special: bool = False) -> str:
        """The text of `ids`, with any space that they have after the tokens `before`."""
        head, whole = (self.decode(before[-8:] + more, with_special) for more in ([], ids))
        return whole[len(head) :] if whole.startswith(head) else self.decode(ids, with_special)

    @functools.cache  # noqa: B019
    def is_blank(self, token: int) -> bool:
        return not self.decode([token], with_special=True).strip(" \t\r\n")

    def affixes(self, frame: Frame | None = None) -> tuple[Ids, Ids]:
        """The special tokens before and after a single text."""
        ids = [token for token, _ in frame or self.single_frame]
        return ids[: ids.index(FIRST_TEXT)], ids[ids.index(FIRST_TEXT) + 1 :]

    def bare(self, text: str, prefix: Ids, suffix: Ids, continued: bool = False) -> Ids:
        """The ids of `text`, without the `prefix` and `suffix` that it may have been saved with."""
        ids = self.encode(text, continued)
        if self.tokenizer is None:  # The frame of bytes is ordinary text.
            return ids
        ids = ids[len(prefix) :] if ids[: len(prefix)] == prefix else ids
        last = len(ids)
        while suffix and last and self.is_blank(ids[last - 1]):  # As a template leaves a newline.
            last -= 1
        return ids[: last - len(suffix)] if suffix and ids[:last][-len(suffix) :] == suffix else ids

    def require_end(self) -> int:
        if self.end is None:
            raise Invalid("the tokenizer names no end token; set model.config.eos_token_id")
        return self.end


class ByteCodec(Codec):
    """Each byte is a token. With a `refusal` it stands for a tokenizer that a model lacks."""

    size, mask = 256, 255  # No text has that byte.

    def __init__(self, config: Any, refusal: str | None = None) -> None:
        self._refusal = refusal
        self.single_frame = self.target_frame = [(FIRST_TEXT, 0)]
        self.pair_frame = [(FIRST_TEXT, 0), (SECOND_TEXT, 1)]
        self.stops = ids_under(config, "eos_token_id")
        self.end = self.stops[0] if self.stops else ord("\n")

    @property
    def fingerprint(self) -> str:
        return f"bytes {self.end} {self._refusal}"

    def encode(self, text: str, continued: bool = False) -> Ids:
        if self._refusal:
            raise Invalid(self._refusal)
        return list(text.encode(errors="surrogateescape"))

    def decode(self, ids: Ids, with_special: bool = False) -> str:
        return bytes(min(token, 255) for token in ids).decode(errors="replace")


def _without_first_space(part: Any) -> Any:
    """A part of tokenizer.json, changed to put no space before a text."""
    if isinstance(part, list):
        return [_without_first_space(item) for item in part]
    if not isinstance(part, dict):
        return part
    changes: dict[Any, dict[str, Any]] = {
        "Metaspace": {"prepend_scheme": "never"},
        "ByteLevel": {"add_prefix_space": False},
        "Prepend": {"prepend": ""},
    }
    inner = {key: _without_first_space(value) for key, value in part.items()}
    return inner | changes.get(part.get("type"), {})


class TokenizerCodec(Codec):
    def __init__(self, tokenizer: Any, config: Any, generation: Any, is_own: bool) -> None:
        self.tokenizer, self.size = tokenizer, max(tokenizer.get_vocab().values()) + 1
        added = tokenizer.added_tokens_decoder
        self.added_ids = frozenset(added)
        self.special_ids = frozenset(i for i, token in added.items() if token.special)
        backend = getattr(tokenizer, "backend_tokenizer", None)
        self._json = json.loads(backend.to_str()) if backend is not None else None
        self.single_frame = self._find_frame(text="a")
        self.pair_frame = self._find_frame(text="a", text_pair="b")
        self.target_frame = self._find_frame(text_target="a")

        # A config's id may be only its family's default, so it counts if the tokenizer agrees.
        stops = [i for i in ids_under(config, "eos_token_id") if i in self.special_ids]
        usual = self._first_of("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
        self.end = next(iter([*ids_under(tokenizer, "eos_token_id"), *stops]), usual)
        stops += [] if self.end is None else [self.end]
        # The folder's ids are those of its own tokenizer, and may be words in another.
        stops += [
            i for i in ids_under(generation, "eos_token_id") if is_own or i in self.special_ids
        ]
        self.stops = list(dict.fromkeys(stops))
        self.mask = self._first_of(tokenizer.mask_token, "[MASK]", "<mask>")

    def _first_of(self, *tokens: str | None) -> int | None:
        vocabulary = self.tokenizer.get_vocab()
        return next((vocabulary[token] for token in tokens if token in vocabulary), None)

    def _find_frame(self, **texts: str) -> Frame:
        found = self.tokenizer(**texts, return_special_tokens_mask=True, return_token_type_ids=True)
        frame: Frame = []
        first_left = len(self.encode("a"))
        for token, kind, is_added in zip(
            found.input_ids, found.token_type_ids, found.special_tokens_mask, strict=True
        ):
            slot = token if is_added else FIRST_TEXT if first_left > 0 else SECOND_TEXT
            first_left -= not is_added
            if is_added or (slot, kind) not in frame:
                frame.append((slot, kind))
        return frame

    @functools.cached_property
    def fingerprint(self) -> str:
        whole = [self._json or sorted(self.tokenizer.get_vocab().items()), self.end]
        whole += [self.pair_frame, self.target_frame, self.tokenizer.special_tokens_map]
        return xxhash.xxh3_64_hexdigest(json.dumps(whole, sort_keys=True, default=str).encode())

    @functools.cache  # noqa: B019
    def _backend(self, continued: bool) -> Any:
        assert self._json is not None
        parts = self._json | {"post_processor": None, "padding": None, "truncation": None}
        if continued:
            steps = {key: parts[key] for key in ("normalizer", "pre_tokenizer")}
            if (changed := _without_first_space(steps)) == steps:
                return self._backend(False)
            parts |= changed
        return tokenizers.Tokenizer.from_str(json.dumps(parts))

    def encode(self, text: str, continued: bool = False) -> Ids:
        if self._json is None:
            return list(self.tokenizer.encode(text, add_special_tokens=False))
        ids: Ids = self._backend(continued).encode(text).ids
        if self._backend(continued) is self._backend(False) or self.added_ids.isdisjoint(ids):
            return ids
        # What follows an added token is a text of its own.
        first = next(token for token in ids if token in self.added_ids)
        usual = self.encode(text)
        return ids[: ids.index(first)] + usual[usual.index(first) :] if first in usual else ids

    def encode_with_ends(self, text: str) -> tuple[Ids, Ids]:
        if self._json is None:
            return super().encode_with_ends(text)
        found = self._backend(False).encode(text)
        return found.ids, [end for _, end in found.offsets]

    def decode(self, ids: Ids, with_special: bool = False) -> str:
        known = [token for token in ids if token < self.size]
        return str(self.tokenizer.decode(known, skip_special_tokens=not with_special))


def _refuse_outside_files(folder: ModelFolder, settings: dict[str, Any], access: Access) -> None:
    """`transformers` opens the files that tokenizer_config.json names, wherever they are."""
    for key, value in settings.items() if access.confines else ():
        for name in value if isinstance(value, list) else [value]:
            if not isinstance(name, str) or len(name) > 4000 or "\0" in name or "\n" in name:
                continue
            places = [Path(name), folder.path / name]
            is_own = Path(name).name == name and not places[0].is_file()
            if not is_own and any(p.is_file() and not access.allows(p) for p in places):
                raise Invalid(f"the {key} of tokenizer_config.json names a file that is outside")


def _load(folder: ModelFolder, access: Access, ignores_code: bool) -> Any:
    has_settings = folder.has("tokenizer_config.json")
    settings = read_json(folder.path / "tokenizer_config.json") if has_settings else {}
    _refuse_outside_files(folder, settings, access)
    if settings.get("auto_map") and not (access.trusts_remote_code or ignores_code):
        raise Invalid(
            "the tokenizer comes with code of its own (auto_map), which runs only if the worker "
            "was started with --trust-remote-code"
        )
    is_bare = not folder.has("config.json") and "tokenizer_class" not in settings
    kind = transformers.PreTrainedTokenizerFast if is_bare else transformers.AutoTokenizer
    trusts = access.trusts_remote_code and not ignores_code
    return kind.from_pretrained(folder.path, trust_remote_code=trusts, local_files_only=True)


def load_tokenizer(name: str, own: ModelFolder | None, access: Access, ignores_code: bool) -> Any:
    """`name` is data.tokenizer. Returns None for bytes, or for a model that has no tokenizer."""
    if not name:
        return _load(own, access, ignores_code) if own and own.has(*TOKENIZER_FILES) else None
    if name == "bytes":
        return None
    path = access.locate(name)
    if path.is_file() and path.name != "tokenizer.json":  # The files beside it may be another's.
        return transformers.PreTrainedTokenizerFast(tokenizer_file=str(path))
    folder = find_folder(str(path.parent) if path.is_file() else name, access, weights=False)
    if not folder.has(*TOKENIZER_FILES):
        raise Invalid(f"{name} has no tokenizer")
    return _load(folder, access, ignores_code)
