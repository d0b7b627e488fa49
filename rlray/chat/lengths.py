"""Finds the prompts of a large dataset that no episode can start from. Tokenizes only those that may be too long."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from pydantic_core import from_json, to_json

from rlray.chat.renderer import Renderer, Schemas
from rlray.data.history import History, Message
from rlray.errors import TaskError
from rlray.models.template import SENTINEL

# Tokens allowed per message for the template's own text, which may split differently beside other words.
_SLACK = 8


def safe_bytes(
    renderer: Renderer, context: int, roles: tuple[str, ...] = ("user",), system: str | None = None, tools: Schemas = ()
) -> int:
    """Returns how many UTF-8 bytes of content a prompt with these roles can have and be sure to fit with a reply.

    The bound holds because a token is at least one byte. `system` is a first message that all such prompts share. It
    is counted in tokens, and not among the bytes. The result is negative if no such prompt is sure to fit.
    """
    placeholders = [f"{SENTINEL}{index:04d}" for index in range(len(roles))]
    outline = History(map(Message, roles, placeholders), tools).with_system(system)
    try:
        text = renderer.show(outline)
        template_tokens = len(renderer.token_ids(outline))
    except TaskError:
        return -1
    # A template may print a message more than once.
    copies = max([1, *map(text.count, placeholders)])
    free_tokens = context - 1 - template_tokens - _SLACK * len(outline)
    return free_tokens // copies


class PromptLimits:
    """Tells whether an episode can start from a prompt."""

    def __init__(self, renderer: Renderer, context: int) -> None:
        self.found_too_long = False
        self._renderer = renderer
        self._context = context
        self._byte_limit = functools.lru_cache(1024)(self._safe_bytes)

    def problem(self, prompt: History, chat_arguments: Mapping[str, Any] | None = None) -> str | None:
        """Says why not, if the prompt is too long, empty, or refused by the template."""
        shared = to_json([prompt.tools, chat_arguments or {}]) if prompt.tools or chat_arguments else b""
        if _surely_fits(list(prompt), functools.partial(self._byte_limit, shared)):
            return None
        try:
            token_count = len(self._renderer.with_arguments(chat_arguments or {}).token_ids(prompt))
        except TaskError as error:
            return str(error)
        if token_count >= self._context:
            self.found_too_long = True
            return f"the prompt has {token_count} tokens, and the context holds {self._context}"
        return None if token_count else "the prompt is empty"

    def _safe_bytes(self, shared: bytes, roles: tuple[str, ...], system: str | None = None) -> int:
        """`shared` is the JSON of the tools and the template's variables, which many rows have in common."""
        tools, arguments = from_json(shared) if shared else ((), {})
        return safe_bytes(self._renderer.with_arguments(arguments), self._context, roles, system, tools)


def _surely_fits(messages: list[Message], byte_limit: Callable[..., int]) -> bool:
    """Returns whether the messages' size in bytes shows that they fit. `byte_limit(roles, system)` is `safe_bytes`."""
    roles = []
    size = 0
    for message in messages:
        if message.extra or message.tool_calls:
            return False
        roles.append(message.role)
        size += len(message.content.encode())
    if 0 < size <= byte_limit(tuple(roles)):
        return True

    # A long system prompt may fit in tokens though not in bytes. Prompts share it, so it is tokenized only once.
    if roles[:1] != ["system"] or "system" in roles[1:]:
        return False
    system = messages[0].content
    return size - len(system.encode()) <= byte_limit(tuple(roles[1:]), system)
