"""The commands on a run's folder, also a damaged one, and what a resume may change."""

import json
import logging
import shutil
import tracemalloc
from collections import Counter

import pyarrow.parquet as pq
import pytest
import torch
import yaml
from safetensors.torch import save_file

from rlray import Config, UserError, load_config
from rlray.cli import main
from rlray.config.paths import SUBMITTED_FROM
from rlray.learner.rounding import round_folder_to_bf16
from rlray.monitor.diagnosis import Diagnosis
from rlray.store.run_folder import RunFolder
from tests import runs
from tests.runs import REWARDS
from tests.tiny import load_plain


@pytest.fixture(scope="module")
async def stored(tiny, tmp_path_factory):
    """A run of six steps with a snapshot of each, and a checkpoint and an evaluation of every other."""
    folder = tmp_path_factory.mktemp("stored")
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": f"question {i}"}) + "\n" for i in range(12)))
    config = Config(
        model=str(tiny),
        output=folder / "run",
        env={"path": str(folder / "rows.jsonl"), "reward": f"{REWARDS}:ascii_share", "holdout": 0.25},
        sampling={"temperature": 0.7, "max_tokens": 6},
        train={"steps": 6, "groups_per_step": 2, "group_size": 4, "lr": 1e-3},
        eval={"tasks": 3, "every": 2},
        checkpoint={"every": 2, "snapshot_every": 1, "keep": 3},
        precision={"dtype": "float32"},
    )
    assert await runs.train(config)
    return config.output


@pytest.fixture
def run(stored, tmp_path):
    return shutil.copytree(stored, tmp_path / "copy")


def config_of(run, *overrides):
    return load_config(run / "config.yaml", overrides)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def status_of(run, capsys):
    capsys.readouterr()
    assert main(["status", str(run), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def set_eval_rewards(run, rewards):
    rows = [
        row | {"reward": rewards[row["step"]]} if row["kind"] == "eval" else row for row in RunFolder(run).metrics()
    ]
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (run / ".evaluations.json").unlink()  # The first release had none.


# Nothing is destroyed.


async def test_a_run_whose_checkpoints_are_gone_keeps_its_snapshots_and_records_and_says_where(run, stored, caplog):
    shutil.rmtree(run / "checkpoints")
    shutil.rmtree(run / "model")
    assert await runs.train(config_of(run, "train.steps=1"))
    aside = run / "rolled_back/1"
    for name in ("snapshots", "trajectories"):
        assert names(aside / name) == names(stored / name)
    assert runs.weight_distance(aside / "snapshots/step-000001", stored / "snapshots/step-000001") == 0
    assert len((aside / "metrics.jsonl").read_text().splitlines()) == 6 + 3
    assert (
        f"having no checkpoint. What it had recorded since is in {aside}, with the snapshots of steps 1, 2"
        in caplog.text
    )


async def test_falling_back_from_a_damaged_checkpoint_keeps_the_later_snapshots(run, stored):
    (run / "checkpoints/step-000006/ledger.json").write_text("{")
    assert await runs.train(config_of(run))
    assert names(run / "rolled_back/1/snapshots") == ["step-000005", "step-000006"]
    assert runs.weight_distance(run / "rolled_back/1/snapshots/step-000006", stored / "snapshots/step-000006") == 0
    runs.assert_accounted(config_of(run))


# Damage.


@pytest.mark.parametrize("line", [b'{"kind": "train", "st', b"\0" * 40, b"[1]", b"\xff\xfe"])
def test_a_damaged_line_of_metrics_is_named_by_its_number_and_skipped(run, caplog, capsys, line):
    lines = (run / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (run / "metrics.jsonl").write_bytes(b"".join([*lines[:3], line + b"\n", *lines[3:]]))
    assert main(["status", str(run)]) == main(["report", str(run)]) == 0
    assert f"Line 4 of {run}/metrics.jsonl is damaged" in caplog.text
    assert len(RunFolder(run).roll_back(6)) == len(lines)
    assert (run / "rolled_back/1/metrics.jsonl").read_bytes() == line + b"\n"


async def test_a_run_resumes_with_a_damaged_line_and_truncated_settings(run, caplog):
    (run / "metrics.jsonl").write_text("{\n" + (run / "metrics.jsonl").read_text())
    (run / ".settings.json").write_text((run / ".settings.json").read_text()[:100])
    assert main(["status", str(run)]) == 0
    assert ".settings.json is damaged" in caplog.text
    assert await runs.train(config_of(run, "train.steps=7"))
    runs.assert_accounted(config_of(run))


def test_a_run_whose_settings_are_all_damaged_gets_a_short_error(run, capsys):
    (run / ".settings.json").write_text("")
    (run / "config.yaml").write_text((run / "config.yaml").read_text()[:90])
    assert main(["status", str(run)]) == 2
    assert "config.yaml is damaged: it lacks" in capsys.readouterr().err


# A resume with other settings.


async def test_a_resume_may_change_the_rate_lengths_staleness_and_batch_and_records_that(configure, caplog):
    caplog.set_level(logging.INFO, "rlray")
    before = configure(train={"steps": 8}, checkpoint={"every": 2})
    await runs.crash(before, 3)
    train = {"steps": 5, "lr": 2e-3, "groups_per_step": 3, "group_size": 2, "max_staleness": 0}
    after = configure(train=train, sampling={"max_tokens": 9})
    assert await runs.train(after)

    changes = {change.key: change for change in RunFolder(after.output).changes.all()}
    assert len(changes) == 5
    step = changes["train.lr"].step
    assert f"After step {step}, sampling.max_tokens changed from 6 to 9." in caplog.text
    assert [row["lr"] for row in runs.metrics(after)] == [1e-3] * step + [2e-3] * (5 - step)
    episodes = runs.episodes(after)
    sizes = [4] * (2 * step) + [2] * (3 * (5 - step))
    assert Counter(row["group_id"] for row in episodes) == dict(enumerate(sizes))
    later = [row for row in episodes if row["step"] > step]
    assert all(runs.versions(row) == {row["step"] - 1} for row in later)
    assert max(row["turns"][0]["end"] - row["turns"][0]["start"] for row in later) == 9


async def test_a_resume_with_other_mix_weights_repeats_and_skips_no_task(configure, dataset):
    mix = {name: dataset(40, f"{name}.jsonl") for name in "ab"}
    for steps, weights in [(2, {}), (5, {"a": 3}), (6, {"a": 3})]:
        config = configure(env={"mix": mix, "weights": weights}, train={"steps": steps, "groups_per_step": 4})
        assert await runs.train(config)
    tasks = [task for _, task in sorted({(row["group_id"], row["task_id"]) for row in runs.episodes(config)})]
    assert "".join(task[0] for task in tasks) == "abababab" + "aaba" * 4
    assert len(set(tasks)) == 24
    assert list(map(str, RunFolder(config.output).changes.all())) == [
        "After step 2, env.weights.a changed from unset to 3.0."
    ]


def test_a_rewards_options_may_change_but_not_the_reward(run):
    folder = RunFolder(run)
    with_options = config_of(run, f"env.reward=[{{function: '{REWARDS}:ascii_share', options: {{strict: true}}}}]")
    assert folder.check(with_options) == 6
    assert folder.changes_to(with_options, 6) == [(6, "env.reward.0.options.strict", None, True)]
    for override in ("env.reward=gsm8k", "seed=1", "sampling.temperature=1", "train.optimizer=sgd"):
        with pytest.raises(UserError, match="holds a run with other settings"):
            folder.check(config_of(run, override))


def test_a_refused_resume_leaves_no_change_on_record(run):
    folder = RunFolder(run)
    with pytest.raises(UserError), folder.driving(config_of(run, "train.lr=0.5")):
        raise UserError("The training data differs")
    assert (folder.changes.all(), folder.saved_config()["train"]["lr"]) == ([], 1e-3)


@pytest.mark.parametrize(
    ("metric", "setting"),
    [
        ("max_tokens", "sampling.max_tokens,"),
        ("max_turns", "env.max_turns"),
        ("max_episode_tokens", "env.max_episode_tokens"),
        ("context", "generators.max_context"),
    ],
)
def test_the_advice_names_the_limit_that_was_hit(metric, setting):
    shares = {"truncated_share": 0.9, "truncated_share/max_tokens": 0.1, f"truncated_share/{metric}": 0.8}
    rows = [{"kind": "train", "step": step} | shares for step in range(1, 6)]
    (warning,) = Diagnosis.of(rows, {"train": {"max_staleness": 0}}).warnings
    assert f"Raise {setting}" in warning


# A job's own paths.


@pytest.mark.parametrize("inside", [False, True])
def test_a_job_records_the_submitters_path_of_its_model(run, tiny, tmp_path, monkeypatch, inside):
    name = tiny.name if inside else f"elsewhere{tiny}"
    shutil.copytree(tiny, tmp_path / "package" / name)
    monkeypatch.chdir(tmp_path / "package")
    monkeypatch.setenv(SUBMITTED_FROM, str(tiny.parent))
    with RunFolder(run).driving(config_of(run).model_copy(update={"model": name})):
        assert RunFolder(run).saved_config()["model"] == str(tiny)


def test_a_run_that_the_first_release_recorded_with_a_jobs_path_resumes_and_branches_here(run, tiny, tmp_path):
    local = config_of(run)
    for name in ("config.yaml", ".settings.json"):
        (run / name).write_text((run / name).read_text().replace(str(tiny), f"elsewhere{tiny}"))
    assert config_of(run).model == str(tiny)
    assert RunFolder(run).check(local) == 6
    branch = Config(**local.to_dict() | {"output": tmp_path / "branch", "init_from": f"{run}@4"})
    assert RunFolder(branch.output).check(branch) == 0


# Status.


def test_status_shows_the_latest_reward_the_latest_evaluation_and_the_best(run, capsys):
    recorded = runs.metrics(config_of(run), "eval")
    assert status_of(run, capsys)["evaluation"] == {"step": 6, "reward": recorded[-1]["reward"]}
    set_eval_rewards(run, {0: 0.1, 2: 0.2, 4: 0.9, 6: 0.5})
    assert status_of(run, capsys)["reward"] == runs.metrics(config_of(run))[-1]["reward"]
    assert main(["status", str(run)]) == 0
    assert "Evaluation: 0.500 at step 6. The best is 0.900 at step 4." in capsys.readouterr().out


def test_status_reads_only_the_ends_of_a_long_runs_metrics(run, capsys):
    row = runs.metrics(config_of(run))[-1]
    with (run / "metrics.jsonl").open("a") as file:
        for step in range(7, 20_001):
            file.write(json.dumps(row | {"step": step, "reward": step}) + "\n")
    expected = Diagnosis.of(RunFolder(run).metrics(), RunFolder(run).saved_config()).to_dict()
    tracemalloc.start()
    status = status_of(run, capsys)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert status.items() >= ({"reward": 20_000} | expected).items()
    assert peak < (run / "metrics.jsonl").stat().st_size / 4


def test_a_submitted_job_shows_and_can_be_stopped_before_its_driver_has_begun(configure, capsys):
    config = configure()
    folder = RunFolder(config.output)
    folder.create()
    folder.status.note_submitted("job-1")
    assert status_of(config.output, capsys).items() >= {"state": "submitted", "job": "job-1"}.items()
    assert main(["stop", str(config.output)]) == 0
    starting = {"state": "starting", "step": 0, "actors": [], "starting": [{"role": "learner", "name": "learner"}]}
    for job, stops in [("job-1", True), ("job-2", False)]:
        with RunFolder(config.output).driving(config, job) as board:
            board.exchange(starting)
            assert board.stop_requested == stops
            capsys.readouterr()
            assert main(["status", str(config.output)]) == 0
            assert (
                capsys.readouterr().out
                == f"starting at step 0, as job {job}\nlearner       waiting for Ray to start it\n"
            )


def test_logs_shows_the_drivers_or_a_named_log_as_text(run, capsys):
    (run / "logs/ray").mkdir(parents=True)
    (run / "logs/driver-20260101T000000.log").write_text("first\nsecond\n")
    (run / "logs/ray/generator-0-17.err").write_bytes(b"\x1b[2J\xff\n")
    assert main(["logs", str(run), "--lines", "1"]) == 0
    assert capsys.readouterr().out.splitlines()[1:] == ["second", "", "To see another log, add its name: generator-0"]
    assert main(["logs", str(run), "generator"]) == 0
    assert capsys.readouterr().out == "==> generator-0-17.err <==\n\\x1b[2J\ufffd\n"
    assert main(["logs", str(run), "lerner"]) == 2


# Evaluations, export and compare.


def test_an_evaluation_keeps_its_conversations(stored):
    for row in runs.metrics(config_of(stored), "eval"):
        episodes = pq.read_table(stored / f"evaluations/step-{row['step']:06d}.parquet").to_pylist()
        assert sum(episode["reward"] for episode in episodes) / 3 == pytest.approx(row["reward"])
        assert [message["role"] for message in json.loads(episodes[0]["messages"])] == ["user", "assistant"]


def test_export_takes_the_best_checkpoint_and_says_if_a_better_step_has_none(run, tmp_path, capsys):
    set_eval_rewards(run, {0: 0.95, 2: 0.2, 4: 0.9, 6: 0.5})
    assert main(["export", str(run), str(tmp_path / "best"), "--step", "best"]) == 0
    assert runs.weight_distance(tmp_path / "best", run / "snapshots/step-000004") == 0
    assert "Step 0 scored 0.950, but is the model before training" in capsys.readouterr().out


def test_an_export_in_bf16_loads_as_bf16(run, tmp_path):
    assert main(["export", str(run), str(tmp_path / "half"), "--dtype", "bfloat16"]) == 0
    assert json.loads((tmp_path / "half/config.json").read_text())["dtype"] == "bfloat16"
    assert runs.read_weights(tmp_path / "half")["model.embed_tokens.weight"].dtype == torch.bfloat16
    exact = load_plain(run / "model").state_dict()
    for name, tensor in load_plain(tmp_path / "half").state_dict().items():
        torch.testing.assert_close(tensor.float(), exact[name], rtol=2**-7, atol=0)


@pytest.mark.parametrize(("trained_in", "kept"), [("float32", 1), ("bfloat16", 0)])
def test_rounding_keeps_an_update_that_is_too_small_for_bf16_unless_the_policy_never_had_it(tmp_path, trained_in, kept):
    save_file({"weight": torch.full((500, 500), 1.001)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"dtype": trained_in}))
    round_folder_to_bf16(tmp_path)
    update = runs.read_weights(tmp_path)["weight"].double().mean().item() - 1
    assert update == pytest.approx(0.001 * kept, abs=3e-5)


def test_compare_shows_the_results_and_only_the_settings_that_differ(run, tmp_path, capsys):
    other = shutil.copytree(run, tmp_path / "other")
    settings = yaml.safe_load((other / "config.yaml").read_text())
    settings["train"]["lr"] = 0.5
    (other / ".settings.json").write_text(json.dumps(settings))
    set_eval_rewards(other, {0: 0.1, 2: 0.2, 4: 0.9, 6: 0.5})
    assert main(["compare", str(run), str(other), "--output", str(tmp_path / "page.html")]) == 0
    header, *lines, best, setting, wrote = capsys.readouterr().out.splitlines()
    assert (header.split(), setting.split()) == (["copy", "other"], ["train.lr", "0.001", "0.5"])
    assert (lines[1].split(), best.endswith("0.900 at step 4")) == (["steps", "6", "6"], True)
    assert wrote == f"Wrote {tmp_path}/page.html"
    assert main(["compare", str(run), f"{run}/"]) == 2
