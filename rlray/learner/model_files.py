"""Reads parts of a Hugging Face model's tensors, without loading the model.

Transformers renames some tensors as it loads them, and fuses or splits others. `ModelFiles` applies the same rules,
to one tensor at a time. Since each rank reads its own node's copy, `check_same_model` first compares the copies.
"""

import copy
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from rlray.errors import UserError
from rlray.learner.ranks import Ranks
from rlray.learner.tensor_files import TensorFiles
from rlray.models.hub import ADAPTER_WEIGHTS, is_adapter
from rlray.models.quantized import Dequantized, Quantization
from rlray.models.wrappers import renamings_from_text_names
from rlray.store.location import Location
from rlray.store.run_folder import locate

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
# A model's fingerprint covers this many evenly spaced blocks of each weight file.
FINGERPRINT_BLOCKS = 64
FINGERPRINT_BLOCK_BYTES = 2**14


def check_same_model(name: str, folder: Path, ranks: Ranks) -> None:
    """Raises a UserError on all ranks if their nodes hold different weights for the model.

    Each rank reads its rows from its own node's copy. Two revisions of a model would mix without any other sign.
    """
    if ranks.size == 1:
        return
    copies = ranks.all_gather((_fingerprint(folder), folder))
    for rank, (fingerprint, path) in enumerate(copies):
        if fingerprint != copies[0][0]:
            raise UserError(
                f"model: the learner's ranks have different weights for {name}: rank 0 in {copies[0][1]}, and rank "
                f"{rank} in {path} on its node. Give every node the same revision."
            )


def _fingerprint(folder: Path) -> int:
    """A checksum of a sample of the weights. Reading all of them on every rank would take minutes."""
    checksum = 0
    for name in [ADAPTER_WEIGHTS] if is_adapter(folder) else _weight_file_names(locate(folder)):
        size = (folder / name).stat().st_size
        with (folder / name).open("rb") as file:
            for block in range(FINGERPRINT_BLOCKS):
                file.seek(size * block // FINGERPRINT_BLOCKS)
                checksum = zlib.crc32(file.read(FINGERPRINT_BLOCK_BYTES), checksum)
    return checksum


@dataclass
class _Conversion:
    """Makes one or more of the module's tensors from stored ones, such as a layer's experts from one tensor each."""

    first_target: str
    converter: WeightConverter
    sources: dict[str, list[str]] = field(default_factory=dict)
    """For each of the converter's patterns, the names of the stored tensors that match it."""

    @property
    def stacks_rows(self) -> bool:
        """Whether row i of the result is made from only the i-th source of each pattern, as for experts."""
        first, *later = self.converter.operations
        is_stack = isinstance(first, MergeModulelist) and first.dim == 0
        return is_stack and all(isinstance(operation, Concatenate) and operation.dim > 0 for operation in later)

    def run(self, model: PreTrainedModel, read: Callable[[str], Tensor], rows: range | None) -> dict[str, Tensor]:
        """Returns the converted tensors by name. `rows` may be given only if `stacks_rows`."""
        converter = copy.deepcopy(self.converter)
        for pattern, names in self.sources.items():
            needed = names if rows is None else names[rows.start : rows.stop]
            for name in needed:
                converter.add_tensor(self.first_target, name, pattern, read(name))
        results = converter.convert(self.first_target, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


class ModelFiles:
    """A model folder's tensors, under the names and in the layouts that `skeleton` has. It is a context manager.

    `skeleton` is on the meta device and has no adapter. A tensor that the files lack, or hold in another shape, is a
    UserError at once, so that all ranks fail alike. Files with a `quantization` are dequantized as they are read.
    """

    def __init__(self, folder: Location, skeleton: PreTrainedModel, quantization: Quantization | None = None) -> None:
        self._folder = folder
        self._skeleton = skeleton
        self._open_files = TensorFiles(folder / name for name in _weight_file_names(folder))
        self.stored = Dequantized(self._open_files, quantization)
        """The tensors by their names in the files."""
        self.unused: list[str] = []
        """The stored names of the tensors that the module has no use for, such as a vision tower's."""
        self._sources: dict[str, str | _Conversion] = {}
        """For each of the module's tensors, its stored name or the conversion that makes it."""
        self._stored_names: defaultdict[int, list[str]] = defaultdict(list)
        """By the id of a tensor that needs no conversion, its stored names. A tied one may have several."""
        self._expected: dict[str, Tensor] = skeleton.state_dict(keep_vars=True)

        rules = get_model_conversion_mapping(skeleton, renamings_from_text_names(skeleton))
        conversions = self._match_names(rules)
        self._used_rules = [rule for rule in rules if rule.was_used()]
        for conversion in conversions:
            self._add_conversion(conversion)
        self._add_tied_names()
        self._check_nothing_is_missing()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._open_files.__exit__(*error)

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def read(self, name: str, rows: range | None = None) -> Tensor:
        """Returns those rows of one of the module's tensors, or else all of it, in the stored dtype."""
        source = self._sources[name]
        if isinstance(source, str):
            return self.stored.read(source, rows)
        if rows is None or source.stacks_rows:
            return source.run(self._skeleton, self.stored.read, rows)[name]
        # Any row can depend on any stored row, as after a transposition, so this one tensor is made in full.
        return source.run(self._skeleton, self.stored.read, None)[name][rows.start : rows.stop]

    def as_stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The reverse of `read`: returns some of the module's tensors under the names and in the layouts of the files.

        A conversion may fuse several tensors, so a layer's have to be given together.
        """
        stored = {}
        to_convert = {}
        for name, tensor in tensors.items():
            if isinstance(self._sources.get(name), _Conversion):
                to_convert[name] = tensor
            for index, stored_name in enumerate(self._stored_names[id(self._expected[name])]):
                stored[stored_name] = tensor.clone() if index else tensor  # A file's tensors cannot share memory.
        self._skeleton._weight_conversions = self._used_rules  # Where `from_pretrained` leaves them for saving.
        converted: dict[str, Tensor] = revert_weight_conversion(self._skeleton, to_convert)
        return stored | converted

    def _match_names(self, rules: list[WeightRenaming | WeightConverter]) -> list[_Conversion]:
        """Records the stored tensors that need at most a new name, and returns the conversions of the others."""
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        prefix = self._skeleton.base_model_prefix
        conversions: dict[str, _Conversion] = {}
        # In this order expert 2 comes before expert 10.
        for stored in sorted(self.stored.names(), key=dot_natural_key):
            name, pattern = rename_source_key(stored, renamings, converters, prefix, self._expected)
            if name not in self._expected and stored in self._expected:
                name = stored
                pattern = None
            if name not in self._expected:
                self.unused.append(stored)
                continue
            if pattern is None:
                self._check_shape(name, self.stored.shape(stored))
                self._sources.setdefault(name, stored)
                self._stored_names[id(self._expected[name])].append(stored)
            else:
                conversion = conversions.setdefault(name, _Conversion(name, converter_of[pattern]))
                conversion.sources.setdefault(pattern, []).append(stored)
        return list(conversions.values())

    def _add_conversion(self, conversion: _Conversion) -> None:
        """Runs a conversion without data, to learn the names and the shapes of its results."""

        def placeholder(stored: str) -> Tensor:
            return torch.empty(self.stored.shape(stored), device="meta")

        try:
            results = conversion.run(self._skeleton, placeholder, None)
        except (RuntimeError, ValueError):
            raise UserError(
                f"model: in {self._folder}, the parts of {conversion.first_target} are incomplete or do not fit"
            ) from None
        for name, result in results.items():
            if name in self._expected:
                self._check_shape(name, tuple(result.shape))
                self._sources[name] = conversion

    def _add_tied_names(self) -> None:
        """A tied tensor has several names in the module, and may be stored under any one of them."""
        names_of: defaultdict[int, list[str]] = defaultdict(list)
        for name, tensor in self._expected.items():
            names_of[id(tensor)].append(name)
        for names in names_of.values():
            found = [self._sources[name] for name in names if name in self._sources]
            if found and isinstance(found[0], str):
                for name in names:
                    self._sources.setdefault(name, found[0])

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        expected = tuple(self._expected[name].shape)
        if shape != expected:
            raise UserError(f"model: in {self._folder}, {name} has the shape {shape}, and the config needs {expected}")

    def _check_nothing_is_missing(self) -> None:
        # A model can declare that its files may lack a buffer, which then keeps its initial value.
        optional_patterns = self._skeleton._keys_to_ignore_on_load_missing or ()
        buffers = dict(self._skeleton.named_buffers())
        missing = []
        for name in sorted(self._expected.keys() - self._sources.keys()):
            is_optional = name in buffers and any(re.search(pattern, name) for pattern in optional_patterns)
            if not is_optional:
                missing.append(name)
        if missing:
            raise UserError(f"model: {self._folder} lacks {len(missing)} tensors, such as {missing[0]}")


def _weight_file_names(folder: Location) -> list[str]:
    # Transformers too prefers the single file, if a folder has both.
    if SINGLE_FILE in folder.names():
        return [SINGLE_FILE]
    index = (folder / INDEX_FILE).read()
    if index is None:
        raise UserError(f"model: {folder} has no {SINGLE_FILE}")
    return sorted(set(json.loads(index)["weight_map"].values()))
