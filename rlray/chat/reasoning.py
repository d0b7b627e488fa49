"""Models mark their thinking in different ways. In a History it is always `<think>...</think>` before the answer."""

import re
from dataclasses import dataclass
from typing import Any

OPEN, CLOSE = "<think>", "</think>"


@dataclass(frozen=True)
class Notation:
    """How one family of models writes its thinking."""

    open: str
    close: str
    markers: tuple[str, ...] = ()
    """The special tokens that it is made of."""
    answer: str = ""
    """What comes between the thinking and the answer."""
    header: str = "(?!)"
    """A pattern for what else stands between the parts of a reply. The default matches nothing."""

    @classmethod
    def of(cls, template: str) -> "Notation":
        return next((notation for notation in (HARMONY, GEMMA) if notation.markers[0] in template), TAGS)

    def opened(self, prompt: str) -> str:
        """The start of a think block that the prompt ends with, or nothing."""
        bare = prompt.rstrip()
        return prompt[len(bare) - len(self.open.rstrip()) :] if bare.endswith(self.open.rstrip()) else ""

    def to_tags(self, reply: str) -> str:
        if self is TAGS:
            return reply
        block = re.compile(f"{re.escape(self.open)}(.*?)(?:({re.escape(self.close)})|\\Z)", re.DOTALL)
        reply = block.sub(lambda found: OPEN + found[1] + (CLOSE if found[2] else ""), reply)
        return re.sub("|".join([self.header, *map(re.escape, self.markers)]), "", reply)

    def from_tags(self, reply: str) -> str:
        return reply.replace(OPEN, self.open, 1).replace(CLOSE, self.close + self.answer, 1)


TAGS = Notation(OPEN, CLOSE)
GEMMA = Notation("<|channel>thought\n", "<channel|>", ("<|channel>", "<channel|>"))
# gpt-oss writes a reply as several messages, each on a channel. One that is cut short may end inside a header.
HARMONY = Notation(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    ("<|channel|>", "<|message|>", "<|start|>", "<|end|>"),
    "<|start|>assistant<|channel|>final<|message|>",
    r"<\|start\|>(?:assistant)?|<\|channel\|>[^<]*<\|message\|>|<\|channel\|>\w*",
)


def wants_thinking_apart(template: str) -> bool:
    """Whether the template expects a message's thinking under a key of its own, and would not find the tags in it."""
    if Notation.of(template) is not TAGS:
        return True
    return bool(re.search(r"reasoning_content|\.thinking\b", template)) and not re.search(r"split\(.</think>", template)


def set_thinking_apart(message: dict[str, Any], notation: Notation) -> dict[str, Any]:
    content = message["content"].lstrip()
    if message["role"] != "assistant" or not content.startswith(OPEN):
        return message
    thinking, _, answer = content.removeprefix(OPEN).partition(CLOSE)
    if notation is HARMONY and "tool_calls" in message and answer:  # Its template refuses both beside a call.
        thinking, answer = f"{thinking}\n{answer}", ""
    return {"reasoning_content": thinking, "thinking": thinking} | message | {"content": answer}
