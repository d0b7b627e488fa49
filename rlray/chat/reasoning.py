"""Models mark their thinking in different ways. In a History it is always `<think>...</think>` before the answer."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from rlray.data.thinking import THINK_CLOSE, THINK_OPEN, split_think_block

NEVER_MATCHES = "(?!)"
TOKEN_LIKE = r"<[^<>]+>|\[[A-Z_/]+\]"
"""A pattern for text that looks like a special token."""


@dataclass(frozen=True)
class ThinkingFormat:
    """How one family of models writes its thinking."""

    open: str
    close: str
    special_tokens: tuple[str, ...] = ()
    """The special tokens that the format is made of."""
    answer_prefix: str = ""
    """The text between the end of the thinking and the answer."""
    header_pattern: str = NEVER_MATCHES
    """A pattern for anything else that stands between the parts of a reply."""

    def opening_at_end(self, prompt: str) -> str:
        """Returns the opening of a think block that the prompt ends with, including any whitespace, or else ""."""
        stripped_prompt = prompt.rstrip()
        opening = self.open.rstrip()
        if not stripped_prompt.endswith(opening):
            return ""
        return prompt[len(stripped_prompt) - len(opening) :]

    def to_tags(self, reply: str) -> str:
        """Rewrites a reply from this format to `<think>` tags. A block that was never closed stays open."""
        if self is TAGS:
            return reply

        def with_tags(block: re.Match[str]) -> str:
            closing = THINK_CLOSE if block["close"] else ""
            return THINK_OPEN + block["thinking"] + closing

        before_close, close, _ = reply.partition(self.close)
        if close and before_close.strip() and self.open not in before_close and not self.answer_prefix:
            reply = self.open + reply  # The model left out the opening.
        block_pattern = rf"{re.escape(self.open)}(?P<thinking>.*?)(?:(?P<close>{re.escape(self.close)})|\Z)"
        reply = re.sub(block_pattern, with_tags, reply, flags=re.DOTALL)
        leftovers = [self.header_pattern, *map(re.escape, self.special_tokens)]
        return re.sub("|".join(leftovers), "", reply)

    def from_tags(self, reply: str) -> str:
        """Rewrites a reply from `<think>` tags to this format."""
        reply = reply.replace(THINK_OPEN, self.open, 1)
        return reply.replace(THINK_CLOSE, self.close + self.answer_prefix, 1)


TAGS = ThinkingFormat(THINK_OPEN, THINK_CLOSE)
GEMMA = ThinkingFormat("<|channel>thought\n", "<channel|>", special_tokens=("<|channel>", "<channel|>"))
# gpt-oss writes a reply as several messages, each on a channel. A truncated reply may end inside a message's header.
HARMONY = ThinkingFormat(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    special_tokens=("<|channel|>", "<|message|>", "<|start|>", "<|end|>"),
    answer_prefix="<|start|>assistant<|channel|>final<|message|>",
    header_pattern=r"<\|start\|>(?:assistant)?|<\|channel\|>(?:[^<]|<\|constrain\|>)*<\|message\|>|<\|channel\|>\w*",
)


@dataclass(frozen=True)
class ExampleReply:
    """What a template writes after its generation prompt, around the parts of a reply."""

    before_thinking: str
    before_answer: str
    """The text between the thinking and the answer."""
    before_lone_answer: str
    """The text before an answer that has no thinking."""


def find_thinking_format(template: str, tokens: Collection[str], example: ExampleReply | None) -> ThinkingFormat:
    """Returns a model's format, given its template, its added tokens, and how the template writes thinking."""
    for thinking_format in (HARMONY, GEMMA):
        if thinking_format.special_tokens[0] in template:
            return thinking_format
    if THINK_OPEN in template or THINK_CLOSE in template:
        return TAGS
    from_example = _format_of_example(example) if example else None
    return from_example or _format_of_token_names(template, tokens) or TAGS


def _format_of_example(example: ExampleReply) -> ThinkingFormat | None:
    opening = example.before_thinking.strip()
    between = example.before_answer.strip()
    closing = re.match(TOKEN_LIKE, between)
    if not re.search(TOKEN_LIKE, opening) or not closing:
        return None
    tokens = tuple(dict.fromkeys(re.findall(TOKEN_LIKE, opening + between)))
    answer_prefix = between[closing.end() :]
    if not answer_prefix:
        return ThinkingFormat(opening, closing[0], tokens)
    # The answer is a message of its own. Its header may hold plain words, such as those of " to=user<|message|>".
    headers = [re.escape(header) for header in (answer_prefix, example.before_lone_answer) if header]
    return ThinkingFormat(example.before_thinking, closing[0], tokens, answer_prefix, "|".join(headers))


def _format_of_token_names(template: str, tokens: Collection[str]) -> ThinkingFormat | None:
    """Looks for a pair of tokens such as `[THINK]` and `[/THINK]`, or `<|START_THINKING|>` and `<|END_THINKING|>`."""
    for closing in tokens:
        if not re.search("think|thought|reason", closing, re.IGNORECASE):
            continue
        if closing.startswith("</") and closing not in template:
            continue  # A reply's text keeps such tags, and a reward may look for them.
        for end, start in (("/", ""), ("end", "start"), ("end", "begin"), ("END", "START"), ("END", "BEGIN")):
            opening = closing.replace(end, start, 1)
            if opening != closing and opening in tokens:
                return ThinkingFormat(opening, closing, special_tokens=(opening, closing))
    return None


def needs_thinking_key(template: str, thinking_format: ThinkingFormat) -> bool:
    """Returns whether a template needs a message's thinking under a key of its own, and would not find it by tags."""
    if thinking_format in (HARMONY, GEMMA):
        return True
    reads_key = re.search(r"reasoning_content|\.thinking\b", template) is not None
    splits_at_tag = re.search(r"split\(.</think>", template) is not None
    return reads_key and not splits_at_tag


def with_native_thinking(message: dict[str, Any], thinking_format: ThinkingFormat) -> dict[str, Any]:
    """Returns the message with its `<think>` block in the model's own format, for a template that only prints it."""
    if message["role"] != "assistant" or split_think_block(message["content"]) is None:
        return message
    return message | {"content": thinking_format.from_tags(message["content"])}


def move_thinking_to_key(message: dict[str, Any], thinking_format: ThinkingFormat) -> dict[str, Any]:
    """Returns the message with its `<think>` block moved from its content to the keys that templates read."""
    parts = split_think_block(message["content"])
    if message["role"] != "assistant" or parts is None:
        return message
    thinking, answer = parts
    if thinking_format is HARMONY and "tool_calls" in message and answer:
        # The template of gpt-oss refuses a call that comes with both thinking and an answer.
        thinking = f"{thinking}\n{answer}"
        answer = ""
    # Keys that the message already has take precedence.
    return {"reasoning_content": thinking, "thinking": thinking, **message, "content": answer}
