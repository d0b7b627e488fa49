"""Finds the prompts that cannot be played among very many, and tokenizes only those that may be too long."""

import functools
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rlray.chat.renderer import Renderer
from rlray.data.history import History, Message
from rlray.errors import TaskError
from rlray.models.template import MARK

T = TypeVar("T")
# Tokens allowed per message for the template's own text, which may split differently beside other words.
_SLACK = 8


def safe_bytes(chat: Renderer, context: int, roles: tuple[str, ...] = ("user",), system: str | None = None) -> int:
    """A prompt of these roles leaves room for a reply if its contents have no more UTF-8 bytes than this.

    That holds because a token is at least one byte. `system` is a first message that all such prompts share, which
    is counted in tokens and not among the bytes. The result is negative if no such prompt is sure to fit.
    """
    marks = [f"{MARK}{index:04d}" for index in range(len(roles))]
    outline = History(map(Message, roles, marks)).with_system(system)
    try:
        text, overhead = chat.show(outline), len(chat.token_ids(outline))
    except TaskError:
        return -1
    copies = max([1, *map(text.count, marks)])
    return (context - 1 - overhead - _SLACK * len(outline)) // copies


def unplayable(chat: Renderer, context: int, prompts: Iterable[tuple[T, History]]) -> Iterator[tuple[T, str]]:
    """The label of each prompt that is too long or that the template refuses, with the reason."""
    room = functools.lru_cache(1024)(functools.partial(safe_bytes, chat, context))

    def surely_fits(messages: list[Message]) -> bool:
        roles, size = [], 0
        for message in messages:
            if message.extra or message.tool_calls or message.unfinished:
                return False
            roles.append(message.role)
            size += len(message.content.encode())
        if 0 < size <= room(tuple(roles)):
            return True
        if roles[:1] != ["system"] or "system" in roles[1:]:
            return False
        shared = messages[0].content
        return size - len(shared.encode()) <= room(tuple(roles[1:]), shared)

    for label, history in prompts:
        if not history.tools and surely_fits(list(history)):
            continue
        try:
            count = len(chat.token_ids(history))
        except TaskError as error:
            yield label, str(error)
            continue
        if count >= context:
            yield label, f"the prompt has {count} tokens, and the context holds {context}"
        elif count == 0:
            yield label, "the prompt is empty"
