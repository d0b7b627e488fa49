"""The learner's files in a checkpoint. Every rank calls these functions together, and any number of ranks can resume.

    model/ or adapter/    A Hugging Face folder, or with LoRA one for PEFT.
    optimizer/            Each rank's own shards of the moments, as torch.distributed.checkpoint writes safetensors.
    random.safetensors    Rank 0's random state.
    learner.json          The counts of updates.

Format 1 differs only in the moments, which it has as full tensors in `optimizer*.safetensors`.
"""

import fnmatch
import json
import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from rlray.config import Config
from rlray.learner import sharding
from rlray.learner.model_writer import write_adapter, write_merged, write_model
from rlray.learner.ranks import Ranks
from rlray.learner.tensor_files import TensorFiles
from rlray.models import adapter
from rlray.models.spec import ModelSpec
from rlray.store.checkpoints import Checkpoint, Checkpoints, Checksums, add_files
from rlray.store.location import Location

# PyTorch builds each file in host memory before it writes it, so a rank's moments are split into files of this size.
MOMENT_FILE_BYTES = 2**28


@dataclass
class TrainingState:
    """What a checkpoint saves of one rank."""

    module: PreTrainedModel
    spec: ModelSpec
    config: Config
    parameters: Mapping[str, torch.nn.Parameter]
    """The trained parameters, in the optimizer's order."""
    optimizer: torch.optim.Optimizer
    updates: int = 0
    skipped_in_a_row: int = 0


def save(folder: Location, state: TrainingState, ranks: Ranks) -> Checksums:
    """Adds the learner's files to an unfinished checkpoint. Returns their checksums once all ranks have written."""

    def write_own_files(local: Path) -> None:
        if state.spec.lora.rank:
            write_adapter(local / "adapter", state.module, state.spec, state.config.model, ranks)
        else:
            write_model(local / "model", state.module, state.spec, ranks)
        _write_moments(local / "optimizer", state, ranks.rank)
        if ranks.rank == 0:
            _write_counts_and_random_state(local, state)

    checksums: Checksums = {}
    for of_rank in ranks.all_gather(add_files(folder, write_own_files)):
        checksums |= of_rank
    return checksums


def save_model(folder: Location, state: TrainingState, ranks: Ranks) -> None:
    """Writes the policy as a Hugging Face folder. With LoRA it is merged, and `adapter/` has the adapter."""
    with folder.receiving() as local:
        if state.spec.lora.rank:
            write_merged(local, state.module, state.spec, state.config.model, ranks)
        else:
            write_model(local, state.module, state.spec, ranks)
    ranks.all_gather(None)  # Waits until every rank has added its files.


def find_damage(checkpoint: Checkpoint, ranks: Ranks) -> str | None:
    """Says what is wrong with a checkpoint, or returns None. Each rank verifies its share of the files."""
    findings = ranks.all_gather(checkpoint.damage(ranks.rank, ranks.size))
    return next((finding for finding in findings if finding), None)


def newest_intact(checkpoints: Checkpoints, ranks: Ranks) -> Checkpoint | None:
    """`Checkpoints.newest_intact`, with the reading divided among the ranks. Only rank 0 moves damaged ones."""
    findings = {}
    for checkpoint in reversed(ranks.from_rank_zero(checkpoints.all)):
        findings[checkpoint] = find_damage(checkpoint, ranks)
        if findings[checkpoint] is None:
            break
    return ranks.from_rank_zero(checkpoints.newest_intact, lambda checkpoint: findings[checkpoint])


def intact(checkpoints: Checkpoints, step: int, ranks: Ranks) -> Checkpoint:
    """`Checkpoints.intact`, with the reading divided among the ranks."""
    damage = find_damage(ranks.from_rank_zero(checkpoints.of, step), ranks)
    return ranks.from_rank_zero(checkpoints.intact, step, lambda checkpoint: damage)


def restore(checkpoint: Location, state: TrainingState) -> None:
    """Reads this rank's shards of the adapter and the moments, the counts and the random state.

    The weights of a model that is trained in full are not read here: `PolicyModel` loads them from `model/`.
    """
    if state.spec.lora.rank:
        with TensorFiles([checkpoint / "adapter" / adapter.WEIGHTS_FILE]) as files:
            for name, factor in state.parameters.items():
                sharding.read_shard(factor, files.read, name)
    if state.config.train.optimizer != "sgd":
        _read_moments(checkpoint, state)
    _read_counts_and_random_state(checkpoint, state)


def _write_moments(folder: Path, state: TrainingState, rank: int) -> None:
    """Writes this rank's shards of the optimizer's state, under the keys "parameter:moment"."""
    tensors = {}
    for name, parameter in state.parameters.items():
        for moment, tensor in state.optimizer.state.get(parameter, {}).items():
            # What is not sharded, such as Adam's step count, is the same on every rank.
            is_own = tensor.to_local().numel() > 0 if isinstance(tensor, DTensor) else rank == 0
            if is_own:
                tensors[f"{name}:{moment}"] = tensor
    if not tensors:
        return

    writer = dcp.HuggingFaceStorageWriter(str(folder), _file_numbers(tensors), save_distributed=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            # Each file's header says where its shards belong, so the ranks need no common plan. Rank 0 would have to
            # make that from an entry for every shard of every rank.
            dcp.save(tensors, storage_writer=writer, no_dist=True)
    except dcp.CheckpointException as error:  # It is no Exception, so callers would miss a full disk inside it.
        cause, _ = error.failures[0]
        raise cause from None
    # Without a common plan, every rank's files have the same names.
    for number, file in enumerate(sorted(folder.iterdir()), start=1):
        file.rename(folder / f"rank-{rank:05d}-part-{number:05d}.safetensors")


def _file_numbers(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Assigns the tensors to files in order, counting from 1."""
    numbers = {}
    bytes_before = 0
    for key, tensor in tensors.items():
        numbers[key] = 1 + bytes_before // MOMENT_FILE_BYTES
        bytes_before += sharding.local(tensor).nbytes
    return numbers


def _read_moments(checkpoint: Location, state: TrainingState) -> None:
    indices = {name: index for index, name in enumerate(state.parameters)}
    moments: defaultdict[int, dict[str, Tensor]] = defaultdict(dict)
    with TensorFiles(_moment_files(checkpoint)) as files:
        for key in files.names():
            name, _, moment = key.rpartition(":")
            if moment == "step":
                tensor = files.read(key)
            else:
                tensor = torch.empty_like(state.parameters[name])
                sharding.read_shard(tensor, files.read, key)
            moments[indices[name]][moment] = tensor
    # The learning rate and the weight decay stay those of the config, which a branch may change.
    state.optimizer.load_state_dict(state.optimizer.state_dict() | {"state": dict(moments)})


def _moment_files(checkpoint: Location) -> list[Location]:
    format_1_names = fnmatch.filter(checkpoint.names(), "optimizer*.safetensors")
    if format_1_names:
        return [checkpoint / name for name in format_1_names]
    folder = checkpoint / "optimizer"
    return [folder / name for name in fnmatch.filter(folder.names(), "rank-*.safetensors")]


def _write_counts_and_random_state(folder: Path, state: TrainingState) -> None:
    counts = {"updates": state.updates, "skipped_in_a_row": state.skipped_in_a_row}
    (folder / "learner.json").write_text(json.dumps(counts))
    random_states = {"cpu": torch.get_rng_state()}
    if state.spec.device == "cuda":
        random_states["cuda"] = torch.cuda.get_rng_state()
    safetensors.torch.save_file(random_states, folder / "random.safetensors")


def _read_counts_and_random_state(checkpoint: Location, state: TrainingState) -> None:
    with (checkpoint / "learner.json").open() as file:
        counts = json.loads(file.read())
    state.updates = counts["updates"]
    state.skipped_in_a_row = counts["skipped_in_a_row"]
    with TensorFiles([checkpoint / "random.safetensors"]) as files:
        torch.set_rng_state(files.read("cpu"))
        if state.spec.device == "cuda" and "cuda" in files.names():
            torch.cuda.set_rng_state(files.read("cuda"))
