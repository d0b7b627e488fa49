"""One of MLGym's tasks as a Gym environment that a model can play. It needs the `mlgym` package and Docker.

MLGym's own environment starts without an observation, takes a bare shell command, and always gives the reward 0. Its
agent class supplies the rest, and so does this wrapper.
"""

import re
from typing import Any

INSTRUCTIONS = """You work in a Linux shell. End each reply with one command in a code block, which is then run.
Nothing interactive works, so write files with `cat > FILE << 'EOF'`.
Two commands are special: `validate` shows your current score, and `submit` ends the task with it."""
CODE_BLOCK = re.compile(r"^```[^\n`]*\n(.*?)^```", re.DOTALL | re.MULTILINE)
# MLGym takes these markers in a command's output as the request to score.
MARKERS = {"validate": "<<VALIDATION||||VALIDATION>>", "submit": "<<SUBMISSION||||SUBMISSION>>"}
OBSERVATION_CHARACTERS = 4000


class MlGymTask:
    def __init__(self, task: str, metric: str, max_steps: int, lower_is_better: bool = False) -> None:
        """`task` is a path in MLGym's `configs/`, and `metric` the one of its scores that is rewarded."""
        from mlgym.environment.env import EnvironmentArguments, MLGymEnv

        # After its last step, MLGym submits what there is.
        arguments = EnvironmentArguments(task_config_path=task, max_steps=max_steps, cache_baseline_scores=False)
        self._env = MLGymEnv(arguments, devices=["cpu"])
        self._metric = metric
        self._sign = -1 if lower_is_better else 1
        self._score = 0.0

    def reset(self, seed: int | None = None) -> str:
        self._env.reset(seed=seed)
        settings = self._env.task.args
        self._score = settings.baseline_scores[0][self._metric] if settings.baseline_scores else 0.0
        return f"{settings.description}\n\n{INSTRUCTIONS}\n\nThe baseline's {self._metric} is {self._score:g}."

    def step(self, reply: str) -> tuple[str, float, bool, dict[str, Any]]:
        """The reward is the change of the score, so an episode earns its last score less the baseline's."""
        blocks = CODE_BLOCK.findall(reply)
        if not blocks:
            return "Your reply has no command in a code block.", 0.0, False, {}
        command = blocks[-1].strip()
        if command in MARKERS:
            command = f"echo '{MARKERS[command]}'"
        observation, _, done, info = self._env.step(command)

        reward = 0.0
        scores = [score[self._metric] for score in info.get("score") or () if self._metric in score]
        if scores:
            reward = self._sign * (scores[-1] - self._score)
            self._score = scores[-1]
        text = (observation or "The command printed nothing.")[-OBSERVATION_CHARACTERS:]
        return text, reward, done, {"score": self._score}

    def close(self) -> None:
        self._env.close()
