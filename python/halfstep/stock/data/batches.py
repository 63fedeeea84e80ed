"""A job's stream of samples, in the order and with the masks that the native engine gives."""

import array
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from ...errors import Invalid
from ...torch.sources import Description, Source, Span
from .corpus import MASKED_TASKS
from .examples import Examples
from .recipe import IGNORED, Recipe
from .stream import child_key, permute
from .token_file import CONTEXT, ID_BITS, SECOND, Tokens

Batch = dict[str, Any]


@dataclass(frozen=True)
class Sequence:
    """What a model reads, and what it is to predict at each place."""

    part: str  # As in the SampleSequence message.
    ids: Tokens
    labels: Tokens  # IGNORED where nothing is predicted.
    types: Tokens = None


def _shifted(part: str, tokens: Tokens) -> Sequence:
    ids = tokens & ID_BITS
    return Sequence(part, ids[:-1], numpy.where(tokens[1:] & CONTEXT, IGNORED, ids[1:]))


def _masked(tokens: Tokens, key: int, recipe: Recipe) -> Sequence:
    """BERT's: 15% are predicted. Of those, 80% show the mask, 10% a random token, 10% their own."""
    ids, labels = tokens & ID_BITS, numpy.full(len(tokens), IGNORED)
    places = numpy.flatnonzero(tokens < CONTEXT)
    keys = child_key(child_key(key, "masks"), places.astype(numpy.uint64))
    draws = zip(*(child_key(keys, number).tolist() for number in range(3)), strict=True)
    wanted = max(1, (15 * len(places) + 50) // 100)
    for done, (pick, tenth, other) in enumerate(draws):
        if pick % (len(places) - done) < wanted:
            place, wanted = places[done], wanted - 1
            labels[place] = ids[place]
            shown = {8: other % min(recipe.vocabulary, recipe.codec.size), 9: ids[place]}
            ids[place] = shown.get(tenth % 10, recipe.codec.mask)
    return Sequence("", ids, labels, (tokens & SECOND) // SECOND)


def lay_out(tokens: Tokens, key: int, recipe: Recipe) -> list[Sequence]:
    """The sequences of one example. All that is random about it comes from `key`."""
    if recipe.task == "causal_lm":
        return [_shifted("", tokens)]
    if recipe.task == "preference":
        is_second = (tokens & SECOND) != 0
        return [_shifted("chosen", tokens[~is_second]), _shifted("rejected", tokens[is_second])]
    if recipe.task in MASKED_TASKS:
        return [_masked(tokens, key, recipe)]
    read, predicted = tokens[tokens >= CONTEXT], tokens[tokens < CONTEXT]
    names = ("source", "target") if recipe.task == "seq2seq" else ("text", "label")
    return [
        Sequence(
            names[0], read & ID_BITS, numpy.full(len(read), IGNORED), (read & SECOND) // SECOND
        ),
        Sequence(names[1], predicted[:0], predicted),
    ]


def _padded(rows: list[Tokens], filler: int) -> torch.Tensor:
    table = numpy.full((len(rows), max(map(len, rows))), filler, numpy.int64)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return torch.from_numpy(table)


class SampleSource(Source):
    """With `packs`, a sample is a run of examples of up to twice the sequence length."""

    length: int

    def __init__(
        self, name: str, examples: Examples, recipe: Recipe, pad: int, packs: bool
    ) -> None:
        super().__init__(
            name, examples, self._collate, lambda batch: batch["count"], name == "train"
        )
        self._examples, self._recipe, self._pad = examples, recipe, pad
        mask = recipe.codec.mask
        if recipe.task in MASKED_TASKS and (mask is None or mask >= recipe.vocabulary):
            raise Invalid("the tokenizer has no mask token, such as [MASK], that the model has too")
        self._starts = self._pack() if packs else None
        self.length = examples.size if self._starts is None else len(self._starts) - 1

    def _pack(self) -> "array.array[int]":
        limit = 2 * (self._recipe.length + (self._recipe.task == "causal_lm"))
        starts, held = array.array("q", [0]), 0
        for index in range(self._examples.size):
            size = len(self._examples.read(index).tokens)
            if held and held + size > limit:
                starts.append(index)
                held = 0
            held += size
        starts.append(self._examples.size)
        return starts

    def describe(self) -> Description:
        return Description(self._examples.fingerprint + ":packed" * (self._starts is not None))

    def locate(self, index: int) -> dict[str, Any]:
        return self._examples.locate(index if self._starts is None else self._starts[index])

    def count_tokens(self, batch: Batch) -> int:
        return int(batch["tokens"])

    def sequences_at(self, seed: int, position: int) -> tuple[int, list[Sequence]]:
        """The index and the sequences of the sample at `position` in the stream."""
        index, key = position, child_key(seed, position)
        if self.repeats:
            epoch, place = divmod(position, self.length)
            index = permute(child_key(child_key(seed, "order"), epoch), self.length, place)
            key = child_key(child_key(seed, "sample"), position)
        keys = {index: key}
        if self._starts is not None:
            keys = {at: child_key(key, at) for at in range(*self._starts[index : index + 2])}
        laid = (lay_out(self._examples.read(at).tokens, k, self._recipe) for at, k in keys.items())
        return index, [sequence for sequences in laid for sequence in sequences]

    def _samples(self, seed: int, span: Span) -> list[tuple[int, Any]]:
        end = span.first + span.count
        positions = range(span.first, end if self.repeats else min(end, self.length))
        return [self.sequences_at(seed, position) for position in positions]

    def _collate(self, samples: list[list[Sequence]]) -> Batch:
        """`rows` has the places of the `targets`, in the flattened table of what the head reads."""
        task, sequences = self._recipe.task, [one for sample in samples for one in sample]
        inputs = [sequence for sequence in sequences if len(sequence.ids)]
        is_apart = task in ("seq2seq", "classification")
        labels = _padded([s.labels for s in (sequences[1::2] if is_apart else inputs)], IGNORED)
        batch: Batch = {"input_ids": _padded([s.ids for s in inputs], self._pad), "labels": labels}
        batch["attention_mask"] = _padded([numpy.ones(len(s.ids)) for s in inputs], 0)
        if self._recipe.has_token_types and task != "seq2seq" and inputs[0].types is not None:
            batch["token_type_ids"] = _padded([s.types for s in inputs], 0)
        batch["rows"] = (labels.flatten() != IGNORED).nonzero().flatten()
        batch["targets"] = labels.flatten()[batch["rows"]]
        read, targets = sum(len(s.ids) for s in inputs), len(batch["rows"])
        batch["tokens"] = read + targets * (task == "seq2seq")
        by_task = {"preference": len(inputs) // 2, "replaced_token_detection": read}
        return batch | {"count": by_task.get(task, targets)}
