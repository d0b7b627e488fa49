"""Finds out whether a task is one problem, and whether different tasks are different problems."""

import contextlib
import re
from dataclasses import dataclass, field
from typing import Any

from rlray.config import PLACEHOLDER, OpenEnvConfig
from rlray.data.fields import field_at
from rlray.data.task import Task, TaskSource
from rlray.envs.openenv.client import ServerError
from rlray.envs.openenv.env import NO_TASK, OpenEnvProvider

REPEATS, TASKS, STEPS = 4, 6, 6
# What differs between two episodes without being part of the problem.
_INCIDENTAL = re.compile(
    r"(^|_)((episode|session|request|run|trace)_id|uuid|seed|time|timestamp|elapsed|count|at)(_|$)"
)
NO_BASELINE = (
    "GRPO compares the episodes of a group as if they faced one problem, so its advantages will partly reward luck. "
    "Make the environment's reset use `seed`, or raise train.group_size to average the luck out."
)


@dataclass
class _Trace:
    prompt: list[str]
    fields: list[dict[str, Any]]
    """Each observation, the reset's first."""
    has_tools: bool
    hidden: list[Any] = field(default_factory=list)
    """The server's state, and what it answered to fixed actions."""


async def compare_resets(config: OpenEnvConfig, tasks: TaskSource) -> list[str]:
    """Warnings for `check`. It plays a few made-up actions in each of a few episodes, but calls no tool."""
    async with contextlib.aclosing(OpenEnvProvider(config)) as provider:
        await provider.start()
        same = [await _trace(provider, tasks.task_at(0)) for _ in range(REPEATS)]
        others = [await _trace(provider, tasks.task_at(index)) for index in range(1, TASKS)]
    first, traces, warnings = same[0], same + others, []
    if any(trace.prompt != first.prompt for trace in same):
        warnings.append(f"Resets with the same seed gave different first observations. {NO_BASELINE}")
    elif any(trace.hidden != first.hidden for trace in same):
        warnings.append(f"Resets with the same seed look alike, but the server hides randomness. {NO_BASELINE}")
    elif all((trace.prompt, trace.hidden) == (first.prompt, first.hidden) for trace in others):
        warnings.append(
            f"{TASKS} different tasks gave the same first observation, state and answers, so they seem to be one task "
            "repeated. GRPO would learn that task by heart, and evaluation would ask it again. "
            "See whether the server wants other reset arguments (env.reset, env.path or env.split)."
        )
    if any(NO_TASK in text for text in first.prompt):
        warnings.append(
            "The server's reset gives the model no task. Take prompts from a dataset (env.path), or choose among the "
            f"reset's fields with env.observation_fields: {', '.join(_paths(first.fields[0])) or 'it has none'}."
        )
    seen = [fields for trace in traces for fields in trace.fields]
    named = {
        "observation_fields": config.observation_fields or [],
        "observation_template": PLACEHOLDER.findall(config.observation_template or ""),
        "observation_rewards": list(config.observation_rewards),
    }
    if not first.has_tools:
        warnings += [
            f"env.{key}: none of {len(seen)} trial observations had the field {path}. The last had: "
            + ", ".join(_paths(seen[-1]))
            for key, paths in named.items()
            for path in paths
            if all(field_at(fields, path) is None for fields in seen)
        ]
    return warnings


async def _trace(provider: OpenEnvProvider, task: Task) -> _Trace:
    async with provider.open(task) as env:
        history = await env.reset(task)
        trace = _Trace([message.content for message in history], [env.first.fields], bool(history.tools))
        with contextlib.suppress(ServerError):  # A server need not tell its state.
            trace.hidden.append(_essence(await env.session.state()))
        for index in range(0 if trace.has_tools else STEPS):
            with contextlib.suppress(ServerError):  # Nor take a made-up action.
                answer = await env.session.call("step", env.actions.example(index))
                trace.fields.append(answer.fields)
                trace.hidden.append((_essence(answer.fields), answer.reward, answer.done))
                if answer.done:
                    break
    return trace


def _essence(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _essence(inner) for name, inner in value.items() if not _INCIDENTAL.search(name)}
    return list(map(_essence, value)) if isinstance(value, list) else value


def _paths(fields: dict[str, Any]) -> list[str]:
    return [
        path
        for name, value in fields.items()
        for path in ([f"{name}.{inner}" for inner in _paths(value)] if isinstance(value, dict) else [name])
    ]
