"""The packed learner against a plain padded implementation that shares none of its code."""

import statistics

import pytest
import torch

from rlray.learner import model as model_module
from rlray.learner import tree_attention
from rlray.learner.advantages import group_advantages
from rlray.learner.learner import Learner
from tests import tiny as t
from tests.architectures import ARCHITECTURES
from tests.groups import make_group

REWARDS = [[1, 0, 0.5, 0.2, 1, 0], [0.3, 0.3, 0.3], [0, None, 1, 0.25, 0.5, 0.1], [2, 0]]


def padded_gradient(model, groups):
    rows = []
    for group in groups:
        mean, std = statistics.mean(group.rewards), statistics.stdev(group.rewards)
        for play in (play for play in group.trajectories if play.reward is not None):
            rows += [(segment, (play.reward - mean) / (std + 1e-6)) for segment in play.segments]

    def pad(values):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(value) for value in values], batch_first=True)

    ids, present = pad([s.token_ids for s, _ in rows]), pad([[1] * len(s.token_ids) for s, _ in rows])
    mask, old = pad([s.loss_mask for s, _ in rows])[:, 1:], pad([s.logprobs for s, _ in rows])[:, 1:]
    advantages = torch.tensor([float(advantage) for _, advantage in rows])[:, None]
    logits = model(input_ids=ids, attention_mask=present).logits[:, :-1] / 0.7
    ratio = (logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0] - old).exp()
    loss = -(torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages) * mask).sum() / mask.sum()
    loss.backward()
    return loss.item(), torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def compare(config, folder, prompt=30):
    plain = t.load_plain(folder)
    groups = [make_group(id, rewards, plain, prompt=prompt) for id, rewards in enumerate(REWARDS)]
    loss, expected = padded_gradient(plain, groups)
    learner = Learner(config, t.spec_of(folder))
    figures = learner.backward(groups, [group_advantages([p.reward for p in g.trajectories]) for g in groups])
    gradient = torch.cat([parameter.grad.flatten().cpu() for parameter in learner.model.module.parameters()])
    assert (gradient - expected).norm() / expected.norm() < 1e-4
    assert figures["loss"] == pytest.approx(loss, abs=1e-5)
    assert 0.1 < figures["clip_share"] < 0.9
    return learner, figures


@pytest.mark.parametrize("budget", [1, 40, 64, 100, 257, 100_000])
@pytest.mark.parametrize("folder", ["tiny", "untied"])
def test_the_gradient_does_not_depend_on_the_budget(request, configure, folder, budget):
    learner, _ = compare(configure(learner={"micro_batch_tokens": budget}), request.getfixturevalue(folder))
    assert learner.model.shares_prefixes


@pytest.mark.parametrize("block", [1, 7, 128])
def test_nor_on_attention_blocks_and_logit_chunks(configure, tiny, monkeypatch, block):
    monkeypatch.setattr(tree_attention, "MIN_BLOCK", block)
    monkeypatch.setattr(tree_attention, "MAX_BLOCKS", 200)
    monkeypatch.setattr(model_module, "CHUNK_LOGITS", block * t.VOCAB)
    compare(configure(), tiny, prompt=200)


@pytest.mark.parametrize(("architecture", "shares"), ARCHITECTURES)
def test_a_model_that_cannot_do_tree_attention_falls_back_with_a_notice(
    configure, tmp_path, caplog, architecture, shares
):
    learner, _ = compare(configure(), t.make_model(tmp_path / "model", architecture))
    assert learner.model.shares_prefixes == shares == ("cannot share prefixes" not in caplog.text)


def test_logits_are_computed_only_where_a_token_is_trained_and_a_chunk_at_a_time(configure, tiny, monkeypatch):
    monkeypatch.setattr(model_module, "CHUNK_LOGITS", 10 * t.VOCAB)
    learner, group, rows, kept = Learner(configure(), t.spec_of(tiny)), make_group(0, [1, 0, 2, 3]), [], []
    learner.model.module.lm_head.register_forward_hook(lambda _, inputs, logits: rows.append(len(logits)))
    segments = [segment for play in group.trajectories for segment in play.segments]
    (tree,) = learner.model.pack([model_module.Sample(segment, 1.0) for segment in segments], 4096)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        learner.model.logprobs(tree, 1.0)
    contexts = {tuple(s.token_ids[:i]) for s in segments for i, trained in enumerate(s.loss_mask) if trained}
    assert max(rows) == 10 and sum(rows) == len(contexts) > 30
    assert sum(len(x) for x in kept if x.ndim == 2 and x.shape[1] == t.VOCAB and len(x) != 128) <= 10
