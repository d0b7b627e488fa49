"""The model as one episode sees it: messages in, a message out, and every token recorded as it was sampled."""

import itertools
from dataclasses import replace
from datetime import datetime
from typing import Protocol

import numpy as np

from rlray.chat.renderer import Renderer
from rlray.config import SamplingConfig
from rlray.data.history import History, Message
from rlray.data.task import derive_seed
from rlray.data.trajectory import Segment, Turn
from rlray.engines.base import Completion, TokenIds
from rlray.errors import ContextFullError


class Sampler(Protocol):
    async def generate(self, prompt: TokenIds, sampling: SamplingConfig, seed: int) -> Completion: ...


class EpisodeRecorder:
    """Where a prompt extends the text of a segment, its ids are kept and only the rest is encoded.

    Otherwise the earlier context has changed, as when a template drops old thinking, and a new segment starts.
    """

    def __init__(self, sampler: Sampler, chat: Renderer, context: int, sampling: SamplingConfig, seed: int) -> None:
        self._sampler, self._chat, self._context, self.sampling = sampler, chat, context, sampling
        self._seeds = (derive_seed(seed, call) for call in itertools.count())
        self._now = datetime.now()
        self._contents: list[tuple[tuple[int, ...], str]] = []
        """Each segment as the ids that it starts with and the text after them."""
        self.seed = seed
        self.segments: list[Segment] = []
        self.turns: list[Turn] = []

    async def chat(self, history: History, max_tokens: int | None = None) -> Message:
        """The next reply. If the last message is unfinished, the reply is that message with its continuation.

        `max_tokens` can only lower the run's limit. Calls are read only if the history has tools.
        """
        sampling = self.sampling
        if max_tokens is not None:
            sampling = sampling.model_copy(update={"max_tokens": min(max_tokens, sampling.max_tokens)})
        history = History(history, history.tools)  # The caller may change its own meanwhile.
        prompt = self._chat.prompt(history, self._now)
        extended = [
            (len(text), index)
            for index, (start, text) in enumerate(self._contents)
            if start == prompt.start and prompt.text.startswith(text)
        ]
        known, index = max(extended, default=(0, None))
        kept = np.array(prompt.start, np.int32) if index is None else self.segments[index].token_ids
        new_ids = self._chat.encode(prompt.text[known:], after=None if index is None else int(kept[-1]))
        ids = np.concatenate([kept, np.array(new_ids, np.int32)])
        if len(ids) >= self._context:
            raise ContextFullError(f"the prompt has {len(ids)} tokens, and the context holds {self._context}")

        seed = next(self._seeds)
        completion = await self._sampler.generate(ids, sampling, seed)

        sampled = completion.token_ids.tolist()  # For the tokenizer.
        stopped = completion.finish_reason == "stop"
        reply = _with_call_ids(self._chat.reply(prompt, sampled[:-1] if stopped else sampled), seed)
        text = prompt.text + self._chat.decode(sampled, prompt.mid_text)
        if reply.tool_calls and stopped and (stop := self._chat.decode(sampled[-1:])):
            # The template writes a call in its own spacing. Its text then stands for the sampled ids.
            text = self._chat.restated(history, prompt, reply, stop, self._now) or text
        content = (prompt.start, text)
        if index is None or len(self.segments[index].token_ids) != len(kept):  # Or a concurrent call extended it.
            index = len(self.segments)
            self.segments.append(Segment())
            self._contents.append(content)
        segment, self._contents[index] = self.segments[index], content
        segment.add_context(ids[len(segment.token_ids) :])
        segment.add_sampled(completion.token_ids, completion.logprobs, completion.versions)
        self.turns.append(Turn(index, len(ids), len(segment.token_ids), completion.finish_reason))
        return reply


def _with_call_ids(reply: Message, seed: int) -> Message:
    """Nine letters and digits, which is what the strictest templates demand."""
    ids = (f"{derive_seed(seed, index):09x}"[-9:] for index in itertools.count())
    return replace(reply, tool_calls=tuple(replace(call, id=next(ids)) for call in reply.tool_calls))
