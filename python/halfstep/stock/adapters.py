"""Gives a model its LoRA adapters through PEFT, and freezes what the job does not train."""

import dataclasses
import difflib
import fnmatch
import re
from typing import Any

import peft
import safetensors.torch
import torch
from transformers.pytorch_utils import Conv1D

from ..errors import Invalid
from .data.corpus import about
from .hub import ModelFolder, read_json
from .initial_weights import draw
from .job import Job
from .model import Loaded

STORED_PREFIX = "base_model.model."


def public_name(name: str) -> str:
    """A parameter's name as a job's globs and the native engine have it, without PEFT's parts."""
    return re.sub(r"\.base_layer(?=\.)|(?<=lora_[AB])\.default", "", name)


def matches(name: str, globs: Any) -> bool:
    return any(fnmatch.fnmatchcase(name, glob) for glob in globs)


def _choose_layers(loaded: Loaded, targets: list[str]) -> list[str]:
    model = loaded.model
    head, body = model.get_output_embeddings(), f"{model.base_model_prefix}."
    has_classes = type(model).__name__.endswith("ForSequenceClassification")
    linear = [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D) and layer is not head
        if f"{name}.weight" not in loaded.fresh and (name.startswith(body) or not has_classes)
        # These are multiplied by their weights alone, which would pass an adapter by.
        if not re.search(r"(mixer|mamba)\.(out|dt)_proj$|^cls\.predictions\.dense$", name)
    ]
    chosen: dict[str, None] = {}
    for target in targets or ["all-linear"]:
        globs = ["*"] if target == "all-linear" else [target, f"*.{target}"]
        if not (found := [name for name in linear if matches(name, globs)]):
            ends = sorted({name.rpartition(".")[2] for name in linear})
            near = difflib.get_close_matches(target, ends, 1) or ends
            raise Invalid(
                f'model.lora.targets has "{target}", which names no linear layer; '
                f"try {', '.join(near)}"
            )
        chosen |= dict.fromkeys(found)
    return list(chosen)


def _inject(model: Any, layers: list[str], dropout: float, **settings: Any) -> None:
    is_transposed = isinstance(model.get_submodule(layers[0]), Conv1D)
    config = peft.LoraConfig(
        target_modules=layers, lora_dropout=dropout, fan_in_fan_out=is_transposed, **settings
    )
    peft.inject_adapter_in_model(config, model)


def _read_stored(folder: ModelFolder, confines: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns an adapter's config, and its tensors by their public names."""
    settings = read_json(folder.path / "adapter_config.json")
    start = settings.get("init_lora_weights", True)  # PiSSA and the like change the base too.
    variants = [
        key
        for key, value in settings.items()
        if value and key not in ("use_rslora", "megatron_config")
        if re.match(r"use_|alora_|layer_replication|target_parameters|.*_config$", key)
    ]
    if settings.get("peft_type") != "LORA" or variants or start not in (True, False, "gaussian"):
        raise Invalid(
            f"it is not plain LoRA ({', '.join(variants) or start}); merge it into its model"
        )
    if folder.has("adapter_model.safetensors"):
        tensors = safetensors.torch.load_file(folder.path / "adapter_model.safetensors")
    elif folder.has("adapter_model.bin") and not confines:
        tensors = torch.load(folder.path / "adapter_model.bin", "cpu", weights_only=True)
    else:
        raise Invalid(f"{folder.path} has no adapter_model.safetensors")
    return settings, {public_name(n.removeprefix(STORED_PREFIX)): t for n, t in tensors.items()}


def _untie_head(model: Any, tensors: dict[str, Any]) -> None:
    """PEFT's modules_to_save gives a tied embedding or head a copy, which then goes its own way."""
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    if head is None or head.weight is not table.weight:
        return
    tied = [n for n, p in model.named_parameters(remove_duplicate=False) if p is head.weight]
    stored = [tensors[name] for name in tied if name in tensors]
    if stored and not (len(stored) == len(tied) and torch.equal(stored[0], stored[-1])):
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = (
            False
        )


def _use_stored(job: Job, folder: ModelFolder, model: Any) -> set[str]:
    """Returns the names of the parameters that the adapter holds."""
    settings, tensors = _read_stored(folder, job.access.confines)
    layers = [n.removesuffix(".lora_A.weight") for n in tensors if n.endswith(".lora_A.weight")]
    modules = dict(model.named_modules())
    if strangers := [name for name in layers if name not in modules] or not layers:
        what = strangers[0] if layers and isinstance(strangers, list) else "no linear layer"
        raise Invalid(f"it adapts {what}, which this model does not have")
    if settings.get("modules_to_save"):
        _untie_head(model, tensors)
    kept = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
    _inject(
        model,
        layers,
        job.spec.model.lora.dropout,
        **{k: settings[k] for k in kept if settings.get(k)},
    )
    own = {public_name(name): p for name, p in model.named_parameters(remove_duplicate=False)}
    for name in {*tensors, *(name for name in own if ".lora_" in name)}:
        if name not in own or name not in tensors or own[name].shape != tensors[name].shape:
            raise Invalid(f"its {name} does not fit this model; was it made for another?")
        own[name].detach().copy_(tensors[name])
    held = {id(own[name]) for name in tensors}
    return {name for name, parameter in own.items() if id(parameter) in held}


def _add_new(job: Job, loaded: Loaded) -> set[str]:
    """Returns the names of the adapters' parameters."""
    lora, model = job.spec.model.lora, loaded.model
    alpha = int(lora.alpha) if lora.alpha.is_integer() else lora.alpha
    _inject(
        model,
        _choose_layers(loaded, list(lora.targets)),
        lora.dropout,
        r=lora.rank,
        lora_alpha=alpha,
    )
    adapters = {public_name(name): p for name, p in model.named_parameters() if ".lora_" in name}
    for name, parameter in adapters.items():
        if ".lora_A." in name:  # With the variance that PEFT starts from.
            draw(parameter, name, job.spec.seed, (3 * parameter.shape[1]) ** -0.5)
    return set(adapters)


def choose_trained(job: Job, loaded: Loaded) -> None:
    """Adds any adapters, and sets `requires_grad` of every parameter."""
    model, globs, always = loaded.model, list(job.spec.model.trainable), set()
    if job.adapter is not None:
        with about("model.adapter"):
            always = _use_stored(job, job.adapter, model)
        loaded.fresh -= always
    elif job.spec.model.HasField("lora"):
        always = _add_new(job, loaded)
    own = {public_name(name): parameter for name, parameter in model.named_parameters()}
    if always:  # A new head would be noise if it were frozen, and no base model has it.
        always |= loaded.fresh
        if job.task == "classification":
            always |= {name for name in own if not name.startswith(f"{model.base_model_prefix}.")}
    for glob in globs:
        if not any(matches(name, [glob]) for name in own):
            example = list(own)[len(own) // 2]
            raise Invalid(
                f'model.trainable has "{glob}", which matches no parameter; '
                f"names are like {example}"
            )
    for name, parameter in own.items():
        is_trained = name in always or matches(name, globs) or not (always or globs)
        if is_trained and not parameter.is_floating_point():
            raise Invalid(f"model.trainable matches {name}, which is quantized")
        parameter.requires_grad_(is_trained)


def _untied_copies(job: Job, model: Any) -> list[str]:
    """If the base ties the embedding and the head and this model does not: those it trains."""
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    is_tied_in_base = getattr(job.config, "tie_word_embeddings", False)
    if head is None or head.weight is table.weight or not is_tied_in_base:
        return []
    return [n for n, m in model.named_modules() if m in (head, table) and m.weight.requires_grad]


def stored_config(job: Job, model: Any) -> Any:
    """The config with which PEFT loads the adapter onto the job's base model."""
    assert job.folder is not None
    tasks = {"causal_lm": "CAUSAL_LM", "preference": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM"}
    heads = [
        n
        for n, part in model.named_children()
        if n != model.base_model_prefix and [*part.parameters()]
    ]
    return dataclasses.replace(
        model.peft_config["default"],
        task_type=(tasks | {"classification": "SEQ_CLS"}).get(job.task),
        modules_to_save=heads
        if job.task == "classification"
        else _untied_copies(job, model) or None,
        base_model_name_or_path=job.folder.name,
        revision=job.folder.commit,
        inference_mode=True,
    )
