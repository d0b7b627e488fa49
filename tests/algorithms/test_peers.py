"""The losses and advantages against trl's and torchrl's own code."""

import pytest
import torch
from datasets import Dataset
from tensordict import TensorDict
from torchrl.data.postprocs import DensifyReward
from torchrl.objectives.llm.grpo import GRPOLoss, MCAdvantage
from trl import GRPOConfig, GRPOTrainer

from rlray.algorithms.advantages import make_estimator, rewards_to_go
from rlray.algorithms.loss import Loss
from rlray.config import LossConfig
from rlray.learner.learner import Learner
from rlray.models.spec import ModelSpec
from tests import tiny as t
from tests.groups import advantages_of, flat_gradient, make_group

# What trl calls the same thing. Its `grpo` is a mean over sequences, and its `epsilon_high` is CISPO's cap itself.
MATCHING = {
    "grpo": ({}, {"loss_type": "dapo"}),
    "by sequence": ({"aggregation": "sequence"}, {"loss_type": "grpo"}),
    "plain KL": ({"kl_weighted": False}, {"loss_type": "dapo", "use_bias_correction_kl": False}),
    "entropy": ({"entropy": 0.03}, {"loss_type": "dapo", "entropy_coef": 0.03}),
    "dapo": ({"type": "dapo"}, {"loss_type": "dapo", "epsilon_high": 0.28}),
    "dr_grpo": ({"type": "dr_grpo"}, {"loss_type": "dr_grpo"}),
    "gspo": (
        {"type": "gspo"},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    ),
    "cispo": ({"type": "cispo"}, {"loss_type": "cispo", "epsilon_high": 5.0}),
    "low cispo": ({"type": "cispo", "clip_high": 0.2}, {"loss_type": "cispo", "epsilon_high": 1.2}),
}
PROMPT = 12


@pytest.fixture(scope="module")
def batch(tiny):
    """A policy that has left its reference, groups of one or two turns, and the same as trl's padded inputs."""
    policy = t.load_plain(tiny)
    reference = t.load_plain(tiny)
    for moved, far in zip(policy.parameters(), t.perturbed(tiny, 0).parameters(), strict=True):
        moved.data.lerp_(far.data, 0.1)
    rewards = [[1, 0, 0.5, 0.2], [0.3] * 4, [0, 2, 1, 0]]
    groups = [make_group(id, each, policy, turns=2, prompt=PROMPT - 4) for id, each in enumerate(rewards)]
    segments = [segment for group in groups for episode in group.trajectories for segment in episode.segments]

    def padded(values):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(each[PROMPT:]) for each in values], batch_first=True)

    inputs = {
        "prompt_ids": torch.tensor([segment.token_ids[:PROMPT].tolist() for segment in segments]),
        "prompt_mask": torch.ones(len(segments), PROMPT, dtype=torch.long),
        "completion_ids": padded(segment.token_ids for segment in segments).long(),
        "completion_mask": padded([1] * len(segment.token_ids) for segment in segments),
        "tool_mask": padded(segment.loss_mask for segment in segments).long(),
        "old_per_token_logps": padded(segment.logprobs for segment in segments),
        "ref_per_token_logps": padded(t.plain_logprobs(reference, segment.token_ids, 0.7) for segment in segments),
    }
    assert len(segments) == 12
    assert inputs["tool_mask"].sum() < inputs["completion_mask"].sum()
    return policy.state_dict(), groups, inputs | {"num_items_in_batch": inputs["tool_mask"].sum()}


@pytest.mark.parametrize("name", MATCHING)
def test_loss_and_gradient_match_trl(configure, tiny, tmp_path, batch, name):
    (ours, theirs) = MATCHING[name]
    (weights, groups, inputs) = batch
    config = configure(
        loss={"type": "grpo", "kl": 0.1} | ours, sampling={"max_tokens": 40}, learner={"micro_batch_tokens": 64}
    )
    learner = Learner(config, ModelSpec(tiny))
    advantages = advantages_of(groups, config)
    learner.model.module.load_state_dict(weights)
    metrics = learner.backward(groups, advantages)

    settings = {"beta": 0.1, "temperature": 0.7, "max_completion_length": 40, "use_bias_correction_kl": True} | theirs
    arguments = GRPOConfig(tmp_path, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[], **settings)
    trainer = GRPOTrainer(
        str(tiny), lambda completions, **_: [], arguments, train_dataset=Dataset.from_dict({"prompt": ["a"] * 8})
    )
    trainer.model.float().eval().load_state_dict(weights)
    loss = trainer._compute_loss(trainer.model, inputs | {"advantages": torch.tensor(advantages).flatten()})
    loss.backward()

    gradient = flat_gradient(learner)
    expected = torch.cat([parameter.grad.flatten() for parameter in trainer.model.parameters()])
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert (gradient - expected).abs().max() < 1e-5
    assert (gradient - expected).norm() / expected.norm() < 1e-5
    for key in ("kl", "entropy"):
        assert metrics[key] == pytest.approx(trainer._metrics["eval"][key][-1], abs=1e-5)
        assert metrics[key] > 0.01
    assert metrics["logprob_gap"] > 0.1
    assert metrics["clip_share"] > 0.02 or name == "cispo"


def test_the_clipped_objective_matches_torchrl():
    logprobs, sampler, advantages = torch.randn(3, 200, generator=torch.Generator().manual_seed(0))
    logprobs = (sampler + 0.3 * logprobs).requires_grad_()
    tokens = TensorDict(logprobs=logprobs, sampler_logprobs=sampler, advantages=advantages, entropies=sampler)
    ours, _ = Loss(LossConfig(type="dapo"))(tokens)
    theirs, _ = GRPOLoss(clip_epsilon=(0.2, 0.28))._compute_policy_objective(logprobs - sampler, advantages)
    assert torch.allclose(ours, theirs, atol=1e-5)
    assert torch.allclose(*(torch.autograd.grad(each.sum(), logprobs)[0] for each in (ours, theirs)), atol=1e-5)


def episodes(rewards):
    """A group whose turns earn these rewards, and the same as torchrl's steps."""
    group = make_group(0, [sum(each) for each in rewards])
    for episode, each in zip(group.trajectories, rewards, strict=True):
        for turn, reward in zip(episode.turns, each, strict=True):
            turn.rewards = [reward]
    done = torch.tensor([[index == len(each) - 1] for each in rewards for index in range(len(each))])
    after = {"reward": torch.tensor([[float(reward)] for each in rewards for reward in each]), "done": done}
    return group, TensorDict({"query": torch.zeros(len(done), dtype=torch.long), "next": after}, [len(done)])


def test_rewards_to_go_stop_at_each_episodes_end():
    group, steps = episodes([[1], [0, 5], [1, 0, 2]])
    assert [rewards_to_go(episode, 0.5) for episode in group.trajectories[::-1]] == [[1.5, 1, 2], [2.5, 5], [1]]
    assert DensifyReward(discount=0.5)(steps)["next", "reward"].flatten().tolist() == [1, 2.5, 5, 1.5, 1, 2]


@pytest.mark.parametrize("discount", [None, 0.5, 1.0])
def test_advantages_match_torchrl(discount):
    group, steps = episodes([[1], [0, 5], [1, -3, 2], [0.5]])
    ours = make_estimator(LossConfig(discount=discount))(group)
    if discount is None:
        theirs = MCAdvantage(4, trajectory_return="sum").inv(steps)
        ours = [[value] * len(episode.turns) for value, episode in zip(ours, group.trajectories, strict=True)]
    else:
        theirs = MCAdvantage(4).inv(DensifyReward(discount=discount)(steps))
    assert [x for row in ours for x in row] == pytest.approx(theirs["advantage"].flatten().tolist(), abs=1e-5)
