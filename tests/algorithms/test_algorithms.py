"""Complete runs with each preset, with replay and with a KL term."""

import math
import statistics
from collections import Counter

import pytest

from rlray import RunError
from tests import runs
from tests import tiny as t
from tests.presets import REWARD_PRESETS
from tests.runs import crash, episodes, metrics, versions


@pytest.mark.parametrize("name", REWARD_PRESETS)
async def test_each_preset_teaches_a_tiny_model(configure, name):
    train = {"steps": 6, "lr": 3e-3, "group_size": 8, "max_staleness": 0}
    config = configure(loss={"type": name}, train=train, sampling={"max_tokens": 3})
    await runs.train(config)
    rewards = [row["reward"] for row in metrics(config)]
    assert statistics.fmean(rewards[-2:]) > rewards[0] + 0.2


async def test_dapo_records_flat_groups_as_filtered_and_replaces_them(configure, dataset, caplog):
    rows = [{"prompt": f"q{i}", "flat": i > 0} for i in range(3)]
    config = configure(env=dataset(rows), loss={"type": "dapo"}, train={"steps": 3}, checkpoint={"every": 1})
    await crash(config, 2)
    await runs.train(config)
    recorded = episodes(config)
    logged = metrics(config)
    assert {(row["task_id"], row["status"]) for row in recorded} == {
        ("0", "trained"),
        ("1", "filtered"),
        ("2", "filtered"),
    }
    group_ids = Counter(row["group_id"] for row in recorded)
    assert group_ids == dict.fromkeys(range(6 + sum(row["filtered"] for row in logged)), 4)
    assert all(row["flat_share"] == pytest.approx(row["filtered"] / (2 + row["filtered"])) for row in logged)
    assert len(episodes(config, "trained")) == 24
    assert "Not trained" not in caplog.text


async def test_dapo_stops_when_every_group_is_flat(configure, dataset):
    config = configure(env=dataset([{"prompt": "a", "flat": True}]), loss={"type": "dapo", "max_flat": 2})
    with pytest.raises(RunError, match=r"cannot fill its batch: 5 groups were flat.*loss\.max_flat"):
        await runs.train(config)


def assert_replayed(config, steps):
    recorded = episodes(config)
    uses = {}
    assert set(Counter((row["group_id"], row["seed"]) for row in recorded).values()) == {1}
    for row in recorded:
        assert uses.setdefault(row["group_id"], row["steps"]) == row["steps"] == sorted(set(row["steps"]))
        assert row["step"] == row["steps"][0]
        assert row["steps"][-1] - 1 - min(versions(row)) <= 2
    assert sorted(uses) == list(range(len(uses)))
    assert max(map(len, uses.values())) == 2
    assert Counter(step for each in uses.values() for step in each) == dict.fromkeys(range(1, steps + 1), 2)
    assert sum(row["replayed"] for row in metrics(config)) == 2 * steps - len(uses) > 0


async def test_replayed_groups_have_one_row_per_episode_after_a_rollback_at_the_end_and_when_extended(configure):
    def config_for(steps):
        return configure(train={"steps": steps, "max_uses": 2, "updates_per_step": 2}, checkpoint={"every": 3})

    config = config_for(5)
    await crash(config, 5)
    assert not await runs.train(config, started=lambda loop: loop.stop())
    assert_replayed(config, 3)
    await runs.train(config)
    assert_replayed(config, 5)
    config = config_for(6)
    await runs.train(config)
    assert_replayed(config, 6)
    assert [row["replayed"] for row in metrics(config)] == [0, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("place", ["loss", "reward"])
async def test_resumed_at_step_5_the_reference_is_still_the_original_model(configure, tiny, place):
    config = configure(
        loss={"kl": 0.01, "kl_in": place}, train={"steps": 6, "max_staleness": 0}, checkpoint={"every": 5}
    )
    await crash(config, 6)
    await runs.train(config)
    original = t.load_plain(tiny)
    gaps = []
    for row in (row for row in episodes(config) if row["step"] == 6):
        assert versions(row) == {5}
        (segment,) = row["segments"]
        plain = t.plain_logprobs(original, segment["token_ids"], 0.7)
        gaps += [a - b for a, b, mask in zip(segment["logprobs"], plain, segment["loss_mask"], strict=True) if mask]
    expected = statistics.fmean(gaps if place == "reward" else [math.expm1(-gap) + gap for gap in gaps])
    assert abs(metrics(config)[0]["kl"]) < 1e-4
    assert metrics(config)[5]["kl"] == pytest.approx(expected, rel=1e-3)
    assert expected > 0.05
