"""Rehearses an agent for `rlray check`: one episode with scripted replies, and what its history costs in tokens."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from typing import Any

from rlray.chat.given_reply import reply_ids
from rlray.chat.renderer import Renderer
from rlray.chat.tool_calls import complete_schema
from rlray.config import SamplingConfig
from rlray.data.history import History, Message, ToolCall, assistant
from rlray.data.segment import common_prefix
from rlray.data.task import Task
from rlray.engines.base import Completion, TokenIds
from rlray.errors import TaskError
from rlray.generator.env_runner import EnvRunner
from rlray.generator.recorder import EpisodeRecorder, Sampled

SHOWN_CALLS = 12
SHOWN_TOKENS = 12
_EXAMPLE_VALUES = {"string": "1", "integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}


class _ScriptedRecorder(EpisodeRecorder):
    """Its model calls the first tool that it is offered once, and otherwise says 1."""

    def __init__(self, renderer: Renderer, context: int, sampling: SamplingConfig, stop_ids: Collection[int]) -> None:
        super().__init__(self, renderer, context, sampling, seed=0)
        self.calls: list[tuple[History, Sampled]] = []
        self._stop_ids = stop_ids
        self._has_called_a_tool = False
        self._next_reply: list[int] = []

    async def sample(self, history: History, max_tokens: int | None = None, stop: Sequence[str] = ()) -> Sampled:
        reply = assistant("1")
        if history.tools and not self._has_called_a_tool:
            self._has_called_a_tool = True
            reply = Message("assistant", tool_calls=(_example_call(history.tools[0]),))
        now = datetime.now()
        prompt = self._renderer.prompt(history, now)
        self._next_reply = reply_ids(self._renderer, history, prompt, reply, self._stop_ids, now)
        sampled = await super().sample(history, max_tokens, stop)
        self.calls.append((history, sampled))
        return sampled

    async def generate(self, prompt: TokenIds, sampling: SamplingConfig, seed: int) -> Completion:
        count = len(self._next_reply)
        return Completion(self._next_reply, [0.0] * count, [0] * count, "stop")


async def rehearse(
    runner: EnvRunner, task: Task, renderer: Renderer, context: int, sampling: SamplingConfig, stop_ids: Collection[int]
) -> tuple[list[str], str | None]:
    """Returns the lines that describe the episode, and why it failed, if it did."""
    recorder = _ScriptedRecorder(renderer, context, sampling, stop_ids)
    failure = None
    try:
        trajectory = await runner.run_episode(task, recorder)
        outcome = f"It ended as `{trajectory.ending}`, and the agent's own reward was {trajectory.reward}."
    except TaskError as error:
        failure = str(error)
        outcome = "It failed."
    lines = [
        f"Rehearsal of task {task.id}, with scripted replies:",
        *list(_call_lines(recorder, renderer))[:SHOWN_CALLS],
    ]
    segments = recorder.segments
    total = sum(segment.length for segment in segments)
    computed = total - sum(segment.shared for segment in segments)
    lines.append(
        f"  Calls: {len(recorder.calls)}. Segments: {len(segments)}, of {total} tokens. The learner computes "
        f"{computed}, and {recorder.sampled_tokens} are trained. {outcome}"
    )
    return lines, failure


def _example_call(tool: dict[str, Any]) -> ToolCall:
    function = complete_schema(tool)["function"]
    parameters = function["parameters"]
    arguments = {}
    for name in parameters.get("required", ()):
        schema = parameters["properties"].get(name, {})
        arguments[name] = schema["enum"][0] if schema.get("enum") else _EXAMPLE_VALUES.get(str(schema.get("type")), "1")
    return ToolCall(function["name"], arguments, "0" * 9)


def _call_lines(recorder: _ScriptedRecorder, renderer: Renderer) -> Iterator[str]:
    for number, (history, sampled) in enumerate(recorder.calls, start=1):
        turn = sampled.turn
        calls = sampled.message.tool_calls
        reply = f"a call of {calls[0].name}" if calls else "text"
        line = (
            f"  {number}. {len(history)} messages and {len(history.tools)} tools in {turn.start} tokens, then {reply}"
        )
        earlier = recorder.calls[: number - 1]
        if earlier and all(other.turn.segment != turn.segment for _, other in earlier):
            line += f". {_fork(recorder, renderer, history, sampled, earlier)}"
        yield line


def _fork(
    recorder: EpisodeRecorder,
    renderer: Renderer,
    history: History,
    sampled: Sampled,
    earlier: list[tuple[History, Sampled]],
) -> str:
    """Says where a call leaves the earlier call that it has most in common with, and whose doing that is."""
    token_ids = recorder.segments[sampled.turn.segment].token_ids[: sampled.turn.start]
    earlier_ids = [recorder.segments[other.turn.segment].token_ids[: other.turn.end] for _, other in earlier]
    shared, index = max((common_prefix(ids, token_ids), index) for index, ids in enumerate(earlier_ids))
    other_history, other = earlier[index]
    before = [*other_history, other.message]
    changed = [number for number, pair in enumerate(zip(before, history, strict=False), start=1) if pair[0] != pair[1]]
    if history.tools != other_history.tools:
        cause = "the agent offers other tools"
    elif changed:
        cause = f"the agent has another message {changed[0]}"
    elif len(history) < len(before):
        cause = "the agent goes back"
    else:
        cause = "the chat template rewrites earlier turns"
    shown = slice(shared, shared + SHOWN_TOKENS)
    was = renderer.decode(earlier_ids[index][shown].tolist())
    now = renderer.decode(token_ids[shown].tolist())
    return f"It forks from call {index + 1} after {shared} tokens, because {cause}: {was!r} became {now!r}"
