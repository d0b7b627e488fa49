"""Keeps the spelling of a special token inside a message as text, so that a tool's result cannot forge a turn.

A chat template gives one string, in which the tokenizer finds special tokens wherever they are spelled. So before
rendering, each such spelling in a message gets a BREAK after its first character, and the text is encoded in the pieces
between the breaks.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from rlray.chat.chat_template import ChatTemplate
from rlray.chat.reasoning import TOKEN_LIKE
from rlray.data.history import Message

BREAK = "\ufdd0"
"""A noncharacter, which Unicode keeps for a program's own use. It is never encoded."""


class Spellings:
    """The spellings of some tokens. There may be thousands, which share a few beginnings."""

    def __init__(self, spellings: Iterable[str]) -> None:
        self._spellings = {spelling for spelling in spellings if len(spelling) > 1}
        self._lengths = {len(spelling) for spelling in self._spellings}
        beginnings = sorted({spelling[:2] for spelling in self._spellings})
        alternatives = [f"{re.escape(first)}(?={re.escape(second)})" for first, second in map(tuple, beginnings)]
        self._first_character = re.compile("|".join(alternatives) or "(?!)")

    def first_in(self, text: str) -> str | None:
        return next(filter(None, map(self._spelling_at, self._first_character.finditer(text))), None)

    def broken(self, value: Any) -> Any:
        """Returns a text with a BREAK in each of these spellings. Lists and objects are searched at any depth."""
        if isinstance(value, str):
            return self._first_character.sub(self._with_break, value)
        if isinstance(value, list):
            return [self.broken(item) for item in value]
        if isinstance(value, dict):
            return {self.broken(key): self.broken(item) for key, item in value.items()}
        return value

    def _with_break(self, match: re.Match[str]) -> str:
        return match[0] + BREAK if self._spelling_at(match) else match[0]

    def _spelling_at(self, match: re.Match[str]) -> str | None:
        for length in self._lengths:
            candidate = match.string[match.start() : match.start() + length]
            if candidate in self._spellings:
                return candidate
        return None


class SpecialTokens:
    """Sorts a tokenizer's added tokens by who may write them."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: ChatTemplate) -> None:
        added = [token.content for token in tokenizer.added_tokens_decoder.values()]
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        special.update(tokenizer.all_special_tokens)
        # Some tokenizers, such as DeepSeek's, do not mark their turn markers as special.
        conversation = template.example_conversation()
        written = template.source + conversation
        markup = special | {text for text in added if re.fullmatch(TOKEN_LIKE, text) and text in written}
        tags = _paired_tags(added)
        thinking = set(template.thinking_format.special_tokens)

        markers = {text for text in markup if text in conversation} - tags
        markers |= {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token} & special
        self.markers = markers - thinking
        """The tokens that begin and end turns and texts. They are left out of a reply's text."""
        self._of_turns = Spellings(markers if template.thinking_format.answer_prefix else self.markers)
        self._of_users = Spellings(markers | (special - tags - thinking))
        self._of_tools = Spellings(markup)

    def as_text(self, message: Message) -> Message:
        """Returns the message with the spellings broken that its role may not write."""
        if message.special_tokens:
            return message
        spellings = self._forbidden_to(message)
        content = spellings.broken(message.content)
        if content == message.content and not message.tool_calls and not message.extra:
            return message
        calls = [
            replace(call, name=spellings.broken(call.name), arguments=spellings.broken(call.arguments))
            for call in message.tool_calls
        ]
        return replace(message, content=content, tool_calls=tuple(calls), extra=spellings.broken(message.extra))

    def schema_as_text(self, schema: dict[str, Any]) -> dict[str, Any]:
        return dict(self._of_users.broken(schema))

    def spelled_in(self, message: Message) -> str | None:
        """Returns the first special token that the message spells, and that will be encoded as text."""
        return None if message.special_tokens else self._forbidden_to(message).first_in(message.content)

    def _forbidden_to(self, message: Message) -> Spellings:
        if message.role == "tool":
            return self._of_tools
        return self._of_turns if message.role in ("system", "assistant") else self._of_users


def _paired_tags(added: Collection[str]) -> set[str]:
    """Returns the tokens such as `<think>` and `</think>`. Prompts name these, and rewards look for them."""
    tags = set()
    for text in added:
        if text.startswith("</") and text != "</s>":
            tags |= {"<" + text.removeprefix("</"), text}
    return tags
