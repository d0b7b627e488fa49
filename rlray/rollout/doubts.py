"""Signs in played groups that an environment is not set up as its user thinks."""

import logging

from rlray.config.env import OneEnv
from rlray.config.episode import SteppedSection
from rlray.config.rewards import ENV_PART
from rlray.data.trajectory import Group
from rlray.envs.openenv.resets import NO_BASELINE

logger = logging.getLogger(__name__)
# Only the first groups are looked at.
GROUPS = 16


class Doubts:
    """Warns once of each. `rlray check` finds more, but it plays made-up actions, which a run must not."""

    def __init__(self, name: str, env: OneEnv) -> None:
        self._within = name and f"env.mix.{name}: "
        self._groups = 0
        # An agent's first call is its own affair.
        self._compares = isinstance(env, SteppedSection)
        self._unseen = list(env.observation_rewards) if isinstance(env, SteppedSection) else []

    def review(self, group: Group) -> None:
        """Takes a scored training group."""
        self._groups += 1
        if self._groups > GROUPS:
            return
        plays = group.trajectories
        first, *others = (play.segments[0].token_ids[: play.turns[0].start] for play in plays)
        if self._compares and any(other != first for other in others):
            self._compares = False
            logger.warning("%sThe episodes of task %s began differently. %s", self._within, group.task_id, NO_BASELINE)
        self._unseen = [path for path in self._unseen if all(f"{ENV_PART}/{path}" not in p.parts for p in plays)]
        for path in self._unseen if self._groups == GROUPS else ():
            logger.warning(
                "%senv.observation_rewards: no observation of %d groups had the field %s, so it has added nothing.",
                *(self._within, GROUPS, path),
            )
