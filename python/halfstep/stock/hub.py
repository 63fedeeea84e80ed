"""Finds a model's folder on the disk or in the Hugging Face cache, and downloads it if need be."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from tqdm import tqdm

from ..errors import Invalid
from ..worker.failures import first_sentence
from .access import Access

HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?", re.ASCII)
SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.spm", "*.tiktoken", "*.codes"]
TEMPLATE_FOLDER = "additional_chat_templates"
SAFE_WEIGHTS = ["model*.safetensors", "adapter_model.safetensors"]
PICKLED_WEIGHTS = ["pytorch_model*.bin", "adapter_model.bin"]


def _special_float(value: dict[str, Any]) -> Any:
    """`transformers` writes infinity as an object, since JSON has no such number."""
    return float(value["__float__"]) if list(value) == ["__float__"] else value


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes(), object_hook=_special_float)
    except FileNotFoundError:
        raise Invalid(f"{path.parent} has no {path.name}") from None
    except (ValueError, RecursionError) as error:
        raise Invalid(f"{path} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise Invalid(f"{path} is not a JSON object")
    return value


@dataclass(frozen=True)
class ModelFolder:
    """A folder whose files a job may read."""

    name: str  # As the job has it.
    path: Path
    commit: str | None = None  # Of one from the hub.

    def has(self, *patterns: str) -> bool:
        return any(next(self.path.glob(pattern), None) for pattern in patterns)

    def has_weights(self, pickles: bool) -> bool:
        for whole in ("model.safetensors", *["pytorch_model.bin"] * pickles):
            if self.has(index := f"{whole}.index.json"):
                shards = read_json(self.path / index).get("weight_map", {}).values()
                if any(Path(str(shard)).name != shard for shard in shards):
                    raise Invalid(f"{self.path / index} must name only files beside it")
                if not pickles and not all(shard.endswith(".safetensors") for shard in shards):
                    raise Invalid(f"{self.path / index} must name only safetensors files")
                return self.has(whole) or all((self.path / shard).exists() for shard in shards)
            if self.has(whole):
                return True
        return self.has("adapter_model.safetensors", *["adapter_model.bin"] * pickles)


@contextlib.contextmanager
def explaining_hub_errors(name: str) -> Iterator[None]:
    token = "set HF_TOKEN, or run `hf auth login`, where the worker starts"
    try:
        yield
    except errors.GatedRepoError:
        raise Invalid(f"{name} is gated; accept its terms on the hub, and {token}") from None
    except errors.RevisionNotFoundError:
        raise Invalid(f"{name} has no such branch, tag or commit on the hub") from None
    except errors.RepositoryNotFoundError:
        raise Invalid(f"{name} is neither here nor on the hub; if it is private, {token}") from None
    except Exception as error:
        if isinstance(error, Invalid) or type(error).__module__ == "builtins":
            raise
        why = first_sentence(error.__cause__ or error)
        raise Invalid(f"{name} is not here, and cannot be had from the hub: {why}") from None


def progress_bar(name: str, access: Access) -> type:
    """A bar for the hub's downloads that also keeps the worker's heartbeats informed."""

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.pop("name", None)
            self._is_of_bytes = options.get("unit") == "B"
            options.update(disable=False, leave=False)
            super().__init__(*arguments, **options)

        def display(self, *_: Any, **__: Any) -> None:
            if self._is_of_bytes and self.total and self.total > 1 << 20:
                share, size = self.n / self.total, self.format_sizeof(self.total, "B")
                access.progress.say(f"downloading {name}: {share:.0%} of {size}")

    return Bar


def _download(name: str, revision: str | None, access: Access, weights: bool) -> Path:
    """The weights come last, so a folder that has them is whole."""

    def fetch(revision: str | None, patterns: list[str], ignored: list[str]) -> Path:
        return Path(
            huggingface_hub.snapshot_download(
                name,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=ignored,
                tqdm_class=progress_bar(name, access),
            )
        )

    small = [*SMALL_FILES, *["*.py"] * access.trusts_remote_code]
    folder = fetch(revision, small, ["*.index.json", f"[!{TEMPLATE_FOLDER[0]}]*/*"])
    for patterns in [SAFE_WEIGHTS, *[PICKLED_WEIGHTS] * (not access.confines)] * weights:
        fetch(folder.name, patterns, ["*/*"])
        if any(next(folder.glob(pattern), None) for pattern in patterns):
            if any(folder.glob(patterns[0].replace("*", "-*"))):  # They are in shards.
                fetch(folder.name, [patterns[0].replace("*", "") + ".index.json"], [])
            break
    return folder


def _find_cached(name: str, revision: str | None) -> ModelFolder | None:
    for file in ("config.json", "adapter_config.json", "tokenizer_config.json", "tokenizer.json"):
        found = huggingface_hub.try_to_load_from_cache(name, file, revision=revision)
        if isinstance(found, str):
            return ModelFolder(name, Path(found).parent, Path(found).parent.name)
    return None


def _is_whole(folder: ModelFolder, access: Access, weights: bool) -> bool:
    has_code = folder.has("config.json") and "auto_map" in read_json(folder.path / "config.json")
    lacks_code = access.trusts_remote_code and has_code and not folder.has("*.py")
    return not lacks_code and (not weights or folder.has_weights(pickles=not access.confines))


def find_folder(
    name: str, access: Access, revision: str | None = None, weights: bool = True
) -> ModelFolder:
    """`name` is a folder, or else on the hub. What the cache has of it is taken as it is."""
    path = access.locate(name)
    if path.is_dir():
        if revision:
            raise Invalid(
                f"model.revision is for a model on the hub, but {name} is a folder; remove it"
            )
        for entry in (*path.glob("[!.]*"), *path.glob(f"{TEMPLATE_FOLDER}/*")):
            access.locate(entry)
        return ModelFolder(name, path)
    if path.exists():
        raise Invalid(f"{path} is a file; name the folder that has config.json")
    if not HUB_NAME.fullmatch(name) or ".." in name:
        raise Invalid(f"there is no folder {path}")
    revision = revision or None  # The hub library takes "" for the name of a branch.
    cached = _find_cached(name, revision)
    if cached and _is_whole(cached, access, weights):
        return cached
    access.check_download(name)
    with explaining_hub_errors(name):
        folder = _download(name, cached.commit if cached else revision, access, weights)
    access.progress.say("")
    return ModelFolder(name, folder, folder.name)
