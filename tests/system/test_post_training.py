"""Demonstrations, teachers and curricula on real Ray."""

import json
import signal

import pytest

import rlray
from tests import runs
from tests.runs import episodes, metrics
from tests.teachers.plain import assert_taught_by


@pytest.fixture
def demonstrations():
    rows = [{"prompt": f"After {number}?", "completion": f"It is {number + 1}."} for number in range(12)]
    return {"type": "demonstrations", "rows": rows, "holdout": 0.25}


def test_demonstrations_train_on_two_ranks_without_a_generator(start, configure, demonstrations):
    settings = {"env": demonstrations, "eval": {"tasks": 3}, "train": {"group_size": 1, "groups_per_step": 3}}
    config = configure(**settings, learner={"workers": 2})
    run = start(config)
    roles = set()
    run.until(lambda: roles.update(actor["role"] for actor in run.status()["actors"]) or run.ended())
    run.finish()
    assert roles == {"buffer", "learner", "reader"}
    runs.assert_accounted(config)
    first, last = metrics(config, "eval")
    assert (first["tasks"], last["step"]) == (3, 4) and last["loss"] < first["loss"]
    assert "loss" in (config.output / "report.html").read_text()


@pytest.mark.slow
def test_two_ranks_give_the_held_out_loss_and_the_weights_of_one(cluster, configure, demonstrations, tmp_path):
    settings = {"env": demonstrations | {"reward": lambda completions, **_: [1.0] * len(completions)}}
    settings |= {"eval": {"tasks": 3}, "train": {"group_size": 1, "optimizer": "sgd", "lr": 0.1}}
    configs = [configure(**settings, learner={"workers": count}, output=tmp_path / str(count)) for count in (1, 2)]
    assert runs.weight_distance(*map(rlray.train, configs)) < 1e-5
    for alone, sharded in zip(*(metrics(config, "eval") for config in configs), strict=True):
        assert sharded["loss"] == pytest.approx(alone["loss"], abs=1e-5)
        assert sharded["reward"] == 1


@pytest.mark.slow
def test_a_killed_teacher_and_a_killed_buffer_in_a_curriculum_run_lose_and_repeat_nothing(
    start, configure, dataset, untied, tmp_path
):
    gate = tmp_path / "gate"
    gate.touch()
    (tmp_path / "sampler.py").write_text(COUNTING_SAMPLER)
    config = configure(
        env=dataset([{"prompt": f"question {number}", "gate": str(gate)} for number in range(7)]),
        loss={"teacher_kl": 0.1},
        teacher={"model": untied},
        curriculum={"type": f"{tmp_path}/sampler.py:Counting"},
        train={"steps": 24},
        learner={"workers": 2},
        checkpoint={"every": 3},
        recovery={"heartbeat_timeout": 15},
    )
    run = start(config)
    run.advance(2)
    for role, number in [("teacher", signal.SIGKILL), ("buffer", signal.SIGKILL), ("teacher", signal.SIGSTOP)]:
        run.signal(role, number)
        run.advance(4)
    assert [actor["name"] for actor in run.actors("teacher")] == ["teacher-2"]
    gate.unlink()
    run.finish()
    assert run.status()["restarts"] == 3
    runs.assert_accounted(config)
    assert_taught_by(untied, episodes(config))

    trained = {row["group_id"]: int(row["task_id"]) for row in episodes(config)}
    state = json.loads((config.output / "checkpoints/step-000024/curriculum.json").read_text())["samplers"][""]
    assert (state["draws"], state["observed"]) == (len(trained), sorted(trained.values()))


COUNTING_SAMPLER = """
from rlray.tasks.difficulty import DifficultySampler


class Counting(DifficultySampler):
    observed = ()

    def observe(self, index, rewards):
        self.observed = sorted([*self.observed, index])
        super().observe(index, rewards)

    def state_dict(self):
        return super().state_dict() | {"observed": list(self.observed)}

    def load_state_dict(self, state):
        self.observed = state["observed"]
        super().load_state_dict(state)
"""
