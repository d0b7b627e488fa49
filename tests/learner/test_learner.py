import math

import pytest
import torch

from rlray.config import TrainConfig
from rlray.errors import RunError
from rlray.learner.learner import Learner, learning_rate
from rlray.learner.publisher import make_probe
from rlray.store.run_folder import RunFolder
from tests import tiny as t
from tests.families import make_family
from tests.groups import flat_gradient, make_group

ADVANTAGES = [[1.0, -1.0]]


def weights(learner):
    return torch.cat([parameter.detach().flatten() for parameter in learner.model.module.parameters()])


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [1, 1, 1]), ("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 0.75, 0.25])],
)
def test_the_rate_warms_up_and_decays(schedule, rates):
    train = TrainConfig(steps=5, lr=1, warmup_steps=2, schedule=schedule)
    assert [learning_rate(train, step) for step in range(1, 6)] == pytest.approx([0.5, 1, *rates])


def test_sgd_takes_a_plain_step_for_each_part_of_the_batch_at_the_steps_rate(configure, tiny):
    train = {"optimizer": "sgd", "lr": 0.04, "warmup_steps": 4}
    configs = [configure(train=train | {"updates_per_step": n}, loss={"type": "grpo"}) for n in (2, 1)]
    split, plain = (Learner(config, t.spec_of(tiny)) for config in configs)
    groups = [make_group(id, [1, 0], t.load_plain(tiny)) for id in range(2)]
    for group in groups:
        plain.backward([group], ADVANTAGES)
        expected = weights(plain) - 0.01 * flat_gradient(plain).to(t.DEVICE)
        plain.step([group], ADVANTAGES, 1)
        assert torch.allclose(weights(plain), expected, atol=1e-7)
    assert split.step(groups, ADVANTAGES * 2, 1)["lr"] == 0.01
    assert torch.allclose(weights(split), weights(plain), atol=1e-7)
    assert split.updates == 2


def test_adamw_with_zero_betas_moves_each_weight_by_the_rate(configure, tiny):
    learner = Learner(configure(train={"betas": (0, 0)}), t.spec_of(tiny))
    for id in range(2):
        before = weights(learner)
        learner.step([make_group(id, [1, 0], t.load_plain(tiny))], ADVANTAGES, 1)
    assert (weights(learner) - before).abs().median().item() == pytest.approx(1e-3, rel=1e-3)


def test_a_step_of_flat_groups_runs_nothing_and_logs_a_null_gap(configure, tiny):
    learner = Learner(configure(train={"weight_decay": 0.5}), t.spec_of(tiny))
    before = weights(learner)
    metrics = learner.step([make_group(0, [1, 1])], [[0.0, 0.0]], 1)
    assert (metrics["logprob_gap"], metrics["computed_tokens"], learner.updates) == (None, 0, 0)
    assert torch.equal(weights(learner), before)


def test_small_updates_add_up_under_bf16(configure, tiny):
    learner = Learner(configure(train={"lr": 1e-6}), t.spec_of(tiny, dtype=torch.bfloat16))
    group = make_group(0, [1, 0], t.load_plain(tiny), prompt=2)
    for _ in range(20):
        learner.step([group], ADVANTAGES, 1)
    moved = (learner.model.module.model.norm.weight - 1).abs()
    assert 1e-5 < moved.median() < 2.1e-5  # Up to 1e-6 a step. A bf16 weight of 1.0 would never move.


def test_weight_decay_and_clipping_reach_the_optimizer(configure, tiny):
    learner = Learner(configure(train={"lr": 0.1, "weight_decay": 0.5, "max_grad_norm": 1e-14}), t.spec_of(tiny))
    before = weights(learner)
    assert learner.step([make_group(0, [1, 0], t.load_plain(tiny))], ADVANTAGES, 1)["grad_norm"] > 0.1
    assert torch.allclose(weights(learner), before * 0.95, atol=1e-5)  # Adam's epsilon swamps the clipped gradient.


def test_a_nan_gradient_is_skipped_and_counted_and_then_stops_the_run(configure, tiny):
    learner = Learner(configure(), t.spec_of(tiny))
    group = make_group(0, [1, 0])
    before = weights(learner)
    for _ in range(2):
        assert learner.step([group], [[math.nan, 1.0]], 1)["skipped_updates"] == 1
    with pytest.raises(RunError, match="NaN or infinite 3 times"):
        learner.step([group], [[math.nan, 1.0]], 1)
    assert torch.equal(weights(learner), before)


def test_a_restored_learner_continues_bit_for_bit(configure, tiny, tmp_path):
    config = configure()
    group = make_group(0, [1, 0], t.load_plain(tiny))
    learner = Learner(config, t.spec_of(tiny))
    learner.step([group], ADVANTAGES, 1)
    torch.rand(3)
    learner.stage_checkpoint().add_to_checkpoint(RunFolder(tmp_path).root / "saved")
    expected = torch.rand(3)
    restored = Learner(config, t.spec_of(tiny), tmp_path / "saved")
    assert torch.equal(torch.rand(3), expected)
    for each in (learner, restored):
        each.step([group], ADVANTAGES, 1)
    assert torch.equal(weights(learner), weights(restored))
    assert restored.updates == 2


def test_published_weights_are_a_copy_in_bounded_buckets_with_a_probe(configure, tiny):
    config = configure(weights={"bucket_mb": 0.1, "probe_tolerance": 0.5})
    learner = Learner(config, t.spec_of(tiny))
    buckets = list(learner.weights().buckets())
    probe = make_probe(learner, 3, config.weights)
    torch.nn.init.zeros_(learner.model.module.lm_head.weight)
    assert all(bucket.data.nbytes <= 0.1 * 2**20 or len(bucket.entries) == 1 for bucket in buckets)
    sent = dict(pair for bucket in buckets for pair in bucket.tensors())
    plain = t.load_plain(tiny)
    assert sent.keys() == dict(plain.named_parameters()).keys()
    assert all(torch.equal(sent[name], parameter) for name, parameter in plain.named_parameters())
    assert probe.gap(t.plain_logprobs(plain, probe.token_ids)[1:]) < 1e-5
    assert probe.tolerance == 0.5


def test_a_routers_bias_is_published_unrounded_under_bf16(configure, tmp_path):
    learner = Learner(configure(), t.spec_of(make_family(tmp_path / "model", "glm4_moe"), dtype=torch.bfloat16))
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    bias = learner.model.module.get_buffer(name).copy_(torch.tensor([5.001, 5.002, 5.003, 5.004]))
    sent = dict(pair for bucket in learner.weights().buckets() for pair in bucket.tensors())
    assert sent.pop(name).tolist() == bias.tolist()
    assert {tensor.dtype for tensor in sent.values()} == {torch.bfloat16}


def test_activation_checkpointing_keeps_less_and_gives_the_same_weights(configure, tiny):
    group = make_group(0, [1, 0], t.load_plain(tiny), prompt=200)
    kept = []
    ends = []
    for recompute in (False, True):
        learner = Learner(configure(learner={"activation_checkpointing": recompute}), t.spec_of(tiny))
        kept.append([])
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept[-1].append(x.numel()) or x, lambda x: x):
            learner.step([group], ADVANTAGES, 1)
        ends.append(weights(learner))
    assert sum(kept[1]) < sum(kept[0]) / 4
    assert torch.equal(*ends)
