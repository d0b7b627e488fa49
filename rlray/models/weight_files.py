"""The tensors in a model folder's safetensors files, by the names that they have there."""

import json
from pathlib import Path
from typing import Protocol

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

_COMPARED_ROWS = range(256)


class StoredTensors(Protocol):
    def names(self) -> list[str]: ...

    def shape(self, name: str) -> tuple[int, ...]: ...

    def read(self, name: str, rows: range | None = None) -> Tensor:
        """Returns those rows of a tensor, or else all of it."""


class MappedFiles:
    """The `StoredTensors` of a local folder. They are memory-mapped, so only what is used is read."""

    def __init__(self, folder: Path) -> None:
        files = [safe_open(path, "pt") for path in _weight_files(folder)]
        self._file_of = {name: file for file in files for name in file.offset_keys()}

    def names(self) -> list[str]:
        return list(self._file_of)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._file_of[name].get_slice(name).get_shape())

    def read(self, name: str, rows: range | None = None) -> Tensor:
        tensor: Tensor = self._file_of[name].get_tensor(name)
        return tensor if rows is None else tensor[rows.start : rows.stop]


def has_head_of_its_own(folder: Path) -> bool:
    """Whether the files hold an LM head that differs from the embedding. False if they are not downloaded.

    Transformers leaves such a head untied even if the config ties it, as Mistral 3's does by default.
    """
    if not all(path.is_file() for path in _weight_files(folder)):
        return False
    files = MappedFiles(folder)
    heads = [name for name in files.names() if name.split(".")[-2:] == ["lm_head", "weight"]]
    if not heads:
        return False
    head = files.read(heads[0], _COMPARED_ROWS).float()
    same_shape = [name for name in files.names() if name != heads[0] and files.shape(name) == files.shape(heads[0])]
    matches = [torch.equal(files.read(name, _COMPARED_ROWS).float(), head) for name in same_shape]
    return bool(matches) and not any(matches)


def _weight_files(folder: Path) -> list[Path]:
    index = folder / SAFE_WEIGHTS_INDEX_NAME
    # Transformers too prefers the single file, if a folder has both.
    if (folder / SAFE_WEIGHTS_NAME).exists() or not index.exists():
        return [folder / SAFE_WEIGHTS_NAME]
    return [folder / name for name in sorted(set(json.loads(index.read_text())["weight_map"].values()))]
