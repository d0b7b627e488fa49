"""What a config's `model` stands for: a full model, maybe with an adapter on it, each at one commit."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlray.config import Config
from rlray.errors import UserError
from rlray.models.hub import ADAPTER_CONFIG, has_full_weights, is_adapter, model_folder


@dataclass(frozen=True)
class ModelSource:
    """The local files of a run's model."""

    folder: Path
    """The folder of the full model. If `model` is an adapter, that is its base."""
    name: str
    """The full model's path, or its hub name without a revision."""
    commit: str | None
    """The full model's commit, if it is from the hub."""
    adapter: Path | None
    commits: Mapping[str, str]
    """The value of the setting `commits` that leads to these same files."""


def find_model(settings: Mapping[str, Any], weights: bool = True) -> ModelSource:
    """Finds or downloads the model of a config's plain data. With `weights=False`, only an adapter's are downloaded."""
    commits: dict[str, str] = {}

    def find(name: str) -> Path:
        commit = settings.get("commits", {}).get(name)
        folder = model_folder(name, settings["trust_remote_code"], weights, commit)
        if not os.path.exists(name):
            commits[name] = folder.name  # The hub's cache names a folder after its commit.
        return folder

    model = name = settings["model"]
    folder = find(model)
    adapter = folder if is_adapter(folder) else None
    base_model = settings.get("base_model")
    if adapter:
        name = base_model or _named_base(model, adapter)
        try:
            folder = find(name)
        except UserError as error:
            cause = str(error).removeprefix("model: ")
            raise UserError(f"model: {model} is an adapter, and base_model can name its base. But {cause}") from None
        if is_adapter(folder):
            raise UserError(f"model: {model} is an adapter, and so is its base {name}. Merge that one into its own.")
    elif base_model:
        raise UserError(f"base_model has no effect, since {model} is no adapter")

    if name not in commits:
        return ModelSource(folder, name, None, adapter, commits)
    return ModelSource(folder, name.partition("@")[0], commits[name], adapter, commits)


def find_teacher(config: Config, weights: bool = True) -> ModelSource:
    """As `find_model`, for `teacher.model`."""
    settings = {"model": config.teacher.model, "commits": config.commits, "trust_remote_code": config.trust_remote_code}
    try:
        return find_model(settings, weights)
    except UserError as error:
        raise UserError(f"teacher.model: {str(error).removeprefix('model: ')}") from None


def with_commits(config: Config, weights: bool) -> Config:
    """Returns the config with the commit of each hub name, so that every node and every later start reads the same."""
    commits = dict(find_model(config.to_dict(), weights).commits)
    if config.teacher.model:
        commits |= find_teacher(config, weights).commits
    return config.model_copy(update={"commits": commits})


def with_local_base(config: Config) -> Config:
    """If `model` is a local adapter of a local base, sets `base_model` to that. A job then ships it like any input."""
    adapter = Path(config.model)
    if config.base_model or not is_adapter(adapter):
        return config
    base = _named_base(config.model, adapter)
    if not os.path.exists(base):
        return config
    return config.model_copy(update={"base_model": os.path.abspath(base)})


def _named_base(model: str, adapter: Path) -> str:
    """Returns the base that an adapter's config names, in the form of the setting `model`."""
    if has_full_weights(adapter):
        raise UserError(
            f"model: {model} holds both an adapter and a full model, which may have it merged in already. "
            "To use the adapter, set base_model. To use the full model, name a folder without the adapter's files."
        )
    try:
        config = dict(json.loads((adapter / ADAPTER_CONFIG).read_bytes()))
    except (ValueError, TypeError):
        raise UserError(f"model: {model} has no readable {ADAPTER_CONFIG}") from None
    base = config.get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise UserError(f"model: the adapter {model} names no base. Set base_model.")
    revision = config.get("revision")
    return f"{base}@{revision}" if revision and not os.path.exists(base) else base
