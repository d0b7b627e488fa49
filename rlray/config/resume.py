"""Compares a config with the one that its run was started with, by the `OnResume` markers on the fields."""

import os
from typing import Any

from rlray.config.mix import UNMIXED, members, with_members
from rlray.config.paths import map_paths, submitted_path
from rlray.config.rewards import RewardFunction
from rlray.config.schema import Config
from rlray.config.section import OnResume
from rlray.config.training import LoraConfig, LossConfig
from rlray.config.walk import OMIT, Setting, map_settings
from rlray.objects import REFERENCE
from rlray.redaction import public_settings

KEPT_SETTINGS = ".settings.json"
"""The file in a run's folder that a resume is compared with. Users may edit `config.yaml` and train with it."""

_COMPARED = frozenset(OnResume) - {OnResume.MAY_CHANGE, OnResume.RECORDED}


def with_recorded_defaults(before: dict[str, Any], config: Config) -> Config:
    """Returns `config` with the defaults that a run was started with, whose saved settings are `before`.

    A file that names no loss meant `grpo` to the release that had no `auto`. Its run goes on under that.
    """
    config = with_recorded_rows(before, with_recorded_lora(before, config))
    if {config.loss.type, before["loss"]["type"]} == {"sft", "expert_iteration"}:  # Two names of one preset.
        return config.model_copy(update={"loss": config.loss.model_copy(update={"type": before["loss"]["type"]})})
    if config.loss.type != "auto" or before["loss"]["type"] != "grpo":
        return config
    default = LossConfig()
    own_keys = {key: value for key, value in config.loss if value != getattr(default, key)}
    return config.model_copy(update={"loss": LossConfig(type="grpo", **own_keys)})


def with_recorded_model(before: dict[str, Any], config: Config) -> Config:
    """Returns `config` with the commits and the `base_model` of the saved settings `before`, where it has none."""
    commits = before.get("commits", {}) | config.commits
    base_model = config.base_model
    if base_model is None and same_location(before["model"], before["output"], config.model, str(config.output)):
        base_model = before.get("base_model")
    return config.model_copy(update={"commits": commits, "base_model": base_model})


def with_recorded_lora(before: dict[str, Any], config: Config) -> Config:
    """Returns `config` with `lora.experts: auto` turned off, if it goes on from an adapter without experts."""
    if not config.lora.rank or config.lora.experts != "auto" or recorded_lora(before).experts:
        return config
    return config.model_copy(update={"lora": config.lora.model_copy(update={"experts": False})})


def with_recorded_rows(before: dict[str, Any], config: Config, branch: bool = False) -> Config:
    """Returns `config` with `env.row_rules: 1` where the saved run had those rules, so that it keeps its split.

    A branch keeps them only for a source of the same name, since other rows have no split to keep.
    """
    saved_envs = before["env"].get("mix") or {UNMIXED: before["env"]}
    changed = {}
    for name, env in members(config.env).items():
        saved = saved_envs.get(name, {})
        if not env.path or not saved.get("path") or saved.get("row_rules", 1) != 1:
            continue
        if not branch or os.path.basename(saved["path"]) == os.path.basename(env.path):
            changed[name] = env.model_copy(update={"row_rules": 1})
    return config.model_copy(update={"env": with_members(config.env, changed)})


def recorded_lora(before: dict[str, Any]) -> LoraConfig:
    """Returns the `lora` section of saved settings. A run from before `lora.experts` adapted none."""
    section = before["lora"]
    if section["rank"]:
        section = {"experts": False} | section
    return LoraConfig(**section)


def changed_meaning(before: dict[str, Any], config: Config) -> list[str]:
    """Returns one line for each setting that would make `config` another experiment than the saved `before`."""
    before = {"curriculum": {"type": "uniform"}} | _with_rewards_as_lists(before)  # The first release had none.
    after = _with_rewards_as_lists(config.to_dict())
    old = _values(before, *_COMPARED)
    new = _values(after, *_COMPARED)

    keys = old.keys() | _values(after, OnResume.FIXED_EVEN_IF_NEW).keys()
    for key in _values(before, OnResume.MAY_BE_UNSET):
        if old[key] is None or new.get(key) is None:
            keys.remove(key)
    for key in _values(before, OnResume.MAY_MOVE_WITH_RUN):
        if same_location(str(old[key]), before["output"], str(new[key]), after["output"]):
            keys.remove(key)

    return [f"{key}: {old.get(key)!r} -> {new.get(key)!r}" for key in sorted(keys) if old.get(key) != new.get(key)]


def recorded_changes(before: dict[str, Any], config: Config) -> list[tuple[str, Any, Any]]:
    """Returns the key, the old value and the new value of each RECORDED setting that differs from `before`."""

    def select(setting: Setting) -> Any:
        if setting.key.endswith(".reward") and isinstance(setting.value, list):
            return {str(index): function for index, function in enumerate(setting.value)}
        return setting.value if setting.on_resume is OnResume.RECORDED else OMIT

    def values(data: dict[str, Any]) -> dict[str, Any]:
        return flatten(map_settings(public_settings(_with_rewards_as_lists(data)), select))

    old = values(before)
    new = values(config.to_dict())
    keys = sorted(key for key in old.keys() | new.keys() if key.split(".")[0] != "eval")
    return [(key, old.get(key), new.get(key)) for key in keys if old.get(key) != new.get(key)]


def _with_rewards_as_lists(data: dict[str, Any]) -> dict[str, Any]:
    """A reward that is given options has to be written as a list, and is still the same reward."""

    def as_list(setting: Setting) -> Any:
        if setting.key.endswith(".reward") and setting.path_kind and isinstance(setting.value, str):
            return [RewardFunction(function=setting.value).model_dump()]
        return setting.value

    return map_settings(data, as_list)


def same_location(old: str, old_run: str, new: str, new_run: str) -> bool:
    """Whether a path is unchanged, or has moved together with its run.

    The last part of the path would not tell, since every run's final model is in a folder named `model`.
    """
    if old == new:
        return True
    old = submitted_path(old)
    new = submitted_path(new)
    # The first release recorded a job's input relative to the folder from which it was submitted.
    if new in (old, os.path.abspath(old) if os.path.exists(old) else old):
        return True
    if not all(os.path.isabs(path) for path in (old, old_run, new, new_run)):
        return False
    return os.path.relpath(old, old_run) == os.path.relpath(new, new_run)


def _values(data: dict[str, Any], *rules: OnResume) -> dict[str, Any]:
    """The values that are under one of these rules, by dotted key, in the form in which they are compared."""

    def select(setting: Setting) -> Any:
        return setting.value if setting.on_resume in rules else OMIT

    return flatten(map_settings(map_paths(data, _comparable_path), select))


def _comparable_path(setting: Setting, path: str) -> str:
    if setting.on_resume is OnResume.MAY_MOVE_WITH_RUN:
        return path
    if REFERENCE.fullmatch(path):
        return "<object>"  # Each run of the program has its own, so only their names are compared.
    return os.path.basename(path)  # A job has its own copy of each file.


def flatten(data: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """A config's plain data by dotted key."""
    flat: dict[str, Any] = {}
    for name, value in data.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat
