"""An environment's raw observations. `import rlray` needs these, so they are apart from trajectories and NumPy."""

from typing import Any, NamedTuple


class EnvStep(NamedTuple):
    """What the environment answered to one action, before it was put into words."""

    observation: dict[str, Any] | None
    reward: float | None
    turn: int = -1
    """The number of the reply that held the action."""


def field_at(observation: Any, path: str) -> Any:
    """The value at a path into an observation, such as `info.hints.0`, or None if there is none."""
    if isinstance(observation, list):
        indices = range(-len(observation), len(observation))
        observation = {str(index): observation[index] for index in indices}
    if not isinstance(observation, dict):
        return None
    if path in observation:
        return observation[path]
    for name, value in observation.items():  # A name may hold dots of its own, so the path is not split at them.
        if path.startswith(f"{name}."):
            found = field_at(value, path.removeprefix(f"{name}."))
            if found is not None:
                return found
    return None
