"""Real OpenEnv servers for the tests, one under each path. Reset arguments make them slow or faulty on purpose."""

import time

from fastapi import FastAPI
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from pydantic import Field

SESSIONS = {"open": 0}


class Text(Action):
    text: str


class Digit(Action):
    digit: int = Field(ge=0, le=9)


class Said(Observation):
    text: str


class Game(Environment):
    """Each step's reward is the share of ASCII in a text, or the digit."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    playing = False

    def reset(self, seed=None, turns=2, delay=0.0, flood=0, fail=False, **kwargs):
        self.turns, self.delay, self.flood, self.fail = turns, delay, flood, fail
        SESSIONS["open"] += not self.playing
        self.playing = True
        return Said(text=f"task {seed}")

    def step(self, action, **kwargs):
        time.sleep(self.delay)
        if self.fail:
            raise RuntimeError("the game broke")
        self.turns -= 1
        if isinstance(action, Digit):
            return Said(text=f"got {action.digit}", reward=action.digit, done=not self.turns)
        reward = sum(map(str.isascii, action.text)) / max(1, len(action.text))
        return Said(text="x" * self.flood or f"{self.turns} left", reward=reward, done=not self.turns)

    def close(self):
        SESSIONS["open"] -= self.playing
        self.playing = False

    @property
    def state(self):
        return State()


app = FastAPI()
app.get("/sessions")(lambda: SESSIONS)
app.mount("/digit", create_fastapi_app(Game, Digit, Said, max_concurrent_envs=64))
app.mount("/single", create_fastapi_app(Game, Text, Said, max_concurrent_envs=1))
app.mount("/", create_fastapi_app(Game, Text, Said, max_concurrent_envs=256))
