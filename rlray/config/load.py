"""Reads a config from YAML and `key=value` overrides, and explains what is wrong with it."""

import difflib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rlray.config.env import ENV_SECTIONS
from rlray.config.evaluation import EvalSetConfig
from rlray.config.paths import anchor_paths, unmixed_key
from rlray.config.resume import KEPT_SETTINGS
from rlray.config.schema import Config
from rlray.config.section import Section
from rlray.config.training import PRESETS, LossConfig
from rlray.config.yaml_text import parse_yaml
from rlray.errors import UserError


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Loads a YAML file, or the shipped recipe of that name. Files it names are looked for beside it first."""
    path = _find(source)
    try:
        data = parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}") from None
    if not isinstance(data, dict):
        raise UserError(f"{path} should hold settings such as `model: ...`")
    # A section whose keys are all commented out is null.
    sections = {key.partition(".")[0] for key, _, _ in settings() if "." in key}
    data = {key: value for key, value in data.items() if value is not None or key not in sections}
    data = anchor_paths(data, path.absolute().parent)
    follow_its_run(data, path.absolute())
    leave_to_preset(data.get("loss"))
    for override in overrides:
        _override(data, override)
    try:
        return Config.model_validate(anchor_paths(data, Path.cwd(), path.absolute().parent))
    except ValidationError as error:
        raise UserError("\n".join(map(_explain, error.errors()))) from None


def _find(source: str | Path) -> Path:
    if Path(source).is_file():
        return Path(source)
    package = Path(__file__).parents[1]
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "configs"
    recipes = {path.stem: path for path in folder.glob("*.yaml")}
    if source not in recipes:
        raise UserError(f"{source} is neither a file nor a recipe. Recipes: {', '.join(sorted(recipes))}")
    return recipes[str(source)]


def _override(data: dict[str, Any], override: str) -> None:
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
    """A setting that takes text gets it as typed: YAML would cut it at a `#` and trip over `: `, `{{` or `*`."""
    key = re.sub(r"^eval\.sets\.[^.]+\.", "env.", unmixed_key(key))
    types = [section.model_fields[name].annotation for known, section, name in settings() if known == key]
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return any(each in (str, str | None, Path | str) for each in types) and text not in ("", "null") and not quoted


def settings(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, type[Section], str]]:
    """Each setting's dotted key, with its class and its name there."""
    for name, field in section.model_fields.items():
        if section is Config and name == "env":
            for env in ENV_SECTIONS.values():
                yield from settings(env, "env.")
        elif isinstance(field.default, Section):
            yield from settings(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, section, name


def _explain(error: ErrorDetails) -> str:
    parts = [str(part) for part in error["loc"]]
    kind = parts.pop(1) if len(parts) > 1 and parts[0] == "env" else None
    within = "env."
    if kind == "mix" and parts[1:2] == ["mix"] and len(parts) > 3 and parts[3] in ENV_SECTIONS:
        kind, within = parts.pop(3), f"env.mix.{parts[2]}."
    key = ".".join(parts)
    if error["type"] == "missing":
        return f"{key} is required"
    if error["type"] == "extra_forbidden":
        known = [known for known, _, _ in settings() if not (kind and known.startswith("env."))]
        known += [known for known, _, _ in settings(ENV_SECTIONS[kind], within)] if kind else []
        if key.startswith("eval.sets."):
            known = [key for key, _, _ in settings(EvalSetConfig, ".".join([*parts[:3], ""]))]
        scope = f" for env.type {kind}" if kind else ""
        shown = key if key.isprintable() else repr(key)
        meant = f"env.weights.{parts[2]}" if within != "env." and parts[-1] == "weight" else _nearest(key, known)
        return f"Unknown key {shown}{scope}. Did you mean {meant}?"
    message = error["msg"].removeprefix("Value error, ")
    if not key:
        return message
    return f"{key}: {message}" if isinstance(error["input"], dict) else f"{key}: {message}, got {error['input']!r}"


def _nearest(key: str, known: list[str]) -> str:
    name = key.rpartition(".")[2].replace("learning_rate", "lr")
    misplaced = [candidate for candidate in known if candidate.rpartition(".")[2] == name]
    sections = [candidate.rpartition(".")[0] for candidate in known if "." in candidate]
    return difflib.get_close_matches(key, misplaced or known + sections, n=1, cutoff=0)[0]


def follow_its_run(data: dict[str, Any], path: Path) -> None:
    """The run may have been copied or moved. An `output` that was edited stays."""
    kept = path.with_name(KEPT_SETTINGS)
    if path.name == "config.yaml" and kept.is_file() and json.loads(kept.read_bytes())["output"] == data.get("output"):
        data["output"] = str(path.parent)


def leave_to_preset(loss: Any) -> None:
    """A run's saved config spells its preset out, which would leave another `loss.type` nothing to fill in."""
    keys = {key for preset in PRESETS.values() for key in preset}
    if isinstance(loss, dict) and loss.keys() >= keys and (kind := str(loss.get("type"))) in PRESETS:
        implied = dict(LossConfig.model_validate({"type": kind}))
        for key in [key for key in keys if loss[key] == implied[key]]:
            del loss[key]
