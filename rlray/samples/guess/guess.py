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
SIZE = 9
GUESSES = 3
OUT_OF_RANGE_QUALITY = 0.05
RULED_OUT_QUALITY = 0.1
# A game's numbers are the nine after one of these. Twelve of them only ever come up under an evaluation seed.
STARTS = range(100, 1000, 10)
HELD_OUT = random.Random(0).sample(STARTS, 12)
TRAINING = [start for start in STARTS if start not in HELD_OUT]


class Guess(Action):
    text: str


class Hint(Observation):
    text: str
    solved: bool = False


def ruled_out(guess: int, candidates: range) -> int:
    """Returns how many candidates the guess rules out, summed over each candidate as the secret."""
    below = guess - candidates[0]
    above = candidates[-1] - guess
    return len(candidates) ** 2 - below**2 - above**2


class GuessNumber(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None, episode_id: str | None = None, **kwargs: Any) -> Hint:
        if seed is not None and seed >= FIRST_EVAL_SEED:
            game_index, secret_index = divmod(seed - FIRST_EVAL_SEED, SIZE)
            start = HELD_OUT[game_index % len(HELD_OUT)]
        else:
            rng = random.Random(seed)
            start = rng.choice(TRAINING)
            secret_index = rng.randrange(SIZE)
        self._numbers = range(start + 1, start + 1 + SIZE)
        self._candidates = self._numbers  # The numbers that the hints have not ruled out.
        self._secret = self._numbers[secret_index]
        self._guesses_left = GUESSES
        return Hint(text=f"Guess my number, from {self._numbers[0]} to {self._numbers[-1]}.")

    def step(self, action: Guess, timeout_s: float | None = None, **kwargs: Any) -> Hint:
        self._guesses_left -= 1
        is_last = self._guesses_left == 0
        number = re.fullmatch(r"\s*([0-9]{1,6})\.?\s*", action.text)
        if number is None:
            return Hint(text="Number only.", reward=0.0, done=is_last)

        guess = int(number[1])
        quality = self._quality(guess)
        if guess == self._secret:
            return Hint(text="Right.", solved=True, reward=(quality + self._guesses_left) / GUESSES, done=True)

        candidates = self._candidates
        if guess < self._secret:
            hint = "Higher."
            self._candidates = range(max(guess + 1, candidates.start), candidates.stop)
        else:
            hint = "Lower."
            self._candidates = range(candidates.start, min(guess, candidates.stop))
        return Hint(text=hint, reward=quality / GUESSES, done=is_last)

    def _quality(self, guess: int) -> float:
        """Returns how informative the guess is, where the best possible guess has 1."""
        candidates = self._candidates
        if guess in candidates:
            best = max(ruled_out(other, candidates) for other in candidates)
            return ruled_out(guess, candidates) / best
        if guess in self._numbers:
            return RULED_OUT_QUALITY
        return OUT_OF_RANGE_QUALITY

    @property
    def state(self) -> State:
        return State()


app = create_fastapi_app(GuessNumber, Guess, Hint, max_concurrent_envs=256)
