"""Each task's loss, as the mean over a micro-batch's `count`, with its metrics."""

import inspect
from typing import Any

import torch
from torch.nn import functional

from ..errors import Invalid
from ..torch.precision import Swaps, swapped
from .codec import ids_under
from .data.batches import Batch
from .data.recipe import IGNORED
from .job import Job
from .logits import logits_at

Scored = tuple[torch.Tensor, dict[str, torch.Tensor]]
DEFAULT_BETA = 0.1
MASKED_SHARE = 0.15
GENERATOR_WEIGHT = 1 / 50  # As in the ELECTRA paper.


def decoder_start(config: Any) -> int:
    starts = [*ids_under(config, "decoder_start_token_id"), *ids_under(config, "pad_token_id")]
    if not starts:
        raise Invalid("model.config needs a decoder_start_token_id")
    return starts[0]


class TokenLoss:
    """The cross-entropy of the next token, of masked tokens, or of a translation's."""

    def __init__(self, job: Job, model: Any) -> None:
        self._job, self._model = job, model
        names = inspect.signature(model.forward).parameters
        self._fixed = {"use_cache": False} if "use_cache" in names else {}
        text = model.config.get_text_config()
        weight = getattr(text, "router_aux_loss_coef", getattr(text, "aux_loss_coef", 0))
        self._router_weight = weight if getattr(text, "output_router_logits", False) else 0
        # Padding comes last, where a causal model cannot see it, and no mask is faster than one.
        is_causal = job.task in ("causal_lm", "preference") and not self._router_weight
        looks_ahead = getattr(text, "use_bidirectional_attention", None) in (True, "all")
        self._needs_mask = not is_causal or looks_ahead

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        names = ("input_ids", "token_type_ids", *["attention_mask"] * self._needs_mask)
        inputs = {name: batch[name] for name in names if name in batch} | self._fixed
        if self._job.task == "seq2seq":
            inputs["decoder_input_ids"] = self._shifted(batch["labels"])
        return inputs

    def _shifted(self, labels: torch.Tensor) -> torch.Tensor:
        config = self._model.config
        if config.model_type in ("mbart", "plbart"):  # They start from the target's language.
            return self._model.prepare_decoder_input_ids_from_labels(labels=labels)
        shifted = functional.pad(labels[:, :-1], (1, 0), value=decoder_start(config))
        return shifted.masked_fill(shifted == IGNORED, self._job.pad)

    def _logits(self, batch: Batch) -> Any:
        return logits_at(self._model, self._inputs(batch), batch["labels"].shape, batch["rows"])

    def _cross_entropy(self, logits: torch.Tensor, targets: torch.Tensor) -> Scored:
        smoothing = self._job.spec.label_smoothing * self._model.training
        loss = functional.cross_entropy(logits, targets, label_smoothing=smoothing)
        return loss, {"accuracy": (logits.detach().argmax(-1) == targets).double().mean()}

    def __call__(self, batch: Batch) -> Scored:
        logits, outputs = self._logits(batch)
        loss, metrics = self._cross_entropy(logits, batch["targets"])
        return (
            loss + self._router_weight * outputs.aux_loss if self._router_weight else loss,
            metrics,
        )


class ClassLoss(TokenLoss):
    """`counts` has, for each class, the hits, the guesses and the labels since it was zeroed."""

    def __init__(self, job: Job, model: Any) -> None:
        super().__init__(job, model)
        self.counts = torch.zeros(3, model.config.num_labels, dtype=torch.float64)

    def __call__(self, batch: Batch) -> Scored:
        logits = self._model(**self._inputs(batch), return_dict=True).logits.float()
        if not self._model.training:
            guesses, labels = logits.argmax(-1).cpu(), batch["targets"].cpu()
            for row, ids in zip(
                self.counts, (labels[guesses == labels], guesses, labels), strict=True
            ):
                row += torch.bincount(ids, minlength=len(row))
        return self._cross_entropy(logits, batch["targets"])


def macro_f1(counts: torch.Tensor) -> float:
    """The mean of F1 over the classes that were either guessed or right."""
    hits, guesses, labels = counts[:, counts[1] + counts[2] > 0]
    return float((2 * hits / (guesses + labels)).mean())


class PreferenceLoss(TokenLoss):
    """DPO's, against the model `reference` with the values `swaps` in some of its parameters."""

    def __init__(self, job: Job, model: Any, reference: Any, swaps: Swaps) -> None:
        super().__init__(job, model)
        self._beta, self._reference, self._swaps = (
            job.spec.preference.beta or DEFAULT_BETA,
            reference,
            swaps,
        )
        # As TRL does: the two passes would differ by their dropout alone.
        for name, layer in model.named_modules():
            if isinstance(layer, torch.nn.Dropout) and "lora_dropout" not in name:
                layer.p = 0.0
            for key, value in vars(layer).items():
                if "dropout" in key and isinstance(value, float):
                    setattr(layer, key, 0.0)

    def _log_likelihoods(self, model: Any, batch: Batch) -> torch.Tensor:
        """Of each sequence's targets, with the chosen one's first in each row."""
        logits, _ = logits_at(model, self._inputs(batch), batch["labels"].shape, batch["rows"])
        losses = functional.cross_entropy(logits, batch["targets"], reduction="none")
        table = losses.new_zeros(batch["labels"].numel()).index_put((batch["rows"],), losses)
        return -table.view(batch["labels"].shape).sum(-1).view(-1, 2)

    def __call__(self, batch: Batch) -> Scored:
        model, was_training = self._model, self._model.training
        # Autocast keeps its copies of the weights by their identity, which the swap leaves alone.
        torch.clear_autocast_cache()
        try:
            with torch.no_grad(), swapped([(p, own.to(p.dtype)) for p, own in self._swaps]):
                reference = self._log_likelihoods(self._reference.eval(), batch)
        finally:
            model.train(was_training)
            torch.clear_autocast_cache()
        rewards = self._beta * (self._log_likelihoods(model, batch) - reference)
        margins = rewards[:, 0] - rewards[:, 1]
        metrics = {"accuracy": (margins > 0).double().mean(), "reward_margin": margins.mean()}
        return -functional.logsigmoid(margins).mean(), metrics


class ReplacedTokenLoss(TokenLoss):
    """ELECTRA's: a generator fills in masked tokens, and the model says which are not real."""

    def __call__(self, batch: Batch) -> Scored:
        inputs, rows, targets = self._inputs(batch), batch["rows"], batch["targets"]
        with torch.autocast(rows.device.type, enabled=False):
            logits, _ = logits_at(self._model.generator, inputs, batch["labels"].shape, rows)
        generator_loss = functional.cross_entropy(logits, targets, reduction="sum")
        noise = torch.empty_like(logits).exponential_().log()
        drawn = (logits.detach() - noise).argmax(-1)
        ids = batch["input_ids"].flatten().index_put((rows,), drawn).view_as(batch["input_ids"])
        is_replaced = torch.zeros_like(ids).flatten().index_put((rows,), (drawn != targets).long())
        is_real = batch["attention_mask"].flatten().bool()
        outputs = self._model(**inputs | {"input_ids": ids}, return_dict=True)
        guesses, truth = outputs.logits.flatten()[is_real].float(), is_replaced[is_real].float()
        loss = functional.binary_cross_entropy_with_logits(guesses, truth)
        # By the share that is masked on average, so that micro-batches add up to the same step.
        generator_loss = generator_loss / (MASKED_SHARE * batch["count"])
        metrics = {
            "accuracy": ((guesses > 0) == truth.bool()).double().mean(),
            "discriminator_loss": loss,
            "generator_loss": generator_loss,
        }
        return loss + GENERATOR_WEIGHT * generator_loss, metrics
