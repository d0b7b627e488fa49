"""Writes a sharded model as a Hugging Face folder, or its adapter as a folder for PEFT.

A `stage` function copies the weights to host memory, and returns the function that writes them, which may then run
in a background thread while training goes on. Every rank calls both together, each with a local folder of its own. The
union of the ranks' folders is the result, so the ranks need no shared disk. Each layer goes only to the one rank that
writes it.
"""

import copy
import json
import re
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from rlray.learner.model_files import INDEX_FILE, SINGLE_FILE, ModelFiles, is_quantized
from rlray.learner.ranks import Ranks
from rlray.learner.sharding import gather_to
from rlray.models import adapter, lora
from rlray.models.spec import ModelSpec, named_weights
from rlray.store.run_folder import locate

# Writes staged files into a local folder.
Write = Callable[[Path], None]


def stage_full_model(module: PreTrainedModel, spec: ModelSpec, ranks: Ranks) -> Write:
    """Stages a model that was trained in full."""
    weights = named_weights(module)
    own = _gather_to_writers(weights, _assign_writers(weights, ranks.size), ranks)

    def write(folder: Path) -> None:
        _write_weights(folder, module, own, ranks.background)
        if ranks.rank == 0:
            # The tensors are fp32. The policy that was sampled is what they round to in the spec's dtype.
            _write_config(folder, module, spec.dtype)
            _write_text_settings(folder, module, spec)

    return write


def stage_adapter(module: PreTrainedModel, spec: ModelSpec, base_name: str, ranks: Ranks) -> Write:
    """Stages the adapter. PEFT reads it from a single file, so rank 0 writes all of it."""
    factors = adapter.factors(module)
    tensors = _gather_to_writers(factors, dict.fromkeys(factors, 0), ranks)

    def write(folder: Path) -> None:
        if ranks.rank == 0:
            folder.mkdir()
            adapter.write(folder, module, tensors, base_name)
            _write_text_settings(folder, module, spec)

    return write


def stage_merged(module: PreTrainedModel, spec: ModelSpec, base_name: str, ranks: Ranks) -> Write:
    """Stages the base with the adapter merged in, in fp32, and the adapter itself for `adapter/`."""
    write_adapter = stage_adapter(module, spec, base_name, ranks)
    by_rank_0 = ranks.size == 1 or is_quantized(spec)
    write_layers = None if by_rank_0 else _stage_merged_layers(module, spec, ranks)

    def write(folder: Path) -> None:
        write_adapter(folder / "adapter")
        if write_layers:
            write_layers(folder)
        elif ranks.rank == 0:
            adapter.write_merged(folder, folder / "adapter", spec)

    return write


def _stage_merged_layers(module: PreTrainedModel, spec: ModelSpec, ranks: Ranks) -> Write:
    """The base in memory is rounded to the compute dtype, so each rank reads the layers that it writes from files."""
    skeleton = spec.skeleton(torch.float32)
    writers = _assign_writers(named_weights(skeleton), ranks.size)
    factor_writers: dict[str, int] = {}
    for layer in lora.target_layers(skeleton, spec.lora):
        factor_writers |= dict.fromkeys(lora.factor_names(layer), writers[f"{layer}.weight"])
    factors = _gather_to_writers(adapter.factors(module), factor_writers, ranks)
    scale, transposed = lora.merge_settings(skeleton, spec.lora)
    own_weights = {name: like for name, like in named_weights(skeleton).items() if writers[name] == ranks.rank}

    def write(folder: Path) -> None:
        with ModelFiles(locate(spec.folder), skeleton) as files:
            base = ((name, files.read(name).to(like.dtype)) for name, like in own_weights.items() if name in files)
            merged = dict(lora.merge(base, factors, scale, transposed, torch.device("cpu")))
            skeleton._weight_conversions = files.used_rules
        _write_weights(folder, skeleton, merged, ranks.background)
        if ranks.rank == 0:
            _write_config(folder, skeleton, torch.float32)
            _write_text_settings(folder, module, spec)

    return write


def _assign_writers(tensors: Mapping[str, Tensor], rank_count: int) -> dict[str, int]:
    """Returns the rank that writes each tensor. A layer's tensors stay together, since saving may fuse some."""
    # "model.layers.3.mlp.up_proj.weight" is in the part "model.layers.3". A tensor outside the layers is a part.
    part_of = {name: re.sub(r"(\.\d+)\..*", r"\1", name) for name in tensors}
    part_sizes: Counter[str] = Counter()
    for name, tensor in tensors.items():
        part_sizes[part_of[name]] += tensor.numel()
    # From the largest down, each part goes to the rank that has the least so far.
    rank_sizes = [0] * rank_count
    writer_of_part = {}
    for part, size in part_sizes.most_common():
        rank = rank_sizes.index(min(rank_sizes))
        writer_of_part[part] = rank
        rank_sizes[rank] += size
    return {name: writer_of_part[part] for name, part in part_of.items()}


def _gather_to_writers(tensors: Mapping[str, Tensor], writers: Mapping[str, int], ranks: Ranks) -> dict[str, Tensor]:
    """Returns the full tensors that this rank writes, in host memory. The device holds one of them at a time."""
    own = {}
    for name, tensor in tensors.items():
        gathered = gather_to(tensor, writers[name])
        if writers[name] == ranks.rank:
            assert gathered is not None
            own[name] = gathered
    return own


def _write_weights(folder: Path, module: PreTrainedModel, own: dict[str, Tensor], ranks: Ranks) -> None:
    """Writes this rank's tensors as one file, if it has any, and on rank 0 the index of all ranks' files."""
    folder.mkdir(exist_ok=True)
    # In memory Transformers may fuse or rename tensors. Other tools expect those of the model's own files.
    stored = revert_weight_conversion(module, own)
    sizes_by_rank = ranks.all_gather({name: tensor.nbytes for name, tensor in stored.items()})
    writing_ranks = [rank for rank, sizes in enumerate(sizes_by_rank) if sizes]
    count = len(writing_ranks)
    file_names = {}
    for number, rank in enumerate(writing_ranks, start=1):
        file_names[rank] = SINGLE_FILE if count == 1 else f"model-{number:05d}-of-{count:05d}.safetensors"

    if stored:
        contiguous = {name: tensor.contiguous() for name, tensor in stored.items()}
        save_file(contiguous, folder / file_names[ranks.rank], {"format": "pt"})
    if ranks.rank == 0 and count > 1:
        weight_map: dict[str, str] = {}
        total_size = 0
        for rank, file_name in file_names.items():
            weight_map |= dict.fromkeys(sizes_by_rank[rank], file_name)
            total_size += sum(sizes_by_rank[rank].values())
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        (folder / INDEX_FILE).write_text(json.dumps(index))


def _write_config(folder: Path, module: PreTrainedModel, dtype: torch.dtype) -> None:
    """Writes config.json, and the model's own code if it has any."""
    config = copy.deepcopy(module.config)
    config.dtype = dtype
    config.architectures = [type(module).__name__]
    if module.is_remote_code():
        custom_object_save(module, folder, config=config)
    config.save_pretrained(folder)


def _write_text_settings(folder: Path, module: PreTrainedModel, spec: ModelSpec) -> None:
    """Writes the tokenizer and the generation config."""
    if spec.stop_ids:  # Other tools then stop at the template's end of turn too.
        module.generation_config.eos_token_id = sorted(spec.stop_ids)
    # `save_pretrained` would refuse some generation settings that Transformers loads.
    module.generation_config.to_json_file(folder / "generation_config.json")
    spec.tokenizer.save_pretrained(folder)
