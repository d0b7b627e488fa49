"""Reads a config from YAML and `key=value` overrides, and explains what is wrong with it."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rlray.config.env import ENV_SECTIONS
from rlray.config.evaluation import EvalSetConfig
from rlray.config.paths import anchor_paths
from rlray.config.resume import KEPT_SETTINGS
from rlray.config.schema import Config
from rlray.config.section import Section
from rlray.config.suggestions import suggestion
from rlray.config.training import PRESETS, LossConfig
from rlray.config.yaml_text import parse_yaml
from rlray.errors import UserError

_TEXT_TYPES = (str, str | None, Path | str)
# A `loss` section with all these keys is taken for a saved one. Every release has saved them.
_SPELLED_OUT = {"type", "advantage", "objective", "ratio", "clip", "clip_high", "aggregation", "replace_flat"}


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Loads a YAML file, or the shipped recipe of that name. Files it names are looked for beside it first."""
    path = _find_file(source)
    folder = path.absolute().parent
    data = anchor_paths(_read_file(path), folder)
    _follow_moved_run(data, path.absolute())
    _drop_preset_values(data.get("loss"))
    for override in overrides:
        _apply_override(data, override)
    # Paths from overrides are looked for in the working folder first.
    data = anchor_paths(data, Path.cwd(), folder)
    try:
        return Config.model_validate(data)
    except ValidationError as error:
        raise UserError("\n".join(_explain(details) for details in error.errors())) from None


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


def _keys(section: type[Section] = Config, prefix: str = "") -> list[str]:
    return [key for key, _, _ in settings(section, prefix)]


def _find_file(source: str | Path) -> Path:
    if Path(source).is_file():
        return Path(source)
    package = Path(__file__).parents[1]
    folder = package / "recipes"
    if not folder.is_dir():  # A checkout, and not a wheel.
        folder = package.parent / "configs"
    recipes = {path.stem: path for path in folder.glob("*.yaml")}
    if source not in recipes:
        raise UserError(f"{source} is neither a file nor a recipe. Recipes: {', '.join(sorted(recipes))}")
    return recipes[str(source)]


def _read_file(path: Path) -> dict[str, Any]:
    try:
        data = parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}") from None
    if not isinstance(data, dict):
        raise UserError(f"{path} should hold settings such as `model: ...`")
    # A section whose keys are all commented out is null, and takes its defaults.
    sections = {key.partition(".")[0] for key in _keys() if "." in key}
    return {name: value for name, value in data.items() if value is not None or name not in sections}


def _follow_moved_run(data: dict[str, Any], path: Path) -> None:
    """Points `output` of a run's own `config.yaml` at the folder that it is in, since the run may have been moved.

    An `output` that the user has edited stays.
    """
    kept = path.with_name(KEPT_SETTINGS)
    if path.name != "config.yaml" or not kept.is_file():
        return
    recorded = data.get("output")
    with contextlib.suppress(ValueError, KeyError, TypeError):  # If it is damaged, the folder that it is in will do.
        recorded = json.loads(kept.read_bytes())["output"]
    if recorded == data.get("output"):
        data["output"] = str(path.parent)


def _drop_preset_values(loss: Any) -> None:
    """Removes the values that only repeat the preset from the `loss` section of a run's saved config.

    A saved config spells every key out, which would leave an override of `loss.type` nothing to fill in.
    """
    if not isinstance(loss, dict) or not loss.keys() >= _SPELLED_OUT or str(loss["type"]) not in PRESETS:
        return
    implied = dict(LossConfig.model_validate({"type": loss["type"]}))
    for key in set().union(*PRESETS.values()) & loss.keys():
        value = tuple(loss[key]) if isinstance(loss[key], list) else loss[key]
        if value == implied[key]:
            del loss[key]


def _apply_override(data: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(f"{override!r} is no override. Write key=value, as in train.lr=1e-5")
    *parents, name = key.split(".")
    for parent in parents:
        if data.get(parent) is None:
            data[parent] = {}
        data = data[parent]
        if not isinstance(data, dict):
            raise UserError(f"{override}: {parent} is a value and has no keys")
    data[name] = text if _is_bare_text(key, text) else parse_yaml(text, override)


def _is_bare_text(key: str, text: str) -> bool:
    """Whether an override's value is taken as typed. YAML would cut text at a `#` and trip over `: `, `{{` or `*`."""
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    if is_quoted or text in ("", "null"):
        return False
    # The keys of a mix's environment and of an evaluation set have the types that they have in `env`.
    key = re.sub(r"^(env\.mix|eval\.sets)\.[^.]+\.", "env.", key)
    types = [section.model_fields[name].annotation for known, section, name in settings() if known == key]
    return any(annotation in _TEXT_TYPES for annotation in types)


def _explain(error: ErrorDetails) -> str:
    """Turns one of pydantic's errors into a line that names the key as the user wrote it."""
    parts = [str(part) for part in error["loc"]]
    # Pydantic puts an environment's type into the location: env.TYPE.KEY, or env.mix.mix.NAME.TYPE.KEY in a mix.
    env_type = None
    env_prefix = "env."
    if len(parts) > 1 and parts[0] == "env":
        env_type = parts.pop(1)
    if env_type == "mix" and len(parts) > 3 and parts[1] == "mix" and parts[3] in ENV_SECTIONS:
        env_type = parts.pop(3)
        env_prefix = f"env.mix.{parts[2]}."
    key = ".".join(parts)

    if error["type"] == "missing":
        return f"{key} is required"
    if error["type"] == "extra_forbidden":
        return _explain_unknown_key(parts, env_type, env_prefix)
    message = error["msg"].removeprefix("Value error, ")
    if not key:
        return message
    if isinstance(error["input"], dict):
        return f"{key}: {message}"
    return f"{key}: {message}, got {error['input']!r}"


def _explain_unknown_key(parts: list[str], env_type: str | None, env_prefix: str) -> str:
    key = ".".join(parts)
    if key.startswith("eval.sets."):
        known = _keys(EvalSetConfig, ".".join(parts[:3]) + ".")
    elif env_type:
        known = [other for other in _keys() if not other.startswith("env.")]
        known += _keys(ENV_SECTIONS[env_type], env_prefix)
    else:
        known = _keys()

    in_mix = env_prefix != "env."
    is_weight = in_mix and parts[-1] == "weight"
    advice = f"Did you mean env.weights.{parts[2]}?" if is_weight else suggestion(key, known)
    shown = key if key.isprintable() else repr(key)
    scope = f" for env.type {env_type}" if env_type else ""
    return f"Unknown key {shown}{scope}. {advice}"
