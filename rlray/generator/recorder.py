"""Samples an episode's replies, and records every token in the context in which it was sampled."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from rlray.chat import incremental
from rlray.chat.renderer import Prompt, Renderer, is_closing_tag
from rlray.config import SamplingConfig
from rlray.data.history import History, Message, ToolCall
from rlray.data.segment import Segment, common_prefix
from rlray.data.task import derive_seed
from rlray.data.trajectory import Turn
from rlray.engines.base import Completion, TokenIds
from rlray.errors import ContextFullError
from rlray.redaction import redact

# The form of a tool call's id that the strictest templates demand.
_CALL_ID = re.compile(r"[A-Za-z0-9]{9}")
# An agent may hold several conversations at once. The last prompts of this many are kept, for the next to build on.
KEPT_CONVERSATIONS = 8
# A message of more characters than this for each token of the context is counted in pieces, until it is too long.
CHARACTERS_PER_TOKEN = 8
PIECE_CHARACTERS = 2**14
# The most tokens that cutting a text in two is taken to add.
TOKENS_OF_A_CUT = 8


class Sampler(Protocol):
    """The part of an engine that episodes use."""

    async def generate(self, prompt: TokenIds, sampling: SamplingConfig, seed: int) -> Completion: ...


class Sampled(NamedTuple):
    message: Message
    turn: Turn
    stop_string: str | None
    """The stop string that ended it, if one did."""


@dataclass(frozen=True)
class _SegmentText:
    """Recognises the prompts that extend a segment. All segments' texts together would be quadratic in the turns."""

    length: int
    last_reply: str
    """The end of the text. Comparing it rules out most prompts, without hashing them."""
    hash: int
    """Of the prompt's leading ids and the text after them."""

    @classmethod
    def of(cls, prompt: Prompt, text: str) -> Self:
        """`text` is the prompt's text with the reply."""
        return cls(len(text), text[len(prompt.text) :], hash((prompt.start, text)))

    def is_start_of(self, prompt: Prompt) -> bool:
        if not prompt.text.endswith(self.last_reply, 0, self.length):
            return False
        return hash((prompt.start, prompt.text[: self.length])) == self.hash


@dataclass(eq=False)
class _Conversation:
    """What a conversation's next turn can reuse of its last one."""

    rendered: incremental.Rendered | None = None
    encoded: incremental.Encoded | None = None
    """The last prompt that extended no segment."""
    segment: Segment = field(default_factory=Segment)
    segment_ids: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    """That segment's ids up to the end of the last turn."""

    @property
    def messages(self) -> list[Message]:
        return self.rendered.messages if self.rendered else []


class EpisodeRecorder:
    """The model as one episode sees it: a conversation goes in, a reply comes out, and the tokens are recorded.

    If a prompt extends the text of a segment, the segment's ids are kept and only the rest is encoded. Otherwise the
    earlier context has changed, as when a template drops old thinking, and a new segment starts. It shares its
    unchanged start with the conversation's last segment, and that start is neither rendered nor encoded again.
    """

    def __init__(
        self,
        sampler: Sampler,
        renderer: Renderer,
        context: int,
        sampling: SamplingConfig,
        seed: int,
        keep_call_text: bool = False,
    ) -> None:
        """With `keep_call_text`, a reply's tool calls also stay in its content."""
        self._keep_call_text = keep_call_text
        self.sampling = sampling
        self.seed = seed
        self.segments: list[Segment] = []
        self.turns: list[Turn] = []
        self._sampler = sampler
        self._renderer = renderer
        self._context = context
        self._segment_texts: list[_SegmentText] = []
        self._conversations = [_Conversation()]
        self._requests = 0
        self._now = datetime.now()  # A template that prints the date prints the same one in every turn.

    @property
    def sampled_tokens(self) -> int:
        return sum(turn.end - turn.start for turn in self.turns)

    async def chat(self, history: History, max_tokens: int | None = None) -> Message:
        """Samples the next reply. If the last message is unfinished, the reply is that message with its continuation.

        `max_tokens` can only lower the run's limit. Tool calls are parsed only if the history has tools.
        """
        return (await self.sample(history, max_tokens)).message

    async def sample(self, history: History, max_tokens: int | None = None, stop: Sequence[str] = ()) -> Sampled:
        """As `chat`, with further stop strings, and with what else there is to say of the reply."""
        sampling = self.sampling
        if stop:
            sampling = sampling.model_copy(update={"stop": (*(sampling.stop or ()), *stop)})
        if max_tokens is not None:
            sampling = sampling.model_copy(update={"max_tokens": min(max_tokens, sampling.max_tokens)})
        self._refuse_a_huge_message(history)
        # This is also a copy: the caller may change its own history while the engine samples.
        history = History(map(_without_secrets, history), history.tools)
        conversation = self._conversation_of(history)
        rendered = incremental.render(self._renderer, history, self._now, conversation.rendered)
        conversation.rendered = rendered
        prompt = rendered.prompt
        index = self._segment_extended_by(prompt)
        kept_ids, new_ids = self._encode(prompt, index, conversation)
        prompt_ids = np.concatenate([kept_ids, new_ids])
        if len(prompt_ids) >= self._context:
            raise ContextFullError(f"the prompt has {len(prompt_ids)} tokens, and the context holds {self._context}")

        seed = derive_seed(self.seed, self._requests)
        self._requests += 1
        completion = await self._sampler.generate(prompt_ids, sampling, seed)
        reply, text = self._decode(history, rendered, completion, seed)

        # A concurrent call may have extended the segment meanwhile. This turn then needs a segment of its own.
        if index is None or self.segments[index].length != len(kept_ids):
            index = len(self.segments)
            shared = common_prefix(conversation.segment_ids, prompt_ids)
            self.segments.append(Segment.after(conversation.segment, shared))
            self._segment_texts.append(_SegmentText.of(prompt, text))
        else:
            self._segment_texts[index] = _SegmentText.of(prompt, text)
        segment = self.segments[index]
        segment.add_context(prompt_ids[segment.length :])
        segment.add_sampled(completion.token_ids, completion.logprobs, completion.versions)
        conversation.segment = segment
        conversation.segment_ids = np.concatenate([prompt_ids, completion.token_ids])
        self.turns.append(Turn(index, len(prompt_ids), segment.length, completion.finish_reason))
        return Sampled(reply, self.turns[-1], completion.stop_string)

    def _refuse_a_huge_message(self, history: History) -> None:
        """Raises a ContextFullError for a message that fills the context, without rendering or encoding all of it.

        Replies are not looked at, since a template may drop their reasoning.
        """
        for message in history:
            text = message.content
            if message.role == "assistant" or len(text) <= max(PIECE_CHARACTERS, CHARACTERS_PER_TOKEN * self._context):
                continue
            tokens = 0
            for start in range(0, len(text), PIECE_CHARACTERS):
                tokens += len(self._renderer.encode(text[start : start + PIECE_CHARACTERS])) - TOKENS_OF_A_CUT
                if tokens >= self._context:
                    raise ContextFullError(
                        f"a {message.role} message has {len(text):,} characters, "
                        f"and the context holds {self._context} tokens"
                    )

    def _conversation_of(self, history: History) -> _Conversation:
        """Returns the conversation that `history` continues. If it only branches off one, that one is copied."""
        messages = list(history)
        common = {each: incremental.common_length(each.messages, messages) for each in self._conversations}
        closest = max(reversed(common), key=lambda each: common[each])
        if common[closest] == len(closest.messages):
            self._conversations.remove(closest)
        else:
            closest = replace(closest)
        self._conversations = [*self._conversations, closest][-KEPT_CONVERSATIONS:]
        return closest

    def _segment_extended_by(self, prompt: Prompt) -> int | None:
        """Returns the index of the longest segment that the prompt starts with. Of equal ones, the latest."""
        texts = enumerate(self._segment_texts)
        matches = [(known.length, index) for index, known in texts if known.is_start_of(prompt)]
        if not matches:
            return None
        _, index = max(matches)
        return index

    def _encode(
        self, prompt: Prompt, index: int | None, conversation: _Conversation
    ) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Returns a prompt's ids in two parts: those kept from segment `index` as they are, and the encoded rest."""
        if index is None:
            conversation.encoded = incremental.encode(self._renderer, prompt.text, conversation.encoded)
            return np.array(prompt.start, np.int32), conversation.encoded.ids
        kept_ids = self.segments[index].token_ids
        new_text = prompt.text[self._segment_texts[index].length :]
        return kept_ids, np.array(self._renderer.encode(new_text, after=int(kept_ids[-1])), np.int32)

    def _decode(
        self, history: History, rendered: incremental.Rendered, completion: Completion, seed: int
    ) -> tuple[Message, str]:
        """Returns the reply, and the text with which later prompts will spell this prompt and this reply."""

        def later_prompt(continued: History) -> Prompt:
            return incremental.render(self._renderer, continued, self._now, rendered).prompt

        prompt = rendered.prompt
        sampled_ids = completion.token_ids.tolist()  # The tokenizer takes lists.
        stopped = completion.finish_reason == "stop"
        last_text = self._renderer.decode(sampled_ids[-1:])
        ends_in_stop_id = stopped and completion.stop_string is None
        closes_a_tag = sampled_ids[-1] in self.sampling.stop_ids and is_closing_tag(last_text)
        reply_ids = sampled_ids[:-1] if ends_in_stop_id and not closes_a_tag else sampled_ids
        reply = self._renderer.reply(prompt, reply_ids, completion.stop_string, self._keep_call_text)
        reply = _with_call_ids(reply, seed)
        text = prompt.text + self._renderer.decode(sampled_ids, prompt.keep_leading_space)
        if reply.tool_calls and ends_in_stop_id and last_text and not (closes_a_tag or self._keep_call_text):
            # The template writes a tool call in its own spacing. Its text then stands for the sampled ids.
            text = self._renderer.restated(history, prompt, reply, last_text, later_prompt) or text
        return reply, text


def _without_secrets(message: Message) -> Message:
    """The model's own replies stay as they were sampled. It can have read no secret."""
    if message.role == "assistant":
        return message
    content = redact(message.content)
    return message if content == message.content else replace(message, content=content)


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
