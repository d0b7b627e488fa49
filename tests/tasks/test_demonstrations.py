"""Files of demonstrations, in the layouts that people have."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import ValidationError

from rlray import Config, UserError
from rlray.config import DemonstrationsConfig
from rlray.tasks.dataset import Dataset, DatasetTasks

QUESTION = {"role": "user", "content": "2 + 2?"}
ANSWER = {"role": "assistant", "content": "4"}


@pytest.fixture
def read(tmp_path):
    def tasks_of(rows, suffix="jsonl", **settings):
        file = tmp_path / f"rows.{suffix}"
        if suffix == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), file)
        elif suffix == "csv":
            with file.open("w", encoding="utf-8-sig", newline="") as stream:
                writer = csv.DictWriter(stream, rows[0])
                writer.writeheader()
                writer.writerows(rows)
        else:
            file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return [task for _, task in Dataset(DemonstrationsConfig(path=file, **settings), str(file), 0)]

    return tasks_of


@pytest.mark.parametrize(
    ("row", "suffix", "settings"),
    [
        ({"messages": [QUESTION, ANSWER]}, "jsonl", {}),
        ({"messages": [QUESTION, ANSWER, QUESTION]}, "parquet", {}),
        ({"Messages": json.dumps([QUESTION, ANSWER])}, "csv", {}),
        ({"prompt": "a summary of the chat", "messages": [QUESTION, ANSWER]}, "jsonl", {}),
        ({"conversations": [{"from": "human", "value": "2 + 2?"}, {"from": "gpt", "value": "4"}]}, "jsonl", {}),
        ({"chosen": [QUESTION, ANSWER]}, "jsonl", {"messages_column": "chosen"}),
        ({"prompt": "2 + 2?", "completion": "4"}, "csv", {}),
        ({"prompt": "2 + 2?", "completion": 4}, "parquet", {}),
        ({"prompt": [QUESTION], "completion": [ANSWER]}, "parquet", {}),
        ({"Question": "2 + 2?", "Answer": "4"}, "csv", {"prompt_column": "Question", "completion_column": "Answer"}),
        ({"sum": "2 + 2", "output": "4"}, "jsonl", {"prompt_template": "{{sum}}?", "completion_column": "output"}),
    ],
)
def test_each_layout_gives_the_same_demonstration(read, row, suffix, settings):
    (task,) = read([row], suffix, **settings)
    assert task.prompt in ("2 + 2?", [QUESTION])
    assert task.demonstration == [ANSWER]
    assert "messages" not in task.payload


@pytest.mark.parametrize(
    "text", ['{"from": "bot", "value": "5"}', '[{"name": "add"}]', '{"role": "a", "content": "b"}']
)
def test_a_completion_of_json_is_text_and_stays_a_column_for_a_reward(read, text):
    (task,) = read([{"prompt": "a", "answer": text}], completion_column="answer")
    assert task.demonstration == [ANSWER | {"content": text}]
    assert task.payload == {"answer": text}


def test_reasoning_goes_before_the_answer_and_examples_stay_in_the_prompt(read):
    example = ANSWER | {"weight": 0}
    (task,) = read([{"messages": [QUESTION, example, QUESTION, ANSWER | {"reasoning_content": "Easy."}]}])
    assert task.prompt == [QUESTION, example, QUESTION]
    assert task.demonstration == [ANSWER | {"content": "<think>Easy.</think>4"}]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "2 + 2? 4"}, "there is no 'messages' or 'completion', only"),
        ({"messages": [QUESTION, ANSWER], "completion": "5"}, "it has both 'messages' and 'completion'"),
        ({"messages": [QUESTION]}, "no assistant message to learn"),
        ({"messages": [ANSWER]}, "no assistant message to learn"),
        ({"messages": str([QUESTION, ANSWER])}, "the conversation is a list of messages saved as text that is not"),
        ({"messages": [QUESTION, ANSWER | {"weight": 0.5}]}, "weight should be 0 or 1"),
        ({"messages": [QUESTION, ANSWER | {"thinking": "a", "reasoning": "b"}]}, "reasoning in two places"),
        ({"prompt": "2 + 2?", "completion": " "}, "an assistant message is empty"),
        ({"prompt": "2 + 2?", "completion": None}, "the completion should be text or messages, got None"),
        ({"prompt": "2 + 2?", "completion": 4.0}, "the completion should be text or messages, got 4.0"),
        ({"prompt": [QUESTION, ANSWER], "completion": "4"}, "an assistant message comes straight before"),
        ({"prompt": "2 + 2?", "completion": [QUESTION, ANSWER]}, "name its column in env.messages_column"),
        ({"prompt": "a", "completion": json.dumps([QUESTION, ANSWER])}, "the completion begins with a user message"),
        ({"messages": [QUESTION, ANSWER, QUESTION, ANSWER | {"role": "assistent"}]}, "the role 'assistent' is unknown"),
        ({"messages": [QUESTION, ANSWER | {"train": False}]}, "no assistant message to learn"),
        ({"prompt": "2 + 2?", "completion": "5", "label": False}, "marks a bad example"),
        ({"completion": "4"}, "there is no column 'prompt'"),
    ],
)
def test_a_row_that_cannot_be_learned_is_named(read, row, message):
    with pytest.raises(UserError, match=f"rows.jsonl, row 2: .*{message}"):
        read([{"messages": [QUESTION, ANSWER]}, row])


def test_min_reward_keeps_the_good_rows(read):
    rows = [{"prompt": "a", "completion": f"r{reward}", "reward": reward} for reward in (1, 0.5, None, 0.9)]
    assert [task.demonstration[0]["content"] for task in read(rows, "csv", min_reward=0.9)] == ["r1", "r0.9"]
    with pytest.raises(UserError, match=r"No complete row of .* has a reward of 2"):
        read(rows, min_reward=2)


def test_all_demonstrations_of_a_prompt_are_held_out_together(tmp_path):
    rows = [{"prompt": f"question {number % 10}", "completion": f"reply {number}"} for number in range(100)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    tasks = DatasetTasks(DemonstrationsConfig(path=tmp_path / "rows.json", holdout=0.2), 0)
    held_out = {task.prompt for task in tasks.held_out(100)}
    assert len(held_out) == 2
    assert held_out.isdisjoint(tasks.task_at(index).prompt for index in range(80))


DEMONSTRATIONS = {"type": "demonstrations", "path": "rows.jsonl"}


@pytest.mark.parametrize("loss", [{}, {"type": "sft"}, {"aggregation": "sequence"}])
def test_demonstrations_need_no_reward_and_no_loss_section(loss):
    config = Config(model="model", output="run", env=DEMONSTRATIONS, loss=loss)
    assert (config.loss.type, config.train.group_size, config.needs_engine) == ("imitation", 1, False)
    assert Config.model_validate(config.to_dict()).loss == config.loss


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": {"type": "grpo"}}, "only aggregation can be set"),
        ({"train": {"group_size": 8}}, "groups_per_step counts a step's rows"),
        ({"curriculum": {"type": "difficulty"}}, "needs rewards"),
        ({"env": {"mix": {"a": DEMONSTRATIONS, "b": {"url": "http://127.0.0.1:1"}}}}, "mixed only with each other"),
        ({"env": {"url": "http://127.0.0.1:1"}, "loss": {"type": "imitation"}}, "loss of env.type=demonstrations"),
        ({"env": {"path": "rows.jsonl"}}, "set its type to demonstrations"),
    ],
)
def test_a_setting_that_does_not_suit_demonstrations_is_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        Config(**{"model": "model", "output": "run", "env": DEMONSTRATIONS} | settings)
