"""A dataset as tasks: order, holdout, fingerprint and prompts."""

import collections
import json
import tracemalloc

import pytest

from rlray import UserError
from rlray.config import DatasetConfig
from rlray.data.history import History, Message, system, user
from rlray.envs.base import SingleTurnEnv
from rlray.tasks.dataset import Dataset, DatasetTasks, shuffled
from tests.marks import DATA, needs_data


def tasks_of(env, seed=0):
    return DatasetTasks(DatasetConfig(**env), seed)


def test_each_epoch_is_another_shuffle_of_all_rows_with_new_seeds(dataset):
    tasks = tasks_of(dataset(20))
    stream = [tasks.task_at(index) for index in range(60)]
    ids = [task.id for task in stream]
    epochs = [ids[:20], ids[20:40], ids[40:]]
    assert all(sorted(map(int, epoch)) == list(range(20)) for epoch in epochs)
    assert epochs[0] != epochs[1]
    assert len({task.seed for task in stream}) == 60
    assert [tasks_of(dataset(20)).task_at(index) for index in (41, 3)] == [stream[41], stream[3]]
    assert [tasks_of(dataset(20), seed=1).task_at(index).id for index in range(20)] != epochs[0]
    assert tasks.held_out(5) == []


def test_held_out_rows_are_never_trained_and_are_the_same_under_every_seed(dataset):
    tasks = tasks_of(dataset(20, holdout=0.25), seed=0)
    other = tasks_of(dataset(20, holdout=0.25), seed=1)
    held_out = {task.id for task in tasks.held_out(64)}
    assert len(held_out) == 5
    assert held_out == {task.id for task in other.held_out(64)}
    assert not held_out & {tasks.task_at(index).id for index in range(45)}


def test_rows_stay_on_their_side_of_the_holdout_when_the_file_is_shuffled_and_grows(dataset):
    def held_out(numbers):
        rows = [{"prompt": str(number)} for number in numbers]
        tasks = tasks_of(dataset(rows, holdout=0.05))
        return {task.prompt for task in tasks.held_out(99)}

    assert held_out(range(1000)) == held_out(reversed(range(1000)))
    assert len(held_out(range(1001)) - held_out(range(1000))) <= 1


def test_a_holdout_that_leaves_nothing_is_refused(dataset):
    with pytest.raises(UserError, match="leaves none of the 1 rows"):
        tasks_of(dataset(1, holdout=0.1))


@pytest.mark.parametrize("count", [1, 2, 3, 64, 257])
def test_a_shuffle_has_each_row_once(count):
    assert sorted(shuffled(position, count, 0) for position in range(count)) == list(range(count))


def test_all_orders_of_a_shuffle_are_about_equally_likely():
    orders = collections.Counter()
    for seed in range(600):
        order = tuple(shuffled(position, 3, seed) for position in range(3))
        orders[order] += 1
    assert len(orders) == 6
    assert min(orders.values()) > 70


def test_the_order_and_the_fingerprint_are_those_that_checkpoints_were_saved_with(dataset):
    rows = [{"prompt": f"é\n{index}", "values": [0.1, 1e-7, 1e16, 2**70, None]} for index in range(8)]
    tasks = tasks_of(dataset(rows, holdout=0.25))
    assert "".join(tasks.task_at(index).id for index in range(12)) == "346125415236"
    assert tasks.fingerprint[:25] == "rows:0:2:37517d9f8ec70dc9"


def test_the_fingerprint_follows_the_rows_and_not_the_file(dataset, tmp_path):
    env = dataset([{"prompt": "a", "answer": "1"}, {"prompt": "b", "answer": "2"}])
    (tmp_path / "same.csv").write_text("Prompt;Answer\na;1\nb;2\n")
    (tmp_path / "other.csv").write_text("prompt,answer\na,1\nb,3\n")
    same = tasks_of(env | {"path": tmp_path / "same.csv"}).fingerprint
    other = tasks_of(env | {"path": tmp_path / "other.csv"}).fingerprint
    assert tasks_of(env).fingerprint == same
    assert same not in (other, tasks_of(env, seed=1).fingerprint, tasks_of(env | {"holdout": 0.5}).fingerprint)


def test_the_rows_take_little_more_memory_than_their_file(dataset, tmp_path):
    env = dataset([{"prompt": [{"role": "user", "content": f"{index:200}"}], "answer": 1} for index in range(5000)])
    tracemalloc.start()
    tasks_of(env).task_at(5000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * (tmp_path / "rows.jsonl").stat().st_size


def test_every_task_is_listed_in_file_order_with_its_location(dataset, tmp_path):
    (tmp_path / "held.csv").write_text("prompt,level\n\nc,1\n")
    tasks = tasks_of(dataset([{"prompt": "a"}, {"prompt": "b"}], eval_path=tmp_path / "held.csv"))
    listed = [
        (where.removeprefix(f"{tmp_path}/"), task.id, task.prompt, task.payload)
        for where, task in tasks.preflight_tasks(None)
    ]
    assert listed == [
        ("rows.jsonl, row 1", "0", "a", {"level": None}),
        ("rows.jsonl, row 2", "1", "b", {"level": None}),
        ("held.csv, row 3", "eval-0", "c", {"level": "1"}),
    ]
    assert tasks.held_out(5) == [list(tasks.preflight_tasks(None))[2][1]]


def test_a_second_source_is_read_with_the_settings_of_the_first(dataset):
    config = DatasetConfig(**dataset(prompt_template="Q: {{prompt}}"))
    other = Dataset(config, dataset([{"prompt": "x"}, {"prompt": "y"}], "other.jsonl")["path"], 0, "other-")
    assert [(task.id, task.prompt) for task in other.first(1)] == [("other-0", "Q: x")]


def test_nested_objects_whose_keys_differ_between_rows_stay_as_written(dataset):
    metas = [{"b": 1, "a": [{}, {"x": "007"}]}, {"c": {"d": 1.0}}, {"b": "text", "big": 10**30}]
    tasks = tasks_of(dataset([{"prompt": "p", "meta": meta} for meta in metas]))
    assert json.dumps([task.payload["meta"] for _, task in tasks.preflight_tasks(None)]) == json.dumps(metas)


def test_a_template_fills_in_columns_and_leaves_all_other_braces_alone(dataset):
    row = {"q": r"{{answer}} \1 {0}", "answer": "007", "n": 2, "choices": ["é", "b"]}
    template = r'{{prompt}} {{ n }} {{choices}} \boxed{} \boxed{answer} {"a": {"b": 1}} \frac{{{n}}}{3}'
    task = tasks_of(dataset([row], prompt_template=template, prompt_column="q")).task_at(0)
    assert task.prompt == r'{{answer}} \1 {0} 2 ["é", "b"] \boxed{} \boxed{answer} {"a": {"b": 1}} \frac{2}{3}'
    assert task.payload == row


@pytest.mark.parametrize("setting", [{"prompt_column": "The Question"}, {"prompt_template": "{{The Question}}"}])
def test_the_config_may_spell_a_column_as_the_header_does(dataset, tmp_path, setting):
    (tmp_path / "rows.csv").write_text("Sums\nThe Question,Answer\nq,1\n")
    task = tasks_of(dataset(path=tmp_path / "rows.csv", **setting)).task_at(0)
    assert (task.prompt, task.payload["answer"]) == ("q", "1")


@pytest.mark.parametrize(
    ("prompt", "system_prompt", "messages"),
    [
        ("Hi", "Be brief", [system("Be brief"), user("Hi")]),
        ([{"role": "user", "content": "Hi", "name": None}], "Be brief", [system("Be brief"), user("Hi")]),
        ([{"role": "system", "content": "Own"}], "Be brief", [system("Own")]),
        ([{"role": "user", "content": [{"type": "text", "text": "Hi"}]}], None, [user("Hi")]),
        ([0, 5, 7], None, [Message("user", "", extra={"token_ids": [0, 5, 7]})]),
    ],
)
async def test_a_prompt_becomes_the_first_messages(dataset, prompt, system_prompt, messages):
    config = DatasetConfig(**dataset([{"prompt": prompt}], system_prompt=system_prompt))
    task = DatasetTasks(config, 0).task_at(0)
    assert await SingleTurnEnv(config).reset(task) == History(messages)


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"question": "b"}, {}, r"no column 'prompt' \(env.prompt_column\), only \['question'\]"),
        ({"prompt": 3}, {}, "should be text, a list of messages or token ids"),
        ({"prompt": " "}, {}, "should be text"),
        ({"prompt": [{"text": "a"}]}, {}, "a message needs a role"),
        ({"prompt": [{"role": "user", "content": [{"type": "image"}]}]}, {}, "should be text"),
        ({"prompt": [1, -1]}, {}, "a message needs a role"),
        ({"prompt": "[{'role': 'user', 'content': 'a'}]"}, {}, "messages saved as text"),
        ({"prompt": [1, 2]}, {"system_prompt": "s"}, "env.system_prompt cannot be added"),
        ({"prompt": "a", "completions": 1}, {}, "rename the column 'completions'"),
        ({"prompt": "a"}, {"prompt_template": "{{prompt}} {{hint}}"}, r"no column 'hint' \(env.prompt_template\)"),
        ({"hint": None}, {"prompt_template": "{{hint}}"}, "needs text in the column 'hint'"),
        ({"prompt": [{"role": "user", "content": "a"}]}, {"prompt_template": "{{prompt}}"}, "needs text"),
    ],
)
def test_a_bad_row_is_named_with_its_file_and_number_when_the_dataset_is_read(dataset, row, settings, message):
    good = {"prompt": "a", "hint": "h"}
    with pytest.raises(UserError, match=f"rows.jsonl, row 3: .*{message}"):
        tasks_of(dataset([good, good, row], **settings))


@needs_data
@pytest.mark.parametrize(
    ("name", "column"),
    [("gsm8k/train.jsonl", "question"), ("ifeval/input_data.jsonl", "prompt"), ("math500/first_250.jsonl", "problem")],
)
def test_public_datasets_load_as_written(dataset, name, column):
    tasks = tasks_of(dataset(path=DATA / name, prompt_column=column))
    rows = [json.loads(line) for line in (DATA / name).read_bytes().splitlines()]
    assert [task.payload | {column: task.prompt} for _, task in tasks.preflight_tasks(None)] == rows
