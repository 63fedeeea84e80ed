"""Turns a row into marked tokens, for each task. The rules are those of worker/data/example_maker.h,
with more forms of row. Errors are worded to follow "line 3"."""

import os
from dataclasses import dataclass
from typing import Any

import numpy

from ...errors import Invalid
from ..codec import FIRST_TEXT, Codec, Ids
from .chat_format import Chat, ChatFormats
from .fields import Fields, looks_like_content, parsed
from .labels import Classes, label_of
from .messages import MARKS, Message, read_messages, turn, with_system
from .rows import Row
from .token_file import CONTEXT, ID_BITS, SECOND, Sample, Tally

IGNORED = -100  # The label of a token that is not predicted, in Hugging Face's libraries.
CHAT_NAMES = ("conversations", "conversation", "chat", "dialogue")
TEXT_PAIRS = (
    *(("text", "text_pair"), ("sentence1", "sentence2"), ("premise", "hypothesis")),
    *(("question1", "question2"), ("question", "sentence"), ("sentence", "text_pair")),
)


@dataclass(frozen=True)
class Recipe:
    """All that decides what a job's rows become."""

    task: str
    data: Any  # The job's DataSpec.
    length: int
    vocabulary: int
    has_token_types: bool
    codec: Codec
    chats: ChatFormats
    classes: Classes | None


def _context(ids: Ids) -> Ids:
    return [token | CONTEXT for token in ids]


def _is_turns(value: Any) -> bool:
    return isinstance(value, list | dict) or (
        isinstance(value, str) and value.startswith('[{"role"')
    )


class SampleMaker:
    """Counts in `tally` what it cuts and leaves out. Validation data has its pairs cut to length."""

    def __init__(self, recipe: Recipe, tally: Tally, is_train: bool) -> None:
        self._recipe, self._tally, self._is_train = recipe, tally, is_train
        self._codec, self._data = recipe.codec, recipe.data
        self._prefix, self._suffix = recipe.codec.affixes()
        self._cut_tokens, self._is_too_long, self._reference = 0, False, ""

    def make(self, row: Row, line: int) -> Sample | None:
        """Returns None for a row that is left out."""
        fields, tally = Fields(row), self._tally
        self._cut_tokens, self._is_too_long, self._reference = 0, False, ""
        by_task = {
            "causal_lm": self._document,
            "seq2seq": self._translation,
            "classification": self._labelled,
            "preference": self._preference,
        }
        tokens = numpy.array(by_task.get(self._recipe.task, self._maskable)(fields), numpy.int32)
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

    # The next token.

    def _document(self, fields: Fields) -> Ids:
        data = self._data
        is_named = bool(data.text_field or data.target_field)
        if data.messages_field or (not is_named and fields.has("messages")):
            return self._whole_chat(fields, data.messages_field or "messages")
        if is_named or fields.first_of("text", "prompt", "completion"):
            has_pair = fields.has("completion") or (fields.has("prompt") and not fields.has("text"))
            if data.target_field or (has_pair and not is_named):
                prompt = self._prompt(fields, data.text_field or "prompt")
                return self._completion(fields, prompt, data.target_field or "completion")
            return self._text(fields.text(data.text_field or "text", "data.text_field"))
        if name := fields.first_of(*CHAT_NAMES):
            return self._whole_chat(fields, name)
        if fields.has("input_ids"):
            return self._given_ids(fields)
        if fields.has("instruction") and (answer := fields.first_of("output", "response")):
            return self._completion(fields, self._instruction(fields), answer)
        raise fields.missing("text", "data.text_field")

    def _text(self, text: str) -> Ids:
        end = [self._codec.require_end()]
        ids = self._codec.bare(text, self._prefix, end)
        return self._fit(_context(self._prefix) + ids + end) if ids else []

    def _prompt(self, fields: Fields, name: str) -> str | list[Message]:
        if _is_turns(fields.peek(name)):
            return read_messages(fields.take(name), name)
        return fields.text(name, "data.text_field")

    def _instruction(self, fields: Fields) -> str | list[Message]:
        """The prompt of a row in Alpaca's form: a chat, if the tokenizer has a template."""
        history = parsed(fields.take("history"), "history") or []
        if not self._recipe.chats.sources:
            earlier = "".join(f"{text}\n" for pair in history for text in pair)
            return earlier + fields.text("system+instruction+input+context", "data.text_field")
        roles = ("user", "assistant")
        turns = [turn(*both) for pair in history for both in zip(roles, pair, strict=False)]
        question = fields.text("instruction+input+context", "data.text_field").removesuffix("\n")
        return with_system(fields, read_messages([*turns, turn("user", question)], "history"))

    def _completion(self, fields: Fields, prompt: str | list[Message], name: str) -> Ids:
        if _is_turns(fields.peek(name)):
            answer = read_messages(fields.take(name), name)
            turns = [turn("user", prompt)] if isinstance(prompt, str) else prompt
            # Some data sets repeat the prompt's turns before each answer.
            if answer[0]["role"] != "assistant" and len(answer) > 1 and isinstance(prompt, str):
                return self._chat(fields, answer, len(answer) - 1)
            answer = answer[len(turns) :] if answer[: len(turns)] == turns else answer
            return self._chat(fields, turns + answer, len(turns))
        text = fields.text(name, "data.target_field")
        if isinstance(prompt, str):
            return self._continuation(prompt, text)
        return self._chat(fields, [*prompt, turn("assistant", text)], len(prompt))

    def _continuation(self, prompt: str, text: str) -> Ids:
        codec, end = self._codec, [self._codec.require_end()]
        before = self._prefix + codec.bare(prompt, self._prefix, [])
        return self._fit(_context(before) + codec.bare(text, [], end, continued=bool(prompt)) + end)

    def _whole_chat(self, fields: Fields, name: str) -> Ids:
        if (value := fields.require(name, "data.messages_field")) in ("", []):
            return []
        messages = read_messages(value, name)
        return self._chat(fields, messages if name == "messages" else with_system(fields, messages))

    def _chat(self, fields: Fields, messages: list[Message], first_learnt: int = 0) -> Ids:
        more = parsed(fields.take("chat_template_kwargs"), "chat_template_kwargs") or {}
        if not isinstance(more, dict):
            raise Invalid("has `chat_template_kwargs` that is not an object")
        chat: Chat = {**more, "messages": messages}
        if functions := parsed(fields.peek("functions"), "functions"):
            chat["tools"] = [{"type": "function", "function": one} for one in functions]
        chat |= {
            k: v for k in ("tools", "documents") if (v := parsed(fields.peek(k), k)) is not None
        }
        try:
            template = self._recipe.chats.get("tools" in chat)
        except Invalid as error:
            raise Invalid(f"has a chat, but {error}") from None
        for key in ("tools", "documents"):
            fields.take(key if key in template.source else None)
        self._tally.unused_fields |= {
            f"messages.{key[:40]}"
            for message in messages
            for key, value in message.items()
            if key not in (*MARKS, "content") and looks_like_content(key, value)
            if key not in template.source and len(self._tally.unused_fields) < 8
        }
        ids, runs = template.encode(chat, first_learnt)
        tokens = _context(ids)
        for first, last in runs:
            tokens[first:last] = ids[first:last]
        self._tally.chats += 1
        return self._fit(tokens)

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

    def _given_ids(self, fields: Fields) -> Ids:
        ids, places = self._unpadded(fields)
        labels = self._id_list(fields, "labels", len(ids)) or ids
        for name in ("completion_mask", "assistant_masks"):
            if marks := self._id_list(fields, name, len(ids)):
                labels = [own if mark else IGNORED for own, mark in zip(labels, marks, strict=True)]
        if any(labels[place] not in (IGNORED, ids[place]) for place in places):
            raise Invalid(
                f"has `labels` that are neither its `input_ids` nor {IGNORED}; do not shift them"
            )
        return self._fit([ids[at] | (CONTEXT if labels[at] == IGNORED else 0) for at in places])

    def _fit(self, tokens: Ids) -> Ids:
        """Cuts a sequence whose tokens each predict the next."""

        def trimmed(tokens: Ids) -> Ids:  # What follows the last target teaches nothing.
            while tokens and tokens[-1] & CONTEXT:
                tokens.pop()
            return tokens

        tokens = trimmed(_context(tokens[:1]) + tokens[1:])
        if (excess := len(tokens) - self._recipe.length - 1) <= 0:
            return tokens
        self._cut_tokens += excess
        self._is_too_long = True
        return trimmed(tokens[:-excess])

    def _preference(self, fields: Fields) -> Ids:
        names = (self._data.target_field or "chosen", self._data.rejected_field or "rejected")
        answers = [fields.require(names[0], "data.target_field")]
        answers.append(fields.require(names[1], "data.rejected_field"))
        given = self._data.text_field or fields.first_of("prompt", "question", *CHAT_NAMES)
        if given or fields.has("instruction"):
            prompt = self._prompt(fields, given) if given else self._instruction(fields)
            if not isinstance(prompt, str):
                prompt = with_system(fields, prompt)
            sides = [self._completion(fields, prompt, name) for name in names]
        elif all(map(_is_turns, answers)):  # Each has the prompt in it.
            chats = [read_messages(*both) for both in zip(answers, names, strict=True)]
            pairs = enumerate(zip(*chats, strict=False))
            shared = next((i for i, (a, b) in pairs if a != b), min(map(len, chats)) - 1)
            sides = [self._chat(fields, chat, shared) for chat in chats]
        else:
            texts = [fields.text(name, "data.target_field") for name in names]
            shared = max(0, *(os.path.commonprefix(texts).rfind(space) for space in " \n"))
            sides = [self._continuation(text[:shared], text[shared:]) for text in texts]
        return sides[0] + [token | SECOND for token in sides[1]] if all(sides) else []

    # Two sequences.

    def _translation(self, fields: Fields) -> Ids:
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
        return _context(fitted[0]) + fitted[1]

    # One text, or a pair in one sequence.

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

    def _maskable(self, fields: Fields) -> Ids:
        tokens = self._framed(fields, self._data.target_field, "data.target_field")
        return tokens if any(token < CONTEXT for token in tokens) else []

    def _labelled(self, fields: Fields) -> Ids:
        """The class's id stands after the text, as its one target."""
        assert self._recipe.classes is not None
        label = label_of(fields, self._data)
        tokens = self._framed(fields, self._data.pair_field, "data.pair_field")
        return [*_context(tokens), self._recipe.classes.id_of(label)] if tokens and label else []


def check_ids(ids: Any, recipe: Recipe) -> None:
    if len(ids) and (largest := int(ids.max())) >= recipe.vocabulary:
        raise Invalid(
            f"has the token id {largest}, but the model has only {recipe.vocabulary} tokens; use "
            f"its own tokenizer, or set model.config.vocab_size to {recipe.codec.size}"
        )
