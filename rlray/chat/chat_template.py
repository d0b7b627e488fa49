"""Applies a chat template, and finds out by experiment which messages and tool calls it supports."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from transformers import PreTrainedTokenizerBase

from rlray.chat.call_formats import FORMATS, declared_formats
from rlray.chat.reasoning import ThinkingFormat, move_thinking_to_key, needs_thinking_key
from rlray.chat.tool_calls import CallParser, complete_schema
from rlray.data.history import Message, ToolCall, assistant, system, tool_result, user
from rlray.errors import TaskError, UserError
from rlray.models.template import SENTINEL, apply_template

logger = logging.getLogger(__name__)

Schemas = Sequence[dict[str, Any]]
"""The JSON schemas of the tools that a model may call."""

RESULT_SENTINEL = SENTINEL[::-1]
"""A second sentinel, which stands for the result of a tool call."""

# A tool and a call of it. They are rendered to see how a template writes tools and calls.
_EXAMPLE_PARAMETERS = {"count": {"type": "integer", "description": "a"}, "text": {"type": "string", "description": "b"}}
_EXAMPLE_TOOLS = [
    complete_schema({"name": "probe", "description": SENTINEL, "parameters": {"properties": _EXAMPLE_PARAMETERS}})
]
_EXAMPLE_CALL = ToolCall("probe", {"count": 1, "text": "a b"}, "0" * 9)

# Anything that looks like a special token, and the end of the text.
_SPECIAL_TOKEN_OR_END = re.compile(r"<[^<>]+>|\[[A-Z_/]+\]|</s>|\Z")


class ChatTemplate:
    """A tokenizer's chat template, together with the run's values for its variables."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, arguments: Mapping[str, Any]) -> None:
        if not tokenizer.chat_template:
            raise UserError(
                f"model: the tokenizer in {tokenizer.name_or_path} has no chat template. "
                "Set chat.template to plain for text or token ids as they are, or to a Jinja file."
            )
        self.source: str = tokenizer.get_chat_template()
        self.thinking_format = ThinkingFormat.of(self.source)
        self._tokenizer = tokenizer
        self._arguments = dict(arguments)
        self._needs_thinking_key = needs_thinking_key(self.source)

        for name in self._arguments:
            if not re.search(rf"\b{re.escape(name)}\b", self.source):
                logger.warning("chat.arguments.%s has no effect: the chat template does not use it.", name)
        if self._drops_sentinel([user(SENTINEL)]):
            raise UserError("chat.template: the template leaves out the user's message. It should print `messages`.")
        self._drops_system_message = self._drops_sentinel([system(SENTINEL), user("a")])
        # Some templates read only the first system message, and some only the last.
        drops_first = self._drops_sentinel([system(SENTINEL), user("a"), assistant("b"), system("d"), user("c")])
        drops_last = self._drops_sentinel([system("d"), user("a"), assistant("b"), system(SENTINEL), user("c")])
        self._keeps_one_system_message = drops_first or drops_last

    def render(self, messages: list[Message], tools: Schemas, now: datetime, add_generation_prompt: bool) -> str:
        """Renders a conversation as text, and changes it only as far as the template needs.

        The first of these that the template accepts is used: the messages as they are; with later system messages as
        user messages, and neighbours of one role joined; and with the first system message as a user message too.
        """
        if self._keeps_one_system_message:
            messages = _system_as_user(messages, keep_first=True)
        has_system_message = any(message.role == "system" for message in messages)
        if not (has_system_message and self._drops_system_message):
            with contextlib.suppress(TaskError):
                return self._apply(messages, tools, now, add_generation_prompt)
            with contextlib.suppress(TaskError):
                joined = _join_same_role(_system_as_user(messages, keep_first=True))
                return self._apply(joined, tools, now, add_generation_prompt)
        joined = _join_same_role(_system_as_user(messages, keep_first=False))
        return self._apply(joined, tools, now, add_generation_prompt)

    @property
    def renders_calls(self) -> bool:
        """Whether the template prints tool calls and their results."""
        return self._rendered_example_call is not None

    @functools.cached_property
    def native_call_parser(self) -> CallParser | None:
        """The parser for the template's own call format. None if it lists no tools, or if no known format fits."""
        rendered_call = self._rendered_example_call
        if rendered_call is not None and self._lists_tools():
            parser = self._find_parser(rendered_call)
            if parser is not None:
                return parser
        logger.info("The chat template has no known format for tool calls, so the system message explains one.")
        return None

    @functools.cached_property
    def _rendered_example_call(self) -> str | None:
        """The text between a user's message and the result of the example call. None if the template omits either."""
        messages = [
            user(RESULT_SENTINEL),
            Message("assistant", tool_calls=(_EXAMPLE_CALL,)),
            tool_result(_EXAMPLE_CALL, RESULT_SENTINEL),
        ]
        try:
            text = self._apply(messages, _EXAMPLE_TOOLS, datetime.now(), add_generation_prompt=True)
        except TaskError:
            return None
        parts = text.split(RESULT_SENTINEL)
        if len(parts) == 3 and _EXAMPLE_CALL.name in parts[1]:
            return parts[1]
        return None

    def _lists_tools(self) -> bool:
        return SENTINEL in self._apply([user("a")], _EXAMPLE_TOOLS, datetime.now(), add_generation_prompt=True)

    def _find_parser(self, rendered_call: str) -> CallParser | None:
        """Returns the first parser that recovers the example call from the way that the template rendered it."""
        # The model's own part of that text starts and ends at special tokens, but at which ones is not known.
        boundaries = {0}
        for match in _SPECIAL_TOKEN_OR_END.finditer(rendered_call):
            boundaries.update(match.span())
        candidates = [rendered_call[start:end] for start, end in itertools.combinations(sorted(boundaries), 2)]

        expected_calls = (dataclasses.replace(_EXAMPLE_CALL, id=None),)
        for call_format in (*FORMATS, *declared_formats(self._tokenizer.response_template)):
            parser = CallParser(call_format, self.thinking_format)
            if any(parser.parse(text, _EXAMPLE_TOOLS).calls == expected_calls for text in candidates):
                return parser
        return None

    def _drops_sentinel(self, messages: list[Message]) -> bool:
        """Returns whether the template accepts these messages, but silently omits the one that holds the sentinel."""
        try:
            return SENTINEL not in self._apply(messages, (), datetime.now(), add_generation_prompt=True)
        except TaskError:
            return False

    def _apply(self, messages: Sequence[Message], tools: Schemas, now: datetime, add_generation_prompt: bool) -> str:
        """Renders exactly these messages. Raises TaskError if the template refuses them."""
        dicts = [message.to_dict() for message in messages]
        if self._needs_thinking_key:
            dicts = [move_thinking_to_key(message, self.thinking_format) for message in dicts]
        variables = {"add_generation_prompt": add_generation_prompt, "strftime_now": now.strftime} | self._arguments
        if tools:
            variables["tools"] = list(tools)
        return apply_template(self._tokenizer, dicts, **variables)


def _system_as_user(messages: list[Message], keep_first: bool) -> list[Message]:
    """Turns system messages into user messages. With `keep_first`, one that opens the conversation stays."""
    converted = []
    for index, message in enumerate(messages):
        stays = keep_first and index == 0
        if message.role == "system" and not stays:
            converted.append(dataclasses.replace(message, role="user"))
        else:
            converted.append(message)
    return converted


def _join_same_role(messages: list[Message]) -> list[Message]:
    """Joins consecutive messages of one role into a single message. Tool calls and their results stay separate."""
    joined = []
    for role, group in itertools.groupby(messages, lambda message: message.role):
        neighbours = list(group)
        if role == "tool" or any(message.tool_calls for message in neighbours):
            joined.extend(neighbours)
        else:
            content = "\n\n".join(message.content for message in neighbours)
            joined.append(dataclasses.replace(neighbours[0], content=content))
    return joined
