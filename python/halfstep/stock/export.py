"""Writes a job's model for `transformers`, with any adapters merged, and its adapter for PEFT."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.utils.integrations import dequantize_module_weight

from ..errors import Invalid
from ..torch.export import STAGED_ADAPTER
from ..torch.files import safetensors_blocks, write_file
from .adapters import STORED_PREFIX, public_name, stored_config
from .config import CHANGES_FILE
from .job import Job
from .model import Loaded, make_model
from .special_tokens import generation_config_for


def _narrowed(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor.detach().cpu()
    narrow = tensor.detach().to("cpu", dtype)
    if dtype != tensor.dtype and int(narrow.isinf().sum()) > int(tensor.isinf().sum()):
        raise Invalid(f"{name} has a value that is too large for {dtype}; change export.dtype")
    return narrow


def _merged_weights(job: Job, model: Any, names: Any, dtype: torch.dtype) -> dict[str, Any]:
    """The tensors `names` as the model trained with them: unquantized, and with the adapters."""
    own = {public_name(name): tensor for name, tensor in model.state_dict(keep_vars=True).items()}
    modules, weights, by_identity = dict(model.named_modules()), {}, {}
    for name in names:
        job.access.progress.tick()
        tensor, (path, _, kind) = own[name], name.rpartition(".")
        if kind == "weight" and isinstance(layer := modules[path], LoraLayer):
            base = dequantize_module_weight(layer.get_base_layer()).float()
            weights[name] = _narrowed(name, base + layer.get_delta_weight("default"), dtype)
        elif type(tensor).__name__ in ("Params4bit", "Int8Params"):
            weights[name] = _narrowed(name, dequantize_module_weight(modules[path]), dtype)
        else:  # Tied weights stay one tensor.
            if id(tensor) not in by_identity:
                by_identity[id(tensor)] = _narrowed(name, tensor, dtype)
            weights[name] = by_identity[id(tensor)]
    return weights


def _save_companions(job: Job, model: Any, folder: Path) -> None:
    if (tokenizer := job.codec.tokenizer) is not None:
        if job.task == "classification" and tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(job.pad)
        # Named templates would go in a subfolder, which an export does not have.
        tokenizer.save_pretrained(folder, save_jinja_files=len(job.recipe.chats.sources) < 2)
    if model.can_generate():
        # save_pretrained would refuse a folder's own file for a setting that is merely idle.
        generation_config_for(job).to_json_file(folder / "generation_config.json")


def _save_adapter(job: Job, loaded: Loaded, folder: Path, dtype: torch.dtype) -> None:
    """It has all that differs from the pretrained model, so also what was trained in full."""
    model = loaded.model
    tables = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    grown = {id(p) for table in tables for p in table.parameters() if loaded.first_new_token}
    tensors = {
        STORED_PREFIX + name.replace(".default.", "."): _narrowed(name, parameter, dtype)
        for name, parameter in model.named_parameters()
        if (parameter.requires_grad or id(parameter) in grown) and not name.startswith("generator.")
    }
    stored_config(job, model).save_pretrained(folder)
    changes = dict(job.overrides)
    if job.task == "classification":
        changes.pop("num_labels", None)
        changes |= {
            key: getattr(model.config, key) for key in ("id2label", "label2id", "pad_token_id")
        }
        changes["architectures"] = [type(model).__name__]
    if changes:
        (folder / CHANGES_FILE).write_text(
            json.dumps({"format_version": 1, "config": changes}, indent=2)
        )
    write_file(folder / "adapter_model.safetensors", safetensors_blocks(tensors), lambda: None)
    _save_companions(job, model, folder)


def save_model(job: Job, loaded: Loaded, folder: Path, dtype: torch.dtype) -> None:
    model, config = loaded.model, copy.deepcopy(loaded.model.config)
    vars(config).pop("quantization_config", None)
    if not getattr(config, "auto_map", None):
        vars(config).pop("auto_map", None)
    with torch.device("meta"):
        plain = make_model(job.task, config, job.access)
    with torch.no_grad():
        plain.load_state_dict(_merged_weights(job, model, plain.state_dict(), dtype), assign=True)
    plain.save_pretrained(folder)
    _save_companions(job, model, folder)
    # An adapter is of use only beside a base model that can be loaded as it is.
    if hasattr(model, "peft_config") and job.folder is not None and not job.spec.model.layers:
        _save_adapter(job, loaded, folder / STAGED_ADAPTER, dtype)
