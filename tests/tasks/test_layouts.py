"""Rows in the layouts that people really have reach the model as they were meant, or are refused by name."""

import json

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rlray import UserError
from rlray.envs.tasks import RunTasks
from rlray.tasks.readers import read_rows
from tests.chat.families import FOLDER
from tests.generator.scripted import TOKENIZER, Script, reply_ids, run_lease
from tests.runs import REWARDS
from tests.tasks.test_dataset import tasks_of

ROWS = [{"prompt": "a", "answer": "1"}, {"prompt": "b", "answer": "2"}]
MESSAGES = [{"role": "system", "content": "s"}, {"role": "user", "content": "q"}]
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}


def values(path):
    return [row.values for row in read_rows(str(path), "prompt")]


def with_call(arguments, name="weather"):
    call = {"id": "1", "type": "function", "function": {"name": name, "arguments": arguments}}
    reply = {"role": "assistant", "tool_calls": [call]}
    return [MESSAGES[1], reply, {"role": "tool", "content": "rain", "tool_call_id": "1"}]


@pytest.mark.parametrize(
    "prompt",
    [
        [{"from": "system", "value": "s"}, {"from": "human", "value": "q"}],
        [{"role": "developer", "content": "s"}, {"role": "User", "content": "q"}],
        json.dumps(MESSAGES),
        json.dumps(MESSAGES, indent=2),
        json.dumps(json.dumps(MESSAGES)),
        json.dumps({"messages": MESSAGES}),
    ],
)
def test_a_conversation_loads_in_any_usual_layout(dataset, prompt):
    assert tasks_of(dataset([{"prompt": prompt}])).task_at(0).prompt == MESSAGES


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": str(MESSAGES)}, "saved as text that is not JSON"),
        ({"prompt": json.dumps(MESSAGES)[:-9]}, "saved as text that is not JSON"),
        ({"prompt": "a", "images": ["cat.png"]}, "'images', and rlray trains on text only"),
        ({"prompt": [{"role": "user", "content": [{"type": "image"}]}]}, "should be text"),
        ({"prompt": "a", "tools": ["search"]}, "'tools' is shown to the model"),
        ({"prompt": "a", "chat_template_kwargs": {"enable_thinking": "False"}}, "which a template takes for true"),
        ({"prompt": with_call('{"city": ')}, "should be JSON"),
    ],
)
def test_a_row_that_the_model_cannot_be_given_is_refused(dataset, row, message):
    with pytest.raises(UserError, match=f"row 3: .*{message}"):
        tasks_of(dataset([*ROWS, row]))


def test_json_that_is_no_conversation_and_columns_for_the_reward_stay_as_they_are(dataset):
    row = {"prompt": '[{"name": "a", "value": 1}]', "images": ["cat.png"], "tools": ["search"]}
    task = tasks_of(dataset([row], reward_only_columns=["images", "tools"])).task_at(0)
    assert (task.prompt, task.tools, task.payload["tools"]) == (row["prompt"], [], ["search"])


def test_an_earlier_call_has_its_own_arguments_as_an_object(dataset, tmp_path):
    as_text = tasks_of(dataset([{"prompt": with_call('{"city": "Oslo"}')}]))
    rows = [{"prompt": with_call({"city": "Oslo"})}, {"prompt": with_call({"zone": "CET"}, "time")}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "calls.parquet")
    from_parquet = tasks_of(dataset() | {"path": str(tmp_path / "calls.parquet")})
    for tasks in (as_text, from_parquet):
        assert tasks.rows.task(0).prompt == with_call({"city": "Oslo"})


async def test_a_rows_tools_and_template_arguments_reach_the_model_and_its_call_reaches_the_reward(
    configure, dataset, monkeypatch
):
    monkeypatch.setattr(TOKENIZER, "chat_template", (FOLDER / "qwen3.jinja").read_text())
    row = {"prompt": "Rain?", "tools": json.dumps([WEATHER]), "chat_template_kwargs": {"enable_thinking": False}}
    config = configure(env=dataset([row, {"prompt": "Sun?"}]) | {"reward": f"{REWARDS}:echo"})
    rows = RunTasks(config).training.rows
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    script = Script([reply_ids(call)] * 2)
    (episode,) = (await run_lease(config, script, rows.task(0), 1, context=2048)).trajectories
    await run_lease(config, script, rows.task(1), 1)

    with_tools, plain = map(TOKENIZER.decode, script.prompts)
    assert '"name": "weather"' in with_tools
    assert with_tools.endswith("<think>\n\n</think>\n\n")
    assert plain == "<|im_start|>user\nSun?<|im_end|>\n<|im_start|>assistant\n"
    assert episode.history[-1].content.endswith(call)
    assert episode.history[-1].tool_calls[0].arguments == {"city": "Oslo"}


def test_uneven_columns_that_the_datasets_library_saved_are_decoded(tmp_path):
    rows = [{"prompt": "a", "answer": {"x": 1}, "tests": [1, "b"]}, {"prompt": "b", "answer": "two", "tests": [{}]}]
    saved = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    saved.to_parquet(tmp_path / "rows.parquet")
    saved.save_to_disk(tmp_path / "saved", num_shards=2)
    assert "json" in str(pq.read_schema(tmp_path / "rows.parquet")).lower()
    assert values(tmp_path / "rows.parquet") == values(tmp_path / "saved") == rows


def test_a_saved_folder_of_several_splits_is_refused_with_their_names(tmp_path):
    split = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=split, test=split).save_to_disk(tmp_path)
    with pytest.raises(UserError, match="holds the saved datasets test and train"):
        values(tmp_path)
    assert values(tmp_path / "train") == ROWS


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
@pytest.mark.parametrize("count", [1, 2])
def test_a_table_that_pandas_saved_as_one_object_is_refused_by_name(tmp_path, orient, count):
    pd.DataFrame(ROWS[:count]).to_json(tmp_path / "rows.json", orient=orient)
    with pytest.raises(UserError, match=r"holds an entire table.*orient='records'"):
        values(tmp_path / "rows.json")


@pytest.mark.parametrize("second_header", ["prompt,answer", '"Prompt","Answer"'])
def test_the_second_header_of_joined_excel_files_is_no_task(tmp_path, second_header):
    files = ["prompt,answer\r\na,1\r\n", f"{second_header}\r\nb,2\r\n"]
    (tmp_path / "rows.csv").write_bytes(b"".join(text.encode("utf-8-sig") for text in files))
    assert values(tmp_path / "rows.csv") == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prompt,answer\na,1\ufeffprompt,answer\nb,2\n", "runs into the header of a joined file"),
        ("prompt,answer\na,1\n\ufeffanswer,prompt\n2,b\n", "columns in another order"),
    ],
)
def test_joined_files_that_do_not_line_up_are_refused(tmp_path, text, message):
    (tmp_path / "rows.csv").write_text(text, encoding="utf-8-sig")
    with pytest.raises(UserError, match=message):
        values(tmp_path / "rows.csv")


def test_a_tsv_cell_that_swallowed_rows_is_pointed_out(dataset, tmp_path):
    (tmp_path / "rows.tsv").write_text('prompt\tanswer\n"Hi, he said\t1\nb\t2\nIt is 5"\t3\n')
    (warning,) = tasks_of(dataset() | {"path": str(tmp_path / "rows.tsv")}).rows.warnings
    assert "rows.tsv, row 2: the cell of 'prompt' holds both tabs and line breaks" in warning


def test_a_task_knows_how_many_epochs_came_before_it(dataset):
    assert [tasks_of(dataset(4)).task_at(index).epoch for index in (0, 2, 6)] == [0, 0.5, 1.5]
