"""Samples that are one text or a pair, framed as the tokenizer frames sentences."""

from ...codec import FIRST_TEXT, Ids
from ..fields import Fields
from ..labels import label_of
from ..token_file import CONTEXT, SECOND
from .base import SampleMaker, as_context

TEXT_PAIRS = (
    *(("text", "text_pair"), ("sentence1", "sentence2"), ("premise", "hypothesis")),
    *(("question1", "question2"), ("question", "sentence"), ("sentence", "text_pair")),
)


class FramedMaker(SampleMaker):
    def _framed(self, fields: Fields, second_name: str, setting: str) -> Ids:
        first_name = self._data.text_field
        if not first_name and not fields.has("text") and fields.has("input_ids"):
            ids, places = self._unpadded(fields)
            self._cut_tokens += max(0, len(places) - self._recipe.length)
            special = self._codec.special_ids
            return [
                ids[at] | CONTEXT * (ids[at] in special) for at in places[: self._recipe.length]
            ]
        pairs = [pair for pair in TEXT_PAIRS if fields.has(pair[0])]
        usual = next((pair for pair in pairs if fields.has(pair[1])), (pairs or TEXT_PAIRS)[0])
        usual = TEXT_PAIRS[0] if first_name or fields.has("text") else usual
        first = fields.text(first_name or usual[0], "data.text_field")
        has_second = second_name or fields.has(usual[1])
        second = fields.text(second_name or usual[1], setting) if has_second else ""
        texts = [self._codec.bare(text, self._prefix, self._suffix) for text in (first, second)]
        frame = self._codec.pair_frame if second else self._codec.single_frame
        room = self._recipe.length - sum(token >= 0 for token, _ in frame)
        self._is_too_long = room <= 0 and any(texts)
        if room <= 0 or not any(texts):
            return []
        while len(texts[0]) + len(texts[1]) > room:
            texts[len(texts[0]) <= len(texts[1])].pop()
            self._cut_tokens += 1
        tokens = []
        for token, kind in frame:
            mark = SECOND if kind == 1 and self._recipe.has_token_types else 0
            ids = [token | CONTEXT] if token >= 0 else texts[token != FIRST_TEXT]
            tokens += [one | mark for one in ids]
        return tokens


class MaskableMaker(FramedMaker):
    def _tokens(self, fields: Fields) -> Ids:
        tokens = self._framed(fields, self._data.target_field, "data.target_field")
        return tokens if any(token < CONTEXT for token in tokens) else []


class LabelledMaker(FramedMaker):
    def _tokens(self, fields: Fields) -> Ids:
        """The class's id stands after the text, as its one target."""
        assert self._recipe.classes is not None
        label = label_of(fields, self._data)
        tokens = self._framed(fields, self._data.pair_field, "data.pair_field")
        return [*as_context(tokens), self._recipe.classes.id_of(label)] if tokens and label else []
