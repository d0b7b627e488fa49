"""Turns the Python objects that a program gives to `Config` into plain data: code, tables and PEFT's `LoraConfig`."""

import logging
import math
from typing import Any

from rlray.objects import refer_to_code, refer_to_rows

logger = logging.getLogger(__name__)
_CODE_KEYS = {"reward", "function", "tools", "code", "render", "parse", "advantage", "objective"}
_ROW_KEYS = {"rows": "path", "eval_rows": "eval_path"}
# Their values are the user's own data, whatever keys those have.
_FREE_FORM_KEYS = {"options", "reset", "headers", "variables", "server_variables", "observation_rewards", "weights"}
# The fields of PEFT's config that are translated, or that have no bearing on training.
_KNOWN_TO_LORA = {"r", "lora_alpha", "target_modules", "use_rslora", "lora_dropout"}
_KNOWN_TO_LORA |= {"task_type", "inference_mode", "base_model_name_or_path", "revision", "fan_in_fan_out"}


def with_plain_values(data: dict[str, Any]) -> dict[str, Any]:
    plain = data | {name: _plain_section(data[name], name) for name in ("env", "eval", "loss") if name in data}
    curriculum = data.get("curriculum")
    if isinstance(curriculum, dict) and callable(curriculum.get("type")):
        plain["curriculum"] = curriculum | {"type": refer_to_code(curriculum["type"])}
    if type(data.get("lora")).__module__.startswith("peft."):
        plain["lora"] = _lora_section(data["lora"])
    return plain


def _plain_section(section: Any, prefix: str) -> Any:
    if not isinstance(section, dict):
        return section
    plain: dict[str, Any] = {}
    for name, value in section.items():
        if name in _ROW_KEYS and not prefix.endswith((".mix", ".sets")):
            if section.get(_ROW_KEYS[name]):
                raise ValueError(f"{prefix}: give {name} or {_ROW_KEYS[name]}, not both")
            plain[_ROW_KEYS[name]] = None if value is None else refer_to_rows(value)
        elif name in _FREE_FORM_KEYS:
            plain[name] = value
        elif name in _CODE_KEYS and isinstance(value, list | tuple):
            plain[name] = [_plain_code(item, f"{prefix}.{name}") for item in value]
        elif name in _CODE_KEYS:
            plain[name] = _plain_code(value, f"{prefix}.{name}")
        else:
            plain.setdefault(name, _plain_section(value, f"{prefix}.{name}"))
    if isinstance(plain.get("reward"), list):
        plain["reward"] = _with_lambdas_numbered(plain["reward"])
    return plain


def _plain_code(value: Any, key: str) -> Any:
    return refer_to_code(value) if callable(value) else _plain_section(value, key)


def _with_lambdas_numbered(rewards: list[Any]) -> list[Any]:
    """Each reward is logged under its name, and all lambdas have the same."""
    lambdas = [index for index, reward in enumerate(rewards) if isinstance(reward, str) and reward.endswith(">:lambda")]
    if len(lambdas) < 2:
        return rewards
    return [f"{reward}_{index}" if index in lambdas else reward for index, reward in enumerate(rewards)]


def _lora_section(config: Any) -> dict[str, Any]:
    if type(config).__name__ != "LoraConfig":
        raise ValueError(f"lora: of PEFT's configs, rlray takes LoraConfig, not {type(config).__name__}")
    defaults = type(config)().to_dict()
    for name, value in config.to_dict().items():
        if name not in _KNOWN_TO_LORA and value != defaults[name]:
            raise ValueError(f"lora: rlray has no equivalent of PEFT's {name}={value!r}")
    if config.lora_dropout:
        logger.warning(
            "lora_dropout is ignored: with dropout, the learner would score another policy than has sampled."
        )

    targets = config.target_modules
    if isinstance(targets, str) and targets != "all-linear":
        raise ValueError("lora: target_modules should be a list of names or 'all-linear', not a pattern")
    alpha = config.lora_alpha * (math.sqrt(config.r) if config.use_rslora else 1)
    if alpha != int(alpha):
        raise ValueError(f"lora: this scale needs an alpha of {alpha:g}, and lora.alpha is a whole number")
    section = {"rank": config.r, "alpha": int(alpha)}
    if targets == "all-linear":
        return section
    return section | {"targets": sorted(targets or ["q_proj", "v_proj"])}  # Those are PEFT's own for most models.
