"""Runs of tokens that can be read in any order, and the ways to combine them."""

import abc
import bisect
import itertools
from collections.abc import Callable
from typing import Any

import numpy

from ...errors import Invalid
from ..codec import Ids
from .stream import child_key, permute
from .token_file import CONTEXT, SECOND, Sample, TokenFile, Tokens

Location = dict[str, Any]  # The fields of a SampleLocation.
MAX_MIXED_SAMPLES = 1 << 40


class Examples(abc.ABC):
    size: int
    fingerprint: str  # Equal for equal examples, wherever their files are.
    are_windows = False  # They are cut from one text, and all have one size.

    @abc.abstractmethod
    def read(self, index: int) -> Sample:
        """Returns the marked tokens of an example."""

    @abc.abstractmethod
    def locate(self, index: int) -> Location:
        """Says where an example came from."""


class Records(Examples):
    """An example for each row of the files `names`, of which a token file knows the first rows."""

    def __init__(self, tokens: TokenFile, names: list[str]) -> None:
        self._tokens, self._names = tokens, names
        self.size, self.fingerprint = tokens.records, tokens.fingerprint
        self.are_windows = tokens.details.get("prepared", {}).get("windows", False)

    def read(self, index: int) -> Sample:
        return self._tokens.sample(index)

    def locate(self, index: int) -> Location:
        file = bisect.bisect_right(self._tokens.details.get("starts", [0]), index) - 1
        return {"file": self._names[file], "line": self._tokens.record(index).line}


class Windows(Examples):
    """Cuts a stream of `total` tokens into windows. With `affixes`, each is framed as a sentence.

    Without, a window has one more token, which it shares with the next.
    """

    are_windows = True

    def __init__(
        self,
        name: str,
        read: Callable[[int, int], Tokens],
        total: int,
        length: int,
        affixes: tuple[Ids, Ids] | None,
    ) -> None:
        self._name, self._read, self._overlap = name, read, int(affixes is None)
        self._affixes = [numpy.array(ids, numpy.int32) | CONTEXT for ids in affixes or ([], [])]
        self._step = length - sum(map(len, self._affixes))
        if self._step < 1:
            raise Invalid("data.sequence_length has room only for special tokens; raise it")
        self.size = (total - self._overlap) // self._step
        if self.size < 1:
            raise Invalid(
                f"the text has {total} tokens, which is shorter than one window of {length}; add "
                "text or lower data.sequence_length"
            )

    def read(self, index: int) -> Sample:
        middle = self._read(index * self._step, self._step + self._overlap)
        tokens = numpy.concatenate([self._affixes[0], middle, self._affixes[1]], dtype=numpy.int32)
        tokens[: self._overlap] |= CONTEXT
        return Sample(tokens)

    def locate(self, index: int) -> Location:
        return {"file": self._name, "index": index}


class _Selection(Examples):
    """Examples that are some of others."""

    @abc.abstractmethod
    def _find(self, index: int) -> tuple[Examples, int]: ...

    def read(self, index: int) -> Sample:
        examples, own = self._find(index)
        return examples.read(own)

    def locate(self, index: int) -> Location:
        examples, own = self._find(index)
        return examples.locate(own)


class Subset(_Selection):
    """Of windows a run, and of other examples a fixed random choice."""

    def __init__(self, whole: Examples, first: int, end: int) -> None:
        self._whole, self._first = whole, first
        self.size, self.are_windows = end - first, whole.are_windows
        self.fingerprint = f"{whole.fingerprint}:{first}-{end}"

    def _find(self, index: int) -> tuple[Examples, int]:
        whole, place = self._whole, self._first + index
        if not self.are_windows:
            place = permute(child_key(0, "held out"), whole.size, place)
        return whole, place


class Mixture(_Selection):
    """Several sources, one after another. With `weights`, some are repeated to get their shares.

    An epoch then has every example of every source at least once.
    """

    def __init__(self, parts: list[Examples], weights: list[float] | None = None) -> None:
        sizes = [part.size for part in parts]
        if weights:
            scale = max(size / weight for size, weight in zip(sizes, weights, strict=True))
            sizes = [round(scale * weight) for weight in weights]
            if sum(sizes) > MAX_MIXED_SAMPLES:
                raise Invalid("data.weights are so uneven that an epoch has over 2^40 samples")
        self._parts, self._starts = parts, [0, *itertools.accumulate(sizes)]
        self.size, self.are_windows = sum(sizes), all(part.are_windows for part in parts)
        self.fingerprint = f"{[part.fingerprint for part in parts]} {sizes}"

    def _find(self, index: int) -> tuple[Examples, int]:
        number = bisect.bisect_right(self._starts, index) - 1
        part = self._parts[number]
        rounds, place = divmod(index - self._starts[number], part.size)
        # The last round may be partial, and must not favour the start of the source.
        return part, permute(rounds, part.size, place) if rounds else place


class RandomExamples(Examples):
    """For trying a model out without data."""

    fingerprint = ""

    def __init__(self, task: str, size: int, length: int, vocabulary: int) -> None:
        self.size, self._vocabulary = size, vocabulary
        runs = {
            "causal_lm": [(CONTEXT, 1), (0, length)],
            "seq2seq": [(CONTEXT, length), (0, length)],
            "classification": [(CONTEXT, length), (0, 1)],
            "preference": [(CONTEXT, 1), (0, length), (CONTEXT | SECOND, 1), (SECOND, length)],
        }.get(task, [(0, length)])
        self._marks = numpy.concatenate([numpy.full(n, mark, numpy.int32) for mark, n in runs])
        self._has_class = task == "classification"

    def read(self, index: int) -> Sample:
        draws = child_key(index, numpy.arange(len(self._marks), dtype=numpy.uint64))
        ids = (draws % self._vocabulary).astype(numpy.int32)
        if self._has_class:
            ids[-1] %= 2
        return Sample(ids | self._marks)

    def locate(self, index: int) -> Location:
        return {"file": "random tokens", "index": index}


def hold_out(whole: Examples, fraction: float) -> tuple[Examples, Examples]:
    """Returns the examples to train on, and those to validate on."""
    if whole.size < 2:
        raise Invalid("data.valid_fraction needs two samples or more, but data.train has one")
    cut = whole.size - min(max(int(fraction * whole.size + 0.5), 1), whole.size - 1)
    return Subset(whole, 0, cut), Subset(whole, cut, whole.size)
