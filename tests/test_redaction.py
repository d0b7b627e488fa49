"""A secret's value is recorded nowhere."""

import json
from urllib.parse import quote, quote_plus

import pytest

from rlray import UserError, redaction
from rlray.cli import main
from rlray.cluster.job_context import secret_values
from rlray.config.variables import variables_of, with_variables
from rlray.envs.openenv.client import parse_reply
from rlray.redaction import public_settings, redact, redact_file
from tests import runs
from tests.generator.scripted import TOKENIZER, run_group
from tests.generator.test_bad_tasks import BAD_CODE, bad_env, result

SECRET = 's3cr3t/a+b="c" é&<d>\\e'


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", SECRET)
    monkeypatch.setattr(redaction, "_names", set())


@pytest.mark.parametrize(
    "spell",
    [
        str,
        quote,
        quote_plus,
        lambda text: repr(text)[1:-1],
        lambda text: json.dumps(text)[1:-1],
        lambda text: json.dumps(text)[1:-1].replace("/", "\\/").replace("&", "\\u0026").replace("<", "\\u003C"),
        lambda text: json.dumps(json.dumps(text)[1:-1])[1:-1],
        lambda text: "".join(f"\\u{ord(character):04x}" for character in text),
    ],
)
def test_a_secret_is_hidden_however_it_is_escaped(spell):
    redaction.keep_secret(["JUDGE_KEY"])
    assert redact(f"before {spell(SECRET)} after") == "before ${JUDGE_KEY} after"


def test_a_header_that_a_server_echoes_with_json_escapes_is_hidden_and_the_reply_stays_json():
    redaction.check_secret("env.headers", "JUDGE_KEY", in_header=False)
    reply = json.dumps({"type": "observation", "data": {"text": f"You sent {SECRET}."}}).replace("/", "\\/")
    assert parse_reply(redact(reply)) == {"text": "You sent ${JUDGE_KEY}."}


def test_a_log_file_is_rewritten_only_if_it_holds_a_secret(tmp_path):
    redaction.keep_secret(["JUDGE_KEY"])
    (tmp_path / "clean").write_bytes(b"\xff\r\n")
    (tmp_path / "leaky").write_text(f"a\nGET {quote(SECRET)}\n")
    for file in list(tmp_path.iterdir()):
        redact_file(file)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {
        "clean": b"\xff\r\n",
        "leaky": b"a\nGET ${JUDGE_KEY}\n",
    }


def judged(dataset, **options):
    return dataset() | {"reward": [{"function": f"{BAD_CODE}:judge", "options": {"key": "${JUDGE_KEY}", **options}}]}


async def test_options_take_a_variable_whose_value_no_file_of_the_run_has(configure, dataset, capsys):
    config = configure(env=judged(dataset, fails=False), train={"steps": 1})
    assert secret_values(config) == {"JUDGE_KEY": SECRET}
    assert await runs.train(config)
    assert {(row["reward"], row["extras"]) for row in runs.episodes(config)} == {(1, '{"key": "${JUDGE_KEY}"}')}
    assert main(["report", str(config.output)]) == 0
    assert [path for path in config.output.rglob("*") if path.is_file() and b"s3cr3t" in path.read_bytes()] == []


async def test_a_secret_in_a_rewards_exception_does_not_leave_the_generator(configure, dataset):
    failed = result(await run_group(configure(env=judged(dataset)), episodes=2))
    assert "score?key=${JUDGE_KEY} refused" in failed.problem
    assert "s3cr3t" not in repr(failed)


async def test_the_model_does_not_read_a_secret_that_an_environment_repeats(configure):
    config = configure(env=bad_env("a secret"), cluster={"secrets": ["JUDGE_KEY"]})
    secret_values(config)
    group = await run_group(config, episodes=2)
    assert "GET /?key=${JUDGE_KEY} failed" in TOKENIZER.decode(group.trajectories[0].segments[-1].token_ids.tolist())
    assert "s3cr3t" not in "".join(result(group).packed.messages)


def test_a_key_that_is_written_out_in_options_is_hidden_from_trackers_and_the_report():
    options = {"api_key": "sk-1", "client": {"X-Api-Key": "sk-2"}, "max_tokens": 5, "keyword": "plain"}
    assert public_settings({"env": {"reward": [{"options": options}]}})["env"]["reward"][0]["options"] == {
        "api_key": "(hidden)",
        "client": {"X-Api-Key": "(hidden)"},
        "max_tokens": 5,
        "keyword": "plain",
    }


def test_a_template_in_options_stays_and_a_missing_variable_is_named():
    options = {"prompt": "Grade ${answer} against ${REFERENCE}.", "headers": ["Bearer ${JUDGE_KEY}"]}
    assert variables_of(options) == ["JUDGE_KEY"]
    assert with_variables("env.reward", options) == options | {"headers": [f"Bearer {SECRET}"]}
    with pytest.raises(UserError, match=r"env\.reward: the environment variable NOT_SET_ANYWHERE is not set"):
        with_variables("env.reward", {"key": "${NOT_SET_ANYWHERE}"})
