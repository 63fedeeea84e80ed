"""A model's config, from its folder and the job's overrides."""

import contextlib
import difflib
import inspect
import re
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from ..errors import Invalid
from .access import Access
from .hub import ModelFolder, read_json

Settings = dict[str, Any]

CHANGES_FILE = "config_changes.json"
# Any other name is a repository on the hub, whose code `transformers` would fetch and run.
BUILT_IN_KERNELS = (None, "eager", "sdpa", "flex_attention", "grouped_mm", "batched_mm")
BOOKKEEPING = {
    *("architectures", "attn_implementation", "auto_map", "dtype", "experts_implementation"),
    *("model_type", "num_labels", "rope_scaling", "rope_theta", "torch_dtype", "use_cache"),
    *("transformers_version", "tie_word_embeddings", "tokenizer_class", "task_specific_params"),
}
TOKEN_KEYS = ("bos", "eos", "pad", "cls", "sep", "decoder_start", "forced_eos")
KEPT_ROPE_KEYS = ("rope_theta", "partial_rotary_factor")


def _refuse_code(settings: Any, where: str) -> None:
    """Refuses the keys by which a config has `transformers` load code or other files."""
    for key, value in settings.items() if isinstance(settings, dict) else ():
        if re.fullmatch(r"_?(attn|experts)_implementation(_internal)?", key):
            if value not in BUILT_IN_KERNELS:
                known = ", ".join(filter(None, BUILT_IN_KERNELS))
                raise Invalid(f"{where} has {key}: {value}, but that must be one of {known}")
        elif key == "quantization_config" and value is not None:
            if not isinstance(value, dict) or value.get("quant_method") != "bitsandbytes":
                raise Invalid(
                    f"{where} is quantized in a way that cannot be trained; start from the model's "
                    "full weights, with model.quantize for QLoRA"
                )
        elif key in ("transformers_weights", "configuration_files") and value is not None:
            raise Invalid(f"{where} has {key}, but only the usual files are read; remove it")
        _refuse_code(value, where)


def merge(settings: Any, overrides: Any) -> Any:
    """An override changes only what it names, and null removes a key."""
    if not isinstance(overrides, dict):
        return overrides
    merged = dict(settings) if isinstance(settings, dict) else {}
    for key, value in overrides.items():
        merged[key] = merge(merged.get(key), value)
        if value is None:
            del merged[key]
    return merged


def _respell_rope(settings: Settings, overrides: Settings) -> None:
    """Gives both the spelling of `transformers` 5, so that they can be merged."""
    for side in (settings, overrides):
        if rope := dict(side.pop("rope_scaling", None) or side.get("rope_parameters") or {}):
            if "type" in rope:
                rope["rope_type"] = rope.pop("type")
            side["rope_parameters"] = rope
    own, given = settings.get("rope_parameters") or {}, overrides.get("rope_parameters") or {}
    if given.get("rope_type", own.get("rope_type")) != own.get("rope_type"):
        settings["rope_parameters"] = {key: own[key] for key in KEPT_ROPE_KEYS if key in own}
    for key in KEPT_ROPE_KEYS:
        if key in overrides and key in own:
            overrides["rope_parameters"] = {key: overrides[key], **given}


def _source_of(kind: type) -> str:
    """Some keys are declared nowhere, and only read where they are needed."""
    folder = Path(inspect.getfile(kind)).parent
    return "".join(path.read_text() for path in folder.glob("[cm]o[nd]*.py"))


def _spelt_for(kind: Any, settings: Settings, overrides: Settings) -> Settings:
    """The overrides under the class's own names, which a job file has put in lower case."""
    defaults = {**getattr(kind, "__dataclass_fields__", {}), **settings}
    names = {name.lower(): name for name in (*BOOKKEEPING, *defaults)}
    names |= {alias.lower(): name for alias, name in kind.attribute_map.items()}
    spelt: Settings = {}
    for key, value in overrides.items():
        is_read = key in names or key.startswith("_") or key.endswith("_token_id")
        is_read = is_read or hasattr(transformers.GenerationConfig(), key)
        if not is_read and not re.search(rf"""[."']{re.escape(key)}\b""", _source_of(kind)):
            near = "".join(f"; did you mean {n}?" for n in difflib.get_close_matches(key, names, 1))
            raise Invalid(f"model.config.{key} is not a key of this model{near}")
        name = names.get(key, key)
        # A job file does not tell 1 from 1.0, but the config's class does.
        declared = str(getattr(getattr(kind, "__dataclass_fields__", {}).get(name), "type", ""))
        is_real = type(value) is int and "float" in declared and not re.search(r"\bint\b", declared)
        if spelt.setdefault(name, float(value) if is_real else value) != value:
            raise Invalid(f"model.config.{key} is another name for {name}; keep one of them")
    return spelt


def _find_class(settings: Settings, folder: ModelFolder | None, access: Access) -> Any:
    if settings.get("auto_map"):
        if not access.trusts_remote_code:
            raise Invalid(
                "the model comes with code of its own (auto_map), which runs only if the worker "
                "was started with --trust-remote-code; to use the class that transformers has, "
                "set model.config.auto_map to null"
            )
        assert folder is not None, "a job's own config has no auto_map"
        return type(transformers.AutoConfig.from_pretrained(folder.path, trust_remote_code=True))
    family = str(settings.get("model_type", "")).lower()
    # As AutoConfig has it.
    family = "ministral" if family == "mistral" and "layer_types" in settings else family
    if family not in CONFIG_MAPPING:
        near = difflib.get_close_matches(family, list(CONFIG_MAPPING.keys()), 1)
        raise Invalid(
            f'model_type is "{family}", which transformers {transformers.__version__} does not '
            f"know; {f'did you mean {near[0]}?' if near else 'upgrade transformers'}"
        )
    return CONFIG_MAPPING[family]


def read_config(folder: ModelFolder | None, overrides: Settings, access: Access) -> Any:
    """Returns the config of `folder`, if there is one, with model.config's `overrides`."""
    settings = read_json(folder.path / "config.json") if folder else {}
    if overrides.get("auto_map"):
        raise Invalid("model.config.auto_map names code, which a job cannot ask for; remove it")
    overrides = dict(overrides)
    if any(key.startswith("rope_") or key in KEPT_ROPE_KEYS for key in overrides):
        _respell_rope(settings, overrides)
    _refuse_code(merge(settings, overrides), "the model's config")
    kind = _find_class(merge(settings, overrides), folder, access)
    settings = merge(settings, _spelt_for(kind, settings, overrides))
    settings.pop("model_type", None)
    if "num_labels" in overrides and "id2label" not in overrides:
        settings.pop("id2label", None)
        settings.pop("label2id", None)
    config = kind.from_dict(settings)
    config.name_or_path = str(folder.path) if folder else ""
    text = config.get_text_config()
    for key in (f"{name}_token_id" for name in TOKEN_KEYS):
        # A family's usual ids may lie beyond a small vocabulary.
        value = getattr(text, key, None)
        largest = max(value, default=0) if isinstance(value, list) else value or 0
        if key not in settings and not folder and largest >= vocabulary_of(config):
            with contextlib.suppress(AttributeError):
                setattr(text, key, None)
    return config


def read_changes(adapter: ModelFolder | None) -> Settings:
    """The overrides of its base's config that an adapter was trained with."""
    if adapter is None or not adapter.has(CHANGES_FILE):
        return {}
    stored = read_json(adapter.path / CHANGES_FILE)
    if stored.get("format_version") != 1 or not isinstance(stored.get("config"), dict):
        raise Invalid(f"{adapter.path / CHANGES_FILE} is not of format 1, which this release reads")
    return dict(stored["config"])


def vocabulary_of(config: Any) -> int:
    if (size := getattr(config.get_text_config(), "vocab_size", None)) is None:
        raise Invalid(f"a {config.model_type} model reads no tokens; train it from a script")
    return int(size)


def positions_of(config: Any) -> int | None:
    """The length of the longest sequence that the model takes, if it has a limit."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(positions, int) or positions < 1:
        return None
    # RoBERTa and its kin count positions from after the padding's id.
    is_offset = re.search(r"roberta|camembert|mpnet|longformer|data2vec|xmod", config.model_type)
    return positions - (config.pad_token_id or 0) - 1 if is_offset else positions
