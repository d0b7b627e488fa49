"""Conversations."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self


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

    @classmethod
    def from_dict(cls, data: Any) -> Self:
        if not isinstance(data, Mapping) or not isinstance(data.get("role"), str):
            raise ValueError(f"a message needs a role and a content, got {data!r:.80}")
        extra = dict(data)
        role, content, calls = extra.pop("role"), extra.pop("content", None), extra.pop("tool_calls", None) or ()
        if content is None and calls:
            content = ""
        if not isinstance(content, str):
            raise ValueError(f"the content of a {role} message should be text, got {content!r:.80}")
        return cls(role, content, tuple(map(ToolCall.from_dict, calls)), extra)

    def to_dict(self) -> dict[str, Any]:
        data = {"role": self.role, "content": self.content, **copy.deepcopy(self.extra)}
        if self.tool_calls:
            data["tool_calls"] = [call.to_dict() for call in self.tool_calls]
        return data


def system(content: str) -> Message:
    return Message("system", content)


def user(content: str) -> Message:
    return Message("user", content)


def assistant(content: str) -> Message:
    return Message("assistant", content)


class History:
    """The messages of a conversation, in order."""

    def __init__(self, messages: Iterable[Message] = ()) -> None:
        self._messages = list(messages)

    @classmethod
    def from_dicts(cls, messages: Iterable[Any]) -> Self:
        return cls(map(Message.from_dict, messages))

    def to_dicts(self) -> list[dict[str, Any]]:
        return [message.to_dict() for message in self._messages]

    def append(self, message: Message) -> None:
        self._messages.append(message)

    def extend(self, messages: Iterable[Message]) -> None:
        self._messages.extend(messages)

    def with_system(self, prompt: str | None) -> "History":
        """A copy that starts with `prompt`, unless it has a system message of its own."""
        if prompt is None or any(message.role == "system" for message in self):
            return History(self)
        return History([system(prompt), *self])

    def __iter__(self) -> Iterator[Message]:
        return iter(self._messages)

    def __len__(self) -> int:
        return len(self._messages)

    def __getitem__(self, index: int) -> Message:
        return self._messages[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, History) and self._messages == other._messages

    def __repr__(self) -> str:
        return f"History({self._messages!r})"
