"""An OpenEnv server with tools: look up two prices, and pay their sum.

The prices change with the seed, so they can only be found by calling `price`. The first look-up of each wanted item
earns 0.1, and paying the right amount brings the total to 1.
"""

import random
from typing import Any

from fastmcp import FastMCP
from openenv.core.env_server import Action, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

ITEMS = ("apple", "bread", "cheese", "egg", "fish", "honey", "milk", "rice")
LOOK_UP_REWARD = 0.1


class Errand(Observation):
    text: str


class Shop(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self) -> None:
        tools = FastMCP("shop")
        tools.tool(self.price)
        tools.tool(self.pay)
        super().__init__(tools)

    def reset(self, seed: int | None = None, episode_id: str | None = None, **kwargs: Any) -> Errand:
        rng = random.Random(seed)
        self._prices = {item: rng.randint(1, 20) for item in ITEMS}
        self._wanted = rng.sample(ITEMS, 2)
        self._looked_up: set[str] = set()
        self._score = 0.0
        self._paid = False
        return Errand(text=f"Look up the prices of {self._wanted[0]} and {self._wanted[1]}, then pay for both.")

    def price(self, item: str) -> str:
        """Gives the price of one item."""
        if item not in self._prices:
            return f"The shop sells only {', '.join(ITEMS)}."
        if item in self._wanted:
            self._looked_up.add(item)
        self._score = LOOK_UP_REWARD * len(self._looked_up)
        return str(self._prices[item])

    def pay(self, amount: int) -> str:
        """Pays the total, which ends the errand."""
        self._paid = True
        if amount == sum(self._prices[item] for item in self._wanted):
            self._score = 1.0
        return "Paid."

    async def step_async(self, action: Action, timeout_s: float | None = None, **kwargs: Any) -> Observation:
        previous_score = self._score
        observation = await super().step_async(action, timeout_s=timeout_s, **kwargs)
        observation.reward = self._score - previous_score
        observation.done = self._paid
        return observation

    def _step_impl(self, action: Action, timeout_s: float | None = None, **kwargs: Any) -> Observation:
        raise ValueError("Unknown action: the shop takes only tool calls")

    @property
    def state(self) -> State:
        return State()


app = create_fastapi_app(Shop, CallToolAction, CallToolObservation, max_concurrent_envs=256)
