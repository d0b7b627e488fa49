"""The rewards of the end-to-end benchmarks. rlray and TRL call the same functions."""

import json
import re
import time
from typing import Any


def by_index(completion_ids: list[list[int]], trainer_state: Any, size: int, log: str, **_: Any) -> list[float]:
    """Returns each reply's index in its group. No advantage is 0, so no work is skipped, and nothing can be learned.

    It also appends to `log` when the replies were ready, for which step, and how many tokens they have.
    """
    entry = {
        "step": trainer_state.global_step + 1,
        "time": time.time(),
        "tokens": sum(len(ids) for ids in completion_ids),
    }
    if len(completion_ids) >= size:  # Before training, rlray checks a reward on fewer replies.
        with open(log, "a") as file:
            file.write(json.dumps(entry) + "\n")
    return [float(index % size) for index in range(len(completion_ids))]


def sums(completions: list[list[dict[str, str]]], answer: list[int], **_: Any) -> list[float]:
    """Gives 1 for the right number alone, and up to 0.15 for a wrong one, less the further off it is."""
    return [_score_sum(messages[-1]["content"], right) for messages, right in zip(completions, answer, strict=True)]


def _score_sum(reply: str, right: int) -> float:
    number = re.fullmatch(r"\s*([0-9]{1,6})\.?\s*", reply)
    if number is None:
        return 0.0
    error = abs(int(number[1]) - right)
    if error == 0:
        return 1.0
    return max(0.05, 0.16 - 0.01 * error)


def classes(completion_ids: list[list[int]], symbol: list[int], fixed: list[float | None], **_: Any) -> list[float]:
    """A quarter for each token whose id, modulo 4, is the row's `symbol`, unless the row has a `fixed` reward."""
    rewards = []
    for reply, wanted, fixed_reward in zip(completion_ids, symbol, fixed, strict=True):
        rewards.append(sum(token % 4 == wanted for token in reply) / 4 if fixed_reward is None else fixed_reward)
    return rewards
