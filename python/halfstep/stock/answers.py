"""Answers prompts: continues, translates, fills in or classifies them, as the task has it."""

from typing import Any

import torch
import transformers

from ..errors import Invalid
from ..torch.seeds import reseed
from .codec import Ids
from .config import positions_of
from .job import Job
from .losses import decoder_start

DEFAULT_TOKENS = 100
DEFAULT_BEAMS = 5
CONTINUING_TASKS = ("causal_lm", "preference")


def _generate(model: Any, rows: list[Ids], pad: int, **settings: Any) -> list[Ids]:
    """The folder's own settings, such as a repetition penalty, have no part in it."""
    width = max(map(len, rows))
    ids = torch.tensor([row + [pad] * (width - len(row)) for row in rows], device=model.device)
    mask = (torch.arange(width) < torch.tensor(list(map(len, rows)))[:, None]).to(ids)
    own, model.generation_config = model.generation_config, transformers.GenerationConfig()
    try:
        plain = transformers.GenerationConfig(pad_token_id=pad, use_cache=True, **settings)
        return list(model.generate(ids, attention_mask=mask, generation_config=plain).tolist())
    finally:
        model.generation_config = own


def _until(ids: Ids, stops: Ids) -> Ids:
    return ids[: next((at for at, token in enumerate(ids) if token in stops), len(ids))]


def translate(job: Job, model: Any, sources: list[Ids], tokens: int = 0) -> list[Ids]:
    """By beam search. Without `tokens`, each stops at twice its source's length and ten."""
    codec, validate = job.codec, job.spec.validate
    prefix, suffix = codec.affixes(codec.target_frame)
    end, beams = (suffix or [codec.require_end()])[0], validate.beam_size or DEFAULT_BEAMS
    is_reversed = model.config.model_type in ("mbart", "plbart") and suffix
    start = [suffix[-1] if is_reversed else decoder_start(model.config), *prefix]
    most = (positions_of(model.config) or 1 << 20) - len(start)
    limits = [max(1, min(most, tokens or 2 * len(source) + 10)) for source in sources]
    settings: dict[str, Any] = {"num_beams": beams, "max_new_tokens": max(limits) + len(prefix)}
    if beams > 1 and validate.HasField("length_penalty"):
        settings["length_penalty"] = validate.length_penalty
    if prefix:
        settings["forced_bos_token_id"] = prefix[0]
    found = _generate(
        model, sources, job.pad, decoder_start_token_id=start[0], eos_token_id=end, **settings
    )
    return [_until(ids[len(start) :], [end])[:n] for ids, n in zip(found, limits, strict=True)]


def as_one_line(text: str) -> str:
    return text.replace("\n", " ").replace("\r", " ").strip()


class Prompts:
    """The prompts of `sample`, a SampleSpec, which are checked before the model is there."""

    def __init__(self, job: Job, sample: Any) -> None:
        self._job, self._sample, self._codec = job, sample, job.codec
        self._draws = sample.temperature > 0 or sample.HasField("top_k")
        if job.task not in CONTINUING_TASKS and (self._draws or sample.chat):
            raise Invalid("temperature, top_k and chat are for models that continue text")
        if job.task not in (*CONTINUING_TASKS, "seq2seq") and sample.HasField("tokens"):
            raise Invalid(f"tokens has no effect when the task is {job.task}")
        self.continues = job.task in CONTINUING_TASKS and not sample.chat
        self._prompts = []
        for prompt in sample.prompts:
            try:
                self._prompts.append(self._encode(prompt))
            except Invalid as error:
                raise Invalid(f'the prompt "{prompt[:60]}": {error}') from None

    def _encode(self, text: str) -> Ids:
        job, codec = self._job, self._codec
        prefix, suffix = codec.affixes()
        if self._sample.chat:
            text, prefix = job.recipe.chats.get().prompt(text), []
        if job.task == "seq2seq":
            if not text.strip():
                return []
            text, suffix = (
                job.spec.data.source_prefix + text.strip(),
                suffix or [codec.require_end()],
            )
        elif job.task == "masked_lm" and codec.tokenizer is None:
            text = text.replace("[MASK]", "\udcff")
        suffix = [] if job.task in CONTINUING_TASKS else suffix
        ids = prefix + codec.bare(text, prefix, suffix) + suffix or [codec.require_end()]
        if job.task == "masked_lm" and codec.mask not in ids:
            raise Invalid("it has no mask token to fill, such as [MASK]")
        if len(ids) > (positions := positions_of(job.config) or len(ids)):
            raise Invalid(f"it has {len(ids)} tokens, but the model has {positions} positions")
        if max(ids) >= job.vocabulary:
            raise Invalid(f"it has the token id {max(ids)}, which the model does not have")
        return ids

    def _continue(self, model: Any, ids: Ids) -> str:
        job, sample = self._job, self._sample
        stops = job.codec.stops + (job.recipe.chats.get().turn_ends if sample.chat else [])
        room = (positions_of(job.config) or 1 << 30) + 1 - len(ids)
        settings: dict[str, Any] = {"max_new_tokens": min(sample.tokens or DEFAULT_TOKENS, room)}
        if self._draws:
            settings |= {"do_sample": True, "temperature": sample.temperature or 1.0}
            settings["top_k"] = sample.top_k
        (found,) = _generate(model, [ids], job.pad, eos_token_id=stops or None, **settings)
        return self._codec.decode_after(
            [] if sample.chat else ids, _until(found[len(ids) :], stops)
        )

    def _answer(self, model: Any, ids: Ids) -> str:
        task, codec = self._job.task, self._codec
        if task in CONTINUING_TASKS:
            return self._continue(model, ids)
        if task == "seq2seq":
            found = translate(self._job, model, [ids], self._sample.tokens) if ids else [[]]
            return as_one_line(codec.decode(found[0]))
        logits = model(torch.tensor([ids], device=model.device), return_dict=True).logits[0]
        if task == "classification":
            return str(model.config.id2label[int(logits.argmax())])
        if task == "masked_lm":
            guesses = zip(ids, logits.argmax(-1).tolist(), strict=True)
            return codec.decode([guess if own == codec.mask else own for own, guess in guesses])
        # A discriminator's answer has brackets around the tokens that it takes for replaced.
        pieces = (codec.decode_after(ids[:at], [token]) for at, token in enumerate(ids))
        marked = zip(pieces, (logits > 0).tolist(), strict=True)
        return "".join(f"⟦{text}⟧" if is_fake and text else text for text, is_fake in marked)

    def answer(self, model: Any) -> list[str]:
        texts = []
        for number, ids in enumerate(self._prompts):
            self._job.access.progress.tick()
            reseed(self._job.spec.seed, "sampling", number, model.device)
            texts.append(self._answer(model, ids))
        return texts
