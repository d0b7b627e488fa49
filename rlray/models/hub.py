"""Finds a model's files, downloading them only when they are not cached."""

import json
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError
from huggingface_hub.utils import disable_progress_bars

from rlray.errors import UserError

_WEIGHTS = "*.safetensors"
_WANTED = ["*.json", _WEIGHTS, "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_UNWANTED = ["original/*", "onnx/*", "consolidated*"]


def model_folder(model: str, trust_remote_code: bool = False, weights: bool = True) -> Path:
    """The local folder of a hub name or a path. A cached model causes no request. Only trusted code is fetched."""
    wanted = [*_WANTED, "*.py"] if trust_remote_code else _WANTED
    wanted = [pattern for pattern in wanted if weights or pattern != _WEIGHTS]
    if Path(model).exists():
        folder = Path(model)
    elif model.startswith(("/", ".", "~")):
        raise UserError(f"model: the folder {model} does not exist")
    else:
        folder = _cached(model, wanted) or _download(model, wanted)
    if missing := _missing(folder, weights or Path(model).exists()):
        raise UserError(f"model: {model} has no {missing}")
    return folder


def _missing(folder: Path, with_weights: bool) -> str | None:
    index = folder / "model.safetensors.index.json"
    try:
        weights = set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    except (ValueError, KeyError):
        return f"readable {index.name}"
    for name in ("config.json", "tokenizer_config.json", *sorted(weights if with_weights else ())):
        if not (folder / name).is_file():
            return name
    return None


def _lacks_code(folder: Path) -> bool:
    """Whether a module that the model's files name is absent, as after a download without trust_remote_code."""
    classes: list[str | None] = []
    for name in ("config.json", "tokenizer_config.json"):
        try:
            named = json.loads((folder / name).read_bytes()).get("auto_map", {})
        except ValueError:  # Loading the file will say so.
            continue
        for entry in named.values() if isinstance(named, dict) else named:
            classes += entry if isinstance(entry, list) else [entry]
    # Transformers itself fetches code from another repository, which is written as "repository--module.Class".
    modules = {name.partition(".")[0] for name in classes if name and "--" not in name}
    return not all((folder / f"{module}.py").is_file() for module in modules)


def _cached(model: str, wanted: list[str]) -> Path | None:
    try:
        folder = Path(snapshot_download(model, local_files_only=True, allow_patterns=wanted, ignore_patterns=_UNWANTED))
    except LocalEntryNotFoundError:
        return None
    except HFValidationError:
        raise UserError(f"model: {model} is neither a folder nor a hub name") from None
    return None if _missing(folder, _WEIGHTS in wanted) or ("*.py" in wanted and _lacks_code(folder)) else folder


def _download(model: str, wanted: list[str]) -> Path:
    try:
        with disable_progress_bars():
            return Path(snapshot_download(model, allow_patterns=wanted, ignore_patterns=_UNWANTED))
    except OSError as error:
        cause = str(error).strip().partition("\n")[0]
        advice = "Check its name, and for a gated model HF_TOKEN."
        raise UserError(f"model: {model} is no folder, and the hub did not give it. {advice} ({cause})") from None
