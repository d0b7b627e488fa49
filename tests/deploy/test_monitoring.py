"""The files in deploy/monitoring/ and what they read. tests/system/scraping.py tries them on a live run."""

import subprocess
from pathlib import Path

import pytest
import yaml
from ray.dashboard.modules.metrics.metrics_head import DEFAULT_PROMETHEUS_NAME

from rlray import Config
from rlray.monitor.gauges import LatestRows, run_label

HERE = Path(__file__).parent
MONITORING = HERE.parents[1] / "deploy" / "monitoring"


@pytest.mark.parametrize(
    "arguments",
    [("check", "config", "--syntax-only", MONITORING / "prometheus.yml"), ("test", "rules", HERE / "alerts.yml")],
)
def test_promtool_accepts_the_config_and_the_alerts_fire_when_they_should(arguments):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_datasource_is_the_one_that_ray_asks_for():
    file = MONITORING / "grafana/provisioning/datasources/prometheus.yml"
    (source,) = yaml.safe_load(file.read_text())["datasources"]
    assert source["name"] == DEFAULT_PROMETHEUS_NAME


def test_the_phases_add_up_to_the_step_and_a_flat_step_leaves_the_last_gap():
    rows = LatestRows(now=0)
    times = {"kind": "train", "wait_seconds": 10, "train_seconds": 3, "publish_seconds": 1, "save_seconds": 2}
    rows.take(times | {"reward": 0.25, "logprob_gap": 0.01, "wait_seconds/weights": 1}, now=14)
    rows.take(times | {"reward": 0.5, "logprob_gap": None, "wait_seconds/generation": 7}, now=28)
    rows.take({"kind": "eval", "reward": 0.75}, now=30)
    assert {labels.get("phase", name): value for name, value, labels in rows.readings(now=35)} == {
        "generation": 7,
        "wait": 3,
        "train": 3,
        "publish": 1,
        "save": 2,
        "reward": 0.5,
        "eval_reward": 0.75,
        "logprob_gap": 0.01,
        "seconds_since_progress": 5,
    }


def test_a_runs_label_is_ascii():
    assert run_label(Config(model="m", output="/runs/für 2", env={"url": "http://127.0.0.1"})) == "/runs/f%C3%BCr 2"
