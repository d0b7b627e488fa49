"""Whole runs in each way that GPUs can be divided. Without a GPU the same runs use the CPU, and gloo for NCCL."""

import signal

import pytest
import torch

from rlray.cluster.local import private_ray
from tests import runs
from tests import tiny as t
from tests.marks import needs_vllm
from tests.system.drivers import Threaded

pytestmark = [pytest.mark.gpu, pytest.mark.slow, needs_vllm]
GPUS = torch.cuda.device_count()
# The GPUs that each takes, and its settings. A part on the CPU makes the precision fp32.
LAYOUTS = {
    "shared": (1, {"learner": {"gpus": 0.65}, "generators": {"gpus": 0.35}}),
    "4-bit lora": (
        1,
        {"learner": {"gpus": 0.65}, "generators": {"gpus": 0.35}, "lora": {"rank": 4, "quantize": "nf4"}},
    ),
    "broadcast": (2, {"weights": {"transport": "collective"}}),
    "two ranks": (2, {"learner": {"workers": 2}, "generators": {"gpus": 0, "engine": "transformers"}}),
    "tensor-parallel": (2, {"learner": {"gpus": 0}, "generators": {"gpus": 2}}),
    "all at once": (4, {"learner": {"workers": 2}, "generators": {"gpus": 2}, "weights": {"transport": "collective"}}),
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Without GPUs it has logical ones, so the actors are placed in the same way."""
    with private_ray(tmp_path_factory.mktemp("ray"), include_dashboard=False, num_gpus=GPUS or 4):
        yield


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_run_follows_its_weights_through_a_killed_generator_and_a_resume(cluster, configure, dataset, tmp_path, name):
    gpus, settings = LAYOUTS[name]
    if 0 < GPUS < gpus:
        pytest.skip(f"needs {gpus} GPUs")
    (gate := tmp_path / "gate").touch()  # Rewards are slow while it is there.
    settings = settings | {
        "env": dataset([{"prompt": f"question {index}", "gate": str(gate)} for index in range(7)]),
        "generators": {"engine": "vllm", "batching": {"max_size": 4}} | settings.get("generators", {}),
        "precision": {"dtype": "auto"},
    }
    run = Threaded(config := configure(**settings, train={"steps": 12, "max_staleness": 0, "lr": 1e-2}))
    run.advance(2)
    run.signal("generator", signal.SIGKILL)
    gate.unlink()
    run.finish()
    assert run.status()["restarts"] == 1
    Threaded(config := configure(**settings, train={"steps": 14, "max_staleness": 0, "lr": 1e-2})).finish()

    runs.assert_accounted(config, rows=7)
    rows = runs.metrics(config)
    exact = not GPUS or 0 in (config.learner.gpus, config.generators.gpus)
    assert max(row["logprob_gap"] or 0 for row in rows) < (1e-3 if exact else 0.1)
    assert (rows[-2]["weight_transport"] == "broadcast") == (config.weights.transport == "collective")
    # The weights have moved far enough for a stale engine to have shown in the gap.
    ids = runs.episodes(config)[0]["segments"][0]["token_ids"]
    before, after = (
        torch.tensor(t.plain_logprobs(t.load_plain(at), ids)[1:]) for at in (config.model, config.output / "model")
    )
    assert (after - before).abs().mean() > 0.3
