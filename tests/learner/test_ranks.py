"""Two real FSDP2 ranks against one. All cases share one pair of processes."""

import pickle
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Qwen3MoeConfig

from rlray import Config, UserError
from rlray.algorithms.aggregation import Episode
from rlray.buffer.messages import BatchPart
from rlray.config import LoraConfig
from rlray.data.packed import TokenCounts
from rlray.data.trajectory import Group
from rlray.learner.learner import Learner
from rlray.learner.model_files import check_same_model
from rlray.learner.packing import Sample, pack
from rlray.learner.ranks import Ranks
from rlray.learner.shares import LocalTokens, divide, load_share, split_into_calls
from rlray.models.source import find_model
from rlray.models.spec import ModelSpec, named_weights
from rlray.store.run_folder import RunFolder
from tests import tiny as t
from tests.adapters import make_adapter
from tests.architectures import ALIBI
from tests.families import make_family
from tests.groups import advantages_of, chain, flat_gradient, make_group, streamed_gradient
from tests.presets import REWARD_PRESETS

MODELS = ["tied", "recomputed", "experts", "sinks", "hybrid", "padded"]
LORAS = {"lora": (torch.float32, None), "nf4": (torch.float32, "nf4"), "bf16 lora": (torch.bfloat16, None)}
STARTS = {"full from an adapter": LoraConfig(), "lora from an adapter": LoraConfig(rank=6)}
LOSSES = {name: {"type": name} for name in REWARD_PRESETS} | {
    "all terms": {"type": "gspo", "aggregation": "group", "discount": 0.5, "kl": 0.1, "entropy": 0.1, "sampler_kl": 0.1}
}


def settings(loss=(), optimizer="adamw", updates_per_step=1, **learner):
    train = {"lr": 1e-3, "max_grad_norm": 0.05, "optimizer": optimizer, "updates_per_step": updates_per_step}
    env = {"url": "http://127.0.0.1"}
    learner = {"micro_batch_tokens": 80} | learner
    return Config(
        model="m", output="o", env=env, sampling={"temperature": 0.7}, train=train, learner=learner, loss=dict(loss)
    )


def batches(folder):
    model = t.load_plain(folder)
    uneven = [make_group(0, [0] * 6, model), make_group(1, [0] * 2, model, prompt=200), make_group(2, [0] * 2, model)]
    return {
        "uneven": (uneven, [[1.0, -1.0, 0.5, None, -0.5, 2.0], [1.0, -1.0], [0.0, 0.0]]),
        "idle rank": ([make_group(3, [0, 0], model, turns=1)], [[1.0, None]]),
    }


def flat(tensors):
    return torch.cat([tensors[name].detach().flatten() for name in sorted(tensors)])


def lora_cases(folder, model):
    """Each starts from one rank's checkpoint, whose adapter is no longer zero."""
    cases = {}
    both = list(batches(model).values())
    for name, (dtype, quantize) in LORAS.items():
        config = settings({"kl": 0.1}, activation_checkpointing=name != "lora")
        spec = ModelSpec(model, dtype=dtype, lora=LoraConfig(rank=4, quantize=quantize))
        one = Learner(config, spec)
        one.step(*both[0], 1)
        one.stage_checkpoint().add_to_checkpoint(RunFolder(folder / name).root)
        cases[name] = {
            "config": config,
            "spec": spec,
            "checkpoint": folder / name,
            "gradients": both,
            "steps": both[:1],
        }
        cases[name] |= {"save": folder / f"saved-{name}", "model": folder / f"model-{name}"}
    return cases | {"new lora": {key: cases["lora"][key] for key in ("config", "spec")}}


def starting_adapter_cases(folder):
    """Both kinds of run from an adapter on experts and on a replaced head. Each steps away from its reference."""
    base = make_family(folder / "base", "mixtral")
    options = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    make_adapter(folder / "start", t.load_plain(base), modules_to_save=["lm_head"], **options)
    source = find_model({"model": str(folder / "start"), "trust_remote_code": False})
    steps = [batches(base)["uneven"]] * 2
    cases = {}
    for name, lora in STARTS.items():
        spec = ModelSpec.from_source(source, lora=lora)
        cases[name] = {"config": settings({"kl": 0.1}), "spec": spec, "steps": steps, "model": folder / name}
    return cases


@pytest.fixture(scope="module")
def two(tmp_path_factory, tiny, untied):
    folder = tmp_path_factory.mktemp("ranks")
    experts = Qwen3MoeConfig(**t.SIZES, num_experts=3, num_experts_per_tok=1, moe_intermediate_size=32)
    models = {
        "tied": tiny,
        "recomputed": untied,
        "experts": t.make_model(folder / "experts", experts),
        "sinks": make_family(folder / "sinks", "gpt_oss"),
        "hybrid": make_family(folder / "hybrid", "qwen3_next"),
        "padded": t.make_model(folder / "padded", ALIBI),
    }
    cases = {}
    for name, model in models.items():
        both = list(batches(model).values())
        config = settings(activation_checkpointing=name == "recomputed")
        cases[name] = {"config": config, "spec": ModelSpec(model), "gradients": both, "steps": both[:1]}
        cases[name]["save"] = folder / f"saved-{name}"
    one = Learner(settings(), ModelSpec(tiny))
    one.step(*cases["tied"]["steps"][0], 1)
    one.stage_checkpoint().add_to_checkpoint(RunFolder(folder / "alone").root)
    plain = {key: cases["tied"][key] for key in ("config", "spec", "steps")}
    cases["from one"] = plain | {"checkpoint": folder / "alone"}
    cases["from two"] = plain | {"checkpoint": cases["tied"]["save"]}
    cases["bf16"] = plain | {"spec": ModelSpec(tiny, dtype=torch.bfloat16), "gradients": cases["tied"]["steps"]}
    # The policy starts from a checkpoint, so that it differs from its reference. The lone episode has two segments.
    model = t.load_plain(tiny)
    mixed = [make_group(0, [1, 0, 3, None, 2, 0.5], model), make_group(1, [1, 1], model), make_group(2, [0, 1], model)]
    lone = ([make_group(4, [0, 0, 1], model)], [[None, None, [1.0, -1.0, 2.0]]])
    idle = batches(tiny)["idle rank"]
    for name, loss in LOSSES.items():
        config = settings(loss)
        gradients = [(mixed, advantages_of(mixed, config)), lone, idle]
        cases[name] = {
            "config": config,
            "spec": ModelSpec(tiny),
            "checkpoint": folder / "alone",
            "gradients": gradients,
            "streamed": [[mixed[2:], mixed[1:2], mixed[:1]]],
        }
    cases["reward"] = plain | {"config": settings({"kl": 0.1, "kl_in": "reward"}, "sgd"), "penalised": mixed}
    cases |= lora_cases(folder, tiny)
    cases |= starting_adapter_cases(folder)
    cases["lora"]["streamed"] = [[mixed[:1], mixed[2:], mixed[1:2]]]
    two_updates = settings({"type": "tis", "clip": 1e-3}, "sgd", updates_per_step=2)
    cases["two updates"] = plain | {"config": two_updates, "steps": [(mixed, advantages_of(mixed, two_updates))]}
    (folder / "cases").write_bytes(pickle.dumps(cases))

    command = [sys.executable, "-m", "tests.learner.ranks", folder]
    ranks = [subprocess.Popen([*command, rank], cwd=Path(__file__).parents[2]) for rank in "01"]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return {name: cases[name] | {"found": found} for name, found in torch.load(folder / "results").items()}


def alone(case, batch):
    learner = Learner(case["config"], case["spec"], case.get("checkpoint"))
    metrics = learner.backward(*batch)
    return learner, metrics, flat_gradient(learner)


@pytest.mark.parametrize("name", STARTS)
def test_two_ranks_start_from_an_adapter_as_one_does(two, name):
    case = two[name]
    one = Learner(case["config"], case["spec"])
    for batch, found in zip(case["steps"], case["found"]["steps"], strict=True):
        expected = one.step(*batch, 1)
        for key in ("loss", "kl", "grad_norm"):
            assert found[key] == pytest.approx(expected[key], rel=1e-3, abs=1e-6), key
    assert expected["kl"] > 1e-4
    saved = t.plain_logprobs(t.load_plain(case["model"]), [5, 6, 7, 8])[1:]
    assert saved == pytest.approx(case["found"]["probe"], abs=1e-4)


@pytest.mark.parametrize("index", [0, 1], ids=["uneven", "idle rank"])
@pytest.mark.parametrize("name", [*MODELS, "lora", "nf4"])
def test_two_ranks_give_the_gradient_of_one_and_each_holds_half(two, name, index):
    case = two[name]
    learner, expected_metrics, expected = alone(case, case["gradients"][index])
    metrics, gradient = case["found"]["gradients"][index]
    held = case["found"]["held"]
    assert (gradient - expected).norm() / expected.norm() < 1e-4
    for key in ("loss", "logprob_gap", "clip_share", "trained_tokens"):
        assert metrics[key] == pytest.approx(expected_metrics[key], abs=1e-5)
    assert (metrics["busiest_rank_tokens"] == metrics["computed_tokens"]) == (index == 1)
    assert sum(held) == len(expected)
    assert max(held) < 0.6 * len(expected)
    assert case["found"]["shares"] == learner.model.shares_prefixes == (name != "padded")


@pytest.mark.parametrize("name", LOSSES)
def test_two_ranks_give_the_gradient_of_one_under_each_preset(two, name):
    case = two[name]
    for batch, (metrics, gradient) in zip(case["gradients"], case["found"]["gradients"], strict=True):
        _, expected_metrics, expected = alone(case, batch)
        assert (gradient - expected).norm() <= 1e-5 * expected.norm()
        for key in ("loss", "entropy", "kl", "sampler_kl", "clip_share", "ess", "trained_tokens"):
            assert (metrics[key] or 0) == pytest.approx(expected_metrics[key] or 0, rel=1e-5, abs=1e-5)
    assert name != "all terms" or metrics["kl"] > 1e-3
    metrics, gradient = case["found"]["gradients"][0]
    assert metrics["busiest_rank_tokens"] < metrics["computed_tokens"]
    assert gradient.norm() > 0


@pytest.mark.parametrize("name", [*LOSSES, "lora"])
def test_two_ranks_that_stream_a_step_give_the_gradient_of_one_rank_on_the_entire_batch(two, name):
    case = two[name]
    learner = Learner(case["config"], case["spec"], case["checkpoint"])
    groups = [group for part in case["streamed"][0] for group in part]
    expected_metrics, expected = streamed_gradient(learner, case["config"], [groups])
    ((metrics, gradient),) = case["found"]["streamed"]
    assert (gradient - expected).norm() < 1e-5 * expected.norm()
    assert metrics["loss"] == pytest.approx(expected_metrics["loss"], abs=1e-5)


def test_two_ranks_take_the_same_decoupled_updates_as_one(two):
    case = two["two updates"]
    learner = Learner(case["config"], case["spec"])
    expected = learner.step(*case["steps"][0], 1)
    assert case["found"]["steps"][0]["loss"] == pytest.approx(expected["loss"], abs=1e-5)
    assert torch.allclose(flat(named_weights(learner.model.module)), flat(case["found"]["weights"]), atol=1e-7, rtol=0)


def test_each_rank_loads_the_tokens_of_its_own_episodes_only(two):
    first, second = two["tied"]["found"]["loaded"][0]
    # The unscored episode and the flat group are loaded by neither.
    assert first == [(0, 0), (0, 1), (0, 2), (0, 4), (0, 5)]
    assert second == [(1, 0), (1, 1)]


def test_two_ranks_take_the_same_kl_from_the_reward_and_the_same_sgd_step(two):
    case = two["reward"]
    learner = Learner(case["config"], case["spec"])
    groups = learner.with_kl_in_rewards(case["penalised"])
    rewards, metrics = case["found"]["penalised"]
    assert rewards == pytest.approx([reward for group in groups for reward in group.rewards], abs=1e-5)
    assert metrics["kl"] == pytest.approx(learner.backward([], [])["kl"], abs=1e-5)
    learner.step(*case["steps"][0], 1)
    assert torch.allclose(flat(named_weights(learner.model.module)), flat(case["found"]["weights"]), atol=1e-7, rtol=0)


@pytest.mark.parametrize("name", ["bf16", "bf16 lora"])
def test_in_bf16_the_gradient_is_close_and_kept_in_fp32(two, name):
    *_, expected = alone(two[name], two[name]["gradients"][0])
    found = two[name]["found"]["gradients"][0][1]
    assert torch.cosine_similarity(found, expected, 0) > 0.95
    assert found.dtype == expected.dtype == torch.float32


def published(learner):
    return flat({name: tensor for bucket in learner.weights().buckets() for name, tensor in bucket.tensors()})


def test_a_new_adapter_is_the_same_on_any_number_of_ranks(two):
    case = two["new lora"]
    assert torch.equal(published(Learner(case["config"], case["spec"])), flat(case["found"]["weights"]))


@pytest.mark.parametrize("name", ["lora", "nf4"])
def test_an_adapter_goes_from_one_rank_to_two_and_back_and_is_merged(two, name):
    case = two[name]
    (batch,) = two[name]["steps"]
    merged = t.load_plain(case["model"])
    assert case["found"]["probe"] == pytest.approx(t.plain_logprobs(merged, [5, 6, 7, 8])[1:], abs=1e-4)
    unbroken = Learner(case["config"], case["spec"])
    resumed = Learner(case["config"], case["spec"], case["save"])
    for learner in (unbroken, unbroken, unbroken, resumed):
        learner.step(*batch, 1)
    assert (published(unbroken) - published(resumed)).abs().mean() < 1e-6
    assert resumed.updates == 3


@pytest.mark.parametrize("name", MODELS)
def test_a_two_rank_checkpoint_is_a_model_folder_and_resumes_on_one(two, name):
    case = two[name]
    (batch,) = two[name]["steps"]
    assert len(list(case["save"].glob("optimizer/rank-*"))) == len(list(case["save"].glob("model/model-*"))) == 2
    saved = t.load_plain(case["save"] / "model")
    assert torch.equal(flat(named_weights(saved)), flat(case["found"]["weights"]))
    assert case["found"]["probe"] == pytest.approx(t.plain_logprobs(saved, [5, 6, 7, 8])[1:], abs=1e-4)

    unbroken = Learner(case["config"], case["spec"])
    resumed = Learner(case["config"], case["spec"], case["save"])
    assert unbroken.step(*batch, 1)["grad_norm"] == pytest.approx(case["found"]["steps"][0]["grad_norm"], rel=1e-4)
    for learner in (unbroken, resumed):
        learner.step(*batch, 1)
    ends = [flat(named_weights(learner.model.module)) for learner in (unbroken, resumed)]
    assert (ends[0] - ends[1]).abs().mean() < 1e-6
    assert resumed.updates == 2


@pytest.mark.parametrize("name", ["from one", "from two"])
def test_two_ranks_resume_from_any_checkpoint(two, name):
    case = two[name]
    (batch,) = two[name]["steps"]
    unbroken = Learner(case["config"], case["spec"])
    for _ in range(2):
        unbroken.step(*batch, 1)
    assert (flat(named_weights(unbroken.model.module)) - flat(case["found"]["weights"])).abs().mean() < 1e-6


def tree_size(episodes):
    samples = [Sample(segment, 1.0) for episode in episodes for segment in episode.trajectory.segments]
    return sum(len(tree.token_ids) for tree in pack(samples, 10**6))


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_ranks_get_about_equal_tokens_however_unequal_the_groups(ranks):
    groups = [make_group(id, [0] * 16, prompt=5 + 60 * (id % 3)) for id in range(8)]
    episodes = [Episode(group, index) for group in groups for index in range(16)]
    shares = divide(episodes, LocalTokens(), ranks, shares_prefixes=True)
    assert len(shares) == ranks
    assert [position for share in shares for position in share] == list(range(len(episodes)))
    loads = [tree_size(episodes[share.start : share.stop]) for share in shares]
    assert max(loads) < 1.15 * sum(loads) / ranks


@pytest.mark.parametrize("shares_prefixes", [True, False])
@pytest.mark.parametrize(("size", "expected"), [(0, [0, 0, 0, 0]), (2, [1, 1, 0, 0]), (8, [2, 2, 2, 2])])
def test_one_group_is_spread_over_more_ranks_than_there_are_groups(size, expected, shares_prefixes):
    group = Group("task", 0, [chain([10 + index] * 20, [-1.0] * 20) for index in range(size)])
    episodes = [Episode(group, index) for index in range(size)]
    assert [len(share) for share in divide(episodes, LocalTokens(), 4, shares_prefixes)] == expected


@pytest.mark.parametrize(
    ("length", "expected"), [(2000, [80]), (2**18 - 1, [1] * 80), (2**13, [32, 32, 16]), (2**21, [1] * 80)]
)
def test_a_call_for_tokens_is_bounded_by_its_tokens_and_not_by_its_episodes(length, expected):
    batch = BatchPart(1, [], {7: TokenCounts(0, [length] * 80, [length] * 80)}, is_last=True)
    keys = [(7, index) for index in range(80)]
    calls = list(split_into_calls(batch, keys))
    assert [len(call) for call in calls] == expected
    assert [key for call in calls for key in call] == keys


def on_simulated_ranks(function, values):
    """Calls `function(ranks, value)` for each value, in threads that stand in for ranks on different machines."""
    barrier = threading.Barrier(len(values), timeout=60)
    gathered = [None] * len(values)

    class ThreadRanks(Ranks):
        def all_gather(self, value):
            gathered[self.rank] = value
            barrier.wait()
            result = list(gathered)
            barrier.wait()
            return result

    with ThreadPoolExecutor(len(values)) as pool:
        return [pool.submit(function, ThreadRanks(rank, len(values)), value) for rank, value in enumerate(values)]


def test_ranks_whose_self_checks_disagree_still_train_each_episode_once():
    groups = [make_group(0, [0] * 8, prompt=400), make_group(1, [0] * 8, prompt=5)]
    episodes = [Episode(group, index) for group in groups for index in range(8)]
    assert divide(episodes, LocalTokens(), 2, True) != divide(episodes, LocalTokens(), 2, False)

    def positions(ranks, shares_prefixes):
        return [position for position, _ in load_share(episodes, LocalTokens(), ranks, shares_prefixes)]

    first, second = on_simulated_ranks(positions, [True, False])
    assert first.result() + second.result() == list(range(16))


def test_ranks_with_different_revisions_of_the_model_all_refuse_it(tiny, tmp_path):
    def check(ranks, folder):
        check_same_model("org/model", folder, ranks)

    same = shutil.copytree(tiny, tmp_path / "same")
    assert [rank.exception() for rank in on_simulated_ranks(check, [tiny, same])] == [None, None]

    revised = shutil.copytree(tiny, tmp_path / "revised")
    weights = load_file(tiny / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"] *= 1.01
    save_file(weights, revised / "model.safetensors", {"format": "pt"})
    for rank in on_simulated_ranks(check, [tiny, same, revised]):
        with pytest.raises(UserError, match=r"different weights for org/model.* rank 2 in .*revised"):
            rank.result()
