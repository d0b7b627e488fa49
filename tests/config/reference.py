"""Prints docs/configuration.md from the config's types. `make format` runs it."""

import itertools
import json
from typing import Literal, get_args, get_origin

from rlray.config import (
    CodeSection,
    Config,
    DatasetConfig,
    EnvSection,
    EvalSetConfig,
    FunctionTool,
    InterpreterTool,
    McpTool,
    MixConfig,
    ObservationReward,
    OpenEnvConfig,
    RewardFunction,
    RowSettings,
    SteppedSection,
)
from rlray.config.load import settings

INTRODUCTION = r"""# Configuration

[Top level](#top-level) · [`env`](#env-of-any-type-but-a-mix) · [`chat`](#chat) · [`sampling`](#sampling) ·
[`train`](#train) · [`loss`](#loss) · [`lora`](#lora) · [`eval`](#eval) · [`checkpoint`](#checkpoint) ·
[`generators`](#generators) · [`learner`](#learner) · [`precision`](#precision) · [`weights`](#weights) ·
[`cluster`](#cluster) · [`recovery`](#recovery) · [`monitor`](#monitor)

A config is a YAML file, in UTF-8 or in UTF-16 with a BOM, or the name of a shipped recipe. An unknown or repeated key
is an error. Input files are looked for beside the config and in the working folder; `output` is relative to the
working folder. In Python the same keys are the arguments of `rlray.Config`, with dicts for sections.

`1e-5` is a number; `010`, `1:30` and `2025-01-31` are text, unless the setting takes a number. Write LaTeX in single
quotes or a `|-` block, since double quotes make `\b` and `\f` escapes.

Any key can be overridden on the command line as `section.key=value`, where the value is YAML. But a setting that takes
text gets it as typed, `#` and `: ` included. `null` unsets it, and a value in quotes is read as YAML, which allows
`\n`.

The environment variable `RAY_ADDRESS` names a cluster to use in place of a private one. `RLRAY_CACHE` names the folder
for servers' virtual environments and vLLM's cache, by default `var/rlray` inside the Python environment.

This page is generated from the types in `rlray/config/` by `make format`.
"""
# A key of `env` is listed once, under the first of these that has it.
ENV_TITLES = {
    EnvSection: "`env` of any type but a mix",
    RowSettings: "`env` with rows",
    SteppedSection: "`env` for OpenEnv, an Env class or Gym",
    DatasetConfig: "`env` for a dataset",
    OpenEnvConfig: "`env` for OpenEnv",
    CodeSection: "`env` for your own code",
    MixConfig: "`env` for a mix",
}
TITLES = ENV_TITLES | {
    Config: "Top level",
    FunctionTool: "`env.tools[]` for a function",
    InterpreterTool: "`env.tools[]` for the interpreter",
    McpTool: "`env.tools[]` for an MCP server",
}
ITEMS = {
    RewardFunction: "env.reward[].",
    ObservationReward: "env.observation_rewards.FIELD.",
    **dict.fromkeys((FunctionTool, InterpreterTool, McpTool), "env.tools[]."),
}


def env_rows():
    listed = []
    for section in ENV_TITLES:
        inherited = {name for base in listed if issubclass(section, base) for name in base.model_fields}
        yield from (row for row in settings(section, "env.") if row[2] not in inherited)
        listed.append(section)
    for section, prefix in ITEMS.items():
        yield from settings(section, prefix)


def meaning(field):
    """With the choices, unless the description names them all."""
    choices = [f"`{each}`" for each in get_args(field.annotation)] if get_origin(field.annotation) is Literal else []
    if len(choices) < 2 or all(choice in field.description for choice in choices):
        return field.description
    return f"{', '.join(choices[:-1])} or {choices[-1]}. {field.description}"


def page():
    rows = [row for row in settings() if not row[0].startswith("env.")]
    rows = [*rows[:1], *env_rows(), *rows[1:], *settings(EvalSetConfig, "eval.sets.NAME.")]
    rows = [row for row in rows if not (row[0].startswith("eval.") and ".sampling." in row[0])]
    order = list(dict.fromkeys(section for _, section, _ in rows))
    lines = [INTRODUCTION]
    for section, grouped in itertools.groupby(sorted(rows, key=lambda row: order.index(row[1])), lambda row: row[1]):
        keys = [(key, section.model_fields[name]) for key, _, name in grouped]
        if "sampling" in section.model_fields and section is not Config:
            keys.append((keys[0][0].rpartition(".")[0] + ".sampling", section.model_fields["sampling"]))
        title = TITLES.get(section, f"`{keys[0][0].rpartition('.')[0]}`")
        lines += [f"## {title}\n\n{section.__doc__}\n\n| Key | Default | Meaning |\n|---|---|---|"]
        for key, field in keys:
            shown = {} if key.endswith(".sampling") else field.default
            lines.append(
                f"| `{key}` | {'required' if field.is_required() else f'`{json.dumps(shown)}`'} | {meaning(field)} |"
            )
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
