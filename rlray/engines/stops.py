"""Finds the token at which a reply ends: a stop id, or the token that completes a stop string. Both engines use it."""

from collections.abc import Sequence
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from rlray.config import SamplingConfig

# Tokens that may wait for the rest of a character. More than this are taken for invalid bytes.
_MAX_PENDING = 32


class Stop(NamedTuple):
    token_count: int
    """The length of the reply, with the token that ended it."""
    string: str | None
    """None for a stop id."""


class StopDetector:
    """Follows one reply token by token. The work for a token does not grow with the reply's length."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, model_ids: frozenset[int], sampling: SamplingConfig) -> None:
        self.ids = model_ids | sampling.stop_ids
        self._tokenizer = tokenizer
        self._strings = sampling.stop_strings
        self._count = 0
        self._stop: Stop | None = None
        self._tail = ""
        """The end of the text so far, as long as a stop string may have begun in it."""
        self._pending: list[int] = []
        """The latest tokens, while they end inside a character."""
        if self._strings:
            self._tail_length = max(map(len, self._strings))
            # SentencePiece drops the space at the start of a text, so tokens are decoded after a word.
            self._word_ids = tokenizer.encode("a", add_special_tokens=False)
            self._word_length = len(self._decode(self._word_ids))

    def add(self, token_id: int) -> Stop | None:
        """Takes the next token. Returns the stop if that token ends the reply."""
        self._count += 1
        if token_id in self.ids:
            self._stop = Stop(self._count, None)
        elif self._strings:
            string = self._completed_string(token_id)
            if string is not None:
                self._stop = Stop(self._count, string)
        return self._stop

    def search(self, reply_ids: Sequence[int]) -> Stop | None:
        """Takes the tokens of a growing reply that it has not seen yet. Returns the reply's first stop."""
        while self._stop is None and self._count < len(reply_ids):
            self.add(reply_ids[self._count])
        return self._stop

    def _completed_string(self, token_id: int) -> str | None:
        """Returns the stop string that this token completes. Of several, the one that begins first."""
        if self._tokenizer.convert_ids_to_tokens(token_id) is None:  # An id of a padded vocabulary has no text.
            return None
        self._pending.append(token_id)
        text = self._tail + self._decode([*self._word_ids, *self._pending])[self._word_length :]
        if not text.endswith("\N{REPLACEMENT CHARACTER}") or len(self._pending) >= _MAX_PENDING:
            self._tail = text[-self._tail_length :]
            self._pending.clear()
        found = [string for string in self._strings if string in text]
        return min(found, key=text.index, default=None)

    def _decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))
