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
from rlray.data.chunks import split_by_size
from rlray.errors import UserError
from rlray.learner import sharding
from rlray.learner.model_writer import Write, stage_adapter, stage_full_model, stage_merged
from rlray.learner.optimizer import AdamW
from rlray.learner.ranks import Ranks
from rlray.learner.tensor_files import TensorFiles
from rlray.models.hub import ADAPTER_WEIGHTS
from rlray.models.spec import ModelSpec
from rlray.models.wrappers import text_name
from rlray.store.checkpoints import Checkpoint, Checkpoints, Checksums, add_files
from rlray.store.location import Location
from rlray.watchdog import note_progress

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
            targets = []
            for name, factor in state.parameters.items():
                if text_name(name) not in stored_names:
                    raise UserError(f"The adapter in {checkpoint} lacks {name}. Resume with the run's lora settings.")
                stored_name = stored_names[text_name(name)]
                targets.append(sharding.Target(stored_name, sharding.local(factor.detach()), sharding.own_rows(factor)))
            sharding.fill(targets, files.read)
    if isinstance(state.optimizer, AdamW):
        _read_moments(checkpoint, state.parameters, state.optimizer)
    _read_counts_and_random_state(checkpoint, state)


@torch.no_grad()
def _copy_moments(state: TrainingState, rank: int) -> dict[str, Tensor]:
    """Copies this rank's shards of the optimizer's state to host memory, under the keys "parameter:moment"."""
    tensors = {}
    for name, parameter in state.parameters.items():
        for moment, tensor in state.optimizer.state.get(parameter, {}).items():
            own = sharding.local(tensor)
            is_sharded = isinstance(parameter, DTensor) and moment != "step"
            # What is not sharded is the same on every rank.
            is_own = own.numel() > 0 if is_sharded else rank == 0
            if is_own:
                # An offloaded moment is a plain tensor, and the writer has to know which rows it is.
                copy = torch.empty_like(parameter if is_sharded else own, device="cpu")
                sharding.local(copy).copy_(own)
                tensors[f"{name}:{moment}"] = copy
                note_progress()
    return tensors


def _write_moments(folder: Path, tensors: dict[str, Tensor], rank: int) -> None:
    files = split_by_size(tensors, lambda key: sharding.local(tensors[key]).nbytes, MOMENT_FILE_BYTES)
    for number, keys in enumerate(files, start=1):
        _write_shards(folder / f"rank-{rank:05d}-part-{number:05d}.safetensors", {key: tensors[key] for key in keys})
        note_progress()


def _write_shards(file: Path, tensors: dict[str, Tensor]) -> None:
    scratch = file.with_suffix("")  # PyTorch chooses the file's name, which is the same on every rank.
    writer = dcp.HuggingFaceStorageWriter(str(scratch), dict.fromkeys(tensors, 1), save_distributed=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            # Each file's header says where its shards belong, so the ranks need no common plan. Rank 0 would have to
            # make that from an entry for every shard of every rank.
            dcp.save(tensors, storage_writer=writer, no_dist=True)
    except dcp.CheckpointException as error:  # It is no Exception, so callers would miss a full disk inside it.
        cause, _ = error.failures[0]
        raise cause from None
    (written,) = scratch.iterdir()
    written.rename(file)
    scratch.rmdir()


def _read_moments(checkpoint: Location, parameters: Mapping[str, Tensor], optimizer: AdamW) -> None:
    """Reads the moments to where the optimizer keeps them. Its settings stay the config's: a branch may differ."""
    by_text_name = {text_name(name): parameter for name, parameter in parameters.items()}
    with TensorFiles(_moment_files(checkpoint)) as files:
        targets = []
        for key in files.names():
            name, _, moment = key.rpartition(":")
            parameter = by_text_name[text_name(name)]
            rows = None if moment == "step" else sharding.own_rows(parameter)
            targets.append(sharding.Target(key, optimizer.own_state(parameter)[moment], rows))
        sharding.fill(targets, files.read)


def _moment_files(checkpoint: Location) -> list[Location]:
    format_1_names = fnmatch.filter(checkpoint.names(), "optimizer*.safetensors")
    if format_1_names:
        return [checkpoint / name for name in format_1_names]
    folder = checkpoint / "optimizer"
    return [folder / name for name in fnmatch.filter(folder.names(), "rank-*.safetensors")]


def _read_counts_and_random_state(checkpoint: Location, state: TrainingState) -> None:
    with (checkpoint / "learner.json").open() as file:
        counts = json.loads(file.read_at(file.size(), 0))
    state.updates = counts["updates"]
    state.skipped_in_a_row = counts["skipped_in_a_row"]
    with TensorFiles([checkpoint / "random.safetensors"]) as files:
        torch.set_rng_state(files.read("cpu"))
        if state.spec.device == "cuda" and "cuda" in files.names():
            torch.cuda.set_rng_state(files.read("cuda"))
