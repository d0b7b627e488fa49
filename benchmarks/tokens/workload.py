"""The batch that is measured. This module uses only those parts of rlray that the first release has too."""

import functools
import string
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rlray import Config
from rlray.data.history import History, assistant, user
from rlray.data.trajectory import Group, Segment, Trajectory, Turn

WARM_UP_STEP = 1
MEASURED_STEP = 2
WARM_UP_TOKENS = 32
TURNS = 4
VOCAB_SIZE = 150_000
WORDS = 20_000
MICRO_BATCH_TOKENS = 32_768


@dataclass(frozen=True)
class Workload:
    """The size of a batch. An eighth of each episode is its group's prompt, and the rest is sampled in four turns."""

    groups: int = 64
    group_size: int = 16
    episode_tokens: int = 8192

    @property
    def batch_tokens(self) -> int:
        return self.groups * self.group_size * self.episode_tokens

    @property
    def sampled_tokens(self) -> int:
        return self.batch_tokens * 7 // 8

    def config(self, output: Path) -> Config:
        """The model is never loaded, and the environment's address is never contacted."""
        return Config.model_validate(
            {
                "model": "unused",
                "output": output,
                "env": {"url": "http://127.0.0.1:1"},
                "train": {"groups_per_step": self.groups, "group_size": self.group_size, "max_staleness": 0},
                "eval": {"tasks": 0},
                "learner": {"micro_batch_tokens": MICRO_BATCH_TOKENS},
            }
        )

    def group(self, group_id: int) -> Group:
        """Returns a group of the warm-up step or of the measured one. Its rewards differ, so it is not flat."""
        step = 1 + group_id // self.groups
        tokens = WARM_UP_TOKENS if step == WARM_UP_STEP else self.episode_tokens
        prompt_tokens = tokens // 8
        turn_tokens = (tokens - prompt_tokens) // TURNS
        rng = np.random.default_rng(group_id)
        prompt_ids = rng.integers(VOCAB_SIZE, size=prompt_tokens).tolist()
        prompt_text = _random_text(rng, prompt_tokens)

        trajectories = []
        for index in range(self.group_size):
            segment = Segment()
            segment.add_context(prompt_ids)
            messages = []
            turns = []
            for turn in range(TURNS):
                start = len(segment.token_ids)
                token_ids = rng.integers(VOCAB_SIZE, size=turn_tokens).tolist()
                logprobs = (-rng.exponential(0.5, turn_tokens)).tolist()
                segment.add_sampled(token_ids, logprobs, [step - 1] * turn_tokens)
                turns.append(Turn(0, start, start + turn_tokens, "stop"))
                messages.append(user(prompt_text if turn == 0 else "Go on."))
                messages.append(assistant(_random_text(rng, turn_tokens)))
            reward = float(index % 2)
            turns[-1].rewards.append(reward)
            trajectories.append(Trajectory(index, History(messages), [segment], turns, "done", reward))
        return Group(f"task-{group_id}", group_id, trajectories, "generator")


def _random_text(rng: np.random.Generator, tokens: int) -> str:
    """Returns a word for each token, at about four characters a token, with frequencies that follow Zipf's law."""
    ranks = (WORDS ** rng.random(tokens)).astype(int) - 1
    return " ".join(_words()[ranks])


@functools.cache
def _words() -> np.ndarray:
    rng = np.random.default_rng(0)
    letters = list(string.ascii_lowercase)
    words = ["".join(rng.choice(letters, length)) for length in rng.integers(2, 5, WORDS)]
    return np.array(words, dtype=object)
