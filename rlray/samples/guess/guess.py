"""An OpenEnv server whose hints matter: find one of nine numbers in three guesses, told only higher or lower.

A player who ignores the hints wins at most 3 games of 9, and one who halves what is left wins 7.

A guess earns by how many of the remaining numbers it can be expected to rule out, so the reward holds little luck. One
that the hints have already ruled out earns next to nothing, and a win earns the guesses that it saves.
"""

import random
import re
from typing import Any

from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

FIRST_EVAL_SEED = 2**30
SIZE, GUESSES = 9, 3
ANY_NUMBER, NEAR_NUMBER = 0.05, 0.1
# A game's numbers are the nine after one of these. Twelve of them only ever come up under an evaluation seed.
STARTS = range(100, 1000, 10)
HELD_OUT = random.Random(0).sample(STARTS, 12)
TRAINING = [start for start in STARTS if start not in HELD_OUT]


class Guess(Action):
    text: str


class Hint(Observation):
    text: str
    solved: bool = False


def ruled_out(guess: int, left: range) -> int:
    """Summed over the numbers that the secret may be."""
    return len(left) ** 2 - (guess - left[0]) ** 2 - (left[-1] - guess) ** 2


class GuessNumber(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None, episode_id: str | None = None, **kwargs: Any) -> Hint:
        if seed is not None and seed >= FIRST_EVAL_SEED:
            index, place = divmod(seed - FIRST_EVAL_SEED, SIZE)
            start = HELD_OUT[index % len(HELD_OUT)]
        else:
            draw = random.Random(seed)
            start, place = draw.choice(TRAINING), draw.randrange(SIZE)
        self._all = self._left = range(start + 1, start + 1 + SIZE)
        self._secret, self._guesses = self._all[place], GUESSES
        return Hint(text=f"Guess my number, from {self._all[0]} to {self._all[-1]}.")

    def step(self, action: Guess, timeout_s: float | None = None, **kwargs: Any) -> Hint:
        self._guesses -= 1
        number = re.fullmatch(r"\s*([0-9]{1,6})\.?\s*", action.text)
        if number is None:
            return Hint(text="Number only.", reward=0.0, done=not self._guesses)
        guess, left = int(number[1]), self._left
        if guess in left:
            worth = ruled_out(guess, left) / max(ruled_out(other, left) for other in left)
        else:
            worth = NEAR_NUMBER if guess in self._all else ANY_NUMBER
        if guess == self._secret:
            return Hint(text="Right.", solved=True, reward=(worth + self._guesses) / GUESSES, done=True)
        higher = guess < self._secret
        self._left = (
            range(max(guess + 1, left.start), left.stop) if higher else range(left.start, min(guess, left.stop))
        )
        return Hint(text="Higher." if higher else "Lower.", reward=worth / GUESSES, done=not self._guesses)

    @property
    def state(self) -> State:
        return State()


app = create_fastapi_app(GuessNumber, Guess, Hint, max_concurrent_envs=256)
