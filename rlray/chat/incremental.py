"""Renders and encodes a conversation's next prompt from its last one, so that a turn's cost does not grow with it.

Both work alike. The end of the old and the end of the new conversation are each processed alone. If the old end comes
out as it did in its context, the new end replaces it there. Otherwise everything is processed again.
"""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlray.chat.renderer import Prompt, Renderer
from rlray.data.history import History, Message
from rlray.data.segment import common_prefix
from rlray.errors import TaskError

logger = logging.getLogger(__name__)

# Text is encoded again from this many characters before its first change.
OVERLAP_CHARACTERS = 200
# The old and the new ids are joined only where both encodings agree on this many tokens.
MIN_OVERLAP_TOKENS = 8


@dataclass(frozen=True)
class Rendered:
    """A conversation and its prompt."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    prompt: Prompt
    checked_at: int = 0
    """How many messages it had when a shortcut was last compared with the template's rendering of all of them."""


@dataclass(frozen=True)
class Encoded:
    """A text and the tokenizer's ids for it."""

    text: str
    ids: NDArray[np.int32]


def render(renderer: Renderer, history: History, now: datetime, earlier: Rendered | None) -> Rendered:
    """Returns what `renderer.prompt` gives for `history`, reusing the text of an `earlier` state of it.

    A template is a program, and may read any message. So the shortcut is checked each time that the conversation's
    length has doubled, and a template that fails loses it for good.
    """
    messages = list(history)
    shortcut = None
    if earlier and earlier.tools == history.tools and renderer.allows_shortcuts:
        with contextlib.suppress(TaskError):  # The template may refuse a shortened conversation.
            shortcut = _prompt_from_end(renderer, earlier, messages, now)
    checked_at = min(earlier.checked_at, len(messages)) if earlier else 0
    if shortcut is None:
        return Rendered(messages, history.tools, renderer.prompt(history, now), checked_at)
    if len(messages) < 2 * checked_at:
        return Rendered(messages, history.tools, shortcut, checked_at)

    prompt = renderer.prompt(history, now)
    if prompt != shortcut:
        renderer.allows_shortcuts = False
        logger.warning(
            "The chat template rewrites messages far back in a conversation, so recent prompts of long episodes may "
            "have lacked such a change. From now on each turn renders all messages."
        )
    return Rendered(messages, history.tools, prompt, checked_at=len(messages))


def _prompt_from_end(renderer: Renderer, earlier: Rendered, messages: list[Message], now: datetime) -> Prompt | None:
    """Renders the old and the new conversation without their middle, and applies the difference to the old prompt."""
    middle = _settled_messages(earlier.messages, messages, renderer.template_reach)
    if 2 * len(middle) < len(messages):  # Two renderings of the rest would save nothing.
        return None

    def without_middle(conversation: list[Message]) -> Prompt:
        return renderer.prompt(History(conversation[: middle.start] + conversation[middle.stop :], earlier.tools), now)

    old_text = without_middle(earlier.messages).text
    opening = old_text[: common_length(old_text, earlier.prompt.text)]
    old_end = old_text[len(opening) :]
    if not earlier.prompt.text.endswith(old_end):
        return None
    new = without_middle(messages)
    if not new.text.startswith(opening):
        return None
    return replace(new, text=earlier.prompt.text.removesuffix(old_end) + new.text[len(opening) :])


def _settled_messages(old: list[Message], new: list[Message], reach: int) -> range:
    """The messages whose text cannot change from `old` to `new`. They run from the first reply up to a later one.

    Templates rewrite a message because of the kinds of message that follow it: a new question drops old thinking. So a
    message is settled once every kind that is now added or removed has followed it, and `reach` messages have.
    """
    common = common_length(old, new)
    changed_kinds = {_kind(message) for message in old[common:] + new[common:]}
    for stop in reversed(range(common)):
        if new[stop].role == "assistant" and not changed_kinds and common - stop >= reach:
            start = next(index for index, message in enumerate(new) if message.role == "assistant")
            return range(start, stop)
        changed_kinds.discard(_kind(new[stop]))
    return range(0)


def _kind(message: Message) -> tuple[str, bool, bool]:
    is_result_as_text = message.content.startswith("<tool_response>") and message.content.endswith("</tool_response>")
    return message.role, bool(message.tool_calls), is_result_as_text


def encode(renderer: Renderer, text: str, earlier: Encoded | None) -> Encoded:
    """Returns what `renderer.encode` gives for `text`, reusing the ids of an `earlier` text that starts alike."""
    if earlier is None:
        return Encoded(text, renderer.encode_first_prompt(text))
    ids = _ids_from_end(renderer, earlier, text)
    return Encoded(text, np.array(renderer.encode(text), np.int32) if ids is None else ids)


def _ids_from_end(renderer: Renderer, earlier: Encoded, text: str) -> NDArray[np.int32] | None:
    """A token depends only on the text near it, so an encoding that starts anywhere soon falls into step."""
    cut = common_length(earlier.text, text) - OVERLAP_CHARACTERS
    if cut < len(earlier.text) / 2:  # Encoding both ends would save nothing.
        return None
    old_end = np.array(renderer.encode(earlier.text[cut:]), np.int32)
    new_end = np.array(renderer.encode(text[cut:]), np.int32)
    in_step_from = len(old_end) - common_prefix(old_end[::-1], earlier.ids[::-1])
    unchanged = common_prefix(old_end, new_end)
    if unchanged - in_step_from < MIN_OVERLAP_TOKENS:
        return None
    kept = len(earlier.ids) - (len(old_end) - unchanged)
    return np.concatenate([earlier.ids[:kept], new_end[unchanged:]])


def common_length(a: Sequence[Any], b: Sequence[Any]) -> int:
    """The length of the common start of two texts or two lists. Slices are compared much faster than their items."""
    low = 0
    high = min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
