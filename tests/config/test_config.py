"""Loading a config: YAML, overrides, and the messages for mistakes."""

import re
from pathlib import Path

import pytest
import yaml

from rlray import Config, UserError
from rlray.config import check_trainable, load_config
from rlray.config.load import settings
from rlray.config.paths import resolve
from tests.config.reference import page

ROOT = Path(__file__).parents[2]
MINIMAL = "model: org/model\noutput: runs/a\nenv: {type: dataset, path: rows.jsonl, reward: 'r.py:score'}\n"


@pytest.fixture
def load(tmp_path):
    def load(*overrides, text=MINIMAL, encoding="utf-8"):
        (tmp_path / "config.yaml").write_text(text, encoding)
        return load_config(tmp_path / "config.yaml", overrides)

    return load


def test_overrides_are_typed_and_reach_any_depth(load):
    config = load("train.lr=1e-4", "generators.batching.max_size=3", "env.system_prompt=a=b", "eval={tasks: 2}")
    assert (config.train.lr, config.generators.batching.max_size) == (1e-4, 3)
    assert (config.env.system_prompt, config.eval.tasks, config.train.steps) == ("a=b", 2, 100)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.group_sise=4", "Unknown key train.group_sise. Did you mean train.group_size?"),
        ("lr=1", "Did you mean train.lr?"),
        ("train.learning_rate=1", "Did you mean train.lr?"),
        ("train.temperature=1", "Did you mean sampling.temperature?"),
        ("trian.steps=1", "Unknown key trian. Did you mean train?"),
        ("env.promt_column=x", "for env.type dataset. Did you mean env.prompt_column?"),
        (
            "env.type=game",
            "Its type should be dataset, openenv, python, gym, agent, command, demonstrations or mix",
        ),
        ("env={url: 'localhost:8000'}", "must start with http://"),
        ("env={url: 'http://a', reset: {seed: 1}}", "may not hold a seed"),
        ("env={path: a}", "a dataset needs a reward"),
        ("train.group_size=1", "train.group_size should be at least 2, since rewards are compared within a group"),
        ("train.lr=.nan", "train.lr: Input should be a finite number"),
        ("sampling.temperature=0.001", "should be 0 or at least 0.01"),
        ("learner={workers: 2, gpus: 0.5}", "only a lone rank can share it"),
        ("eval.sets.a={samples: 2, taks: 1}", "Did you mean eval.sets.a.tasks?"),
        ("eval.sets.a={prompt_column: q}", "eval.sets.a: prompt_column needs a path"),
        ("eval.sets.a={samples: 2}", "eval.sets.a has no path"),
        ("loss={type: sft, kl: 0.1, kl_in: reward}", "Set kl_in=loss"),
        ("generators.count=0", "generators.count: should be auto or a whole number from 1, got 0"),
        ("generators.gpus=1.5", "a whole number, or a fraction below 1"),
        ("generators={gpus: 2, engine: transformers}", "needs vLLM"),
        ("generators.vllm.logprobs_mode=raw_logits", "vllm.logprobs_mode is set by rlray"),
        ("output=ftp://host/run", "s3://bucket/folder or gs://bucket/folder"),
        ("model.name=x", "model is a value and has no keys"),
        ("env.prompt_template={question}", "names no column. Write one in double braces"),
        (r"env.prompt_template={{q}} \boxed{{answer}}", r"Write \boxed{} with single ones"),
        ("env={path: a, reward: 'a:b', eval_path: b, holdout: 0.1}", "eval_path or holdout, not both"),
        ("train.steps", "Write key=value"),
        ("train.steps=[", "train.steps=["),
    ],
)
def test_a_wrong_override_is_refused_with_its_cause(load, override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(override)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL + "model: b\n", "line 4: the key 'model' is repeated"),
        ("", "should hold settings"),
        ("a: b: c", "line 1"),
        (MINIMAL + "train:\n  lr: 1\n  'lr': 2\n", "line 6: the key 'lr' is repeated"),
        (MINIMAL + "train:\n\tlr: 1\n", "line 5.*not tabs"),
        (MINIMAL.replace(": ", ":\xa0", 1), "no-break spaces"),
        ("env:\n  prompt_template: {{question}}\n", "line 2.*single quotes"),
        ("env:\n  prompt_template: {{question}} Answer.\n", "line 2.*single quotes"),
        ("env:\n  path: *.csv\n", "line 2.*single quotes"),
        ('env:\n  system_prompt: "Use \\boxed{}"\n', "line 2.*is an escape"),
    ],
)
def test_a_malformed_file_is_refused_with_its_cause(load, text, message):
    with pytest.raises(UserError, match=message):
        load(text=text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_may_have_windows_encodings_and_line_endings(load, encoding, newline):
    text = "model: m\noutput: o\nenv:\n  url: http://a\n  system_prompt: |\n    Café\n    noir\n"
    assert load(text=text.replace("\n", newline), encoding=encoding).env.system_prompt == "Café\nnoir\n"


def test_a_config_in_windows_1252_is_refused(load):
    with pytest.raises(UserError, match="Save it as UTF-8"):
        load(text=MINIMAL + "# café\n", encoding="cp1252")


def test_numbers_are_read_as_people_write_them(load):
    reset = "{a: 1e-5, b: 2E3, c: 1_000, d: 010, e: 1:30, f: 2025-01-31, g: '1e-5', h: no, i: -.5}"
    config = load(text=f"model: m\noutput: 2025-01-31\nseed: 010\nenv: {{url: 'http://a', reset: {reset}}}\n")
    assert list(config.env.reset.values()) == [1e-5, 2000.0, 1000, "010", "1:30", "2025-01-31", "1e-5", False, -0.5]
    assert (config.seed, config.output) == (10, Path("2025-01-31"))


def test_a_section_whose_keys_are_commented_out_has_its_defaults(load):
    assert load(text=MINIMAL + "train:\n  # lr: 1\n") == load()


@pytest.mark.parametrize("text", ["End with #### 5", "Answer: briefly", "{{q}} [1]", "*.csv", "42", '"a" or b'])
def test_an_override_of_a_text_setting_is_taken_as_typed(load, text):
    assert load(f"env.system_prompt={text}").env.system_prompt == text


def test_an_override_of_a_text_setting_may_be_null_or_quoted(load):
    assert load("env.system_prompt=a", "env.system_prompt=null").env.system_prompt is None
    assert load(r'env.system_prompt="a\nb"').env.system_prompt == "a\nb"


def test_a_hub_source_is_not_resolved_as_a_path(load):
    assert resolve(load("env.path=hf://datasets/a/b@v1/train")).env.path == "hf://datasets/a/b@v1/train"


def test_inputs_are_found_beside_the_config_and_the_output_in_the_working_folder(load, tmp_path, monkeypatch):
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    monkeypatch.chdir(elsewhere)
    for folder in (tmp_path, elsewhere):
        (folder / "rows.jsonl").touch()
        (folder / "r.py").touch()
    config = resolve(load())
    assert (config.env.path, config.env.reward) == (f"{tmp_path}/rows.jsonl", f"{tmp_path}/r.py:score")
    assert (config.output, config.model) == (elsewhere / "runs/a", "org/model")
    assert load("env.path=rows.jsonl").env.path == f"{elsewhere}/rows.jsonl"


def test_evaluation_inherits_the_sampling_keys_that_it_leaves_out(load):
    config = load("sampling.max_tokens=7", "eval.sampling.temperature=0")
    reloaded = Config(**config.to_dict())
    for each in (config, reloaded):
        held_out = each.eval_sets[""].sampling
        assert (held_out.max_tokens, held_out.temperature, each.sampling.temperature) == (7, 0, 1)


@pytest.mark.parametrize("setting", ["top_p=0.75", "top_k=5", "temperature=0"])
def test_sampling_that_the_learner_cannot_score_is_refused_for_training_only(load, setting):
    check_trainable(load(f"eval.sampling.{setting}"))
    with pytest.raises(UserError, match=setting.partition("=")[0]):
        check_trainable(load(f"sampling.{setting}"))


@pytest.mark.parametrize(("saved", "wanted"), [("grpo", "dapo"), ("dapo", "grpo"), ("gspo", "cispo"), ("sft", "sft")])
def test_a_saved_config_takes_another_preset_and_keeps_its_own_changes(load, saved, wanted):
    text = yaml.safe_dump(load(f"loss.type={saved}", "loss.clip=0.1").to_dict())
    assert load(f"loss.type={wanted}", text=text).loss == load(f"loss.type={wanted}", "loss.clip=0.1").loss


def test_a_folder_does_not_hide_the_sample_of_its_name(tmp_path, monkeypatch):
    (tmp_path / "grid").mkdir()
    monkeypatch.chdir(tmp_path)
    assert load_config("grid").env.server == "grid"


def test_an_override_of_an_evaluation_sets_text_is_taken_as_typed(load):
    config = load("eval.sets.hard.path=hard.jsonl", "eval.sets.hard.system_prompt=End with #### 5")
    assert config.eval.sets["hard"].system_prompt == "End with #### 5"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["init_from=hf://a@3"], "init_from: a URI should be"),
        (["loss.best_k=2"], "best_k has no effect"),
        (["train.optimizer=sgd", "train.betas=[0, 0]"], "betas has no effect"),
        (["env={type: agent, code: 'a:run', invalid_reward: -1}"], "judges its own actions"),
    ],
)
def test_a_setting_that_could_not_work_is_refused(load, overrides, message):
    with pytest.raises(UserError, match=message):
        load(*overrides)


def test_an_evaluation_sets_rows_are_a_dataset_where_the_environment_takes_none(load):
    overrides = ["env={type: python, code: 'game.py:Game'}", "eval.sets.sums={path: sums.jsonl, reward: gsm8k}"]
    assert load(*overrides).eval_sets["sums"].env.type == "dataset"
    assert load(*overrides, "env.path=games.jsonl").eval_sets["sums"].env.type == "python"


def test_an_environment_of_a_mix_that_would_never_run_is_refused(load):
    mix = "env={mix: {a: {url: 'http://a'}, b: {path: b.jsonl, reward: gsm8k}}, weights: {b: 0}}"
    with pytest.raises(UserError, match="b has the weight 0 and no held-out tasks"):
        load(mix)
    assert load(mix, "env.mix.b.holdout=0.5").env.weights == {"b": 0}


@pytest.mark.parametrize("env", ["{path: rows.jsonl}", "{url: 'http://a'}"])
def test_a_lone_reward_may_be_written_as_a_mapping(load, env):
    config = load(f"env={env}", "env.reward={function: gsm8k, weight: 2}")
    (function,) = config.env.reward_functions
    assert (function.function, function.weight) == ("gsm8k", 2)


def test_recipes_load_by_name():
    assert load_config("quickstart").env.server == "sums"
    with pytest.raises(UserError, match=r"Recipes: .*quickstart"):
        load_config("quikstart")


def test_the_reference_page_is_current_and_every_setting_is_described():
    assert all(section.model_fields[name].description for _, section, name in settings())
    assert (ROOT / "docs/configuration.md").read_text() == page(), "run `make format`"


@pytest.mark.parametrize(
    ("env", "loss", "message"),
    [
        ("{type: agent, code: 'a:run'}", "{discount: 0.9}", "an agent's calls share one advantage"),
        ("{url: 'http://a', think_again_below: 1}", "{type: sft}", "a wrong first try"),
    ],
)
def test_a_loss_that_would_misread_the_episodes_is_refused(load, env, loss, message):
    with pytest.raises(UserError, match=message):
        load(f"env={env}", f"loss={loss}")


@pytest.mark.parametrize(
    "override",
    [
        "train.steps=yes",
        "train.lr=true",
        "seed=off",
        "train.betas=[0.9, no]",
        "generators.count=on",
        "sampling.stop=[no]",
    ],
)
def test_a_boolean_is_no_number(override):
    with pytest.raises(UserError, match=override.partition("=")[0]):
        load_config("quickstart", [override])


def test_expert_iteration_is_another_name_for_sft():
    old, new = (load_config("quickstart", [f"loss.type={name}"]).loss for name in ("sft", "expert_iteration"))
    assert old.model_dump(exclude={"type"}) == new.model_dump(exclude={"type"})


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("train.max_steps", "Did you mean train.steps?"),
        ("train.batch_size", "Did you mean train.groups_per_step?"),
        ("train.beta", "Did you mean loss.kl?"),
        ("train.num_generations", "Did you mean train.group_size?"),
        ("sampling.max_new_tokens", "Did you mean sampling.max_tokens?"),
        ("train.num_train_steps", "train has the keys steps, "),
        ("train.max_tries", "train has the keys steps, "),
        ("sampling.min_p", "sampling has the keys temperature, "),
        ("sampling.min_tokens", "sampling has the keys temperature, "),
        ("eval.steps", "eval has the keys "),
        ("train.warmup_ratio", "train has the keys "),
        ("dataset", "The top level has the keys model, "),
    ],
)
def test_a_wrong_key_is_not_answered_with_a_look_alike_that_means_something_else(key, advice):
    with pytest.raises(UserError, match=re.escape(f"Unknown key {key}. {advice}")):
        load_config("quickstart", [f"{key}=1"])
