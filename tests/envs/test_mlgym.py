"""The MLGym recipe. MLGym needs Docker, so a fake with the forms of its `reset` and `step` stands in for it."""

import re
import sys
from types import SimpleNamespace

from rlray import load_config
from tests.generator.scripted import run_episode, texts


class FakeMlGym:
    def __init__(self, arguments, devices):
        self.scores = iter([3.0, 2.5])

    def reset(self, *, seed=None, options=None):
        self.task = SimpleNamespace(args=SimpleNamespace(description="Win.", baseline_scores=[{"Score": 2.0}]))
        return {"observation": None}, {}

    def step(self, action):
        marker = re.search(r"<<(VALIDATION|SUBMISSION)\|\|(.*)\|\|\1>>", action)
        if not marker:
            return f"ran {action}", 0, False, {"score": []}
        return "scored", 0, marker[1] == "SUBMISSION", {"score": [{"Score": next(self.scores)}]}

    def close(self):
        pass


async def test_a_command_in_a_code_block_is_run_and_the_reward_is_the_gain_over_the_baseline(monkeypatch):
    fake = SimpleNamespace(EnvironmentArguments=dict, MLGymEnv=FakeMlGym)
    monkeypatch.setitem(sys.modules, "mlgym.environment.env", fake)
    replies = ["No block.", "First:\n```bash\nls\n```", "```\nvalidate\n```", "```\nsubmit\n```"]
    episode = await run_episode(load_config("mlgym"), replies, context=2048)
    assert [turn.rewards for turn in episode.turns] == [[0], [0], [1], [-0.5]]
    assert (episode.reward, episode.ending) == (0.5, "done")
    assert texts(episode)[0].startswith("Win.")
    assert texts(episode)[2::2] == ["Your reply has no command in a code block.", "ran ls", "scored"]
