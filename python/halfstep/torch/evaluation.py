"""Scores a model on a data set, of which each rank takes every so many micro-batches."""

import itertools
from collections.abc import Iterator
from typing import Any

from .group import Group
from .loader import Loader
from .passes import Passes, Piece
from .program import Share
from .scores import Scores
from .sources import Span


def score(task: Any, passes: Passes, loader: Loader, group: Group, is_exact: bool) -> Scores:
    """Carries out an EvaluateTask."""
    program, size = passes.program, task.micro_size
    source = program.train_set if task.training_samples else program.valid_set
    assert source is not None, "only a script with a validation set is validated"
    spans: Iterator[Span] = (
        iter(source.spans(0, task.training_samples, size))
        if task.training_samples
        else (Span(first, size) for first in itertools.count(0, size))
    )
    mine = itertools.islice(spans, group.rank, None, group.size)
    ahead = list(itertools.islice(mine, loader.processes + 1))
    scores = Scores(is_exact)
    with passes.evaluating(task.recipe):
        while ahead:
            group.rendezvous.check()
            loader.expect(source, passes.seed, ahead)
            if (loaded := loader.take(source, passes.seed, ahead[0])) is None:
                break
            if targets := loaded.targets:
                result = passes.score(Piece(ahead[0], loaded, Share(targets=targets)), task.recipe)
                scores.add(result.loss, result.metrics, targets, targets)
            ahead = [*ahead[1:], *itertools.islice(mine, 1)]
    loader.expect(source, passes.seed, [])
    return scores
