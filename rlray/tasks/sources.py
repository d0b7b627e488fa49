"""Finds the files behind a source: a file, a folder, a glob or a dataset on the hub."""

import contextlib
import glob
import os
import posixpath
import re
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any

import yaml
from fsspec.utils import glob_translate  # type: ignore[import-untyped]
from huggingface_hub import HfUri, get_cached_repo_tree, metadata_load, parse_hf_uri, snapshot_download
from huggingface_hub.errors import CachedRepoTreeNotFoundError, HfUriError, HTTPError, LocalEntryNotFoundError
from huggingface_hub.utils import disable_progress_bars

from rlray.config import is_hub
from rlray.errors import UserError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
FORMATS = "JSONL, JSON, CSV, TSV or Parquet"
_SPLITS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval|evaluation"}


def data_files(names: Iterable[str]) -> list[str]:
    """The relative paths that hold rows, in order. Tools keep their own files under names that start with . or _."""
    return sorted(
        name
        for name in names
        if name.lower().endswith(SUFFIXES) and not any(part.startswith((".", "_")) for part in PurePath(name).parts)
    )


def in_split(name: str, split: str) -> bool:
    words = _SPLITS.get(split, re.escape(split))
    return bool(re.search(rf"(?<![a-z])({words})(?![a-z])", name, re.IGNORECASE))


def splits_of(names: list[str]) -> list[str]:
    return [split for split in _SPLITS if any(in_split(name, split) for name in names)]


def check_one_format(source: str, names: list[str]) -> None:
    """Files of two formats are more likely copies of each other, or data and its description, than parts of one set."""
    if len(suffixes := sorted({PurePath(name).suffix.lower() for name in names})) > 1:
        raise UserError(f"{source} holds {' and '.join(suffixes)} files. Name the ones to read with a glob.")


_FORM = "hf://datasets/OWNER/NAME[@REVISION][/SUBSET]/SPLIT"


def hub_files(source: str) -> list[Path]:
    """A cached split causes no request."""
    try:
        uri = parse_hf_uri(source.rstrip("/"))
    except HfUriError:
        uri = None
    if uri is None or uri.type != "dataset" or not uri.path_in_repo:
        raise UserError(f"{source} should have the form {_FORM}, as in hf://datasets/openai/gsm8k/main/train")
    with contextlib.suppress(LocalEntryNotFoundError, CachedRepoTreeNotFoundError):
        return _fetch(source, uri, offline=True)
    try:
        with disable_progress_bars():
            return _fetch(source, uri, offline=False)
    except (OSError, HTTPError, CachedRepoTreeNotFoundError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{source} is not in the cache, and the hub did not give it: {cause:.400}") from None


def _fetch(source: str, uri: HfUri, offline: bool) -> list[Path]:
    def download(names: list[str], revision: str | None) -> Path:
        patterns = list(map(glob.escape, names))
        return Path(
            snapshot_download(
                uri.id, repo_type="dataset", revision=revision, allow_patterns=patterns, local_files_only=offline
            )
        )

    folder = download(["README.md"], uri.revision)
    commit = folder.name
    names = data_files(file.path for file in get_cached_repo_tree(uri.id, repo_type="dataset", revision=commit))
    if "*" in uri.path_in_repo or uri.path_in_repo.lower().endswith(SUFFIXES):
        names = _matching(names, [uri.path_in_repo])
    else:
        subset, _, split = uri.path_in_repo.rpartition("/")
        names = _split_files(source, names, _subsets(source, folder / "README.md"), subset, split)
    if not names:
        raise UserError(f"{source} names no {FORMATS} file")
    download(names, commit)
    return [folder / name for name in names]


def _matching(names: list[str], patterns: str | list[str], folder: str = "") -> list[str]:
    listed = [patterns] if isinstance(patterns, str) else patterns
    paths = [posixpath.normpath(posixpath.join(folder, each)) for each in listed]
    try:
        wanted = re.compile("|".join(map(glob_translate, paths)))
    except ValueError as error:
        raise UserError(f"{', '.join(paths)}: {error}") from None
    return list(filter(wanted.match, names))


def _subsets(source: str, card: Path) -> dict[str, dict[str, Any]]:
    """What the YAML head of the dataset's card declares."""
    try:
        head = (metadata_load(card) if card.is_file() else None) or {}
        return {str(subset.get("config_name", "default")): subset for subset in head.get("configs") or []}
    except (ValueError, AttributeError, yaml.YAMLError):
        raise UserError(f"{source} has a README.md that does not parse. Name its files in place of a split.") from None


def _split_files(source: str, names: list[str], subsets: dict[str, Any], subset: str, split: str) -> list[str]:
    card = _subset(source, subsets, subset) if subsets else {"data_dir": subset}
    folder, declared = card.get("data_dir") or "", card.get("data_files") or "**"
    if isinstance(declared, list) and isinstance(declared[0], dict):
        declared = {str(entry["split"]): entry["path"] for entry in declared}
    if isinstance(declared, dict):
        splits = {name: _matching(names, patterns, folder) for name, patterns in declared.items()}
    elif card.get("data_files"):
        splits = {"train": _matching(names, declared, folder)}
    else:
        splits = _splits_by_name(_matching(names, "**", folder), split)
        check_one_format(source, splits.get(split, []))
    if split not in splits:
        raise UserError(f"{source} has no split {split!r}, only {', '.join(splits)}")
    return splits[split]


def _subset(source: str, subsets: dict[str, Any], name: str) -> dict[str, Any]:
    defaults = [key for key, card in subsets.items() if len(subsets) == 1 or key == "default" or card.get("default")]
    name = name or next(iter(defaults), "")
    if name not in subsets:
        raise UserError(f"{source} needs one of these subsets before its split: {', '.join(subsets)}")
    return dict(subsets[name])


def _splits_by_name(names: list[str], wanted: str) -> dict[str, list[str]]:
    """Where no file's name tells a split, the hub counts them all as `train`."""
    splits = {split: [name for name in names if in_split(name, split)] for split in (*splits_of(names), wanted)}
    return {split: files for split, files in splits.items() if files} or {"train": names}


def source_files(source: str) -> list[Path]:
    """The local files, in the order of their rows. Those of a hub dataset are downloaded unless they are cached."""
    if is_hub(source):
        from rlray.tasks.sources import hub_files  # The hub's client is slow to import.

        return hub_files(source)
    path = os.path.expanduser(source)
    if os.path.isfile(path):
        return [Path(path)]
    if os.path.isdir(path):
        return _folder_files(path)
    if files := _matches(path):
        return list(map(Path, files))
    raise UserError(
        f"there is no file {source}, beside the config or in the working folder. "
        "A dataset on the hub is written as hf://datasets/OWNER/NAME/SPLIT."
    )


def _matches(pattern: str, folder: str = "") -> list[str]:
    names = glob.glob(pattern, root_dir=folder or None, recursive=True)
    return sorted(name for name in names if os.path.isfile(os.path.join(folder, name)))


def _folder_files(folder: str) -> list[Path]:
    names = data_files(_matches("**", folder))
    if not names:
        raise UserError(f"{folder} holds no {FORMATS} file")
    check_one_format(folder, names)
    if len(splits := splits_of(names)) > 1:
        raise UserError(f"{folder} holds {' and '.join(splits)} files. Name the ones to read with a glob.")
    return [Path(folder, name) for name in names]
