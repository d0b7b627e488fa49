"""Samples an episode's replies, and records every token in the context in which it was sampled."""

import re
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from rlray.chat.renderer import Prompt, Renderer
from rlray.config import SamplingConfig
from rlray.data.history import History, Message, ToolCall
from rlray.data.task import derive_seed
from rlray.data.trajectory import Segment, Turn
from rlray.engines.base import Completion, TokenIds
from rlray.errors import ContextFullError

# The form of a tool call's id that the strictest templates demand.
_CALL_ID = re.compile(r"[A-Za-z0-9]{9}")


class Sampler(Protocol):
    """The part of an engine that episodes use."""

    async def generate(self, prompt: TokenIds, sampling: SamplingConfig, seed: int) -> Completion: ...


@dataclass(frozen=True)
class _SegmentText:
    """What a segment's tokens spell, in the form of a Prompt: any leading ids, and the text after them."""

    start: tuple[int, ...]
    text: str


class EpisodeRecorder:
    """The model as one episode sees it: a conversation goes in, a reply comes out, and the tokens are recorded.

    If a prompt extends the text of a segment, the segment's ids are kept and only the rest is encoded. Otherwise the
    earlier context has changed, as when a template drops old thinking, and a new segment starts.
    """

    def __init__(self, sampler: Sampler, renderer: Renderer, context: int, sampling: SamplingConfig, seed: int) -> None:
        self.sampling = sampling
        self.seed = seed
        self.segments: list[Segment] = []
        self.turns: list[Turn] = []
        self._sampler = sampler
        self._renderer = renderer
        self._context = context
        self._segment_texts: list[_SegmentText] = []
        self._requests = 0
        self._now = datetime.now()  # A template that prints the date prints the same one in every turn.

    @property
    def sampled_tokens(self) -> int:
        return sum(turn.end - turn.start for turn in self.turns)

    async def chat(self, history: History, max_tokens: int | None = None) -> Message:
        """Samples the next reply. If the last message is unfinished, the reply is that message with its continuation.

        `max_tokens` can only lower the run's limit. Tool calls are parsed only if the history has tools.
        """
        sampling = self.sampling
        if max_tokens is not None:
            sampling = sampling.model_copy(update={"max_tokens": min(max_tokens, sampling.max_tokens)})
        history = History(history, history.tools)  # The caller may change its own while the engine samples.
        prompt = self._renderer.prompt(history, self._now)
        index = self._segment_extended_by(prompt)
        kept_ids, new_ids = self._encode(prompt, index)
        prompt_ids = np.concatenate([kept_ids, np.array(new_ids, np.int32)])
        if len(prompt_ids) >= self._context:
            raise ContextFullError(f"the prompt has {len(prompt_ids)} tokens, and the context holds {self._context}")

        seed = derive_seed(self.seed, self._requests)
        self._requests += 1
        completion = await self._sampler.generate(prompt_ids, sampling, seed)
        reply, text = self._decode(history, prompt, completion, seed)

        # A concurrent call may have extended the segment meanwhile. This turn then needs a segment of its own.
        if index is None or len(self.segments[index].token_ids) != len(kept_ids):
            index = len(self.segments)
            self.segments.append(Segment())
            self._segment_texts.append(_SegmentText(prompt.start, text))
        else:
            self._segment_texts[index] = _SegmentText(prompt.start, text)
        segment = self.segments[index]
        segment.add_context(prompt_ids[len(segment.token_ids) :])
        segment.add_sampled(completion.token_ids, completion.logprobs, completion.versions)
        self.turns.append(Turn(index, len(prompt_ids), len(segment.token_ids), completion.finish_reason))
        return reply

    def _segment_extended_by(self, prompt: Prompt) -> int | None:
        """Returns the index of the longest segment that the prompt starts with. Of equal ones, the latest."""
        matches = [
            (len(known.text), index)
            for index, known in enumerate(self._segment_texts)
            if known.start == prompt.start and prompt.text.startswith(known.text)
        ]
        if not matches:
            return None
        _, index = max(matches)
        return index

    def _encode(self, prompt: Prompt, index: int | None) -> tuple[NDArray[np.int32], list[int]]:
        """Returns a prompt's ids in two parts: those kept from segment `index` as they are, and the newly encoded."""
        if index is None:
            return np.array(prompt.start, np.int32), self._renderer.encode(prompt.text)
        kept_ids = self.segments[index].token_ids
        new_text = prompt.text[len(self._segment_texts[index].text) :]
        return kept_ids, self._renderer.encode(new_text, after=int(kept_ids[-1]))

    def _decode(self, history: History, prompt: Prompt, completion: Completion, seed: int) -> tuple[Message, str]:
        """Returns the reply, and the text with which later prompts will spell this prompt and this reply."""
        sampled_ids = completion.token_ids.tolist()  # The tokenizer takes lists.
        stopped = completion.finish_reason == "stop"
        reply_ids = sampled_ids[:-1] if stopped else sampled_ids
        reply = _with_call_ids(self._renderer.reply(prompt, reply_ids), seed)
        text = prompt.text + self._renderer.decode(sampled_ids, prompt.keep_leading_space)
        if reply.tool_calls and stopped:
            stop_text = self._renderer.decode(sampled_ids[-1:])
            if stop_text:
                # The template writes a tool call in its own spacing. Its text then stands for the sampled ids.
                text = self._renderer.restated(history, prompt, reply, stop_text, self._now) or text
        return reply, text


def _with_call_ids(reply: Message, seed: int) -> Message:
    """Gives each tool call an id of its own. One that the model wrote is kept, since the call's result repeats it."""
    calls: list[ToolCall] = []
    for index, call in enumerate(reply.tool_calls):
        is_valid = isinstance(call.id, str) and _CALL_ID.fullmatch(call.id)
        if is_valid and all(call.id != earlier.id for earlier in calls):
            calls.append(call)
        else:
            digits = f"{derive_seed(seed, index):09x}"
            calls.append(replace(call, id=digits[-9:]))
    return replace(reply, tool_calls=tuple(calls))
