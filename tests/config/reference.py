"""Prints docs/configuration.md from the config's types. `make format` runs it."""

import json
from typing import Literal, NamedTuple, get_args, get_origin

from rlray.config import (
    PLANNED_KEYS,
    AgentSection,
    CodeSection,
    CommandConfig,
    Config,
    DatasetConfig,
    DemonstrationsConfig,
    EnvSection,
    EvalConfig,
    EvalSetConfig,
    FunctionTool,
    InterpreterTool,
    LossConfig,
    McpTool,
    MixConfig,
    ObservationReward,
    OpenEnvConfig,
    RewardFunction,
    RowSettings,
    SteppedSection,
)
from rlray.config.errors import settings
from rlray.config.section import OnResume
from rlray.config.walk import on_resume_of

INTRODUCTION = r"""# Configuration

[Top level](#top-level) · [`env`](#env-of-any-type-but-a-mix) · [`chat`](#chat) · [`sampling`](#sampling) ·
[`train`](#train) · [`loss`](#loss) · [`teacher`](#teacher) · [`curriculum`](#curriculum) · [`lora`](#lora) ·
[`eval`](#eval) · [`checkpoint`](#checkpoint) ·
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

The column "On resume" says whether a key may differ when a run [resumes](runs.md#checkpoints-and-resuming). A
change to a fixed key is refused, though a file that it names may be in another folder.

This page is generated from the types in `rlray/config/` by `make format`.
"""
# A key of `env` is listed once, under the first of these that has it.
ENV_TITLES = {
    EnvSection: "`env` of any type but a mix",
    RowSettings: "`env` with rows",
    SteppedSection: "`env` for OpenEnv, an Env class or Gym",
    DatasetConfig: "`env` for a dataset or demonstrations",
    DemonstrationsConfig: "`env` for demonstrations",
    OpenEnvConfig: "`env` for OpenEnv",
    CodeSection: "`env` for your own code",
    AgentSection: "`env` for an agent or a command",
    CommandConfig: "`env` for a command",
    MixConfig: "`env` for a mix",
}
TITLES = ENV_TITLES | {
    Config: "Top level",
    FunctionTool: "`env.tools[]` for a function",
    InterpreterTool: "`env.tools[]` for the interpreter",
    McpTool: "`env.tools[]` for an MCP server",
}
# The sections that are items of a list or entries of a mapping in `env`, with the prefix of their keys.
ENV_ITEMS = {
    RewardFunction: "env.reward[].",
    ObservationReward: "env.observation_rewards.FIELD.",
    FunctionTool: "env.tools[].",
    InterpreterTool: "env.tools[].",
    McpTool: "env.tools[].",
}
RESUME_TEXTS = {
    OnResume.FIXED: "fixed",
    OnResume.FIXED_EVEN_IF_NEW: "fixed",
    OnResume.MAY_CHANGE: "may change",
    OnResume.RECORDED: "may change, and is recorded",
    OnResume.MAY_BE_UNSET: "may be set or unset",
    OnResume.MAY_MOVE_WITH_RUN: "may move with the run",
}


class Row(NamedTuple):
    """One key of the reference."""

    key: str
    section: type
    name: str

    @property
    def field(self):
        return self.section.model_fields[self.name]

    @property
    def on_resume(self):
        top_level = Config.model_fields[self.key.partition(".")[0]]
        return on_resume_of(self.field, on_resume_of(top_level, OnResume.FIXED))


def rows_of(section, prefix):
    return [Row(*setting) for setting in settings(section, prefix)]


def env_rows():
    rows = []
    listed = []
    for section in ENV_TITLES:
        inherited = set()
        for base in listed:
            if issubclass(section, base):
                inherited.update(base.model_fields)
        rows += [row for row in rows_of(section, "env.") if row.name not in inherited]
        listed.append(section)
    for section, prefix in ENV_ITEMS.items():
        rows += rows_of(section, prefix)
    return rows


def all_rows():
    """Every key once. Evaluation's `sampling` gets one row each time, since its keys are listed under `sampling`."""
    first, *others = [row for row in rows_of(Config, "") if not row.key.startswith("env.")]
    rows = [first, *env_rows(), *others, *rows_of(EvalSetConfig, "eval.sets.NAME.")]
    rows = [row for row in rows if ".sampling." not in row.key]
    rows.append(Row("eval.sampling", EvalConfig, "sampling"))
    rows.append(Row("eval.sets.NAME.sampling", EvalSetConfig, "sampling"))
    return rows


def default_text(row):
    if row.field.is_required():
        return "required"
    if row.name == "sampling":
        return "`{}`"
    default = row.field.default
    if row.key.startswith("loss."):  # The default preset fills some in.
        default = getattr(LossConfig(), row.key.removeprefix("loss."))
    planned = ", or [planned](sizing.md#settings-that-follow-the-plan)" if row.key in PLANNED_KEYS else ""
    return f"`{json.dumps(default)}`{planned}"


def meaning_text(field):
    """The field's description, after its choices unless the description names them all."""
    if get_origin(field.annotation) is not Literal:
        return field.description
    choices = [f"`{choice}`" for choice in get_args(field.annotation)]
    if len(choices) < 2 or all(choice in field.description for choice in choices):
        return field.description
    return f"{', '.join(choices[:-1])} or {choices[-1]}. {field.description}"


def table(section, rows):
    prefix = rows[0].key.rpartition(".")[0]
    title = TITLES.get(section, f"`{prefix}`")
    lines = [f"## {title}", "", section.__doc__, "", "| Key | Default | On resume | Meaning |", "|---|---|---|---|"]
    for row in rows:
        cells = [f"`{row.key}`", default_text(row), RESUME_TEXTS[row.on_resume], meaning_text(row.field)]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def page():
    rows_by_section = {}
    for row in all_rows():
        rows_by_section.setdefault(row.section, []).append(row)
    tables = [table(section, rows) for section, rows in rows_by_section.items()]
    return "\n".join([INTRODUCTION, *tables])


if __name__ == "__main__":
    print(page(), end="")
