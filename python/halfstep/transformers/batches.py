"""The Trainer's own batches, in its own order, as a stream that any worker can read anywhere."""

import math
from typing import Any

import numpy
import torch
from torch.utils.data import IterableDataset

from ..errors import Invalid
from ..torch.seeds import reseed
from ..torch.sources import Description, IndexedSource, IterableSource, Source, Span
from .arguments import defined_by, is_stock

IGNORED_LABEL = -100
# The loss of each of these is a mean over its samples or its labels, whatever else is in the batch.
SEPARABLE_HEADS = (
    "ForCausalLM",
    "LMHeadModel",
    "ForMaskedLM",
    "ForConditionalGeneration",
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForImageClassification",
    "ForMultipleChoice",
)
SEPARABLE_PREFERENCE_LOSSES = ("sigmoid", "hinge", "ipo")


def count_targets(trainer: Any, batch: Any) -> float:
    """The labels of a batch that its loss is a mean over; or else its samples."""
    if (items := trainer._get_num_items_in_batch([batch], torch.device("cpu"))) is not None:
        return float(items)
    labels = batch.get("labels")
    if isinstance(labels, torch.Tensor) and labels.ndim > 1 and not labels.is_floating_point():
        shift = int(getattr(trainer, "_loss_shifts_labels", False))
        return float((labels[..., shift:] != IGNORED_LABEL).sum())
    return float(next((len(value) for value in batch.values() if hasattr(value, "__len__")), 1))


def is_separable(trainer: Any) -> bool:
    """Whether the loss of a device's batch is known to come out the same from parts of it."""
    model = trainer.model
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    config = getattr(base, "config", None)
    losses = getattr(trainer, "loss_types", ()) if hasattr(trainer, "ref_model") else ()
    return (
        is_stock(defined_by(trainer, "compute_loss"))
        and trainer.compute_loss_func is None
        and type(base).__module__.startswith("transformers.models.")
        and type(base).__name__.endswith(SEPARABLE_HEADS)
        and set(losses) <= set(SEPARABLE_PREFERENCE_LOSSES)
        and not getattr(trainer, "aux_loss_enabled", False)
        and not getattr(config, "output_router_logits", False)
        and not any(isinstance(m, torch.nn.modules.batchnorm._BatchNorm) for m in model.modules())
    )


def _cut(first: int, samples: int, device_batch: int, micro_size: int, history: int) -> list[Span]:
    """Each device's batch is a group, since the Trainer takes the mean of those batches' losses."""
    return [
        Span(first + start, min(micro_size, end - start), group, history)
        for group, begin in enumerate(range(0, samples, device_batch))
        for end in [min(begin + device_batch, samples)]
        for start in range(begin, end, micro_size)
    ]


class SampledSource(IndexedSource):
    """An epoch is padded to whole steps, so that its last step is as short as the Trainer's."""

    def __init__(self, trainer: Any, loader: Any) -> None:
        def count(batch: Any) -> float:
            return count_targets(trainer, batch)

        super().__init__("train_dataset", loader.dataset, loader.collate_fn, count, True)
        self._loader, self._data_seed = loader, trainer.args.data_seed or trainer.args.seed
        if loader.batch_sampler is None or len(loader) == 0:
            raise Invalid("the Trainer's data loader has no batches of its own to follow")
        batches = self._batches(0)
        self.device_batch = len(batches[0])
        if any(len(batch) != self.device_batch for batch in batches[:-1]):
            raise Invalid("the Trainer's batches differ in size, but a job has one batch.size")
        self.step_size = self.device_batch * trainer.args.gradient_accumulation_steps
        self._used = sum(map(len, batches))
        self.length = math.ceil(self._used / self.step_size) * self.step_size

    def _batches(self, epoch: int) -> list[list[int]]:
        reseed(self._data_seed, "order", epoch)  # For a sampler that draws from the global ones.
        if hasattr(self._loader, "set_epoch"):
            self._loader.set_epoch(epoch)
        return list(self._loader.batch_sampler)

    def make_order(self, seed: int, epoch: int) -> Any:
        return numpy.concatenate(self._batches(epoch))

    def describe(self) -> Description:
        own = super().describe()
        return Description(f"{own.text} in steps of {self.step_size}", own.notes)

    def spans(self, first: int, samples: int, micro_size: int) -> list[Span]:
        samples = min(samples, self._used - first % self.length)
        return _cut(first, samples, self.device_batch, micro_size, 0)


class StreamedSource(IterableSource):
    def __init__(self, trainer: Any, loader: Any) -> None:
        def count(batch: Any) -> float:
            return count_targets(trainer, batch)

        super().__init__("train_dataset", loader.dataset, loader.collate_fn, count, True)
        self.device_batch = trainer.args.per_device_train_batch_size
        self.step_size = self.device_batch * trainer.args.gradient_accumulation_steps

    def spans(self, first: int, samples: int, micro_size: int) -> list[Span]:
        return _cut(first, samples, self.device_batch, micro_size, 8 * samples)


def open_train_set(trainer: Any, loader: Any) -> SampledSource | StreamedSource:
    is_streamed = isinstance(loader.dataset, IterableDataset)
    return (StreamedSource if is_streamed else SampledSource)(trainer, loader)


class EvaluationSets(Source):
    """Only describes the Trainer's evaluation sets, which its own `evaluate` reads."""

    length = None

    def __init__(self, sets: Any) -> None:
        super().__init__("eval_dataset", sets, list, None, False)

    def describe(self) -> Description:
        sets = self.data.values() if isinstance(self.data, dict) else [self.data]
        kinds = [IterableSource if isinstance(s, IterableDataset) else IndexedSource for s in sets]
        texts = [
            kind(self.name, data, list, None, False).describe().text
            for kind, data in zip(kinds, sets, strict=True)
        ]
        return Description(", ".join(texts))

    def _samples(self, seed: int, span: Span) -> list[tuple[int, Any]]:
        return []
