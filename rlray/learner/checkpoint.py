"""The learner's files in a checkpoint. Every rank calls these functions together, and any number of ranks can resume.

    model/ or adapter/    A Hugging Face folder, or with LoRA one for PEFT.
    optimizer/            Each rank's own shards of the moments, as torch.distributed.checkpoint writes safetensors.
    random.safetensors    Rank 0's random state.
    learner.json          The counts of updates.

Format 1 differs only in the moments, which it has as full tensors in `optimizer*.safetensors`.

Earlier runs may name a multimodal wrapper's tensors as its text-only class does, so names are matched in that form.
Their adapters may have factors for a vision tower, which no gradient ever reached, and which are left out.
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
from rlray.errors import UserError
from rlray.learner import sharding
from rlray.learner.model_writer import Write, stage_adapter, stage_full_model, stage_merged
from rlray.learner.ranks import Ranks
from rlray.learner.tensor_files import TensorFiles
from rlray.models.hub import ADAPTER_WEIGHTS
from rlray.models.spec import ModelSpec
from rlray.models.wrappers import text_name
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


class StagedFiles:
    """One rank's files, held in host memory. Training may go on while a background thread writes them."""

    def __init__(self, write: Write, ranks: Ranks) -> None:
        self._write = write
        self._ranks = ranks.background

    def write(self, folder: Location) -> None:
        """Returns once all ranks have added their files to the folder."""
        with folder.receiving() as local:
            self._write(local)
        self._ranks.all_gather(None)

    def add_to_checkpoint(self, folder: Location) -> Checksums:
        """As `write`, and returns the checksums of all ranks' files."""
        checksums: Checksums = {}
        for of_rank in self._ranks.all_gather(add_files(folder, self._write)):
            checksums |= of_rank
        return checksums


def stage_checkpoint(state: TrainingState, ranks: Ranks) -> StagedFiles:
    """Stages the learner's files of a checkpoint."""
    if state.spec.lora.rank:
        write_weights = stage_adapter(state.module, state.spec, ranks)
    else:
        write_weights = stage_full_model(state.module, state.spec, ranks)
    moments = _copy_moments(state, ranks.rank)
    counts = {"updates": state.updates, "skipped_in_a_row": state.skipped_in_a_row}
    random_states = {"cpu": torch.get_rng_state()}
    if state.spec.device == "cuda":
        random_states["cuda"] = torch.cuda.get_rng_state()

    def write(folder: Path) -> None:
        write_weights(folder / ("adapter" if state.spec.lora.rank else "model"))
        if moments:
            _write_moments(folder / "optimizer", moments, ranks.rank)
        if ranks.rank == 0:
            (folder / "learner.json").write_text(json.dumps(counts))
            safetensors.torch.save_file(random_states, folder / "random.safetensors")

    return StagedFiles(write, ranks)


def stage_model(state: TrainingState, ranks: Ranks) -> StagedFiles:
    """Stages the policy as a Hugging Face folder. With LoRA it is merged, and `adapter/` has the adapter."""
    if state.spec.lora.rank:
        return StagedFiles(stage_merged(state.module, state.spec, ranks), ranks)
    return StagedFiles(stage_full_model(state.module, state.spec, ranks), ranks)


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
        with TensorFiles([checkpoint / "adapter" / ADAPTER_WEIGHTS]) as files:
            stored_names = {text_name(name): name for name in files.names()}
            for name, factor in state.parameters.items():
                if text_name(name) not in stored_names:
                    raise UserError(f"The adapter in {checkpoint} lacks {name}. Resume with the run's lora settings.")
                sharding.read_shard(factor, files.read, stored_names[text_name(name)])
    if state.config.train.optimizer != "sgd":
        _read_moments(checkpoint, state)
    _read_counts_and_random_state(checkpoint, state)


def _copy_moments(state: TrainingState, rank: int) -> dict[str, Tensor]:
    """Copies this rank's shards of the optimizer's state to host memory, under the keys "parameter:moment"."""
    tensors = {}
    for name, parameter in state.parameters.items():
        for moment, tensor in state.optimizer.state.get(parameter, {}).items():
            # What is not sharded, such as Adam's step count, is the same on every rank.
            is_own = tensor.to_local().numel() > 0 if isinstance(tensor, DTensor) else rank == 0
            if is_own:
                tensors[f"{name}:{moment}"] = tensor.to("cpu", copy=True)
    return tensors


def _write_moments(folder: Path, tensors: dict[str, Tensor], rank: int) -> None:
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
    indices = {text_name(name): index for index, name in enumerate(state.parameters)}
    parameters = list(state.parameters.values())
    moments: defaultdict[int, dict[str, Tensor]] = defaultdict(dict)
    with TensorFiles(_moment_files(checkpoint)) as files:
        for key in files.names():
            name, _, moment = key.rpartition(":")
            index = indices[text_name(name)]
            if moment == "step":
                tensor = files.read(key)
            else:
                tensor = torch.empty_like(parameters[index])
                sharding.read_shard(tensor, files.read, key)
            moments[index][moment] = tensor
    # The learning rate and the weight decay stay those of the config, which a branch may change.
    state.optimizer.load_state_dict(state.optimizer.state_dict() | {"state": dict(moments)})


def _moment_files(checkpoint: Location) -> list[Location]:
    format_1_names = fnmatch.filter(checkpoint.names(), "optimizer*.safetensors")
    if format_1_names:
        return [checkpoint / name for name in format_1_names]
    folder = checkpoint / "optimizer"
    return [folder / name for name in fnmatch.filter(folder.names(), "rank-*.safetensors")]


def _read_counts_and_random_state(checkpoint: Location, state: TrainingState) -> None:
    with (checkpoint / "learner.json").open() as file:
        counts = json.loads(file.read())
    state.updates = counts["updates"]
    state.skipped_in_a_row = counts["skipped_in_a_row"]
    with TensorFiles([checkpoint / "random.safetensors"]) as files:
        torch.set_rng_state(files.read("cpu"))
        if state.spec.device == "cuda" and "cuda" in files.names():
            torch.cuda.set_rng_state(files.read("cuda"))
