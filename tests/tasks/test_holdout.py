"""Held-out tasks are distinct, and none of them is trained."""

from rlray.config import DatasetConfig
from rlray.config.resume import with_recorded_defaults
from rlray.envs.tasks import RunTasks
from rlray.tasks.dataset import DatasetTasks
from tests.tasks.test_dataset import tasks_of


def copies(indexed=False):
    """100 prompts with 100 copies each, as in DAPO-Math-17k."""
    return [{"prompt": f"question {index % 100}"} | ({"index": index} if indexed else {}) for index in range(10_000)]


def assert_split(tasks, count):
    held_out = [task.prompt for task in tasks.held_out(64)]
    assert len(held_out) == len(set(held_out)) == count
    assert not set(held_out) & {tasks.rows.task(index).prompt for index in tasks.trained}


def test_copies_of_a_prompt_are_held_out_together_and_evaluated_once(dataset):
    assert_split(tasks_of(dataset(copies(), holdout=0.1)), 10)
    assert_split(tasks_of(dataset(copies(indexed=True), holdout=0.1)), 10)


def test_copies_that_differ_in_white_space_or_unicode_form_are_one_task(dataset):
    rows = [{"prompt": form.format(index)} for index in range(10) for form in ("caf\u00e9 {}", " cafe\u0301  {}\n")]
    tasks = tasks_of(dataset(rows, holdout=0.3))
    assert (len(tasks.held_out(64)), len(tasks.trained)) == (3, 14)


def test_holdout_by_keeps_the_variants_of_a_problem_together(dataset):
    rows = [{"prompt": f"variant {index}", "problem": index // 5} for index in range(50)]
    tasks = tasks_of(dataset(rows, holdout=0.2, holdout_by="problem"))
    held_out = {task.payload["problem"] for task in tasks.held_out(64)}
    assert len(held_out) == 2
    assert not held_out & {index // 5 for index in tasks.trained}


def test_an_eval_file_with_copies_gives_distinct_tasks(dataset):
    env = dataset(3, eval_path=dataset([{"prompt": text} for text in "aaaabbbbc"], "eval.jsonl")["path"])
    assert [task.prompt for task in tasks_of(env).held_out(3)] == ["a", "b", "c"]


def test_overlap_with_the_eval_file_is_reported_in_any_form_of_prompt(configure, dataset):
    evaluated = [{"prompt": "other"}, {"prompt": [{"role": "user", "content": "question 5 "}]}]
    env = dataset(8, eval_path=dataset(evaluated, "eval.jsonl")["path"])
    (warning,) = RunTasks(configure(env=env)).warnings()
    assert "1 of the 2 evaluation rows" in warning
    assert "eval.jsonl, row 2 has the same prompt as" in warning
    assert warning.endswith("rows.jsonl, row 6.")
    assert RunTasks(configure(env=dataset(copies(), holdout=0.1))).warnings() == []


def test_a_run_of_the_first_release_keeps_its_split(configure, dataset):
    config = configure(env=dataset([{"prompt": f"question {i % 4}", "index": i} for i in range(12)], holdout=0.25))
    recorded = config.to_dict()
    assert with_recorded_defaults(recorded, config) == config
    del recorded["env"]["row_rules"]
    env = with_recorded_defaults(recorded, config).env
    assert isinstance(env, DatasetConfig)
    tasks = DatasetTasks(env, 0)
    # These are the first release's values for this file.
    assert [task.id for task in tasks.held_out(64)] == ["3", "5", "1"]
    assert tasks.fingerprint == "rows:0:3:33ed3f305b29a404eb26650cb2dd440eb176b73f57b761ad54c066222cbc4d64"
