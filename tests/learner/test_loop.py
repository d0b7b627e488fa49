"""Complete runs in one process: real engines, buffer, learner and files. A `Crash` stands in for a kill."""

import asyncio
import json
import shutil
import statistics

import pytest
from transformers import AutoModelForCausalLM

from rlray import Config, RunError, UserError
from rlray.buffer.service import BufferService
from rlray.errors import WeightsError
from rlray.learner.learner import Learner
from rlray.store.run_folder import RunFolder
from tests import runs
from tests.patience import LONG_TIMEOUT
from tests.runs import Crash, crash, episodes, metrics, versions

BUCKETS = 20  # The tiny model's tensors, when each travels alone.


def kept(config):
    return [checkpoint.step for checkpoint in RunFolder(config.output).checkpoints.all()]


async def test_a_tiny_model_learns_and_the_saved_model_is_the_last_version(configure, dataset):
    config = configure(
        env=dataset(16, holdout=0.5), train={"steps": 12, "lr": 3e-3, "group_size": 8}, eval={"tasks": 8, "every": 5}
    )
    assert await runs.train(config)
    evaluations = {row["step"]: row["reward"] for row in metrics(config, "eval")}
    assert sorted(evaluations) == [0, 5, 10, 12]
    assert evaluations[12] > evaluations[0] + 0.2
    assert len({row["task_id"] for row in episodes(config)}) == 8
    assert runs.weight_distance(config.output / "model", config.output / "checkpoints/step-000012/model") == 0


async def test_five_prompts_at_two_a_step_last_for_all_ten_steps(configure, dataset):
    config = configure(env=dataset(5), train={"steps": 10}, checkpoint={"snapshot_every": 1})
    await runs.train(config)
    runs.assert_accounted(config, rows=5)
    runs.assert_exact(config)
    assert metrics(config, "eval") == []
    for row in metrics(config):
        rewards = [episode["reward"] for episode in episodes(config) if episode["step"] == row["step"]]
        assert row["reward"] == pytest.approx(statistics.fmean(rewards))


async def test_multi_turn_episodes_are_on_policy_without_staleness(configure, games):
    config = configure(env={"url": games, "reset": {"turns": 3}}, train={"max_staleness": 0}, generators={"count": 2})
    await runs.train(config)
    runs.assert_accounted(config)
    assert all(row["logprob_gap"] < 1e-4 and row["turns"] == 3 for row in metrics(config))
    for row in episodes(config):
        assert json.loads(row["messages"])[0] == {"role": "user", "content": f"task {row['task_id']}"}
        assert row["reward"] == pytest.approx(sum(reward for turn in row["turns"] for reward in turn["rewards"]))


async def test_a_server_kept_full_by_another_generator_is_waited_for(configure, games, patient_connections):
    env = {"url": games + "/single", "reset": {"delay": 4, "turns": 1}, "connect_timeout": 3}
    config = configure(env=env, train={"steps": 1, "group_size": 2}, generators={"count": 2})
    await runs.train(config)
    runs.assert_accounted(config)
    assert len({row["generator"] for row in episodes(config)}) == 2


async def test_a_group_has_distinct_seeds_that_are_the_same_on_a_rerun_with_other_generators(configure, tmp_path):
    seeds = []
    for name, count, seed in (("a", 2, 0), ("b", 1, 0), ("c", 1, 1)):
        train = {"steps": 1, "group_size": 8}
        config = configure(output=tmp_path / name, seed=seed, train=train, generators={"count": count})
        await runs.train(config)
        seeds.append([(row["seed"], row["segments"][0]["token_ids"]) for row in episodes(config)])
    assert len({seed for seed, _ in seeds[0] + seeds[2]}) == 32
    assert seeds[0] == seeds[1]


async def test_failing_and_unscored_tasks_are_recorded_and_never_get_a_reward(configure, dataset, caplog):
    rows = [{"prompt": f"question {i}"} for i in range(6)]
    rows += [{"prompt": "a", "broken": True}, {"prompt": "b", "unscored": True}, {"prompt": "c" * 600}]
    config = configure(env=dataset(rows, attempts=2), train={"steps": 6})
    await runs.train(config)
    statuses = {(row["task_id"], row["status"]) for row in episodes(config)}
    assert statuses == {(str(i), "trained") for i in range(6)} | {
        ("6", "set_aside"),
        ("7", "filtered"),
        ("8", "set_aside"),
    }
    group_ids = {row["group_id"]: row for row in episodes(config)}
    assert sorted(group_ids) == list(range(len(group_ids)))
    assert len(episodes(config, "trained")) == 6 * 2 * 4
    assert all(row["reward"] is row["step"] is None for row in group_ids.values() if row["status"] != "trained")
    broken = [row for row in group_ids.values() if row["task_id"] == "6"]
    assert "this row is broken" in broken[0]["error"]
    assert "this row is broken" in caplog.text
    assert sum(row["reward_failures"] for row in metrics(config)) == 2 * len(broken)


async def test_a_reward_that_always_raises_stops_the_run_with_its_traceback(configure, dataset):
    with pytest.raises(RunError, match=r"(?s)Most tasks fail.*functions.py.*1 / 0.*ZeroDivisionError"):
        await runs.train(configure(env=dataset(reward="always_raises")))


async def test_a_slow_task_is_run_once_and_trained_once(configure, dataset, tmp_path):
    rows = [{"prompt": f"q{i}", "log": str(tmp_path / "log"), "sleep": 3 if i == 2 else 0.05} for i in range(8)]
    config = configure(env=dataset(rows, reward_workers=2), recovery={"heartbeat_timeout": 2})
    await runs.train(config)
    runs.assert_accounted(config, rows=8)
    assert sorted((tmp_path / "log").read_text().split()) == [row["prompt"] for row in rows]


async def test_flat_steps_still_make_versions(configure, dataset):
    config = configure(env=dataset([{"prompt": "a", "flat": True}]), train={"max_staleness": 0})
    await runs.train(config)
    runs.assert_accounted(config)
    assert all(row["logprob_gap"] is None and row["flat_share"] == 1 for row in metrics(config))


async def test_a_transfer_that_changes_one_bit_is_caught_at_once_also_without_a_probe(configure):
    class Corrupting(runs.SameProcess):  # An injected fault, from the second version on.
        sent = 0

        def put(self, bucket):
            self.sent += 1
            if self.sent > 1:
                bucket.data[0] ^= 1
            return bucket

    config = configure(weights={"probe_every": 3}, train={"max_staleness": 0})
    with pytest.raises(WeightsError, match=r"Weight version 1 .*embed_tokens"):
        await runs.train(config, transport=Corrupting())


async def test_the_probe_comes_as_often_as_asked(configure, monkeypatch):
    plain = Learner.score

    def score(self, token_ids):  # An injected fault: once it has trained, the learner computes something else.
        return [logprob - self.updates for logprob in plain(self, token_ids)]

    monkeypatch.setattr(Learner, "score", score)
    with pytest.raises(WeightsError, match="Weight version 3 does not score"):
        await runs.train(configure(weights={"probe_every": 3}, train={"max_staleness": 0}))


async def test_when_a_receiver_dies_during_a_weight_transfer_the_others_go_on(configure):
    class Fatal(runs.SameProcess):  # An injected fault: one generator dies between two buckets of a later version.
        fetched = 0

        async def get(self, handle):
            self.fetched += 1
            if self.fetched == 4 * BUCKETS + 2:
                raise Crash
            return handle

    config = configure(
        train={"steps": 8, "max_staleness": 1},
        generators={"count": 2},
        weights={"bucket_mb": 1e-6},
        recovery={"heartbeat_timeout": 2},
    )
    transport = Fatal()
    await runs.train(config, transport=(transport))
    runs.assert_accounted(config, rows=8)
    assert transport.fetched > 5 * BUCKETS
    assert len({row["generator"] for row in episodes(config) if row["step"] == 8}) == 1


async def test_a_generator_runs_at_most_max_episodes_at_once(configure):
    config = configure(generators={"max_episodes": 4})
    await runs.train(config)
    times = [time for pair in sorted({(row["started"], row["finished"]) for row in episodes(config)}) for time in pair]
    assert len(times) == 16
    assert times == sorted(times)


async def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(configure, tmp_path):
    settings = {"train": {"steps": 8, "max_staleness": 0}, "checkpoint": {"every": 5}}
    unbroken = configure(output=tmp_path / "unbroken", **settings)
    broken = configure(**settings)
    await runs.train(unbroken)
    await crash(broken, 2)  # Before any checkpoint.
    await crash(broken, 7)
    await runs.train(broken)
    runs.assert_accounted(broken, rows=8)
    assert {v for row in episodes(broken) if row["step"] == 6 for v in versions(row)} == {5}
    assert runs.weight_distance(broken.output / "model", unbroken.output / "model") < 1e-5
    elapsed = [row["elapsed"] for row in metrics(broken)]
    assert elapsed == sorted(elapsed)


async def test_tasks_in_flight_at_a_checkpoint_are_trained_once_and_finished_ones_not_run_again(
    configure, unpaced, monkeypatch
):
    config = configure(checkpoint={"every": 1, "keep": 9, "snapshot_every": 1})
    plain = BufferService.stage_state

    async def stage_once_a_later_group_is_finished(self):
        async with asyncio.timeout(LONG_TIMEOUT):
            while not self.buffer.depth:
                await asyncio.sleep(0.01)
        await plain(self)

    with monkeypatch.context() as patch:
        patch.setattr(BufferService, "stage_state", stage_once_a_later_group_is_finished)
        await crash(config, 2)
    ledger = json.loads((config.output / "checkpoints/step-000001/ledger.json").read_text())
    assert dict(ledger["open"]).items() >= {2: 2, 3: 2, 4: 3, 5: 3}.items()
    saved = runs.pq.read_table(config.output / "checkpoints/step-000001/groups.parquet").to_pylist()
    await runs.train(config)
    runs.assert_accounted(config, rows=8)
    runs.assert_exact(config)
    assert saved
    assert {(r["group_id"], r["finished"]) for r in saved} <= {(r["group_id"], r["finished"]) for r in episodes(config)}


async def test_more_steps_extend_a_run_and_the_same_steps_change_nothing(configure):
    await runs.train(configure(train={"steps": 3}))
    config = configure(train={"steps": 5})
    await runs.train(config)
    before = metrics(config)
    await runs.train(config)
    runs.assert_accounted(config, rows=8)
    assert metrics(config) == before


async def test_evaluations_cut_short_are_done_after_a_resume_on_their_own_versions(configure, dataset, tmp_path):
    def config_for(output, sleep):
        held_out = dataset([{"prompt": "held out", "sleep": sleep}], "eval.jsonl")["path"]
        env = dataset(eval_path=held_out, reward_workers=2)
        settings = {"train": {"steps": 3, "max_staleness": 2}, "eval": {"tasks": 1, "every": 1}}
        return configure(output=tmp_path / output, env=env, checkpoint={"keep": 1, "snapshot_every": 1}, **settings)

    config = config_for("run", sleep=30)
    await crash(config, 3)
    assert metrics(config, "eval") == []
    assert kept(config) == [1, 2]
    config = config_for("run", sleep=0)
    await runs.train(config)
    rewards = {row["step"]: row["reward"] for row in metrics(config, "eval")}
    assert len(metrics(config, "eval")) == len(rewards) == 4
    best = max((1, 2, 3), key=lambda step: (rewards[step], step))
    assert kept(config) == sorted({best, 3})
    for version, model in enumerate([config.model, *sorted((config.output / "snapshots").iterdir())][:3]):
        fresh = config_for(f"from-{version}", sleep=0).model_copy(update={"model": str(model)})
        await crash(fresh, 0, "eval")
        assert metrics(fresh, "eval")[0]["reward"] == rewards[version]


async def test_only_the_newest_checkpoints_stay_without_keep_best(configure, games):
    config = configure(env={"url": games}, eval={"tasks": 2, "every": 1}, checkpoint={"keep": 2, "keep_best": False})
    await runs.train(config)
    assert kept(config) == [3, 4]


async def test_a_stop_writes_a_checkpoint_of_the_last_step(configure):
    config = configure(train={"steps": 6})
    loops = []
    assert not await runs.train(config, lambda row: row["step"] == 2 and loops[0].stop(), loops.append)
    # Step 2 is recorded in the background, and a step waits only for the record of the step two before it.
    assert kept(config) == [metrics(config)[-1]["step"]]
    assert kept(config) in ([2], [3], [4])
    assert not (config.output / "model").exists()


async def test_a_damaged_checkpoint_falls_back_to_the_one_before(configure, caplog):
    config = configure(train={"steps": 6}, checkpoint={"every": 2, "snapshot_every": 1})
    await crash(config, 5)
    moments = "optimizer/rank-00000-part-00001.safetensors"
    with (config.output / "checkpoints/step-000004" / moments).open("r+b") as file:
        file.seek(-9, 2)
        file.write(b"flipped")
    await runs.train(config)
    assert f"Checkpoint 4 is damaged ({moments}" in caplog.text
    runs.assert_accounted(config, rows=8)
    runs.assert_exact(config)


async def test_changed_rows_are_refused_and_nothing_is_rolled_back(configure, dataset):
    config = configure(checkpoint={"every": 2})
    await crash(config, 3)
    dataset(9)
    with pytest.raises(UserError, match="training data differs"):
        await runs.train(config)
    assert len(metrics(config)) == 3


async def test_a_branch_keeps_the_optimizer_and_the_data_position(configure, tmp_path):
    train = {"steps": 4, "max_staleness": 0}
    trunk = configure(train=train, checkpoint={"every": 2})
    await runs.train(trunk)
    start = f"{trunk.output}@2"
    twin = configure(output=tmp_path / "twin", init_from=start, train=train)
    await runs.train(twin)
    assert runs.weight_distance(twin.output / "model", trunk.output / "model") < 1e-5

    frozen = configure(output=tmp_path / "frozen", init_from=start, train={"lr": 0, "groups_per_step": 3})
    await crash(frozen, 3)
    shutil.copytree(trunk.output / "checkpoints/step-000002/model", tmp_path / "second")
    shutil.rmtree(trunk.output)
    await runs.train(frozen)
    assert runs.weight_distance(frozen.output / "model", tmp_path / "second") == 0
    assert sorted({(row["step"], row["group_id"]) for row in episodes(frozen)}) == [
        (3 + i // 3, 4 + i) for i in range(6)
    ]


async def test_named_evaluation_sets_have_their_own_rows_sampling_samples_and_reward(configure, dataset, tmp_path):
    (tmp_path / "own.py").write_text(
        "def length(completion_ids, bonus, **columns):\n"
        "    return [len(ids) + extra + 100 * len(completion_ids) for ids, extra in zip(completion_ids, bonus)]"
    )
    rows = dataset([{"question": f"q{i}", "bonus": 10} for i in range(5)], "other.jsonl")["path"]
    other = {"path": rows, "prompt_column": "question", "tasks": 3, "samples": 4, "sampling": {"max_tokens": 1}}
    sets = {"other": other | {"reward": f"{tmp_path}/own.py:length"}, "greedy": {"sampling": {"temperature": 0}}}
    config = configure(env=dataset(8, holdout=0.25), train={"steps": 2}, eval={"tasks": 9, "sets": sets})
    assert await runs.train(Config(**config.to_dict()))
    for row in metrics(config, "eval"):
        assert (row["tasks"], row["eval/greedy/tasks"], row["eval/other/tasks"]) == (2, 2, 3)
        assert row["eval/other/reward"] == row["eval/other/reward/length"] == 411
        assert row["reward"] != row["eval/greedy/reward"]
    assert len(metrics(config, "eval")) == 2


async def test_a_run_on_a_server_is_evaluated_on_a_dataset_too(configure, dataset, games):
    rows = dataset(3)
    sets = {"rows": {"path": rows["path"], "reward": rows["reward"]}}
    config = configure(env={"url": games}, train={"steps": 1}, eval={"tasks": 4, "sets": sets})
    await runs.train(config)
    assert [(row["tasks"], row["eval/rows/tasks"]) for row in metrics(config, "eval")] == [(4, 3)] * 2


@pytest.mark.parametrize("name", ["float32", "bfloat16"])
async def test_the_model_keeps_fp32_weights_and_loads_in_the_precision_that_it_was_trained_in(configure, name):
    config = configure(train={"steps": 1}, precision={"dtype": name})
    await runs.train(config)
    assert str(AutoModelForCausalLM.from_pretrained(config.output / "model").dtype) == f"torch.{name}"
    weights = AutoModelForCausalLM.from_pretrained(config.output / "model", dtype="float32").lm_head.weight
    assert (weights != weights.bfloat16()).any()
