"""An OpenEnv server for macro-actions: walk round the walls of a small grid to the goal.

A move earns the share of the shortest path that it gains, and loses what it gives up, so reaching the goal totals 1.
"""

import itertools
import random
from collections import deque
from typing import Any, Literal

from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

SIZE = 5
WALLS = 5
MIN_DISTANCE = 4
MAX_MOVES = 24
MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
RULES = "You are P. Walk to G. # is a wall."
Cell = tuple[int, int]


class Move(Action):
    move: Literal["up", "down", "left", "right"]


class View(Observation):
    text: str


def moved(cell: Cell, move: str) -> Cell:
    """Returns the neighbouring cell in that direction, which may be a wall or off the grid."""
    row, column = cell
    down, right = MOVES[move]
    return row + down, column + right


def distances_to(goal: Cell, free_cells: set[Cell]) -> dict[Cell, int]:
    """Returns the number of moves to the goal from each cell that can reach it, by breadth-first search."""
    distances = {goal: 0}
    queue = deque([goal])
    while queue:
        cell = queue.popleft()
        for move in MOVES:
            neighbour = moved(cell, move)
            if neighbour in free_cells and neighbour not in distances:
                distances[neighbour] = distances[cell] + 1
                queue.append(neighbour)
    return distances


class Grid(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None, episode_id: str | None = None, **kwargs: Any) -> View:
        rng = random.Random(seed)
        cells = list(itertools.product(range(SIZE), range(SIZE)))
        self._moves = 0
        # Layouts are sampled until the goal can be reached, and is far enough away.
        while True:
            self._position, self._goal, *self._walls = rng.sample(cells, 2 + WALLS)
            self._distances = distances_to(self._goal, set(cells) - set(self._walls))
            self._start_distance = self._distances.get(self._position, 0)
            if self._start_distance >= MIN_DISTANCE:
                return View(text=f"{RULES}\n{self._render()}")

    def step(self, action: Move, timeout_s: float | None = None, **kwargs: Any) -> View:
        previous_distance = self._distances[self._position]
        target = moved(self._position, action.move)
        if target in self._distances:
            self._position = target
        self._moves += 1

        distance = self._distances[self._position]
        reward = (previous_distance - distance) / self._start_distance
        done = distance == 0 or self._moves == MAX_MOVES
        return View(text=self._render(), reward=reward, done=done)

    def _render(self) -> str:
        marks = dict.fromkeys(self._walls, "#")
        marks[self._goal] = "G"
        marks[self._position] = "P"
        lines = []
        for row in range(SIZE):
            lines.append(" ".join(marks.get((row, column), ".") for column in range(SIZE)))
        return "\n".join(lines)

    @property
    def state(self) -> State:
        return State()


app = create_fastapi_app(Grid, Move, View, max_concurrent_envs=256)
