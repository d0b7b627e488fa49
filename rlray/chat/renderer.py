"""A conversation as tokens under a chat template, and sampled tokens as a reply."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from transformers import PreTrainedTokenizerBase

from rlray.chat.call_formats import FORMATS, HERMES, declared_formats
from rlray.chat.reasoning import CLOSE, OPEN, Notation, set_thinking_apart, wants_thinking_apart
from rlray.chat.tool_calls import CallReader, as_plain_messages, complete_schema, with_callers
from rlray.data.history import History, Message, ToolCall, assistant, system, tool_result, user
from rlray.errors import TaskError, UserError
from rlray.models.template import MARK, PLAIN, PLAIN_WITH_BOS, apply_template, leading_ids

logger = logging.getLogger(__name__)

Schemas = Sequence[dict[str, Any]]
_RESULT = MARK[::-1]
_PROBE = ToolCall("probe", {"count": 1, "text": "a b"}, "0" * 9)
_PROBE_READ = dataclasses.replace(_PROBE, id=None)
_EDGE = re.compile(r"<[^<>]+>|\[[A-Z_/]+\]|</s>|\Z")
_PROBE_TYPES = {"count": {"type": "integer", "description": "a"}, "text": {"type": "string", "description": "b"}}
_PROBE_TOOLS = [complete_schema({"name": "probe", "description": MARK, "parameters": {"properties": _PROBE_TYPES}})]


@dataclass(frozen=True)
class Prompt:
    text: str
    start: tuple[int, ...] = ()
    """Ids that come before the text: a prompt given as ids, or the BOS of plain text."""
    begun: str = ""
    """The part of the reply that the text already ends with."""
    mid_text: bool = False
    """Whether the model goes on with running text, so that a space at the start of its reply counts."""
    tools: Schemas = ()


class Renderer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, arguments: Mapping[str, Any] | None = None) -> None:
        """Uses the tokenizer's template, which `ModelSpec.tokenizer` has set. `arguments` are its variables."""
        if not tokenizer.chat_template:
            raise UserError(
                f"model: the tokenizer in {tokenizer.name_or_path} has no chat template. "
                "Set chat.template to plain for text or token ids as they are, or to a Jinja file."
            )
        template = tokenizer.get_chat_template()
        self._tokenizer, self._arguments, self._size = tokenizer, dict(arguments or {}), len(tokenizer)
        self._plain = template in (PLAIN, PLAIN_WITH_BOS)
        self._leading = tuple(leading_ids(tokenizer)) if self._plain else ()
        self._notation, self._thinking_apart = Notation.of(template), wants_thinking_apart(template)
        self._markers = {id: token.content for id, token in tokenizer.added_tokens_decoder.items()}
        self._silent = _silent_ids(tokenizer, self._notation)
        self._fallback = CallReader(HERMES, self._notation)
        for name in self._arguments:
            if not re.search(rf"\b{re.escape(name)}\b", template):
                logger.warning("chat.arguments.%s has no effect: the chat template does not use it.", name)
        if self._drops(user(MARK)):
            raise UserError("chat.template: the template leaves out the user's message. It should print `messages`.")
        self._drops_system = self._drops(system(MARK), user("a"))
        # Some templates read only the first system message, and some only the last.
        self._drops_later_system = any(
            self._drops(system(first), user("a"), assistant("b"), system(later), user("c"))
            for first, later in ((MARK, "d"), ("d", MARK))
        )

    def prompt(self, history: History, now: datetime | None = None) -> Prompt:
        """The prompt for the next reply. A template that prints the date gets `now`."""
        messages, tools = list(history), [complete_schema(tool) for tool in history.tools]
        offered: Schemas = tools
        if (tools and not self._native) or (any(m.tool_calls for m in messages) and self._call_text is None):
            messages, offered = as_plain_messages(messages, tools), ()
        elif tools:
            messages = with_callers(messages)
        prompt = self._prompt(History(messages, offered), now or datetime.now())
        return dataclasses.replace(prompt, tools=tools)

    def _prompt(self, history: History, now: datetime) -> Prompt:
        messages, tools = list(history), history.tools
        given = [index for index, message in enumerate(messages) if "token_ids" in message.extra]
        if any(index > 0 for index in given):
            raise TaskError("a prompt of token ids is used as it is, so no system prompt or message can come before it")
        begun = history.unfinished_reply or ""
        if given or self._plain:
            # The BOS goes in as an id: some tokenizers spell the first word differently after a marker.
            text = apply_template(self._tokenizer, history.to_dicts(), chat_template=PLAIN)
            return Prompt(text, tuple(messages[0].extra["token_ids"]) if given else self._leading, begun, True)
        if history.unfinished_reply is not None:
            messages.pop()
        if begun and not begun.startswith(OPEN):
            # The mark keeps the template from trimming the text, and shows where it ends.
            text, found, _ = self._render([*messages, assistant(begun + MARK)], tools, now, False).rpartition(MARK)
            if not found:
                raise TaskError("the chat template leaves out the unfinished message, so it cannot be continued")
            return Prompt(text, (), begun, True)
        text = self._render(messages, tools, now, True)
        opened = self._notation.opened(text)
        if begun:  # Templates drop or close a think block that they are given, so it is added here.
            begun = self._notation.from_tags(begun)
            return Prompt(text.removesuffix(opened) + begun, (), begun, True)
        return Prompt(text, (), opened)

    def show(self, history: History) -> str:
        """The whole prompt as the model will see it."""
        prompt = self.prompt(history)
        return self.decode(prompt.start) + prompt.text

    def token_ids(self, history: History) -> list[int]:
        """The ids of an episode's first prompt."""
        prompt = self.prompt(history)
        return [*prompt.start, *self.encode(prompt.text)]

    def reply(self, prompt: Prompt, token_ids: Sequence[int]) -> Message:
        """The whole message, with any part that the prompt began, and its thinking between `<think>` tags."""
        text = self.decode([id for id in token_ids if id not in self._silent], prompt.mid_text)
        message = assistant(self._notation.to_tags(prompt.begun + text))
        if not prompt.tools:
            return message
        spelled = prompt.begun + self.decode(token_ids, prompt.mid_text)
        reading = (self._native or self._fallback).read(spelled, prompt.tools)
        if not reading.calls:
            return dataclasses.replace(message, malformed_call=reading.problem)
        return Message("assistant", self._notation.to_tags(self._silence.sub("", reading.rest)).strip(), reading.calls)

    def restated(self, history: History, prompt: Prompt, reply: Message, stop: str, now: datetime) -> str | None:
        """The prompt and a reply with calls up to its `stop`, as later prompts will spell them.

        None if the template then changes the prompt, or leaves out what the reply thought or said.
        """
        after = History(history, history.tools)
        after.extend([reply, *(tool_result(call, _RESULT) for call in reply.tool_calls)])
        try:
            text, found, _ = self.prompt(after, now).text.partition(_RESULT)
        except TaskError:
            return None
        turn, stopped, _ = text[len(prompt.text) :].rpartition(stop)
        said = all(part.strip() in prompt.begun + turn for part in re.split(f"{OPEN}|{CLOSE}", reply.content))
        return prompt.text + turn + stop if found and stopped and said and text.startswith(prompt.text) else None

    def encode(self, text: str, after: int | None = None) -> list[int]:
        """The ids of rendered text that follows the token `after`. The template has put in any BOS."""
        if after in self._markers:
            # Some tokenizers treat the start of a text specially, or let a marker swallow the space after it.
            first, *rest = self.encode(self._markers[after] + text)
            if first == after:
                return rest
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, token_ids: Sequence[int], mid_text: bool = False) -> str:
        """Ids beyond the tokenizer, which a padded vocabulary can sample, have no text."""
        if mid_text:  # SentencePiece drops the space at the start of a text.
            word = self.encode("a")
            return self.decode([*word, *token_ids])[len(self.decode(word)) :]
        known = [id for id in token_ids if id < self._size]
        return str(self._tokenizer.decode(known, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    @functools.cached_property
    def _silence(self) -> re.Pattern[str]:
        return re.compile("|".join(re.escape(self._markers[id]) for id in self._silent if id in self._markers))

    @functools.cached_property
    def _call_text(self) -> str | None:
        """A conversation with a call, up to the call's result, if the template shows both."""
        messages = [user(_RESULT), Message("assistant", tool_calls=(_PROBE,)), tool_result(_PROBE, _RESULT)]
        with contextlib.suppress(TaskError):
            parts = self._apply(messages, _PROBE_TOOLS, datetime.now(), True).split(_RESULT)
            if len(parts) == 3 and _PROBE.name in parts[1]:
                return parts[1]
        return None

    @functools.cached_property
    def _native(self) -> CallReader | None:
        """The reader that gets a call back from what the template writes, if the template lists tools at all."""
        if self._call_text is not None and MARK in self._apply([user("a")], _PROBE_TOOLS, datetime.now(), True):
            # The reply lies somewhere between two markers, or starts a line after one.
            edges = sorted({0, *(at for found in _EDGE.finditer(self._call_text) for at in found.span())})
            replies = [self._call_text[start:end] for start, end in itertools.combinations(edges, 2)]
            for format in (*FORMATS, *declared_formats(self._tokenizer.response_template)):
                reader = CallReader(format, self._notation)
                if any(reader.read(text, _PROBE_TOOLS).calls == (_PROBE_READ,) for text in replies):
                    return reader
        logger.info("The chat template has no known format for tool calls, so the system message explains one.")
        return None

    def _render(self, messages: list[Message], tools: Schemas, now: datetime, ask: bool) -> str:
        """Changes the conversation only as far as the template needs."""
        if self._drops_later_system:
            messages = _system_as_user(messages, keep_first=True)
        if not (self._drops_system and any(message.role == "system" for message in messages)):
            with contextlib.suppress(TaskError):
                return self._apply(messages, tools, now, ask)
            with contextlib.suppress(TaskError):
                return self._apply(_joined(_system_as_user(messages, keep_first=True)), tools, now, ask)
        return self._apply(_joined(_system_as_user(messages, keep_first=False)), tools, now, ask)

    def _apply(self, messages: Sequence[Message], tools: Schemas, now: datetime, ask: bool) -> str:
        dicts = [message.to_dict() for message in messages]
        if self._thinking_apart:
            dicts = [set_thinking_apart(message, self._notation) for message in dicts]
        variables = {"add_generation_prompt": ask, "strftime_now": now.strftime} | self._arguments
        if tools:
            variables["tools"] = list(tools)
        return apply_template(self._tokenizer, dicts, **variables)

    def _drops(self, *messages: Message) -> bool:
        """Whether the template takes the messages, but leaves the mark out without a word."""
        try:
            return MARK not in self._apply(messages, (), datetime.now(), True)
        except TaskError:
            return False


def _system_as_user(messages: list[Message], keep_first: bool) -> list[Message]:
    kept = 1 if keep_first else 0
    return messages[:kept] + [dataclasses.replace(m, role="user") if m.role == "system" else m for m in messages[kept:]]


def _joined(messages: list[Message]) -> list[Message]:
    """Each run of one role as a single message. Tool calls and their results stay apart."""
    joined = []
    for role, neighbours in itertools.groupby(messages, lambda message: message.role):
        run = list(neighbours)
        if role != "tool" and not any(message.tool_calls for message in run):
            run = [dataclasses.replace(run[0], content="\n\n".join(message.content for message in run))]
        joined += run
    return joined


def _silent_ids(tokenizer: PreTrainedTokenizerBase, notation: Notation) -> set[int]:
    """The special tokens that are no part of a reply's text. Pairs of tags, like `<think>` and `</think>`, are."""
    added = {token.content: id for id, token in tokenizer.added_tokens_decoder.items()}
    special = {id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
    pairs = [(f"<{tag[2:]}", tag) for tag in added if tag.startswith("</") and tag != "</s>"]
    spoken = {added.get(text) for text in itertools.chain(notation.markers, *pairs)}
    return special.union(tokenizer.all_special_ids) - spoken
