"""BLEU, from a beam search over the validation data that the workers share."""

import json
import logging
from pathlib import Path
from typing import Any

import sacrebleu

from ..torch.group import Group
from ..torch.transfer import broadcast_text
from .answers import as_one_line, translate
from .codec import Ids
from .data.examples import Examples
from .data.token_file import CONTEXT, ID_BITS
from .job import Job

BATCH = 16

log = logging.getLogger("halfstep")


def score_translations(
    job: Job, model: Any, pairs: Examples, group: Group, task: Any
) -> dict[str, float]:
    """Every rank calls this, and gets the scores. `task` is the EvaluateTask."""
    size, codec = min(BATCH, task.sample_limit or BATCH), job.codec
    lengths = [int((pairs.read(index).tokens >= CONTEXT).sum()) for index in range(pairs.size)]
    order = sorted(range(pairs.size), key=lengths.__getitem__)
    own: dict[int, Ids] = {}
    for first in range(group.rank * size, pairs.size, group.size * size):
        group.rendezvous.check()
        job.access.progress.tick()
        batch = order[first : first + size]
        sources = [
            (pairs.read(index).tokens[: lengths[index]] & ID_BITS).tolist() for index in batch
        ]
        own |= zip(batch, translate(job, model, sources), strict=True)
    found: dict[int, Ids] = {}
    for rank in range(group.size):
        text = json.dumps(list(own.items())) if rank == group.rank else ""
        found |= json.loads(broadcast_text(group, text, rank))

    def as_words(ids: Ids) -> str:
        return " ".join(str(token) for token in ids if token not in codec.special_ids)

    samples = [pairs.read(index) for index in range(pairs.size)]
    targets = [s.tokens[length:-1].tolist() for s, length in zip(samples, lengths, strict=True)]
    references = [s.reference or codec.decode(ids) for s, ids in zip(samples, targets, strict=True)]
    translations = [found[index] for index in range(pairs.size)]
    lines = [as_one_line(codec.decode(ids)) for ids in translations]
    if group.rank == 0 and task.hypotheses:
        try:
            (path := job.access.locate(Path(task.hypotheses))).parent.mkdir(exist_ok=True)
            path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        except (
            OSError
        ) as error:  # The scores stand without them, and a full disk must not stop the job.
            log.warning("the hypotheses were not saved: %s", error)
    by_tokens = sacrebleu.corpus_bleu(
        list(map(as_words, translations)),
        [list(map(as_words, targets))],
        tokenize="none",
        force=True,
    )
    return {
        "bleu": sacrebleu.corpus_bleu(lines, [references], force=True).score,
        "subword_bleu": by_tokens.score,
    }
