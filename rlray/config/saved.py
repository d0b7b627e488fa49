"""A run's own `config.yaml`, when it is given to a command."""

import json
from pathlib import Path
from typing import Any

from rlray.config.training import PRESETS, LossConfig

# Users edit config.yaml and train with it, so a resume is compared with this copy.
KEPT_SETTINGS = ".settings.json"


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
