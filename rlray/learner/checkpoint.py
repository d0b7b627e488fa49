"""The learner's files in a checkpoint. Each rank writes a share of whole tensors, so any number of ranks can resume."""

import copy
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from rlray.learner.ranks import Ranks
from rlray.learner.sharding import scatter, whole
from rlray.models import adapter
from rlray.models.spec import ModelSpec, named_weights


def write_model(folder: Path, module: PreTrainedModel, original: ModelSpec, team: Ranks) -> None:
    """The ranks' folders together make a Hugging Face model folder."""
    folder.mkdir(exist_ok=True)
    weights = named_weights(module)
    # In memory Transformers may fuse or rename tensors. Other tools expect those of the model's own files.
    mine = revert_weight_conversion(module, _my_share(weights, team))
    file = _file_name("model", team)
    save_file({name: tensor.contiguous() for name, tensor in mine.items()}, folder / file, {"format": "pt"})
    weight_map = {name: file for part in team.collect(dict.fromkeys(mine, file)) for name, file in part.items()}
    if team.rank:
        return
    if team.size > 1:
        index = {"metadata": {"total_size": sum(t.numel() * t.itemsize for t in weights.values())}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index | {"weight_map": weight_map}))
    # The tensors are fp32. The policy that was sampled and evaluated is what they round to in the compute precision.
    config = copy.deepcopy(module.config)
    config.dtype, config.architectures = original.dtype, [type(module).__name__]
    if module.is_remote_code():
        custom_object_save(module, folder, config=config)
    config.save_pretrained(folder)
    _write_text_settings(folder, module, original)


def write_adapter(folder: Path, module: PreTrainedModel, original: ModelSpec, base: str, team: Ranks) -> None:
    """A folder for PEFT. It is small, so rank 0 writes all of it."""
    tensors = {name: whole(factor) for name, factor in adapter.factors(module).items()}
    if team.rank == 0:
        folder.mkdir()
        adapter.write(folder, module, tensors, base)
        _write_text_settings(folder, module, original)


@torch.no_grad()
def read_adapter(folder: Path | None, module: PreTrainedModel, team: Ranks) -> None:
    """Only rank 0 has the folder, and it may have none."""
    if team.share(folder is not None):
        tensors = adapter.read(folder) if folder else None
        for name, factor in adapter.factors(module).items():
            factor.copy_(scatter(tensors[name] if tensors else None, factor))


def _write_text_settings(folder: Path, module: PreTrainedModel, original: ModelSpec) -> None:
    if ends := sorted(original.stop_ids):  # Other tools then stop at the template's end of turn too.
        module.generation_config.eos_token_id = ends
    # Not `save_pretrained`: Transformers loads generation settings that it refuses to save.
    module.generation_config.to_json_file(folder / "generation_config.json")
    original.tokenizer.save_pretrained(folder)


def write_moments(folder: Path, moments: Mapping[str, Tensor], team: Ranks) -> None:
    save_file(_my_share(moments, team), folder / _file_name("optimizer", team))


def read_moments(
    folder: Path | None, parameters: Mapping[str, Tensor], team: Ranks
) -> Iterator[tuple[str, str, Tensor]]:
    """Each parameter's name, the moment's, and this rank's shard of it. Only rank 0 has the folder."""
    files = [safe_open(path, "pt") for path in sorted(folder.glob("optimizer*.safetensors"))] if folder else []
    holders = {key: file for file in files for key in file.keys()}  # noqa: SIM118 - It is no dict.
    for key in team.share(list(holders)):
        name, _, moment = key.rpartition(":")
        tensor = holders[key].get_tensor(key) if folder else None
        yield name, moment, team.share(tensor) if moment == "step" else scatter(tensor, parameters[name])


def _file_name(stem: str, team: Ranks) -> str:
    return f"{stem}.safetensors" if team.size == 1 else f"{stem}-{team.rank + 1:05d}-of-{team.size:05d}.safetensors"


def _my_share(tensors: Mapping[str, Tensor], team: Ranks) -> dict[str, Tensor]:
    """Gathers one tensor at a time, and keeps this rank's in host memory. A layer's tensors stay together."""
    parts = {name: re.sub(r"(\.\d+)\..*", r"\1", name) for name in tensors}
    sizes: Counter[str] = Counter()
    for name, tensor in tensors.items():
        sizes[parts[name]] += tensor.numel()
    loads, owners = [0] * team.size, {}
    for part, size in sizes.most_common():
        owners[part] = loads.index(min(loads))
        loads[owners[part]] += size
    gathered = ((name, whole(tensor)) for name, tensor in tensors.items())
    return {name: tensor.cpu() for name, tensor in gathered if owners[parts[name]] == team.rank}
