"""Tools in episodes and in a whole run. Outside the run, a scripted stand-in for the engine replies."""

import contextlib
import json
import socket

import pytest
from transformers import LlamaConfig

from rlray.config import EnvSection, ToolSettings, load_config
from rlray.config.resume import changed_meaning
from rlray.data.history import History, tool_result, user
from rlray.data.task import Task
from rlray.envs.base import Outcome
from rlray.envs.with_tools import ToolEnv
from rlray.errors import UserError
from rlray.generator.episode import run_env_episode
from rlray.rewards.arguments import arguments
from rlray.tools.toolbox import Tools
from tests.generator.scripted import assert_sampled_contexts, scripted_recorder
from tests.runs import episodes, metrics, train
from tests.tiny import END, SIZES, bigram, make_model, make_tokenizer
from tests.tools.kit import ALLOCATE_TOO_MUCH, FUNCTIONS, LOOP, PRINT_TOO_MUCH, SERVER, needs_sandbox

TASK = Task("0", 0, {}, "Go.")


def written(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Game:
    """Never ends, and has a tool of its own."""

    def __init__(self, tool="move"):
        self.tool, self.replies = tool, []

    async def reset(self, task):
        return History([user("Go.")], [{"type": "function", "function": {"name": self.tool}}])

    async def step(self, reply):
        self.replies.append(reply)
        return Outcome([tool_result(call, "moved") for call in reply.tool_calls] or [user("On.")], reward=1.0)


@pytest.fixture(scope="module")
async def tools():
    async with contextlib.aclosing(Tools(ToolSettings(tools=[f"{FUNCTIONS}:add"]))) as tools:
        await tools.start()
        yield tools


async def play(tools, game, texts, inner_turns, tool_turns):
    tokenizer = make_tokenizer()
    replies = [[*tokenizer.encode(text), END] for text in texts]
    policy, script = scripted_recorder(tokenizer, replies)
    async with tools.open() as toolbox:
        env = ToolEnv(game, toolbox, inner_turns, tool_turns)
        played = await run_env_episode(env, TASK, policy, inner_turns + tool_turns, EnvSection(), None)
    assert_sampled_contexts(policy, script, replies)
    return played


async def test_each_call_goes_to_its_owner_and_the_inner_turn_limit_holds(tools):
    texts = [written("add", a=1), "<tool_call>add", written("move") + written("add", a=2), "Pass."]
    played = await play(tools, game := Game(), texts, inner_turns=2, tool_turns=8)
    results = [message.content for message in played.history if message.role == "tool"]
    assert results == ["2", "Error: the tool call cannot be read: the call is not closed", "moved", "3"]
    assert [[call.name for call in reply.tool_calls] for reply in game.replies] == [["move"], []]
    assert (played.ending, played.reward, len(played.segments)) == ("max_turns", 2, 1)


async def test_a_call_beyond_the_limit_truncates_the_episode(tools):
    played = await play(tools, game := Game(), [written("add", a=1)] * 2, inner_turns=5, tool_turns=1)
    assert (played.ending, len(played.turns), game.replies) == ("max_turns", 2, [])


async def test_a_reward_gets_the_last_reply_when_a_result_filled_the_context(tools):
    played = await play(tools, Game(), ["Hm." + written("add", a=1), "So." + written("x" * 2000)], 1, 8)
    assert (played.ending, arguments(TASK, [played])["completions"]) == ("context", ["So."])


async def test_a_name_that_the_environment_uses_is_refused(tools):
    with pytest.raises(UserError, match="of its own named add"):
        await play(tools, Game("add"), [], 1, 1)


def test_a_tools_files_are_found_beside_the_config_and_a_server_may_move(tmp_path):
    for name in ("mine.py", "notes.py", "rows.jsonl"):
        (tmp_path / name).touch()
    tools = "[mine.py:f, {command: [python, notes.py]}, {url: 'http://one'}]"
    text = f"model: m\noutput: o\nenv: {{path: rows.jsonl, reward: gsm8k, tools: {tools}}}"
    (path := tmp_path / "run.yaml").write_text(text)
    config = load_config(path)
    function, server, _ = config.env.tools
    assert (function.function, server.command) == (f"{tmp_path}/mine.py:f", ["python", f"{tmp_path}/notes.py"])
    assert not changed_meaning(config.to_dict(), load_config(path, [f"env.tools={tools.replace('one', 'two')}"]))
    assert changed_meaning(config.to_dict(), load_config(path, ["env.tools=python"]))
    with pytest.raises(UserError, match=r"tools\.0: url may hold no credentials") as raised:
        load_config(path, ["env.tools=[{url: 'http://me:hunter2@one'}]"])
    assert "hunter2" not in str(raised.value)


@needs_sandbox
async def test_a_run_trains_through_an_mcp_server_and_an_interpreter_that_stops_bad_code(configure, dataset, tmp_path):
    """Each call is one token of a model that picks any of them, or answers."""
    (secret := tmp_path / "secret").write_text("hidden")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        codes = {
            "6 * 7": "42",
            LOOP: "Error: the call took more than 5 s",
            PRINT_TOO_MUCH: "Error: the code printed more",
            ALLOCATE_TOO_MUCH: "Error: the code needed more",
            f"open({str(secret)!r}).read()": "FileNotFoundError",
            f"import socket; socket.create_connection({listener.getsockname()}, 5)": "ConnectionRefusedError",
        }
        calls = [*(written("python", code=code) for code in codes), written("count", by=0)]
        tokenizer = make_tokenizer()
        tokenizer.add_tokens([*calls, "Done."])
        ids = tokenizer.convert_tokens_to_ids([*calls, "Done."])
        folder = make_model(tmp_path / "model", LlamaConfig(**SIZES | {"max_position_embeddings": 2048}))
        (folder / "generation_config.json").unlink()
        bigram(folder, {None: dict.fromkeys(ids, 0.0)} | {id: {END: 0.0} for id in ids}).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        server = {"command": ["python", SERVER], "shared": True, "only": ["count"]}
        env = dataset(tools=[server, {"type": "python", "memory_mb": 128}], max_tool_turns=2, tool_timeout=5)
        env |= {"reward": f"{FUNCTIONS}:message_count", "tool_max_chars": 400}
        await train(config := configure(model=str(folder), env=env, train={"steps": 2, "lr": 1e-6}))

    expected, seen = dict(zip(calls, [*codes.values(), "0"], strict=True)), set()
    for row in episodes(config, "trained"):
        (segment,), messages = row["segments"], json.loads(row["messages"])
        trained = [id for id, mask in zip(segment["token_ids"], segment["loss_mask"], strict=True) if mask]
        assert set(trained[1::2]) == {END} and row["reward"] == len(messages)
        for id, result in zip(trained[::2], messages[2::2], strict=False):
            assert result["role"] == "tool" and expected[tokenizer.decode(id)] in result["content"]
            seen.add(tokenizer.decode(id))
    assert seen == set(calls)
    assert [row["logprob_gap"] < 1e-3 for row in metrics(config)] == [True, True]
