"""Complete runs of the real parts inside one process, without Ray, and readers for what a run leaves."""

import asyncio
import contextlib
import itertools
import time
from collections import Counter
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest
from safetensors.torch import load_file

from rlray.buffer.buffer import Buffer
from rlray.buffer.service import BufferService
from rlray.buffer.writer import RunWriter
from rlray.envs.tasks import RunTasks
from rlray.generator.build import open_generator
from rlray.learner.loop import LearnerLoop
from rlray.store.run_folder import RunFolder
from rlray.teachers.model import open_model_teacher
from rlray.teachers.server import open_server_teacher
from rlray.weights.object_store import StoreReceiver, StoreSender
from tests.tiny import load_plain, worst_gap

GAMES = Path(__file__).parent / "servers" / "games"
REWARDS = Path(__file__).parent / "rewards" / "functions.py"
_restart_ids = itertools.count(1)


class SameProcess:
    """An object store within one process: a value is its own handle."""

    node = "here"

    def spans_nodes(self):
        return False

    def put(self, bucket):
        return bucket

    async def get(self, handle):
        return handle


class Crash(Exception):
    """An injected fault."""


def crash_after(step, kind="train"):
    def report(row):
        if (row["kind"], row["step"]) == (kind, step):
            raise Crash

    return report


async def crash(config, step, kind="train"):
    """Trains until the row of `step` has been written, with all checkpoints before it complete."""
    with pytest.raises(Crash):
        await train(config, crash_after(step, kind), saving_first=True)


async def _until_crash(generator):
    try:
        await generator.run()
    except* Crash:
        pass


class _SavingFirst(LearnerLoop):
    """Completes each checkpoint before the next step, so that a test knows which ones a later crash leaves."""

    def _save_if_due(self, step):
        super()._save_if_due(step)
        self._saver.wait()


async def train(config, report=lambda row: None, started=lambda loop: None, transport=None, saving_first=False):
    """Returns whether the run is complete. `report` gets each row of metrics, and `started` the learner's loop."""
    config = RunFolder(config.output).continued(config)
    restart_id = next(_restart_ids)
    transport = transport or SameProcess()
    tasks = RunTasks(config)
    ledger = Buffer(config, tasks.training, tasks.sampled_evaluation, restart_id)
    buffer = BufferService(ledger, (), RunWriter(config, report), tasks.held_out_demonstrations)
    loop_class = _SavingFirst if saving_first else LearnerLoop
    loop = loop_class(config, restart_id, buffer, StoreSender(transport, deltas=True))
    try:
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(RunFolder(config.output).driving(config))
            stack.callback(buffer.close)
            teacher = None
            if config.teacher.is_set:
                open_teacher = open_model_teacher if config.teacher.model else open_server_teacher
                teacher = await stack.enter_async_context(open_teacher(config))
            generators = [
                await stack.enter_async_context(
                    open_generator(
                        f"generator-{i}", config, buffer, StoreReceiver(transport, deltas=True), teacher=teacher
                    )
                )
                for i in range(config.generators.count)
            ]
            async with asyncio.TaskGroup() as group:
                generating = [group.create_task(_until_crash(generator)) for generator in generators]
                started(loop)
                complete = await loop.run()
                for task in generating:
                    task.cancel()
    except ExceptionGroup as error:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise error from None
    return complete


def metrics(config, kind="train"):
    return [row for row in RunFolder(config.output).metrics() if row["kind"] == kind]


def episodes(config, status=None):
    return [row for row in pq.read_table(config.output / "trajectories").to_pylist() if status in (None, row["status"])]


def versions(episode):
    return {version for segment in episode["segments"] for version in segment["versions"]} - {-1}


def read_weights(folder):
    tensors = {}
    for file in Path(folder).glob("*.safetensors"):
        tensors |= load_file(file)
    return tensors


def weight_distance(a, b):
    """The largest difference between the weights in two folders."""
    left = read_weights(a)
    right = read_weights(b)
    assert left.keys() == right.keys()
    return max((left[name] - right[name]).abs().max().item() for name in left)


def assert_accounted(config, rows=None):
    """Every step once, every group once and complete, the bound kept, and each row once per finished epoch."""
    steps = config.train.steps
    size = config.train.groups_per_step
    assert [row["step"] for row in metrics(config)] == list(range(1, steps + 1))
    recorded = episodes(config)
    assert {row["status"] for row in recorded} == {"trained"}
    assert Counter(row["group_id"] for row in recorded) == dict.fromkeys(range(steps * size), config.train.group_size)
    for row in recorded:
        assert row["steps"] == [row["step"]] == [row["group_id"] // size + 1]
        assert row["step"] - 1 - config.train.max_staleness <= min(versions(row)) <= max(versions(row)) < row["step"]
    tasks = [task for _, task in sorted({(row["group_id"], row["task_id"]) for row in recorded})]
    for start in range(0, len(tasks) - rows + 1, rows) if rows else ():
        assert sorted(map(int, tasks[start : start + rows])) == list(range(rows))


def assert_exact(config):
    """Every recorded log-prob is a plain forward pass under its version. Needs `checkpoint.snapshot_every: 1`."""
    snapshots = sorted((config.output / "snapshots").iterdir())
    models = [load_plain(folder) for folder in (config.model, *snapshots)]
    assert len(models) == config.train.steps + 1
    for segment in (segment for row in episodes(config) for segment in row["segments"]):
        assert segment["loss_mask"] == [version >= 0 for version in segment["versions"]]
        recorded = (segment["token_ids"], segment["logprobs"], segment["versions"])
        assert worst_gap(models, *recorded, config.sampling.temperature) < 1e-3


def running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_for(condition, timeout=300, pause=0.05):
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if value:
            return value
        assert time.monotonic() < deadline, "the awaited condition did not come true"
        time.sleep(pause)
