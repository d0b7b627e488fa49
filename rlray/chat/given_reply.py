"""The tokens that a model would have to sample in order to give a certain reply."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from datetime import datetime

from rlray.chat.chat_template import RESULT_SENTINEL
from rlray.chat.renderer import Prompt, Renderer
from rlray.chat.special_tokens import BREAK
from rlray.data.history import History, Message, tool_result, user
from rlray.data.thinking import THINK_CLOSE, THINK_OPEN
from rlray.errors import TaskError

# What a template writes between two messages has at most this many characters.
HEADER_CHARACTERS = 64


def reply_ids(
    renderer: Renderer, history: History, prompt: Prompt, reply: Message, stop_ids: Collection[int], now: datetime
) -> list[int]:
    """Returns the tokens of `reply` as the template writes it, with the one that stops it.

    `prompt` is that of `history` at the time `now`. Raises a TaskError unless the tokens read back as the reply.
    """
    content = renderer.special_tokens.as_text(reply).content
    text = content
    if not renderer.is_plain and history.unfinished_reply is None:
        written = _as_written(renderer, history, prompt, reply, now)
        if written is None:  # Adding the reply made the template drop earlier thinking, as gpt-oss does after a call.
            history = History(map(_without_thinking, history), history.tools)
            written = _as_written(renderer, history, renderer.prompt(history, now), reply, now)
        text = _with_thinking(renderer, prompt, content if written is None else written, content)

    text, stop_id = _cut_at_stop(renderer, text, stop_ids)
    last_ids = renderer.encode(prompt.text[-HEADER_CHARACTERS:])[-1:]
    if last_ids and last_ids[0] in renderer.added_tokens:
        token_ids = renderer.encode(text, after=last_ids[0])
    else:
        token_ids = renderer.encode(BREAK + text)
    with_prefill = replace(reply, content=(history.unfinished_reply or "") + reply.content)
    _check_reads_back(renderer, prompt, token_ids, with_prefill)
    if stop_id is None:
        stop_id = _stop_after(renderer, history, reply, stop_ids)
    return [*token_ids, stop_id]


def _as_written(renderer: Renderer, history: History, prompt: Prompt, reply: Message, now: datetime) -> str | None:
    """What follows the prompt once the reply is added. None if the template then changes an earlier message."""
    finished = renderer.finished_text(History([*history, reply], history.tools), now)
    if finished.startswith(prompt.text):
        return finished.removeprefix(prompt.text)
    # The prompt may open a think block, or end in an empty one, that the template leaves out of a finished turn.
    form = renderer.thinking_format
    before, opening, after = prompt.text.rpartition(form.open.rstrip())
    if not opening or after.strip() not in ("", form.close) or not finished.startswith(before):
        return None
    written = finished.removeprefix(before)
    if not prompt.reply_prefix:
        return written
    return written.removeprefix(opening) if written.startswith(opening) else form.close + form.answer_prefix + written


def _cut_at_stop(renderer: Renderer, text: str, stop_ids: Collection[int]) -> tuple[str, int | None]:
    """Returns the text before its first stop token, and that token. Without one it is all of the text, and None."""
    stops_by_position = {}
    for stop_id in stop_ids:
        spelling = renderer.added_tokens.get(stop_id)
        if spelling is not None and spelling in text:
            stops_by_position[text.index(spelling)] = stop_id
    if not stops_by_position:
        return text, None
    first = min(stops_by_position)
    return text[:first], stops_by_position[first]


def _split_thinking(content: str) -> tuple[str, str]:
    """Returns the thinking and the answer. A dataset's reply may lack the opening tag, so the closing one decides."""
    thinking, closing, answer = content.lstrip().removeprefix(THINK_OPEN).partition(THINK_CLOSE)
    return (thinking, answer) if closing else ("", content)


def _without_thinking(message: Message) -> Message:
    if message.role != "assistant":
        return message
    extra = {key: value for key, value in message.extra.items() if key not in ("reasoning_content", "thinking")}
    return replace(message, content=_split_thinking(message.content)[1], extra=extra)


def _with_thinking(renderer: Renderer, prompt: Prompt, text: str, content: str) -> str:
    """Returns a reply's text with its thinking, which some templates drop even from the last turn."""
    thinking, _ = _split_thinking(content)
    if not thinking.strip():
        return text
    form = renderer.thinking_format
    header = prompt.text[-HEADER_CHARACTERS:]
    if form.open.strip() in header and header.rstrip().endswith(form.close):
        raise TaskError("a reply has reasoning, and the chat template's thinking is switched off (chat.arguments)")
    if any(closing in text and thinking.strip() in text.partition(closing)[0] for closing in (form.close, THINK_CLOSE)):
        return text
    answer = text.partition(form.close)[2] if form.close in text else form.answer_prefix + text
    return ("" if prompt.reply_prefix else form.open) + thinking + form.close + answer


def _check_reads_back(renderer: Renderer, prompt: Prompt, token_ids: list[int], reply: Message) -> None:
    """Parses the tokens as if they had been sampled, and compares the text and the calls with the reply's."""

    def words(text: str) -> str:
        for tag in (THINK_OPEN, THINK_CLOSE, *renderer.special_tokens.markers):
            text = text.replace(tag, "")
        return re.sub(r"\s", "", unicodedata.normalize("NFKC", text))

    names = [call.name for call in reply.tool_calls]
    parsed = renderer.reply(prompt if names else replace(prompt, tools=()), token_ids)
    if names and not prompt.tools:  # Without schemas nothing is parsed, and the calls stay in the text.
        text = renderer.decode(token_ids)
        has_calls = all(text.count(name) >= count for name, count in Counter(names).items())
        has_text = all(words(part) in words(text) for part in _split_thinking(reply.content))
    else:
        has_calls = [call.name for call in parsed.tool_calls] == names
        has_text = words(parsed.content) == words(reply.content)
    if not has_calls:
        raise TaskError(f"the chat template cannot write a reply with the calls {names!s:.100}")
    if not has_text:
        raise TaskError(f"the chat template leaves out or changes a part of the reply {reply.content!r:.60}")


def _stop_after(renderer: Renderer, history: History, reply: Message, stop_ids: Collection[int]) -> int:
    """The stop of a reply that the template does not close: the header of the next message, or else the EOS."""
    if not renderer.is_plain:
        following = [tool_result(call, RESULT_SENTINEL) for call in reply.tool_calls] or [user(RESULT_SENTINEL)]
        later = renderer.prompt(History([*history, reply, *following], history.tools)).text
        for token_id in reversed(renderer.encode(later.partition(RESULT_SENTINEL)[0][-HEADER_CHARACTERS:])):
            if token_id in stop_ids:
                return token_id
    if not stop_ids:
        raise TaskError("the model has no token that ends a reply")
    return renderer.eos_id if renderer.eos_id is not None and renderer.eos_id in stop_ids else min(stop_ids)
