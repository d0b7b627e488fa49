"""Tools in episodes and in a training run. Outside that run, a scripted engine gives the replies."""

import itertools
import json
import socket

import pytest
from transformers import LlamaConfig

from rlray.config import EnvSection, load_config
from rlray.config.resume import changed_meaning
from rlray.data.history import History, tool_result, user
from rlray.data.task import Task
from rlray.envs.base import Outcome
from rlray.envs.with_tools import ToolEnv
from rlray.errors import UserError
from rlray.generator.episode import run_env_episode
from rlray.rewards.arguments import arguments
from rlray.tools import interpreter
from tests.generator.scripted import assert_sampled_contexts, scripted_recorder
from tests.patience import LONG_TIMEOUT, SHORT_TIMEOUT
from tests.runs import episodes, metrics, train
from tests.tiny import END, SIZES, bigram, make_model, make_tokenizer
from tests.tools.kit import ALLOCATE_TOO_MUCH, FUNCTIONS, LOOP, PRINT_TOO_MUCH, SERVER, needs_sandbox, started

TASK = Task("0", 0, {}, "Go.")


def call_text(name, **arguments):
    """A tool call as the model writes it."""
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Game:
    """An environment that never ends, and has a tool of its own."""

    def __init__(self, tool="move"):
        self.tool = tool
        self.replies = []

    async def reset(self, task):
        return History([user("Go.")], [{"type": "function", "function": {"name": self.tool}}])

    async def step(self, reply):
        self.replies.append(reply)
        if not reply.tool_calls:
            return Outcome([user("On.")], reward=1.0)
        return Outcome([tool_result(call, "moved") for call in reply.tool_calls], reward=1.0)


@pytest.fixture(scope="module")
async def tools():
    async with started(f"{FUNCTIONS}:add") as tools:
        yield tools


async def run_episode(tools, game, texts, inner_turns, tool_turns):
    tokenizer = make_tokenizer()
    replies = [[*tokenizer.encode(text), END] for text in texts]
    recorder, script = scripted_recorder(tokenizer, replies)
    async with tools.open() as toolbox:
        env = ToolEnv(game, toolbox, inner_turns, tool_turns)
        trajectory = await run_env_episode(env, TASK, recorder, inner_turns + tool_turns, EnvSection(), None)
    assert_sampled_contexts(recorder, script, replies)
    return trajectory


async def test_each_call_goes_to_its_owner_and_the_inner_turn_limit_holds(tools):
    texts = [call_text("add", a=1), "<tool_call>add", call_text("move") + call_text("add", a=2), "Pass."]
    game = Game()
    trajectory = await run_episode(tools, game, texts, inner_turns=2, tool_turns=8)
    results = [message.content for message in trajectory.history if message.role == "tool"]
    assert results == ["2", "Error: the tool call cannot be read: the call is not closed", "moved", "3"]
    move, passing = game.replies
    assert [call.name for call in move.tool_calls] == ["move"]
    assert not passing.tool_calls
    assert trajectory.ending == "max_turns"
    assert trajectory.reward == 2
    assert len(trajectory.segments) == 1


async def test_a_call_beyond_the_limit_truncates_the_episode(tools):
    game = Game()
    trajectory = await run_episode(tools, game, [call_text("add", a=1)] * 2, inner_turns=5, tool_turns=1)
    assert trajectory.ending == "max_turns"
    assert len(trajectory.turns) == 2
    assert game.replies == []


async def test_a_reward_gets_the_last_reply_when_a_result_filled_the_context(tools):
    texts = ["Hm." + call_text("add", a=1), "So." + call_text("x" * 2000)]
    trajectory = await run_episode(tools, Game(), texts, inner_turns=1, tool_turns=8)
    assert trajectory.ending == "context"
    assert arguments(TASK, [trajectory])["completions"] == ["So."]


async def test_a_name_that_the_environment_uses_is_refused(tools):
    with pytest.raises(UserError, match="of its own named add"):
        await run_episode(tools, Game("add"), [], inner_turns=1, tool_turns=1)


def test_a_tools_files_are_found_beside_the_config_and_a_server_may_move(tmp_path):
    for name in ("mine.py", "notes.py", "rows.jsonl"):
        (tmp_path / name).touch()
    tools = "[mine.py:f, {command: [python, notes.py]}, {url: 'http://one'}]"
    text = f"model: m\noutput: o\nenv: {{path: rows.jsonl, reward: gsm8k, tools: {tools}}}"
    path = tmp_path / "run.yaml"
    path.write_text(text)
    config = load_config(path)
    function, server, _ = config.env.tools
    assert function.function == f"{tmp_path}/mine.py:f"
    assert server.command == ["python", f"{tmp_path}/notes.py"]
    assert not changed_meaning(config.to_dict(), load_config(path, [f"env.tools={tools.replace('one', 'two')}"]))
    assert changed_meaning(config.to_dict(), load_config(path, ["env.tools=python"]))
    with pytest.raises(UserError, match=r"tools\.0: url may hold no credentials") as raised:
        load_config(path, ["env.tools=[{url: 'http://me:hunter2@one'}]"])
    assert "hunter2" not in str(raised.value)


def make_picking_model(folder, replies):
    """Makes a model that picks any of the replies at random. Each is a single token. Returns its tokenizer."""
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(replies)
    reply_ids = tokenizer.convert_tokens_to_ids(replies)
    make_model(folder, LlamaConfig(**SIZES | {"max_position_embeddings": 2048}))
    (folder / "generation_config.json").unlink()
    next_tokens = {None: dict.fromkeys(reply_ids, 0.0)}
    for reply_id in reply_ids:
        next_tokens[reply_id] = {END: 0.0}
    bigram(folder, next_tokens).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


@needs_sandbox
async def test_a_run_trains_through_an_mcp_server_and_an_interpreter_that_stops_bad_code(
    configure, dataset, tmp_path, monkeypatch
):
    plain_run = interpreter._Session._run

    async def run(self, process, code, timeout, output):  # The endless loops take the cores from the other calls.
        await plain_run(self, process, code, timeout if code == LOOP else LONG_TIMEOUT, output)

    monkeypatch.setattr(interpreter._Session, "_run", run)
    secret = tmp_path / "secret"
    secret.write_text("hidden")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result_by_code = {
            "6 * 7": "42",
            LOOP: f"Error: the call took more than {SHORT_TIMEOUT} s",
            PRINT_TOO_MUCH: "Error: the code printed more",
            ALLOCATE_TOO_MUCH: "Error: the code needed more",
            f"open({str(secret)!r}).read()": "FileNotFoundError",
            f"import socket; socket.create_connection({listener.getsockname()}, 5)": "ConnectionRefusedError",
        }
        result_by_call = {call_text("python", code=code): result for code, result in result_by_code.items()}
        result_by_call[call_text("count", by=0)] = "0"
        tokenizer = make_picking_model(tmp_path / "model", [*result_by_call, "Done."])

        server = {"command": ["python", SERVER], "shared": True, "only": ["count"]}
        env = dataset(tools=[server, {"type": "python", "memory_mb": 128}], max_tool_turns=2)
        env |= {"reward": f"{FUNCTIONS}:message_count", "tool_max_chars": 400, "tool_timeout": SHORT_TIMEOUT}
        config = configure(model=str(tmp_path / "model"), env=env, train={"steps": 2, "lr": 1e-6})
        await train(config)

    seen_calls = set()
    for row in episodes(config, "trained"):
        (segment,) = row["segments"]
        messages = json.loads(row["messages"])
        assert row["reward"] == len(messages)
        # Each turn is one token for the reply, and then the end token.
        trained_ids = list(itertools.compress(segment["token_ids"], segment["loss_mask"]))
        assert set(trained_ids[1::2]) == {END}
        for reply_id, result in zip(trained_ids[::2], messages[2::2], strict=False):
            call = tokenizer.decode(reply_id)
            assert result["role"] == "tool"
            assert result_by_call[call] in result["content"]
            seen_calls.add(call)
    assert seen_calls == set(result_by_call)
    assert [row["logprob_gap"] < 1e-3 for row in metrics(config)] == [True, True]
