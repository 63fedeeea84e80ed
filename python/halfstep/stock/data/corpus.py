"""Tokenises a job's files once, into the cache, and opens them as examples."""

import contextlib
import itertools
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers
import xxhash

from ...errors import Invalid
from ...rows import row as as_dict
from ...torch.files import hash_file
from ..access import Access
from .cache import open_cached
from .examples import Examples, Mixture, Records, Windows, hold_out
from .files import DataFile
from .locations import Locator
from .makers import MAKERS
from .plain_text import BareIds, tokenise_text
from .recipe import Recipe
from .rows import ROW_KINDS, Rows, read_parallel, read_rows
from .token_file import Sample, Tally, TokenFile, write_token_file

# Raise it with any change to what the same files and recipe give.
TOKENISING_VERSION = 2
MASKED_TASKS = ("masked_lm", "replaced_token_detection")


@dataclass(frozen=True)
class Input:
    """A file, as what it is read."""

    file: DataFile
    kind: str  # As DataFile.kind has it, or "parallel".
    translations: DataFile | None = None

    @property
    def has_rows(self) -> bool:
        return self.kind in (*ROW_KINDS, "parallel")

    def rows(self) -> Rows:
        if self.translations is not None:
            return read_parallel(self.file, self.translations)
        return read_rows(self.file, self.kind)

    @contextlib.contextmanager
    def blaming(self, line: int) -> Iterator[None]:
        """Puts the place before an error about a row."""
        try:
            yield
        except Invalid as error:
            unit = "row" if self.kind in ("parquet", "arrow") else "line"
            raise Invalid(f"{self.file.name} {unit} {line} {error}") from None


@contextlib.contextmanager
def about(key: str) -> Iterator[None]:
    """Puts a job's `key` before an error."""
    try:
        yield
    except Invalid as error:
        raise Invalid(f"{key}: {error}") from None


def find_inputs(key: str, data: Any, locator: Locator, notes: list[str]) -> list[list[Input]]:
    """The files of each entry of the job's data.train or data.valid, as `key` says."""
    name, given = key.removeprefix("data."), data.format
    with about(key):
        entries = [locator.find(source, name == "train") for source in getattr(data, name)]
        if sources := getattr(data, f"{name}_targets"):
            targets = [file for source in sources for file in locator.find(source, name == "train")]
            files = [file for entry in entries for file in entry]
            if len(targets) != len(files):
                raise Invalid(f"it has {len(files)} files, but {key}_targets has {len(targets)}")
            if other := next((f for f in files + targets if f.kind(given) != "text"), None):
                raise Invalid(f"{other.name} is not plain text; leave {key}_targets out")
            return [[Input(file, "parallel", targets.pop(0)) for file in one] for one in entries]
        for files in entries:
            if not any(file.head for file in files):
                raise Invalid(f"{files[0].name} is empty")
            notes += [f"{key}: skipped {f.name}, which is empty" for f in files if not f.head][:1]
        return [[Input(file, file.kind(given)) for file in one if file.head] for one in entries]


@dataclass
class Corpus:
    """Opens the files of data.train or data.valid, and counts what it meets."""

    recipe: Recipe
    access: Access
    key: str
    tally: Tally = field(default_factory=Tally)
    rows: int = 0  # That were kept.

    def open(self, inputs: list[Input]) -> Examples:
        parts: list[Examples] = []
        with about(self.key):
            for kind, group in itertools.groupby(
                inputs, lambda i: "rows" if i.has_rows else i.kind
            ):
                if kind == "prepared":
                    parts += map(self._open_prepared, group)
                else:
                    parts.append(
                        (self._open_rows if kind == "rows" else self._open_stream)([*group])
                    )
            if not any(part.size for part in parts):
                advice = "; raise data.sequence_length" * (self.tally.too_long > 0)
                raise Invalid(f"it has no sample to learn from{advice}")
        return parts[0] if len(parts) == 1 else Mixture(parts)

    def _key_for(self, inputs: list[Input]) -> str:
        recipe, tick = self.recipe, self.access.progress.tick
        paths = ("train", "valid", "train_targets", "valid_targets", "tokenizer", "chat_template")
        settings = {k: v for k, v in as_dict(recipe.data).items() if k not in paths}
        whole = [TOKENISING_VERSION, transformers.__version__, settings, self.key, recipe.task]
        whole += [recipe.length, recipe.vocabulary, recipe.has_token_types, recipe.chats.sources]
        whole += [recipe.codec.fingerprint, recipe.classes and recipe.classes.names]
        for one in inputs:
            files = filter(None, (one.file, one.translations))
            whole += [one.kind, *((hash_file(file.path, tick), file.member) for file in files)]
        return xxhash.xxh3_64_hexdigest(json.dumps(whole).encode())

    def _tokenise(
        self, inputs: list[Input], read: Callable[[Input, Tally], Iterator[Sample]]
    ) -> TokenFile:
        key, tally, starts = self._key_for(inputs), Tally(), []

        def samples() -> Iterator[Sample]:
            count, due = 0, time.monotonic() + 1
            for one in inputs:
                starts.append(count)
                for sample in read(one, tally):
                    yield sample
                    count += 1
                    if time.monotonic() > due:
                        name, due = Path(one.file.name).name, time.monotonic() + 3
                        self.access.progress.say(f"tokenising {name}: {count:,} pieces so far")
            # Or the cache would hold one text under the name of another.
            if self._key_for(inputs) != key:
                raise Invalid("a file was changed while the job was reading it")

        def make(path: Path) -> None:
            write_token_file(path, samples(), tally, lambda: {"starts": starts})

        tokens = open_cached(key, self.access, make)
        self.access.progress.say("")
        self.tally.add(tokens.tally)
        return tokens

    def _open_rows(self, inputs: list[Input]) -> Examples:
        if inputs[0].kind == "parallel" and self.recipe.task != "seq2seq":
            raise Invalid(f"it has {self.key}_targets, but this model does not translate")

        def read(one: Input, tally: Tally) -> Iterator[Sample]:
            maker = MAKERS[self.recipe.task](self.recipe, tally, is_train=self.key == "data.train")
            for line, row in one.rows():
                with one.blaming(line):
                    sample = maker.make(row, line)
                if sample is not None:
                    yield sample

        tokens = self._tokenise(inputs, read)
        self.rows += tokens.records
        return Records(tokens, [one.file.name for one in inputs])

    def _open_stream(self, inputs: list[Input]) -> Examples:
        recipe, name = self.recipe, inputs[0].file.name
        if recipe.task not in ("causal_lm", *MASKED_TASKS):
            parallel = f", or {self.key}_targets" * (recipe.task == "seq2seq")
            raise Invalid(f"{name} has no columns, but {recipe.task} needs a table{parallel}")
        if recipe.data.text_field or recipe.data.target_field or recipe.data.messages_field:
            raise Invalid(f"the job names fields, but {name} has none; set data.format")
        stream: BareIds | TokenFile
        if inputs[0].kind == "tokens":
            stream = BareIds([one.file for one in inputs], recipe, self.access.progress.tick)
            total = stream.total
        else:
            stream = self._tokenise(inputs, lambda one, _: tokenise_text(one.file, recipe))
            total = stream.words
        affixes = recipe.codec.affixes() if recipe.task in MASKED_TASKS else None
        windows = Windows(name, stream.read, total, recipe.length, affixes)
        windows.fingerprint = stream.fingerprint
        return windows

    def _open_prepared(self, one: Input) -> Examples:
        tokens, recipe = TokenFile(one.file.path, self.access.progress.tick), self.recipe
        if not (made := tokens.details.get("prepared")):
            raise Invalid(f"{one.file.name} is a file of the token cache; use `halfstep prepare`")
        is_alike = (made["task"], made["sequence_length"]) == (recipe.task, recipe.length)
        if not is_alike or made["vocabulary"] > recipe.vocabulary:
            raise Invalid(
                f"{one.file.name} was prepared for {made['task']} with a data.sequence_length of "
                f"{made['sequence_length']} and ids below {made['vocabulary']}, but this job has "
                f"{recipe.task}, {recipe.length} and {recipe.vocabulary}"
            )
        self.tally.add(Tally(chats=tokens.tally.chats, added_tokens=tokens.tally.added_tokens))
        return Records(tokens, [one.file.name])

    def notes(self) -> list[str]:
        """Warnings for the user."""
        tally, length = self.tally, f"data.sequence_length, {self.recipe.length}"
        rows = f"{self.rows + tally.empty + tally.too_long:,} samples"
        unused = "`, `".join(sorted(tally.unused_fields))
        has_no_end = (
            tally.chats and self.recipe.chats.sources and not self.recipe.chats.get().turn_ends
        )
        found = [
            tally.cut
            and f"cut {tally.cut} of {rows} to {length}, which loses {tally.cut_tokens:,} tokens",
            tally.too_long and f"left out {tally.too_long} of {rows} as too long for {length}",
            tally.empty
            and f"left out {tally.empty} of {rows} as empty, or with nothing to predict",
            unused
            and f"the model sees nothing of `{unused}`; data.text_field and data.target_field name "
            "what it is to see, and a plus joins fields",
            has_no_end
            and "the chat template ends no turn with a token of its own, so the model will not "
            "learn to stop; have the template write eos_token after each answer",
        ]
        return [f"{self.key}: {note}" for note in found if note]


@dataclass(frozen=True)
class Data:
    train: Examples
    valid: Examples | None
    tally: Tally  # Of the training data.
    notes: list[str]


def open_data(
    recipe: Recipe, access: Access, train: list[list[Input]], valid: list[Input], holds_out: bool
) -> Data:
    """`train` has the files of each source. `holds_out` applies data.valid_fraction."""
    data, corpus = recipe.data, Corpus(recipe, access, "data.train")
    sources = train if data.weights else [[one for source in train for one in source]]
    parts = list(map(corpus.open, sources))
    notes = corpus.notes()
    held: Examples | None = None
    # Before any source is repeated, so that no sample is on both sides.
    if data.valid_fraction and holds_out:
        parts, rests = map(
            list, zip(*(hold_out(p, data.valid_fraction) for p in parts), strict=True)
        )
        held = Mixture(rests)
    examples = Mixture(parts, list(data.weights)) if data.weights else parts[0]
    if valid:
        held = (other := Corpus(recipe, access, "data.valid")).open(valid)
        notes += other.notes()
        trained = {(one.file.path.resolve(), one.file.member) for s in train for one in s}
        shared = [v.file.name for v in valid if (v.file.path.resolve(), v.file.member) in trained]
        if shared or held.fingerprint == examples.fingerprint:
            notes.append(
                f"data.train and data.valid both have {shared[0] if shared else 'the same text'}, "
                "so validation scores text that the model has trained on"
            )
    return Data(examples, held, corpus.tally, notes)
