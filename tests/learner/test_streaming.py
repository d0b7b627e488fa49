"""A step that trains its groups as they arrive equals one that waits for its entire batch."""

import itertools
from pathlib import Path

import pytest
import torch

from rlray.config import LoraConfig
from rlray.learner.learner import Learner
from tests import tiny as t
from tests.groups import advantages_of, make_group, streamed_gradient
from tests.presets import REWARD_PRESETS

OWN = Path(__file__).parents[1] / "algorithms" / "own.py"
LOSSES = {name: {"type": name} for name in REWARD_PRESETS}
LOSSES |= {name: {"aggregation": name, "mask_truncated": True} for name in ("token", "sequence", "group", "constant")}
LOSSES |= {
    "all terms": {"kl": 0.1, "entropy": 0.1, "sampler_kl": 0.1, "discount": 0.5},
    "kl in the reward": {"kl": 0.1, "kl_in": "reward", "advantage": "centered"},
    "own objective": {"objective": f"{OWN}:reinforce"},
    "lora": {"kl": 0.1},
}


@pytest.fixture(scope="module")
def groups(tiny):
    """They differ in size and length. One is flat, and one has an unscored episode."""
    model = t.load_plain(tiny)
    return [
        make_group(0, [1, 0, 3, None, 2], model),
        make_group(1, [1, 1], model),
        make_group(2, [0, 1], model, prompt=5),
    ]


@pytest.mark.parametrize("name", LOSSES)
def test_the_gradient_and_the_metrics_do_not_depend_on_the_order_of_arrival(configure, tiny, groups, name):
    config = configure(loss=LOSSES[name], learner={"micro_batch_tokens": 120})
    learner = Learner(config, t.spec_of(tiny, lora=LoraConfig(rank=4 if name == "lora" else 0)))
    learner.step(groups, advantages_of(groups, config), 1)  # Now the policy differs from its reference.
    expected_metrics, expected = streamed_gradient(learner, config, [groups])
    assert expected.norm() > 0
    arrivals = [[[group] for group in order] for order in itertools.permutations(groups)]
    for parts in [*arrivals, [groups[1:], groups[:1]]]:
        metrics, gradient = streamed_gradient(learner, config, parts)
        assert (gradient - expected).norm() < 1e-5 * expected.norm()
        for key in expected_metrics.keys() - {"computed_tokens", "busiest_rank_tokens"}:
            assert (metrics[key] or 0) == pytest.approx(expected_metrics[key] or 0, rel=1e-4, abs=1e-5), key


@pytest.mark.parametrize("max_grad_norm", [None, 0.01])
def test_the_update_is_that_of_the_entire_batch_also_if_the_last_group_is_flat(configure, tiny, groups, max_grad_norm):
    config = configure(train={"optimizer": "sgd", "lr": 1, "max_grad_norm": max_grad_norm})
    advantages = advantages_of(groups, config)
    entire = Learner(config, t.spec_of(tiny))
    expected = entire.step(groups, advantages, 1)
    streamed = Learner(config, t.spec_of(tiny))
    streamed.accumulate(groups[::2], advantages[::2], 1)
    metrics = streamed.step(groups[1:2], advantages[1:2], 1)
    assert metrics["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-5)
    assert metrics["computed_tokens"] == expected["computed_tokens"]  # The groups of a part share their prefixes.
    for found, wanted in zip(streamed.model.module.parameters(), entire.model.module.parameters(), strict=True):
        assert torch.allclose(found, wanted, atol=1e-6, rtol=0)


def test_the_fresh_gap_leaves_out_groups_that_older_weights_sampled(configure, tiny):
    model = t.load_plain(tiny)
    stale = make_group(0, [1, 0], version=3)
    fresh = make_group(1, [1, 0], model, version=4)
    learner = Learner(configure(train={"lr": 0, "steps": 9}), t.spec_of(tiny))
    alone = learner.step([fresh], [[1.0, -1.0]], 5)
    both = learner.step([stale, fresh], [[1.0, -1.0]] * 2, 5)
    assert both["fresh_logprob_gap"] == pytest.approx(alone["logprob_gap"], rel=1e-4)
    assert both["logprob_gap"] > 5 * both["fresh_logprob_gap"]
    assert learner.step([stale, fresh], [[1.0, -1.0]] * 2, 6)["fresh_logprob_gap"] is None
