"""The figures of a step that need no model."""

import statistics
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from rlray.data.trajectory import WAITS, Group, mean_by_name


def batch_metrics(
    step: int, groups: Sequence[Group], rejected: Sequence[Group], replayed: Collection[int]
) -> dict[str, Any]:
    # Flat groups that were replaced count too, or the reward would leave out every task that the model has mastered.
    scored = [*groups, *(group for group in rejected if group.problem is None)]
    plays = [play for group in scored for play in group.trajectories]
    staleness = [step - 1 - versions[0] for group in groups if (versions := group.version_range())]
    retries = sum(
        (Counter(group.retries) for group in [*groups, *rejected] if group.id not in replayed), Counter[str]()
    )
    parts = mean_by_name(group.metrics for group in scored) | mean_by_name(play.parts for play in plays)
    # Groups that were filtered for want of rewards count towards the unscored shares.
    played = [play for group in [*groups, *rejected] for play in group.trajectories]
    unscored = mean_by_name({name: part is None for name, part in play.parts.items()} for play in played)
    return {
        "kind": "train",
        "step": step,
        "reward": statistics.fmean(reward for group in scored for reward in group.rewards),
        "staleness_max": max(staleness),
        "staleness_mean": statistics.fmean(staleness),
        "flat_share": statistics.fmean(group.equal_rewards for group in scored),
        "truncated_share": statistics.fmean(play.truncated for play in plays),
        "unscored_share": statistics.fmean(play.reward is None for play in played),
        "turns": statistics.fmean(len(play.turns) for play in plays),
        "completion_tokens": statistics.fmean(play.sampled_tokens for play in plays),
        "completion_tokens_max": max(play.sampled_tokens for play in plays),
        "replayed": len(replayed),
        "filtered": sum(group.error is None for group in rejected),
        "set_aside": sum(group.error is not None for group in rejected),
        "episode_timeouts": retries["timeout"],
        "episode_failures": retries["episode"],
        "reward_failures": retries["reward"],
        "connections_lost": retries["env_lost"],
        **{f"reward/{name}": mean for name, mean in parts.items()},
        **{f"unscored_share/{name}": share for name, share in unscored.items() if share},
    }


def wait_metrics(waited: float, groups: Sequence[Group]) -> dict[str, float]:
    """Divides the learner's wait for a batch as the time of the group that ended it was divided."""
    spent = max(groups, key=lambda group: group.finished).seconds if groups else {}
    total = sum(spent.values())
    return {f"wait_seconds/{name}": waited * spent.get(name, 0.0) / total for name in WAITS if total}
