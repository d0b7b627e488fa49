"""Runs trial episodes on a server for `rlray check`, and finds what would keep GRPO from learning there."""

import contextlib
import re
from dataclasses import dataclass, field
from typing import Any

from rlray.config import PLACEHOLDER, OpenEnvConfig
from rlray.data.observation import field_at
from rlray.data.task import Task, TaskSource
from rlray.envs.openenv.actions import ActionError
from rlray.envs.openenv.client import ServerError
from rlray.envs.openenv.env import NO_TASK, OpenEnv, connect_openenv
from rlray.envs.openenv.observations import without_incidentals

# The first task is run this many times.
REPEATS = 4
# This many tasks are compared, the first among them.
TASKS = 6
# The most made-up actions in one trial episode.
STEPS = 6
# Two words in a row, which a board or a list of moves does not have, and a server's mere greeting.
_PROSE = re.compile(r"(?<![\w/])(?:[A-Z]?[a-z]{2,}[ ,]+\w|[A-Z][a-z]{2,}[.!?]|[^\x00-\u024f]{4})|\?")
_GREETING = re.compile(r"[\w ]{0,30} (?:ready|initiali[sz]ed|reset)(?: successfully)?[.!]?")
NO_BASELINE = (
    "GRPO compares the episodes of a group as if they faced one problem, so its advantages will partly reward luck. "
    "Make the environment's reset use `seed`, or raise train.group_size to average the luck out."
)


@dataclass
class _Trace:
    """What one trial episode showed."""

    prompt: list[str]
    observations: list[dict[str, Any]]
    """The fields of each observation, the reset's first."""
    has_tools: bool
    rewards: list[float] = field(default_factory=list)
    hidden: list[Any] = field(default_factory=list)
    """What the prompt does not show: the server's state, and its answers to fixed actions."""


async def compare_resets(config: OpenEnvConfig, tasks: TaskSource) -> list[str]:
    """Returns warnings for `rlray check`. It sends a few made-up actions in a few episodes, but calls no tool.

    It cannot see a secret that is not in the server's state, and that those actions do not touch.
    """
    trial_tasks = [tasks.task_at(0)] * REPEATS + [tasks.task_at(index) for index in range(1, TASKS)]
    traces = []
    async with connect_openenv(config) as open_env:
        for task in trial_tasks:
            async with open_env(task) as env:
                traces.append(await _run_trial(env, task))

    first = traces[0]
    warnings = _seed_warnings(traces[:REPEATS], traces[REPEATS:])
    available = ", ".join(_field_paths(first.observations[0])) or "it has none"
    has_own_words = config.system_prompt or config.render or config.observation_template or trial_tasks[0].prompt
    if any(NO_TASK in text for text in first.prompt):
        warnings.append(
            "The server's reset gives the model no task. Take prompts from a dataset (env.path), or choose among the "
            f"reset's fields with env.observation_fields: {available}."
        )
    elif not has_own_words and not _sets_a_task(first.observations[0]):
        warnings.append(
            f"The first observation seems to set no task: it has no words about a goal, only {available}. "
            "Say what to do in env.system_prompt, or take prompts from a dataset (env.path)."
        )
    if not first.has_tools:
        warnings += _missing_field_warnings(config, traces) + _cost_warnings(config, traces)
    return warnings


async def _run_trial(env: OpenEnv, task: Task) -> _Trace:
    history = await env.reset(task)
    trace = _Trace([message.content for message in history], [env.first_observation.fields], bool(history.tools))
    with contextlib.suppress(ServerError):  # A server need not tell its state.
        trace.hidden.append(without_incidentals(await env.session.state()))
    if trace.has_tools:
        return trace
    for index in range(STEPS):
        with contextlib.suppress(ServerError, ActionError):  # A server need not accept a made-up action.
            answer = await env.send_step(env.action_format.example(index))
            trace.rewards.append(answer.reward or 0)
            trace.observations.append(answer.fields)
            trace.hidden.append((without_incidentals(answer.fields), answer.reward, answer.done))
            if answer.done:
                break
    return trace


def _seed_warnings(same_task: list[_Trace], other_tasks: list[_Trace]) -> list[str]:
    first = same_task[0]
    if any(trace.prompt != first.prompt for trace in same_task):
        return [f"Resets with the same seed gave different first observations. {NO_BASELINE}"]
    if any(trace.hidden != first.hidden for trace in same_task):
        return [f"Resets with the same seed look alike, but the server hides randomness. {NO_BASELINE}"]
    if all(trace.prompt == first.prompt and trace.hidden == first.hidden for trace in other_tasks):
        return [
            f"{TASKS} different tasks gave the same first observation, state and answers, so they seem to be one task "
            "repeated. GRPO would learn that task by heart, and evaluation would ask it again. "
            "See whether the server wants other reset arguments (env.reset, env.path or env.split)."
        ]
    return []


def _missing_field_warnings(config: OpenEnvConfig, traces: list[_Trace]) -> list[str]:
    """Returns a warning for each field that the config names and no observation had."""
    observations = []
    for trace in traces:
        observations += trace.observations
    paths_by_key = {
        "observation_fields": config.observation_fields or [],
        "observation_template": PLACEHOLDER.findall(config.observation_template or ""),
        "observation_rewards": list(config.observation_rewards),
    }
    warnings = []
    for key, paths in paths_by_key.items():
        for path in paths:
            if all(field_at(fields, path) is None for fields in observations):
                warnings.append(
                    f"env.{key}: none of {len(observations)} trial observations had the field {path}. "
                    f"The last had: {', '.join(_field_paths(observations[-1]))}"
                )
    return warnings


def _sets_a_task(observation: Any) -> bool:
    """Whether anything in a first observation reads like words to the model."""
    if isinstance(observation, str):
        return bool(_PROSE.search(observation)) and not _GREETING.fullmatch(observation)
    if isinstance(observation, dict):
        return any(_sets_a_task(value) for name, value in observation.items() if name != "metadata")
    return isinstance(observation, list) and any(map(_sets_a_task, observation))


def _cost_warnings(config: OpenEnvConfig, traces: list[_Trace]) -> list[str]:
    lowest = min((reward for trace in traces for reward in trace.rewards), default=0)
    if lowest >= min(0, config.invalid_reward):
        return []
    return [
        f"A valid action earned {lowest:g} in a trial, and a reply that is no action earns {config.invalid_reward:g}. "
        f"So gibberish can beat right moves. Set env.invalid_reward={lowest:g}, or lower."
    ]


def _field_paths(fields: dict[str, Any]) -> list[str]:
    """Returns the name of each field, a nested one as `a.b`."""
    paths = []
    for name, value in fields.items():
        if isinstance(value, dict):
            paths += [f"{name}.{inner}" for inner in _field_paths(value)]
        else:
            paths.append(name)
    return paths
