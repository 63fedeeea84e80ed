"""Turns a data set into a stream, in which a sample is a function of the seed and its position."""

import abc
import collections
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, IterableDataset

from ..errors import Invalid
from .fingerprints import fingerprint
from .seeds import derive_seed, reseed

FINGERPRINT_SAMPLES = 64


@dataclass(frozen=True)
class Span:
    """The positions in a stream that make one micro-batch."""

    first: int
    count: int
    group: int = 0  # Its group among those of the step; see Share.
    history: int = 0  # How many earlier samples may be asked for again.


@dataclass(frozen=True)
class MicroBatch:
    batch: Any  # As it was collated.
    targets: float
    indices: list[int]  # Of its samples, in the data set.
    tokens: int = 0  # That the model reads, if that is known.


@dataclass(frozen=True)
class Description:
    text: str  # The data set's length, and a checksum of some samples.
    notes: tuple[str, ...] = ()  # For the user.


class Source(abc.ABC):
    """A data set with its collator. One that `repeats` goes round in epochs, without end."""

    length: int | None  # Positions in one epoch, if that is known.
    is_random_access = True

    def __init__(
        self,
        name: str,
        data: Any,
        collate: Callable[[list[Any]], Any],
        count: Callable[[Any], Any] | None,
        repeats: bool,
    ) -> None:
        self.name, self.data, self.repeats = name, data, repeats
        self.collate, self.count = collate, count

    @abc.abstractmethod
    def describe(self) -> Description:
        """Reads some samples, to know the data set again by them."""

    @abc.abstractmethod
    def _samples(self, seed: int, span: Span) -> list[tuple[int, Any]]:
        """Returns each sample with its index. There are fewer at the end of a stream."""

    def spans(self, first: int, samples: int, micro_size: int) -> list[Span]:
        """Cuts a step's positions into micro-batches."""
        end = first + samples
        return [
            Span(start, min(micro_size, end - start), history=8 * samples)
            for start in range(first, end, micro_size)
        ]

    def locate(self, index: int) -> dict[str, Any]:
        """Returns the fields of a SampleLocation."""
        return {"file": self.name, "index": index}

    def count_tokens(self, batch: Any) -> int:
        """Returns how many tokens the model reads in a batch, or 0 if that is not known."""
        return 0

    def load(self, seed: int, span: Span) -> MicroBatch | None:
        """Returns None for a span that is past the end."""
        found = self._samples(seed, span)
        if not found:
            return None
        reseed(seed, f"collate {self.name}", span.first)
        batch = self.collate([sample for _, sample in found])
        targets = float(len(found) if self.count is None else self.count(batch))
        if not 0 <= targets < 2**40:
            raise Invalid(f"count returned {targets}, but must return a batch's number of targets")
        return MicroBatch(batch, targets, [index for index, _ in found], self.count_tokens(batch))


class IndexedSource(Source):
    """A data set with a length and indices. Each epoch of training has an order of its own."""

    length: int

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.length = len(self.data)
        self._orders: dict[tuple[int, int], Any] = {}

    def describe(self) -> Description:
        size = len(self.data)
        indices = sorted({int(i) for i in numpy.linspace(0, size - 1, FINGERPRINT_SAMPLES)})
        first, again = (fingerprint(self._read(0, i, i) for i in indices) for _ in range(2))
        if first == again:
            return Description(f"{size:,} samples ({first})")
        note = (
            f"{self.name} gives other samples each time that it is read, so it is known by its "
            "length alone and a fault can change them; draw from the global generators of torch, "
            "random or numpy.random, which are seeded for each sample"
        )
        return Description(f"{size:,} samples", (note,))

    def make_order(self, seed: int, epoch: int) -> Any:
        """Returns the indices of an epoch, in their order."""
        # The stream of RandomState is the same in every release of NumPy.
        generator = numpy.random.RandomState(derive_seed(seed, "order", epoch) >> 32)
        return generator.permutation(self.length)

    def _index_at(self, seed: int, position: int) -> int:
        if not self.repeats:
            return position
        epoch, place = divmod(position, self.length)
        if (seed, epoch) not in self._orders:
            self._orders = dict(list(self._orders.items())[-1:])
            self._orders[seed, epoch] = self.make_order(seed, epoch)
        return int(self._orders[seed, epoch][place])

    def _read(self, seed: int, position: int, index: int) -> Any:
        reseed(seed, self.name, position)
        return self.data[index]

    def _samples(self, seed: int, span: Span) -> list[tuple[int, Any]]:
        end = span.first + span.count
        positions = range(span.first, end if self.repeats else min(end, self.length))
        indices = [self._index_at(seed, position) for position in positions]
        return [(i, self._read(seed, p, i)) for p, i in zip(positions, indices, strict=True)]


def _copy_leaf(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.clone()
    return copy.copy(value) if isinstance(value, numpy.ndarray | collections.UserDict) else value


class IterableSource(Source):
    """An iterable that repeats its order. To go back in it is to read it again from its start."""

    is_random_access = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.length = len(self.data) if isinstance(self.data, Sized) else None
        self._seed: int | None = None
        self._stream: Iterator[tuple[int, Any]] = iter(())
        self._recent: collections.deque[tuple[int, Any]] = collections.deque()
        self._position = 0  # Of the sample that follows `_recent`.

    def describe(self) -> Description:
        heads = [list(itertools.islice(self._read(0, 1), FINGERPRINT_SAMPLES)) for _ in range(2)]
        first, again = map(fingerprint, heads)
        if not heads[0]:
            raise Invalid(f"{self.name} has no samples")
        if first != again:
            raise Invalid(
                f"{self.name} gives other samples when it is iterated again, so no worker could "
                "repeat or resume it; give a data set whose __iter__ starts afresh, with a seed"
            )
        length = "" if self.length is None else f" of {self.length:,} samples"
        return Description(f"an iterable{length} ({first})")

    def _read(self, seed: int, epochs: int | None) -> Iterator[tuple[int, Any]]:
        position = 0
        for epoch in itertools.islice(itertools.count(), epochs):
            if hasattr(self.data, "set_epoch"):
                self.data.set_epoch(epoch)
            start = position
            reseed(seed, self.name, position)
            for index, sample in enumerate(self.data):
                yield index, sample
                position += 1
                reseed(seed, self.name, position)
            if position == start:
                return

    def _samples(self, seed: int, span: Span) -> list[tuple[int, Any]]:
        if seed != self._seed or span.first < self._position - len(self._recent):
            self._seed, self._position = seed, 0
            self._stream = self._read(seed, None if self.repeats else 1)
            self._recent.clear()
        try:
            while self._position < span.first + span.count:
                if (entry := next(self._stream, None)) is None:
                    break
                self._recent.append(entry)
                self._position += 1
                while len(self._recent) > span.count + span.history:
                    self._recent.popleft()
        except BaseException:
            self._seed = None  # A generator that has raised would seem to have ended.
            raise
        start = span.first - (self._position - len(self._recent))
        # The collator gets copies: it may change them, and a retry needs them again.
        entries = itertools.islice(self._recent, start, start + span.count)
        return [(index, tree_map(_copy_leaf, sample)) for index, sample in entries]


def open_source(
    name: str,
    data: Any,
    collate: Callable[[list[Any]], Any],
    count: Callable[[Any], Any] | None,
    shuffles: bool,
) -> Source:
    """`name` is for messages. A source that `shuffles` is for training, and repeats."""
    if isinstance(data, DataLoader):
        raise Invalid(
            f"{name} is a DataLoader, but Halfstep makes the batches; give its .dataset, with its "
            "collate_fn as `collate` and its batch size as the job's batch.size"
        )
    is_indexed = isinstance(data, Sized) and hasattr(data, "__getitem__")
    if is_indexed and not isinstance(data, IterableDataset):
        if len(data) == 0:
            raise Invalid(f"{name} has no samples")
        return IndexedSource(name, data, collate, count, shuffles)
    if not isinstance(data, Iterable):
        raise Invalid(f"{name} is a {type(data).__name__}, which is neither indexable nor iterable")
    return IterableSource(name, data, collate, count, shuffles)
