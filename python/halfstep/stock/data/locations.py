"""Turns the entries of data.train into files: paths, globs, folders, URLs and names on the hub."""

import fnmatch
import re
import shutil
import tempfile
import urllib.parse
import urllib.request
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub

from ...errors import Invalid
from ..access import Access
from ..hub import HUB_NAME, explaining_hub_errors, progress_bar
from .files import DataFile, files_at, kind_by_name

MAX_FILES = 50_000
SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "eval"),
    "test": ("test", "testing"),
}
NOT_DATA = re.compile(
    r"(^|/)(\.|__|readme|license|requirements|cache-|(dataset_infos?|dataset_dict|state)\.json$)",
    re.IGNORECASE,
)
HUB_SOURCE = re.compile(
    r"(hf://(datasets/)?)?(?P<name>[^/:@]+/[^/:@]+)(@(?P<revision>[^:/]+))?"
    r"(:((?P<subset>[^/]+)/)?(?P<split>[^/]+)|/(?P<files>.+))?"
)


def _is_of_split(name: str, split: str) -> bool:
    words = "|".join(map(re.escape, SPLIT_WORDS.get(split, (split,))))
    return bool(re.search(rf"(^|[^a-z])({words})([^a-z]|$)", name, re.IGNORECASE))


def _data_among(names: list[str]) -> list[str]:
    is_data = [n for n in names if kind_by_name(n) or n.lower().endswith((".zip", ".tokens"))]
    return sorted(name for name in is_data if not NOT_DATA.search(name))


def _choose_split(names: list[str], splits: tuple[str, ...]) -> list[str]:
    """The files of the first of `splits` that has any, by their names."""
    for split in splits:
        if chosen := [name for name in names if _is_of_split(name, split)]:
            return chosen
    unmarked = [n for n in names if not any(_is_of_split(n, split) for split in SPLIT_WORDS)]
    return unmarked if splits == ("train",) else []


def _choose_by_card(
    configs: list[Any], names: list[str], subset: str | None, splits: tuple[str, ...]
) -> list[str]:
    """The files that a data set's README.md lists for a subset and a split."""
    by_name = {config.get("config_name", "default"): config for config in configs}
    usual = [name for name, config in by_name.items() if config.get("default") or name == "default"]
    subset = subset or next(iter(usual or (by_name if len(by_name) == 1 else ())), None)
    if subset not in by_name:
        raise Invalid(f"it has the subsets {', '.join(by_name)}; name one, as in NAME:SUBSET/train")
    listed = by_name[subset].get("data_files") or f"{by_name[subset].get('data_dir', '')}*"
    entries: list[Any] = listed if isinstance(listed, list) else [listed]

    def matching(patterns: Any) -> list[str]:
        globs = [patterns] if isinstance(patterns, str) else patterns
        return [n for n in names if any(fnmatch.fnmatch(n, g.replace("**/", "*")) for g in globs)]

    if all(isinstance(entry, str) for entry in entries):
        return _choose_split(matching(entries), splits)
    paths = {entry["split"]: entry["path"] for entry in entries}
    for split in (word for own in splits for word in SPLIT_WORDS.get(own, (own,))):
        if split in paths:
            return matching(paths[split])
    raise Invalid(f"it has the splits {', '.join(paths)}; name one, as in NAME:SPLIT")


class Locator:
    """Finds a job's files. What it downloads from a URL lasts as long as it does."""

    def __init__(self, access: Access, notes: list[str]) -> None:
        self._access, self._notes = access, notes
        self._downloads: list[Any] = []

    def find(self, source: str, is_train: bool) -> list[DataFile]:
        """The files of one entry, in order."""
        splits = ("train",) if is_train else ("validation", "test")
        if re.match(r"(?!hf://)[^/]+://", source):
            found = [self._download(source)]
        elif self._names_hub_data(source):
            found = self._from_hub(source, splits)
        else:
            found = []
            for path in self._access.expand(source):
                found += self._in_folder(path, splits) if path.is_dir() else [(path, str(path))]
        if len(found) > MAX_FILES:
            raise Invalid(f"{source} names over {MAX_FILES:,} files, which is the limit")
        return [file for path, name in found for file in files_at(path, name)]

    def _names_hub_data(self, source: str) -> bool:
        """As NamesRemoteData in common/remote_names.h."""
        name = PurePosixPath(re.split("[:@]", source)[0])
        return source.startswith("hf://") or (
            bool(HUB_NAME.fullmatch(str(name)))
            and len(name.parts) == 2
            and not re.fullmatch(r"\.\D.*", name.suffix)
            and not (self._access.volume / name.parts[0]).exists()
        )

    def _in_folder(self, folder: Path, splits: tuple[str, ...]) -> list[tuple[Path, str]]:
        names = _data_among([str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file()])
        chosen = _choose_split(names, splits) or names
        if not chosen:
            raise Invalid(f"{folder} has no file whose name ends as a data file's does")
        if len(kinds := {kind_by_name(name) or "others" for name in chosen}) > 1:
            listed = " and ".join(sorted(kinds))
            raise Invalid(f"{folder} has files of several kinds ({listed}); name some with a glob")
        if left := len(names) - len(chosen):
            self._notes.append(
                f"of {folder}, {left} of {len(names)} files are not of the {splits[0]} split by "
                f"their names, and are not used for it; it begins with {chosen[0]}"
            )
        return [(self._access.locate(folder / name), str(folder / name)) for name in chosen]

    def _download(self, url: str) -> tuple[Path, str]:
        if self._access.confines or not url.startswith(("http://", "https://")):
            raise Invalid(f"{url} is a URL, which jobs may not read here")
        self._downloads.append(file := tempfile.NamedTemporaryFile())  # noqa: SIM115
        self._access.progress.say(f"downloading {(name := urllib.parse.urlsplit(url).path)}")
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                shutil.copyfileobj(response, file)
                if response.length:
                    raise Invalid(f"the download of {url} was cut short")
        except OSError as error:
            raise Invalid(f"cannot download {url}: {error}") from None
        file.flush()
        return Path(file.name), name

    def _from_hub(self, source: str, splits: tuple[str, ...]) -> list[tuple[Path, str]]:
        if not (parts := HUB_SOURCE.fullmatch(source)):
            raise Invalid(f"{source} names no data set; write OWNER/NAME[@REVISION][:SPLIT]")
        name, splits = parts["name"], (parts["split"],) if parts["split"] else splits
        self._access.check_download(name)
        with explaining_hub_errors(name):
            info = huggingface_hub.dataset_info(name, revision=parts["revision"])

            def fetch(file: str) -> Path:
                bar = progress_bar(f"{name}/{file}", self._access)
                place = {"repo_type": "dataset", "revision": info.sha, "tqdm_class": bar}
                return Path(huggingface_hub.hf_hub_download(name, file, **place))

            listed = [sibling.rfilename for sibling in info.siblings or ()]
            names = _data_among(listed)
            has_card = "README.md" in listed
            card = has_card and huggingface_hub.metadata_load(fetch("README.md"))
            if parts["files"]:
                chosen = sorted(fnmatch.filter(listed, parts["files"]))
            elif configs := (card or {}).get("configs"):
                chosen = _choose_by_card(configs, names, parts["subset"], splits)
            else:
                within = f"{parts['subset']}/" if parts["subset"] else ""
                chosen = _choose_split([n for n in names if n.startswith(within)], splits)
            if not chosen:
                raise Invalid(
                    f"{name} has no data file for the {splits[0]} split; name a split as in "
                    "NAME:SPLIT, or hold samples out with data.valid_fraction"
                )
            return [(fetch(file), f"{name}/{file}") for file in chosen]
