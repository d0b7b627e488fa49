"""Models mark their thinking in different ways. In a History it is always `<think>...</think>` before the answer."""

import re
from dataclasses import dataclass
from typing import Any

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"
NEVER_MATCHES = "(?!)"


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

    @classmethod
    def of(cls, template: str) -> "ThinkingFormat":
        """Returns the format that a chat template uses."""
        for thinking_format in (HARMONY, GEMMA):
            if thinking_format.special_tokens[0] in template:
                return thinking_format
        return TAGS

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
    header_pattern=r"<\|start\|>(?:assistant)?|<\|channel\|>[^<]*<\|message\|>|<\|channel\|>\w*",
)


def needs_thinking_key(template: str) -> bool:
    """Returns whether a template needs a message's thinking under a key of its own, and would not find it by tags."""
    if ThinkingFormat.of(template) is not TAGS:
        return True
    reads_key = re.search(r"reasoning_content|\.thinking\b", template) is not None
    splits_at_tag = re.search(r"split\(.</think>", template) is not None
    return reads_key and not splits_at_tag


def move_thinking_to_key(message: dict[str, Any], thinking_format: ThinkingFormat) -> dict[str, Any]:
    """Returns the message with its `<think>` block moved from its content to the keys that templates read."""
    content = message["content"].lstrip()
    if message["role"] != "assistant" or not content.startswith(THINK_OPEN):
        return message
    thinking, _, answer = content.removeprefix(THINK_OPEN).partition(THINK_CLOSE)
    if thinking_format is HARMONY and "tool_calls" in message and answer:
        # The template of gpt-oss refuses a call that comes with both thinking and an answer.
        thinking = f"{thinking}\n{answer}"
        answer = ""
    # Keys that the message already has take precedence.
    return {"reasoning_content": thinking, "thinking": thinking, **message, "content": answer}
