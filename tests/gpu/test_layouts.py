"""Complete runs in each way that GPUs can be divided. Without a GPU the same runs use the CPU, and gloo for NCCL."""

import signal

import pytest
import torch

from rlray.cluster.local import private_ray
from tests import runs, tiny
from tests.marks import needs_vllm
from tests.system.drivers import Threaded

pytestmark = [pytest.mark.gpu, pytest.mark.slow, needs_vllm]
GPUS = torch.cuda.device_count()
# For each layout, the GPUs that it needs and its settings. An actor on the CPU makes the precision fp32.
LAYOUTS = {
    "shared": (1, {"learner": {"gpus": 0.65}, "generators": {"gpus": 0.35}}),
    "4-bit lora": (
        1,
        {"learner": {"gpus": 0.65}, "generators": {"gpus": 0.35}, "lora": {"rank": 4, "quantize": "nf4"}},
    ),
    "broadcast": (2, {}),
    "broadcast into host memory": (2, {"generators": {"vllm": {"gpu_memory_utilization": 0.5}}}),
    "two ranks": (2, {"learner": {"workers": 2}, "generators": {"gpus": 0, "engine": "transformers"}}),
    "tensor-parallel": (2, {"learner": {"gpus": 0}, "generators": {"gpus": 2}}),
    "all at once": (4, {"learner": {"workers": 2}, "generators": {"gpus": 2}}),
}
BROADCASTING = {"broadcast", "broadcast into host memory", "all at once"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A Ray cluster. Without real GPUs it has logical ones, so the actors are placed in the same way."""
    with private_ray(tmp_path_factory.mktemp("ray"), include_dashboard=False, num_gpus=GPUS or 4):
        yield


def logprobs_under(model_folder, token_ids):
    return torch.tensor(tiny.plain_logprobs(tiny.load_plain(model_folder), token_ids)[1:])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_generators_sample_the_learners_weights_after_a_kill_and_a_resume(
    cluster, configure, dataset, tmp_path, layout
):
    needed_gpus, settings = LAYOUTS[layout]
    if 0 < GPUS < needed_gpus:
        pytest.skip(f"needs {needed_gpus} GPUs")
    gate = tmp_path / "gate"
    gate.touch()  # Rewards are slow while this file exists, so the run cannot end before the kill.
    settings = settings | {
        "env": dataset([{"prompt": f"question {index}", "gate": str(gate)} for index in range(7)]),
        "generators": {"engine": "vllm", "batching": {"max_size": 4}} | settings.get("generators", {}),
        "precision": {"dtype": "auto"},
        # At this rate the replies would soon be all alike. Flat steps have no gap, and would hide a stale engine.
        "loss": {"entropy": 0.3},
    }
    train = {"max_staleness": 0, "lr": 1e-2}

    run = Threaded(configure(**settings, train=train | {"steps": 12}))
    run.advance(2)
    run.signal("generator", signal.SIGKILL)
    gate.unlink()
    run.finish()
    assert run.status()["restarts"] == 1

    gate.touch()  # The resumed run then lasts until the learner has been told of its generator, and can broadcast.
    config = configure(**settings, train=train | {"steps": 15})
    Threaded(config).finish()

    runs.assert_accounted(config, rows=7)
    metrics = runs.metrics(config)
    in_fp32 = not GPUS or 0 in (config.learner.gpus, config.generators.gpus)
    assert max(row["logprob_gap"] for row in metrics) < (1e-3 if in_fp32 else 0.1)
    assert (metrics[-1]["weight_transport"] == "broadcast") == (layout in BROADCASTING)
    # The weights have moved far enough for a stale engine to have shown in the gap.
    token_ids = runs.episodes(config)[0]["segments"][0]["token_ids"]
    change = logprobs_under(config.output / "model", token_ids) - logprobs_under(config.model, token_ids)
    assert change.abs().mean() > 0.3
