"""The metrics of a step that need no model."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rlray.buffer.messages import Batch
from rlray.data.trajectory import WAITS, Group, mean_by_name


def batch_metrics(batch: Batch) -> dict[str, Any]:
    """The start of a step's row in metrics.jsonl."""
    trained = [result.packed.summary for result in batch.results]
    rejected = [result.packed.summary for result in batch.rejected]
    # Flat groups that were replaced count too, or the reward would leave out every task that the model has mastered.
    scored = trained + [group for group in rejected if group.problem is None]
    episodes = [trajectory for group in scored for trajectory in group.trajectories]
    # Groups that were filtered for lack of rewards count towards the unscored shares.
    all_episodes = [trajectory for group in trained + rejected for trajectory in group.trajectories]
    staleness = [batch.step - 1 - result.versions[0] for result in batch.results if result.versions]

    retries: Counter[str] = Counter()
    for group in fresh_groups(batch):
        retries.update(group.retries)
    parts = mean_by_name(group.metrics for group in scored) | mean_by_name(episode.parts for episode in episodes)
    missing_parts = [{name: part is None for name, part in episode.parts.items()} for episode in all_episodes]
    return {
        "kind": "train",
        "step": batch.step,
        "reward": statistics.fmean(reward for group in scored for reward in group.rewards),
        "staleness_max": max(staleness),
        "staleness_mean": statistics.fmean(staleness),
        "flat_share": statistics.fmean(group.equal_rewards for group in scored),
        "truncated_share": statistics.fmean(episode.truncated for episode in episodes),
        "unscored_share": statistics.fmean(episode.reward is None for episode in all_episodes),
        "turns": statistics.fmean(len(episode.turns) for episode in episodes),
        "completion_tokens": statistics.fmean(episode.sampled_tokens for episode in episodes),
        "completion_tokens_max": max(episode.sampled_tokens for episode in episodes),
        "replayed": sum(result.replayed for result in batch.results),
        "filtered": sum(group.error is None for group in rejected),
        "set_aside": sum(group.error is not None for group in rejected),
        "episode_timeouts": retries["timeout"],
        "episode_failures": retries["episode"],
        "reward_failures": retries["reward"],
        "connections_lost": retries["env_lost"],
        **{f"reward/{name}": mean for name, mean in parts.items()},
        **{f"unscored_share/{name}": share for name, share in mean_by_name(missing_parts).items() if share},
    }


def fresh_groups(batch: Batch) -> list[Group]:
    """The summaries of the groups that were generated for this step, whether they were trained or rejected."""
    return [result.packed.summary for result in batch.results + batch.rejected if not result.replayed]


def wait_metrics(waited: float, groups: Sequence[Group], send_seconds: float) -> dict[str, float]:
    """Splits the learner's wait for a batch by cause, in the proportions of the group that finished last.

    `send_seconds` is the time for which that group's weights were on their way, before a generator could load them.
    """
    if not groups:
        return {}
    seconds = dict(max(groups, key=lambda group: group.finished).seconds)
    if seconds:  # A group from a checkpoint has no times.
        seconds["weights"] = seconds.get("weights", 0.0) + send_seconds
    total = sum(seconds.values())
    if not total:
        return {}
    return {f"wait_seconds/{cause}": waited * seconds.get(cause, 0.0) / total for cause in WAITS}
