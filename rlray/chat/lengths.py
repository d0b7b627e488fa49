"""Finds the prompts of a large dataset that no episode can start from. Tokenizes only those that may be too long."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from rlray.chat.renderer import Renderer
from rlray.data.history import History, Message
from rlray.errors import TaskError
from rlray.models.template import SENTINEL

T = TypeVar("T")
# Tokens allowed per message for the template's own text, which may split differently beside other words.
_SLACK = 8


def safe_bytes(renderer: Renderer, context: int, roles: tuple[str, ...] = ("user",), system: str | None = None) -> int:
    """Returns how many UTF-8 bytes of content a prompt with these roles can have and be sure to fit with a reply.

    The bound holds because a token is at least one byte. `system` is a first message that all such prompts share. It
    is counted in tokens, and not among the bytes. The result is negative if no such prompt is sure to fit.
    """
    placeholders = [f"{SENTINEL}{index:04d}" for index in range(len(roles))]
    outline = History(map(Message, roles, placeholders)).with_system(system)
    try:
        text = renderer.show(outline)
        template_tokens = len(renderer.token_ids(outline))
    except TaskError:
        return -1
    # A template may print a message more than once.
    copies = max([1, *map(text.count, placeholders)])
    free_tokens = context - 1 - template_tokens - _SLACK * len(outline)
    return free_tokens // copies


def unplayable(renderer: Renderer, context: int, prompts: Iterable[tuple[T, History]]) -> Iterator[tuple[T, str]]:
    """Yields (label, reason) for each (label, prompt) whose prompt is too long, empty, or refused by the template."""
    byte_limit = functools.lru_cache(1024)(functools.partial(safe_bytes, renderer, context))
    for label, history in prompts:
        if not history.tools and _surely_fits(list(history), byte_limit):
            continue
        try:
            token_count = len(renderer.token_ids(history))
        except TaskError as error:
            yield label, str(error)
            continue
        if token_count >= context:
            yield label, f"the prompt has {token_count} tokens, and the context holds {context}"
        elif token_count == 0:
            yield label, "the prompt is empty"


def _surely_fits(messages: list[Message], byte_limit: Callable[..., int]) -> bool:
    """Returns whether the messages' size in bytes shows that they fit. `byte_limit(roles, system)` is `safe_bytes`."""
    roles = []
    size = 0
    for message in messages:
        if message.extra or message.tool_calls or message.unfinished:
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
