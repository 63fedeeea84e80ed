"""Applies a chat template, and finds the assistant's turns in the result.

It knows no template's markers. As worker/tokenizer/chat_format.h does, it finds a turn by rendering
the chat with and without that turn's words. Errors about a chat are worded to follow "line 3".
"""

import bisect
import contextlib
import datetime
import os
import re
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import _compile_jinja_template as compile_template
from transformers.utils.chat_template_utils import _render_with_assistant_indices as render_marked

from ...errors import Invalid
from ..access import Access
from ..codec import Codec, Ids
from .files import DataFile
from .messages import Message, is_learnt, turn, with_parsed_arguments

Chat = dict[str, Any]  # The template's variables: `messages`, and perhaps `tools` and others.
Span = tuple[int, int]
PROBE = "\x01probe\x02"  # Takes the place of a message's words.
# A chat must have the same tokens on any day. This is for a template that cannot do without a date.
FIXED_DAY = datetime.datetime(2025, 1, 1)
BUILT_IN = {
    "chatml": (
        "{% for message in messages %}"
        "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    ),
    # It needs no token that a base model has not learnt, and ends an answer as a document ends.
    "plain": (
        "{% for message in messages %}"
        "{{ (message.role[:1] | upper) + message.role[1:] + ':\\n' + message.content }}"
        "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}"
        "{% endfor %}{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
    ),
}


def use_template(given: str, tokenizer: Any, access: Access) -> None:
    """Makes data.chat_template the tokenizer's own, so that the export has it too."""
    if tokenizer is None:
        raise Invalid("data.chat_template needs a tokenizer; set data.tokenizer")
    if source := BUILT_IN.get(given.lower()):
        starts = tokenizer.bos_token_id in tokenizer("a").input_ids[:1]
        source = "{{ bos_token }}" * starts + source
    elif "{%" in given or "{{" in given:
        source = given
    else:
        source = "".join(line for _, line in DataFile(access.locate(given), given).lines())
    if given.lower() == "chatml":
        lacked = [t for t in ("<|im_start|>", "<|im_end|>") if t not in tokenizer.get_vocab()]
        tokenizer.add_tokens(lacked, special_tokens=True)
    tokenizer.chat_template = source


def _common_ends(one: str, other: str) -> tuple[int, int]:
    """The lengths of what two texts begin with alike, and of what the rests end with alike."""
    head = len(os.path.commonprefix([one, other]))  # noqa: RUF071
    return head, len(os.path.commonprefix([one[head:][::-1], other[head:][::-1]]))  # noqa: RUF071


class ChatFormat:
    def __init__(self, source: str, codec: Codec) -> None:
        self.source, self._codec = source, codec
        try:
            self._template = compile_template(source)
        except jinja2.TemplateError as error:
            raise Invalid(f"the chat template cannot be read: {error}") from None
        self._is_marked = bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source))
        asks_first = re.search(r"strftime_now\s+is\s+(not\s+)?(un)?defined", source)
        clock = jinja2.Undefined(name="strftime_now") if asks_first else FIXED_DAY.strftime
        self._names = {**codec.tokenizer.special_tokens_map, "strftime_now": clock}
        self.turn_ends: Ids = []  # The tokens that end the assistant's turns.
        self._turn_starts: set[int] = set()  # Added tokens that begin a user's turn, and end none.
        self._find_turn_ends()

    def _run(self, chat: Chat, prompts: bool = False) -> tuple[str, list[Span]]:
        """Returns the text, and its {% generation %} blocks."""
        variables = {"tools": None, "documents": None, **self._names, **chat}
        variables["add_generation_prompt"] = prompts
        try:
            if self._is_marked:
                return render_marked(self._template, **variables)  # type: ignore[no-any-return]
            return self._template.render(**variables), []
        except Exception as error:  # A template may raise whatever Python can.
            raise Invalid(f"does not go through the chat template: {error}") from None

    def _marks_in(self, text: str) -> Ids:
        codec = self._codec
        ids = codec.encode(text, continued=True)
        return [token for token in ids if token in codec.added_ids and not codec.is_blank(token)]

    def _mark_at(self, ids: Ids, at: int) -> int | None:
        """The place of the first token from `at` on that is not blank, if that is an added one."""
        while at < len(ids) and self._codec.is_blank(ids[at]):
            at += 1
        return at if at < len(ids) and ids[at] in self._codec.added_ids else None

    def _find_turn_ends(self) -> None:
        def around(*turns: Message) -> tuple[str, str]:
            before, _, after = self._run({"messages": list(turns)})[0].partition(PROBE)
            return before, after

        question, answer, earlier = turn("user", "a"), turn("assistant", PROBE), ""
        try:
            before, after = around(turn("user", PROBE))
            last = around(question, answer)[1]
        except Invalid as error:
            raise Invalid(f"a plain chat {error}") from None
        with contextlib.suppress(Invalid):
            earlier = around(question, answer, question)[1]
        self._turn_starts = set(self._marks_in(before)) - set(self._marks_in(after))
        for text in (last, earlier):
            ids = self._codec.encode(text, continued=True)
            if (at := self._mark_at(ids, 0)) is None:
                continue
            self._turn_starts -= {ids[at]} if text == last else set()
            if ids[at] not in (*self._turn_starts, *self.turn_ends):
                self.turn_ends.append(ids[at])
        if not self.turn_ends and (ending := last.strip()).startswith("<"):
            raise Invalid(
                f"the chat template ends a turn with {ending[:60]}, but the tokenizer lacks that "
                "token; add it to the tokenizer, or use the template's own"
            )

    def prompt(self, question: str) -> str:
        """The text of a user's turn, with the assistant's begun."""
        return self._run({"messages": [turn("user", question)]}, prompts=True)[0]

    def _choose_form(self, chat: Chat) -> Chat:
        """Templates differ in how they take a tool call's arguments, and the words beside it."""
        if not any(message.get("tool_calls") for message in chat["messages"]):
            return chat
        for messages in (with_parsed_arguments(chat["messages"]), chat["messages"]):
            filled = [m | {"content": m.get("content") or ""} for m in messages]
            nones = []
            for form in (messages, filled):
                with contextlib.suppress(Invalid):
                    nones.append((self._run(chat | {"messages": form})[0].count("None"), form))
            if nones:
                return chat | {"messages": min(nones, key=lambda entry: entry[0])[1]}
        return chat

    def _run_with(self, chat: Chat, index: int, message: Message) -> str:
        messages = chat["messages"]
        return self._run(chat | {"messages": [*messages[:index], message, *messages[index + 1 :]]})[
            0
        ]

    def _check_nothing_is_dropped(self, chat: Chat, text: str) -> None:
        searched = 0
        for index, message in enumerate(chat["messages"]):
            if message.get("tool_calls"):
                call = {"name": PROBE, "arguments": {}}
                other, what = {"tool_calls": [{"function": call, **call}]}, "with `tool_calls`"
            elif (found := text.find(message["content"].strip(), searched)) >= 0:
                searched = found
                continue
            else:
                other, what = {"content": PROBE}, f'of the role "{message["role"][:40]}"'  # type: ignore[dict-item]
            try:
                is_dropped = self._run_with(chat, index, message | other) == text
            except Invalid:
                continue
            if is_dropped:
                raise Invalid(
                    f"has a message, number {index + 1}, {what}, which this chat template leaves "
                    "out; set data.chat_template to one that writes it"
                )

    def _find_turn(self, chat: Chat, text: str, index: int) -> Span | None:
        if (other := self._run_with(chat, index, turn("assistant", PROBE))) == text:
            return None
        head, tail = _common_ends(text, other)
        # A tool call may have a header and an end token of its own. More would be other turns'.
        marks = self._marks_in(other[head : len(other) - tail])
        if sum(mark in self._turn_starts or mark in self.turn_ends for mark in marks) > 1:
            raise Invalid(
                f"has a message, number {index + 1}, that changes how the chat template writes "
                "other turns; mark what is to be learnt in the template with {% generation %}"
            )
        return head, len(text) - tail

    def _find_learnt(self, chat: Chat, text: str, blocks: list[Span], first: int) -> list[Span]:
        spans = list(blocks)
        for index, message in enumerate(chat["messages"]):
            is_wanted = index >= first and is_learnt(message)
            if message["role"] != "assistant" or is_wanted == self._is_marked:
                continue
            if found := self._find_turn(chat, text, index):
                others = [span for span in spans if span[0] > found[1] or span[1] < found[0]]
                spans = others if self._is_marked else [*spans, found]
        return spans

    def encode(self, chat: Chat, first_learnt: int = 0) -> tuple[Ids, list[Span]]:
        """Returns the ids, and the runs of them to predict, from the message `first_learnt` on."""
        chat = self._choose_form(chat)
        text, blocks = self._run(chat)
        self._check_nothing_is_dropped(chat, text)
        ids, ends = self._codec.encode_with_ends(text)
        runs = []
        for begin, end in self._find_learnt(chat, text, blocks, first_learnt):
            first, last = bisect.bisect_right(ends, begin), bisect.bisect_right(ends, end)
            overruns = last < len(ids) and (ends[last - 1] if last else 0) < end
            last += overruns
            # Text that ends within an added token has reached the end token of a tool call.
            has_end = self._is_marked or (overruns and ids[last - 1] in self._codec.added_ids)
            mark = None if has_end else self._mark_at(ids, last)
            if mark is not None and ids[mark] not in self._turn_starts:
                last = mark + 1
            runs.append((first, last))
        return ids, runs


class ChatFormats:
    """A tokenizer's templates, each read when it is first needed."""

    def __init__(self, codec: Codec) -> None:
        given = getattr(codec.tokenizer, "chat_template", None) or {}
        self.sources: dict[str, str] = {"default": given} if isinstance(given, str) else given
        self._codec = codec
        self._formats: dict[str, ChatFormat] = {}

    def get(self, has_tools: bool = False) -> ChatFormat:
        name = "tool_use" if has_tools and "tool_use" in self.sources else "default"
        if name not in self.sources:
            raise Invalid(
                "the tokenizer has no chat template; set data.chat_template to `plain`, or to one "
                "of your own"
            )
        if name not in self._formats:
            self._formats[name] = ChatFormat(self.sources[name], self._codec)
        return self._formats[name]
