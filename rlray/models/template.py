"""Which chat template a tokenizer uses, and the token that ends a reply under it."""

from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from rlray.errors import TaskError, UserError

# The template for base models. A reply continues its prompt directly, and a blank line precedes any other message.
PLAIN = (
    "{% for message in messages %}{% if not loop.first and message.role != 'assistant' %}{{ '\\n\\n' }}{% endif %}"
    "{{ message.content }}{% endfor %}"
)
PLAIN_WITH_BOS = "{{ bos_token }}" + PLAIN
SENTINEL = "7305196482"
"""A sentinel to put into a message and find in what a template renders. Digits pass through any filter unchanged."""


def load_tokenizer(folder: Path, architecture: Any, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    return AutoTokenizer.from_pretrained(folder, config=architecture, trust_remote_code=trust_remote_code)


def set_template(tokenizer: PreTrainedTokenizerBase, setting: str) -> None:
    """Gives the tokenizer the template that `chat.template` names, so that it is also saved with it."""
    if setting == "plain":
        adds_bos = leading_ids(tokenizer) == [tokenizer.bos_token_id]
        tokenizer.chat_template = PLAIN_WITH_BOS if adds_bos else PLAIN
    elif setting != "model":
        try:
            tokenizer.chat_template = Path(setting).read_text(encoding="utf-8-sig")
        except OSError as error:
            raise UserError(
                f"chat.template should be model, plain or a file; cannot read {setting!r:.200}: {error.strerror}"
            ) from None
        except UnicodeDecodeError:
            raise UserError(f"chat.template: {setting} is not UTF-8 text") from None
        if not tokenizer.chat_template.strip():
            raise UserError(f"chat.template: {setting} is empty")


def leading_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Returns the ids that the tokenizer puts before any text: its BOS, if it adds one."""
    with_special_tokens = tokenizer.encode("a")
    first_text_id = tokenizer.encode("a", add_special_tokens=False)[0]
    return list(with_special_tokens[: with_special_tokens.index(first_text_id)])


def apply_template(tokenizer: PreTrainedTokenizerBase, messages: list[dict[str, Any]], **variables: Any) -> str:
    """Renders messages as text. Raises UserError if the template is invalid, and TaskError if it refuses them."""
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, **variables))
    except TemplateSyntaxError as error:
        raise UserError(f"chat.template: line {error.lineno} is not valid Jinja: {error.message}") from None
    except Exception as error:  # noqa: BLE001 - A template is a program, and one odd message can break it in any way.
        roles = ", ".join(message["role"] for message in messages)
        raise TaskError(f"the chat template refused the messages ({roles}): {error}") from None


def end_of_turn(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """Returns the special token that the template writes straight after the last reply, if there is one."""
    try:
        text = apply_template(tokenizer, [{"role": "user", "content": "a"}, {"role": "assistant", "content": SENTINEL}])
    except TaskError:  # There is no template, or it wants other messages.
        return None
    after_reply = text.partition(SENTINEL)[2].lstrip()
    for token_id, token in tokenizer.added_tokens_decoder.items():
        if token.special and after_reply.startswith(token.content):
            return token_id
    return None
