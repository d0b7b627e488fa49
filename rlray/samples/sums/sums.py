"""The quickstart's OpenEnv server: a sum, with a hint and a second try after a wrong answer.

The right number alone earns 1 at the first try and 0.6 at the second. A wrong number alone earns up to 0.15 each
time, less the further off it is, which gives a model that has only ever answered in prose a first thing to learn.
"""

import itertools
import random
import re
from typing import Any

from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

FIRST_EVAL_SEED = 2**30
PAIRS = list(itertools.product(range(1, 21), range(1, 10)))
# A quarter of the sums, in either order, is only ever asked under an evaluation seed.
HELD_OUT = [pair for pair in PAIRS if random.Random(f"{sorted(pair)}").random() < 0.25]
TRAINING = [pair for pair in PAIRS if pair not in HELD_OUT]


class Answer(Action):
    text: str


class Question(Observation):
    text: str


class Sums(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None, episode_id: str | None = None, **kwargs: Any) -> Question:
        if seed is not None and seed >= FIRST_EVAL_SEED:
            a, b = HELD_OUT[seed % len(HELD_OUT)]
        else:
            a, b = random.Random(seed).choice(TRAINING)
        self._question = f"{a} + {b} = ?"
        self._sum = a + b
        self._tries = 0
        self._partial_credit = 0.0
        return Question(text=self._question)

    def step(self, action: Answer, timeout_s: float | None = None, **kwargs: Any) -> Question:
        self._tries += 1
        is_last = self._tries == 2
        number = re.fullmatch(r"\s*([0-9]{1,6})\.?\s*", action.text)
        if number is None:
            return Question(text=f"Number only. {self._question}", reward=0.0, done=is_last)
        error = int(number[1]) - self._sum
        if error == 0:
            total = 0.6 if is_last else 1.0
            return Question(text="Right.", reward=total - self._partial_credit, done=True)
        self._partial_credit = max(0.05, 0.16 - 0.01 * abs(error))
        hint = "Too high." if error > 0 else "Too low."
        return Question(text=f"{hint} {self._question}", reward=self._partial_credit, done=is_last)

    @property
    def state(self) -> State:
        return State()


app = create_fastapi_app(Sums, Answer, Question, max_concurrent_envs=256)
