"""Turns a demonstration into the trajectory that the model would have left, had it given those replies itself."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import numpy as np

from rlray.chat.given_reply import reply_ids
from rlray.chat.renderer import Prompt, Renderer
from rlray.config import DemonstrationsConfig
from rlray.data.history import Message
from rlray.data.segment import Segment, common_prefix
from rlray.data.task import Task
from rlray.data.trajectory import Trajectory, Turn
from rlray.envs.base import row_prompt
from rlray.errors import TaskError
from rlray.tasks.demonstrations import is_trained


@dataclass(frozen=True)
class DemonstrationReader:
    """Gives each reply the context that it would have at inference.

    As in an episode, a prompt that extends the text so far continues its segment. If the template has rewritten an
    earlier turn, as when it drops old thinking, a new segment starts and shares what is unchanged.
    """

    renderer: Renderer
    stop_ids: Collection[int]
    context: int

    def read(
        self, task: Task, env: DemonstrationsConfig, run_tools: Sequence[dict[str, Any]], version: int = 0
    ) -> Trajectory:
        """The replies' tokens get `version`, and 0 for the log-prob that no sampler gave them. Raises a TaskError."""
        renderer = self.renderer.with_arguments(task.chat_arguments)
        history = row_prompt(task, env, run_tools)
        history.tools += run_tools
        now = datetime.now()
        segments: list[Segment] = []
        turns = []
        text = None  # Of the last segment.
        for data in task.demonstration:
            message = Message.from_dict(data)
            message = replace(message, special_tokens=message.special_tokens or bool(env.special_tokens))
            if is_trained(data):
                prompt = renderer.prompt(history, now)
                token_ids = reply_ids(renderer, history, prompt, message, self.stop_ids, now)
                _add_prompt(segments, text, prompt, renderer)
                segment = segments[-1]
                start = segment.length
                segment.add_sampled(token_ids, np.zeros(len(token_ids)), np.full(len(token_ids), version))
                if segment.length > self.context:
                    raise TaskError(
                        f"the demonstration has {segment.length} tokens or more, and the context holds {self.context}"
                    )
                turns.append(Turn(len(segments) - 1, start, segment.length, "stop"))
                text = prompt.text + renderer.decode(token_ids, prompt.keep_leading_space)
            history.append(message)
        return Trajectory(task.seed, history, segments, turns, "done", reward=0.0)


def _add_prompt(segments: list[Segment], text: str | None, prompt: Prompt, renderer: Renderer) -> None:
    """Makes the last segment end with `prompt`. `text` is what that segment spells so far."""
    last = segments[-1] if segments else Segment()
    if text is not None and prompt.text.startswith(text):
        last.add_context(renderer.encode(prompt.text.removeprefix(text), after=int(last.own["token_ids"][-1])))
        return
    token_ids = np.array([*prompt.start, *renderer.encode(prompt.text)], np.int32)
    shared = common_prefix(last.token_ids, token_ids)
    segments.append(Segment.after(last, shared))
    segments[-1].add_context(token_ids[shared:])
