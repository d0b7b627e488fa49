"""Each part of the loss, on numbers that can be checked by hand or against a plain forward pass."""

import math
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

from rlray import Config, UserError
from rlray.algorithms.advantages import alternating, make_estimator
from rlray.algorithms.loss import Loss, summarise
from rlray.commands.smoke import smoke_config
from rlray.config import LossConfig
from rlray.data.trajectory import Group
from rlray.learner import head
from rlray.learner.learner import Learner
from rlray.models.spec import ModelSpec
from tests import tiny as t
from tests.groups import advantages_of, chain, flat_gradient, make_group
from tests.presets import REWARD_PRESETS

OWN = Path(__file__).with_name("own.py")


def advantages(rewards, **settings):
    return make_estimator(LossConfig(**settings))(make_group(0, rewards))


def token(sampler=0.2, advantage=1.0, proximal=None, **settings):
    """The loss of a token that now has probability 0.4, and its slope in the log-prob."""
    values = {"logprobs": 0.4, "sampler_logprobs": sampler, "reference_logprobs": 0.1}
    tokens = TensorDict({name: torch.tensor([math.log(value)]) for name, value in values.items()})
    tokens.update({"advantages": torch.tensor([advantage]), "entropies": torch.tensor([2.0])})
    if proximal:
        tokens["proximal_logprobs"] = torch.tensor([math.log(proximal)])
    logprobs = tokens["logprobs"].requires_grad_()
    losses, metrics = Loss(LossConfig(**{"type": "grpo"} | settings))(tokens)
    assert not any(metric.requires_grad for metric in metrics.values())
    return losses.item(), torch.autograd.grad(losses.sum(), logprobs)[0].item()


def on_policy(tiny, *lengths, finish="stop"):
    """A group whose ratios are 1, so that a token's loss is minus its advantage."""
    model = t.load_plain(tiny)
    rows = [[10 + length] * length for length in lengths]
    return Group("t", 0, [chain(ids, t.plain_logprobs(model, [1, 7, *ids], 0.7)[2:], finish) for ids in rows])


@pytest.mark.parametrize("name", REWARD_PRESETS)
def test_a_preset_only_fills_in_defaults_and_its_saved_form_means_the_same(configure, name):
    config = configure(loss={"type": name, "clip_high": None, "mask_ratio": [0.5, 2]})
    assert config.loss.model_dump().items() >= (REWARD_PRESETS[name] | {"clip_high": None}).items()
    assert Config(**config.to_dict()).loss == config.loss


@pytest.mark.parametrize(
    ("section", "settings"),
    [
        ("loss", {"type": ["dapo"]}),
        ("loss", {"objective": "clip"}),
        ("loss", {"advantage": "own.py:"}),
        ("loss", {"mask_ratio": [2, 0.5]}),
        ("loss", {"ratio": "sequence", "type": "tis"}),
        ("loss", {"weight_cap": 5, "type": "grpo"}),
        ("train", {"updates_per_step": 3}),
    ],
)
def test_senseless_settings_are_refused(configure, section, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        configure(**{section: settings})


@pytest.mark.parametrize(
    ("settings", "preset"),
    [
        ({}, "auto"),
        ({"kl": 0.1, "advantage": "centered"}, "auto"),
        ({"objective": "decoupled"}, "auto"),
        ({"weight_cap": 5, "clip_high": 0.28}, "auto"),
        ({"clip": 0.2}, "grpo"),
        ({"clip_high": 0.28}, "grpo"),
        ({"ratio": "sequence"}, "grpo"),
        ({"mask_ratio": (0.5, 2)}, "grpo"),
        ({"objective": "clipped"}, "grpo"),
    ],
)
def test_a_config_that_shapes_the_clip_and_names_no_preset_still_means_grpo(configure, settings, preset):
    loss = configure(loss=settings).loss
    assert loss == LossConfig(type=preset, **settings)
    assert loss.objective == {"auto": "decoupled", "grpo": "clipped"}[preset]


def test_later_updates_of_a_step_are_clipped_against_the_weights_that_it_began_with(configure, tiny):
    model = t.load_plain(tiny)
    groups = [make_group(0, [1, 0], model), make_group(0, [1, 0], model)]
    config = configure(train={"updates_per_step": 2, "optimizer": "sgd", "lr": 0.02}, loss={"type": "tis"})
    advantages = [[1.0, -1.0]] * 2
    metrics = Learner(config, t.spec_of(tiny)).step(groups, advantages, 1)

    # The same two updates with plain Transformers.
    def logprobs():
        for episode, advantage in zip(groups[0].trajectories, advantages[0], strict=True):
            (segment,) = episode.segments
            ids = torch.tensor(segment.token_ids).long()
            scores = (model(ids[None]).logits[0, :-1] / 0.7).log_softmax(-1).gather(1, ids[1:, None])[:, 0]
            mask = torch.tensor(segment.loss_mask[1:])
            yield scores[mask], torch.tensor(segment.logprobs[1:])[mask], advantage

    proximal = [scores.detach() for scores, _, _ in logprobs()]
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    losses = []
    for _ in range(2):
        terms = []
        for (scores, sampler, advantage), before in zip(logprobs(), proximal, strict=True):
            ratios = (scores - before).exp()
            gain = torch.minimum(ratios * advantage, ratios.clamp(0.8, 1.2) * advantage)
            terms.append(-(before - sampler).exp().clamp(max=2) * gain)
        loss = torch.cat(terms).mean()
        losses.append(loss.item())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert metrics["loss"] == pytest.approx(sum(losses) / 2, abs=1e-5)
    assert metrics["clip_share"] > 0


def test_each_estimator_gives_the_advantages_worked_out_by_hand():
    for kind in ("standardized", "centered", "leave_one_out", "best"):
        assert advantages([0.35] * 8, advantage=kind) == [0.0] * 8
    assert max(map(abs, advantages([0.35] * 7 + [0]))) < 3
    spread = math.sqrt(1 / 3) + 1e-6
    assert advantages([1, None, 0, 1]) == pytest.approx([1 / 3 / spread, None, -2 / 3 / spread, 1 / 3 / spread])
    assert advantages([1, None, 0, 1], advantage="centered") == pytest.approx([1 / 3, None, -2 / 3, 1 / 3])
    assert advantages([1, None, 0, 1], advantage="leave_one_out") == [0.5, None, -1, 0.5]
    assert advantages([2, None, 3, 1, 2], type="sft", best_k=2) == [1, None, 1, 0, 0]
    assert advantages([0, 1, 0], type="sft", best_k=2) == [0, 1, 0]
    assert make_group(0, [1, None]).problem


def test_with_a_discount_each_turn_gets_its_own_advantage():
    # Each turn but the last earns 0.5, so the rewards-to-go are [2] and [1, 1].
    assert advantages([2, 1.5, None], advantage="leave_one_out", discount=0.5) == [[1], [-1, -1], None]
    assert advantages([2, 1.5], type="sft", discount=0.5) == [[1], [0, 0]]


@pytest.mark.parametrize(
    ("settings", "loss", "slope"),
    [
        ({}, -1.2, 0),
        ({"clip": 0.5}, -1.5, 0),
        ({"type": "dapo"}, -1.28, 0),
        ({"advantage": -1.0}, 2, 2),
        ({"sampler": 0.8, "advantage": -1.0, "type": "dapo"}, 0.8, 0),
        ({"sampler": 1e-44}, -1.2, 0),
        ({"type": "cispo"}, -2 * math.log(0.4), -2),
        ({"type": "cispo", "clip_high": 0.2}, -1.2 * math.log(0.4), -1.2),
        ({"type": "auto", "sampler": 0.4 / 1.3}, -1.3, -1.3),
        ({"type": "auto", "sampler": 0.4 / 50, "advantage": -1.0}, 2, 2),
        ({"type": "tis", "sampler": 1e-44}, -2, -2),
        ({"type": "tis", "sampler": 0.8}, -0.5, -0.5),
        ({"type": "tis", "sampler": 0.1, "weight_cap": None}, -4, -4),
        ({"type": "tis", "proximal": 0.25}, -1.25 * 1.2, 0),
        ({"type": "tis", "proximal": 0.25, "advantage": -1.0}, 2, 2),
        ({"type": "tis", "proximal": 0.36, "sampler": 0.12}, -2 * 0.4 / 0.36, -2 * 0.4 / 0.36),
        ({"type": "mis", "sampler": 0.25}, -1.6, -1.6),
        ({"type": "mis", "sampler": 0.1}, 0, 0),
        ({"type": "dppo", "sampler": 0.25}, -1.6 * math.log(0.4), -1.6),
        ({"type": "dppo", "sampler": 0.1}, 0, 0),
        ({"type": "dppo", "sampler": 0.1, "advantage": -1.0}, 4 * math.log(0.4), 4),
        ({"type": "dppo", "sampler": 0.8}, -0.5 * math.log(0.4), -0.5),
        ({"type": "dppo", "sampler": 0.8, "advantage": -1.0}, 0, 0),
        ({"type": "dppo", "sampler": 0.1, "entropy": 0.1}, -0.2, 0),
        ({"type": "sft"}, -math.log(0.4), -1),
        ({"objective": f"{OWN}:reinforce"}, -math.log(0.4), -1),
        ({"advantage": -1.0, "mask_ratio": (0.5, 1.9), "sampler_kl": 1}, 0, 0),
        ({"advantage": -1.0, "mask_ratio": (0.5, 2.1)}, 2, 2),
        ({"sampler": 0.9, "mask_ratio": (0.5, 2)}, 0, 0),
        ({"advantage": 0.0, "entropy": 0.1}, -0.2, 0),
        ({"advantage": 0.0, "kl": 1, "kl_weighted": False}, math.log(4) - 0.75, 0.75),
        ({"advantage": 0.0, "kl": 1}, 2 * (math.log(4) - 0.75), 2 * math.log(4)),
        ({"advantage": 0.0, "kl": 1, "kl_in": "reward"}, 0, 0),
        ({"advantage": 0.0, "sampler_kl": 1, "kl_weighted": False}, math.log(2) - 0.5, 0.5),
        ({"advantage": 0.0, "sampler_kl": 1}, 2 * (math.log(2) - 0.5), 2 * math.log(2)),
    ],
)
def test_a_tokens_loss_and_slope_are_those_worked_out_by_hand(settings, loss, slope):
    assert token(**settings) == pytest.approx((loss, slope), abs=1e-6)


@pytest.mark.parametrize(("kind", "expected"), [("grpo", [1, 0, 0, 1, 0]), ("cispo", [1, 1, 0, 0, 0])])
def test_a_token_counts_as_clipped_only_where_the_clip_takes_hold(kind, expected):
    tokens = TensorDict(
        logprobs=torch.tensor([2, 2, 0.5, 0.5, 1.1]).log(), advantages=torch.tensor([1.0, -1, 1, -1, 1])
    )
    tokens.update({"sampler_logprobs": torch.zeros(5), "entropies": torch.zeros(5)})
    assert Loss(LossConfig(type=kind, clip_high=0.2))(tokens)[1]["clip_share"].tolist() == expected


def test_the_effective_sample_size_is_a_share_of_the_tokens():
    assert summarise({"trained_tokens": 2, "ratio": 1 + 3, "ratio_squared": 1 + 9})["ess"] == 0.8


@pytest.mark.parametrize(
    ("aggregation", "alone", "beside"),
    [("token", 0.1, 1 / 14), ("sequence", 0.5, 1 / 4), ("group", 0.1, 1 / 20), ("constant", 1 / 12, 1 / 24)],
)
def test_each_aggregation_averages_over_the_batch_and_not_over_micro_batches(
    configure, tiny, aggregation, alone, beside
):
    learner = Learner(configure(loss={"aggregation": aggregation}, learner={"micro_batch_tokens": 1}), t.spec_of(tiny))
    group = on_policy(tiny, 1, 9)
    flat = on_policy(tiny, 2, 2)
    assert learner.backward([group], [[-1.0, 0.0]])["loss"] == pytest.approx(alone, abs=1e-5)
    metrics = learner.backward([group, flat], [[-1.0, 0.0], [0.0, 0.0]])
    assert (metrics["loss"], metrics["trained_tokens"], metrics["ess"]) == pytest.approx((beside, 10, 1), abs=1e-5)


@pytest.mark.parametrize(("settings", "loss", "tokens"), [({"mask_truncated": True}, 1, 1), ({}, 2.5, 4)])
def test_a_reply_cut_by_length_can_be_left_out(configure, tiny, settings, loss, tokens):
    group = on_policy(tiny, 1)
    group.trajectories += on_policy(tiny, 3, finish="length").trajectories
    metrics = Learner(configure(loss=settings), t.spec_of(tiny)).backward([group], [[-1.0, -3.0]])
    assert (metrics["loss"], metrics["sampled_tokens"]) == pytest.approx((loss, tokens), abs=1e-4)


def test_sft_is_the_cross_entropy_of_the_chosen_episodes(configure, tiny):
    group = on_policy(tiny, 3, 5)
    metrics = Learner(configure(loss={"type": "sft"}), t.spec_of(tiny)).backward([group], [[1.0, 0.0]])
    assert metrics["loss"] == pytest.approx(-sum(group.trajectories[0].segments[0].logprobs) / 3, abs=1e-4)


def test_each_turn_trains_with_its_own_advantage_and_gspo_with_the_ratio_of_its_entire_episode(configure, tiny):
    model = t.load_plain(tiny)
    group = make_group(0, [None, None, 1], model)
    episode = group.trajectories[2]
    values = [1.0, -2.0, 5.0]
    assert len(episode.segments) == 2
    log_ratio = sum(
        now - then
        for s in episode.segments
        for now, then, trained in zip(t.plain_logprobs(model, s.token_ids, 0.7), s.logprobs, s.loss_mask, strict=True)
        if trained
    )
    credit = sum(value * (turn.end - turn.start) for value, turn in zip(values, episode.turns, strict=True))
    config = configure(loss={"type": "gspo", "clip": 0.9, "clip_high": 9}, learner={"micro_batch_tokens": 1})
    loss = Learner(config, t.spec_of(tiny)).backward([group], [[None, None, values]])["loss"]
    assert loss == pytest.approx(
        -math.exp(log_ratio / episode.sampled_tokens) * credit / episode.sampled_tokens, abs=1e-4
    )


def test_kl_in_the_reward_is_taken_from_each_turn(configure, tiny):
    model = t.load_plain(tiny)
    groups = [make_group(0, [1, None, 1], model), make_group(1, [0, 2], model)]
    learner = Learner(
        configure(loss={"kl": 0.5, "kl_in": "reward"}, learner={"micro_batch_tokens": 50}), t.spec_of(tiny)
    )
    learner.model.module.load_state_dict(t.perturbed(tiny, 0).state_dict())
    changed = learner.with_kl_in_rewards(groups)
    metrics = learner.backward([], [])
    total = tokens = 0
    for before, after in zip(*([p for g in each for p in g.trajectories] for each in (groups, changed)), strict=True):
        if before.reward is None:
            assert after.reward is None
            continue
        gaps = [
            torch.tensor(s.logprobs) - torch.tensor(t.plain_logprobs(model, s.token_ids, 0.7)) for s in before.segments
        ]
        kls = [gaps[turn.segment][turn.start : turn.end].sum().item() for turn in before.turns]
        assert [sum(turn.rewards) for turn in after.turns] == pytest.approx([0.5 - 0.5 * kl for kl in kls], abs=1e-4)
        assert after.reward == pytest.approx(before.reward - 0.5 * sum(kls), abs=1e-4)
        total = total + sum(kls)
        tokens = tokens + before.sampled_tokens
    assert metrics["kl"] == pytest.approx(total / tokens, abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "loads", "runs_flat"),
    [({}, 1, False), ({"kl": 0.1}, 2, True), ({"entropy": 0.1}, 1, True), ({"sampler_kl": 0.1}, 1, True)],
)
def test_the_reference_is_loaded_and_flat_groups_are_run_only_if_the_loss_needs_them(
    configure, tiny, monkeypatch, settings, loads, runs_flat
):
    loaded = []
    passes = []
    load = ModelSpec.load
    monkeypatch.setattr(ModelSpec, "load", lambda *arguments: loaded.append(load(*arguments)) or loaded[-1])
    learner = Learner(configure(loss=settings), t.spec_of(tiny))
    for model in loaded:
        model.model.register_forward_hook(lambda *_: passes.append(1))
    groups = learner.with_kl_in_rewards([make_group(0, [1, 0, 2]), make_group(1, [1, 1])])
    metrics = learner.step(groups, [[1.0, -1.0, 1.0], [0.0, 0.0]], 1)
    assert len(loaded) == len(passes) == loads
    assert (metrics["kl"] is None) == (loads == 1)
    assert (metrics["trained_tokens"] == metrics["sampled_tokens"]) == runs_flat


@pytest.mark.parametrize("weight", [0, 0.1])
def test_entropy_is_computed_a_chunk_at_a_time_and_has_a_gradient_only_as_a_bonus(configure, tiny, monkeypatch, weight):
    group = make_group(0, [1, 0, 2, 3])
    found = []
    learner = Learner(configure(loss={"entropy": weight}), t.spec_of(tiny))
    for rows in (1000, 5):
        monkeypatch.setattr(head, "CHUNK_LOGITS", rows * t.VOCAB)
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, kept=kept: kept.append(x) or x, lambda x: x):
            metrics = learner.backward([group], [[1e-30] * 4])
        found.append((metrics["entropy"], flat_gradient(learner)))
    assert sum(len(x) for x in kept if x.ndim == 2 and x.shape[1] == t.VOCAB and len(x) != 128) <= (20 if weight else 5)
    assert found[0][0] == pytest.approx(found[1][0])
    assert torch.allclose(found[0][1], found[1][1], atol=1e-6)
    assert (found[0][1].abs().max() > 1e-20) == bool(weight)


def test_a_users_advantage_function_gives_each_turn_its_value():
    assert advantages([1, 0, None], advantage=f"{OWN}:above_half") == [[1], [0, 0], None]


@pytest.mark.parametrize(
    ("key", "function", "message"),
    [
        ("advantage", "absent", "own.py has no function absent"),
        ("advantage", "one_number", "for each of 2 episodes.*returned 1.0"),
        ("advantage", "not_finite", "finite number"),
        ("advantage", "raises", "(?s:.*)1 / 0(?s:.*)ZeroDivisionError"),
        ("objective", "one_number", "one loss for each of"),
        ("objective", "raises", "(?s:.*)1 / 0"),
    ],
)
def test_a_users_faulty_function_is_named(configure, tiny, key, function, message):
    config = configure(loss={key: f"{OWN}:{function}"})
    groups = [make_group(0, [1, 0])]
    with pytest.raises(UserError, match=f"loss.{key}: .*{message}"):
        Learner(config, t.spec_of(tiny)).step(groups, advantages_of(groups, config), 1)


@pytest.mark.parametrize("name", REWARD_PRESETS)
def test_a_smoke_run_trains_flat_and_truncated_groups_at_full_length(configure, tiny, name):
    config = smoke_config(configure(loss={"type": name, "mask_truncated": True}))
    group = on_policy(tiny, 6, 6, 6, finish="length")
    metrics = Learner(config, t.spec_of(tiny)).step([group], [alternating(group)], 1)
    assert metrics["trained_tokens"] == 18
    assert metrics["grad_norm"] > 0
    assert not config.loss.replace_flat
