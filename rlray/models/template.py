"""Loads a model's tokenizer, gives it the run's chat template, and finds the token that ends a reply under that."""

from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers import AutoTokenizer, PreTrainedTokenizerBase, TokenizersBackend
from transformers.integrations.mistral.tokenizer import _resolve_chat_template, convert_tekken_tokenizer
from transformers.models.auto.tokenization_auto import get_tokenizer_config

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
    if (folder / "tekken.json").is_file():
        return _load_mistral_tokenizer(folder)
    return AutoTokenizer.from_pretrained(folder, config=architecture, trust_remote_code=trust_remote_code)


def _load_mistral_tokenizer(folder: Path) -> PreTrainedTokenizerBase:
    """`AutoTokenizer` would choose `mistral_common`'s class, which has no template and encodes no special tokens.

    If the folder has no template, `mistral_common` writes the one for the version of tekken.json.
    """
    tekken = str(folder / "tekken.json")
    if (folder / "tokenizer.json").is_file():
        tokenizer = TokenizersBackend.from_pretrained(folder, fix_mistral_regex=True)
        tokenizer.chat_template = _resolve_chat_template(tekken, tokenizer.chat_template)
    else:
        tokenizer = convert_tekken_tokenizer(tekken, get_tokenizer_config(folder).get("chat_template"))
        tokenizer.add_bos_token = True
        tokenizer.name_or_path = str(folder)
    return tokenizer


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
    thinking = SENTINEL[::-1]
    reply = {"role": "assistant", "content": SENTINEL, "reasoning_content": thinking}
    try:
        text = apply_template(tokenizer, [{"role": "user", "content": "a"}, reply])
    except TaskError:  # There is no template, or it wants other messages.
        return None
    before_answer, _, after_answer = text.partition(SENTINEL)
    token_id = _leading_special_token(tokenizer, after_answer)
    if token_id is not None and token_id == _leading_special_token(tokenizer, before_answer.partition(thinking)[2]):
        # That token ends the thinking too, so the next one ends the turn.
        token = tokenizer.added_tokens_decoder[token_id].content
        return _leading_special_token(tokenizer, after_answer.partition(token)[2])
    return token_id


def _leading_special_token(tokenizer: PreTrainedTokenizerBase, text: str) -> int | None:
    text = text.lstrip()
    for token_id, token in tokenizer.added_tokens_decoder.items():
        if token.special and text.startswith(token.content):
            return int(token_id)
    return None
