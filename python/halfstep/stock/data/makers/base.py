"""What the makers of all tasks share."""

import abc

import numpy

from ....errors import Invalid
from ...codec import Ids
from ..fields import Fields, parsed
from ..recipe import IGNORED, Recipe, check_ids
from ..rows import Row
from ..token_file import CONTEXT, ID_BITS, Sample, Tally


def as_context(ids: Ids) -> Ids:
    return [token | CONTEXT for token in ids]


class SampleMaker(abc.ABC):
    """Counts in `tally` what it cuts and leaves out. Errors are worded to follow "line 3"."""

    def __init__(self, recipe: Recipe, tally: Tally, is_train: bool) -> None:
        self._recipe, self._tally, self._is_train = recipe, tally, is_train
        self._codec, self._data = recipe.codec, recipe.data
        self._prefix, self._suffix = recipe.codec.affixes()
        self._cut_tokens, self._is_too_long, self._reference = 0, False, ""

    def make(self, row: Row, line: int) -> Sample | None:
        """Returns None for a row that is left out."""
        fields, tally = Fields(row), self._tally
        self._cut_tokens, self._is_too_long, self._reference = 0, False, ""
        tokens = numpy.array(self._tokens(fields), numpy.int32)
        if len(tally.unused_fields) < 8:
            tally.unused_fields |= fields.unused()
        if not len(tokens):
            tally.too_long += self._is_too_long
            tally.empty += not self._is_too_long
            return None
        ids = tokens[: -1 if self._recipe.classes else None] & ID_BITS
        check_ids(ids, self._recipe)
        tally.added_tokens |= self._codec.added_ids.intersection(ids.tolist())
        tally.cut += self._cut_tokens > 0
        tally.cut_tokens += self._cut_tokens
        return Sample(tokens, line, self._reference)

    @abc.abstractmethod
    def _tokens(self, fields: Fields) -> Ids:
        """The row's marked tokens, or none if it is left out."""

    def _id_list(self, fields: Fields, name: str, size: int | None = None) -> Ids | None:
        if (ids := parsed(fields.take(name), name)) is None:
            return None
        if not isinstance(ids, list) or not all(isinstance(token, int) for token in ids):
            raise Invalid(f"has a `{name}` that is not a list of whole numbers")
        if size is not None and len(ids) != size:
            raise Invalid(f"has {size} `input_ids`, but {len(ids)} in `{name}`")
        if wrong := [i for i in ids if not 0 <= i < self._recipe.vocabulary and i != IGNORED]:
            raise Invalid(f"has {wrong[0]} in `{name}`, but the model's ids do not go so far")
        return ids

    def _unpadded(self, fields: Fields) -> tuple[Ids, list[int]]:
        """A row's `input_ids`, and the places of those that its `attention_mask` shows."""
        ids = self._id_list(fields, "input_ids") or []
        if IGNORED in ids:
            raise Invalid(f"has {IGNORED} in `input_ids`, which is for `labels`")
        shown = self._id_list(fields, "attention_mask", len(ids)) or [1] * len(ids)
        return ids, [place for place, is_shown in enumerate(shown) if is_shown]
