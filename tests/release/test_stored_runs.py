"""Runs that the first release stopped midway can be resumed, exported and looked at."""

import json
import subprocess
import sys
from collections import Counter

import pyarrow.parquet as pq
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import rlray
from rlray import cli
from rlray.config import LossConfig
from rlray.store.run_folder import RunFolder
from tests import runs
from tests.release.stored import LAST_STEP, RUNS, STOPPED_AT, checkpoint_of, read_json, task_order

NEXT_STEP = STOPPED_AT + 1
# Everything about an episode that was settled when it was sampled.
SAMPLED_COLUMNS = ("task_id", "group_id", "seed", "reward", "messages", "segments", "started", "finished")
# An update moves a weight by about 1e-2, and one without the stored moments differs by as much. AdamW magnifies the
# rounding of a gradient near 0, so this bound is wider than that of the gradients themselves.
WEIGHT_TOLERANCE = 1e-5

every_run = pytest.mark.parametrize("run", RUNS)


def config_of(project, run, *overrides):
    return rlray.load_config(project / "runs" / run / "config.yaml", overrides)


def waiting_episodes(project, run):
    """The episodes in the checkpoint's ledger."""
    return pq.read_table(checkpoint_of(project, run) / "groups.parquet").to_pylist()


def as_sampled(episodes):
    ordered = sorted(episodes, key=lambda episode: (episode["group_id"], episode["seed"]))
    return [{column: episode[column] for column in SAMPLED_COLUMNS} for episode in ordered]


def assert_every_group_is_accounted_for(config):
    if config.train.max_uses == 1:
        runs.assert_accounted(config)
        return
    episodes = runs.episodes(config)
    sizes = Counter(episode["group_id"] for episode in episodes)
    assert sizes == dict.fromkeys(range(len(sizes)), config.train.group_size)
    uses = Counter()
    for episode in episodes:
        assert 1 <= len(episode["steps"]) <= config.train.max_uses
        uses.update(episode["steps"])
    batch_size = config.train.groups_per_step * config.train.group_size
    assert uses == dict.fromkeys(range(1, LAST_STEP + 1), batch_size)


def assert_resumed(project, run, config, earlier_metrics, waiting):
    assert_every_group_is_accounted_for(config)
    assert runs.metrics(config)[:STOPPED_AT] == earlier_metrics
    assert sorted(row["step"] for row in runs.metrics(config, "eval")) == [0, 2, 4, 5]

    expected = project / "expected" / run
    assert task_order(runs.episodes(config)) == read_json(expected / "task_order.json")

    waiting_ids = {episode["group_id"] for episode in waiting}
    trained = [episode for episode in runs.episodes(config, "trained") if episode["group_id"] in waiting_ids]
    assert as_sampled(trained) == as_sampled(waiting)

    # The next batch was all in the checkpoint, so the next update depends on nothing that is sampled anew.
    expected_metrics = read_json(expected / "next_metrics.json")
    metrics = runs.metrics(config)[STOPPED_AT]
    for name in ("loss", "grad_norm", "reward", "lr", "updates", "replayed", "trained_tokens", "staleness_max"):
        assert metrics[name] == pytest.approx(expected_metrics[name], rel=1e-5, abs=1e-6), name
    snapshot = config.output / "snapshots" / f"step-{NEXT_STEP:06d}"
    assert runs.weight_distance(snapshot, expected / "next_model") < WEIGHT_TOLERANCE
    assert runs.weight_distance(snapshot, expected / "export") > 100 * WEIGHT_TOLERANCE


@every_run
def test_a_stored_run_has_groups_waiting_groups_in_flight_and_an_evaluation(project, run):
    checkpoint = checkpoint_of(project, run)
    ledger = read_json(checkpoint / "ledger.json")
    open_ids = {group_id for group_id, _ in ledger["open"]}
    finished_ids = {episode["group_id"] for episode in waiting_episodes(project, run)}
    assert open_ids & finished_ids
    assert open_ids - finished_ids
    assert bool(ledger["used"]) == (run == "replay")
    assert len(list(checkpoint.glob("optimizer*"))) == (2 if run == "two_ranks" else 1)
    assert read_json(checkpoint / "manifest.json")["format_version"] == 1
    assert [row["step"] for row in runs.metrics(config_of(project, run), "eval")] == [0]


@every_run
async def test_a_resumed_run_trains_its_stored_groups_and_makes_the_update_that_the_release_made(project, run):
    config = config_of(project, run, "learner.workers=1")
    earlier_metrics = runs.metrics(config)
    waiting = waiting_episodes(project, run)
    assert await runs.train(config)
    assert_resumed(project, run, config, earlier_metrics, waiting)
    # The folder now holds files of both versions.
    assert cli.main(["report", str(config.output)]) == 0


async def test_a_run_whose_file_named_no_loss_resumes_from_that_file_under_the_loss_that_it_recorded(project, tmp_path):
    settings = config_of(project, "full").to_dict()
    recorded_loss = settings["loss"]
    assert recorded_loss["type"] == "grpo"
    grpo = LossConfig(type="grpo").model_dump(mode="json")
    settings["loss"] = {key: value for key, value in recorded_loss.items() if value != grpo[key]}
    config = rlray.Config(**settings)
    assert config.loss.type == "auto"
    earlier_metrics = runs.metrics(config)
    waiting = waiting_episodes(project, "full")
    assert await runs.train(config)
    assert_resumed(project, "full", config, earlier_metrics, waiting)
    assert config_of(project, "full").to_dict()["loss"] == recorded_loss

    assert RunFolder(tmp_path / "new").continued(config).loss.type == "auto"
    with pytest.raises(rlray.UserError, match=r"loss\.type: 'grpo' -> 'tis'"):
        await runs.train(rlray.Config(**settings | {"loss": {"type": "tis"}}))


def test_a_stored_config_still_takes_another_preset_from_the_command_line(project):
    assert config_of(project, "full", "loss.type=gspo").loss.clip == 3e-4


@pytest.mark.slow
def test_the_train_command_resumes_a_run_of_two_ranks(project):
    config = config_of(project, "two_ranks")
    earlier_metrics = runs.metrics(config)
    waiting = waiting_episodes(project, "two_ranks")
    command = [sys.executable, "-m", "rlray", "train", config.output / "config.yaml"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=800)
    assert result.returncode == 0, result.stdout + result.stderr
    assert_resumed(project, "two_ranks", config, earlier_metrics, waiting)
    assert read_json(config.output / "status.json")["state"] == "done"


@every_run
def test_an_export_has_the_weights_of_the_releases_export(project, run, tmp_path):
    target = tmp_path / "exported"
    assert cli.main(["export", str(project / "runs" / run), str(target), "--step", str(STOPPED_AT)]) == 0
    tolerance = 1e-7 if run == "lora" else 0  # Merging an adapter rounds.
    assert runs.weight_distance(target, project / "expected" / run / "export") <= tolerance
    assert AutoTokenizer.from_pretrained(target).chat_template
    _, loading = AutoModelForCausalLM.from_pretrained(target, output_loading_info=True)
    assert not loading["missing_keys"]


def test_an_exported_adapter_is_the_stored_one(project, tmp_path):
    target = tmp_path / "adapter"
    assert cli.main(["export", str(project / "runs" / "lora"), str(target), "--adapter"]) == 0
    assert runs.weight_distance(target, checkpoint_of(project, "lora") / "adapter") == 0
    assert read_json(target / "adapter_config.json")["r"] == 2


@every_run
def test_status_shows_a_stored_run(project, run, capsys):
    folder = str(project / "runs" / run)
    assert cli.main(["status", folder]) == 0
    assert capsys.readouterr().out.startswith(f"stopped at step {STOPPED_AT} of {LAST_STEP}")
    assert cli.main(["status", folder, "--json"]) == 0
    status = json.loads(capsys.readouterr().out)
    expected = {"state": "stopped", "step": STOPPED_AT, "steps": LAST_STEP, "restarts": 0, "actors": []}
    expected |= {"bottleneck": None, "warnings": []}
    assert {key: status[key] for key in expected} == expected


@every_run
def test_the_report_of_a_stored_run_shows_its_curves_and_conversations(project, run):
    folder = project / "runs" / run
    assert cli.main(["report", str(folder)]) == 0
    page = (folder / "report.html").read_text()
    assert "logprob_gap" in page
    for episode in runs.episodes(config_of(project, run)):
        assert json.loads(episode["messages"])[0]["content"] in page
