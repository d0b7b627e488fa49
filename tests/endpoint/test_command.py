"""Agents that are programs."""

import asyncio
import json
import textwrap
from pathlib import Path

import psutil
import pytest
import torch
import yaml

from rlray import TaskError, UserError, load_config
from rlray.cli import main
from rlray.data.task import Task
from tests import runs
from tests.endpoint.serving import Says, run_episode
from tests.generator.scripted import run_lease
from tests.patience import LONG_TIMEOUT

PRELUDE = """
import json, os, subprocess, sys, time, urllib.request

task = json.load(sys.stdin)

def chat(messages, **options):
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    body = json.dumps({"messages": messages, **options}).encode()
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]

HI = [{"role": "user", "content": "Hi"}]
"""


@pytest.fixture
def program(tmp_path):
    def write(code, **settings):
        (tmp_path / "agent.py").write_text(PRELUDE + textwrap.dedent(code))
        return {"command": ["python", str(tmp_path / "agent.py")], **settings}

    return write


async def test_a_command_gets_its_task_and_both_apis_and_prints_its_reward(program):
    code = """
        import anthropic, openai
        assert task == {"id": "7", "seed": 11, "prompt": "é?", "payload": {"answer": 3}}
        messages = [{"role": "user", "content": task["prompt"]}]
        print(openai.OpenAI().chat.completions.create(model="a", messages=messages).choices[0].message.content)
        anthropic.Anthropic().messages.create(model="b", messages=messages, max_tokens=9)
        print(json.dumps({"reward": 0.5, "style": 2, "note": "text"}), end="\\r\\n\\n")
    """
    trajectory = await run_episode(program(code), Says("a"), task=Task("7", 11, {"answer": 3}, "é?"))
    assert (trajectory.reward, trajectory.parts, len(trajectory.turns)) == (0.5, {"env/style": 2}, 2)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("""chat(HI); print('{"reward": 1}'); sys.exit("out of luck")""", r"(?s)ended with status 1.*out of luck"),
        ("chat(HI); print({'reward': 1})", "is not JSON"),
        ("""chat(HI); print('{"reward": "high"}')""", "should be a finite number"),
        ("""chat(HI); print('{"reward": 1}'); print("bye")""", "returned no reward"),
        ("""print('{"reward": 1}')""", "without a reply"),
    ],
)
async def test_a_command_that_fails_earns_no_reward(program, code, cause):
    with pytest.raises(TaskError, match=cause):
        await run_episode(program(code), Says("a"))


@pytest.mark.parametrize("ending", ["""print('{"reward": 1}')""", "sys.exit(1)", "time.sleep(600)"])
async def test_a_commands_children_are_ended_however_it_ends(program, tmp_path, ending):
    code = f"""
        child = subprocess.Popen(["sleep", "600"])
        open({str(tmp_path / "pid")!r}, "w").write(str(child.pid))
        chat(HI)
        {ending}
    """
    env = program(code, episode_timeout=5 if "sleep" in ending else LONG_TIMEOUT)
    (result,) = await asyncio.gather(run_episode(env, Says("a")), return_exceptions=True)
    assert ("env.episode_timeout" in str(result)) == ("sleep" in ending)
    pid = int((tmp_path / "pid").read_text())
    runs.wait_for(lambda: not psutil.pid_exists(pid) or not runs.running(psutil.Process(pid)), 30)


async def test_no_more_commands_run_at_once_than_allowed(configure, program, tmp_path):
    code = f"""
        os.mkdir({str(tmp_path / "only-one")!r})
        chat(HI)
        os.rmdir({str(tmp_path / "only-one")!r})
        print('{{"reward": 1}}')
    """
    config = configure(env=program(code, max_processes=1, attempts=1))
    group = await run_lease(config, Says("a", delay=0.1), Task("7", 11), episodes=4)
    assert group.rewards == [1] * 4


@pytest.mark.parametrize(
    ("command", "cause"), [(["python agent.py"], "list of its words"), (["python", "no.py"], "no.py")]
)
async def test_a_missing_program_is_the_users_error(command, cause):
    with pytest.raises(UserError, match=cause):
        await run_episode({"command": command}, Says("a"))


TWO_TURNS = """
    first = chat(HI)
    second = chat([*HI, first, {"role": "user", "content": "More"}])
    print(json.dumps({"reward": sum(map(ord, first["content"] + second["content"])) % 7}))
"""


async def two_turns(task, llm):
    first = await llm.chat("Hi")
    second = await llm.chat([{"role": "user", "content": "Hi"}, first, {"role": "user", "content": "More"}])
    return sum(map(ord, first.content + second.content)) % 7


async def test_the_gradient_through_the_endpoint_is_that_of_llm_chat(configure, program, tmp_path):
    gradients = []
    for name, env in [("command", program(TWO_TURNS)), ("function", {"type": "agent", "code": two_turns})]:
        train = {"steps": 1, "optimizer": "sgd", "lr": 1.0}
        config = configure(env=env, output=tmp_path / name, train=train, learner={"stream": False})
        assert await runs.train(config)
        before = runs.read_weights(config.model)
        after = runs.read_weights(config.output / "model")
        gradients.append(torch.cat([(before[key] - after[key]).flatten() for key in sorted(after)]))
    assert gradients[0].abs().max() > 1e-3
    assert (gradients[0] - gradients[1]).abs().max() < 1e-6


def test_check_rehearses_the_agent_and_says_where_its_history_forks(configure, program, tmp_path, capsys):
    code = """
        tools = [{"type": "function", "function": {"name": "look", "parameters": {"required": ["a"]}}}]
        first = chat(HI, tools=tools)
        result = {"role": "tool", "tool_call_id": first["tool_calls"][0]["id"], "content": "seen"}
        chat([*HI, first, result], tools=tools)
        chat([{"role": "user", "content": "A summary"}], tools=tools)
        print('{"reward": 1}')
    """
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(configure(env=program(code)).to_dict()))
    assert main(["check", str(tmp_path / "run.yaml")]) == 0
    _, first, second, third, total, *_ = capsys.readouterr().out.partition("Rehearsal")[2].splitlines()
    assert (first.endswith("then a call of look"), second.endswith("then text")) == (True, True)
    assert "because the agent has another message 1: 'Hi" in third
    assert total.startswith("  Calls: 3. Segments: 2, of ")


async def test_the_shipped_script_trains_a_tiny_model(tiny, tmp_path):
    settings = [f"model={tiny}", f"output={tmp_path}/run", "eval.tasks=0"]
    config = load_config("agent", [*settings, "train={steps: 1, groups_per_step: 1, group_size: 2}"])
    assert "import rlray" not in Path(config.env.command[1]).read_text()
    assert await runs.train(config)
    assert [len(json.loads(row["messages"])) for row in runs.episodes(config)] == [5, 5]
