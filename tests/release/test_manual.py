"""Everything that the first release's manual names still works."""

import json
import re
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

import rlray
from rlray import cli
from rlray.monitor.gauges import DESCRIPTIONS
from tests import runs
from tests.release import user_program
from tests.release.stored import read_interface

RELEASE = read_interface()


def assert_contains(actual, expected, key="config"):
    """Every key of `expected` has the same value in `actual`, which may have more keys at any depth."""
    if isinstance(expected, dict):
        for name, value in expected.items():
            assert name in actual, f"{key}.{name} is gone"
            assert_contains(actual[name], value, f"{key}.{name}")
    elif isinstance(expected, list):
        for index, (item, expected_item) in enumerate(zip(actual, expected, strict=True)):
            assert_contains(item, expected_item, f"{key}[{index}]")
    else:
        assert actual == expected, key


def test_the_package_exports_every_released_name():
    assert set(RELEASE["names"]) <= set(rlray.__all__)
    assert all(hasattr(rlray, name) for name in RELEASE["names"])


def test_conversations_and_configs_work_as_the_manual_says():
    user_program.use_conversations()
    user_program.use_configs()


@pytest.mark.parametrize("example", RELEASE["settings"].values(), ids=RELEASE["settings"])
def test_every_released_setting_keeps_its_default(example):
    settings = rlray.Config(**example["given"]).model_dump(mode="json")
    # Two defaults are now `auto`. The transport is still the object store, unless every actor has whole GPUs.
    assert settings["weights"]["transport"] == "auto"
    settings["weights"]["transport"] = "object_store"
    # The loss is another for new runs. A stored run keeps its own, as test_stored_runs.py shows.
    assert settings["loss"]["type"] == "auto"
    settings["loss"] |= {"type": "grpo", "objective": "clipped"}
    assert_contains(settings, example["resolved"])


@pytest.mark.parametrize("example", RELEASE["settings"].values(), ids=RELEASE["settings"])
def test_every_released_setting_is_accepted(example):
    config = rlray.Config(**example["resolved"])
    assert_contains(config.model_dump(mode="json"), example["resolved"])


@pytest.mark.parametrize("preset", RELEASE["presets"])
def test_a_preset_sets_what_it_did(preset):
    config = rlray.Config(model="m", output="o", env={"url": "http://127.0.0.1"}, loss={"type": preset})
    assert_contains(config.to_dict()["loss"], RELEASE["presets"][preset])


@pytest.mark.parametrize("command", RELEASE["commands"])
def test_a_command_keeps_its_flags(command, capsys):
    with pytest.raises(SystemExit) as ended:
        cli.main([command, "--help"])
    assert ended.value.code == 0
    flags = re.findall(r"(?<![\w-])--?[a-z][\w-]*", capsys.readouterr().out)
    assert set(RELEASE["commands"][command]) <= set(flags)


@pytest.mark.parametrize("recipe", RELEASE["recipes"])
def test_a_recipe_loads_by_its_name(recipe):
    assert rlray.load_config(recipe).model


def test_prometheus_keeps_its_metric_names():
    assert set(RELEASE["gauges"]) <= set(DESCRIPTIONS)


async def test_a_users_code_trains_and_the_run_has_the_released_metrics_and_columns(project, games, tmp_path):
    config = user_program.make_config(project / "base", tmp_path, games)
    assert await runs.train(config)

    # An assertion that fails in an environment or a reward shows as a failed attempt.
    for row in runs.metrics(config):
        assert (row["set_aside"], row["episode_failures"], row["reward_failures"]) == (0, 0, 0)
        assert row["grad_norm"] > 0
    assert [row["failed"] for row in runs.metrics(config, "eval")] == [0, 0]
    for kind, names in RELEASE["metrics"].items():
        assert set(names) <= set().union(*runs.metrics(config, kind))

    schema = pq.read_schema(config.output / "trajectories" / "step-000001.parquet")
    assert schema.metadata[b"rlray.trajectories.version"] == b"1"
    assert_contains({field.name: str(field.type) for field in schema}, RELEASE["columns"], "trajectories")
    episodes = runs.episodes(config)
    assert {episode["status"] for episode in episodes} == {"trained", "unscored"}
    assert {episode["advantage"] for episode in episodes} == {1.0, -1.0, None}
    assert any("length" in json.loads(episode["extras"]) for episode in episodes)


@pytest.mark.slow
def test_a_users_program_trains_and_evaluates_on_ray(project, games, tmp_path):
    command = [sys.executable, user_program.__file__, project / "base", tmp_path, games]
    result = subprocess.run(command, capture_output=True, text=True, timeout=800)
    assert result.returncode == 0, result.stdout + result.stderr
