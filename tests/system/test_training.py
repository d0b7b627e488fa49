"""Whole runs on real Ray, with real engines and a real OpenEnv server."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest
import ray
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rlray
from rlray.cli import main
from rlray.cluster.links import GeneratorLinks, RayObjects
from rlray.cluster.local import private_ray
from rlray.weights.shared_memory import locate
from tests import runs
from tests.marks import needs_vllm
from tests.runs import episodes, metrics, versions, wait_for
from tests.system import scraping


def game_settings(games, engine, count, staleness):
    """A run of 16 steps with evaluations, on episodes of three turns from the OpenEnv server at `games`."""
    return {
        "env": {"url": games, "reset": {"turns": 3, "delay": 0.1}},
        "train": {"steps": 16, "max_staleness": staleness},
        "generators": {"count": count, "engine": engine, "max_episodes": 16},
        "eval": {"tasks": 4, "every": 6},
        "checkpoint": {"snapshot_every": 1},
        "weights": {"bucket_mb": 0.2},
    }


@pytest.fixture
def agent_port_taken():
    """Holds the default port of Ray's dashboard agent, as another Ray on the machine would."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Another Ray has it already.
            stack.enter_context(socket.create_server(("127.0.0.1", 52365)))
        yield


@needs_vllm
@pytest.mark.slow
@pytest.mark.usefixtures("agent_port_taken")
def test_a_vllm_run_is_exact_and_shows_in_the_dashboard_and_in_prometheus(command, configure, games, tmp_path):
    with scraping.prometheus(tmp_path / "prometheus") as prometheus:
        config = configure(**game_settings(games, "vllm", 1, 2), monitor={"prometheus_port": prometheus.target})
        variables = {"RAY_AUTH_TOKEN": prometheus.token, "RAY_metrics_report_interval_ms": "1000"}
        run = command(config, env=os.environ | variables)
        run.advance(2)
        assert_no_torch_in_the_buffer(run)
        with scraping.frozen(games):
            scraping.assert_state_is_shown(run, prometheus)
        run.finish()
        scraping.assert_queries_find_series(prometheus, config)
    assert "State:" not in run.output
    assert_trained_within_the_bound(config)


def test_a_taken_metrics_port_is_named_before_ray_starts(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        with pytest.raises(rlray.UserError, match=f"prometheus_port: {port} is taken"), private_ray(tmp_path, port):
            pass


@pytest.mark.parametrize("staleness", [pytest.param(0, marks=pytest.mark.slow), 2])
def test_a_run_trains_on_exactly_what_was_sampled_within_the_staleness_bound(start, configure, games, staleness):
    config = configure(**game_settings(games, "transformers", 2, staleness))
    run = start(config)
    run.advance(2)
    assert_no_torch_in_the_buffer(run)
    assert run.finish() == config.output / "model"
    assert_trained_within_the_bound(config)


def assert_no_torch_in_the_buffer(run):
    buffer = psutil.Process(run.actors("buffer")[0]["pid"])
    assert not any("libtorch" in mapping.path for mapping in buffer.memory_maps())


def spans_a_step(episode, step):
    """Whether the episode was running from before the step's training began until after it ended."""
    return episode["started"] < step["started"] < step["started"] + step["train_seconds"] < episode["finished"]


def assert_trained_within_the_bound(config):
    staleness = config.train.max_staleness
    assert (config.output / "report.html").is_file()
    runs.assert_accounted(config)
    runs.assert_exact(config)
    recorded = episodes(config)
    steps = metrics(config)
    assert len({row["generator"] for row in recorded}) == config.generators.count
    assert sorted(row["step"] for row in metrics(config, "eval")) == [0, 6, 12, 16]
    assert max(row["staleness_max"] for row in steps) == staleness
    overlapped = any(spans_a_step(episode, step) for episode in recorded for step in steps)
    if staleness:
        assert overlapped
        assert any(len(versions(row)) > 1 for row in recorded)
    else:
        assert not overlapped
        assert max(row["logprob_gap"] for row in steps) < 1e-4


def test_a_finished_run_is_shown_exported_and_evaluated_again(start, configure, dataset, tmp_path, capsys):
    config = configure(
        env=dataset(12, holdout=0.34), eval={"tasks": 64}, checkpoint={"every": 2}, monitor={"tensorboard": True}
    )
    start(config).finish()
    runs.assert_accounted(config)
    curve = EventAccumulator(str(config.output / "tensorboard")).Reload().Scalars("train/reward")
    assert [point.value for point in curve] == pytest.approx([row["reward"] for row in metrics(config)])
    capsys.readouterr()
    assert main(["status", str(config.output), "--json"]) == 0
    assert json.loads(capsys.readouterr().out).items() >= {"state": "done", "step": 4, "actors": []}.items()

    assert main(["export", str(config.output), str(tmp_path / "second"), "--step", "2"]) == 0
    assert main(["export", str(config.output), str(tmp_path / "last")]) == 0
    assert runs.weight_distance(tmp_path / "last", config.output / "model") == 0
    assert runs.weight_distance(tmp_path / "second", config.output / "model") > 0

    before = metrics(config, "eval")
    result = rlray.evaluate(config.model_copy(update={"model": str(tmp_path / "last")}))
    assert (result["tasks"], result["reward"]) == (4, pytest.approx(before[-1]["reward"]))
    assert metrics(config, "eval") == before


def test_a_bad_row_is_the_users_error_and_not_a_restart(start, configure, dataset):
    run = start(configure(env=dataset([{"prompt": "a"}, {"question": "b"}])))
    with pytest.raises(rlray.UserError, match="row 2: there is no column 'prompt'"):
        run.finish()
    assert (run.status()["state"], run.status()["restarts"]) == ("failed", 0)


def test_train_reports_a_long_row_and_a_missing_column_before_it_loads_weights(
    start, configure, dataset, tiny, tmp_path
):
    model = tmp_path / "model"
    shutil.copytree(tiny, model)
    save_file({}, model / "model.safetensors")  # Loading this would be another error.
    rows = [{"prompt": "a"}, {"prompt": "b"}, {"prompt": "c" * 600}]
    with pytest.raises(rlray.UserError, match=r"(?s)row 1: env.reward.*answer.*rows.jsonl, row 3: the prompt has"):
        start(configure(model=model, env=dataset(rows) | {"reward": "gsm8k"})).finish()


@needs_vllm
@pytest.mark.slow
def test_two_ranks_broadcast_to_tensor_parallel_vllm(start, configure):
    config = configure(
        train={"max_staleness": 0},
        learner={"workers": 2},
        generators={"engine": "vllm", "vllm": {"tensor_parallel_size": 2}},
        weights={"transport": "collective", "bucket_mb": 0.2},
        checkpoint={"snapshot_every": 1},
    )
    run = start(config)
    run.until(lambda: run.count("Worker_TP") == 2)
    run.finish()
    runs.assert_accounted(config)
    runs.assert_exact(config)
    assert all(row["weight_transport"] == "broadcast" and row["logprob_gap"] < 1e-4 for row in metrics(config))


def test_a_child_of_an_actor_reads_rays_objects_without_a_copy(cluster):
    """That is how vLLM's workers read a weight version."""

    @ray.remote
    def read_through_a_child(array):
        file_range, private = locate([array, array.copy()])
        reader = "import sys, os; print(os.pread(os.open(sys.argv[1], 0), 8, int(sys.argv[2])).hex())"
        first_bytes = subprocess.check_output([sys.executable, "-c", reader, file_range.path, str(file_range.offset)])
        return bytes.fromhex(first_bytes.decode()), np.array_equal(file_range.map(), array), private

    arrays = [np.random.default_rng(seed).integers(256, size=2**20 + 64, dtype=np.uint8) for seed in range(2)]
    for array, handle in zip(arrays, [RayObjects().put(array) for array in arrays], strict=True):
        assert ray.get(read_through_a_child.remote(handle)) == (array[:8].tobytes(), True, None)


def test_deltas_are_wanted_only_while_a_generator_is_on_another_node(cluster):
    @ray.remote(num_cpus=0)
    class Generator:  # It can fake another node.
        def __init__(self, node):
            self.node = node

        def node_id(self):
            return self.node or RayObjects().node

    links = GeneratorLinks()
    actors = {"near": Generator.remote(None), "far": Generator.remote("another node")}
    for names, expected in ((["near"], False), (["near", "far"], True), ([], False)):
        links.set_handles({name: actors[name] for name in names})
        wait_for(lambda: len(links.nodes()) == len(links.handles), 60)
        assert RayObjects(links).spans_nodes() == expected
