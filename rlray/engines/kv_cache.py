"""The Transformers engine's cache of keys, values and recurrent states, and the passes that read and fill it.

Each sequence has a row, and rows are kept adjacent so that decoding attends to them without a copy. A new sequence
copies its longest known prefix: from a row, even one filled in the same pass, or from a sequence that has ended, such
as the previous turn of its episode.

A recurrent state cannot be cut back to an earlier token. So a model with such layers can share a prefix only where a
state was kept: before the last token of a prompt, and at the end of a sequence.
"""

import math
from collections import deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rlray.data.segment import common_prefix
from rlray.models.attention import AttentionRules, attention
from rlray.models.recurrent import Mixer, State

# The cache grows in steps of this many rows and tokens. Below one step its rows double, since a long row is large.
ROW_STEP = 8
TOKEN_STEP = 64
# A prompt attends in blocks of this many tokens, so that no mask or matrix of scores is quadratic in its length.
PREFILL_BLOCK = 512

States = dict[Mixer, State]
"""The state of every recurrent layer, after the same tokens."""


@dataclass
class _Row:
    """The running sequence that one row of the cache belongs to."""

    key: Hashable
    tokens: np.ndarray
    """The tokens whose keys and values are in the row."""
    kept_states: dict[int, States]
    """States that a new sequence may start from, by the number of tokens before them."""
    states: States = field(default_factory=dict)
    """After all its tokens."""
    shareable: bool = True
    """False if older weights computed some of them."""


class _Prefix(NamedTuple):
    """Tokens whose cache a new sequence that starts the same way can copy."""

    tokens: np.ndarray
    keys_and_values: int | dict[nn.Module, Tensor]
    """The number of their row, or for each layer [2, kv heads, tokens, head size]."""
    kept_states: dict[int, States]


class _Prefill(NamedTuple):
    """The work for a new sequence: copy its first `start` tokens from `source`, and compute the rest up to `end`."""

    row: int
    start: int
    end: int
    source: _Prefix | None


class Cache:
    """Every row is as long as the longest sequence since the cache was made, so memory is rows times that length."""

    def __init__(self, device: torch.device, is_recurrent: bool) -> None:
        self.device = device
        self.rows: list[_Row] = []
        self._is_recurrent = is_recurrent
        self._row_capacity = 0
        self._token_capacity = 0
        self._layers: dict[nn.Module, Tensor] = {}
        self._ended: deque[_Prefix] = deque()

    def stop_sharing(self) -> None:
        self._ended.clear()
        for row in self.rows:
            row.shareable = False

    def next_pass(self, sequences: Mapping[Hashable, np.ndarray]) -> "CachedPass":
        """Plans the pass that gives the next token of each sequence."""
        longest = max(map(len, sequences.values()))
        row_step = min(ROW_STEP, 2 ** math.ceil(math.log2(len(sequences))))
        self._row_capacity = max(self._row_capacity, math.ceil(len(sequences) / row_step) * row_step)
        self._token_capacity = max(self._token_capacity, math.ceil(longest / TOKEN_STEP) * TOKEN_STEP)
        self._free_ended_rows(sequences)
        for row in self.rows:
            row.tokens = sequences[row.key]
        running = {row.key for row in self.rows}
        return CachedPass(self, self._add_rows({key: sequences[key] for key in sequences if key not in running}))

    def of_layer(self, layer: nn.Module, key: Tensor) -> Tensor:
        """Returns [2 (keys, values), rows, kv heads, tokens, head size]. Layers may differ in heads and head size."""
        _, kv_heads, _, head_size = key.shape
        shape = (2, self._row_capacity, kv_heads, self._token_capacity, head_size)
        old = self._layers.get(layer)
        if old is None or old.shape != shape:
            # Zeros, because masked positions still enter the products and must be finite.
            self._layers[layer] = key.new_zeros(shape)
            if old is not None:
                self._layers[layer][:, : old.shape[1], :, : old.shape[3]] = old
        return self._layers[layer]

    def _free_ended_rows(self, running: Mapping[Hashable, np.ndarray]) -> None:
        """Saves each sequence that has ended as a prefix, and moves the last row into the gap that it leaves."""
        for index in reversed(range(len(self.rows))):
            row = self.rows[index]
            if row.key in running:
                continue
            if row.shareable:
                self._ended.append(self._saved(index))
            last_row = self.rows.pop()
            if last_row is not row:
                length = len(last_row.tokens)
                for cache in self._layers.values():
                    cache[:, index, :, :length] = cache[:, len(self.rows), :, :length]
                self.rows[index] = last_row

        # Ended sequences may take as much memory as the cache itself. The oldest are dropped first.
        saved_tokens = sum(len(prefix.tokens) for prefix in self._ended)
        while saved_tokens > self._row_capacity * self._token_capacity:
            saved_tokens -= len(self._ended.popleft().tokens)
        while self._is_recurrent and len(self._ended) > self._row_capacity:  # A state is large, however short.
            self._ended.popleft()

    def _saved(self, index: int) -> _Prefix:
        row = self.rows[index]
        length = len(row.tokens)
        keys_and_values = {layer: cache[:, index, :, :length].clone() for layer, cache in self._layers.items()}
        # A row's states are views of the entire batch's.
        states = {mixer: {name: part.clone() for name, part in state.items()} for mixer, state in row.states.items()}
        return _Prefix(row.tokens.copy(), keys_and_values, row.kept_states | {length: states})

    def _add_rows(self, sequences: Mapping[Hashable, np.ndarray]) -> list[_Prefill]:
        """Gives each new sequence a row, and finds the longest prefix that it can copy."""
        if not sequences:
            return []
        prefixes = list(self._ended)
        for index, row in enumerate(self.rows):
            if row.shareable:
                prefixes.append(_Prefix(row.tokens, index, row.kept_states))

        prefills = []
        for key, tokens in sequences.items():
            shared_lengths = [self._shared_length(tokens, prefix) for prefix in prefixes]
            start = max(shared_lengths, default=0)
            source = prefixes[shared_lengths.index(start)] if start else None
            # The pass fills an empty entry, layer by layer, before a later row of the same pass reads it.
            before_last = len(tokens) - 1
            kept_states: dict[int, States] = {before_last: {}}
            if self._is_recurrent and source is not None and start == before_last:
                kept_states[before_last] = source.kept_states[start]
            index = len(self.rows)
            prefills.append(_Prefill(index, start, len(tokens), source))
            self.rows.append(_Row(key, tokens, kept_states))
            prefixes.append(_Prefix(tokens, index, kept_states))
        return prefills

    def _shared_length(self, tokens: np.ndarray, prefix: _Prefix) -> int:
        # The last token is always computed, because its logits are what is asked for.
        common = common_prefix(tokens[:-1], prefix.tokens)
        if not self._is_recurrent:
            return common
        return max((length for length in prefix.kept_states if length <= common), default=0)


class CachedPass:
    """The `Mixing` of one pass, which also writes to the cache.

    Its row has the newest token of each sequence that was already running. The prefills follow in order.
    """

    def __init__(self, cache: Cache, prefills: list[_Prefill]) -> None:
        self._cache = cache
        self._prefills = prefills
        decoding = cache.rows[: len(cache.rows) - len(prefills)]
        cached_lengths = [len(row.tokens) - 1 for row in decoding]
        token_chunks = [row.tokens[-1:] for row in decoding]
        position_chunks = [np.array(cached_lengths, np.int64)]
        self.last_tokens = {row.key: index for index, row in enumerate(decoding)}
        """Where each sequence's last token is in the pass, in the order of the cache's rows."""
        self._chunks = []
        """Where each prefill is in the pass."""
        size = len(decoding)
        for prefill in prefills:
            row = cache.rows[prefill.row]
            token_chunks.append(row.tokens[prefill.start :])
            position_chunks.append(np.arange(prefill.start, prefill.end))
            self._chunks.append(slice(size, size + prefill.end - prefill.start))
            size = self._chunks[-1].stop
            self.last_tokens[row.key] = size - 1
        self.token_ids = np.concatenate(token_chunks)
        self.positions = np.concatenate(position_chunks)

        self._decode_rows = torch.arange(len(decoding), device=cache.device)
        self._cached_lengths = torch.tensor(cached_lengths, dtype=torch.long, device=cache.device)
        self._shortest = min(cached_lengths, default=0)
        self._longest = max(cached_lengths, default=0)
        self._decode_masks: dict[int | None, tuple[slice, Tensor]] = {}

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rules: AttentionRules) -> Tensor:
        cache = self._cache.of_layer(layer, key)  # [2, rows, kv heads, tokens, head size]
        new_kv = torch.cat([key, value])  # [2, kv heads, tokens of the pass, head size]
        outputs = []
        if len(self._decode_rows):
            outputs.append(self._decode(cache, query, new_kv, rules))

        for (row, start, end, source), chunk in zip(self._prefills, self._chunks, strict=True):
            if source is not None:
                place = source.keys_and_values
                known = cache[:, place] if isinstance(place, int) else place[layer]
                cache[:, row, :, :start] = known[:, :, :start]
            cache[:, row, :, start:end] = new_kv[:, :, chunk]
            for number, block in enumerate(query[:, :, chunk].split(PREFILL_BLOCK, 2)):
                first = start + number * PREFILL_BLOCK
                last = first + block.shape[2] - 1
                positions = torch.arange(first, last + 1, device=cache.device)
                span, mask = _visible(positions, first, last, rules.window)
                keys, values = cache[:, row : row + 1, :, span]
                outputs.append(attention(block, keys, values, mask, rules))
        return torch.cat(outputs, dim=2)

    def _decode(self, cache: Tensor, query: Tensor, new_kv: Tensor, rules: AttentionRules) -> Tensor:
        """Attends from the newest token of each row to that row. Returns [1, heads, rows, head size]."""
        rows = len(self._decode_rows)
        cache[:, self._decode_rows, :, self._cached_lengths] = new_kv[:, :, :rows].permute(2, 0, 1, 3)
        if rules.window not in self._decode_masks:
            span, mask = _visible(self._cached_lengths, self._shortest, self._longest, rules.window)
            self._decode_masks[rules.window] = span, mask[:, None, None]  # [rows, 1, 1, keys]
        span, mask = self._decode_masks[rules.window]
        keys, values = cache[:, :rows, :, span]
        # The query heads that share a KV head act as that head's queries, so no key is repeated.
        kv_heads = keys.shape[1]
        queries = query[0, :, :rows].transpose(0, 1).unflatten(1, (kv_heads, -1))  # [rows, kv heads, group, head size]
        if rules.sinks is not None:
            rules = replace(rules, sinks=rules.sinks.view(kv_heads, -1))
        return attention(queries, keys, values, mask, rules).flatten(1, 2).transpose(0, 1)[None]

    def recur(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        """Runs each prompt up to its last token, and then the last tokens of all rows as one batch."""
        rows = self._cache.rows
        output = torch.empty_like(hidden)
        for (index, start, end, source), chunk in zip(self._prefills, self._chunks, strict=True):
            state = source.kept_states[start][mixer] if source else {}
            if start < end - 1:
                before_last = slice(chunk.start, chunk.stop - 1)
                output[:, before_last], (state,) = mixer(hidden[:, before_last], [state])
                rows[index].kept_states[end - 1][mixer] = state
            rows[index].states[mixer] = state

        last_tokens = list(self.last_tokens.values())
        last_outputs, states = mixer(hidden[0, last_tokens, None], [row.states[mixer] for row in rows])
        output[0, last_tokens] = last_outputs[:, 0]
        for row, state in zip(rows, states, strict=True):
            row.states[mixer] = state
        return output


def _visible(positions: Tensor, lowest: int, highest: int, window: int | None) -> tuple[slice, Tensor]:
    """Returns the span of keys that queries at these positions can see, and their mask over it."""
    span = slice(max(0, lowest - window + 1) if window else 0, highest + 1)
    distances = positions[:, None] - torch.arange(span.start, span.stop, device=positions.device)
    return span, (distances >= 0) & (distances < (window or span.stop))
