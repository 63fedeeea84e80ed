"""The program that trains a job file's model on the PyTorch worker."""

import copy
import json
import math
from pathlib import Path
from typing import Any

import torch

from ..torch.fingerprints import fingerprint
from ..torch.program import Evaluating, Program, Share
from . import losses
from .adapters import choose_trained
from .answers import Prompts
from .data.batches import Batch
from .data.corpus import about
from .export import save_model
from .hub import read_json
from .job import Job
from .model import fit_classes, load_model, note_fresh_weights
from .optimizer import make_optimizer
from .special_tokens import find_untrained_tokens
from .translation_score import score_translations

TOKENS_PER_PASS = {"cpu": 2048, "cuda": 8192}
NARROW_TYPES = {"bf16": [torch.bfloat16], "fp32": []}  # Under FP16, either type may be exact.


def narrow_frozen_layers(model: torch.nn.Module, recipe: str) -> None:
    """Keeps frozen linear layers in 16 bits where that changes no value, as in most folders."""
    tables = {id(m.weight) for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    for layer in model.modules():
        if (
            type(layer) is not torch.nn.Linear
            or layer.weight.requires_grad
            or id(layer.weight) in tables
        ):
            continue
        for dtype in NARROW_TYPES.get(recipe, [torch.float16, torch.bfloat16]):
            if torch.equal((narrow := layer.weight.detach().to(dtype)).float(), layer.weight):
                layer.weight.data = narrow
                break


class JobProgram(Program):
    """`reference` is the ModelSpec that preferences are measured against, if not the job's own."""

    goes_back_to_start = False

    def __init__(self, job: Job, device: torch.device, reference: Any = None) -> None:
        spec, data = job.spec, job.data
        self._job, self._device = job, device
        with about("sample"):
            self._prompts = Prompts(job, spec.sample) if spec.HasField("sample") else None
        self._loaded = load_model(job, device)
        model = self._loaded.model
        choose_trained(job, self._loaded)
        note_fresh_weights(job, self._loaded)
        fit_classes(job, model)
        untrained = find_untrained_tokens(job, self._loaded)
        # No checkpoint has the frozen weights, or the reference that a preference starts from.
        is_kept = job.task == "preference"
        unsaved = [p for p in model.parameters() if is_kept or not p.requires_grad]
        self._frozen_fingerprint = fingerprint(unsaved) if unsaved else ""
        narrow_frozen_layers(model, spec.precision.recipe)
        model.to(device)
        train = job.source("train", data.train)
        valid = job.source("valid", data.valid) if data.valid else None
        super().__init__(model, make_optimizer(model, spec.optimizer), None, train, valid)
        self.notes = [*job.notes, *data.notes, *untrained]
        self._loss = self._make_loss(reference)
        self.has_own_loss = type(self._loss) is not losses.TokenLoss

    def _make_loss(self, reference: Any) -> losses.TokenLoss:
        job, model = self._job, self.model
        if job.task == "preference" and reference is not None:
            return losses.PreferenceLoss(job, model, self._load_reference(reference), [])
        if job.task == "preference":
            start = [(p, p.detach().clone()) for p in model.parameters() if p.requires_grad]
            return losses.PreferenceLoss(job, model, model, start)
        kinds = {
            "classification": losses.ClassLoss,
            "replaced_token_detection": losses.ReplacedTokenLoss,
        }
        return kinds.get(job.task, losses.TokenLoss)(job, model)

    def _load_reference(self, model_spec: Any) -> Any:
        spec = copy.deepcopy(self._job.spec)
        spec.model.CopyFrom(model_spec)
        with about("the reference model"):
            loaded = load_model(job := Job(spec, self._job.access), self._device)
            choose_trained(job, loaded)
        return loaded.model.to(self._device)

    def loss(self, batch: Batch, share: Share) -> Any:
        return self._loss(batch)

    def micro_size(self, spec: Any) -> tuple[int, bool]:
        # An exact sum is of micro-batches' gradients, so their size must not depend on the device.
        budget = TOKENS_PER_PASS["cpu" if spec.precision.reduce == "exact" else self._device.type]
        examples = self._job.data.train
        places = range(0, examples.size, -(-examples.size // 256))
        sizes = sorted(len(examples.read(place).tokens) for place in places)
        # Rows are padded to the longest of a micro-batch, which is longer than most.
        usual = min(sizes[len(sizes) * 3 // 4], 2 * self._job.recipe.length)
        usual = self._job.recipe.length if examples.are_windows else usual
        usual = 2 * self._job.recipe.length if spec.batch.HasField("tokens") else usual
        return min(max(1, budget // usual), spec.batch.size), False

    def validate(self, evaluating: Evaluating, is_current: bool) -> None:
        if isinstance(self._loss, losses.ClassLoss):
            self._loss.counts.zero_()

    def finish_validation(self, task: Any, group: Any, evaluating: Evaluating) -> dict[str, float]:
        if isinstance(self._loss, losses.ClassLoss):
            totals = group.sum_numbers(self._loss.counts.flatten().tolist())
            return {"f1": losses.macro_f1(torch.tensor(totals, dtype=torch.float64).view(3, -1))}
        if self._job.task != "seq2seq" or (pairs := self._job.data.valid) is None:
            return {}
        with evaluating():
            return score_translations(self._job, self.model, pairs, group, task)

    def answer_prompts(self) -> list[str]:
        return self._prompts.answer(self.model) if self._prompts else []

    def _config_fingerprint(self) -> str:
        """Of the files as they are written, since a later `transformers` has more defaults."""
        job = self._job
        stored = read_json(job.folder.path / "config.json") if job.folder else {}
        kept = {key: value for key, value in stored.items() if not key.endswith("_version")}
        adapter = read_json(job.adapter.path / "adapter_config.json") if job.adapter else {}
        scale = [adapter.get(key) or None for key in ("lora_alpha", "use_rslora", "alpha_pattern")]
        scale += [job.adapter_changes] * bool(job.adapter_changes)
        classes = job.recipe.classes and job.recipe.classes.names
        return fingerprint([json.dumps([kept, scale, job.task, classes], sort_keys=True)])

    def describe(self) -> dict[str, Any]:
        job = self._job
        train, valid = (
            s and fingerprint([s.describe().text]) for s in (self.train_set, self.valid_set)
        )
        choices = len(job.recipe.classes.names) if job.recipe.classes else job.vocabulary
        has_baseline = job.task not in ("preference", "replaced_token_detection")
        return {
            "defaults": {
                "data": {"sequence_length": job.recipe.length},
                "model": {"commit": job.commit},
            },
            "task": job.task,
            "data_fingerprint": train,
            "valid_fingerprint": valid,
            "frozen_fingerprint": self._frozen_fingerprint,
            "config_fingerprint": self._config_fingerprint(),
            # A classifier that is sure and wrong on one sample in a few scores worse than a guess.
            "guessing_loss": math.log(choices) * (3 if job.recipe.classes else 1)
            if has_baseline
            else math.inf,
        }

    def save(self, folder: Path, dtype: torch.dtype | None) -> None:
        save_model(self._job, self._loaded, folder, dtype or torch.float32)
