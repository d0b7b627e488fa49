"""A run's folder on a file system: its checkpoints, its saved settings and its status."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from rlray import RunError, UserError, load_config
from rlray.cli import main
from rlray.store.checkpoints import FORMAT_VERSION, add_files
from rlray.store.run_folder import RunFolder


def fill(folder):
    return add_files(folder, lambda local: (local / "weights").write_text("intact"))


def run_with_checkpoint(config, step=1):
    folder = RunFolder(config.output)
    with folder.driving(config):
        folder.checkpoints.write(step, False, fill)
    return folder


def test_the_earlier_checkpoint_loads_after_a_kill_during_a_save(tmp_path):
    folder = RunFolder(tmp_path)
    folder.checkpoints.write(1, False, fill)
    script = (
        "import os, pathlib, sys; from rlray.store.run_folder import RunFolder\n"
        "checkpoints = RunFolder(pathlib.Path(sys.argv[1])).checkpoints\n"
        "checkpoints.write(2, False, lambda folder: [(folder / 'a').write(b''), os.kill(os.getpid(), 9)])"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -signal.SIGKILL
    assert os.listdir(tmp_path / "checkpoints") == ["step-000001"]
    assert folder.checkpoints.newest_intact().step == 1
    folder.roll_back(1)
    assert os.listdir(tmp_path / ".tmp") == []


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: (path / "weights").write_text("broken"),
        lambda path: (path / "weights").unlink(),
        lambda path: (path / "manifest.json").write_text('{"format_ver'),
        lambda path: (path / "manifest.json").unlink(),
    ],
)
def test_a_damaged_checkpoint_is_moved_aside_unless_it_is_the_last(tmp_path, damage):
    checkpoints = RunFolder(tmp_path).checkpoints
    for step in (1, 2):
        checkpoints.write(step, False, fill)
    damage(tmp_path / "checkpoints/step-000002")
    assert checkpoints.newest_intact().step == 1
    assert (tmp_path / "damaged/step-000002").is_dir()
    damage(tmp_path / "checkpoints/step-000001")
    with pytest.raises(RunError, match="no earlier checkpoint is intact"):
        checkpoints.newest_intact()
    assert (tmp_path / "checkpoints/step-000001").is_dir()


@pytest.mark.parametrize("damaged", "abcde")
def test_when_ranks_divide_the_verification_exactly_one_reads_each_file(tmp_path, damaged):
    def write_files(local):
        for size, name in enumerate("abcde"):
            (local / name).write_bytes(bytes(size))

    checkpoints = RunFolder(tmp_path).checkpoints
    checkpoints.write(1, False, lambda draft: add_files(draft, write_files))
    (tmp_path / "checkpoints/step-000001" / damaged).write_text("broken")
    findings = [checkpoints.of(1).damage(rank, 3) for rank in range(3)]
    assert [finding for finding in findings if finding] == [f"{damaged} does not match its checksum"]


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    checkpoints = RunFolder(tmp_path).checkpoints
    for step in (1, 2):
        checkpoints.write(step, False, fill)
    manifest = tmp_path / "checkpoints/step-000002/manifest.json"
    manifest.write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(UserError, match="needs a newer rlray"):
        checkpoints.newest_intact()


@pytest.mark.parametrize("name", ["notes.txt", "config.yaml"])
def test_a_folder_that_holds_something_else_is_left_as_it_is(configure, name):
    config = configure()
    config.output.mkdir()
    (config.output / name).write_text("mine")
    with pytest.raises(UserError, match=f"holds {name}"), RunFolder(config.output).driving(config):
        pass
    assert [(path.name, path.read_text()) for path in config.output.iterdir()] == [(name, "mine")]


def test_a_finished_run_without_its_checkpoints_is_not_trained_over(configure):
    folder = RunFolder(configure().output)
    with folder.driving(configure()):
        folder.model.path.mkdir()
    with pytest.raises(UserError, match="without checkpoints"), folder.driving(configure()):
        pass


def test_a_branch_needs_a_run_of_the_same_model(configure, tmp_path):
    branch = configure(output=tmp_path / "branch", model="another/model", init_from=f"{configure().output}@1")
    with pytest.raises(UserError, match="is no rlray run"), RunFolder(branch.output).driving(branch):
        pass
    with RunFolder(configure().output).driving(configure()):
        pass
    with pytest.raises(UserError, match="model must be the same"), RunFolder(branch.output).driving(branch):
        pass


@pytest.mark.parametrize(("step", "message"), [(3, "no checkpoint of step 3, only of 4"), (4, "counts on from step 4")])
def test_a_branch_needs_its_checkpoint_and_steps_to_train(configure, tmp_path, step, message):
    source = run_with_checkpoint(configure(), step=4)
    branch = configure(output=tmp_path / "branch", init_from=f"{source}@{step}")
    with pytest.raises(UserError, match=message):
        RunFolder(branch.output).check(branch)


def test_a_project_that_has_moved_resumes_but_another_model_of_that_name_does_not(configure, tmp_path):
    def config(project):
        root = tmp_path / project
        return configure(model=str(root / "base"), output=root / "branch", init_from=f"{root}/source@1")

    (tmp_path / "a/base").mkdir(parents=True)
    run_with_checkpoint(config("a").model_copy(update={"output": tmp_path / "a/source", "init_from": None}))
    run_with_checkpoint(config("a"))
    (tmp_path / "a").rename(tmp_path / "b")
    assert RunFolder(config("b").output).check(config("b")) == 1
    for key, other in [("model", f"{tmp_path}/c/base"), ("init_from", f"{tmp_path}/c/source@1")]:
        with pytest.raises(UserError, match=f"{key}: "):
            RunFolder(config("b").output).check(config("b").model_copy(update={key: other}))


def test_a_runs_own_config_means_the_folder_that_it_is_in_and_edits_to_it_are_noticed(configure, tmp_path):
    run_with_checkpoint(configure())
    file = shutil.copytree(configure().output, tmp_path / "copy") / "config.yaml"
    assert load_config(file).output == file.parent
    assert RunFolder(file.parent).check(load_config(file)) == 1
    assert load_config(shutil.copy(file, tmp_path)).output == configure().output
    assert load_config(file, ["sampling.max_tokens=99"]).eval_sets[""].sampling.max_tokens == 99
    file.write_text(file.read_text().replace("weight_decay: 0.0", "weight_decay: 1e-6"))
    with pytest.raises(UserError, match=r"train.weight_decay: 0.0 -> 1e-06"):
        RunFolder(file.parent).check(load_config(file))
    file.write_text(file.read_text().replace(f"output: {configure().output}", "output: /elsewhere"))
    assert str(load_config(file).output) == "/elsewhere"


def test_a_resume_that_is_refused_as_it_starts_leaves_the_saved_config(configure, dataset):
    config = configure()
    folder = run_with_checkpoint(config)
    saved = (config.output / "config.yaml").read_text() + "# The user's own edit.\n"
    (config.output / "config.yaml").write_text(saved)
    with pytest.raises(UserError, match="other rows"), folder.driving(configure(env=dataset() | {"path": "b.jsonl"})):
        raise UserError("other rows")
    assert (config.output / "config.yaml").read_text() == saved
    assert folder.saved_config() == config.to_dict()


def test_checkpoints_on_another_file_system_are_refused_at_the_start(configure):
    config = configure()
    folder = RunFolder(config.output)
    with folder.driving(config):
        (config.output / "checkpoints").symlink_to("/proc/self/fdinfo")
    with pytest.raises(UserError, match="on another file system"):
        folder.check(config)


@pytest.mark.parametrize("name", [".", "../link"])
def test_an_export_fills_an_existing_empty_folder(configure, tmp_path, monkeypatch, name):
    def fill_model(draft):
        return {f"model/{file}": checksum for file, checksum in fill(draft / "model").items()}

    folder = RunFolder(configure().output)
    with folder.driving(configure()):
        folder.checkpoints.write(1, False, fill_model)
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    monkeypatch.chdir(tmp_path / "empty")
    assert main(["export", str(folder), name]) == 0
    assert os.listdir() == ["weights"]


def test_a_second_driver_cannot_enter_a_live_run(configure):
    config = configure()
    with RunFolder(config.output).driving(config):
        with pytest.raises(UserError, match="another rlray is running"), RunFolder(config.output).driving(config):
            pass
        assert RunFolder(config.output).status.read()["state"] == "starting"
    assert RunFolder(config.output).status.read()["state"] == "interrupted"


def test_other_settings_are_refused_with_the_difference_once_something_was_trained(configure):
    folder = RunFolder(configure().output)
    with folder.driving(configure(seed=9)):
        folder.append_metrics({"kind": "eval", "step": 0})
    with folder.driving(configure()):
        assert folder.metrics() == []
        folder.checkpoints.write(3, False, fill)
    for changes, message in [
        ({"weight_decay": 0.5}, "weight_decay: 0.0 -> 0.5"),
        ({"steps": 2}, "checkpoint of step 3"),
    ]:
        with pytest.raises(UserError, match=message), folder.driving(configure(train=changes)):
            pass
    assert folder.saved_config() == configure().to_dict()


def test_a_rollback_drops_later_and_torn_lines(tmp_path):
    folder = RunFolder(tmp_path)
    for step in (1, 2):
        folder.append_metrics({"kind": "train", "step": step, "grad_norm": float("nan")})
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"kind": "tr')
    folder.roll_back(1)
    assert json.loads((tmp_path / "metrics.jsonl").read_text()) == {"kind": "train", "step": 1, "grad_norm": None}


def test_a_learner_that_was_replaced_may_write_no_more(tmp_path):
    old = RunFolder(tmp_path)
    new = RunFolder(tmp_path)
    old.begin_writing()
    old.confirm_writing()
    new.begin_writing()
    with pytest.raises(RunError, match="Another learner has taken over"):
        old.confirm_writing()


def test_a_reward_file_may_move_between_starts_but_not_be_another(configure, dataset):
    def config(reward):
        return configure(env=dataset() | {"reward": reward})

    folder = RunFolder(configure().output)
    with folder.driving(config("/home/rewards.py:score")):
        folder.checkpoints.write(1, False, fill)
    with folder.driving(config("rewards.py:score")):
        pass
    with pytest.raises(UserError, match="py:other"), folder.driving(config("rewards.py:other")):
        pass


def test_a_run_shows_its_checkpoints_step_until_the_learner_knows_its_own(configure):
    config = configure()
    folder = run_with_checkpoint(config, step=2)
    with folder.driving(config) as status:
        for step, shown in [(None, 2), (3, 3), (None, 3)]:
            status.exchange({"state": "running", "step": step, "actors": []})
            assert folder.status.read()["step"] == status.step == shown


def test_looking_at_a_run_writes_nothing_to_it(configure):
    config = configure()
    folder = RunFolder(config.output)
    with folder.driving(config):
        assert folder.status.read()["state"] == "starting"
    (config.output / ".driver.lock").unlink(missing_ok=True)
    before = {path: path.stat().st_mtime_ns for path in [config.output, *config.output.rglob("*")]}
    assert main(["status", str(config.output)]) == 0
    assert {path: path.stat().st_mtime_ns for path in [config.output, *config.output.rglob("*")]} == before
