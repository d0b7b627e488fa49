"""Renders a conversation as tokens under a chat template, and parses sampled tokens into a reply."""

import copy
import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from rlray.chat.call_formats import HERMES
from rlray.chat.chat_template import RESULT_SENTINEL, ChatTemplate, Schemas
from rlray.chat.special_tokens import BREAK, SpecialTokens
from rlray.chat.tool_calls import CallParser, as_plain_messages, complete_schema, with_tool_names
from rlray.data.history import History, Message, assistant, tool_result, user
from rlray.data.roles import ROLES, standard_role
from rlray.data.thinking import THINK_CLOSE, THINK_OPEN
from rlray.errors import TaskError
from rlray.models.template import PLAIN, PLAIN_WITH_BOS, SENTINEL, apply_template, leading_ids

# A group's episodes start together, so only the latest first prompts are asked for again.
CACHED_FIRST_PROMPTS = 16


@dataclass(frozen=True)
class Prompt:
    """A rendered conversation, ready for the model's next reply."""

    text: str
    """With a `special_tokens.BREAK` in each spelling of a special token that has to stay text."""
    start: tuple[int, ...] = ()
    """Token ids that come before the text: a prompt that was given as ids, or the BOS of plain text."""
    reply_prefix: str = ""
    """The part of the reply that the text already ends with: an unfinished message, or an opened think block."""
    keep_leading_space: bool = False
    """Whether the model continues running text, so that a space at the start of its reply has to be kept."""
    tools: Schemas = ()
    """The tools that the reply may call."""


class Renderer:
    """Converts between messages and tokens for one model."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, arguments: Mapping[str, Any] | None = None) -> None:
        """Uses the tokenizer's chat template, which `ModelSpec.tokenizer` has set. `arguments` are its variables."""
        self._tokenizer = tokenizer
        self._tokenizer_size = len(tokenizer)
        self.eos_id: int | None = tokenizer.eos_token_id
        self._template = ChatTemplate(tokenizer, arguments or {})
        self.thinking_format = self._template.thinking_format
        self.is_plain = self._template.source in (PLAIN, PLAIN_WITH_BOS)
        self.special_tokens = SpecialTokens(tokenizer, self._template)
        self._bos_ids = tuple(leading_ids(tokenizer)) if self.is_plain else ()
        self.added_tokens = {token_id: token.content for token_id, token in tokenizer.added_tokens_decoder.items()}
        self._hidden_ids = {id for id, text in self.added_tokens.items() if text in self.special_tokens.markers}
        self._fallback_call_parser = CallParser(HERMES, self.thinking_format)
        self.encode_first_prompt = functools.lru_cache(CACHED_FIRST_PROMPTS)(self._encode_read_only)
        """Encodes a prompt once for all episodes of a group."""
        self.allows_shortcuts = True
        """Whether a long conversation may be rendered from its end, as `incremental.render` does."""

    def with_arguments(self, arguments: Mapping[str, Any]) -> Self:
        """Returns a renderer in which these variables of the template take the place of the run's."""
        if not arguments:
            return self
        changed = copy.copy(self)
        changed._template = self._template.with_arguments(arguments)
        return changed

    def template_names(self, name: str) -> bool:
        """Whether the template's code has this word, as a variable or as a role."""
        return self._template.names(name)

    @functools.cached_property
    def generation_prompt(self) -> str:
        """What the template writes from the end of a user's message to the reply, if that has a special token."""
        try:
            ending = self.prompt(History([user(SENTINEL)])).text.rpartition(SENTINEL)[2].strip()
        except TaskError:
            return ""
        return ending if any(marker in ending for marker in self.special_tokens.markers) else ""

    @property
    def template_reach(self) -> int:
        """How many messages before a change the template may rewrite by counting, in turns or in messages."""
        return 4 + 2 * self._template.largest_number

    def prompt(self, history: History, now: datetime | None = None) -> Prompt:
        """Returns the prompt for the next reply. A template that prints the date gets `now`."""
        for_template, schemas = self._for_template(history)
        if self.is_plain or any("token_ids" in message.extra for message in for_template):
            prompt = self._plain_prompt(for_template)
        else:
            prompt = self._chat_prompt(for_template, now or datetime.now())
        return dataclasses.replace(prompt, tools=schemas, reply_prefix=prompt.reply_prefix.replace(BREAK, ""))

    def finished_text(self, history: History, now: datetime) -> str:
        """Returns the template's text of a conversation whose last message is a complete reply."""
        for_template, _ = self._for_template(history)
        return self._template.render(list(for_template), for_template.tools, now, add_generation_prompt=False)

    def _for_template(self, history: History) -> tuple[History, Schemas]:
        """Returns a conversation as the template can take it, and the complete schemas of its tools."""
        messages = [self.special_tokens.as_text(self._with_known_role(message)) for message in history]
        schemas = [complete_schema(tool) for tool in history.tools]
        tools = [self.special_tokens.schema_as_text(schema) for schema in schemas]
        if self._needs_tools_as_text(messages, tools):
            for_template = History(as_plain_messages(messages, tools))
        elif tools:
            for_template = History(with_tool_names(messages), tools)
        else:
            for_template = History(messages)
        return for_template, schemas

    def _with_known_role(self, message: Message) -> Message:
        if message.role in ROLES or self._template.has_role(message.role):
            return message
        return dataclasses.replace(message, role=standard_role(message.role))

    def _needs_tools_as_text(self, messages: list[Message], tools: Schemas) -> bool:
        """Returns whether the conversation has tools or calls that the template cannot render itself."""
        if tools and self._template.native_call_parser is None:
            return True
        has_calls = any(message.tool_calls or message.role == "tool" for message in messages)
        return has_calls and not self._template.renders_calls

    def _plain_prompt(self, history: History) -> Prompt:
        """Renders a conversation without chat markup: for a base model, or after a first message of token ids."""
        messages = list(history)
        if any("token_ids" in message.extra for message in messages[1:]):
            raise TaskError("a prompt of token ids is used as it is, so no system prompt or message can come before it")
        if messages and "token_ids" in messages[0].extra:
            start = tuple(messages[0].extra["token_ids"])
        else:
            # The BOS goes in as an id, because some tokenizers spell the first word differently after a special token.
            start = self._bos_ids
        text = apply_template(self._tokenizer, history.to_dicts(), chat_template=PLAIN)
        if start == self._bos_ids and start and text.startswith(self.decode(start)):  # The text has its own.
            start = ()
        return Prompt(text, start, reply_prefix=history.unfinished_reply or "", keep_leading_space=True)

    def _chat_prompt(self, history: History, now: datetime) -> Prompt:
        """Renders a conversation with the chat template. If its last message is unfinished, the prompt ends in it."""
        messages = list(history)
        unfinished = history.unfinished_reply
        if unfinished is not None:
            messages.pop()

        if unfinished and not unfinished.startswith(THINK_OPEN):
            # The sentinel keeps the template from trimming the text, and shows where the text ends.
            messages.append(assistant(unfinished + SENTINEL))
            rendered = self._template.render(messages, history.tools, now, add_generation_prompt=False)
            text, sentinel, _ = rendered.rpartition(SENTINEL)
            if not sentinel:
                raise TaskError("the chat template leaves out the unfinished message, so it cannot be continued")
            return Prompt(text, reply_prefix=unfinished, keep_leading_space=True)

        text = self._template.render(messages, history.tools, now, add_generation_prompt=True)
        think_opening = self.thinking_format.opening_at_end(text)
        if unfinished:
            # Templates drop or close a think block that they are given, so unfinished thinking is appended here.
            reply_prefix = self.thinking_format.from_tags(unfinished)
            return Prompt(
                text.removesuffix(think_opening) + reply_prefix, reply_prefix=reply_prefix, keep_leading_space=True
            )
        return Prompt(text, reply_prefix=think_opening)

    def show(self, history: History) -> str:
        """Returns the complete prompt as text, as the model will see it."""
        prompt = self.prompt(history)
        return self.decode(prompt.start) + prompt.text.replace(BREAK, "")

    def token_ids(self, history: History) -> list[int]:
        """Returns the token ids of an episode's first prompt."""
        prompt = self.prompt(history)
        return [*prompt.start, *self.encode(prompt.text)]

    def reply(
        self, prompt: Prompt, token_ids: Sequence[int], stop_string: str | None = None, keep_call_text: bool = False
    ) -> Message:
        """Parses sampled tokens into a message.

        The message starts with the prompt's `reply_prefix`, and has its thinking between `<think>` tags. It ends before
        the `stop_string`, or with it if that closes a tag. Tool calls are parsed only if the prompt has tools.
        """

        def text_of(ids: Sequence[int]) -> str:
            text = self.decode(ids, prompt.keep_leading_space)
            if stop_string:
                before, stop, _ = text.partition(stop_string)
                text = before + stop if is_closing_tag(stop_string) else before
            return prompt.reply_prefix + text

        raw_text = text_of(token_ids)
        if stop_string:  # It may hold a hidden token, so those are removed only after the cut.
            text = self._hidden_pattern.sub("", raw_text)
        else:
            text = text_of([token_id for token_id in token_ids if token_id not in self._hidden_ids])
        message = assistant(self.thinking_format.to_tags(text))
        if not prompt.tools:
            return message

        # Call formats are made of special tokens, so the parser needs the hidden ones too.
        parser = self._template.native_call_parser or self._fallback_call_parser
        parsed = parser.parse(raw_text, prompt.tools)
        if not parsed.calls:
            return dataclasses.replace(message, malformed_call=parsed.problem)
        if keep_call_text:
            return dataclasses.replace(message, tool_calls=parsed.calls)
        visible_text = self._hidden_pattern.sub("", parsed.text)
        return Message("assistant", self.thinking_format.to_tags(visible_text).strip(), parsed.calls)

    def restated(
        self, history: History, prompt: Prompt, reply: Message, stop: str, render: Callable[[History], Prompt]
    ) -> str | None:
        """Returns the prompt and a reply with tool calls, up to the reply's `stop` token, as later prompts spell them.

        A template writes calls in its own spacing, so this may differ from the text that was sampled. The result is
        None if the template then changes the prompt, or leaves out what the reply thought or said. `render` makes
        the later prompts.
        """
        continued = History(history, history.tools)
        continued.append(reply)
        continued.extend(tool_result(call, RESULT_SENTINEL) for call in reply.tool_calls)
        try:
            later_text = render(continued).text
        except TaskError:
            return None

        before_results, sentinel, _ = later_text.partition(RESULT_SENTINEL)
        if not sentinel or not before_results.startswith(prompt.text):
            return None
        reply_text, found_stop, _ = before_results.removeprefix(prompt.text).rpartition(stop)
        if not found_stop:
            return None
        for part in re.split(f"{THINK_OPEN}|{THINK_CLOSE}", reply.content):
            if part.strip() not in prompt.reply_prefix + reply_text:
                return None
        return prompt.text + reply_text + stop

    def encode(self, text: str, after: int | None = None) -> list[int]:
        """Returns the ids of rendered text that follows the token `after`. No BOS is added: the template writes it."""
        text, *pieces = text.split(BREAK)
        token_ids = self._encode_piece(text, after)
        for piece in pieces:
            token_ids += self._encode_continuation(piece)
        return token_ids

    def _encode_continuation(self, text: str) -> list[int]:
        """SentencePiece puts a space before a text, so it is encoded after a line break."""
        line_break = self._encode_piece("\n")
        token_ids = self._encode_piece("\n" + text)
        return token_ids[len(line_break) :] if token_ids[: len(line_break)] == line_break else self._encode_piece(text)

    def _encode_piece(self, text: str, after: int | None = None) -> list[int]:
        if after in self.added_tokens:
            # Some tokenizers treat the start of a text specially, or let a special token swallow the space after it.
            first, *rest = self._encode_piece(self.added_tokens[after] + text)
            if first == after:
                return rest
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _encode_read_only(self, text: str) -> NDArray[np.int32]:
        token_ids = np.array(self.encode(text), np.int32)
        token_ids.flags.writeable = False
        return token_ids

    def decode(self, token_ids: Sequence[int], keep_leading_space: bool = False) -> str:
        """Returns the text of token ids, including special tokens. With `keep_leading_space`, a leading space is kept.

        Ids beyond the tokenizer's size, which a model with a padded vocabulary can sample, have no text.
        """
        if keep_leading_space:
            # SentencePiece drops the space at the start of a text, so the ids are decoded after another word.
            word_ids = self.encode("a")
            word = self.decode(word_ids)
            return self.decode([*word_ids, *token_ids])[len(word) :]
        known_ids = [token_id for token_id in token_ids if token_id < self._tokenizer_size]
        return str(self._tokenizer.decode(known_ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    @functools.cached_property
    def _hidden_pattern(self) -> re.Pattern[str]:
        """Matches the text of any hidden token."""
        return re.compile("|".join(map(re.escape, self.special_tokens.markers)))


def is_closing_tag(text: str) -> bool:
    """Whether a stop, such as `</answer>`, belongs to the reply. Rewards and parsers need the end of a tag."""
    return text.strip() != "</s>" and re.fullmatch(r"\s*</[^<>]+>\s*", text) is not None
