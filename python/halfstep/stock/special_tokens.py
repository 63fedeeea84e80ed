"""What follows from the special tokens in a job's data: where generation stops, and a warning."""

import copy
from typing import Any

import torch

from .adapters import public_name
from .answers import CONTINUING_TASKS
from .job import Job
from .model import Loaded

MAX_ROWS_COMPARED = 512
MAX_TOKENS_NAMED = 6


def generation_config_for(job: Job) -> Any:
    """The folder's, changed so that `transformers` stops where the job's samples do."""
    generation, chats = copy.deepcopy(job.generation), job.recipe.chats
    if job.task in CONTINUING_TASKS:
        stops = list(job.codec.stops)
        if chats.sources and (job.data.tally.chats or job.spec.sample.chat):
            stops += chats.get().turn_ends + chats.get(has_tools=True).turn_ends
        generation.eos_token_id = [i for i in dict.fromkeys(stops) if i < job.vocabulary] or None
    elif job.task == "seq2seq":
        suffix = job.codec.affixes(job.codec.target_frame)[1]
        generation.eos_token_id = (suffix or [job.codec.require_end()])[0]
        if generation.decoder_start_token_id is None:
            generation.decoder_start_token_id = job.config.pad_token_id
    generation._from_model_config = False  # Or config.json would override this file.
    return generation


def _untrained(table: torch.Tensor, job: Job, first_new: int | None) -> set[int]:
    """A token that pretraining never saw keeps a row that is nearly zero, or that has drifted to
    where the other unseen tokens' rows have."""
    used = job.data.tally.added_tokens
    ids = [*sorted(used), *sorted(job.codec.added_ids - used)]
    ids = [token for token in ids if token < len(table)][:MAX_ROWS_COMPARED]
    rows = table.detach()[ids].double()
    sizes = rows.square().sum(-1)
    distances = torch.cdist(rows, rows).square().fill_diagonal_(torch.inf)
    is_unseen = ((sizes < 1e-8) | (distances < 0.01 * sizes[:, None]).any(-1)).tolist()
    return {
        token
        for token, unseen in zip(ids, is_unseen, strict=True)
        if token in used and not job.codec.is_blank(token)
        if unseen or token >= (first_new or len(table))
    }


def find_untrained_tokens(job: Job, loaded: Loaded) -> list[str]:
    """Returns a warning if the data has tokens that the frozen embedding never learnt."""
    model = loaded.model
    if job.task not in CONTINUING_TASKS or not job.data.tally.added_tokens:
        return []
    layers = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    weights = {id(layer.weight) for layer in layers if not layer.weight.requires_grad}
    tables = {public_name(name): p for name, p in model.named_parameters() if id(p) in weights}
    ids = sorted({i for t in tables.values() for i in _untrained(t, job, loaded.first_new_token)})
    names = [job.codec.decode([token], with_special=True)[:30] for token in ids[:MAX_TOKENS_NAMED]]
    warning = (
        f"the data has {', '.join(names)}{' and others' * (len(ids) > len(names))}, which the "
        "pretrained model never learnt and whose rows are frozen, so the model cannot learn to "
        f"write them; set model.trainable to [{', '.join(tables)}]"
    )
    return [warning] if ids else []
