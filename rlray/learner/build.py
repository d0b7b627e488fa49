"""Assembles a learner's rank from a config."""

from typing import Any, NoReturn

from rlray.config import Config
from rlray.data.advantage import Advantages
from rlray.data.trajectory import Group
from rlray.learner.learner import follow
from rlray.learner.loop import LearnerLoop
from rlray.learner.team import Team
from rlray.models.device import keep_to_share, own_device
from rlray.models.spec import ModelSpec
from rlray.weights.collective import Audience, BroadcastSender
from rlray.weights.meeting import Address, Meeting
from rlray.weights.snapshot import Sender
from rlray.weights.stored import ObjectStore, StoreSender


def form_team(config: Config, rank: int, host: str, meeting: Meeting | Address | None, gpus: float) -> Team:
    keep_to_share(gpus)
    if meeting is None:
        return Team()
    # The supervisor holds the deadlines. A rank waits for rank 0 for as long as that may wait for anything else.
    timeout = config.cluster.wait + 2 * config.recovery.start_timeout + config.recovery.step_timeout
    return Team.join(rank, config.learner.workers, host, meeting, timeout)


def make_sender(config: Config, store: ObjectStore, audience: Audience, host: str) -> Sender:
    if config.weights.transport == "object_store":
        return StoreSender(store, config.weights.deltas)
    return BroadcastSender(
        audience, StoreSender(store, deltas=False), host, own_device(), config.weights.broadcast_timeout
    )


def make_loop(*arguments: Any, smoke: bool) -> LearnerLoop:
    return LearnerLoop(*arguments, estimator=_alternating if smoke else None)  # type: ignore[misc]


def _alternating(group: Group) -> Advantages:
    """For a smoke run, in which flat groups must not spare the learner its work."""
    return [(-1.0) ** index for index in range(len(group.trajectories))]


def follow_rank_0(config: Config, team: Team) -> NoReturn:
    follow(config, ModelSpec.from_config(config), team)
