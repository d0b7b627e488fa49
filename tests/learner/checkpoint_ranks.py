"""Runs the jobs of test_checkpoint.py on real ranks over gloo: `python -m ... FOLDER`.

The ranks are forked from this process, so that torch is imported only once.
"""

import contextlib
import itertools
import multiprocessing
import pickle
import sys
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rlray import Config
from rlray.config import with_settings
from rlray.learner import checkpoint as checkpoint_module
from rlray.learner import optimizer
from rlray.learner.learner import Learner
from rlray.learner.ranks import Ranks
from rlray.models import adapter
from rlray.models.spec import ModelSpec
from rlray.store.disk import Disk
from rlray.store.remote import Remote
from rlray.store.run_folder import RunFolder
from tests.groups import make_group

CONFIG = Config(model="m", output="o", env={"url": "http://127.0.0.1"}, train={"lr": 1e-3})
PROBE = [5, 6, 7, 8]


@dataclass
class Job:
    """Starts a learner, trains it, saves it as the checkpoint of step 1 in the run `output`, and trains on."""

    ranks: int
    spec: ModelSpec
    output: Path | str
    resume_from: Path | str | None = None
    """A run, whose newest intact checkpoint is loaded."""
    steps: int = 0
    steps_after_saving: int = 0
    save_model: bool = False
    offload: str = "none"


@dataclass
class Outcome:
    """What one rank saw of a job. The weights are full tensors by name."""

    bytes_verified: int = 0
    bytes_loaded: int = 0
    bytes_gathered: int = 0
    first_weights: dict = field(default_factory=dict)
    first_probe: list = field(default_factory=list)
    last_weights: dict = field(default_factory=dict)
    last_probe: list = field(default_factory=list)


class CountedFile:
    def __init__(self, file, counts):
        self._file = file
        self._counts = counts
        self.size = file.size

    def read_at(self, count, offset):
        data = self._file.read_at(count, offset)
        self._counts.append(len(data))
        return data


@contextlib.contextmanager
def counting_reads():
    """Yields a list that gets the size of every read through `Location.open`."""
    counts = []

    def counted(open_file):
        @contextlib.contextmanager
        def open_counted(location):
            with open_file(location) as file:
                yield CountedFile(file, counts)

        return open_counted

    with patch.object(Disk, "open", counted(Disk.open)), patch.object(Remote, "open", counted(Remote.open)):
        yield counts


class GatherCounter(TorchDispatchMode):
    """Adds up the bytes of floats that this rank receives through any kind of gather."""

    bytes = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if DTensor in types:
            return NotImplemented  # DTensor then calls the operators on its shards, which come through here.
        result = operator(*arguments, **(options or {}))
        if "c10d" in operator.namespace and "gather" in operator.__name__:
            outputs = result if "functional" in operator.namespace else arguments[0]
            self.bytes += sum(tensor.nbytes for tensor in tree_leaves(outputs) if tensor.is_floating_point())
        return result


def weights_of(learner):
    return {name: tensor.clone() for bucket in learner.weights().buckets() for name, tensor in bucket.tensors()}


def train(learner, steps):
    for _ in range(steps):
        groups = [make_group(id, [0, 0], turns=1, prompt=4) for id in range(3)]
        learner.step(groups, [[1.0, -1.0]] * 3, 1)


def run_job(job, ranks):
    outcome = Outcome()
    source = None
    if job.resume_from:
        with counting_reads() as counts:
            source = checkpoint_module.newest_intact(RunFolder(job.resume_from).checkpoints, ranks).location
        outcome.bytes_verified = sum(counts)
    with counting_reads() as counts:
        learner = Learner(with_settings(CONFIG, {"learner.offload": job.offload}), job.spec, source, ranks)
    outcome.bytes_loaded = sum(counts)
    outcome.first_weights = weights_of(learner)
    outcome.first_probe = learner.score(PROBE)

    train(learner, job.steps)
    output = RunFolder(job.output)
    with GatherCounter() as gathered:
        if ranks.rank == 0:
            output.checkpoints.write(
                1, False, lambda draft: learner.stage_checkpoint().add_to_checkpoint(ranks.broadcast(draft))
            )
        else:
            learner.stage_checkpoint().add_to_checkpoint(ranks.broadcast())
    outcome.bytes_gathered = gathered.bytes
    if job.save_model:
        learner.stage_model().write(output.model)

    train(learner, job.steps_after_saving)
    outcome.last_weights = weights_of(learner)
    outcome.last_probe = learner.score(PROBE)
    return outcome


def run_rank(folder, rank, size, jobs):
    ranks = Ranks.join(rank, size, "127.0.0.1", str(folder / f"rendezvous-{size}"), 300)
    # A rank then writes several files, and an offloaded moment has several pieces.
    with patch.object(checkpoint_module, "MOMENT_FILE_BYTES", 500_000), patch.object(optimizer, "PIECE_WEIGHTS", 4096):
        for name, job in jobs:
            outcomes = ranks.all_gather(run_job(job, ranks))
            if rank == 0:
                (folder / f"outcomes of {name}").write_bytes(pickle.dumps(outcomes))


def main(folder):
    torch.set_num_threads(1)
    jobs = pickle.loads((folder / "jobs").read_bytes())
    for job in jobs.values():  # Imports the model's code and PEFT once, and not again in each rank.
        skeleton = job.spec.skeleton(torch.float32)
        if job.spec.lora.rank:
            adapter.attach(skeleton, job.spec)
    context = multiprocessing.get_context("fork")
    for size, grouped in itertools.groupby(jobs.items(), key=lambda item: item[1].ranks):
        own_jobs = list(grouped)
        running = [context.Process(target=run_rank, args=(folder, rank, size, own_jobs)) for rank in range(size)]
        for process in running:
            process.start()
        for process in running:
            process.join()  # If one rank fails, the others lose their connection to it and fail too.
        assert [process.exitcode for process in running] == [0] * size


if __name__ == "__main__":
    # Pickle needs the classes under this module's own name.
    from tests.learner import checkpoint_ranks

    checkpoint_ranks.main(Path(sys.argv[1]))
