"""Finds and downloads the files of a dataset on the Hugging Face hub."""

import contextlib
import glob
import posixpath
import re
from pathlib import Path
from typing import Any

import yaml
from fsspec.utils import glob_translate  # type: ignore[import-untyped]
from huggingface_hub import HfUri, get_cached_repo_tree, metadata_load, parse_hf_uri, snapshot_download
from huggingface_hub.errors import CachedRepoTreeNotFoundError, HfUriError, HTTPError, LocalEntryNotFoundError

from rlray.errors import UserError
from rlray.hub_download import download_snapshot
from rlray.tasks.files import FORMATS, SUFFIXES, check_one_format, data_files, in_split, splits_of

_FORM = "hf://datasets/OWNER/NAME[@REVISION][/SUBSET]/SPLIT"


def hub_files(source: str) -> list[Path]:
    """The local copies of an `hf://` source's files. They are downloaded unless the cache has them all."""
    try:
        uri = parse_hf_uri(source.rstrip("/"))
    except HfUriError:
        uri = None
    if uri is None or uri.type != "dataset" or not uri.path_in_repo:
        raise UserError(f"{source} should have the form {_FORM}, as in hf://datasets/openai/gsm8k/main/train")
    with contextlib.suppress(LocalEntryNotFoundError, CachedRepoTreeNotFoundError):
        return _fetch(source, uri, offline=True)
    try:
        return _fetch(source, uri, offline=False)
    except (OSError, HTTPError, CachedRepoTreeNotFoundError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{source} is not in the cache, and the hub did not give it: {cause:.400}") from None


def _fetch(source: str, uri: HfUri, offline: bool) -> list[Path]:
    """Gets the dataset's card, and then only the files that `source` names, from the same commit."""

    def download(names: list[str], revision: str | None) -> Path:
        patterns = [glob.escape(name) for name in names]
        if not offline:
            return download_snapshot(uri.id, "dataset", revision, allow_patterns=patterns)
        folder = snapshot_download(
            uri.id, repo_type="dataset", revision=revision, allow_patterns=patterns, local_files_only=True
        )
        return Path(folder)

    folder = download(["README.md"], uri.revision)
    commit = folder.name
    names = data_files(file.path for file in get_cached_repo_tree(uri.id, repo_type="dataset", revision=commit))
    if "*" in uri.path_in_repo or uri.path_in_repo.lower().endswith(SUFFIXES):
        names = _matching(names, [uri.path_in_repo])
    else:
        subset, _, split = uri.path_in_repo.rpartition("/")
        subsets = _declared_subsets(source, folder / "README.md")
        names = _split_files(source, names, subsets, subset, split)
    if not names:
        raise UserError(f"{source} names no {FORMATS} file")
    download(names, commit)
    return [folder / name for name in names]


def _matching(names: list[str], patterns: str | list[str], folder: str = "") -> list[str]:
    """The names that match one of the glob patterns, which are relative to `folder`."""
    listed = [patterns] if isinstance(patterns, str) else patterns
    paths = [posixpath.normpath(posixpath.join(folder, pattern)) for pattern in listed]
    try:
        wanted = re.compile("|".join(glob_translate(path) for path in paths))
    except ValueError as error:
        raise UserError(f"{', '.join(paths)}: {error}") from None
    return [name for name in names if wanted.match(name)]


def _declared_subsets(source: str, card: Path) -> dict[str, dict[str, Any]]:
    """The entries of `configs` in the YAML head of the dataset's card, by the subset's name."""
    if not card.is_file():
        return {}
    try:
        head = metadata_load(card) or {}
        return {str(subset.get("config_name", "default")): subset for subset in head.get("configs") or []}
    except (ValueError, AttributeError, yaml.YAMLError):
        raise UserError(f"{source} has a README.md that does not parse. Name its files in place of a split.") from None


def _split_files(source: str, names: list[str], subsets: dict[str, Any], subset: str, split: str) -> list[str]:
    """The files of one split: those that the card declares, or else those whose names tell the split."""
    entry = _find_subset(source, subsets, subset) if subsets else {"data_dir": subset}
    folder = entry.get("data_dir") or ""
    declared = entry.get("data_files") or None
    if isinstance(declared, list) and isinstance(declared[0], dict):
        declared = {str(item["split"]): item["path"] for item in declared}
    if isinstance(declared, dict):
        splits = {name: _matching(names, patterns, folder) for name, patterns in declared.items()}
    elif declared:
        splits = {"train": _matching(names, declared, folder)}
    else:
        splits = _splits_by_name(_matching(names, "**", folder), split)
        check_one_format(source, splits.get(split, []))
    if split not in splits:
        raise UserError(f"{source} has no split {split!r}, only {', '.join(splits)}")
    return splits[split]


def _find_subset(source: str, subsets: dict[str, Any], name: str) -> dict[str, Any]:
    """The card's entry for a subset. Without a name that is the only subset, or the default one."""
    defaults = [key for key, entry in subsets.items() if len(subsets) == 1 or key == "default" or entry.get("default")]
    if not name and defaults:
        name = defaults[0]
    if name not in subsets:
        raise UserError(f"{source} needs one of these subsets before its split: {', '.join(subsets)}")
    return dict(subsets[name])


def _splits_by_name(names: list[str], wanted: str) -> dict[str, list[str]]:
    """Groups files by the split in their names. If no name tells a split, the hub counts them all as `train`."""
    splits = {}
    for split in (*splits_of(names), wanted):
        files = [name for name in names if in_split(name, split)]
        if files:
            splits[split] = files
    return splits or {"train": names}
