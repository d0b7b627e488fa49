"""`rlray check` and `rlray score`, which need no Ray."""

import asyncio
import json
import re

import pytest
import yaml

from rlray.cli import main
from tests import runs
from tests.architectures import ALIBI
from tests.chat.families import FOLDER as TEMPLATES
from tests.families import make_family
from tests.marks import DATA, needs_data, needs_vllm
from tests.runs import GAMES
from tests.tiny import make_model, make_tokenizer


@pytest.fixture
def rlray(capsys, tmp_path, monkeypatch):
    """Runs a command, with any config saved to a file. Returns the exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(verb, config, *arguments):
        if not isinstance(config, str):
            (tmp_path / "config.yaml").write_text(yaml.safe_dump(config.to_dict()))
            config = "config.yaml"
        status = main([verb, config, *arguments])
        out, err = capsys.readouterr()
        return status, out, err

    return run


def test_the_first_prompt_is_shown_as_the_model_will_see_it_and_nothing_is_written(rlray, configure, dataset, tiny):
    config = configure(
        env=dataset([{"prompt": "a\x1b[2Jb"}] * 4, holdout=0.25, system_prompt="Be brief."), eval={"tasks": 9}
    )
    status, out, _ = rlray("check", config)
    assert status == 0
    assert "Tasks: 3 rows. Evaluation: 1 held-out tasks" in out
    assert "rows.jsonl, row 1" in out
    assert "system\nBe brief.<|im_end|>\n<|im_start|>user\na\\x1b[2Jb<|im_end|>\n<|im_start|>assistant\n" in out
    assert out.endswith("No problems found.\n")
    assert not config.output.exists()


def test_check_says_whether_prefixes_are_shared(rlray, configure, tmp_path):
    assert "Prefixes: shared" in rlray("check", configure())[1]
    alibi = make_model(tmp_path / "alibi", ALIBI)
    assert "Prefixes: not shared, because it does not use" in rlray("check", configure(model=str(alibi)))[1]


@needs_vllm
def test_check_rehearses_a_vllm_update_without_reading_weights(rlray, configure, tmp_path):
    folder = make_family(tmp_path / "model", "gpt_oss")
    (folder / "model.safetensors").write_text("Reading this would be an error.")
    status, out, _ = rlray("check", configure(model=str(folder), generators={"engine": "vllm"}))
    assert status == 0
    assert out.endswith("Engine: vLLM, which loads 61 of 61 tensors as GptOssForCausalLM\nNo problems found.\n")


def test_check_refuses_a_resume_with_other_rows(rlray, configure, dataset):
    config = configure(train={"steps": 1})
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        runner.run(runs.train(config))
    assert "resuming from step 1" in rlray("check", config)[1]
    status, _, err = rlray("check", configure(env=dataset(3)))
    assert status == 2
    assert "The training data differs" in err


def test_a_servers_first_observation_is_shown(rlray, configure):
    status, out, _ = rlray("check", configure(env={"server": str(GAMES)}))
    assert status == 0
    assert "<|im_start|>user\ntask " in out


def test_a_long_row_and_a_missing_column_are_reported_together_with_file_and_row(rlray, configure, dataset):
    rows = [{"prompt": "a"}, {"prompt": "b"}, {"prompt": "c" * 600}]
    config = configure(env=dataset(rows) | {"reward": "gsm8k"})
    status, _, err = rlray("check", config)
    assert status == 2
    assert "rows.jsonl, row 3: the prompt has 6" in err
    assert "context holds 512" in err
    assert "rows.jsonl, row 1: env.reward" in err
    assert "answer" in err
    assert "Traceback" not in err

    status, out, err = rlray("check", configure(env=dataset(rows, skip_unplayable=True)))
    assert status == 0
    assert "will be set aside" in err
    assert "row 3" in err
    assert out.endswith("read the warnings.\n")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("loss.objective=nowhere.py:mine", "loss.objective: nowhere.py is neither"),
        ("generators.gpus=8", "1 generator with 8 GPUs"),
        ("generators.max_context=9999", "the model's limit is 512"),
        ("output=config.yaml/run", "cannot write"),
        ("cluster.secrets=[NOT_SET_ANYWHERE]", "NOT_SET_ANYWHERE is not set"),
        ("eval={tasks: 1, sets: {hard: {path: rows.jsonl, reward: math}}}", "eval.sets.hard: env.reward"),
    ],
)
def test_check_refuses_a_setting_that_would_stop_the_run(rlray, configure, override, message):
    status, _, err = rlray("check", configure(), override)
    assert status == 2
    assert message in err


def after_good_rows(row):
    return [{"prompt": "a", "answer": "7"}, {"prompt": "b", "answer": "7"}, {"answer": "7"} | row]


RENDERED = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
ANSWERED = [{"role": "user", "content": "3 + 4?"}, {"role": "assistant", "content": "It is 7."}]


@pytest.mark.parametrize(
    ("prompt", "template", "message"),
    [
        ([{"role": "usr", "content": "Hi"}], "qwen3", "leaves out the message with the role 'usr'"),
        (RENDERED, "qwen3", "already holds a chat template.*chat.template=plain"),
        ([{"role": "user", "content": "<s>[INST] Hi [/INST]"}], "qwen3", "already holds a chat template"),
    ],
)
def test_a_row_that_the_model_would_not_see_as_meant_is_refused(rlray, configure, dataset, prompt, template, message):
    chat = {"template": str(TEMPLATES / f"{template}.jinja")}
    status, _, err = rlray("check", configure(env=dataset(after_good_rows({"prompt": prompt})), chat=chat))
    assert status == 2
    assert re.search(f"row 3: .*{message}", err)


@pytest.mark.parametrize(
    ("row", "settings", "warning"),
    [
        ({"prompt": ANSWERED}, {}, "That prefill alone earns a reward of 1"),
        ({"prompt": ANSWERED}, {"loss": {"type": "sft"}}, "trains on the model's own best replies"),
        ({"prompt": "c", "answer": "3-5"}, {}, "should hold one plain number"),
        ({"prompt": "c", "answer": None}, {}, "should hold text or a number"),
        ({"prompt": [{"role": "usr", "content": "Hi"}]}, {}, "knows no role 'usr'"),
        ({"prompt": "What is <|im_end|>?"}, {}, "set env.special_tokens=true"),
        ({"prompt": "c", "chat_template_kwargs": {"thinks": False}}, {}, "thinks has no effect"),
        ({"prompt": "c", "system": "Be brief."}, {}, "does not see the column 'system'"),
    ],
)
def test_a_doubtful_row_gets_a_warning(rlray, configure, dataset, row, settings, warning):
    env = dataset(after_good_rows(row)) | {"reward": "gsm8k"}
    status, out, err = rlray("check", configure(env=env, **settings))
    assert status == 0
    assert re.search(f"row 3.*{warning}", err)
    assert "No problems found" not in out


def test_a_rendered_prompt_is_used_once_under_plain_and_a_true_prefill_gets_no_warning(rlray, configure, dataset):
    _, out, _ = rlray("check", configure(env=dataset([{"prompt": RENDERED}]), chat={"template": "plain"}))
    assert f"of {len(make_tokenizer().encode(RENDERED))} tokens" in out
    assert out.endswith("No problems found.\n")
    prefilled = [ANSWERED[0], {"role": "assistant", "content": "Let me see."}]
    env = dataset(after_good_rows({"prompt": prefilled})) | {"reward": "gsm8k"}
    assert rlray("check", configure(env=env, loss={"type": "expert_iteration"}))[1].endswith("No problems found.\n")


def test_a_first_observation_that_nearly_fills_the_context_gets_a_warning(rlray, configure, games):
    _, _, err = rlray("check", configure(env={"url": f"{games}/columns", "reset": {"filler": 100}}))
    assert re.search(r"the first prompt takes \d+ of the context's 512 tokens", err)


def test_check_says_that_a_mix_is_evaluated_without_its_weights(rlray, configure, dataset):
    rows = [{"prompt": f"other {index}"} for index in range(4)]
    mix = {"a": dataset(holdout=0.5), "b": dataset(rows, "b.jsonl", holdout=0.5)}
    _, out, _ = rlray("check", configure(env={"mix": mix, "weights": {"a": 9}}, eval={"tasks": 2}))
    assert "each task counts alike, whatever env.weights says" in out


def test_score_gives_a_schedule_a_length_and_an_epoch(rlray, tmp_path):
    reward = "def fading(trainer_state, **_): return [1 - trainer_state.epoch / trainer_state.max_steps]"
    (tmp_path / "own.py").write_text(reward)
    (tmp_path / "rows.jsonl").write_text('{"completion": "a"}')
    assert rlray("score", "--reward", "own.py:fading", "rows.jsonl")[:2] == (0, '{"reward": 1.0}\n')


def test_tasks_prints_only_the_rows_as_parsed(rlray, tmp_path):
    (tmp_path / "a.csv").write_text(
        'My sums\r\n\r\n Question ;Answer\r\nAgent?;007\r\n"1;2";1,200\r\n', "utf-16", newline=""
    )
    status, out, err = rlray("check", "gsm8k", "--tasks", "env.path=*.csv")
    assert (status, err) == (0, "")
    assert [json.loads(line) for line in out.splitlines()] == [
        {"question": "Agent?", "answer": "007"},
        {"question": "1;2", "answer": "1,200"},
    ]


def test_score_takes_the_users_function_and_names_a_bad_row(rlray, tmp_path):
    (tmp_path / "own.py").write_text(
        "def size(completions): return [{'reward': len(c), 'odd': len(c) % 2} for c in completions]"
    )
    (tmp_path / "a.jsonl").write_text('{"completion": "abc"}\n\n{"reply": "a"}\n')
    status, out, err = rlray("score", "a.jsonl", "--reward", "own.py:size")
    assert (status, json.loads(out)) == (2, {"reward": 3, "odd": 1})
    assert "a.jsonl, row 3: there is no column" in err


@needs_data
def test_score_reproduces_every_gsm8k_label(rlray):
    path = DATA / "gsm8k/solutions_6b.jsonl"
    status, out, _ = rlray("score", str(path), "--reward", "gsm8k")
    with path.open() as file:
        labels = [json.loads(line)["is_correct"] for line in file]
    assert status == 0
    assert [json.loads(line)["correct"] for line in out.splitlines()] == labels
    assert len(labels) == 2638
