"""Writes a sharded model as a Hugging Face folder, or its adapter as a folder for PEFT.

A `stage` function copies the weights to host memory, and returns the function that writes them, which may then run
in a background thread while training goes on. Every rank calls both together, each with a local folder of its own. The
union of the ranks' folders is the result, so the ranks need no shared disk. Each layer goes only to the one rank that
writes it.

A model is written unquantized, and otherwise as it came: with its architecture, its tensors' names, the tensors that
rlray never loads, such as a vision tower's, and its processor's files.
"""

import copy
import json
import math
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from rlray.data.chunks import split_by_size
from rlray.errors import UserError
from rlray.learner.model_files import INDEX_FILE, SINGLE_FILE, ModelFiles
from rlray.learner.ranks import Ranks
from rlray.learner.sharding import gather_to
from rlray.models import adapter, lora
from rlray.models.spec import ModelSpec, named_weights
from rlray.models.wrappers import text_name
from rlray.store.run_folder import locate
from rlray.watchdog import note_progress

# Writes staged files into a local folder.
Write = Callable[[Path], None]
# A rank's weights are split into files of this size, which are uploaded side by side and show progress one by one.
MODEL_FILE_BYTES = 2**31

# The original's files for its tokenizer, beyond those that Transformers saves today.
_TOKENIZER_FILES = [
    "added_tokens.json",
    "merges.txt",
    "special_tokens_map.json",
    "vocab.*",
    "*.model",
    "*.tiktoken",
]
# Other tools would take the model's own chat template from these, in place of the one that it was trained with.
_FILES_WITH_A_TEMPLATE = ["chat_template.json", "tekken.json"]


def stage_full_model(module: PreTrainedModel, spec: ModelSpec, ranks: Ranks) -> Write:
    """Stages a model that was trained in full."""
    weights = named_weights(module)
    own = _gather_to_writers(weights, _assign_writers(_sizes(weights), ranks.size), ranks)
    # The tensors are fp32. The policy that was sampled is what they round to in the spec's dtype.
    skeleton = spec.skeleton(spec.dtype)

    def write(folder: Path) -> None:
        with _original_files(spec, skeleton) as original:
            _write_weights(folder, own, original, ranks.background)
        if ranks.rank == 0:
            _write_config(folder, skeleton, spec.dtype)
            _write_text_settings(folder, skeleton, spec)
            _copy_other_files(folder, spec)

    return write


def stage_adapter(module: PreTrainedModel, spec: ModelSpec, ranks: Ranks) -> Write:
    """Stages the adapter. PEFT reads it from a single file, so rank 0 writes all of it.

    A multimodal model's adapter belongs to the wrapper's class, which `AutoModelForImageTextToText` loads.
    """
    factors = adapter.factors(module)
    tensors = _gather_to_writers(factors, dict.fromkeys(factors, 0), ranks)

    def write(folder: Path) -> None:
        if ranks.rank == 0:
            folder.mkdir()
            adapter.write(folder, module, tensors, spec)
            _write_text_settings(folder, module, spec)

    return write


def stage_merged(module: PreTrainedModel, spec: ModelSpec, ranks: Ranks) -> Write:
    """Stages the base with the adapter merged in, in fp32, and the adapter itself for `adapter/`.

    In bf16, most of a young adapter's changes would be below the spacing of the weights.
    """
    write_adapter = stage_adapter(module, spec, ranks)
    skeleton = spec.skeleton(torch.float32)
    writers = _assign_writers(_sizes(named_weights(skeleton)), ranks.size)
    factor_writers: dict[str, int] = {}
    for name in lora.target_weights(skeleton, spec.lora):
        factor_writers |= dict.fromkeys(lora.factors_of(name), writers[name])
    factors = _gather_to_writers(adapter.factors(module), factor_writers, ranks)
    own_names = [name for name, writer in writers.items() if writer == ranks.rank]

    def write(folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        write_adapter(folder / "adapter")
        _write_merged_share(folder, skeleton, own_names, factors, spec, ranks.background)
        if ranks.rank == 0:
            _write_text_settings(folder, skeleton, spec)
            _copy_other_files(folder, spec)

    return write


def write_merged(target: Path, adapter_folder: Path, spec: ModelSpec) -> None:
    """Merges a saved adapter into its base, in one process, and writes that as a Hugging Face folder in fp32.

    The tokenizer and the stop ids are those that were saved with the adapter.
    """
    skeleton = spec.skeleton(torch.float32)
    names = list(named_weights(skeleton))
    factors = _saved_factors(adapter_folder, names)
    _write_merged_share(target, skeleton, names, factors, spec, Ranks())
    shutil.copytree(adapter_folder, target, ignore=shutil.ignore_patterns("adapter_*"), dirs_exist_ok=True)
    _copy_other_files(target, spec)


def _saved_factors(adapter_folder: Path, weight_names: list[str]) -> dict[str, Tensor]:
    """Returns a saved adapter's factors for those weights, under today's names."""
    possible = {text_name(factor): factor for name in weight_names for factor in lora.factors_of(name)}
    factors = {}
    for name, tensor in adapter.read(adapter_folder).items():
        if text_name(name) in possible:
            factors[possible[text_name(name)]] = tensor
        elif "lora_B" in name and tensor.any():  # Earlier runs also adapted a vision tower, whose B stayed zero.
            raise UserError(f"model: it has no layer for the adapter's {name}, so it is not the run's model")
    return factors


def _write_merged_share(
    folder: Path, skeleton: PreTrainedModel, names: list[str], factors: dict[str, Tensor], spec: ModelSpec, ranks: Ranks
) -> None:
    """Writes the tensors `names` merged, and on rank 0 the config."""
    scale, transposed = lora.merge_settings(skeleton, spec.lora)
    with _original_files(spec, skeleton) as original:
        base = _read_base(original, skeleton, names, spec)
        merged = dict(lora.merge(base, factors, scale, transposed, torch.device("cpu")))
        _write_weights(folder, merged, original, ranks)
    if ranks.rank == 0:
        _write_config(folder, skeleton, torch.float32)


def _read_base(
    original: ModelFiles, skeleton: PreTrainedModel, names: list[str], spec: ModelSpec
) -> Iterator[tuple[str, Tensor]]:
    """Yields tensors of the frozen base. The learner's own are rounded to the compute dtype, so these are read anew."""
    expected = named_weights(skeleton)
    linear_layers = {f"{name}.weight": layer for name, layer in lora.linear_layers(skeleton).items()}
    for name in names:
        if name not in original:  # A buffer that the files need not have.
            continue
        tensor = spec.start.applied(name, original.read(name)).to(expected[name].dtype)
        if spec.lora.quantize and name in linear_layers:
            from rlray.models.nf4 import rounded_weight  # bitsandbytes is optional.

            tensor = rounded_weight(linear_layers[name], tensor)
        yield name, tensor


def _original_files(spec: ModelSpec, skeleton: PreTrainedModel) -> ModelFiles:
    return ModelFiles(locate(spec.folder), skeleton, spec.quantization)


def _sizes(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    return {name: tensor.numel() for name, tensor in tensors.items()}


def _assign_writers(sizes: Mapping[str, int], rank_count: int) -> dict[str, int]:
    """Returns the rank that writes each tensor. A layer's tensors stay together, since saving may fuse some."""
    # "model.layers.3.mlp.up_proj.weight" is in the part "model.layers.3". A tensor outside the layers is a part.
    part_of = {name: re.sub(r"(\.\d+)\..*", r"\1", name) for name in sizes}
    part_sizes: Counter[str] = Counter()
    for name, size in sizes.items():
        part_sizes[part_of[name]] += size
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


def _write_weights(folder: Path, own: dict[str, Tensor], original: ModelFiles, ranks: Ranks) -> None:
    """Writes this rank's tensors and its share of the original's unused ones as files, and on rank 0 the index."""
    folder.mkdir(exist_ok=True)
    stored = original.as_stored(own)
    unused_sizes = {name: math.prod(original.stored.shape(name)) for name in original.unused}
    for name, writer in _assign_writers(unused_sizes, ranks.size).items():
        if writer == ranks.rank:
            stored[name] = original.stored.read(name)

    sizes_by_rank = ranks.all_gather({name: tensor.nbytes for name, tensor in stored.items()})
    files = []
    for rank, sizes in enumerate(sizes_by_rank):
        files += [(rank, names) for names in split_by_size(sizes, sizes.__getitem__, MODEL_FILE_BYTES)]

    weight_map: dict[str, str] = {}
    for number, (rank, names) in enumerate(files, start=1):
        file_name = SINGLE_FILE if len(files) == 1 else f"model-{number:05d}-of-{len(files):05d}.safetensors"
        weight_map |= dict.fromkeys(names, file_name)
        if rank == ranks.rank:
            save_file({name: stored[name].contiguous() for name in names}, folder / file_name, {"format": "pt"})
            note_progress()
    if ranks.rank == 0 and len(files) > 1:
        total_size = sum(sum(sizes.values()) for sizes in sizes_by_rank)
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        (folder / INDEX_FILE).write_text(json.dumps(index))


def _write_config(folder: Path, module: PreTrainedModel, dtype: torch.dtype) -> None:
    """Writes config.json, and the model's own code if it has any."""
    config = copy.deepcopy(module.config)
    config.dtype = dtype
    config.get_text_config().dtype = dtype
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


def _copy_other_files(folder: Path, spec: ModelSpec) -> None:
    """Adds the original's files for its processor and its tokenizer that the folder lacks."""
    tokenizer_patterns = list(_TOKENIZER_FILES)
    if spec.chat_template == "model":
        tokenizer_patterns += _FILES_WITH_A_TEMPLATE
    files = list(spec.folder.glob("*processor_config.json"))
    for pattern in tokenizer_patterns:
        files += spec.folder_with("tokenizer_config.json").glob(pattern)
    if spec.trust_remote_code:
        files += spec.folder.glob("*.py")
    for file in files:
        if file.is_file() and not (folder / file.name).exists():
            shutil.copyfile(file, folder / file.name)
