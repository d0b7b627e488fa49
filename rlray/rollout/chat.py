"""A conversation as tokens, under the model's own chat template."""

from collections.abc import Sequence
from datetime import datetime

from transformers import PreTrainedTokenizerBase

from rlray.data.history import History
from rlray.errors import TaskError, UserError


class ChatFormat:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if not tokenizer.chat_template:
            raise UserError(f"model: the tokenizer in {tokenizer.name_or_path} has no chat template")
        self._tokenizer = tokenizer
        self._size = len(tokenizer)
        self._markers = {id: token.content for id, token in tokenizer.added_tokens_decoder.items()}

    def render(self, history: History, now: datetime) -> str:
        """The prompt for the next reply. A template that prints the date gets `now`."""
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    history.to_dicts(), tokenize=False, add_generation_prompt=True, strftime_now=now.strftime
                )
            )
        except Exception as error:  # noqa: BLE001 - A template is a program, and one odd message can break it in any way.
            roles = ", ".join(message.role for message in history)
            raise TaskError(f"the model's chat template refused the messages ({roles}): {error}") from None

    def encode(self, text: str, after: int | None = None) -> list[int]:
        """The ids of rendered text that follows the token `after`. The template has put in any BOS."""
        if after in self._markers:
            # Some tokenizers treat the start of a text specially, or let a marker swallow the space after it.
            first, *rest = self.encode(self._markers[after] + text)
            if first == after:
                return rest
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, token_ids: Sequence[int], special: bool) -> str:
        """Ids beyond the tokenizer, which a padded vocabulary can sample, have no text."""
        known = [id for id in token_ids if id < self._size]
        return str(self._tokenizer.decode(known, skip_special_tokens=not special, clean_up_tokenization_spaces=False))
