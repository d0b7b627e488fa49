"""The model as the user's agent sees it."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeVar

from rlray.data.history import History, Message, user
from rlray.errors import LimitError

T = TypeVar("T")
Chat = Callable[[History, int | None], Awaitable[Message]]
Answer = Callable[[Message], Awaitable[list[Message]]]


class LLM:
    """An agent's second argument. Its methods may be awaited concurrently, from any event loop."""

    def __init__(self, chat: Chat, answer: Answer, tools: Iterable[dict[str, Any]]) -> None:
        self._chat, self._answer, self._home = chat, answer, asyncio.get_running_loop()
        self._calls: set[asyncio.Task[Any]] = set()
        self._failure: Exception | None = None
        self._over = False
        self.tools = copy.deepcopy(list(tools))
        """The schemas of `env.tools`."""

    async def chat(
        self,
        messages: str | Iterable[Message | Mapping[str, Any]],
        tools: Iterable[dict[str, Any]] | None = None,
        max_tokens: int | None = None,
    ) -> Message:
        """The model's reply to any conversation. Raises LimitError if the context or a budget leaves no room."""
        if tools is None:
            tools = messages.tools if isinstance(messages, History) else ()
        given = [user(messages)] if isinstance(messages, str) else messages
        # Read anew: that checks them, and shares nothing that the agent could change later.
        dicts = [each.to_dict() if isinstance(each, Message) else copy.deepcopy(each) for each in given]
        history = History.from_dicts(dicts, copy.deepcopy(list(tools)))
        if not dicts:
            raise ValueError("there are no messages")
        if not all(isinstance(tool, dict) and "name" in tool.get("function", tool) for tool in history.tools):
            raise ValueError(f"each tool should be a JSON schema with a name, got {history.tools!r:.160}")
        if max_tokens is not None and not (isinstance(max_tokens, int) and max_tokens > 0):
            raise ValueError(f"max_tokens should be a whole number from 1, not {max_tokens!r}")
        return await self._at_home(self._chat, history, max_tokens)

    async def call_tools(self, reply: Message) -> list[Message]:
        """Runs a reply's calls of `env.tools`, and gives their results to append after it."""
        if not isinstance(reply, Message):
            raise TypeError(f"call_tools takes a reply of chat, not {reply!r:.80}")
        return await self._at_home(self._answer, reply)

    async def _at_home(self, function: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._call(function, *arguments), self._home))

    async def _call(self, function: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        task = asyncio.current_task()
        if self._over or task is None:
            raise asyncio.CancelledError
        self._calls.add(task)
        try:
            return await function(*arguments)
        except Exception as error:
            if not isinstance(error, LimitError):
                self._failure = self._failure or error
            raise
        finally:
            self._calls.remove(task)

    async def __aenter__(self) -> "LLM":
        return self

    async def __aexit__(self, kind: type | None, *_: object) -> None:
        """Ends the calls that the agent left behind. One that failed is the episode's failure, caught or not."""
        self._over = True
        for call in self._calls:
            call.cancel()
        if self._calls:
            await asyncio.wait(self._calls)
        if self._failure and kind is not asyncio.CancelledError:
            raise self._failure
