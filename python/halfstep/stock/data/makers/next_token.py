"""Samples for a model that continues text: documents, completions, chats and preference pairs."""

import os
from typing import Any

from ....errors import Invalid
from ...codec import Ids
from ..chat_format import Chat
from ..fields import Fields, looks_like_content, parsed
from ..messages import MARKS, Message, read_messages, turn, with_system
from ..recipe import IGNORED
from ..token_file import CONTEXT, SECOND
from .base import SampleMaker, as_context

CHAT_NAMES = ("conversations", "conversation", "chat", "dialogue")


def _is_turns(value: Any) -> bool:
    return isinstance(value, list | dict) or (
        isinstance(value, str) and value.startswith('[{"role"')
    )


class DocumentMaker(SampleMaker):
    def _tokens(self, fields: Fields) -> Ids:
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
        return self._fit(as_context(self._prefix) + ids + end) if ids else []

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
        # A blank answer is a missing value, and would teach the model to say nothing.
        if not text.strip(" \t\r\n"):
            return []
        if isinstance(prompt, str):
            return self._continuation(prompt, text)
        return self._chat(fields, [*prompt, turn("assistant", text)], len(prompt))

    def _continuation(self, prompt: str, text: str) -> Ids:
        codec, end = self._codec, [self._codec.require_end()]
        before = self._prefix + codec.bare(prompt, self._prefix, [])
        return self._fit(
            as_context(before) + codec.bare(text, [], end, continued=bool(prompt)) + end
        )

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
        tokens = as_context(ids)
        for first, last in runs:
            tokens[first:last] = ids[first:last]
        self._tally.chats += 1
        return self._fit(tokens)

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

        tokens = trimmed(as_context(tokens[:1]) + tokens[1:])
        if (excess := len(tokens) - self._recipe.length - 1) <= 0:
            return tokens
        self._cut_tokens += excess
        self._is_too_long = True
        return trimmed(tokens[:-excess])


class PreferenceMaker(DocumentMaker):
    """The rejected sequence follows the chosen one, marked as a second text."""

    def _tokens(self, fields: Fields) -> Ids:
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
            start = os.path.commonprefix(texts)  # noqa: RUF071
            shared = max(0, *(start.rfind(space) for space in " \n"))
            sides = [self._continuation(text[:shared], text[shared:]) for text in texts]
        return sides[0] + [token | SECOND for token in sides[1]] if all(sides) else []
