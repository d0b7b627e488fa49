"""A call of the model and its answer, in the form that all APIs are translated to and from."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from rlray.data.history import History, Message, ToolCall, system
from rlray.data.thinking import THINK_CLOSE, THINK_OPEN, split_think_block

Json = dict[str, Any]
# A server-sent event's name, if the API names them, and its data.
Event = tuple[str | None, Json | str]
ErrorKind = Literal["key", "route", "request", "context", "limit", "failure"]
STATUSES: dict[ErrorKind, int] = {
    "key": 401,
    "route": 404,
    "request": 400,
    "context": 400,
    "limit": 400,
    "failure": 500,
}
MAX_CHOICES = 128
_TEXT_PARTS = ("text", "input_text", "output_text")


@dataclass(frozen=True)
class Call:
    history: History
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    choices: int = 1
    forced_tool: str | bool = False
    """The tool that the reply is to call, or True for any."""
    json_schema: Json | None = None
    """What the reply is to be. An empty schema stands for any JSON object."""
    one_tool_call: bool = False
    sampling: Json = field(default_factory=dict)
    """The sampling settings that the agent has asked for, such as `temperature`."""

    def __post_init__(self) -> None:
        if not len(self.history):
            raise ValueError("there are no messages")
        if self.max_tokens is not None and (type(self.max_tokens) is not int or self.max_tokens < 1):
            raise ValueError(f"max_tokens should be a whole number from 1, not {self.max_tokens!r:.40}")
        if type(self.choices) is not int or not 1 <= self.choices <= MAX_CHOICES:
            raise ValueError(f"n should be from 1 to {MAX_CHOICES}, not {self.choices!r:.40}")
        if not all(isinstance(stop, str) and stop for stop in self.stop):
            raise ValueError("each stop should be text that is not empty")

    def prompt(self) -> History:
        """The conversation, with what the agent demands of the reply added to its system message.

        A constrained sampler would make the ratios wrong. A model that is only asked stays exact, and learns to comply.
        """
        demands = []
        if self.forced_tool:
            demands.append("Call a tool." if self.forced_tool is True else f"Call the tool {self.forced_tool}.")
        if self.json_schema is not None:
            schema = f" that follows this schema: {json.dumps(self.json_schema)}" if self.json_schema else "."
            demands.append(f"Give your final answer as nothing but a JSON object{schema}")
        if not demands:
            return self.history
        messages = list(self.history)
        if messages[0].role == "system":
            demands.insert(0, messages.pop(0).content)
        return History([system("\n\n".join(demands)), *messages], self.history.tools)


@dataclass(frozen=True)
class Answer:
    text: str
    reasoning: str
    tool_calls: Sequence[ToolCall]
    hit_length: bool
    stop_string: str | None
    prompt_tokens: int
    completion_tokens: int


class Api(Protocol):
    """One HTTP API. `body` is the request's JSON."""

    def read(self, body: Json) -> Call:
        """Raises ValueError, TypeError, LookupError or AttributeError for a request that is not valid."""

    def response(self, body: Json, answers: Sequence[Answer]) -> Json: ...

    def events(self, body: Json, answers: Sequence[Answer]) -> Iterator[Event]: ...

    def error(self, kind: ErrorKind, message: str) -> Json: ...


def split_reasoning(content: str) -> tuple[str, str]:
    """Returns a reply's reasoning and its text."""
    parts = split_think_block(content)
    if parts is None:
        return "", content
    reasoning, text = parts
    return reasoning.strip(), text.lstrip()


def reply_message(text: str, reasoning: str | None, tool_calls: Sequence[ToolCall] = ()) -> Message:
    """The reverse of `split_reasoning`, for an earlier reply that a request repeats."""
    if reasoning:
        text = f"{THINK_OPEN}\n{reasoning}\n{THINK_CLOSE}\n\n{text}"
    return Message("assistant", text, tuple(tool_calls))


def text_of(content: Any) -> str:
    """The text of a message's content, which may be a list of parts."""
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in content:
        if part["type"] not in _TEXT_PARTS:
            raise ValueError(f"a message has a part of the type {part['type']!r:.40}, and rlray trains on text only")
        texts.append(part["text"])
    return "".join(texts)


def tool_call(name: str, arguments: Any, call_id: str | None) -> ToolCall:
    """Arguments may be JSON text, as OpenAI's APIs have them."""
    if isinstance(arguments, str):
        arguments = json.loads(arguments or "{}")
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("a tool call needs a name, and an object as its arguments")
    return ToolCall(name, arguments, call_id)


def tool_message(call_id: str | None, content: Any) -> Message:
    return Message("tool", text_of(content), extra={"tool_call_id": call_id} if call_id else {})


def tool_schema(name: str, description: str | None, parameters: Json | None) -> Json:
    if not isinstance(name, str):
        raise ValueError("a tool needs a name")
    function = {"name": name, "description": description or "", "parameters": dict(parameters or {})}
    return {"type": "function", "function": function}


def sampling_in(body: Json) -> Json:
    names = ("temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty", "logit_bias")
    return {name: body[name] for name in names if body.get(name) is not None}
