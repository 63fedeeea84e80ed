"""Has `transformers` make a job's model, with the blocks and the vocabulary that it asks for."""

import copy
import re
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from ..errors import Invalid
from ..torch.seeds import reseed
from .access import Access
from .config import read_config, vocabulary_of
from .data.corpus import about
from .data.labels import Classes
from .hub import PICKLED_WEIGHTS, ModelFolder, find_folder
from .initial_weights import SHARED_FAMILIES, draw_like_native
from .job import Job
from .tasks import auto_class, is_classifier

LAYER_COUNTS = ("num_hidden_layers", "num_decoder_layers", "decoder_layers")


@dataclass
class Loaded:
    model: Any
    fresh: set[str] = field(default_factory=set)  # Parameters that the pretrained model lacks.
    first_new_token: int | None = None  # If the vocabulary has grown.


def _some_of(names: Any) -> str:
    return str(min(names)) + f" and {len(names) - 1} more" * (len(names) > 1)


def make_model(task: str, config: Any, access: Access) -> Any:
    """A model with random weights."""
    trusts = access.trusts_remote_code and bool(getattr(config, "auto_map", None))
    return auto_class(task, config).from_config(
        config, dtype=torch.float32, trust_remote_code=trusts
    )


def read_model(
    task: str, config: Any, folder: ModelFolder, access: Access, notes: list[str], **more: Any
) -> Loaded:
    """Only the head's weights may be missing or reshaped. `more` is for from_pretrained."""
    if not folder.has_weights(pickles=not access.confines):
        if access.confines and folder.has(*PICKLED_WEIGHTS):
            raise Invalid(
                "it has only pickled weights, which can run code and are not read here; load it "
                "with transformers and call save_pretrained"
            )
        raise Invalid(f"{folder.path} lacks model.safetensors, or one of its shards")
    model, found = auto_class(task, config).from_pretrained(
        folder.path,
        config=config,
        dtype=torch.float32,
        use_safetensors=folder.has_weights(pickles=False),
        trust_remote_code=access.trusts_remote_code and bool(getattr(config, "auto_map", None)),
        local_files_only=access.confines and not access.allows_downloads,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        # Or it would read the folder's own, and any code for generating that the folder has.
        generation_config=transformers.GenerationConfig(),
        **more,
    )
    reshaped = {name for name, *_ in found["mismatched_keys"]}
    parameters = dict(model.named_parameters())
    fresh = (set(found["missing_keys"]) | reshaped) & set(parameters)
    body = {name for name in fresh if name.startswith(f"{model.base_model_prefix}.")}
    if wrong := reshaped & (body if task == "classification" else reshaped):
        raise Invalid(f"its {_some_of(wrong)} has another shape than the config gives it")
    if lacked := {name for name in body if ".pooler." not in name}:
        raise Invalid(f"its weights lack {_some_of(lacked)}, which its config calls for")
    if unused := found["unexpected_keys"]:
        notes.append(
            f"{folder.name} has {_some_of(unused)}, which this model neither uses nor exports"
        )
    return Loaded(model, fresh)


def _quantization(job: Job, device: torch.device) -> dict[str, Any]:
    """The arguments with which from_pretrained keeps the frozen linear layers in four bits."""
    model, is_stored = job.spec.model, getattr(job.config, "quantization_config", None)
    if not model.quantize and not is_stored:
        return {}
    if model.layers or not (model.HasField("lora") or job.adapter):
        raise Invalid("a quantized model is trained only through model.lora, with all its layers")
    if not transformers.utils.is_bitsandbytes_available():
        raise Invalid("model.quantize needs bitsandbytes; `pip install bitsandbytes` installs it")
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=model.quantize or "nf4",
        bnb_4bit_use_double_quant=True,
    )
    return {"device_map": {"": device}} | ({} if is_stored else {"quantization_config": settings})


def _follow_recipe(layer: Any, inputs: tuple[torch.Tensor, ...]) -> None:
    """bitsandbytes keeps to one type for its products, but a job may take a step in FP32."""
    kind = inputs[0].device.type
    is_cast = torch.is_autocast_enabled(kind)
    layer.compute_dtype = torch.get_autocast_dtype(kind) if is_cast else inputs[0].dtype
    layer.compute_type_is_set = True


def _keep_layers(job: Job, loaded: Loaded) -> Loaded:
    """Makes the smaller model anew, so that it is what its export will be."""
    kept, whole = list(job.spec.model.layers), loaded.model
    config = copy.deepcopy(whole.config)
    text = config.get_text_config() if not config.is_encoder_decoder else config
    count = text.num_hidden_layers
    stacks = [
        n
        for n, m in whole.named_modules()
        if isinstance(m, torch.nn.ModuleList) and len(m) == count
    ]
    stacks = [name for name in stacks if not re.search(r"\.\d+(\.|$)|vision", name)]
    if not stacks or max(kept) >= count:
        raise Invalid(
            f"model.layers has {max(kept)}, but the model has {count * bool(stacks)} blocks"
        )
    for key, value in list(vars(text).items()):
        if isinstance(value, list) and len(value) == count and "layer" in key:
            setattr(text, key, [value[number] for number in kept])
    for key in LAYER_COUNTS:
        if getattr(text, key, None) == count:
            setattr(text, key, len(kept))
    model, weights = make_model(job.task, config, job.access), whole.state_dict()
    for name, tensor in model.state_dict().items():
        stored = name
        for stack in stacks:
            if block := re.match(rf"{re.escape(stack)}\.(\d+)", name):
                stored = f"{stack}.{kept[int(block[1])]}{name[block.end() :]}"
        if stored not in weights or weights[stored].shape != tensor.shape:
            raise Invalid(
                f"model.layers puts a block where this model needs another kind, for {name}"
            )
        tensor.copy_(weights[stored])
    return Loaded(model, loaded.fresh)


def _grow_vocabulary(job: Job, loaded: Loaded) -> None:
    model = loaded.model
    if (old := model.get_input_embeddings().weight.shape[0]) >= job.vocabulary:
        return
    model.resize_token_embeddings(job.vocabulary, mean_resizing=False)
    for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        for table in (layer.weight, getattr(layer, "bias", None)):
            if table is not None:
                table.data[old:] = table.data[:old].double().mean(0)
    loaded.first_new_token = old
    job.notes.append(
        f"the vocabulary grows from {old} to {job.vocabulary} tokens; each new one starts at the "
        "mean of the others"
    )


def _add_generator(job: Job, loaded: Loaded) -> None:
    """The masked model whose guesses a discriminator learns to find. They train together."""
    if name := job.spec.model.generator:
        with about("model.generator"):
            folder = find_folder(name, job.access)
            config = read_config(folder, {}, job.access)
            generator = read_model("masked_lm", config, folder, job.access, job.notes).model
            if vocabulary_of(config) != job.vocabulary:
                raise Invalid(
                    f"it has {vocabulary_of(config)} tokens, and the model {job.vocabulary}"
                )
    else:
        config = copy.deepcopy(loaded.model.config)
        head_size = config.hidden_size // config.num_attention_heads
        config.num_attention_heads = max(1, config.num_attention_heads // 4)
        config.hidden_size = head_size * config.num_attention_heads
        config.intermediate_size = max(1, config.intermediate_size // 4)
        generator = make_model("masked_lm", config, job.access)
    loaded.model.generator = generator
    # In FP32 it draws the same tokens under every recipe.
    loaded.model._keep_in_fp32_modules = ["generator"]
    loaded.fresh |= {f"generator.{name}" for name, _ in generator.named_parameters()}


def _name_classes(config: Any, names: list[str]) -> None:
    config.id2label = dict(enumerate(names))
    config.label2id = {name: number for number, name in enumerate(names)}


def fit_classes(job: Job, model: Any) -> None:
    """Gives a classifier the job's classes. Those that it had keep their weights, by name."""
    if job.recipe.classes is None:
        return
    own = [str(model.config.id2label[number]) for number in range(model.config.num_labels)]
    if (names := job.recipe.classes.names) == own:
        return
    head = [m for m in model.modules() if isinstance(m, torch.nn.Linear)][-1]
    rows = list(map(Classes(own).find, names))
    for key, old in list(head.named_parameters(recurse=False)):
        new = [torch.zeros_like(old[0]) if row is None else old[row] for row in rows]
        setattr(head, key, torch.nn.Parameter(torch.stack(new).detach()))
    head.out_features = model.num_labels = len(names)
    _name_classes(model.config, names)
    added = [name for name, row in zip(names, rows, strict=True) if row is None]
    job.notes.append(
        f"the model's classes are not the data's: {len(names) - len(added)} keep their weights, "
        f"and {_some_of(added) if added else 'none'} start afresh"
    )


def note_fresh_weights(job: Job, loaded: Loaded) -> None:
    if job.folder and (fresh := {n for n in loaded.fresh if not n.startswith("generator.")}):
        job.notes.append(f"{job.folder.name} lacks {_some_of(fresh)}, which start afresh")


def _config_for_task(job: Job) -> Any:
    config = copy.deepcopy(job.config)
    if (classes := job.recipe.classes) is not None:
        if not is_classifier(config):  # One that is gets the job's classes once it has its weights.
            _name_classes(config, classes.names)
        config.problem_type = "single_label_classification"
        # A decoder's classifier finds the end of a text by this token.
        config.pad_token_id = config.get_text_config().pad_token_id = job.pad
    if job.folder is not None and "vocab_size" in job.overrides:  # It is loaded, and then grown.
        others = {key: value for key, value in job.overrides.items() if key != "vocab_size"}
        stored = vocabulary_of(read_config(job.folder, others, job.access))
        config.get_text_config().vocab_size = min(stored, job.vocabulary)
    return config


def load_model(job: Job, device: torch.device) -> Loaded:
    """Returns the model in FP32, with no adapters yet. Only a quantized one is on `device`."""
    reseed(job.spec.seed, "weights", 0)
    config = _config_for_task(job)
    if job.folder is None:
        loaded = Loaded(make_model(job.task, config, job.access))
    else:
        with about("model.pretrained"):
            more = _quantization(job, device)
            loaded = read_model(job.task, config, job.folder, job.access, job.notes, **more)
    if job.spec.model.layers:
        loaded = _keep_layers(job, loaded)
    if job.folder is None:
        draw_like_native(loaded.model, job.spec.seed)
    _grow_vocabulary(job, loaded)
    if job.task == "replaced_token_detection":
        _add_generator(job, loaded)
    for layer in loaded.model.modules():
        if type(layer).__name__ == "Linear4bit":
            layer.register_forward_pre_hook(_follow_recipe)
            # On some processors the first validation would repack the weight for inference alone.
            layer.support_avx512bf16_for_cpu = False
        # Under the native engine a padding token that is in the text is learnt like any other.
        if isinstance(layer, torch.nn.Embedding) and config.model_type in SHARED_FAMILIES:
            layer.padding_idx = None
    loaded.model.train()
    return loaded
