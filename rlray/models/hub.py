"""Finds a model's files, downloading them only when they are not cached."""

import json
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError, HTTPError, LocalEntryNotFoundError

from rlray.errors import UserError
from rlray.hub_download import download_snapshot

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_WEIGHTS_PATTERN = "*.safetensors"
_CODE_PATTERN = "*.py"
_CONFIG_AND_TOKENIZER_PATTERNS = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_IGNORED_PATTERNS = ["original/*", "onnx/*", "consolidated*", "checkpoint-*"]


def model_folder(model: str, trust_remote_code: bool = False, weights: bool = True, commit: str | None = None) -> Path:
    """Returns the local folder of a model or an adapter, given its path or `NAME[@REVISION]` on the hub.

    A cached one causes no request. `commit` takes the place of the revision. A model's own code is downloaded only
    with `trust_remote_code`, and its weights only with `weights`.
    """
    patterns = [*_CONFIG_AND_TOKENIZER_PATTERNS, ADAPTER_WEIGHTS]
    if weights:
        patterns.append(_WEIGHTS_PATTERN)
    if trust_remote_code:
        patterns.append(_CODE_PATTERN)

    is_local = Path(model).exists()
    if is_local:
        folder = Path(model)
    elif model.startswith(("/", ".", "~")):
        raise UserError(f"model: the folder {model} does not exist")
    else:
        name, at, revision = model.partition("@")
        if at and not revision:
            raise UserError(f"model: {model} should have a branch, a tag or a commit after its @")
        wanted = commit or revision or None
        folder = _find_in_cache(name, wanted, patterns) or _download(name, wanted, patterns, commit is not None)

    missing = _first_missing_file(folder, with_weights=weights or is_local)
    if missing:
        raise UserError(f"model: {model} has no {missing}")
    return folder


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()


def has_full_weights(folder: Path) -> bool:
    return (folder / _SINGLE_FILE).is_file() or (folder / _INDEX_FILE).is_file()


def _first_missing_file(folder: Path, with_weights: bool) -> str | None:
    """Describes the first required file that the folder lacks, or returns None if it has them all."""
    if is_adapter(folder):
        return None if (folder / ADAPTER_WEIGHTS).is_file() else ADAPTER_WEIGHTS
    index = folder / _INDEX_FILE
    weight_files = {_SINGLE_FILE}
    if index.exists():
        try:
            weight_files = set(json.loads(index.read_text())["weight_map"].values())
        except (ValueError, KeyError):
            return f"readable {index.name}"

    required = ["config.json"]
    if not (folder / "tekken.json").is_file():  # That is all of a Mistral model's tokenizer.
        required.append("tokenizer_config.json")
    if with_weights:
        required += sorted(weight_files)
    for name in required:
        if not (folder / name).is_file():
            return name
    return None


def _lacks_code(folder: Path) -> bool:
    """Returns whether a module that the model's files name is absent, as after a download without trust_remote_code."""
    class_paths: list[str | None] = []
    for name in ("config.json", "tokenizer_config.json"):
        try:
            auto_map = json.loads((folder / name).read_bytes()).get("auto_map", {})
        except (FileNotFoundError, ValueError):  # If that is an error, it is reported when the file is loaded.
            continue
        entries = auto_map.values() if isinstance(auto_map, dict) else auto_map
        for entry in entries:
            if isinstance(entry, list):
                class_paths.extend(entry)
            else:
                class_paths.append(entry)
    # Transformers itself fetches code from another repository, which is written as "repository--module.Class".
    modules = {path.partition(".")[0] for path in class_paths if path and "--" not in path}
    return not all((folder / f"{module}.py").is_file() for module in modules)


def _find_in_cache(model: str, revision: str | None, patterns: list[str]) -> Path | None:
    """Returns the model's folder in the hub's cache, or None if any file that `patterns` ask for is not there."""
    try:
        path = snapshot_download(
            model, revision=revision, local_files_only=True, allow_patterns=patterns, ignore_patterns=_IGNORED_PATTERNS
        )
    except LocalEntryNotFoundError:
        return None
    except HFValidationError:
        raise UserError(f"model: {model} is neither a folder nor a hub name") from None
    folder = Path(path)
    if _first_missing_file(folder, with_weights=_WEIGHTS_PATTERN in patterns):
        return None
    if _CODE_PATTERN in patterns and _lacks_code(folder):
        return None
    return folder


def _download(model: str, revision: str | None, patterns: list[str], is_pinned: bool) -> Path:
    """A commit is pinned once the run has found the model, so a hub that cannot be reached now is taken to be down."""
    try:
        return download_snapshot(
            model, "model", revision, is_pinned, allow_patterns=patterns, ignore_patterns=_IGNORED_PATTERNS
        )
    except (OSError, HTTPError) as error:
        cause = str(error).strip().partition("\n")[0]
        wanted = f"its revision {revision}" if revision else "it"
        advice = "Check its name, and for a gated model HF_TOKEN."
        raise UserError(f"model: {model} is no folder, and the hub did not give {wanted}. {advice} ({cause})") from None
