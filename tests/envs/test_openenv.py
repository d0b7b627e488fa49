"""Episodes and whole runs on real OpenEnv servers. Outside whole runs, a scripted stand-in replaces the engine."""

import asyncio
import contextlib
import json
import re
import ssl
import subprocess
from functools import partial
from urllib.parse import urlsplit

import pytest

from rlray import RunError, UserError
from rlray.chat.renderer import Renderer
from rlray.config import EnvSection, OpenEnvConfig, SamplingConfig, SteppedSection, load_config
from rlray.data.history import History, user
from rlray.data.task import Task
from rlray.data.trajectory import Group
from rlray.engines.base import Completion
from rlray.envs.base import Outcome
from rlray.envs.macro import MacroEnv, merge_outcomes
from rlray.envs.openenv.client import SessionPool
from rlray.envs.openenv.resets import compare_resets
from rlray.envs.openenv.server import launch_servers
from rlray.envs.openenv.tasks import openenv_tasks
from rlray.envs.preflight import check_env
from rlray.errors import TaskError
from rlray.generator import group_runner as doubts
from rlray.generator.env_runner import open_env_runner
from rlray.generator.episode import run_env_episode
from rlray.generator.recorder import EpisodeRecorder
from tests import runs, tiny

TOKENIZER = tiny.make_tokenizer()
WORDING = runs.GAMES.parent / "wording.py"
TASK = Task("7", 7)


class Script:
    """Gives `replies` in order, or what that function makes of the prompt."""

    def __init__(self, replies):
        self.reply = replies if callable(replies) else partial(next, iter(replies))

    async def generate(self, prompt, sampling, seed):
        ids = [*TOKENIZER.encode(self.reply(TOKENIZER.decode(prompt))), tiny.END][: sampling.max_tokens]
        return Completion(ids, [-1.0] * len(ids), [0] * len(ids), "stop" if ids[-1] == tiny.END else "length")


def policy(replies):
    return EpisodeRecorder(Script(replies), Renderer(TOKENIZER), 4096, SamplingConfig(max_tokens=400), 0)


async def play(config, replies, task=TASK, training=True):
    async with open_env_runner(config, 1) as runner:
        scorer = runner.scorer
        judge = partial(scorer.preview, task, step=0) if training else None
        episode = await runner.run_episode(task, policy(replies), judge)
        await scorer.score(task, Group(task.id, 0, [episode]), 0)
    return episode


def heard(episode):
    return [message.content for message in episode.history if message.role != "assistant"]


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.fixture
def on(games):
    return lambda route, **settings: OpenEnvConfig(url=f"{games}/{route}", **settings)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """The sections of the two samples' recipes, with their servers running."""
    with contextlib.ExitStack() as stack:
        launched = {
            name: stack.enter_context(launch_servers(load_config(name).env, tmp_path_factory.mktemp(name) / "log"))
            for name in ("grid", "shop")
        }
        for _, (server,) in launched.values():
            server.wait_until_up()
        yield {name: section for name, (section, _) in launched.items()}


@pytest.mark.parametrize("kind", ["counter", "nested", "silent", "grid", "shop"])
async def test_a_run_needs_only_the_url_for_integer_nested_enum_and_tool_actions(
    configure, games, samples, tmp_path, kind
):
    model = tiny.make_model(tmp_path / "model", tiny.LlamaConfig(**tiny.SIZES | {"max_position_embeddings": 4096}))
    url = samples[kind].url if kind in samples else f"{games}/{kind}"
    config = configure(model=str(model), env={"url": url}, train={"steps": 1, "groups_per_step": 1, "group_size": 2})
    assert await runs.train(config)
    runs.assert_accounted(config)


async def test_a_wait_for_the_place_that_another_environment_of_the_run_holds_is_no_fault(configure, games):
    env = {"url": f"{games}/single", "reset": {"turns": 1, "delay": 2.5}, "connect_timeout": 2}
    config = configure(env={"mix": {"a": env, "b": env}}, train={"steps": 1, "group_size": 2})
    assert await runs.train(config)
    runs.assert_accounted(config)


async def test_a_counter_that_ends_at_11_takes_four_turns_in_chunks_of_three(on):
    episode = await play(on("counter", max_actions=3, max_turns=9), lambda prompt: "1, 1, 1")
    assert [turn.rewards for turn in episode.turns] == [[1] * 3] * 3 + [[1] * 2]
    assert (episode.env_steps[-1].observation["total"], episode.reward, episode.ending) == (11, 11, "done")
    assert "up to 3 actions" in heard(episode)[0] and heard(episode)[1:] == ["total: 3", "total: 6", "total: 9"]


async def test_actions_stop_at_an_invalid_one_and_at_the_limit(on):
    replies = ["1, x, 1", "<think>9</think>1, -1, 1", "1 1 1 1", "11"]
    _, unreadable, illegal, many = heard(await play(on("counter", max_actions=3), replies))
    assert re.fullmatch(r"total: 1\n\nThat is not a valid action.*\n\n1 of your 3 actions ran\.", unreadable)
    assert illegal.startswith("total: 2") and "only forwards" in illegal
    assert many == "total: 5\n\n3 of your 4 actions ran."
    assert "99 is not a valid Action" in heard(await play(on("counter"), ["99", "11"]))[1]
    with pytest.raises(TaskError, match="only forwards"):
        await play(on("counter", action_errors=None), ["-1"])


@pytest.mark.parametrize(("which", "shown"), [("last", "Added 1.\nAdded 2."), ("all", "Added 1.\n\nAdded 2.")])
async def test_a_repeated_transcript_adds_only_its_new_part(on, which, shown):
    settings = {"observation_fields": ["log"], "max_actions": 2, "macro_observations": which}
    first, *rest = heard(await play(on("counter", reset={"transcript": True}, **settings), ["1 2", "3", "9"]))
    assert first.startswith("Count to 11.") and rest == [shown, "Added 3."]


async def test_any_env_takes_macro_actions_line_by_line():
    class Shouts:
        async def reset(self, task):
            return History([user("Speak.")])

        async def step(self, reply):
            return Outcome([user(reply.content.upper())], 1, reply.content == "end", invalid=reply.content == "?")

    env = MacroEnv(Shouts(), SteppedSection(max_actions=3, macro_observations="all"))
    episode = await run_env_episode(env, TASK, policy(["a\nb", "?\nc", "end\nd"]), 9, EnvSection(), None)
    assert heard(episode)[1:] == ["A\n\nB", "?\n\n0 of your 2 actions ran."] and episode.reward == 4


def walk(prompt):
    """The shortest way on the last grid of the prompt."""
    marks = "".join(re.findall(r"(?:[.#PG] ){4}[.#PG]", prompt)[-5:]).replace(" ", "")
    ways = [(marks.index("P"), [])]
    for at, way in ways:
        if marks[at] == "G":
            return way
        near = {"up": at - 5, "down": at + 5, "left": at - bool(at % 5), "right": at + (at % 5 < 4)}
        ways += [
            (to, [*way, m]) for m, to in near.items() if 0 <= to < 25 and marks[to] != "#" and to not in dict(ways)
        ]
    raise AssertionError("there is no way")


async def test_on_the_grid_macro_actions_take_under_a_third_of_the_generations_for_the_same_return(samples):
    generations = {}
    for most in (1, samples["grid"].max_actions):
        config = samples["grid"].model_copy(update={"max_actions": most, "max_turns": 24})
        player = partial(lambda most, prompt: "\n".join(walk(prompt)[:most]), most)
        episodes = [await play(config, player, Task("", seed)) for seed in range(20)]
        assert [episode.reward for episode in episodes] == pytest.approx([1] * 20)
        generations[most] = sum(len(episode.turns) for episode in episodes)
    assert generations[1] >= 3 * generations[8]


async def test_a_nested_action_is_read_from_prose_and_its_rejection_explained(on):
    replies = ['{"how": "fly", "to": {"x": 1}}', 'So: {"how": "run", "to": {"x": 11}} it is.']
    episode = await play(on("nested"), replies)
    assert "how: Input should be 'walk' or 'run'" in heard(episode)[1] and episode.reward == 11


async def test_the_shops_tools_are_offered_and_calls_stop_at_the_end(samples):
    def buyer(prompt):
        items = re.search(r"prices of (\w+) and (\w+)", prompt).groups()
        if prices := re.findall(r"\n(\d+)\n", prompt):
            return call("pay", amount=sum(map(int, prices))) + call("price", item="egg")
        return "".join(call("price", item=item) for item in items)

    episode = await play(samples["shop"], buyer)
    assert [tool["function"]["name"] for tool in episode.history.tools] == ["price", "pay"]
    assert [turn.rewards for turn in episode.turns] == [[0.1, 0.1], [0.8]] and episode.ending == "done"


async def test_a_silent_tool_server_takes_its_prompt_from_rows_and_a_reply_without_calls_ends_the_episode(games):
    config = load_config("echo", ["env.server=null", f"env.url={games}/silent", "env.max_turns=9"]).env
    task = openenv_tasks(config, 0).task_at(0)
    phrase = task.payload["phrase"]
    mistakes = [call("absent"), call("echo_with_length", message=[]), "<tool_call>{</tool_call>"]
    episode = await play(config, [*mistakes, call("echo_with_length", message=phrase), str(len(phrase))], task)
    prompt, *errors, result = heard(episode)
    assert prompt == task.prompt and [error[:6] for error in errors] == ["Error:"] * 3
    assert json.loads(result)["length"] == len(phrase) and (episode.reward, episode.ending) == (1, "done")


async def test_a_tool_servers_results_are_cut_and_keep_no_secret(games, monkeypatch):
    monkeypatch.setenv("KEY", "hush-hush-hush")
    overrides = ["env.server=null", f"env.url={games}/silent", "env.tool_max_chars=100", "env.headers={Key: '${KEY}'}"]
    config = load_config("echo", overrides).env
    replies = [call("echo_with_length", message="hush-hush-hush" + "x" * 200), "Done."]
    _, result = heard(await play(config, replies, openenv_tasks(config, 0).task_at(0)))
    assert "characters left out" in result and "${KEY}" in result and "hush" not in result


async def test_each_turn_gets_its_own_observation_rewards_and_the_price_of_an_invalid_action(on):
    episode = await play(on("counter", observation_rewards={"total": 10}, invalid_reward=-3), ["4", "no", "8"])
    assert [sum(turn.rewards) for turn in episode.turns] == [44, -3, 128] and episode.reward == 169


def test_a_refused_call_makes_its_reply_invalid_though_a_later_one_runs():
    outcome = merge_outcomes([Outcome(invalid=True), Outcome(reward=0.5)], [])
    assert (outcome.invalid, outcome.reward) == (True, 0.5)


async def test_observation_fields_are_weighted_or_only_logged(on):
    fields = {"total": 0, "info.reward_signals.near.goal": {"weight": 10, "over": "last"}, "absent": 1}
    episode = await play(on("counter", observation_rewards=fields), ["4", "8"])
    assert episode.parts == {"env": 12, "env/total": 16, "env/info.reward_signals.near.goal": 1.2}
    assert episode.reward == 24
    with pytest.raises(TaskError, match="the field log should be a number"):
        await play(on("counter", observation_rewards={"log": 1}), ["11"])


async def test_the_users_functions_render_and_parse(on):
    config = on("counter", render=f"{WORDING}:render", parse=f"{WORDING}:parse", max_actions=2)
    episode = await play(config, ["what", "", "<think>|</think>| ||", "|" * 8])
    assert heard(episode) == [
        "Nothing yet.\n\nYou may give up to 2 actions, one per line.",
        *("Write strokes.", "That is not a valid action.", "|||"),
    ]
    assert episode.reward == 11
    with pytest.raises(UserError, match=r"env\.render: .* has no function absent"):
        await play(on("counter", render=f"{WORDING}:absent"), [])


async def test_a_function_that_hangs_or_raises_fails_only_its_episode(on):
    async with open_env_runner(on("counter", parse=f"{WORDING}:parse", step_timeout=2, max_turns=1), 1) as runner:

        async def episode(reply):
            return await runner.run_episode(TASK, policy([reply]))

        for reply, error in [("hang", "env.parse failed: it took more than 2 s"), ("crash", "KeyError: 'a bug'")]:
            with pytest.raises(TaskError, match=error):
                await episode(reply)
        assert (await episode("|||")).reward == 3


async def test_the_token_budget_cuts_the_last_reply_and_is_recorded_as_a_truncation(on):
    episode = await play(on("counter", max_episode_tokens=8), ["1 ü", "1" + " ü" * 20])
    assert (episode.sampled_tokens, episode.ending, episode.truncated, episode.reward) == (8, "max_tokens", True, 2)


async def test_after_a_low_reward_the_model_plays_again_and_only_that_try_counts(on):
    config = on("counter", think_again_below=12, think_again_prompt="Again.")
    episode = await play(config, ["5", "6", "20"])
    assert heard(episode)[1:] == ["total: 5", "Again.\n\n" + heard(episode)[0]]
    assert (episode.reward, episode.parts["think_again"], episode.turns[0].rewards) == (20, 1, [])
    assert len((await play(config, ["12"])).turns) == len((await play(config, ["11"], training=False)).turns) == 1


async def test_a_datasets_reward_decides_on_thinking_again_and_sees_the_second_answer(configure, dataset):
    config = configure(env=dataset(think_again_below=1)).env
    episode = await play(config, ["ü", "aü"], Task("0", 0, {}, "Say something."))
    assert (heard(episode), episode.reward) == (
        ["Say something.", config.think_again_prompt],
        pytest.approx(0.5, abs=0.01),
    )


async def test_reset_arguments_come_from_rows(on, dataset):
    path = dataset([{"start": 4, "note": "x"}])["path"]
    for settings, total in [({}, 4), ({"reset_columns": ["note"]}, 1)]:
        config = on("counter", path=path, reset={"start": 1}, **settings)
        assert heard(await play(config, ["11"], openenv_tasks(config, 0).task_at(0)))[0].startswith(f"total: {total}")
    with pytest.raises(UserError, match="no column 'begin'"):
        openenv_tasks(on("counter", path=path, reset_columns=["begin"]), 0)


async def test_reset_arguments_come_from_the_servers_task_list(on):
    config = on("counter", split="train", eval_split="test")
    tasks = openenv_tasks(config, 0)
    firsts = [
        heard(await play(config, ["11"], task))[0] for task in [*map(tasks.task_at, range(3)), *tasks.held_out(9)]
    ]
    assert sorted(int(first.split()[1]) for first in firsts) == [0, 1, 2, 100]
    with pytest.raises(UserError, match=r"no split 'dev', only \['train', 'test'\]"):
        openenv_tasks(on("counter", split="dev"), 0)
    with pytest.raises(UserError, match="has no task list"):
        openenv_tasks(on("digit", split="train"), 0)


@pytest.mark.parametrize(
    ("path", "settings", "expected"),
    [
        ("secret", {}, []),
        ("secret", {"reset": {"luck": "shown"}}, ["different first observations. GRPO"]),
        ("secret", {"reset": {"luck": "hidden"}}, ["hides randomness. GRPO"]),
        ("secret", {"reset": {"luck": "state"}}, ["hides randomness. GRPO"]),
        ("secret", {"reset": {"luck": "none"}}, ["one task repeated. GRPO"]),
        ("secret", {"observation_rewards": {"txet": 1}}, ["had the field txet"]),
        ("secret", {"observation_template": "{{text}}{{boad}}"}, ["template: .* had the field boad"]),
        ("silent", {}, ["one task repeated", "no task.*metadata.status"]),
    ],
)
async def test_comparing_resets_warns_of_what_would_mislead_grpo(on, path, settings, expected):
    config = on(path, **settings)
    for pattern, warning in zip(expected, await compare_resets(config, openenv_tasks(config, 0)), strict=True):
        assert re.search(pattern, warning)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"observation_rewards": {"metadata.timestamp": 0}, "reset": {"luck": "shown"}}, ["began diff", "timestamp"]),
        ({}, []),
    ],
)
async def test_a_run_warns_once_of_an_ignored_seed_and_of_a_field_that_never_comes(
    configure, games, caplog, monkeypatch, settings, expected
):
    monkeypatch.setattr(doubts, "REVIEWED_GROUPS", 2)
    await runs.train(configure(env={"url": f"{games}/secret", "max_turns": 1} | settings, train={"steps": 2}))
    said = [record.getMessage() for record in caplog.records if record.name == doubts.__name__]
    assert all(part in text for part, text in zip(expected, said, strict=True))


@contextlib.asynccontextmanager
async def behind_tls(url, folder):
    """Relays to `url`, under a certificate that is written to `folder`. Gives the port."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=t"
    subprocess.run([*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=folder, check=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(folder / "cert", folder / "key")

    async def pipe(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(data)

    async def relay(reader, writer):
        answers, requests = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        await asyncio.gather(pipe(reader, requests), pipe(answers, writer))

    async with await asyncio.start_server(relay, "127.0.0.1", 0, ssl=context) as server:
        yield server.sockets[0].getsockname()[1]


async def test_a_run_over_tls_sends_its_token_and_keeps_it_out_of_its_files(configure, games, tmp_path, monkeypatch):
    monkeypatch.setenv("GAME_TOKEN", "sesame\n")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    async with behind_tls(games, tmp_path) as port:
        urls = [f"https://127.0.0.1:{port}/guarded", f"wss://127.0.0.1:{port}/guarded/ws"]
        config = configure(env={"url": urls, "headers": {"Authorization": "Bearer ${GAME_TOKEN}"}}, train={"steps": 1})
        await asyncio.to_thread(check_env, config.env)
        assert await runs.train(config)
    assert not any(b"sesame" in file.read_bytes() for file in config.output.rglob("*") if file.is_file())


async def test_a_missing_wrong_or_redirected_token_is_explained_without_showing_it(on, monkeypatch):
    headers = {"Authorization": "Bearer ${GAME_TOKEN}"}
    with pytest.raises(UserError, match="GAME_TOKEN is not set"):
        check_env(on("guarded", headers=headers))
    for token, message in [("a\nhush", "characters"), ("hush", r"401.*env\.headers")]:
        monkeypatch.setenv("GAME_TOKEN", token)
        with pytest.raises(UserError, match=message) as raised:
            check_env(on("guarded", headers=headers))
        assert "hush" not in str(raised.value)
    with pytest.raises(RunError, match="HTTP 307"):
        async with SessionPool(on("guarded/moved", headers=headers, connect_timeout=0.3)).session({}):
            pass


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env.url=https://me:hush@127.0.0.1", "no credentials"),
        ("env.url=https://127.0.0.1/?token=hush", "no credentials"),
        ("env.headers.Authorization=hush", "should name a variable"),
        ("env.eval_split=test", "needs a split"),
        ("env.observation_template=text", "names no field"),
        ("env.action_errors=(", "no regular expression"),
        ("env.observation_rewards.info.score=1", "nested field"),
    ],
)
def test_a_bad_setting_is_refused_and_no_secret_repeated(override, message):
    with pytest.raises(UserError, match=message) as raised:
        load_config("grid", [override])
    assert "hush" not in str(raised.value)


@pytest.mark.parametrize("recipe", ["textarena", "reasoning_gym", "echo"])
def test_the_recipes_for_openenvs_own_servers_load(recipe):
    assert load_config(recipe).env.server == f"OpenEnv/envs/{recipe}_env"
