"""Publishing, recording and saving beside the next step, in complete runs. Gates and crashes are injected faults."""

import asyncio
import itertools
import threading

import pytest

from rlray.buffer.service import BufferService
from rlray.buffer.writer import RunWriter
from rlray.learner import checkpoint
from rlray.learner.learner import Learner
from rlray.store.checkpoints import Checkpoints
from rlray.store.run_folder import RunFolder
from rlray.weights.object_store import StoreSender
from tests import runs
from tests.runs import Crash, metrics


def before_call(monkeypatch, owner, name, number, action):
    """Runs `action` before the function's call of that number, counted from 1."""
    plain = getattr(owner, name)
    calls = itertools.count(1)

    def hooked(*arguments, **options):
        if next(calls) == number:
            action()
        return plain(*arguments, **options)

    monkeypatch.setattr(owner, name, hooked)


def after_update(monkeypatch, count):
    """Returns an event that is set once the learner has made that many updates."""
    updated = threading.Event()
    plain = Learner._update

    def update(self, *arguments):
        norm = plain(self, *arguments)
        if self.updates == count:
            updated.set()
        return norm

    monkeypatch.setattr(Learner, "_update", update)
    return updated


def wait(event):
    assert event.wait(60), "the learner did not go on"


async def test_a_version_is_sent_as_it_was_staged_while_the_next_step_changes_the_weights(
    configure, monkeypatch, unpaced
):
    config = configure(checkpoint={"snapshot_every": 1})
    second_update = after_update(monkeypatch, 2)
    before_call(monkeypatch, StoreSender, "send", 2, lambda: wait(second_update))  # The first call sends version 0.
    assert await runs.train(config)
    runs.assert_accounted(config, rows=8)
    runs.assert_exact(config)


async def test_a_checkpoint_holds_its_own_step_though_later_ones_are_trained_while_it_is_written(
    configure, monkeypatch, tmp_path
):
    train = {"steps": 5, "max_staleness": 0}
    trunk = configure(train=train, checkpoint={"every": 2, "keep": 9})
    fourth_update = after_update(monkeypatch, 4)
    before_call(monkeypatch, checkpoint, "add_files", 1, lambda: wait(fourth_update))
    await runs.train(trunk)
    twin = configure(output=tmp_path / "twin", init_from=f"{trunk.output}@2", train=train)
    await runs.train(twin)
    assert runs.weight_distance(twin.output / "model", trunk.output / "model") < 1e-5


async def test_a_checkpoint_does_not_count_before_its_step_is_recorded(configure, monkeypatch):
    config = configure(train={"steps": 1}, checkpoint={"every": 1})
    files_written = threading.Event()
    before_call(monkeypatch, checkpoint, "_write_moments", 1, files_written.set)
    seen = []

    def look():
        wait(files_written)
        threading.Event().wait(0.5)
        seen.append(RunFolder(config.output).checkpoints.steps())

    before_call(monkeypatch, StoreSender, "send", 2, look)
    await runs.train(config)
    assert seen == [[]]
    assert RunFolder(config.output).checkpoints.steps() == [1]


def crash():
    raise Crash


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (Learner, "stage_weights"),
        (StoreSender, "send"),
        (RunWriter, "record_step"),
        (checkpoint, "_write_moments"),
        (RunWriter, "save_state"),
        (Checkpoints, "remove"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_failure_in_any_background_job_ends_the_run_and_a_resume_loses_and_repeats_nothing(
    configure, dataset, monkeypatch, owner, name
):
    config = configure(
        env=dataset(10, holdout=0.2),
        train={"steps": 6},
        eval={"tasks": 1, "every": 2},
        checkpoint={"every": 1, "keep": 1, "keep_best": False, "snapshot_every": 1},
    )
    before_call(monkeypatch, owner, name, 3, crash)
    with pytest.raises(Crash):
        await runs.train(config)
    assert await runs.train(config)
    runs.assert_accounted(config)
    runs.assert_exact(config)
    assert sorted(row["step"] for row in metrics(config, "eval")) == [0, 2, 4, 6]


async def test_a_save_that_never_ends_does_not_hide_the_failure_that_ends_the_run(configure, monkeypatch):
    config = configure(checkpoint={"every": 1}, recovery={"stop_timeout": 0.2})
    released = threading.Event()
    before_call(monkeypatch, checkpoint, "add_files", 1, lambda: (released.wait(600), crash()))
    before_call(monkeypatch, Learner, "_update", 2, crash)
    try:
        with pytest.raises(Crash):
            await asyncio.wait_for(runs.train(config), 120)
    finally:
        released.set()


async def test_a_step_is_trained_before_its_slowest_group_ends_and_a_stop_gives_it_up(
    configure, dataset, monkeypatch, tmp_path
):
    train = {"steps": 2, "max_staleness": 0}
    unbroken = configure(output=tmp_path / "unbroken", train=train)
    await runs.train(unbroken)

    config = configure(train=train)
    loops = []
    plain_heartbeat = BufferService.heartbeat
    plain_accumulate = Learner.accumulate

    async def lose_the_last_group(self, heartbeat, results):
        kept = {lease_id: result for lease_id, result in results.items() if result.group_id != 3}
        await asyncio.sleep(0.01)
        return await plain_heartbeat(self, heartbeat, kept)

    def stop_in_step_2(self, groups, advantages, step, tokens):
        plain_accumulate(self, groups, advantages, step, tokens)
        if step == 2:
            loops[0].stop()

    with monkeypatch.context() as patch:
        patch.setattr(BufferService, "heartbeat", lose_the_last_group)
        patch.setattr(Learner, "accumulate", stop_in_step_2)
        assert not await runs.train(config, started=loops.append)
    assert RunFolder(config.output).checkpoints.steps() == [1]
    assert await runs.train(config)
    runs.assert_accounted(config)
    assert runs.weight_distance(config.output / "model", unbroken.output / "model") < 1e-5
