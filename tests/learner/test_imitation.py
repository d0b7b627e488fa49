"""Runs on demonstrations, with the real parts in one process, against trl's SFTTrainer and plain Transformers."""

import json

import pytest
import torch
import yaml
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

import rlray
from rlray import UserError
from rlray.cli import main
from rlray.commands.plan import plan_run
from rlray.monitor.report.curves import learning_trend
from rlray.planning.hardware import GIB, Hardware
from tests import runs
from tests import tiny as t
from tests.real_models import write_config
from tests.runs import REWARDS, episodes, metrics

# trl finds the assistant's tokens by these markers.
MARKED_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    "<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def conversation(number):
    messages = [{"role": "system", "content": "Count on."}]
    for turn in range(1 + number % 3):
        messages.append({"role": "user", "content": f"After {number + turn}?"})
        messages.append({"role": "assistant", "content": f"It is {number + turn + 1}" + "!" * turn})
    return {"messages": messages}


@pytest.fixture
def imitate(configure, tmp_path):
    def make(rows=8, env=(), train=(), **changes):
        rows = [conversation(number) for number in range(rows)] if isinstance(rows, int) else rows
        (tmp_path / "demos.json").write_text(json.dumps(rows))
        env = {"type": "demonstrations", "path": tmp_path / "demos.json", **dict(env)}
        return configure(env=env, train={"group_size": 1, **dict(train)}, **changes)

    return make


def trl_loss(model, rows, scratch):
    tokenizer = t.make_tokenizer(MARKED_CHATML)
    for row in rows:
        texts = [each.apply_chat_template(row["messages"], tokenize=False) for each in (tokenizer, t.make_tokenizer())]
        assert texts[0] == texts[1]
    settings = SFTConfig(
        str(scratch), assistant_only_loss=True, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none"
    )
    trainer = SFTTrainer(model, settings, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    model.eval()
    return trainer.compute_loss(model, trainer.data_collator(list(trainer.train_dataset)))


async def test_the_loss_and_the_gradient_are_those_of_trls_sft_trainer(imitate, tiny, tmp_path):
    config = imitate(train={"steps": 1, "groups_per_step": 8, "optimizer": "sgd", "lr": 1})
    assert await runs.train(config)
    model = t.load_plain(tiny)
    loss = trl_loss(model, [conversation(number) for number in range(8)], tmp_path / "trl")
    loss.backward()

    (row,) = metrics(config)
    assert row["loss"] == pytest.approx(loss.item(), abs=1e-5)
    trained = dict(t.load_plain(config.output / "model").named_parameters())
    ours = torch.cat([(weight - trained[name]).flatten() for name, weight in model.named_parameters()])
    theirs = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    assert (ours - theirs).norm() / theirs.norm() < 1e-5
    assert (row["reward"], row["flat_share"], row["logprob_gap"], row["weight_bytes"]) == (None, None, None, 0)
    # The system prompt is computed once.
    assert row["computed_tokens"] <= sum(len(each["segments"][0]["token_ids"]) for each in episodes(config)) - 7 * 19


async def test_the_held_out_loss_is_reported_through_a_crash_and_decides_the_best_step(imitate, tmp_path, capsys):
    held_out = [conversation(number) for number in (20, 21, 22)]
    (tmp_path / "held.json").write_text(json.dumps(held_out))
    config = imitate(
        env={"eval_path": tmp_path / "held.json"},
        train={"steps": 12},
        eval={"tasks": 9, "every": 4, "sets": {"seen": {"path": tmp_path / "demos.json"}}},
        checkpoint={"every": 3},
    )
    await runs.crash(config, 7)
    assert await runs.train(config)
    runs.assert_accounted(config, rows=8)

    evaluations = metrics(config, "eval")
    assert [(row["step"], row["tasks"], row["eval/seen/tasks"]) for row in evaluations] == [
        (s, 3, 8) for s in (0, 4, 8, 12)
    ]
    for row, folder in ((evaluations[0], config.model), (evaluations[-1], config.output / "model")):
        expected = trl_loss(t.load_plain(folder), held_out, tmp_path / "trl").item()
        assert row["loss"] == pytest.approx(expected, abs=1e-5)
    assert evaluations[-1]["loss"] < evaluations[0]["loss"] - 1
    assert rlray.Run(config.output).best_step == 12
    assert learning_trend(rlray.Run(config.output).metrics)["trend"] == "loss falling"

    run = str(config.output)
    capsys.readouterr()
    assert main(["status", run]) == main(["report", run]) == 0
    assert main(["export", run, str(tmp_path / "best"), "--step", "best"]) == 0
    assert f"The best is a loss of {evaluations[-1]['loss']:.3f} at step 12" in capsys.readouterr().out


async def test_an_evaluation_with_a_reward_gets_weights_only_for_its_own_steps(imitate):
    env = {"holdout": 0.25, "reward": f"{REWARDS}:ascii_share", "reward_workers": 1}
    config = imitate(env=env, eval={"tasks": 2, "every": 3}, lora={"rank": 2})
    assert config.needs_engine
    assert await runs.train(config)
    assert [row["weight_bytes"] > 0 for row in metrics(config)] == [False, False, True, True]
    assert [row["step"] for row in metrics(config, "eval") if row["loss"] > 0 and 0 <= row["reward"] <= 1] == [0, 3, 4]


async def test_a_runs_best_episodes_are_imitated_and_the_result_starts_the_next_run(configure, imitate, tmp_path):
    start = imitate(train={"steps": 40, "lr": 1e-2, "groups_per_step": 8}, output=tmp_path / "start")
    assert await runs.train(start)
    prompts = [{"prompt": conversation(number)["messages"][:2]} for number in range(8)]
    (tmp_path / "prompts.json").write_text(json.dumps(prompts))
    env = {"path": tmp_path / "prompts.json", "reward": f"{REWARDS}:ascii_share", "reward_workers": 1}
    played = configure(model=start.output / "model", env=env, sampling={"max_tokens": 9, "temperature": 1})
    assert await runs.train(played)

    complete = [row for row in episodes(played) if row["turns"][0]["finish_reason"] == "stop"]
    highest = max(row["reward"] for row in complete)
    best = [row for row in complete if row["reward"] == highest]
    assert 0 < len(best) < len(episodes(played))
    env = {"path": played.output / "trajectories"}
    with pytest.raises(UserError, match=r"Set env\.min_reward"):
        await runs.train(imitate(env=env, output=tmp_path / "all"))
    again = imitate(
        env=env | {"min_reward": highest}, train={"steps": 1, "groups_per_step": len(best)}, output=tmp_path / "b"
    )
    assert await runs.train(again)
    assert sorted(row["messages"] for row in episodes(again)) == sorted(row["messages"] for row in best)


def test_a_plan_gives_all_gpus_to_the_learner_and_expects_rows_that_fill_the_context(imitate, tmp_path):
    config = imitate(
        model=write_config(tmp_path, "Qwen/Qwen3-8B"), precision={"dtype": "auto"}, train={"groups_per_step": 64}
    )
    plan = plan_run(config, Hardware.uniform(8, 80 * GIB), 1024).plan
    assert (plan.fits, plan.config.learner.workers, plan.gpus_used, plan.workload.longest) == (True, 8, 8, 32768)


def test_check_shows_the_trained_tokens_and_names_a_row_that_is_too_long(imitate, tmp_path, capsys):
    def check(config):
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config.to_dict()))
        return main(["check", str(tmp_path / "config.yaml")]), *capsys.readouterr()

    status, out, _ = check(imitate([conversation(1)]))
    assert status == 0
    assert "What is trained of it, 17 tokens:\n  'It is 2<|im_end|>'\n  'It is 3!<|im_end|>'\n" in out
    assert "1 reader with a share of a CPU" in out and "Engine: none" in out
    _, _, error = check(imitate([{"prompt": "a", "completion": "b<|im_end|>", "reasoning": "Hm."}]))
    assert "a reply spells the special token <|im_end|>" in error and "the column 'reasoning' is not trained" in error
    status, _, error = check(imitate([conversation(1), {"prompt": "a", "completion": "b" * 600}]))
    assert status == 2
    assert "demos.json, row 2: the demonstration has 621 tokens or more, and the context holds 512" in error
