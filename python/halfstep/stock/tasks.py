"""Decides a job's task from its model and the columns of its data."""

from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from ..errors import Invalid
from .data.fields import Fields
from .data.makers.framed import TEXT_PAIRS

AUTO_CLASSES = {
    "causal_lm": "AutoModelForCausalLM",
    "preference": "AutoModelForCausalLM",
    "masked_lm": "AutoModelForMaskedLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "classification": "AutoModelForSequenceClassification",
    "replaced_token_detection": "AutoModelForPreTraining",
}
OTHER_HEADS = ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")
OTHER_LABEL_NAMES = ("class", "category", "sentiment", "target", "intent", "topic", "rating")
# Each setting that only some tasks have, with those tasks.
TASKS_WITH = {
    "preference": ("preference",),
    "label_smoothing": ("causal_lm", "masked_lm", "seq2seq", "classification"),
    "model.generator": ("replaced_token_detection",),
    "data.messages_field": ("causal_lm",),
    "data.pair_field": ("classification",),
    "data.rejected_field": ("preference",),
    "data.source_prefix": ("seq2seq",),
    "data.chat_template": ("causal_lm", "preference"),
    "validate.beam_size": ("seq2seq",),
    "validate.length_penalty": ("seq2seq",),
}
TASK_OF_METRIC = {"bleu": "seq2seq", "f1": "classification"}


def _architecture(config: Any) -> str:
    return str((config.architectures or [""])[0])


def is_classifier(config: Any) -> bool:
    return _architecture(config).endswith("ForSequenceClassification")


def _own_task(config: Any) -> str:
    """What a model is for, whatever the data."""
    name, own_code = _architecture(config), getattr(config, "auto_map", None) or {}
    if is_classifier(config):
        return "classification"
    if name == "ElectraForPreTraining":
        return "replaced_token_detection"
    if config.is_encoder_decoder:
        return "seq2seq"
    is_masked = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    is_masked = is_masked or AUTO_CLASSES["masked_lm"] in own_code
    return "masked_lm" if is_masked and not getattr(config, "is_decoder", False) else "causal_lm"


def _is_set(spec: Any, key: str) -> bool:
    section, _, name = key.rpartition(".")
    message = getattr(spec, section) if section else spec
    return bool(message.HasField(name) and getattr(message, name) != 0)


def _ask(evidence: str, one: str, other: str) -> Invalid:
    return Invalid(f"{evidence}, so the task could be {one} or {other}; set `task` to one of them")


def _infer(spec: Any, config: Any, row: Fields) -> str:
    own, data = _own_task(config), spec.data
    for key, tasks in TASKS_WITH.items():
        if len(tasks) == 1 and _is_set(spec, key) and not key.startswith("validate."):
            return tasks[0]
    label = row.first_of("label", "labels")
    label = None if label and isinstance(row.peek(label), list) and row.has("input_ids") else label
    if own != "classification" and _architecture(config).endswith(OTHER_HEADS):
        raise Invalid(
            f"the model is a {_architecture(config)}, which job files do not train; set `task` to "
            "give it another head, or train it from a script"
        )
    if own == "classification":
        return own
    if own in ("masked_lm", "replaced_token_detection"):
        if data.target_field:
            raise _ask("data.target_field may be a label or a second text", "classification", own)
        if not label and (other := row.first_of(*OTHER_LABEL_NAMES)):
            how = f"classification (with data.target_field={other})"
            raise _ask(f"data.train has `{other}`", how, own)
        return "classification" if label else own
    if data.target_field:
        return own
    if own == "causal_lm" and row.has("chosen") and row.has("rejected"):
        if whole := row.first_of("messages", "text", "completion"):
            raise _ask(f"data.train has `{whole}` and `rejected`", "preference", own)
        return "preference"
    has_text = own == "causal_lm" or row.first_of(*(pair[0] for pair in TEXT_PAIRS))
    if label and has_text and (own == "seq2seq" or label == "label" or not row.has("input_ids")):
        raise _ask(f"data.train has `{label}`", "classification", own)
    return own


def choose_task(spec: Any, config: Any, first_row: Fields) -> str:
    """Refuses a task that the model cannot do, and settings that the task does not have."""
    task = _infer(spec, config, first_row) if spec.task == "auto" else str(spec.task)
    family, own = config.model_type, _own_task(config)
    if task == "replaced_token_detection" and family != "electra":
        raise Invalid(f"the task {task} is for an electra model, but this one is a {family}")
    reads_ahead = family in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and own != "causal_lm"
    if task in ("causal_lm", "preference") and (reads_ahead or own == "seq2seq"):
        raise Invalid(f"the task {task} needs a model that continues text, but this is a {family}")
    auto_class(task, config)
    for key, tasks in TASKS_WITH.items():
        if task not in tasks and _is_set(spec, key):
            raise Invalid(f"{key} has no effect when the task is {task}; remove it")
    if TASK_OF_METRIC.get(spec.validate.metric, task) != task:
        raise Invalid(f"validate.metric is {spec.validate.metric}, which {task} does not have")
    return task


def auto_class(task: str, config: Any) -> Any:
    """The class of `transformers` that makes the model of `config` for `task`."""
    names = [AUTO_CLASSES[task]]
    if names[0] == "AutoModelForCausalLM":  # A model that also sees images is trained on text.
        names.append("AutoModelForImageTextToText")
    for name in names:
        kind = getattr(transformers, name)
        if type(config) in kind._model_mapping or name in (getattr(config, "auto_map", None) or {}):
            return kind
    raise Invalid(f"transformers has no {config.model_type} model for the task {task}")
