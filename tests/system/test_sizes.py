"""Runs on real Ray with long episodes, on GPUs that have to be planned for, and with too little memory."""

import logging
import os

import pytest
from transformers import Qwen3Config

from rlray import Config, RunError
from rlray.cluster.local import private_ray
from rlray.cluster.sizing import sized_on_ray
from rlray.learner.packing import tree_of
from tests import runs, tiny
from tests.chat.families import tokenizer_for
from tests.marks import needs_logical_gpus
from tests.real_models import write_config
from tests.runs import episodes, metrics
from tests.system.drivers import Threaded

CORRIDOR = """
from rlray import History, Outcome, user

class Corridor:
    def reset(self, task):
        return History([user("Walk on.")])

    def step(self, reply):
        return Outcome([user("Another room. " * 37)], reward=sum(map(ord, reply.content)) % 7 / 7)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Ray with four logical GPUs. A fake nvidia-smi says that each has 80 GiB."""
    folder = tmp_path_factory.mktemp("programs")
    (folder / "nvidia-smi").write_text("#!/bin/sh\necho '81559 MiB, 9.0'\n")
    (folder / "nvidia-smi").chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
        with private_ray(tmp_path_factory.mktemp("ray"), include_dashboard=False, num_gpus=4):
            yield


ON_CPUS = {"learner": {"gpus": 0}, "generators": {"gpus": 0}}


@needs_logical_gpus
def test_a_run_is_sized_for_the_cards_that_its_nodes_report(cluster, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    model = str(write_config(tmp_path, "Qwen/Qwen3-8B"))
    env = {"path": "rows.jsonl", "reward": "gsm8k"}
    config = Config(model=model, output="run", env=env, sampling={"max_tokens": 8192})
    planned = sized_on_ray(config, shared_cluster=False)
    assert (planned.learner.workers, planned.learner.offload) == (2, "optimizer")
    assert planned.generators.count * planned.generators.gpus == 2
    assert "Settings for these GPUs: learner.workers=2" in caplog.text


@pytest.mark.slow
def test_a_group_of_30_turns_and_16k_tokens_trains_on_default_settings(cluster, tmp_path):
    tokenizer = tokenizer_for("qwen3")
    sizes = {"max_position_embeddings": 2**15, "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    model = tiny.make_model(tmp_path / "model", Qwen3Config(**tiny.SIZES | sizes))
    tokenizer.save_pretrained(model)
    (model / "generation_config.json").unlink()
    (tmp_path / "corridor.py").write_text(CORRIDOR)
    config = Config(
        model=str(model),
        output=tmp_path / "run",
        env={"type": "python", "code": f"{tmp_path}/corridor.py:Corridor", "max_turns": 30},
        sampling={"max_tokens": 16},
        train={"steps": 1, "groups_per_step": 1},
        eval={"tasks": 0},  # 64 such episodes, twice, would take an hour.
        **ON_CPUS,
    )
    Threaded(config).finish()

    runs.assert_accounted(config)
    recorded = episodes(config)
    assert [len(episode["turns"]) for episode in recorded] == [30] * config.train.group_size
    lengths = [len(episode["segments"][-1]["token_ids"]) for episode in recorded]
    assert min(lengths) > 16_000
    (row,) = metrics(config)
    assert row["logprob_gap"] < 1e-4
    assert row["grad_norm"] > 0
    one_tree = tree_of([segment["token_ids"] for episode in recorded for segment in episode["segments"]])
    assert row["computed_tokens"] < 1.2 * len(one_tree.token_ids)


@pytest.mark.slow
def test_a_learner_that_runs_out_of_memory_names_the_settings_to_change(cluster, configure, tmp_path):
    """The injected fault is an objective that asks for an exabyte."""
    objective = "import torch\n\ndef greedy(*arguments, **others):\n    return torch.empty(2**60, dtype=torch.uint8)"
    (tmp_path / "greedy.py").write_text(objective)
    config = configure(loss={"objective": f"{tmp_path}/greedy.py:greedy"}, recovery={"max_restarts": 0}, **ON_CPUS)
    with pytest.raises(RunError, match=r"The learner ran out of memory.*learner\.activation_checkpointing=true"):
        Threaded(config).finish()
