"""Turns a row into marked tokens, for each task.

The rules are those of worker/data/example_maker.h, with more forms of row.
"""

from .base import SampleMaker
from .framed import LabelledMaker, MaskableMaker
from .next_token import DocumentMaker, PreferenceMaker
from .translations import TranslationMaker

MAKERS: dict[str, type[SampleMaker]] = {
    "causal_lm": DocumentMaker,
    "preference": PreferenceMaker,
    "seq2seq": TranslationMaker,
    "masked_lm": MaskableMaker,
    "replaced_token_detection": MaskableMaker,
    "classification": LabelledMaker,
}
