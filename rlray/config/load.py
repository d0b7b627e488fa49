"""Reads a config from YAML and `key=value` overrides."""

import contextlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rlray.config.errors import explain, known_keys, settings
from rlray.config.paths import anchor_paths
from rlray.config.resume import KEPT_SETTINGS
from rlray.config.schema import Config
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
        raise UserError("\n".join(explain(details) for details in error.errors())) from None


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
    sections = {key.partition(".")[0] for key in known_keys() if "." in key}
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
