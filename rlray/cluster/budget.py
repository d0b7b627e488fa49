"""Decides whether something that failed is started again."""

from collections import defaultdict

from rlray.errors import RunError


class RestartBudget:
    """Each part may fail `limit` times in a row. Its count starts over once it has seen the run reach a new step."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._causes: defaultdict[str, list[str]] = defaultdict(list)

    def spend(self, part: str, cause: str) -> None:
        causes = self._causes[part]
        causes.append(cause)
        if len(causes) > self._limit:
            raise RunError(
                f"The {part} failed with no restart left (recovery.max_restarts is {self._limit}). "
                f"The first cause: {causes[0]}"
            )

    def forgive(self, part: str) -> None:
        self._causes.pop(part, None)
