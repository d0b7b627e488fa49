"""The settings that `train` and `check` choose for the GPUs that they find. The GPUs here are only descriptions."""

import pytest
import torch

from rlray import Config, UserError
from rlray.cluster.resources import Node, needs_of
from rlray.cluster.sizing import find_hardware, sized
from rlray.config import left_to_the_plan
from rlray.errors import is_out_of_memory
from rlray.models.footprint import model_sizes
from rlray.monitor.memory import Card
from rlray.planning.hardware import GIB, Hardware
from rlray.planning.out_of_memory import out_of_memory
from tests.real_models import write_config

NODE = Hardware.uniform(8, 80 * GIB)


@pytest.fixture(scope="module")
def seven_b(tmp_path_factory):
    """Makes a config for Qwen2.5-7B with episodes of 16k tokens."""
    folder = write_config(tmp_path_factory.mktemp("7b"), "Qwen/Qwen2.5-7B-Instruct")

    def make(generators=None, **sections):
        env = {"path": "rows.jsonl", "reward": "gsm8k"}
        generators = {"max_context": 16384} | (generators or {})
        sampling = {"max_tokens": 14000}
        return Config(model=str(folder), output="run", env=env, sampling=sampling, generators=generators, **sections)

    return make


@pytest.fixture(scope="module")
def sizes(seven_b):
    return model_sizes(seven_b())


def gpus_used(config):
    return config.learner.workers * config.learner.gpus + config.generators.count * config.generators.gpus


def test_settings_that_are_left_out_follow_the_plan_and_the_others_stay(seven_b, sizes, caplog):
    caplog.set_level("INFO")
    config = sized(seven_b(learner={"micro_batch_tokens": 3000}), sizes, NODE, shared_cluster=False)
    assert config.learner.micro_batch_tokens == 3000
    assert config.learner.activation_checkpointing is True
    assert config.learner.workers > 1
    assert gpus_used(config) == 8
    assert "learner.activation_checkpointing=true" in caplog.text
    assert "may not fit" not in caplog.text


def test_a_setting_that_the_user_gives_its_default_value_is_not_planned(seven_b, sizes, caplog):
    config = sized(seven_b(learner={"activation_checkpointing": False}), sizes, NODE, shared_cluster=False)
    assert config.learner.activation_checkpointing is False
    assert "The run may not fit 8 GPUs of 80 GiB. A learner rank needs" in caplog.text


def test_on_a_shared_cluster_more_generators_have_to_be_asked_for(seven_b, sizes):
    cluster = Hardware.uniform(64, 80 * GIB)
    assert sized(seven_b(), sizes, cluster, shared_cluster=True).generators.count == 1
    assert sized(seven_b({"count": "auto"}), sizes, cluster, shared_cluster=True).generators.count == "auto"


def test_a_run_whose_weights_alone_are_too_large_is_refused(seven_b, sizes):
    with pytest.raises(UserError, match=r"does not fit 2 GPUs of 24 GiB.*`rlray plan` says what would"):
        sized(seven_b(), sizes, Hardware.uniform(2, 24 * GIB), shared_cluster=False)


def test_a_saved_config_still_leaves_to_the_plan_what_the_user_did(seven_b):
    config = seven_b(learner={"workers": 1})
    assert "learner.workers" not in left_to_the_plan(config)
    assert left_to_the_plan(Config(**config.to_dict())) == left_to_the_plan(config)


def test_each_role_is_sized_for_the_smallest_card_that_it_may_get(seven_b):
    nodes = [Node(name, 8, 4, {"pool": name}) for name in "abc"]
    cards = [Card(gib * GIB, has_bf16=True) for gib in (80, 48, 24)]
    config = seven_b({"labels": {"pool": "in(a,b)"}}, learner={"labels": {"pool": "a"}})
    needs = needs_of(config, nodes, training=True)
    hardware = find_hardware(needs, nodes, cards)
    assert (hardware.gpus, hardware.rank_memory, hardware.generator_memory) == (8, 80 * GIB, 48 * GIB)
    assert find_hardware(needs, nodes, [None, *cards[1:]]) is None


def test_an_allocators_failure_names_the_settings_that_are_left_to_change(seven_b):
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(repr(caught.value))
    assert is_out_of_memory(repr(torch.OutOfMemoryError("Tried to allocate 2.00 GiB")))
    assert is_out_of_memory("ValueError: max_num_seqs (1024) exceeds available Mamba cache blocks (600).")
    assert not is_out_of_memory(repr(RuntimeError("CUDA error: an illegal memory access was encountered")))

    message = out_of_memory("learner", seven_b(), str(caught.value))
    assert "learner.activation_checkpointing=true" in message
    assert "learner.offload=optimizer" in message
    frugal = seven_b(learner={"activation_checkpointing": True, "offload": "optimizer"})
    assert "in this order: a learner.micro_batch_tokens below 2048; learner.tree" in out_of_memory(
        "learner", frugal, ""
    )
