"""The metrics of a step that need no model."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rlray.buffer.messages import Batch
from rlray.data.trajectory import WAITS, Group, Trajectory, mean_by_name


def batch_metrics(batch: Batch) -> dict[str, Any]:
    """The start of a step's row in metrics.jsonl. `unscored_share/NAME` appears only when it is above 0."""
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
        **batch.curriculum,
        **{f"reward/{name}": mean for name, mean in parts.items()},
        **{f"unscored_share/{name}": share for name, share in mean_by_name(missing_parts).items() if share},
    }


def limit_metrics(batch: Batch, max_tokens: int) -> dict[str, float]:
    """Splits `truncated_share` by the limit that was hit. `max_tokens` is the limit of one reply."""
    groups = [result.packed.summary for result in batch.results + batch.rejected if result.problem is None]
    episodes = [trajectory for group in groups for trajectory in group.trajectories]
    counts = Counter(_limit_hit(episode, max_tokens) for episode in episodes if episode.truncated)
    return {f"truncated_share/{limit}": count / len(episodes) for limit, count in sorted(counts.items())}


def _limit_hit(episode: Trajectory, max_tokens: int) -> str:
    if episode.ending == "max_tokens":
        return "max_episode_tokens"
    cut_lengths = [turn.end - turn.start for turn in episode.turns if turn.finish_reason == "length"]
    if episode.ending == "context":
        return "context"
    if cut_lengths and max(cut_lengths) >= max_tokens:  # Such replies may also be why the turns ran out.
        return "max_tokens"
    return "max_turns" if episode.ending == "max_turns" else "context"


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
