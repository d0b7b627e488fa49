"""Episodes and complete runs on real OpenEnv servers. In single episodes, a scripted stand-in replaces the engine."""

import contextlib
import json
import re
from functools import partial

import pytest

from rlray import UserError
from rlray.chat.renderer import Renderer
from rlray.config import EnvSection, OpenEnvConfig, SamplingConfig, SteppedSection, load_config
from rlray.data.history import History, user
from rlray.data.task import Task
from rlray.data.trajectory import Group
from rlray.envs.base import Outcome
from rlray.envs.macro import MacroEnv, merge_outcomes
from rlray.envs.openenv.resets import compare_resets
from rlray.envs.openenv.server import launch_servers
from rlray.envs.openenv.tasks import openenv_tasks
from rlray.errors import TaskError
from rlray.generator.env_runner import open_env_runner
from rlray.generator.episode import run_env_episode
from rlray.generator.recorder import EpisodeRecorder
from tests import runs, tiny
from tests.generator.scripted import TOKENIZER, completion_of, reply_ids
from tests.patience import SHORT_TIMEOUT

WORDING = runs.GAMES.parent / "wording.py"
TASK = Task("7", 7)


class TextScript:
    """A sampler that says the texts of a list in order, or else what a function returns for the prompt's text."""

    def __init__(self, replies):
        self.replies = replies if callable(replies) else iter(replies)

    async def generate(self, prompt, sampling, seed):
        text = self.replies(TOKENIZER.decode(prompt)) if callable(self.replies) else next(self.replies)
        return completion_of(reply_ids(text)[: sampling.max_tokens])


def recorder_for(replies):
    return EpisodeRecorder(TextScript(replies), Renderer(TOKENIZER), 4096, SamplingConfig(max_tokens=400), 0)


async def run_episode(env_config, replies, task=TASK, training=True):
    """Runs one episode in an EnvRunner of its own, and returns the scored trajectory."""
    async with open_env_runner(env_config, total_steps=1) as runner:
        preview_reward = partial(runner.scorer.preview, task, step=0) if training else None
        episode = await runner.run_episode(task, recorder_for(replies), preview_reward)
        await runner.scorer.score(task, Group(task.id, 0, [episode]), 0)
    return episode


def shown(episode):
    """Returns the texts that the model was shown."""
    return [message.content for message in episode.history if message.role != "assistant"]


def first_task(env_config):
    return openenv_tasks(env_config, 0).task_at(0)


def tool_call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.fixture
def game(games):
    """Makes the `env` section for one of the games in tests/servers/games."""
    return lambda route, **settings: OpenEnvConfig(url=f"{games}/{route}", **settings)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """The `env` sections of the recipes grid and shop, with their servers running."""
    sections = {}
    servers = []
    with contextlib.ExitStack() as stack:
        for name in ("grid", "shop"):
            log = tmp_path_factory.mktemp(name) / "log"
            sections[name], replicas = stack.enter_context(launch_servers(load_config(name).env, log))
            servers += replicas
        for server in servers:
            server.wait_until_up()
        yield sections


@pytest.mark.parametrize("kind", ["counter", "nested", "silent", "grid", "shop"])
async def test_a_run_needs_only_the_url_for_integer_nested_enum_and_tool_actions(
    configure, games, samples, tmp_path, kind
):
    model = tiny.make_model(tmp_path / "model", tiny.LlamaConfig(**tiny.SIZES | {"max_position_embeddings": 4096}))
    url = samples[kind].url if kind in samples else f"{games}/{kind}"
    config = configure(model=str(model), env={"url": url}, train={"steps": 1, "groups_per_step": 1, "group_size": 2})
    assert await runs.train(config)
    runs.assert_accounted(config)


async def test_counting_to_11_takes_four_turns_of_up_to_three_actions(game):
    episode = await run_episode(game("counter", max_actions=3, max_turns=9), lambda prompt: "1, 1, 1")
    assert [turn.rewards for turn in episode.turns] == [[1, 1, 1], [1, 1, 1], [1, 1, 1], [1, 1]]
    assert episode.env_steps[-1].observation["total"] == 11
    assert episode.reward == 11
    assert episode.ending == "done"
    prompt, *observations = shown(episode)
    assert "up to 3 actions" in prompt
    assert observations == ["total: 3", "total: 6", "total: 9"]


async def test_a_replys_actions_stop_at_an_invalid_one_and_at_the_limit(game):
    replies = ["1, x, 1", "<think>9</think>1, -1, 1", "1 1 1 1", "11"]
    episode = await run_episode(game("counter", max_actions=3), replies)
    _, after_unreadable, after_illegal, after_too_many = shown(episode)
    assert re.fullmatch(r"total: 1\n\nThat is not a valid action.*\n\n1 of your 3 actions ran\.", after_unreadable)
    assert after_illegal.startswith("total: 2")
    assert "only forwards" in after_illegal
    assert after_too_many == "total: 5\n\n3 of your 4 actions ran."


async def test_a_servers_exception_is_told_to_the_model_only_if_it_matches_action_errors(game):
    episode = await run_episode(game("counter"), ["99", "11"])
    assert "99 is not a valid Action" in shown(episode)[1]
    with pytest.raises(TaskError, match="only forwards"):
        await run_episode(game("counter", action_errors=None), ["-1"])


@pytest.mark.parametrize(
    ("reply", "told"),
    [("-1", "does not allow that value"), ("7", "index out of range"), ("8", "Valid range: [0, 6]")],
)
async def test_the_models_bad_action_is_told_and_scored_and_the_game_goes_on_where_it_was(game, reply, told):
    episode = await run_episode(game("columns", max_turns=9, invalid_reward=-1), ["2", reply, "2", reply, "2"])
    assert told in shown(episode)[2]
    assert [turn.rewards for turn in episode.turns] == [[-0.1], [-1], [-0.1], [-1], [-0.1]]
    assert (episode.ending, episode.env_steps[-1].observation["heights"][2]) == ("done", 3)


async def test_a_game_that_cannot_be_replayed_ends_at_the_action_that_lost_its_session(game):
    episode = await run_episode(game("columns", reset={"luck": True}, invalid_reward=-1), ["2", "-1"])
    assert (episode.reward, episode.truncated) == (-1.1, True)


@pytest.mark.parametrize("reply", ["9", "10", "11", "12"])
async def test_a_servers_own_fault_is_never_blamed_on_a_valid_action(game, reply):
    with pytest.raises(TaskError, match="the server answered"):
        await run_episode(game("columns"), [reply])


async def test_the_instruction_names_the_field_and_what_the_docstring_says_of_it(game):
    episode = await run_episode(game("columns", max_turns=1), ["2"])
    assert shown(episode)[0].endswith("your column, as a whole number (Where it falls, from 0 at the left to 6).")


async def test_check_warns_of_moves_that_cost_more_than_gibberish_and_of_a_board_without_a_task(game):
    config = game("columns")
    *_, no_task, cost = await compare_resets(config, openenv_tasks(config, 0))
    assert "seems to set no task" in no_task
    assert "Set env.invalid_reward=-0.1" in cost

    config = game("columns", invalid_reward=-0.1, system_prompt="Drop three stones.")
    assert not re.search("no task|invalid_reward", "".join(await compare_resets(config, openenv_tasks(config, 0))))


async def test_an_empty_reply_on_which_the_server_raises_is_scored_as_an_invalid_action(game):
    config = game("single", reset={"fail": True}, max_turns=2, invalid_reward=-1)
    episode = await run_episode(config, ["", "<think>a</think>"])
    assert episode.reward == -2
    with pytest.raises(TaskError, match="the game broke"):
        await run_episode(config, ["a"])


@pytest.mark.parametrize(("which", "expected"), [("last", "Added 1.\nAdded 2."), ("all", "Added 1.\n\nAdded 2.")])
async def test_a_repeated_transcript_adds_only_its_new_part(game, which, expected):
    settings = {"observation_fields": ["log"], "max_actions": 2, "macro_observations": which}
    episode = await run_episode(game("counter", reset={"transcript": True}, **settings), ["1 2", "3", "9"])
    prompt, *observations = shown(episode)
    assert prompt.startswith("Count to 11.")
    assert observations == [expected, "Added 3."]


async def test_any_env_takes_macro_actions_line_by_line():
    class Shouts:
        async def reset(self, task):
            return History([user("Speak.")])

        async def step(self, reply):
            return Outcome([user(reply.content.upper())], 1, reply.content == "end", invalid=reply.content == "?")

    env = MacroEnv(Shouts(), SteppedSection(max_actions=3, macro_observations="all"))
    episode = await run_env_episode(env, TASK, recorder_for(["a\nb", "?\nc", "end\nd"]), 9, EnvSection(), None)
    assert shown(episode)[1:] == ["A\n\nB", "?\n\n0 of your 2 actions ran."]
    assert episode.reward == 4


def shortest_path_reply(prompt, max_actions):
    """Returns the first moves of the shortest path from P to G, on the last 5 x 5 grid in the prompt."""
    rows = re.findall(r"(?:[.#PG] ){4}[.#PG]", prompt)[-5:]
    cells = "".join(rows).replace(" ", "")
    start = cells.index("P")
    paths = {start: []}
    queue = [start]
    for cell in queue:
        neighbours = {"up": cell - 5, "down": cell + 5}
        if cell % 5 > 0:
            neighbours["left"] = cell - 1
        if cell % 5 < 4:
            neighbours["right"] = cell + 1
        for move, target in neighbours.items():
            if 0 <= target < 25 and cells[target] != "#" and target not in paths:
                paths[target] = [*paths[cell], move]
                queue.append(target)
    return "\n".join(paths[cells.index("G")][:max_actions])


async def test_on_the_grid_macro_actions_take_under_a_third_of_the_generations_for_the_same_return(samples):
    generations = {}
    for max_actions in (1, samples["grid"].max_actions):
        config = samples["grid"].model_copy(update={"max_actions": max_actions, "max_turns": 24})
        reply = partial(shortest_path_reply, max_actions=max_actions)
        episodes = [await run_episode(config, reply, Task("", seed)) for seed in range(20)]
        assert [episode.reward for episode in episodes] == pytest.approx([1] * 20)
        generations[max_actions] = sum(len(episode.turns) for episode in episodes)
    assert generations[1] >= 3 * generations[8]


async def test_a_nested_action_is_read_from_prose_and_its_rejection_is_explained(game):
    replies = ['{"how": "fly", "to": {"x": 1}}', 'So: {"how": "run", "to": {"x": 11}} it is.']
    episode = await run_episode(game("nested"), replies)
    assert "how: Input should be 'walk' or 'run'" in shown(episode)[1]
    assert episode.reward == 11


async def test_the_shops_tools_are_offered_and_no_call_runs_after_the_episode_is_done(samples):
    def buyer(prompt):
        prices = re.findall(r"\n(\d+)\n", prompt)
        if prices:
            return tool_call("pay", amount=sum(map(int, prices))) + tool_call("price", item="egg")
        items = re.search(r"prices of (\w+) and (\w+)", prompt).groups()
        return "".join(tool_call("price", item=item) for item in items)

    episode = await run_episode(samples["shop"], buyer)
    assert [tool["function"]["name"] for tool in episode.history.tools] == ["price", "pay"]
    assert [turn.rewards for turn in episode.turns] == [[0.1, 0.1], [0.8]]
    assert episode.ending == "done"


async def test_a_silent_tool_server_takes_its_prompt_from_rows_and_a_reply_without_calls_ends_the_episode(games):
    config = load_config("echo", ["env.server=null", f"env.url={games}/silent", "env.max_turns=9"]).env
    task = first_task(config)
    phrase = task.payload["phrase"]
    mistakes = [tool_call("absent"), tool_call("echo_with_length", message=[]), "<tool_call>{</tool_call>"]
    replies = [*mistakes, tool_call("echo_with_length", message=phrase), str(len(phrase))]
    episode = await run_episode(config, replies, task)
    prompt, *errors, result = shown(episode)
    assert prompt == task.prompt
    assert [error[:6] for error in errors] == ["Error:"] * 3
    assert json.loads(result)["length"] == len(phrase)
    assert episode.reward == 1
    assert episode.ending == "done"


async def test_a_tool_servers_results_are_clipped_and_hold_no_secret(games, monkeypatch):
    monkeypatch.setenv("KEY", "hush-hush-hush")
    overrides = ["env.server=null", f"env.url={games}/silent", "env.tool_max_chars=100", "env.headers={Key: '${KEY}'}"]
    config = load_config("echo", overrides).env
    replies = [tool_call("echo_with_length", message="hush-hush-hush" + "x" * 200), "Done."]
    _, result = shown(await run_episode(config, replies, first_task(config)))
    assert "characters left out" in result
    assert "${KEY}" in result
    assert "hush" not in result


async def test_each_turn_gets_its_own_observation_rewards_and_the_penalty_for_an_invalid_action(game):
    config = game("counter", observation_rewards={"total": 10}, invalid_reward=-3)
    episode = await run_episode(config, ["4", "no", "8"])
    assert [sum(turn.rewards) for turn in episode.turns] == [44, -3, 128]
    assert episode.reward == 169


def test_a_refused_call_makes_its_reply_invalid_though_a_later_one_runs():
    outcome = merge_outcomes([Outcome(invalid=True), Outcome(reward=0.5)], [])
    assert outcome.invalid
    assert outcome.reward == 0.5


async def test_observation_fields_are_weighted_or_only_logged(game):
    fields = {"total": 0, "info.reward_signals.near.goal": {"weight": 10, "over": "last"}, "absent": 1}
    episode = await run_episode(game("counter", observation_rewards=fields), ["4", "8"])
    assert episode.parts == {"env": 12, "env/total": 16, "env/info.reward_signals.near.goal": 1.2}
    assert episode.reward == 24
    with pytest.raises(TaskError, match="the field log should be a number"):
        await run_episode(game("counter", observation_rewards={"log": 1}), ["11"])


async def test_the_users_functions_render_observations_and_parse_replies(game):
    config = game("counter", render=f"{WORDING}:render", parse=f"{WORDING}:parse", max_actions=2)
    episode = await run_episode(config, ["what", "", "<think>|</think>| ||", "|" * 8])
    assert shown(episode) == [
        "Nothing yet.\n\nYou may give up to 2 actions, one per line.",
        "Write strokes.",
        "That is not a valid action.",
        "|||",
    ]
    assert episode.reward == 11
    with pytest.raises(UserError, match=r"env\.render: .* has no function absent"):
        await run_episode(game("counter", render=f"{WORDING}:absent"), [])


async def test_a_parse_function_that_hangs_or_raises_fails_only_its_episode(game):
    config = game("counter", parse=f"{WORDING}:parse", step_timeout=SHORT_TIMEOUT, max_turns=1)
    too_long = f"env.parse failed: it took more than {SHORT_TIMEOUT} s"
    async with open_env_runner(config, total_steps=1) as runner:
        for reply, error in [("hang", too_long), ("crash", "KeyError: 'a bug'")]:
            with pytest.raises(TaskError, match=error):
                await runner.run_episode(TASK, recorder_for([reply]))
        episode = await runner.run_episode(TASK, recorder_for(["|||"]))
    assert episode.reward == 3


async def test_the_token_budget_cuts_the_last_reply_and_is_recorded_as_a_truncation(game):
    episode = await run_episode(game("counter", max_episode_tokens=8), ["1 ü", "1" + " ü" * 20])
    assert episode.sampled_tokens == 8
    assert episode.ending == "max_tokens"
    assert episode.truncated
    assert episode.reward == 2


async def test_after_a_low_reward_the_model_tries_again_and_only_that_try_counts(game):
    config = game("counter", think_again_below=12, think_again_prompt="Again.")
    episode = await run_episode(config, ["5", "6", "20"])
    prompt, *rest = shown(episode)
    assert rest == ["total: 5", f"Again.\n\n{prompt}"]
    assert episode.reward == 20
    assert episode.parts["think_again"] == 1
    assert episode.turns[0].rewards == []


@pytest.mark.parametrize(("reply", "training"), [("12", True), ("11", False)])
async def test_there_is_no_second_try_after_enough_reward_or_in_an_evaluation(game, reply, training):
    episode = await run_episode(game("counter", think_again_below=12), [reply], training=training)
    assert len(episode.turns) == 1


async def test_a_datasets_reward_decides_on_a_second_try_and_scores_the_second_answer(configure, dataset):
    config = configure(env=dataset(think_again_below=1)).env
    episode = await run_episode(config, ["ü", "aü"], Task("0", 0, {}, "Say something."))
    assert shown(episode) == ["Say something.", config.think_again_prompt]
    assert episode.reward == pytest.approx(0.5, abs=0.01)


async def test_reset_arguments_come_from_rows(game, dataset):
    path = dataset([{"start": 4, "note": "x"}])["path"]
    for settings, total in [({}, 4), ({"reset_columns": ["note"]}, 1)]:
        config = game("counter", path=path, reset={"start": 1}, **settings)
        episode = await run_episode(config, ["11"], first_task(config))
        assert shown(episode)[0].startswith(f"total: {total}")
    with pytest.raises(UserError, match="no column 'begin'"):
        openenv_tasks(game("counter", path=path, reset_columns=["begin"]), 0)


async def test_reset_arguments_come_from_the_servers_task_list(game):
    config = game("counter", split="train", eval_split="test")
    source = openenv_tasks(config, 0)
    tasks = [source.task_at(index) for index in range(3)] + source.held_out(9)
    starting_totals = []
    for task in tasks:
        prompt = shown(await run_episode(config, ["11"], task))[0]
        starting_totals.append(int(prompt.split()[1]))
    assert sorted(starting_totals) == [0, 1, 2, 100]
    with pytest.raises(UserError, match=r"no split 'dev', only \['train', 'test'\]"):
        openenv_tasks(game("counter", split="dev"), 0)
    with pytest.raises(UserError, match="has no task list"):
        openenv_tasks(game("digit", split="train"), 0)


@pytest.mark.parametrize(
    ("route", "settings", "expected"),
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
async def test_comparing_resets_warns_of_what_would_mislead_grpo(game, route, settings, expected):
    config = game(route, **settings)
    warnings = await compare_resets(config, openenv_tasks(config, 0))
    for pattern, warning in zip(expected, warnings, strict=True):
        assert re.search(pattern, warning)


@pytest.mark.parametrize("recipe", ["textarena", "reasoning_gym", "echo"])
def test_the_recipes_for_openenvs_own_servers_load(recipe):
    assert load_config(recipe).env.server == f"OpenEnv/envs/{recipe}_env"
