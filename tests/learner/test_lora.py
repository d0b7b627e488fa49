"""Complete LoRA runs of tiny models. PEFT and plain Transformers read what they leave."""

import json
import shutil
from statistics import mean

import peft
import pytest
import torch
from pydantic import ValidationError
from safetensors.torch import load_file

from rlray.cli import main
from rlray.errors import UserError
from rlray.learner.learner import Learner
from rlray.learner.model import PolicyModel
from rlray.models.spec import ModelSpec, named_weights
from rlray.store.run_folder import RunFolder
from tests import runs
from tests import tiny as t
from tests.adapters import plain_base
from tests.engines.test_architectures import FAMILIES
from tests.groups import make_group
from tests.marks import needs_vllm
from tests.runs import crash, metrics, weight_distance

LORA = {"rank": 2}
TOKENS = list(range(3, 30))


def assert_same_policy(a, b):
    assert t.plain_logprobs(a, TOKENS)[1:] == pytest.approx(t.plain_logprobs(b, TOKENS)[1:], abs=1e-4)


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=needs_vllm)])
async def test_a_run_learns_on_exact_samples_and_moves_only_its_adapter(configure, tiny, engine):
    config = configure(
        lora=LORA,
        train={"steps": 16, "group_size": 8, "max_staleness": 1, "lr": 3e-3},
        generators={"engine": engine},
        checkpoint={"snapshot_every": 1},
    )
    assert await runs.train(config)
    runs.assert_accounted(config)
    runs.assert_exact(config)
    rewards = [row["reward"] for row in metrics(config)]
    assert mean(rewards[-4:]) > mean(rewards[:4]) + 0.1, rewards
    size = (tiny / "model.safetensors").stat().st_size
    assert max(row["weight_bytes"] for row in metrics(config)) < 0.05 * size
    saved = (config.output / "checkpoints/step-000016").rglob("*.safetensors")  # The adapter and its two moments.
    assert sum(file.stat().st_size for file in saved) < 0.15 * size
    before, after = (load_file(folder / "model.safetensors") for folder in (tiny, config.output / "model"))
    assert {name for name in before if not before[name].equal(after[name])} == {n for n in before if "_proj" in n}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(("family", "quantize"), [("qwen2", "nf4"), ("gpt2", None), ("qwen3_moe", None)])
async def test_the_final_model_and_both_exports_are_the_policy_that_sampled(configure, tmp_path, family, quantize):
    base = t.make_model(tmp_path / "base", FAMILIES[family])
    train = {"steps": 3, "max_staleness": 0, "lr": 3e-3}
    config = configure(model=base, lora=LORA | {"quantize": quantize}, train=train, checkpoint={"every": 2})
    assert await runs.train(config)
    assert [row["logprob_gap"] < 1e-4 for row in metrics(config)] == [True] * 3

    run = str(config.output)
    assert main(["export", run, str(tmp_path / "merged")]) == 0
    assert main(["export", run, str(tmp_path / "adapter"), "--adapter"]) == 0
    assert main(["export", run, str(tmp_path / "second"), "--step", "2"]) == 0
    assert weight_distance(tmp_path / "merged", config.output / "model") == 0
    assert weight_distance(tmp_path / "adapter", config.output / "model/adapter") == 0
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == str(base)
    unmerged = peft.PeftModel.from_pretrained(plain_base(base, config.lora), tmp_path / "adapter")
    shutil.rmtree(base)
    assert_same_policy(t.load_plain(tmp_path / "merged"), unmerged)
    assert t.spec_of(tmp_path / "merged").stop_ids == {t.END, t.END_OF_TEXT}
    second = {2: t.load_plain(tmp_path / "second")}
    for (segment,) in (row["segments"] for row in runs.episodes(config) if row["step"] == 3):
        assert t.worst_gap(second, segment["token_ids"], segment["logprobs"], segment["versions"], 0.7) < 1e-3


@pytest.mark.parametrize("quantize", [None, "nf4"])
async def test_in_bf16_the_base_is_bf16_and_the_gap_stays_small(configure, quantize):
    train = {"steps": 3, "max_staleness": 0, "lr": 3e-3}
    config = configure(lora=LORA | {"quantize": quantize}, precision={"dtype": "bfloat16"}, train=train)
    assert await runs.train(config)
    assert [row["logprob_gap"] < 0.05 for row in metrics(config)] == [True] * 3
    module = PolicyModel(ModelSpec.from_config(config)).module
    assert {(p.requires_grad, p.dtype) for p in module.parameters()} == {(True, torch.float32), (False, torch.bfloat16)}
    held = sum(tensor.nbytes for tensor in named_weights(module).values())
    weights = t.load_plain(config.model)
    assert (held < weights.num_parameters() * 1.1) == (quantize == "nf4")


def test_the_kl_reference_is_the_base_and_is_not_loaded_again(configure, monkeypatch):
    config = configure(lora=LORA, loss={"kl": 0.1, "kl_weighted": False}, train={"lr": 1e-2})
    loads = []
    load = ModelSpec.load
    monkeypatch.setattr(ModelSpec, "load", lambda *arguments: loads.append(1) or load(*arguments))  # It only counts.
    learner = Learner(config, ModelSpec.from_config(config))
    base = t.load_plain(config.model)
    batch = [make_group(0, [0, 1], base, turns=1)], [[-1.0, 1.0]]
    assert learner.step(*batch, 1)["kl"] == pytest.approx(0, abs=1e-7)
    assert len(loads) == 1

    learner.stage_model().write(RunFolder(config.output).root)
    policy = t.load_plain(config.output)
    log_ratios = []
    for (segment,) in (episode.segments for episode in batch[0][0].trajectories):
        new, old = (torch.tensor(t.plain_logprobs(model, segment.token_ids, 0.7)) for model in (policy, base))
        log_ratios.append((old - new)[torch.tensor(segment.loss_mask)])
    expected = (torch.cat(log_ratios).expm1() - torch.cat(log_ratios)).mean().item()
    assert learner.step(*batch, 1)["kl"] == pytest.approx(expected, rel=1e-3)
    assert expected > 0.01


async def test_a_resumed_run_and_a_branch_end_as_an_unbroken_run_does(configure, tmp_path):
    settings = {"lora": LORA, "train": {"max_staleness": 0}, "checkpoint": {"every": 2}}
    unbroken = configure(output=tmp_path / "unbroken", **settings)
    await runs.train(unbroken)
    broken = configure(**settings)
    await crash(broken, 3)
    await runs.train(broken)
    start = f"{unbroken.output}@2"
    branch = configure(output=tmp_path / "branch", init_from=start, **settings)
    await runs.train(branch)
    for config in (broken, branch):
        assert weight_distance(config.output / "model/adapter", unbroken.output / "model/adapter") < 1e-5
    for lora in ({}, {"rank": 4}):
        with pytest.raises(UserError, match="lora must be the same"):
            RunFolder(tmp_path / "other").check(configure(init_from=start, lora=lora))


async def test_evaluations_cut_short_are_done_again_with_their_own_adapters(configure, dataset, tmp_path):
    def config_for(output, sleep):
        held_out = dataset([{"prompt": f"held out {i}", "sleep": sleep * (i == 0)} for i in range(4)], "eval.jsonl")
        env = dataset(eval_path=held_out["path"], reward_workers=2)
        train = {"steps": 3, "lr": 1e-2}
        return configure(output=tmp_path / output, env=env, lora=LORA, train=train, eval={"tasks": 4, "every": 1})

    config = config_for("run", sleep=30)
    await crash(config, 3)
    assert metrics(config, "eval") == []
    assert main(["export", str(config.output), str(tmp_path / "first"), "--step", "1"]) == 0
    config = config_for("run", sleep=0)
    await runs.train(config)
    rewards = {row["step"]: row["reward"] for row in metrics(config, "eval")}
    fresh = config_for("fresh", sleep=0).model_copy(update={"model": str(tmp_path / "first")})
    await crash(fresh, 0, "eval")
    assert metrics(fresh, "eval")[0]["reward"] == rewards[1] not in (rewards[0], rewards[2])


def test_settings_that_need_an_adapter_are_refused_without_one(configure, tmp_path, capsys):
    with pytest.raises(ValidationError, match=r"quantize has no effect unless lora\.rank is set"):
        configure(lora={"quantize": "nf4"})
    config = configure()
    with RunFolder(config.output).driving(config):
        assert main(["export", str(config.output), str(tmp_path / "adapter"), "--adapter"]) == 2
    assert "trained without LoRA" in capsys.readouterr().err
