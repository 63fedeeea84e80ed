"""`halfstep preview` and `halfstep prepare`, which need a job's data and not its weights."""

import itertools
from pathlib import Path
from typing import Any

from ..errors import Invalid
from ..worker.session import Fields
from .data.batches import Sequence
from .data.corpus import MASKED_TASKS, Data
from .data.examples import Examples
from .data.recipe import IGNORED
from .data.token_file import ID_BITS, Tally, is_token_file, write_token_file
from .job import Job

NATIVE_TASKS = ("causal_lm", "masked_lm", "seq2seq")
MAX_PREVIEW_TOKENS = 200_000  # The answer must fit in a message.


def _summarise(job: Job, data: Data, samples: int) -> Fields:
    left_out, notes = data.tally.empty + data.tally.too_long, [*job.notes, *data.notes]
    return {
        "task": job.task,
        "samples": samples,
        "cut": data.tally.cut,
        "left_out": left_out,
        "notes": notes,
    }


def _runs(job: Job, sequence: Sequence) -> list[Fields]:
    ids, labels, codec = sequence.ids.tolist(), sequence.labels.tolist(), job.codec
    if sequence.part == "label":
        assert job.recipe.classes is not None
        return [{"text": job.recipe.classes.names[labels[0]], "predicted": True, "ids": labels}]
    is_masked = job.task in MASKED_TASKS
    if job.task in ("causal_lm", "preference"):  # Each label is the token after its place.
        ids, labels = [*ids, labels[-1]], [IGNORED, *labels]
    shown = ids or labels
    tokens = [own if label == IGNORED else label for own, label in zip(shown, labels, strict=True)]
    runs = []
    for predicted, group in itertools.groupby(range(len(tokens)), lambda at: labels[at] != IGNORED):
        first, last = (places := list(group))[0], places[-1] + 1
        text = codec.decode_after(tokens[:first], tokens[first:last], with_special=True)
        if predicted and is_masked:
            pairs = ((codec.decode([one[at]], True) for one in (shown, tokens)) for at in places)
            text = " ".join("→".join(pair) for pair in pairs)
        runs.append({"text": text, "predicted": predicted, "ids": tokens[first:last]})
    return runs


def preview(job: Job, count: int) -> Fields:
    """Returns the fields of a DataSummary."""
    source = job.source("train", job.data.train)
    sequences: list[Fields] = []
    for position in range(min(count, source.length)):
        for sequence in source.sequences_at(job.spec.seed, position)[1]:
            inputs = sequence.ids.tolist() if job.task in MASKED_TASKS else []
            place = {"sample": position, "part": sequence.part}
            sequences.append(place | {"runs": _runs(job, sequence), "inputs": inputs})
    if sum(len(run["ids"]) for one in sequences for run in one["runs"]) > MAX_PREVIEW_TOKENS:
        raise Invalid(f"the samples come to over {MAX_PREVIEW_TOKENS:,} tokens; ask for fewer")
    return _summarise(job, job.data, source.length) | {"sequences": sequences}


def _write(job: Job, examples: Examples, tally: Tally, path: Path) -> None:
    largest = 0

    def samples() -> Any:
        nonlocal largest
        for sample in map(examples.read, range(examples.size)):
            largest = max(largest, int((sample.tokens & ID_BITS).max()))
            yield sample

    def describe() -> Fields:
        made = {"task": job.task, "sequence_length": job.recipe.length, "vocabulary": largest + 1}
        return {"prepared": made | {"windows": examples.are_windows}}

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_token_file(path, samples(), tally, describe)
    except OSError as error:
        raise Invalid(f"cannot write {path}: {error.strerror}") from None


def prepare(job: Job, request: Any) -> Fields:
    """Carries out a PrepareProbe. Returns the fields of a DataSummary."""
    if job.access.confines:
        raise Invalid("token files are not prepared on a cluster that confines paths")
    if job.task not in NATIVE_TASKS:
        raise Invalid(f"the task is {job.task}, which the native engine does not train")
    if job.spec.data.weights and job.spec.data.valid_fraction:
        raise Invalid(
            "data.weights repeats samples, so one that data.valid_fraction later holds out would "
            "be trained on too; give data.valid instead"
        )
    for path in map(Path, filter(None, (request.train_file, request.valid_file))):
        if path.exists() and not (path.is_file() and is_token_file(path)):
            raise Invalid(f"{path} is not a token file, and would be replaced; choose another name")
    data = job.open_data(holds_out=False)
    _write(job, data.train, data.tally, Path(request.train_file))
    if data.valid is not None:
        _write(job, data.valid, Tally(), Path(request.valid_file))
    return _summarise(job, data, data.train.size)
