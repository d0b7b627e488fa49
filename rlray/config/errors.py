"""Explains what is wrong with a config, under the keys that the user wrote."""

from collections.abc import Iterator
from typing import NamedTuple

from pydantic import ValidationError
from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError

from rlray.config.evaluation import EvalSetConfig
from rlray.config.mix import ENV_SECTIONS
from rlray.config.schema import Config
from rlray.config.section import Section
from rlray.config.suggestions import suggestion


def settings(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, type[Section], str]]:
    """Yields (dotted key, section class, field name) for each setting, with those of every type of `env`."""
    for name, field in section.model_fields.items():
        if section is Config and name == "env":
            for env_section in ENV_SECTIONS.values():
                yield from settings(env_section, "env.")
        elif isinstance(field.default, Section):
            yield from settings(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, section, name


def known_keys(section: type[Section] = Config, prefix: str = "") -> list[str]:
    return [key for key, _, _ in settings(section, prefix)]


class _Location(NamedTuple):
    parts: list[str | int]
    env_type: str | None
    env_prefix: str
    """`env.`, or `env.mix.NAME.` for an environment of a mix."""

    @property
    def key(self) -> str:
        return ".".join(map(str, self.parts))


def explain(error: ErrorDetails) -> str:
    """Turns one of Pydantic's errors into a line."""
    location = _locate(error)
    key = location.key
    if error["type"] == "missing":
        return f"{key} is required"
    if error["type"] == "extra_forbidden":
        return _explain_unknown_key(location)
    message = error["msg"].removeprefix("Value error, ")
    if not key:
        return message
    if isinstance(error["input"], dict):
        return f"{key}: {message}"
    return f"{key}: {message}, got {error['input']!r}"


def with_users_keys(error: ValidationError) -> ValidationError:
    """Returns the same errors, each located at a key that exists."""
    details = []
    for each in error.errors():
        location = _locate(each)
        message = _explain_unknown_key(location) if each["type"] == "extra_forbidden" else each["msg"]
        same_type = PydanticCustomError(each["type"], "{message}", each.get("ctx", {}) | {"message": message})
        details.append(InitErrorDetails(type=same_type, loc=tuple(location.parts), input=each["input"]))
    return ValidationError.from_exception_data(error.title, details)


def _locate(error: ErrorDetails) -> _Location:
    """Pydantic puts an environment's type into the location: env.TYPE.KEY, or env.mix.mix.NAME.TYPE.KEY in a mix."""
    # It also names the member of any other union that it has tried, as in `str` or `list[str]`.
    parts = [part for part in error["loc"] if error["type"] == "extra_forbidden" or not _names_a_type(part)]
    env_type = None
    env_prefix = "env."
    if len(parts) > 1 and parts[0] == "env":
        env_type = str(parts.pop(1))
    if env_type == "mix" and len(parts) > 3 and parts[1] == "mix" and parts[3] in ENV_SECTIONS:
        env_type = str(parts.pop(3))
        env_prefix = f"env.mix.{parts[2]}."
    return _Location(parts, env_type, env_prefix)


def _names_a_type(part: str | int) -> bool:
    return isinstance(part, str) and (part in ("str", "int", "bool", "float", "constrained-int") or part.endswith("]"))


def _explain_unknown_key(location: _Location) -> str:
    parts, env_type, env_prefix = location
    key = location.key
    if key.startswith("eval.sets."):
        known = known_keys(EvalSetConfig, f"eval.sets.{parts[2]}.")
    elif env_type:
        known = [other for other in known_keys() if not other.startswith("env.")]
        known += known_keys(ENV_SECTIONS[env_type], env_prefix)
    else:
        known = known_keys()

    is_weight = env_prefix != "env." and parts[-1] == "weight"
    advice = f"Did you mean env.weights.{parts[2]}?" if is_weight else suggestion(key, known)
    shown = key if key.isprintable() else repr(key)
    scope = f" for env.type {env_type}" if env_type else ""
    return f"Unknown key {shown}{scope}. {advice}"
