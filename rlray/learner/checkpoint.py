"""The learner's files in a checkpoint. Each rank writes a share of whole tensors, so any number of ranks can resume."""

import copy
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from rlray.config import Config
from rlray.learner.ranks import Ranks
from rlray.learner.sharding import full_tensor, scatter
from rlray.models import adapter
from rlray.models.spec import ModelSpec, named_weights
from rlray.store.checkpoints import Checksums, add_files
from rlray.store.location import Location


@dataclass
class TrainingState:
    """What a checkpoint saves of one rank."""

    module: PreTrainedModel
    spec: ModelSpec
    """Of the run's `model`, and not of the checkpoint that was loaded."""
    config: Config
    parameters: Mapping[str, torch.nn.Parameter]
    """Those that are trained, in the optimizer's order."""
    optimizer: torch.optim.Optimizer
    updates: int = 0
    skipped_in_a_row: int = 0


def save(folder: Location, state: TrainingState, ranks: Ranks) -> Checksums:
    def fill(local: Path) -> None:
        if state.spec.lora.rank:
            write_adapter(local / "adapter", state.module, state.spec, state.config.model, ranks)
        else:
            write_model(local / "model", state.module, state.spec, ranks)
        moments = {
            f"{name}:{key}": value
            for name, parameter in state.parameters.items()
            for key, value in state.optimizer.state.get(parameter, {}).items()
        }
        write_moments(local, moments, ranks)
        if ranks.rank == 0:
            random_states = {"cpu": torch.get_rng_state()}
            if state.spec.device == "cuda":
                random_states["cuda"] = torch.cuda.get_rng_state()
            save_file(random_states, local / "random.safetensors")
            counts = {"updates": state.updates, "skipped_in_a_row": state.skipped_in_a_row}
            (local / "learner.json").write_text(json.dumps(counts))

    return {name: entry for part in ranks.all_gather(add_files(folder, fill)) for name, entry in part.items()}


def save_model(folder: Location, state: TrainingState, ranks: Ranks) -> None:
    """Writes a Hugging Face folder. With LoRA it is merged, and the adapter is in a folder of its own."""
    with folder.receiving() as local:
        if state.spec.lora.rank:
            write_adapter(local / "adapter", state.module, state.spec, state.config.model, ranks)
            if ranks.rank == 0:
                adapter.write_merged(local, local / "adapter", state.spec)
        else:
            write_model(local, state.module, state.spec, ranks)
    ranks.all_gather(None)


def restore(checkpoint: Path | None, state: TrainingState, ranks: Ranks) -> None:
    """Restores the adapter, the moments and the counts. The rate and the decay stay the config's."""
    folder = checkpoint if ranks.rank == 0 else None
    if state.spec.lora.rank:
        read_adapter(folder and folder / "adapter", state.module, ranks)
    indices = {name: index for index, name in enumerate(state.parameters)}
    moments: defaultdict[int, dict[str, Tensor]] = defaultdict(dict)
    stateful = state.config.train.optimizer != "sgd"
    for name, moment, tensor in read_moments(folder if stateful else None, state.parameters, ranks):
        moments[indices[name]][moment] = tensor
    state.optimizer.load_state_dict(state.optimizer.state_dict() | {"state": dict(moments)})
    if checkpoint is None:
        return
    random_states = load_file(checkpoint / "random.safetensors")
    torch.set_rng_state(random_states["cpu"])
    if state.spec.device == "cuda" and "cuda" in random_states:
        torch.cuda.set_rng_state(random_states["cuda"])
    counts = json.loads((checkpoint / "learner.json").read_text())
    state.updates = counts["updates"]
    state.skipped_in_a_row = counts["skipped_in_a_row"]


def write_model(folder: Path, module: PreTrainedModel, original: ModelSpec, ranks: Ranks) -> None:
    """The ranks' folders together make a Hugging Face model folder."""
    folder.mkdir(exist_ok=True)
    weights = named_weights(module)
    # In memory Transformers may fuse or rename tensors. Other tools expect those of the model's own files.
    mine = revert_weight_conversion(module, _my_share(weights, ranks))
    file = _file_name("model", ranks)
    save_file({name: tensor.contiguous() for name, tensor in mine.items()}, folder / file, {"format": "pt"})
    weight_map = {name: file for part in ranks.all_gather(dict.fromkeys(mine, file)) for name, file in part.items()}
    if ranks.rank:
        return
    if ranks.size > 1:
        index = {"metadata": {"total_size": sum(t.numel() * t.itemsize for t in weights.values())}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index | {"weight_map": weight_map}))
    # The tensors are fp32. The policy that was sampled and evaluated is what they round to in the compute precision.
    config = copy.deepcopy(module.config)
    config.dtype, config.architectures = original.dtype, [type(module).__name__]
    if module.is_remote_code():
        custom_object_save(module, folder, config=config)
    config.save_pretrained(folder)
    _write_text_settings(folder, module, original)


def write_adapter(folder: Path, module: PreTrainedModel, original: ModelSpec, base: str, ranks: Ranks) -> None:
    """A folder for PEFT. It is small, so rank 0 writes all of it."""
    tensors = {name: full_tensor(factor) for name, factor in adapter.factors(module).items()}
    if ranks.rank == 0:
        folder.mkdir()
        adapter.write(folder, module, tensors, base)
        _write_text_settings(folder, module, original)


@torch.no_grad()
def read_adapter(folder: Path | None, module: PreTrainedModel, ranks: Ranks) -> None:
    """Only rank 0 has the folder, and it may have none."""
    if ranks.broadcast(folder is not None):
        tensors = adapter.read(folder) if folder else None
        for name, factor in adapter.factors(module).items():
            factor.copy_(scatter(tensors[name] if tensors else None, factor))


def _write_text_settings(folder: Path, module: PreTrainedModel, original: ModelSpec) -> None:
    if ends := sorted(original.stop_ids):  # Other tools then stop at the template's end of turn too.
        module.generation_config.eos_token_id = ends
    # Not `save_pretrained`: Transformers loads generation settings that it refuses to save.
    module.generation_config.to_json_file(folder / "generation_config.json")
    original.tokenizer.save_pretrained(folder)


def write_moments(folder: Path, moments: Mapping[str, Tensor], ranks: Ranks) -> None:
    save_file(_my_share(moments, ranks), folder / _file_name("optimizer", ranks))


def read_moments(
    folder: Path | None, parameters: Mapping[str, Tensor], ranks: Ranks
) -> Iterator[tuple[str, str, Tensor]]:
    """Each parameter's name, the moment's, and this rank's shard of it. Only rank 0 has the folder."""
    files = [safe_open(path, "pt") for path in sorted(folder.glob("optimizer*.safetensors"))] if folder else []
    holders = {key: file for file in files for key in file.keys()}  # noqa: SIM118 - It is no dict.
    for key in ranks.broadcast(list(holders)):
        name, _, moment = key.rpartition(":")
        tensor = holders[key].get_tensor(key) if folder else None
        yield name, moment, ranks.broadcast(tensor) if moment == "step" else scatter(tensor, parameters[name])


def _file_name(stem: str, ranks: Ranks) -> str:
    return f"{stem}.safetensors" if ranks.size == 1 else f"{stem}-{ranks.rank + 1:05d}-of-{ranks.size:05d}.safetensors"


def _my_share(tensors: Mapping[str, Tensor], ranks: Ranks) -> dict[str, Tensor]:
    """Gathers one tensor at a time, and keeps this rank's in host memory. A layer's tensors stay together."""
    parts = {name: re.sub(r"(\.\d+)\..*", r"\1", name) for name in tensors}
    sizes: Counter[str] = Counter()
    for name, tensor in tensors.items():
        sizes[parts[name]] += tensor.numel()
    loads, owners = [0] * ranks.size, {}
    for part, size in sizes.most_common():
        owners[part] = loads.index(min(loads))
        loads[owners[part]] += size
    gathered = ((name, full_tensor(tensor)) for name, tensor in tensors.items())
    return {name: tensor.cpu() for name, tensor in gathered if owners[parts[name]] == ranks.rank}
