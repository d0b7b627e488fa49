"""Conversations: messages, their tool calls, and the History that holds them."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

# One ChatML message: its role, its content, and its end marker, which may be missing.
_CHATML = re.compile(r"\s*<\|im_start\|>(\w+)(?:\r?\n|<\|im_sep\|>|\Z)(.*?)(<\|im_end\|>|(?=<\|im_start\|>)|\Z)", re.S)


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any] | str
    id: str | None = None

    @classmethod
    def from_dict(cls, data: Any) -> Self:
        function = data.get("function", data) if isinstance(data, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise ValueError(f"a tool call needs a name, got {data!r:.80}")
        return cls(function["name"], function.get("arguments", {}), data.get("id"))

    def to_dict(self) -> dict[str, Any]:
        call = {"type": "function", "function": {"name": self.name, "arguments": copy.deepcopy(self.arguments)}}
        return call if self.id is None else {"id": self.id, **call}


@dataclass(frozen=True)
class Message:
    role: str
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    extra: dict[str, Any] = field(default_factory=dict)
    """Other keys that chat templates read, such as `tool_call_id` or `reasoning_content`."""
    unfinished: bool = False
    """An assistant message that has only begun, at the end of a prompt, is continued by the model."""
    malformed_call: str | None = None
    """Why a tool call in this reply cannot be read. The reply then has no calls, and keeps their text."""
    special_tokens: bool = False
    """Whether the spelling of a special token in it is encoded as that token. Otherwise it stays text."""

    @classmethod
    def from_dict(cls, data: Any) -> Self:
        if not isinstance(data, Mapping) or not isinstance(data.get("role"), str):
            raise ValueError(f"a message needs a role and a content, got {data!r:.80}")
        extra = dict(data)
        role = extra.pop("role")
        content = extra.pop("content", None)
        calls = extra.pop("tool_calls", None) or ()
        unfinished = extra.pop("unfinished", None) or False
        malformed_call = extra.pop("malformed_call", None)
        special_tokens = extra.pop("special_tokens", None) or False
        for name, value in (("unfinished", unfinished), ("special_tokens", special_tokens)):
            if not isinstance(value, bool):
                raise ValueError(f"{name} should be true or false, got {value!r:.80}")
        if content is None and calls:
            content = ""
        if not isinstance(content, str):
            raise ValueError(f"the content of a {role} message should be text, got {content!r:.80}")
        tool_calls = tuple(map(ToolCall.from_dict, calls))
        return cls(role, content, tool_calls, extra, unfinished, malformed_call, special_tokens)

    def to_dict(self) -> dict[str, Any]:
        data = {"role": self.role, "content": self.content, **copy.deepcopy(self.extra)}
        if self.tool_calls:
            data["tool_calls"] = [call.to_dict() for call in self.tool_calls]
        if self.unfinished:
            data["unfinished"] = True
        if self.malformed_call:
            data["malformed_call"] = self.malformed_call
        if self.special_tokens:
            data["special_tokens"] = True
        return data


def system(content: str) -> Message:
    return Message("system", content)


def user(content: str) -> Message:
    return Message("user", content)


def assistant(content: str) -> Message:
    return Message("assistant", content)


def tool_result(call: ToolCall | None, content: str) -> Message:
    """The message that answers a tool call. For a malformed call, `call` is None."""
    names = {"tool_call_id": call.id, "name": call.name} if call else {}
    text = content.encode(errors="replace").decode()  # A tokenizer cannot take half a surrogate pair.
    return Message("tool", text, extra={key: value for key, value in names.items() if value is not None})


class History:
    """The messages of a conversation, in order, and the tools that the model may call."""

    def __init__(self, messages: Iterable[Message] = (), tools: Iterable[dict[str, Any]] = ()) -> None:
        self._messages = list(messages)
        self.tools = list(tools)
        """Each as `{"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}`."""

    @classmethod
    def from_dicts(cls, messages: Iterable[Any], tools: Iterable[dict[str, Any]] = ()) -> Self:
        return cls(map(Message.from_dict, messages), tools)

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Reads a conversation rendered as ChatML. A last message without its end marker is marked unfinished.

        Think blocks and tool calls stay in the text of their message.
        """
        messages: list[Message] = []
        at = 0
        while found := _CHATML.match(text, at):
            role, content, end = found.groups()
            at = found.end()
            if not end and at < len(text):
                raise ValueError(f"message {len(messages) + 1} ({role}) has no <|im_end|> before the next one")
            messages.append(Message(role, content, unfinished=not end))
        rest = text[at:].replace("<|endoftext|>", "").strip()
        if rest:
            raise ValueError(f"expected <|im_start|> and a role after {len(messages)} messages, got {rest!r:.80}")
        return cls(messages)

    def to_dicts(self) -> list[dict[str, Any]]:
        return [message.to_dict() for message in self._messages]

    def append(self, message: Message) -> None:
        """Adds a message. A reply replaces the unfinished message that it continues."""
        if message.role == "assistant" and self.unfinished_reply is not None:
            self._messages.pop()
        self._messages.append(message)

    def extend(self, messages: Iterable[Message]) -> None:
        for message in list(messages):
            self.append(message)

    @property
    def unfinished_reply(self) -> str | None:
        """The text of a last assistant message that the model is to continue."""
        last = self._messages[-1] if self._messages else None
        return last.content if last and last.unfinished and last.role == "assistant" else None

    def as_prompt(self) -> "History":
        """A copy in which a last assistant message is unfinished, as it is meant in a dataset's prompt."""
        if not self._messages or self[-1].role != "assistant":
            return History(self, self.tools)
        return History([*self._messages[:-1], replace(self[-1], unfinished=True)], self.tools)

    def with_system(self, prompt: str | None) -> "History":
        """A copy that starts with `prompt`, unless it has a system message of its own."""
        if prompt is None or any(message.role == "system" for message in self):
            return History(self, self.tools)
        return History([system(prompt), *self], self.tools)

    def __iter__(self) -> Iterator[Message]:
        return iter(self._messages)

    def __len__(self) -> int:
        return len(self._messages)

    def __getitem__(self, index: int) -> Message:
        return self._messages[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, History) and (self._messages, self.tools) == (other._messages, other.tools)

    def __repr__(self) -> str:
        return f"History({self._messages!r}, {self.tools!r})" if self.tools else f"History({self._messages!r})"
