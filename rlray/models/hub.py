"""Finds a model's files, downloading them only when they are not cached."""

import json
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError
from huggingface_hub.utils import disable_progress_bars

from rlray.errors import UserError

_WEIGHTS_PATTERN = "*.safetensors"
_CODE_PATTERN = "*.py"
_CONFIG_AND_TOKENIZER_PATTERNS = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_IGNORED_PATTERNS = ["original/*", "onnx/*", "consolidated*"]


def model_folder(model: str, trust_remote_code: bool = False, weights: bool = True) -> Path:
    """Returns the local folder of a model, given its hub name or its path. A cached model causes no request.

    The model's own code is downloaded only with `trust_remote_code`, and its weights only with `weights`.
    """
    patterns = list(_CONFIG_AND_TOKENIZER_PATTERNS)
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
        folder = _find_in_cache(model, patterns) or _download(model, patterns)

    missing = _first_missing_file(folder, with_weights=weights or is_local)
    if missing:
        raise UserError(f"model: {model} has no {missing}")
    return folder


def _first_missing_file(folder: Path, with_weights: bool) -> str | None:
    """Describes the first required file that the folder lacks, or returns None if it has them all."""
    index = folder / "model.safetensors.index.json"
    weight_files = {"model.safetensors"}
    if index.exists():
        try:
            weight_files = set(json.loads(index.read_text())["weight_map"].values())
        except (ValueError, KeyError):
            return f"readable {index.name}"

    required = ["config.json", "tokenizer_config.json"]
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
        except ValueError:  # The error is reported when the file is loaded.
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


def _find_in_cache(model: str, patterns: list[str]) -> Path | None:
    """Returns the model's folder in the hub's cache, or None if any file that `patterns` ask for is not there."""
    try:
        path = snapshot_download(
            model, local_files_only=True, allow_patterns=patterns, ignore_patterns=_IGNORED_PATTERNS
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


def _download(model: str, patterns: list[str]) -> Path:
    try:
        with disable_progress_bars():
            return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=_IGNORED_PATTERNS))
    except OSError as error:
        cause = str(error).strip().partition("\n")[0]
        advice = "Check its name, and for a gated model HF_TOKEN."
        raise UserError(f"model: {model} is no folder, and the hub did not give it. {advice} ({cause})") from None
