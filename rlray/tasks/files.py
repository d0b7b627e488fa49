"""Finds the local files of a dataset, and tells formats and splits by their names."""

import glob
import json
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
    all_names = _glob_files("**", folder)
    saved = [os.path.dirname(name) for name in all_names if _is_saved_dataset(Path(folder, name))]
    if len(saved) > 1:
        raise UserError(f"{folder} holds the saved datasets {' and '.join(saved)}. Name the folder of one.")
    if saved:
        if saved[0] and any(not name.startswith(saved[0]) for name in _without_dataset_dict(data_files(all_names))):
            raise UserError(f"{folder} holds the saved dataset {saved[0]} and other files. Name the ones to read.")
        return _saved_dataset_files(Path(folder, saved[0]))
    names = data_files(all_names)
    if not names:
        raise UserError(f"{folder} holds no {FORMATS} file")
    check_one_format(folder, names)
    splits = splits_of(names)
    if len(splits) > 1:
        raise UserError(f"{folder} holds {' and '.join(splits)} files. Name the ones to read with a glob.")
    return [Path(folder, name) for name in names]


def _is_saved_dataset(file: Path) -> bool:
    """Whether this is the `state.json` that the `datasets` library writes in `save_to_disk`."""
    return file.name == "state.json" and file.with_name("dataset_info.json").is_file()


def _without_dataset_dict(names: list[str]) -> list[str]:
    return [name for name in names if name != "dataset_dict.json"]


def _saved_dataset_files(folder: Path) -> list[Path]:
    """The shards that a saved dataset lists. Other Arrow files beside them are caches of its later transforms."""
    state = folder / "state.json"
    try:
        return [folder / shard["filename"] for shard in json.loads(state.read_bytes())["_data_files"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{state} does not list the files of a saved dataset: {error!r}") from None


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
