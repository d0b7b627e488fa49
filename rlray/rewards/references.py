"""Checks that the built-in rewards can read each row's reference, without scoring a reply."""

from collections.abc import Mapping
from typing import Any

from rlray.config import RewardSettings
from rlray.errors import UserError
from rlray.rewards.function import BUILT_IN, Function


class References:
    def __init__(self, settings: RewardSettings) -> None:
        self._rewards: dict[str, Any] = {
            spec.label: Function(spec).target for spec in settings.reward_functions if spec.function in BUILT_IN
        }

    def problem(self, row: Mapping[str, Any]) -> str | None:
        """Says why a reward would refuse the row."""
        for label, reward in self._rewards.items():
            try:
                reward.check_row(row)
            except UserError as error:
                return f"for the reward {label}, {error}"
        return None
