"""`rlray.LLM`: the model and the tools, as the user's agent sees them."""

import asyncio
import contextlib
import copy
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from pydantic import BaseModel

from rlray.data.history import History, Message, user
from rlray.errors import LimitError
from rlray.tasks.messages import read_message

T = TypeVar("T")
# Samples a reply to a conversation, with at most so many tokens.
Chat = Callable[[History, int | None], Awaitable[Message]]
# Runs a reply's tool calls, and returns their results.
CallTools = Callable[[Message], Awaitable[list[Message]]]


class Calls:
    """The calls that one episode's agent has in progress on the generator's event loop, on which this is created."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._in_progress: set[asyncio.Task[Any]] = set()
        self._first_failure: Exception | None = None
        self._closed = False

    async def run(self, function: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        task = asyncio.current_task()
        if self._closed or task is None:
            raise asyncio.CancelledError
        self._in_progress.add(task)
        try:
            return await function(*arguments)
        except Exception as error:
            if self._first_failure is None and not isinstance(error, LimitError):
                self._first_failure = error
            raise
        finally:
            self._in_progress.remove(task)

    async def __aenter__(self) -> "Calls":
        return self

    async def __aexit__(self, error_type: type | None, *_: object) -> None:
        """Cancels the calls that the agent left behind. A failed call fails the episode, caught or not."""
        self._closed = True
        for call in self._in_progress:
            call.cancel()
        if self._in_progress:
            await asyncio.wait(self._in_progress)
        if self._first_failure and error_type is not asyncio.CancelledError:
            raise self._first_failure


class LLM:
    """An agent's second argument. Its methods may be awaited concurrently, from any event loop.

    It checks each call's arguments, and passes the call to the generator's event loop.
    """

    def __init__(
        self,
        calls: Calls,
        chat: Chat,
        call_tools: CallTools,
        tools: Iterable[dict[str, Any]],
        base_url: str,
        api_key: str,
    ) -> None:
        self.tools = copy.deepcopy(list(tools))
        """The schemas of `env.tools`."""
        self.base_url = base_url
        """For an OpenAI client. With `api_key`, it leads to the same model, for this episode alone."""
        self.api_key = api_key
        self._calls = calls
        self._chat = chat
        self._call_tools = call_tools

    async def chat(
        self,
        messages: str | Iterable[Any],
        tools: Iterable[dict[str, Any]] | None = None,
        max_tokens: int | None = None,
    ) -> Message:
        """Returns the model's reply to any conversation. Raises LimitError if the context or a budget is used up."""
        if tools is None:
            tools = messages.tools if isinstance(messages, History) else ()
        given = [user(messages)] if isinstance(messages, str) else messages
        # Building the messages anew checks them, and shares nothing that the agent could change later.
        dicts = [_as_dict(each) for each in given]
        history = History.from_dicts(dicts, copy.deepcopy(list(tools)))
        if not dicts:
            raise ValueError("there are no messages")
        if not all(isinstance(tool, dict) and "name" in tool.get("function", tool) for tool in history.tools):
            raise ValueError(f"each tool should be a JSON schema with a name, got {history.tools!r:.160}")
        if max_tokens is not None and not (isinstance(max_tokens, int) and max_tokens > 0):
            raise ValueError(f"max_tokens should be a whole number from 1, not {max_tokens!r}")
        return await self._on_generator_loop(self._chat, history, max_tokens)

    async def call_tools(self, reply: Message) -> list[Message]:
        """Runs a reply's calls of `env.tools`, and returns the results to append after it."""
        if not isinstance(reply, Message):
            raise TypeError(f"call_tools takes a reply of chat, not {reply!r:.80}")
        return await self._on_generator_loop(self._call_tools, reply)

    async def _on_generator_loop(self, function: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        future = asyncio.run_coroutine_threadsafe(self._calls.run(function, *arguments), self._calls.loop)
        return await asyncio.wrap_future(future)


def _as_dict(message: Any) -> Any:
    """A copy of a Message, of a dict, or of a message object of the `openai` package."""
    if isinstance(message, Message):
        return message.to_dict()
    if isinstance(message, BaseModel):
        message = message.model_dump(exclude_none=True, exclude={"annotations"})
    message = copy.deepcopy(message)
    if isinstance(message, dict) and (isinstance(message.get("content"), list) or message.get("tool_calls")):
        with contextlib.suppress(ValueError):  # `Message` takes arguments that are no JSON, and names any other fault.
            return read_message(message)
    return message
