"""Real runs from a script and from a notebook, whose data and code are Python objects."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

import rlray
from rlray.cli import main
from tests import runs

MANUAL = Path(__file__).parents[2] / "docs" / "python.md"
SMALL = 'sampling={"max_tokens": 6}, train={"steps": STEPS, "groups_per_step": 2, "group_size": 4, "lr": 1e-3}'


def test_the_manuals_script_trains_and_resumes_and_its_run_is_read_without_its_objects(tiny, tmp_path):
    script = re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    assert len(script.splitlines()) <= 15
    script = script.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny)).replace("range(100)", "range(10)")
    for epochs in (1, 2):
        (tmp_path / "train.py").write_text(script.replace('"epochs": 1', f'"epochs": {epochs}'))
        ran = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "Resuming from step 2" in ran.stdout

    folder = tmp_path / "runs/demo"
    run = rlray.Run(folder)
    assert [row["step"] for row in run.metrics if row["kind"] == "train"] == [1, 2, 3, 4]
    assert {"reward/correct", "reward/short"} <= run.metrics[-1].keys()
    assert run.trajectories.num_rows == 4 * 4 * 8
    assert run.best_step in (0, 2, 4)
    assert main(["status", str(folder)]) == main(["report", str(folder)]) == 0
    assert main(["export", str(folder), str(tmp_path / "best"), "--step", "best"]) == 0
    assert main(["train", str(folder / "config.yaml"), "train.steps=9"]) == 2
    assert [path for path in folder.rglob("*") if path.is_file() and b"cloudpickle" in path.read_bytes()] == []


def test_closures_serve_as_env_tool_advantage_and_objective_and_on_metrics_stops_the_run(cluster, configure):
    scale = 3

    class Game:
        def reset(self, task):
            return rlray.History([rlray.user(task.prompt)])

        def step(self, reply):
            return rlray.Outcome(reward=scale * len(reply.content), done=True)

    def double(number: int) -> int:
        """Doubles a number."""
        return scale * number

    rows = []

    def on_metrics(row):
        rows.append(row)
        return row["step"] >= 2

    env = {"type": "python", "code": Game, "tools": [double], "rows": [{"prompt": "a"}, {"prompt": "b"}]}
    loss = {"advantage": lambda group: [float(scale)] * len(group.trajectories)}
    config = configure(env=env, loss=loss, train={"steps": 1000})
    model = rlray.train(config, on_metrics)
    run = rlray.Run(config.output)
    assert rows == run.metrics
    assert model == config.output / f"checkpoints/step-{rows[-1]['step']:06d}/model"
    assert runs.weight_distance(config.model, model) > 0
    assert set(run.trajectories["advantage"].to_pylist()) == {3}
    assert json.loads((config.output / "status.json").read_text())["state"] == "stopped"


@pytest.mark.slow
def test_an_error_in_on_metrics_is_raised_after_a_checkpoint(cluster, configure):
    config = configure(train={"steps": 1000})
    with pytest.raises(ZeroDivisionError):
        rlray.train(config, lambda row: 1 / 0)
    assert list((config.output / "checkpoints").iterdir())


@pytest.mark.slow
def test_a_notebook_trains_with_a_progress_bar_and_an_interrupt_stops_it_cleanly(tiny, tmp_path, monkeypatch):
    for name in ("JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    definitions = f"""
import asyncio, rlray
asyncio.get_running_loop()
def length(completions, **columns):
    return [BONUS + len(text) for text in completions]
def train(STEPS):
    env = {{"rows": [{{"prompt": "a"}}, {{"prompt": "b"}}], "reward": length}}
    return rlray.train(rlray.Config(model={str(tiny)!r}, output="run", env=env, {SMALL}))
BONUS = 100
"""
    kernel, client = start_new_kernel(cwd=tmp_path)
    bars = []

    def interrupt_at_step_2(message):
        if message["msg_type"] == "update_display_data":
            bars.append(message["content"]["data"]["text/plain"])
            if bars[-1].startswith("step 2/1000 "):
                kernel.interrupt_kernel()

    try:
        assert client.execute_interactive(definitions, timeout=300)["content"]["status"] == "ok"
        stopped = client.execute_interactive("train(1000)", timeout=600, output_hook=interrupt_at_step_2)["content"]
        step = int(re.match(r"Stopped at step (\d+)", stopped["evalue"])[1])
        assert (tmp_path / f"run/checkpoints/step-{step:06d}").is_dir()
        assert client.execute_interactive(f"train({step + 1})", timeout=600)["content"]["status"] == "ok"
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert [row["reward"] >= 100 for row in rlray.Run(tmp_path / "run").metrics] == [True] * (step + 1)
