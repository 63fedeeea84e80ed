"""Samples for an encoder-decoder: a source, and then its target."""

from ...codec import Ids
from ..fields import Fields
from ..recipe import IGNORED
from .base import SampleMaker, as_context


class TranslationMaker(SampleMaker):
    """A pair that is too long is left out of training, and cut for validation."""

    def _tokens(self, fields: Fields) -> Ids:
        data, codec = self._data, self._codec
        usual = ("source", "target")
        for pair in (("prompt", "completion"), ("instruction+input", "output")):
            if not fields.has("source") and fields.has(pair[0].partition("+")[0]):
                usual = pair
                break
        if (
            not data.text_field
            and not fields.first_of("source", "prompt")
            and fields.has("input_ids")
        ):
            ids, places = self._unpadded(fields)
            labels = [i for i in self._id_list(fields, "labels") or [] if i != IGNORED]
            return self._fit_pair([([ids[at] for at in places], []), (labels, [])])
        source = fields.text(data.text_field or usual[0], "data.text_field").strip(" \t\r\n")
        target = fields.text(data.target_field or usual[1], "data.target_field").strip(" \t\r\n")
        if not source or not target:
            return []
        self._reference, sides = target, []
        for text, frame in ((data.source_prefix + source, None), (target, codec.target_frame)):
            prefix, suffix = codec.affixes(frame)
            suffix = suffix or [codec.require_end()]
            sides.append((prefix + codec.bare(text, prefix, suffix), suffix))
        return self._fit_pair(sides)

    def _fit_pair(self, sides: list[tuple[Ids, Ids]]) -> Ids:
        """Each side is its tokens, and the suffix that it keeps if it is cut."""
        fitted = []
        for ids, suffix in sides:
            room = self._recipe.length - len(suffix)
            self._is_too_long = len(ids) > room and (self._is_train or room <= 0)
            if self._is_too_long or not ids + suffix:
                return []
            self._cut_tokens += max(0, len(ids) - room)
            fitted.append(ids[:room] + suffix)
        return as_context(fitted[0]) + fitted[1]
