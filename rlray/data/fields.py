"""Paths into an observation."""

from typing import Any


def field_at(observation: Any, path: str) -> Any:
    """The value at a path such as `info.hints.0`, or None."""
    if isinstance(observation, list):
        observation = {str(index): observation[index] for index in range(-len(observation), len(observation))}
    if not isinstance(observation, dict):
        return None
    if path in observation:
        return observation[path]
    starts = [name for name in observation if path.startswith(f"{name}.")]  # A name may hold dots of its own.
    return field_at(observation[starts[0]], path[len(str(starts[0])) + 1 :]) if starts else None
