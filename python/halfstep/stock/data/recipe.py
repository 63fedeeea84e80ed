"""All that decides what a job's rows become."""

from dataclasses import dataclass
from typing import Any

from ...errors import Invalid
from ..codec import Codec
from .chat_format import ChatFormats
from .labels import Classes

IGNORED = -100  # The label of a token that is not predicted, in Hugging Face's libraries.


@dataclass(frozen=True)
class Recipe:
    task: str
    data: Any  # The job's DataSpec.
    length: int
    vocabulary: int
    has_token_types: bool
    codec: Codec
    chats: ChatFormats
    classes: Classes | None


def check_ids(ids: Any, recipe: Recipe) -> None:
    if len(ids) and (largest := int(ids.max())) >= recipe.vocabulary:
        raise Invalid(
            f"has the token id {largest}, but the model has only {recipe.vocabulary} tokens; use "
            f"its own tokenizer, or set model.config.vocab_size to {recipe.codec.size}"
        )
