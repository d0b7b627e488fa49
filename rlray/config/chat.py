"""The `chat` section: how conversations become tokens."""

from pydantic import Field, JsonValue, field_validator

from rlray.config.section import Section

NAMED_TEMPLATES = ("model", "plain")
"""Any other value of `chat.template` is a path."""
_RESERVED = {
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
    "conversation",
    "messages",
    "strftime_now",
    "tokenize",
}


class ChatConfig(Section):
    """How a conversation becomes tokens."""

    template: str = Field("model", min_length=1)
    """`model` for the model's own chat template, `plain` for text as it is (base models), or a Jinja file."""
    arguments: dict[str, JsonValue] = {}
    """Variables for the template, such as `enable_thinking`."""

    @field_validator("arguments")
    @classmethod
    def _not_reserved(cls, value: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if taken := sorted(_RESERVED & value.keys()):
            raise ValueError(f"{taken[0]} is set by rlray")
        return value
