"""Tables, functions and PEFT's config, as a Python program gives them."""

import datetime
import functools
import threading

import datasets
import numpy as np
import pandas as pd
import peft
import pyarrow as pa
import pytest
from pydantic import ValidationError

from rlray import Config, UserError
from rlray.cluster.own_objects import pickled_code, rows_in_files, with_epochs_as_steps
from rlray.config.resume import changed_meaning
from rlray.envs.tasks import RunTasks

ROWS = [{"prompt": [{"role": "user", "content": f"é {i}"}], "answer": i} for i in range(5)]


def config_of(env=None, **settings):
    return Config(model="m", output="o", env={"rows": ROWS, "reward": "gsm8k"} | (env or {}), **settings)


def rows_read(rows):
    with rows_in_files(config_of({"rows": rows})) as config:
        return [{"prompt": task.prompt} | task.payload for _, task in RunTasks(config).training.rows]


@pytest.mark.parametrize("make", [list, datasets.Dataset.from_list, pd.DataFrame, pa.Table.from_pylist])
def test_every_kind_of_table_gives_the_same_tasks(make):
    assert rows_read(make(ROWS)) == ROWS


def test_a_selection_of_a_dataset_or_a_data_frame_has_only_its_rows_and_no_index():
    assert rows_read(datasets.Dataset.from_list(ROWS).select([3, 1])) == [ROWS[3], ROWS[1]]
    assert rows_read(pd.DataFrame(ROWS).iloc[[3, 1]]) == [ROWS[3], ROWS[1]]


def test_numpy_values_and_dates_in_a_list_become_json():
    rows = [{"prompt": "a", "values": np.arange(2), "day": datetime.date(2026, 1, 2)}]
    assert rows_read(rows) == [{"prompt": "a", "values": [0, 1], "day": "2026-01-02"}]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)), "Choose one of its splits: train"),
        (lambda: datasets.Dataset.from_list(ROWS).to_iterable_dataset(), "not IterableDataset"),
        (lambda: datasets.Dataset.from_list(ROWS).with_transform(dict), "has a transform"),
        (lambda: pd.DataFrame({"prompt": ["a", "b"], "answer": [1, "x"]}), "one type in each column"),
        (lambda: ["a prompt"], "row 1 should be a dict"),
        (lambda: [{"prompt": "a", "answer": {1}}], "row 1: a set cannot be stored"),
        (lambda: "rows.jsonl", "not str"),
    ],
)
def test_a_table_that_would_be_misread_is_refused(make, cause):
    with pytest.raises(UserError, match=f"env.rows.*{cause}"):
        rows_read(make())


def test_epochs_become_steps_over_the_rows_that_are_trained():
    config = config_of({"holdout": 0.2}, train={"epochs": 3, "groups_per_step": 5})
    assert (with_epochs_as_steps(config).train.steps, with_epochs_as_steps(config).train.epochs) == (3, None)
    with pytest.raises(UserError, match=r"train\.epochs needs one environment with rows"):
        with_epochs_as_steps(Config(model="m", output="o", env={"url": "http://127.0.0.1:1"}, train={"epochs": 1}))


def test_objects_are_named_and_a_new_run_of_the_program_has_the_same_settings():
    def program(weight=1):
        def close(completions, by):
            return [by] * len(completions)

        rewards = [functools.partial(close, by=1), lambda completions: [], lambda completions: []]
        return config_of({"reward": [*rewards, {"function": len, "weight": weight}], "rows": list(ROWS)})

    assert [function.label for function in program().env.reward_functions] == ["close", "lambda_1", "lambda_2", "len"]
    assert changed_meaning(program().to_dict(), program()) == []
    assert changed_meaning(program().to_dict(), program(weight=2))


def test_an_object_that_cannot_be_pickled_is_named():
    lock = threading.Lock()

    def locked(completions):
        with lock:
            return []

    with pytest.raises(UserError, match=r"env\.reward: locked cannot be sent to another process.*lock"):
        pickled_code(config_of({"reward": locked}))


def test_a_recorded_object_is_not_found_outside_its_program():
    with pytest.raises(UserError, match="was a Python object of the program that started this run"):
        pickled_code(config_of({"reward": "<object 0123abcd>:score"}))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"r": 16, "lora_alpha": 32, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}, (16, 32, None)),
        ({"target_modules": ["up_proj", "k_proj"], "lora_dropout": 0.05}, (8, 8, ["k_proj", "up_proj"])),
        ({"r": 16, "use_rslora": True}, (16, 32, ["q_proj", "v_proj"])),
    ],
)
def test_lora_takes_pefts_config(arguments, expected):
    lora = config_of(lora=peft.LoraConfig(**arguments)).lora
    assert (lora.rank, lora.alpha, lora.targets) == expected


@pytest.mark.parametrize(
    "arguments", [{"use_dora": True}, {"modules_to_save": ["lm_head"]}, {"target_modules": ".*proj"}]
)
def test_what_rlray_cannot_do_of_pefts_config_is_refused(arguments):
    with pytest.raises(ValidationError, match=next(iter(arguments))):
        config_of(lora=peft.LoraConfig(**arguments))


@pytest.mark.parametrize(
    ("settings", "location", "kind", "text"),
    [
        ({"env": {"holdout": 2}}, ("env", "holdout"), "less_than", "less than 1"),
        ({"env": {"hold_out": 0.1}}, ("env", "hold_out"), "extra_forbidden", "Did you mean env.holdout?"),
        ({"sampling": {"stop": [1.5]}}, ("sampling", "stop"), "value_error", "should list text"),
        ({"train": {"learning_rate": 1}}, ("train", "learning_rate"), "extra_forbidden", "Did you mean train.lr?"),
    ],
)
def test_an_error_is_pydantics_and_names_a_key_that_the_user_wrote(settings, location, kind, text):
    with pytest.raises(ValidationError) as raised:
        config_of(**settings)
    assert {error["loc"] for error in raised.value.errors()} == {location}
    assert raised.value.errors()[0]["type"] == kind
    assert text in str(raised.value)
