"""The verdict on the bottleneck, and the warnings of known symptoms."""

import asyncio
import json
import re
import time
from types import SimpleNamespace

import pytest

from rlray.buffer.metrics import wait_metrics
from rlray.buffer.writer import RunWriter
from rlray.cli import main
from rlray.data.trajectory import Group
from rlray.engines.transformers import TransformersEngine
from rlray.generator.group_runner import Stopwatch
from rlray.learner.learner import Learner
from rlray.monitor.diagnosis import Symptoms, find_bottleneck
from rlray.weights.object_store import StoreSender
from tests import runs

# Seconds of injected delay: many times what a whole step of the tiny model takes.
SLOW = 0.6


def slow_down(monkeypatch, kind, method, seconds):
    plain = getattr(kind, method)

    def slow(*args):
        time.sleep(seconds)
        return plain(*args)

    monkeypatch.setattr(kind, method, slow)


@pytest.mark.parametrize(
    ("slow", "staleness", "setting"),
    [
        ("environment", 1, "train.max_staleness"),
        ("generation", 1, "generators.batching.max_size"),
        ("learner", 1, "learner.compile"),
        ("reward", 0, "env.reward_workers"),
        ("weight transfer", 0, "lora.rank"),
        ("sending", 0, "lora.rank"),
        ("checkpoints", 2, "faster storage"),
    ],
)
async def test_a_run_that_is_slow_on_purpose_gets_the_right_verdict(
    configure, dataset, games, monkeypatch, capsys, request, slow, staleness, setting
):
    if slow in ("learner", "checkpoints"):
        # These verdicts need a learner that hardly waits for groups, and the pacer starts with none ahead.
        request.getfixturevalue("unpaced")
    env = {"url": games, "reset": {"turns": 1}}
    if slow == "environment":
        env["reset"]["delay"] = 3 * SLOW
    elif slow == "reward":
        env = dataset([{"prompt": "a", "sleep": SLOW}])
    elif slow == "generation":
        slow_down(monkeypatch, TransformersEngine, "_step", SLOW / 2)
    elif slow == "learner":
        slow_down(monkeypatch, Learner, "_update", 3 * SLOW)
    elif slow == "weight transfer":
        slow_down(monkeypatch, TransformersEngine, "_load", 2 * SLOW)
    elif slow == "sending":
        slow_down(monkeypatch, StoreSender, "send", 2 * SLOW)
        slow = "weight transfer"
    elif slow == "checkpoints":  # A slow disk, which holds up the records.
        slow_down(monkeypatch, RunWriter, "record_step", 3 * SLOW)
    config = configure(env=env, train={"steps": 6 if slow == "checkpoints" else 5, "max_staleness": staleness})
    await runs.train(config)

    capsys.readouterr()
    assert main(["status", str(config.output)]) == main(["status", str(config.output), "--json"]) == 0
    *lines, data = capsys.readouterr().out.splitlines()
    assert lines[2].startswith(f"Bottleneck: {slow}. ")
    assert setting in lines[2]
    first, *later = runs.metrics(config)
    mean_step_seconds = (later[-1]["finished"] - first["finished"]) / len(later)
    # A step's wait to publish comes after it has `finished`. The verdict has the last step's, and not the first's.
    first_wait, last_wait = (row["publish_seconds"] + row["save_seconds"] for row in (first, later[-1]))
    seconds = sum(json.loads(data)["bottleneck"]["seconds"].values())
    assert seconds == pytest.approx(mean_step_seconds + (last_wait - first_wait) / len(later), rel=0.05)


def steps(train=0.0, publish=0.0, other=0.0, count=5, device="cuda", staleness=0, **waits):
    """Metrics rows whose steps spend these seconds, after a first that waited long for the generators to start."""
    row = {f"wait_seconds/{name}": waits.get(name, 0.0) for name in ("generation", "environment", "reward", "weights")}
    row |= {"kind": "train", "train_seconds": train, "publish_seconds": publish}
    row |= {"device": device, "staleness_max": staleness, "weight_transport": "full"}
    step_seconds = train + publish + other + sum(waits.values())
    rows = [{"kind": "train", "elapsed": 500, "staleness_max": 0}]
    for index in range(1, count):
        rows.append(row | {"elapsed": 500 + step_seconds * index})
    return rows


@pytest.mark.parametrize(
    ("rows", "staleness", "name"),
    [
        (steps(train=5, generation=4), 0, "learner"),
        (steps(train=5, generation=4), 2, "generation"),  # It takes all 9 s, so a faster learner would only wait.
        (steps(train=5, generation=0.3), 2, "learner"),
        (steps(train=2, publish=1.5, weights=1.5), 0, "weight transfer"),
        (steps(train=2, publish=3), 2, "weight transfer"),
        (steps(train=2, other=3), 2, "checkpoints"),
        (steps(train=1, generation=2, environment=3), 2, "environment"),
    ],
)
def test_the_slower_side_sets_the_pace(rows, staleness, name):
    assert find_bottleneck(rows, staleness).name == name


def test_a_synchronous_run_is_told_of_overlap_and_a_short_one_gets_no_verdict():
    assert "max_staleness" in find_bottleneck(steps(train=5, generation=4), 0).remedy
    assert "max_staleness" not in find_bottleneck(steps(train=5, generation=0.1), 0).remedy
    assert find_bottleneck(steps(train=5, count=3), 0) is None


@pytest.mark.parametrize("slow", ["train", "generation", "publish"])
def test_on_a_cpu_the_advice_adds_no_actors_and_no_overlap(slow):
    seconds = {"train": 2, "generation": 2} | {slow: 9}
    needs_gpus = re.compile("learner.workers|generators.count|weights.transport")
    assert needs_gpus.search(find_bottleneck(steps(**seconds), 0).remedy)
    on_cpu = find_bottleneck(steps(device="cpu", **seconds), 0).remedy
    assert not needs_gpus.search(on_cpu)
    assert "max_staleness" not in on_cpu


def test_more_staleness_is_advised_only_once_the_bound_is_in_use():
    assert "max_staleness" in find_bottleneck(steps(train=1, environment=5, staleness=2), 2).remedy
    assert "max_staleness" not in find_bottleneck(steps(train=1, environment=5, staleness=1), 2).remedy


def test_a_wait_is_attributed_to_the_group_that_ended_it():
    quick = [Group("t", id, [], finished=10, seconds={"generation": 10}) for id in range(31)]
    slow = Group("t", 31, [], finished=100, seconds={"generation": 10, "environment": 90})
    assert wait_metrics(100, [slow, *quick], send_seconds=0)["wait_seconds/environment"] == 90


async def test_the_time_of_overlapping_engine_calls_is_counted_once(monkeypatch):
    clock = SimpleNamespace(now=0)
    answers = [asyncio.Event(), asyncio.Event()]
    monkeypatch.setattr("rlray.generator.group_runner.time", SimpleNamespace(monotonic=lambda: clock.now))

    class Waiting:
        async def generate(self, prompt, sampling, seed):
            await answers[seed].wait()

    watch = Stopwatch(Waiting())
    clock.now = 1
    calls = [asyncio.create_task(watch.generate([], None, seed)) for seed in (0, 1)]
    await asyncio.sleep(0)
    for answered_at, answer, call in zip((3, 5), answers, calls, strict=True):
        clock.now = answered_at
        answer.set()
        await call
    clock.now = 7
    watch.lap()
    assert watch.seconds == {"generation": 4, "environment": 3}


HEALTHY = {"flat_share": 0.5, "truncated_share": 0.1, "entropy": 1.0}
HEALTHY |= {"logprob_gap": 0.01, "fresh_logprob_gap": 0.01}


def rows_of(*phases):
    """Each phase is a number of steps, and how their metrics differ from healthy ones."""
    rows = []
    for count, changes in phases:
        for _ in range(count):
            rows.append({"kind": "train", "step": len(rows) + 1} | HEALTHY | changes)
    return rows


@pytest.mark.parametrize(
    ("changes", "symptom"),
    [
        ({"flat_share": 1, "entropy": None, "logprob_gap": None}, "flat"),
        ({"truncated_share": 0.8}, "truncated"),
        ({"entropy": 0.02}, "entropy"),
        ({"logprob_gap": 0.2, "fresh_logprob_gap": 0.2}, "gap"),
        ({"logprob_gap": 0.8}, "drift"),
    ],
)
def test_a_lasting_symptom_is_warned_of_once_and_a_passing_one_never(caplog, changes, symptom):
    symptoms = Symptoms([])
    for row in rows_of((8, {}), (2, changes), (8, {}), (20, changes)):
        symptoms.show(row)
        assert row["step"] > 20 or not caplog.records
    assert list(symptoms.present()) == [symptom]
    assert caplog.messages == [symptoms.present()[symptom]]
    symptoms.show({"kind": "train", "step": 18} | HEALTHY)  # Rolled back.
    assert symptoms.present() == {}


def test_a_large_gap_is_called_drift_only_where_fresh_episodes_show_that():
    for fresh_gap, expected in ((0.01, "no fault of the weight updates"), (None, "tell drift from a mismatch")):
        rows = rows_of((8, {"logprob_gap": 0.8, "fresh_logprob_gap": fresh_gap}))
        assert expected in Symptoms(rows).present()["drift"]


def test_a_gap_from_staleness_a_tiny_gap_and_an_always_low_entropy_are_no_symptoms():
    assert Symptoms(rows_of((8, {}), (20, {"logprob_gap": 0.2}))).present() == {}
    assert Symptoms(rows_of((8, {"fresh_logprob_gap": 1e-6}), (20, {"fresh_logprob_gap": 1e-4}))).present() == {}
    assert Symptoms(rows_of((20, {"entropy": 0.01}))).present() == {}
