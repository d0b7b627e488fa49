"""Finds the local files of a dataset, and tells formats and splits by their names."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePath

from rlray.errors import UserError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
FORMATS = "JSONL, JSON, CSV, TSV or Parquet"
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}


def local_files(source: str) -> list[Path]:
    """The files behind a file name, a folder or a glob, in the order in which their rows are read."""
    path = os.path.expanduser(source)
    if os.path.isfile(path):
        return [Path(path)]
    if os.path.isdir(path):
        return _folder_files(path)
    names = _glob_files(path)
    if not names:
        raise UserError(
            f"there is no file {source}, beside the config or in the working folder. "
            "A dataset on the hub is written as hf://datasets/OWNER/NAME/SPLIT."
        )
    return [Path(name) for name in names]


def _folder_files(folder: str) -> list[Path]:
    names = data_files(_glob_files("**", folder))
    if not names:
        raise UserError(f"{folder} holds no {FORMATS} file")
    check_one_format(folder, names)
    splits = splits_of(names)
    if len(splits) > 1:
        raise UserError(f"{folder} holds {' and '.join(splits)} files. Name the ones to read with a glob.")
    return [Path(folder, name) for name in names]


def _glob_files(pattern: str, folder: str = "") -> list[str]:
    names = glob.glob(pattern, root_dir=folder or None, recursive=True)
    return sorted(name for name in names if os.path.isfile(os.path.join(folder, name)))


def data_files(names: Iterable[str]) -> list[str]:
    """The relative paths among `names` that hold rows, sorted."""
    return sorted(name for name in names if name.lower().endswith(SUFFIXES) and not _is_hidden(name))


def _is_hidden(name: str) -> bool:
    """Whether a part of the path starts with . or _, as the files do that tools keep for themselves."""
    return any(part.startswith((".", "_")) for part in PurePath(name).parts)


def in_split(name: str, split: str) -> bool:
    """Whether a file's path has a word for the split in it, as `data/dev-0.jsonl` has for `validation`."""
    words = _SPLIT_WORDS.get(split, re.escape(split))
    return bool(re.search(rf"(?<![a-z])({words})(?![a-z])", name, re.IGNORECASE))


def splits_of(names: list[str]) -> list[str]:
    """Which of train, validation and test the paths mention."""
    return [split for split in _SPLIT_WORDS if any(in_split(name, split) for name in names)]


def check_one_format(source: str, names: list[str]) -> None:
    """Refuses files of two formats. They are more likely copies, or data and its description, than parts of one set."""
    suffixes = sorted({PurePath(name).suffix.lower() for name in names})
    if len(suffixes) > 1:
        raise UserError(f"{source} holds {' and '.join(suffixes)} files. Name the ones to read with a glob.")
