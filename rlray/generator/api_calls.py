"""Answers the calls that an episode's agent makes through the endpoint."""

import asyncio
import json
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence

from rlray.config import SamplingConfig
from rlray.data.history import History, Message, ToolCall
from rlray.endpoint.calls import Answer, Call, split_reasoning
from rlray.errors import LimitError
from rlray.generator.recorder import Sampled

logger = logging.getLogger(__name__)
# Samples a reply to a conversation, with at most so many tokens and with further stop strings.
Sample = Callable[[History, int | None, Sequence[str]], Awaitable[Sampled]]
# What is left of a reply after any agent's round trip: its position, its text without reasoning, and its calls.
_Outline = tuple[int, str, str]


class ApiCalls:
    """An agent sends earlier replies back in its own spelling. Each is recognised, and replaced by what was sampled.

    So its conversation stays one segment, wherever it would with `llm.chat`.

    A reply whose tool calls come back as text, as smolagents sends them, is not recognised, and starts a new segment.
    """

    def __init__(self, sample: Sample, sampling: SamplingConfig, notices: set[str]) -> None:
        """`notices` has what has been said already, in any episode."""
        self.limit: LimitError | None = None
        """The limit that the latest call was refused for."""
        self._sample = sample
        self._sampling = sampling
        self._notices = notices
        self._replies: defaultdict[_Outline, list[tuple[list[Message], Message]]] = defaultdict(list)
        """The replies with an outline, each after the messages that it answered."""

    async def answer(self, call: Call) -> list[Answer]:
        self._give_notices(call)
        prompt = call.prompt()
        messages = self._as_sampled(list(prompt))
        history = History(messages, prompt.tools)
        choices = [self._sample(history, call.max_tokens, call.stop) for _ in range(call.choices)]
        results = await asyncio.gather(*choices, return_exceptions=True)
        sampled = [result for result in results if isinstance(result, Sampled)]
        errors = [result for result in results if isinstance(result, BaseException)]
        # A budget may run out within the choices. Those that were sampled will be trained, so they are returned.
        self.limit = None
        for error in errors:
            if not isinstance(error, LimitError):
                raise error
            if not sampled:
                self.limit = error
                raise error

        prefill = history.unfinished_reply
        before = messages if prefill is None else messages[:-1]
        answers = [_answer(each, prefill or "") for each in sampled]
        for each, answer in zip(sampled, answers, strict=True):
            # The agent may or may not put back the prefill, and a stop string that closes a tag.
            for text in {answer.text, split_reasoning(each.message.content)[1]}:
                self._replies[_outline(len(before), text, answer.tool_calls)].append((before, each.message))
        return answers

    def _as_sampled(self, messages: list[Message]) -> list[Message]:
        restored: list[Message] = []
        for message in messages:
            candidates = []
            if message.role == "assistant" and not message.unfinished:
                text = split_reasoning(message.content)[1]
                candidates = self._replies.get(_outline(len(restored), text, message.tool_calls), [])
            if len(candidates) > 1:
                candidates = [candidate for candidate in candidates if candidate[0] == restored] or candidates
            if not candidates:
                restored.append(message)
                continue
            # Results name their calls by the ids that the agent has, which need not be the ones that it was given.
            same_ids = [reply for _, reply in candidates if _ids(reply) == _ids(message)]
            if same_ids:
                restored.append(same_ids[-1])
            else:
                _, latest = candidates[-1]
                restored.append(Message("assistant", latest.content, message.tool_calls))
        return restored

    def _give_notices(self, call: Call) -> None:
        used = {"frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}} | dict(self._sampling)
        if any(value != used[name] for name, value in call.sampling.items()):
            self._warn_once("The agent asks for its own sampling settings, such as a temperature. The run's are used.")
        if call.forced_tool or call.json_schema is not None:
            self._warn_once(
                "The agent forces a tool call or a JSON format. Constrained sampling would bias the ratios, so the "
                "model is only asked for that, in its system message, and may fail to comply."
            )
        if call.one_tool_call:
            self._warn_once("The agent asks for one tool call at a time. It gets all that the model makes.")

    def _warn_once(self, notice: str) -> None:
        if notice not in self._notices:
            self._notices.add(notice)
            logger.warning("%s", notice)


def _outline(position: int, text: str, calls: Sequence[ToolCall]) -> _Outline:
    return position, text.strip(), json.dumps([[call.name, call.arguments] for call in calls], sort_keys=True)


def _ids(message: Message) -> list[str | None]:
    return [call.id for call in message.tool_calls]


def _answer(sampled: Sampled, prefill: str) -> Answer:
    reasoning, text = split_reasoning(sampled.message.content.removeprefix(prefill))
    turn = sampled.turn
    return Answer(
        text.removesuffix(sampled.stop_string or ""),
        reasoning,
        sampled.message.tool_calls,
        hit_length=turn.finish_reason == "length",
        stop_string=sampled.stop_string,
        prompt_tokens=turn.start,
        completion_tokens=turn.end - turn.start,
    )
