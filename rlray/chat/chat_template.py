"""Applies a chat template, and finds out by experiment which messages and tool calls it supports."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import logging
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Self

import jinja2
from transformers import PreTrainedTokenizerBase

from rlray.chat.call_formats import FORMATS, LFM_START, declared_formats, lfm_call_text
from rlray.chat.reasoning import (
    TOKEN_LIKE,
    ExampleReply,
    find_thinking_format,
    move_thinking_to_key,
    needs_thinking_key,
    with_native_thinking,
)
from rlray.chat.tool_calls import CallParser, complete_schema
from rlray.data.history import Message, ToolCall, assistant, system, tool_result, user
from rlray.errors import TaskError, UserError
from rlray.models.template import SENTINEL, apply_template

logger = logging.getLogger(__name__)

Schemas = Sequence[dict[str, Any]]
"""The JSON schemas of the tools that a model may call."""

RESULT_SENTINEL = SENTINEL[::-1]
"""A second sentinel, which stands for the result of a tool call."""
# Stands in for an empty message while a template renders it, and is then removed.
_FILLER = f"x{SENTINEL[5:]}x{SENTINEL[:5]}x"

# Whether the template leaves a message out is remembered for this many sequences of roles.
MAX_OUTLINES = 1024
# A template may leave out a message that has at least this many after it, if it has shown it until then.
SHORTEST_WINDOW = 4

# A tool and a call of it. They are rendered to see how a template writes tools and calls.
_EXAMPLE_PARAMETERS = {"count": {"type": "integer", "description": "a"}, "text": {"type": "string", "description": "b"}}
_EXAMPLE_TOOLS = [
    complete_schema({"name": "probe", "description": SENTINEL, "parameters": {"properties": _EXAMPLE_PARAMETERS}})
]
_EXAMPLE_CALL = ToolCall("probe", {"count": 1, "text": "a b"}, "0" * 9)

# Anything that looks like a special token, and the end of the text.
_SPECIAL_TOKEN_OR_END = re.compile(rf"{TOKEN_LIKE}|\Z")


class ChatTemplate:
    """A tokenizer's chat template, together with the run's values for its variables."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, arguments: Mapping[str, Any]) -> None:
        if not tokenizer.chat_template:
            raise UserError(
                f"model: the tokenizer in {tokenizer.name_or_path} has no chat template. "
                "Set chat.template to plain for text or token ids as they are, or to a Jinja file."
            )
        self.source: str = tokenizer.get_chat_template()
        self._tokenizer = tokenizer
        self._arguments = dict(arguments)
        self._words = set(re.findall(r"\w+", self.source))
        self._left_out: dict[tuple[Any, ...], int | None] = {}
        """For each outline of a conversation that was rendered, the first message that the template leaves out."""
        added_tokens = tokenizer.get_added_vocab()
        self.thinking_format = find_thinking_format(self.source, added_tokens, self._example_reply())
        self._needs_thinking_key = needs_thinking_key(self.source, self.thinking_format)
        self._expects_calls_as_text = LFM_START in added_tokens and "tool_calls" not in self.source

        for name in self._arguments:
            if not self.names(name):
                logger.warning("chat.arguments.%s has no effect: the chat template does not use it.", name)
        if self._drops_sentinel([user(SENTINEL)]):
            raise UserError("chat.template: the template leaves out the user's message. It should print `messages`.")
        self._drops_system_message = self._drops_sentinel([system(SENTINEL), user("a")])
        # Some templates read only the first system message, and some only the last.
        drops_first = self._drops_sentinel([system(SENTINEL), user("a"), assistant("b"), system("d"), user("c")])
        drops_last = self._drops_sentinel([system("d"), user("a"), assistant("b"), system(SENTINEL), user("c")])
        self._keeps_one_system_message = drops_first or drops_last

    def with_arguments(self, arguments: Mapping[str, Any]) -> Self:
        """Returns a copy with other values for these variables. What the experiments have shown is taken to hold."""
        changed = copy.copy(self)
        changed._arguments = self._arguments | dict(arguments)
        return changed

    def names(self, word: str) -> bool:
        return word in self._words

    def has_role(self, role: str) -> bool:
        """Whether the template compares a message's role with this one, which is not among the standard roles."""
        return re.search(rf"""role\W*\s*==\s*["']{re.escape(role)}["']""", self.source) is not None

    def example_conversation(self) -> str:
        """A conversation with a system message and two turns, which has the template's markers and nothing else."""
        conversation = [system("a"), user("b"), assistant("c"), user("d")]
        for messages in (conversation, conversation[1:2]):
            with contextlib.suppress(TaskError):
                return self.render(messages, (), datetime.now(), add_generation_prompt=True)
        return self.source

    def render(self, messages: list[Message], tools: Schemas, now: datetime, add_generation_prompt: bool) -> str:
        """Renders a conversation as text, and changes it only as far as the template needs.

        The first of these that the template accepts is used: the messages as they are; with later system messages as
        user messages, and neighbours of one role joined; and with the first system message as a user message too.
        If it accepts none, they are tried again without the text that stands beside tool calls.
        """
        try:
            return self._render_with_any_roles(messages, tools, now, add_generation_prompt)
        except TaskError:
            only_calls = [dataclasses.replace(each, content="") if each.tool_calls else each for each in messages]
            if only_calls == messages:
                raise
        return self._render_with_any_roles(only_calls, tools, now, add_generation_prompt)

    def _render_with_any_roles(
        self, messages: list[Message], tools: Schemas, now: datetime, add_generation_prompt: bool
    ) -> str:
        if self._keeps_one_system_message:
            messages = _system_as_user(messages, keep_first=True)
        has_system_message = any(message.role == "system" for message in messages)
        if not (has_system_message and self._drops_system_message):
            with contextlib.suppress(TaskError):
                return self._apply_to_all(messages, tools, now, add_generation_prompt)
            with contextlib.suppress(TaskError):
                joined = _join_same_role(_system_as_user(messages, keep_first=True))
                return self._apply_to_all(joined, tools, now, add_generation_prompt)
        joined = _join_same_role(_system_as_user(messages, keep_first=False))
        return self._apply_to_all(joined, tools, now, add_generation_prompt)

    def _apply_to_all(self, messages: list[Message], tools: Schemas, now: datetime, add_generation_prompt: bool) -> str:
        """As `_apply`, but a template that silently leaves a message out counts as refusing it."""
        text = self._apply(messages, tools, now, add_generation_prompt)
        outline = (bool(tools), *((message.role, bool(message.tool_calls)) for message in messages))
        if outline not in self._left_out:
            if len(self._left_out) == MAX_OUTLINES:
                self._left_out.clear()
            self._left_out[outline] = self._first_unread(messages, tools, add_generation_prompt)
        index = self._left_out[outline]
        if index is not None:
            message = messages[index]
            raise TaskError(
                f"the chat template leaves out the message with the role {message.role!r:.40}: {message.content!r:.60}"
            )
        return text

    def _first_unread(self, messages: list[Message], tools: Schemas, add_generation_prompt: bool) -> int | None:
        """The first message that is left out, unless the template shows a window of the latest ones on purpose."""
        index = self._first_left_out(messages, tools, add_generation_prompt)
        if index is None or len(messages) <= index + SHORTEST_WINDOW:
            return index
        return self._first_left_out(messages[: index + SHORTEST_WINDOW], tools, add_generation_prompt)

    def _first_left_out(self, messages: list[Message], tools: Schemas, add_generation_prompt: bool) -> int | None:
        """Renders sentinels in place of the contents. Text beside a tool call does not count: many leave that out."""
        sentinels = {index: f"{SENTINEL}{index:06d}" for index, each in enumerate(messages) if not each.tool_calls}
        outline = [dataclasses.replace(each, content=sentinels.get(index, "")) for index, each in enumerate(messages)]
        try:
            text = self._apply(outline, tools, datetime.now(), add_generation_prompt)
        except TaskError:
            return None
        found = set(re.findall(rf"{SENTINEL}\d{{6}}", text))
        return next((index for index, sentinel in sentinels.items() if sentinel not in found), None)

    @property
    def largest_number(self) -> int:
        """The largest whole number in the template's code or its variables. It cannot count messages any further."""
        values = [*_numbers_in(self.source), *self._arguments.values()]
        return max((value for value in values if isinstance(value, int)), default=0)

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

        expected = [(_EXAMPLE_CALL.name, _EXAMPLE_CALL.arguments)]
        for call_format in (*FORMATS, *declared_formats(self._tokenizer.response_template)):
            parser = CallParser(call_format, self.thinking_format)
            for text in candidates:
                if [(call.name, call.arguments) for call in parser.parse(text, _EXAMPLE_TOOLS).calls] == expected:
                    return parser
        return None

    def _example_reply(self) -> ExampleReply | None:
        """Has the template write a reply with thinking and one without. None if it leaves the thinking out."""
        now = datetime.now()
        question = user("a").to_dict()
        answer = assistant(RESULT_SENTINEL).to_dict()
        thinking = {"reasoning_content": SENTINEL, "thinking": SENTINEL}
        try:
            prompt = self._apply_to_dicts([question], (), now, add_generation_prompt=True)
            with_thinking = self._apply_to_dicts([question, answer | thinking], (), now, add_generation_prompt=False)
            without_thinking = self._apply_to_dicts([question, answer], (), now, add_generation_prompt=False)
        except TaskError:
            return None
        parts = re.match(f"{re.escape(prompt)}(.*){SENTINEL}(.*){RESULT_SENTINEL}", with_thinking, re.DOTALL)
        if not parts:
            return None
        return ExampleReply(parts[1], parts[2], without_thinking.removeprefix(prompt).partition(RESULT_SENTINEL)[0])

    def _drops_sentinel(self, messages: list[Message]) -> bool:
        """Returns whether the template accepts these messages, but silently omits the one that holds the sentinel."""
        try:
            return SENTINEL not in self._apply(messages, (), datetime.now(), add_generation_prompt=True)
        except TaskError:
            return False

    def _apply(self, messages: Sequence[Message], tools: Schemas, now: datetime, add_generation_prompt: bool) -> str:
        """Renders exactly these messages. Raises TaskError if the template refuses them."""
        if self._expects_calls_as_text:
            messages = [_with_calls_as_text(message) for message in messages]
        rewrite_thinking = move_thinking_to_key if self._needs_thinking_key else with_native_thinking
        dicts = [rewrite_thinking(message.to_dict(), self.thinking_format) for message in messages]
        try:
            return self._apply_to_dicts(dicts, tools, now, add_generation_prompt)
        except TaskError:
            # A model can sample an empty reply, and a tool can return nothing. Some templates refuse both.
            filled = [_filled_if_empty(message) for message in dicts]
            if filled == dicts:
                raise
        return self._apply_to_dicts(filled, tools, now, add_generation_prompt).replace(_FILLER, "")

    def _apply_to_dicts(
        self, dicts: list[dict[str, Any]], tools: Schemas, now: datetime, add_generation_prompt: bool
    ) -> str:
        variables = {"add_generation_prompt": add_generation_prompt, "strftime_now": now.strftime} | self._arguments
        if tools:
            variables["tools"] = list(tools)
        return apply_template(self._tokenizer, dicts, **variables)


@functools.cache
def _numbers_in(source: str) -> list[Any]:
    return [token.value for token in jinja2.Environment().lexer.tokenize(source) if token.type == "integer"]


def _filled_if_empty(message: dict[str, Any]) -> dict[str, Any]:
    if message["content"].strip() or "tool_calls" in message:
        return message
    return message | {"content": message["content"] + _FILLER}


def _with_calls_as_text(message: Message) -> Message:
    if not message.tool_calls:
        return message
    return dataclasses.replace(message, content=message.content + lfm_call_text(message.tool_calls), tool_calls=())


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
