"""Real agent frameworks, unmodified and in a Python environment of their own. The engine is scripted."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.endpoint.serving import Says, call_text, run_episode

pytestmark = pytest.mark.slow
PACKAGES = ["openai-agents", "langgraph", "langchain-openai", "smolagents"]
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
}
ADD = "<think>\nI add.\n</think>\n\n" + call_text("add", '{"b":22,"a":20}')


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frameworks")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", "--no-compile", *PACKAGES], check=True)
    return str(folder / "bin/python")


@pytest.mark.parametrize(
    ("script", "answer", "segments"),
    [
        ("with_agents_sdk.py", "It is 42.", 1),
        ("with_langgraph.py", "It is 42.", 1),
        ("with_smolagents.py", call_text("final_answer", '{"answer":"It is 42."}'), 2),
    ],
)
async def test_a_frameworks_agent_calls_its_tool_and_is_recorded(python, monkeypatch, script, answer, segments):
    for name, value in NO_TELEMETRY.items():
        monkeypatch.setenv(name, value)
    sampler = Says(ADD, answer)
    trajectory = await run_episode({"command": [python, str(Path(__file__).with_name("frameworks") / script)]}, sampler)
    assert (trajectory.reward, len(trajectory.turns), len(trajectory.segments)) == (1, 2, segments)
    assert "42" in sampler.prompts[1].rpartition("What is 20 + 22?")[2]
