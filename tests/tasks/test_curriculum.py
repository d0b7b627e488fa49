"""Samplers that choose the next task, and schedules of a mix's weights."""

import json
import random
from collections import Counter

import pytest

from rlray import RunError, UserError
from rlray.envs.tasks import RunTasks
from rlray.store.run_folder import RunFolder
from rlray.tasks.curriculum import Curriculum
from rlray.tasks.difficulty import DifficultySampler
from tests import runs


def run_draws(sampler, pass_rate, count, rng):
    drawn = []
    for _ in range(count // 8):
        batch = [sampler.draw() for _ in range(8)]
        for index in batch:
            sampler.observe(index, [float(rng.random() < pass_rate(index)) for _ in range(8)])
        drawn += batch
    return drawn


def mostly_flat(index):
    return [0, 0, 1, 1, 0.5][index % 5]


def test_most_draws_go_to_tasks_that_are_not_flat_and_the_others_are_revisited():
    sampler = DifficultySampler(500, 0)
    drawn = run_draws(sampler, mostly_flat, 8000, random.Random(0))
    assert sum(mostly_flat(index) == 0.5 for index in drawn[:1000]) > 550
    assert min(Counter(drawn).values()) >= 2
    metrics = sampler.metrics()
    assert [metrics[kind] for kind in ("hard", "solved", "learning", "untried")] == pytest.approx(
        [200, 200, 100, 0], abs=3
    )


def test_tasks_move_as_the_model_learns():
    sampler = DifficultySampler(40, 0)
    for rate, kind in [(0, "hard"), (0.5, "learning"), (1, "solved")]:
        run_draws(sampler, lambda index, rate=rate: rate, 1600, random.Random(0))
        assert sampler.metrics()[kind] >= 39
    assert sampler.metrics()["became_solved"] >= 40


def test_a_restored_sampler_draws_as_the_first_would_and_a_million_tasks_cost_only_those_tried():
    sampler = DifficultySampler(10**6, 0)
    run_draws(sampler, mostly_flat, 800, random.Random(0))
    sampler.draw()
    state = json.dumps(sampler.state_dict())
    restored = DifficultySampler(10**6, 0)
    restored.load_state_dict(json.loads(state))
    assert len(state) < 5000
    assert run_draws(restored, mostly_flat, 400, random.Random(1)) == run_draws(
        sampler, mostly_flat, 400, random.Random(1)
    )


class InTurn:
    """Draws the tasks in order, and remembers what it has observed."""

    def __init__(self, task_count, seed, offset=0):
        self.task_count = task_count
        self.offset = offset
        self.state = {"draws": 0, "observed": []}

    def draw(self):
        self.state["draws"] += 1
        return (self.state["draws"] - 1) % self.task_count + self.offset

    def observe(self, index, rewards):
        self.state["observed"].append([index, len(rewards)])

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


async def test_through_crashes_every_draw_is_trained_and_observed_exactly_once(configure, unpaced):
    config = configure(curriculum={"type": InTurn}, train={"steps": 7}, checkpoint={"every": 2})
    await runs.crash(config, 3)
    await runs.crash(config, 6)
    assert await runs.train(config)
    runs.assert_accounted(config)
    assert {(row["group_id"], row["task_id"]) for row in runs.episodes(config)} == {(i, str(i % 8)) for i in range(14)}
    state = json.loads((config.output / "checkpoints/step-000007/curriculum.json").read_text())
    assert state["samplers"][""] == {"draws": 14, "observed": [[i % 8, 4] for i in range(14)]}
    assert state["draws"] == []


async def test_a_mix_has_a_sampler_for_each_environment_and_follows_its_schedule(configure, dataset):
    env = {"mix": {name: dataset(9, f"{name}.jsonl") for name in "ab"}, "weights": {"b": 0.001}}
    curriculum = {"type": "difficulty", "weights": {2: {"a": 0}, 3: {}}}
    for steps in (1, 5):
        config = configure(env=env, curriculum=curriculum, train={"steps": steps})
        assert await runs.train(config)
    tasks = [task for _, task in sorted({(row["group_id"], row["task_id"]) for row in runs.episodes(config)})]
    assert "".join(task[0] for task in tasks) == "aaaa" + "bb" + "abab"
    last = runs.metrics(config)[-1]
    assert sum(last[f"curriculum/a/{kind}"] for kind in ("learning", "solved", "hard", "untried")) == 9
    with pytest.raises(UserError, match=r"curriculum\.type: 'difficulty' -> 'uniform'"):
        RunFolder(config.output).check(configure(env=env, train={"steps": 5}))


def test_a_wrong_sampler_is_named(configure):
    def curriculum(**settings):
        config = configure(**settings)
        tasks = RunTasks(config).training
        return Curriculum(config, tasks).task_for(0, tasks.task_at(0))

    with pytest.raises(UserError, match="no environment has a path"):
        curriculum(curriculum={"type": "difficulty"}, env={"url": "http://127.0.0.1:1"})
    with pytest.raises(UserError, match=r"making difficulty failed.*explore should be above 0"):
        curriculum(curriculum={"type": "difficulty", "options": {"explore": 2}})
    with pytest.raises(RunError, match="draw returned -1"):
        curriculum(curriculum={"type": InTurn, "options": {"offset": -1}})
