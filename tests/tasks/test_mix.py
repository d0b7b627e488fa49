"""Several environments in one run."""

import re
import statistics
from collections import Counter

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from rlray import UserError
from rlray.cli import main
from rlray.cluster.job_context import secret_values
from rlray.cluster.package import Package
from rlray.config import load_config
from rlray.config.resume import changed_meaning
from rlray.envs.tasks import RunTasks
from rlray.tasks.mix import MixedTasks
from rlray.tasks.seeds import SeededTasks
from tests.generator.scripted import own
from tests.runs import GAMES, assert_accounted, crash, episodes, metrics, train

MIX = """
model: a/b
output: run
env:
  mix:
    rows: {path: rows.jsonl, reward: "r.py:score", tools: ["t.py:f", {command: [python, mcp.py]}]}
    game: {url: "http://a", headers: {Key: "${GAME_KEY}"}, render: "show.py:f", parse: "read.py:f"}
    mine: {type: agent, code: "agent.py:run", tools: [{url: "http://b", headers: {Key: "${TOOL_KEY}"}}]}
"""
FILES = {"rows.jsonl", "r.py", "t.py", "mcp.py", "show.py", "read.py", "agent.py", "beside.py"}


@pytest.fixture
def load(tmp_path):
    for name in FILES:
        (tmp_path / name).write_text("import beside")
    (tmp_path / "config.yaml").write_text(MIX)
    return lambda *overrides: load_config(tmp_path / "config.yaml", overrides)


def mixed(**weights):
    return MixedTasks({name: SeededTasks(0) for name in weights}, weights)


def test_the_order_of_a_mix_is_the_one_that_checkpoints_were_saved_with():
    assert "".join(mixed(b=1, a=3, c=0).task_at(index).env for index in range(8)) == "aabaaaba"


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from([0.1, 0.35, 1, 2, 7]), min_size=1, max_size=4), st.sampled_from([0, 3, 10**7]))
def test_any_stretch_of_a_mix_has_the_shares_and_skips_no_task(weights, start):
    weights = dict(zip("abcd", weights, strict=False))
    source = mixed(**weights)
    tasks = [source.task_at(index) for index in range(start, start + 40)]
    for name, weight in weights.items():
        seeds = [task.seed for task in tasks if task.env == name]
        assert abs(len(seeds) - 40 * weight / sum(weights.values())) <= len(weights)
        assert seeds == [seeds[0] + index for index in range(len(seeds))]


async def test_a_mix_trains_resumes_and_has_metrics_for_each_environment(configure, dataset, games):
    mix = {
        "rows": dataset(4, holdout=0.25),
        "game": {"url": games, "reset": {"turns": 1}},
        "mine": own("python", "Count", max_turns=2),
        "unseen": own("gym", "Corridor", max_turns=1),
    }
    config = configure(
        env={"mix": mix, "weights": {"rows": 2, "unseen": 0}},
        train={"steps": 3, "groups_per_step": 4},
        eval={"tasks": 2},
        checkpoint={"every": 1},
    )
    await crash(config, 2)
    await train(config)
    assert_accounted(config)
    recorded = episodes(config)
    counts = Counter(episode["task_id"] for episode in recorded if "rows" in episode["task_id"])
    assert min(counts.values()) == 8
    for row in metrics(config):
        of_step = [episode for episode in recorded if episode["step"] == row["step"]]
        for name, count in {"rows": 8, "game": 4, "mine": 4}.items():
            rewards = [episode["reward"] for episode in of_step if episode["task_id"].startswith(name)]
            assert len(rewards) == count
            assert row[f"reward/{name}"] == pytest.approx(statistics.fmean(rewards))
        assert (row["reward/mine/turns"], row["reward/rows/ascii_share"]) == (2, row["reward/rows"])
    for row in metrics(config, "eval"):
        assert row["tasks"] == 7
        assert {f"reward/{name}" for name in mix} <= row.keys()

    def fingerprint(**weights):
        reordered = configure(env={"mix": dict(reversed(mix.items())), "weights": weights})
        return RunTasks(reordered).training.fingerprint

    assert fingerprint(rows=2, unseen=0) == RunTasks(config).training.fingerprint != fingerprint(unseen=0)


def test_every_file_of_a_mix_is_found_beside_the_config_and_shipped(load, tmp_path, monkeypatch):
    config = load()
    package = Package()
    assert config.env.mix["mine"].code == f"{tmp_path}/agent.py:run"
    monkeypatch.chdir(tmp_path)
    shipped = package.take(config)
    assert {name for name in package.files if not name.startswith("rlray/")} == FILES
    assert str(tmp_path) not in str(shipped.to_dict())
    assert changed_meaning(config.to_dict(), shipped) == []


def test_the_secrets_that_a_mix_names_go_to_the_actors(load, monkeypatch):
    monkeypatch.setenv("GAME_KEY", "a")
    with pytest.raises(UserError, match="TOOL_KEY is not set"):
        secret_values(load())
    monkeypatch.setenv("TOOL_KEY", "b")
    assert secret_values(load()) == {"GAME_KEY": "a", "TOOL_KEY": "b"}


@pytest.mark.parametrize(
    ("override", "refused"),
    [
        ("env.mix.game.url=http://c", False),
        ("env.mix.mine.block_timeout=1", False),
        ("env.mix.mine.tools=[{url: 'http://c'}]", False),
        ("env.mix.mine.tools=[python]", True),
        ("env.mix.mine.options.a=1", True),
        ("env.mix.new={url: 'http://c'}", True),
        ("env.weights.game=2", False),
    ],
)
def test_only_a_change_to_a_fixed_key_stops_the_resume_of_a_mix(load, override, refused):
    assert bool(changed_meaning(load().to_dict(), load(override))) == refused


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env.mix.game.max_turn=1", "env.mix.game.max_turn for env.type openenv. Did you mean env.mix.game.max_turns?"),
        ("env.mix.game.weight=2", "Did you mean env.weights.game?"),
        ("env.mix.game.max_turns=0", "env.mix.game.max_turns: Input should be greater"),
        (
            "env.mix.game={mix: {}}",
            "env.mix.game: Its type should be dataset, openenv, python, gym",
        ),
        ("env.weights.gaem=1", "weights names gaem, and the mix has only rows, game, mine"),
        ("env.weights={rows: 0, game: 0, mine: 0}", "nothing to train on"),
        ("env.mix.mine.code=agent.py", "write file.py:name"),
        ("env.mix.mine.holdout=0.1", "holdout needs a path"),
        ("env.mix.mine.think_again_below=1", "an agent writes its own turns"),
    ],
)
def test_a_mistake_in_a_mix_is_refused_with_its_cause(load, override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(override)


def test_check_shows_each_first_prompt_and_compares_resets(configure, dataset, tmp_path, capsys):
    mix = {
        "rows": dataset(),
        "game": {"server": str(GAMES)},
        "fair": own("gym", "Corridor"),
        "lucky": own("python", "Count", options={"lucky": True}),
        "same": own("agent", "asking"),
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(configure(env={"mix": mix}).to_dict()))
    assert main(["check", str(tmp_path / "config.yaml")]) == 0
    out, errors = capsys.readouterr()
    assert set(re.findall(r"first prompt of (\w+)", out)) == mix.keys()
    assert "Say 0" in out
    assert dict(re.findall(r"env.mix.(\w+): .*(different first prompts|one task repeated)", errors)) == {
        "lucky": "different first prompts",
        "same": "one task repeated",
    }
