"""The markers on the config's fields: which keys hold paths, and which may change when a run resumes."""

import copy

import pytest

from rlray import Config
from rlray.config import load_config
from rlray.config.paths import map_paths, resolve
from rlray.config.resume import changed_meaning
from rlray.config.section import OnResume, PathKind
from rlray.config.walk import on_resume_of, path_kind_of, sections_in
from tests.config.reference import all_rows

PATHS = {
    PathKind.MODEL: {"model", "base_model", "teacher.model"},
    PathKind.DATA: {"env.path", "env.eval_path", "eval.sets.NAME.path"},
    PathKind.TEMPLATE: {"chat.template"},
    PathKind.SERVER: {"env.server"},
    PathKind.CODE: {
        "curriculum.type",
        "env.code",
        "env.parse",
        "env.render",
        "env.reward",
        "env.reward[].function",
        "env.tools",
        "env.tools[].function",
        "eval.sets.NAME.reward",
        "loss.advantage",
        "loss.objective",
    },
    PathKind.COMMAND: {"env.command", "env.tools[].command"},
    PathKind.RUN: {"output"},
    PathKind.RUN_AT_STEP: {"init_from"},
}
CHANGEABLE_SECTIONS = {
    "checkpoint",
    "cluster",
    "eval",
    "generators",
    "learner",
    "monitor",
    "precision",
    "recovery",
    "weights",
}
CHANGEABLE_KEYS = {
    "output",
    "trust_remote_code",
    "env.attempts",
    "env.endpoint_host",
    "env.max_processes",
    "train.epochs",
    "env.block_timeout",
    "env.connect_timeout",
    "env.episode_timeout",
    "env.eval_path",
    "env.eval_split",
    "env.headers",
    "env.max_unscored",
    "env.path",
    "env.replicas",
    "env.reward_backoff",
    "env.reward_concurrency",
    "env.reward_timeout",
    "env.reward_workers",
    "env.skip_unplayable",
    "env.step_timeout",
    "env.tool_timeout",
    "env.tool_workers",
    "env.tools[].connect_timeout",
    "env.tools[].headers",
    "env.tools[].max_sessions",
    "env.tools[].sandbox",
    "env.tools[].url",
    "env.tools[].variables",
    "env.url",
    "loss.max_flat",
    "train.steps",
    *(f"teacher.{key}" for key in ("accelerator", "count", "cpus", "engine", "gpus", "labels", "vllm")),
    *(f"teacher.{key}" for key in ("api_key", "timeout")),
}


def configure(**changes):
    data = {"model": "org/model", "output": "runs/a", "env": {"path": "rows.jsonl", "reward": "r.py:score"}}
    return Config(**data | changes)


def keys_under(rule):
    return {row.key for row in all_rows() if row.on_resume is rule}


def test_exactly_these_keys_hold_paths():
    found = {}
    for row in all_rows():
        kind = path_kind_of(row.field)
        if kind is not None:
            found.setdefault(kind, set()).add(row.key)
    assert found == PATHS


def test_exactly_these_keys_may_change_on_resume():
    in_sections = {row.key for row in all_rows() if row.key.partition(".")[0] in CHANGEABLE_SECTIONS}
    assert keys_under(OnResume.MAY_CHANGE) == CHANGEABLE_KEYS | in_sections
    assert keys_under(OnResume.RECORDED) == {
        *("env.max_episode_tokens", "env.max_tool_turns", "env.max_turns", "env.overlong_tokens"),
        *("curriculum.options", "curriculum.weights", "teacher.name", "teacher.url"),
        *("env.reward[].options", "env.weights", "sampling.max_tokens"),
        *("train.group_size", "train.groups_per_step", "train.max_staleness"),
        *("train.lr", "train.max_grad_norm", "train.schedule", "train.warmup_steps"),
    }
    assert keys_under(OnResume.MAY_BE_UNSET) == {"env.server", "base_model"}
    assert keys_under(OnResume.MAY_MOVE_WITH_RUN) == {"model", "init_from", "teacher.model"}
    assert keys_under(OnResume.FIXED_EVEN_IF_NEW) == {
        "chat.arguments",
        "env.holdout_by",
        "env.observation_rewards",
        "env.options",
        "env.reset",
        "env.server_variables",
        "env.type",
        "loss.mask_probability",
        "loss.teacher_kl",
        "loss.weight_cap",
        "sampling.stop",
    }


def test_the_sections_of_a_union_mark_a_shared_key_alike():
    """The walk relies on this, since it does not know which of them a mapping stands for."""
    for row_field in (Config.model_fields["env"], *(row.field for row in all_rows())):
        markers = {}
        for section in sections_in(row_field.annotation):
            for name, field in section.model_fields.items():
                own = (path_kind_of(field), on_resume_of(field, OnResume.FIXED))
                assert markers.setdefault(name, own) == own, f"{section.__name__}.{name}"


def test_paths_are_found_in_short_forms_lists_mixes_and_evaluation_sets():
    def written(root):
        tools = ["python", f"{root}t.py:f", {"command": ["python", f"{root}mcp.py", "a:b"]}]
        rewards = ["gsm8k", f"{root}r.py:f", {"function": f"{root}s.py:f", "options": {"path": "no.py:f"}}]
        return {
            "output": "runs/a",
            "chat": {"template": "plain"},
            "env": {"mix": {"path": {"path": f"{root}rows.jsonl", "tools": tools, "reward": rewards}}},
            "eval": {"sets": {"hard": {"path": f"{root}hard.jsonl", "reward": {"function": f"{root}e.py:f"}}}},
            "train": "not a section",
            "unknown": {"path": "no.jsonl"},
        }

    data = written("")
    assert map_paths(data, lambda setting, path: f"/root/{path}") == written("/root/")
    assert data == written("")


def test_run_folders_are_taken_from_the_lasting_folder_and_uris_stay(tmp_path):
    config = resolve(configure(init_from="runs/b@007"), tmp_path)
    assert (config.output, config.init_from) == (tmp_path / "runs/a", f"{tmp_path}/runs/b@7")
    config = resolve(configure(output="s3://bucket/a", init_from="gs://bucket/b/@7"), tmp_path)
    assert (config.output, config.init_from) == ("s3://bucket/a", "gs://bucket/b@7")


def test_a_resume_reports_changes_to_fixed_keys_only():
    before = configure().to_dict()
    env = before["env"] | {"reward_timeout": 1}
    assert changed_meaning(before, configure(train={"steps": 200}, generators={"count": 3}, env=env)) == []
    changes = changed_meaning(before, configure(train={"lr": 0.1, "weight_decay": 0.1}, seed=1))
    assert changes == ["seed: 0 -> 1", "train.weight_decay: 0.0 -> 0.1"]


def test_a_key_that_a_later_release_has_added_does_not_stop_a_resume():
    before = configure().to_dict()
    older = copy.deepcopy(before)
    del older["train"]["weight_decay"]
    config = configure(train={"weight_decay": 0.1})
    assert changed_meaning(before, config)
    assert changed_meaning(older, config) == []


@pytest.mark.parametrize("override", ["chat.arguments.enable_thinking=false", "env.server=grid"])
def test_a_new_chat_argument_or_another_server_stops_a_resume(override):
    before = load_config("quickstart").to_dict()
    (change,) = changed_meaning(before, load_config("quickstart", [override]))
    assert change.startswith(override.partition("=")[0])


def test_a_url_may_take_the_place_of_a_server_on_resume():
    before = load_config("quickstart").to_dict()
    assert changed_meaning(before, load_config("quickstart", ["env.server=null", "env.url=http://a"])) == []


def test_the_model_may_move_only_together_with_the_run():
    before = configure(model="/old/base/model", output="/old/run").to_dict()
    assert changed_meaning(before, configure(model="/new/base/model", output="/new/run")) == []
    (change,) = changed_meaning(before, configure(model="/old/other/model", output="/old/run"))
    assert change.startswith("model:")
