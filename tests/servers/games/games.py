"""Real OpenEnv servers for the tests, one under each path. Reset arguments make them slow or faulty on purpose."""

import random
import time
from typing import Literal

from fastapi import FastAPI
from fastapi.responses import RedirectResponse, Response
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from pydantic import BaseModel, Field, field_validator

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
    counted = False

    def reset(self, seed=None, turns=2, delay=0.0, flood=0, fail=False, **kwargs):
        self.turns = turns
        self.delay = delay
        self.flood = flood
        self.fail = fail
        if not self.counted:
            SESSIONS["open"] += 1
        self.counted = True
        return Said(text=f"task {seed}")

    def step(self, action, **kwargs):
        time.sleep(self.delay)
        if self.fail:
            raise RuntimeError("the game broke")
        self.turns -= 1
        if isinstance(action, Digit):
            return Said(text=f"got {action.digit}", reward=action.digit, done=not self.turns)
        reward = sum(map(str.isascii, action.text)) / max(1, len(action.text))
        text = "x" * self.flood if self.flood else f"{self.turns} left"
        return Said(text=text, reward=reward, done=not self.turns)

    def close(self):
        if self.counted:
            SESSIONS["open"] -= 1
        self.counted = False

    @property
    def state(self):
        return State()


class Add(Action):
    amount: int


class Point(BaseModel):
    x: int
    y: int = 0


class Go(Action):
    how: Literal["walk", "run"]
    to: Point


class Count(Observation):
    total: int = 0
    log: str = ""
    info: dict = Field(default_factory=dict)


class Counter(Environment):
    """Ends at 11. Each step earns its amount. It lists tasks, which say where to start."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, start=0, split=None, index=0, transcript=False):
        self.total = start + index if split else start
        self.log = "Count to 11." if transcript else ""
        return Count(total=self.total, log=self.log)

    def step(self, action, **kwargs):
        amount = action.to.x if isinstance(action, Go) else action.amount
        if amount == 99:
            raise ValueError("99 is not a valid Action")
        if amount < 0:
            raise ValueError("Illegal move: only forwards")
        self.total += amount
        if self.log:
            self.log += f"\nAdded {amount}."
        info = {"reward_signals": {"near.goal": self.total / 10}}
        return Count(total=self.total, log=self.log, info=info, reward=amount, done=self.total >= 11)

    def list_splits(self):
        return ["train", "test"]

    def list_tasks(self, split):
        return [{"start": 100}] if split == "test" else [{"id": "a"}, {"id": "b"}]

    def num_tasks(self, split):
        return 1 if split == "test" else 3

    @property
    def state(self):
        return State()


class Drop(Action):
    """Drops a stone.

    Attributes:
        column: Where it falls, from 0 at the left
            to 6.
    """

    column: int

    @field_validator("column")
    @classmethod
    def not_negative(cls, column):
        if column < 0:
            raise ValueError("no column is negative")
        return column


class Board(Observation):
    heights: list[int]
    column: str = ""


class Columns(Environment):
    """Each move costs 0.1, and the third ends the game. Columns from 7 meet the faults that real servers have."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, luck=False, filler=0):
        self.heights = [0] * 7
        self.luck = random.randrange(10**9) if luck else 0
        return Board(heights=[*self.heights, self.luck, *[0] * filler])

    def step(self, action, **kwargs):
        match action.column:
            case 8:
                raise ValueError(f"Invalid column_id: {action.column}. Valid range: [0, 6]")
            case 9:
                raise RuntimeError("the database must be running")
            case 10:
                return Board(heights=None)
            case 11:
                return Board(heights=[], column=[action.column])
            case 12:
                return Board()
        self.heights[action.column] += 1
        return Board(heights=self.heights, reward=-0.1, done=sum(self.heights) == 3)

    @property
    def state(self):
        return State()


class Secret(Environment):
    """Guess a number. Without `luck` the seed decides it, and with "none" it is always the same.

    Otherwise it is random, and it shows in the first observation ("shown"), only in the answers ("hidden"), or only in
    the state ("state").
    """

    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, luck=None):
        if luck is not None:
            seed = 0 if luck == "none" else None
        self.secret = random.Random(seed).randrange(10**9)
        self.secret_in_state = luck == "state"
        return Said(text=f"Near {self.secret}." if luck == "shown" else "Guess.", metadata={"timestamp": time.time()})

    def step(self, action, **kwargs):
        return Said(text="No." if self.secret_in_state else f"Off by {self.secret - action.digit}.")

    @property
    def state(self):
        disclosed = {"secret": self.secret} if self.secret_in_state else {}
        return State(episode_id=str(random.random()), **disclosed)


class Silent(MCPEnvironment):
    """Has tools, but sends no task, gives no reward and never finishes."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        tools = FastMCP("silent")

        @tools.tool
        def echo_with_length(message: str) -> dict:
            """Repeats a message."""
            return {"message": message, "length": len(message)}

        super().__init__(tools)

    def reset(self, **kwargs):
        return Observation(metadata={"status": "ready"})

    def _step_impl(self, action, **kwargs):
        raise NotImplementedError

    @property
    def state(self):
        return State()


def guarded(inner):
    """Admits one token. Under /moved it redirects to the open server instead."""

    async def guard(scope, receive, send):
        if "/moved/" in scope["path"]:
            answer = RedirectResponse("/" + scope["path"].rpartition("/")[2])
        elif (b"authorization", b"Bearer sesame") in scope["headers"]:
            answer = inner
        else:
            answer = Response(status_code=401)
        await answer(scope, receive, send)

    return guard


app = FastAPI()
app.mount("/counter", create_fastapi_app(Counter, Add, Count, max_concurrent_envs=64))
app.mount("/columns", create_fastapi_app(Columns, Drop, Board, max_concurrent_envs=1))
app.mount("/nested", create_fastapi_app(Counter, Go, Count, max_concurrent_envs=64))
app.mount("/secret", create_fastapi_app(Secret, Digit, Said, max_concurrent_envs=64))
app.mount("/silent", create_fastapi_app(Silent, CallToolAction, CallToolObservation, max_concurrent_envs=64))
app.mount("/guarded", guarded(create_fastapi_app(Game, Text, Said, max_concurrent_envs=64)))
app.get("/sessions")(lambda: SESSIONS)
app.mount("/digit", create_fastapi_app(Game, Digit, Said, max_concurrent_envs=64))
app.mount("/single", create_fastapi_app(Game, Text, Said, max_concurrent_envs=1))
app.mount("/", create_fastapi_app(Game, Text, Said, max_concurrent_envs=256))
