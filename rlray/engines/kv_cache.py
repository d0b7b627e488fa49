"""Forward passes for the Transformers engine: many sequences at once over one KV cache, or one at a time."""

import math
from collections import deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel

from rlray.data.packed import common_prefix
from rlray.models.forward import grouped_attention, hidden_states

Sequences = Mapping[Hashable, np.ndarray]
"""All token ids of each running sequence, by a key that identifies it from one pass to the next."""

# The batched cache grows in steps of this many rows and tokens.
ROW_STEP = 8
TOKEN_STEP = 64


class Decoder(Protocol):
    """Runs the model on growing sequences, and keeps their KV cache between passes."""

    def next_logits(self, sequences: Sequences) -> Tensor:
        """Returns the logits of each sequence's next token, as [sequences, vocabulary].

        A sequence that was in the previous call must be exactly one token longer now. If it is absent, it has ended.
        The decoder may keep the arrays, so the caller must not overwrite their tokens.
        """

    def clear(self) -> None:
        """Drops the KV cache. The next pass recomputes each sequence from its first token."""

    def stop_sharing(self) -> None:
        """Leaves each running sequence its KV cache, but lets no new sequence copy anything that is cached so far."""


class PlainDecoder:
    """Runs one forward pass per sequence, on the model's own cache. It is correct for any architecture."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._caches: dict[Hashable, Any] = {}

    def next_logits(self, sequences: Sequences) -> Tensor:
        caches = {}
        logits = []
        for key, tokens in sequences.items():
            cache = self._caches.get(key)
            uncached_tokens = tokens if cache is None else tokens[-1:]
            input_ids = torch.tensor(uncached_tokens[None], dtype=torch.long, device=self._model.device)
            output = self._model(input_ids=input_ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
            caches[key] = output.get("past_key_values")
            logits.append(output.logits[0, -1])
        self._caches = caches
        return torch.stack(logits)

    def clear(self) -> None:
        self._caches = {}

    def stop_sharing(self) -> None:
        """Does nothing, because this decoder never shares."""


@dataclass
class _Row:
    """The running sequence that one row of the cache belongs to."""

    key: Hashable
    tokens: np.ndarray
    """The tokens whose keys and values are in the row."""
    shareable: bool = True
    """False if older weights computed some of them."""


class _Prefix(NamedTuple):
    """Tokens with their keys and values, which a new sequence that starts the same way can copy."""

    tokens: np.ndarray
    cache: Tensor  # [layers, 2, kv heads, at least len(tokens), head size]


class _Prefill(NamedTuple):
    """The work for a new sequence: copy its first `start` tokens from `source`, and compute the rest up to `end`."""

    row: int
    start: int
    end: int
    source: Tensor | None


class BatchedDecoder:
    """Runs one flat, unpadded forward pass: one token for each running sequence, then a chunk for each new one.

    Each sequence has a row of the cache, and rows are kept adjacent so that decoding attends to them without a copy.
    A new sequence copies its longest known prefix: from a row, even one filled in the same pass, or from a
    sequence that has ended, such as the previous turn of its episode.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self.clear()

    def clear(self) -> None:
        self._cache = torch.empty(0)  # Once in use: [layers, 2 (keys, values), rows, kv heads, tokens, head size]
        self._rows: list[_Row] = []
        self._ended: deque[_Prefix] = deque()

    def stop_sharing(self) -> None:
        self._ended.clear()
        for row in self._rows:
            row.shareable = False

    def next_logits(self, sequences: Sequences) -> Tensor:
        device = self._model.device
        self._grow_cache(rows=len(sequences), tokens=max(map(len, sequences.values())))
        self._free_ended_rows(sequences)

        # The pass starts with the newest token of each sequence that already has a row.
        cached_lengths = [len(row.tokens) for row in self._rows]
        for row in self._rows:
            row.tokens = sequences[row.key]
        token_chunks = [row.tokens[-1:] for row in self._rows]
        position_chunks = [np.array(cached_lengths, np.int64)]
        last_token_index = {row.key: index for index, row in enumerate(self._rows)}

        # The uncached tokens of each new sequence follow.
        new_sequences = {key: tokens for key, tokens in sequences.items() if key not in last_token_index}
        pass_length = len(self._rows)
        prefills = self._add_rows(new_sequences)
        for prefill in prefills:
            row = self._rows[prefill.row]
            token_chunks.append(row.tokens[prefill.start :])
            position_chunks.append(np.arange(prefill.start, prefill.end))
            pass_length += prefill.end - prefill.start
            last_token_index[row.key] = pass_length - 1

        inputs = np.stack([np.concatenate(token_chunks), np.concatenate(position_chunks)])
        token_ids, positions = torch.as_tensor(inputs, device=device)
        attend = _CachedAttention(self._cache, torch.tensor(cached_lengths, dtype=torch.long, device=device), prefills)
        hidden = hidden_states(self._model, token_ids, positions, attend)
        last_hidden = hidden[[last_token_index[key] for key in sequences]]
        return self._model.get_output_embeddings()(last_hidden)

    def _empty_cache(self) -> Tensor:
        config = self._model.config.get_text_config()
        kv_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        shape = (config.num_hidden_layers, 2, 0, kv_heads, 0, head_size)
        return torch.zeros(shape, dtype=self._model.dtype, device=self._model.device)

    def _grow_cache(self, rows: int, tokens: int) -> None:
        """Makes the cache large enough for `rows` sequences of `tokens` tokens."""
        old = self._cache if self._cache.numel() else self._empty_cache()
        layers, _, old_rows, kv_heads, old_tokens, head_size = old.shape
        if rows <= old_rows and tokens <= old_tokens:
            return
        rows = max(old_rows, math.ceil(rows / ROW_STEP) * ROW_STEP)
        tokens = max(old_tokens, math.ceil(tokens / TOKEN_STEP) * TOKEN_STEP)
        # Zeros, because masked positions still enter the products and must be finite.
        self._cache = old.new_zeros(layers, 2, rows, kv_heads, tokens, head_size)
        self._cache[:, :, :old_rows, :, :old_tokens] = old

    def _free_ended_rows(self, running: Sequences) -> None:
        """Saves each sequence that has ended as a prefix, and moves the last row into the gap that it leaves."""
        cache = self._cache
        for index in reversed(range(len(self._rows))):
            row = self._rows[index]
            if row.key in running:
                continue
            if row.shareable:
                self._ended.append(_Prefix(row.tokens.copy(), cache[:, :, index, :, : len(row.tokens)].clone()))
            last_row = self._rows.pop()
            if last_row is not row:
                last_index = len(self._rows)
                length = len(last_row.tokens)
                cache[:, :, index, :, :length] = cache[:, :, last_index, :, :length]
                self._rows[index] = last_row

        # Ended sequences may take as much memory as the cache itself. The oldest are dropped first.
        capacity = cache.shape[2] * cache.shape[4]
        saved_tokens = sum(len(prefix.tokens) for prefix in self._ended)
        while saved_tokens > capacity:
            saved_tokens -= len(self._ended.popleft().tokens)

    def _add_rows(self, sequences: Sequences) -> list[_Prefill]:
        """Gives each new sequence a row, and finds the longest prefix that it can copy."""
        if not sequences:
            return []
        prefixes = list(self._ended)
        for index, row in enumerate(self._rows):
            if row.shareable:
                prefixes.append(_Prefix(row.tokens, self._cache[:, :, index]))

        prefills = []
        for key, tokens in sequences.items():
            # The last token is always computed, because its logits are what is asked for.
            shared_lengths = [common_prefix(tokens[:-1], prefix.tokens) for prefix in prefixes]
            start = max(shared_lengths, default=0)
            source = prefixes[shared_lengths.index(start)].cache if start else None
            index = len(self._rows)
            prefills.append(_Prefill(index, start, len(tokens), source))
            self._rows.append(_Row(key, tokens))
            prefixes.append(_Prefix(tokens, self._cache[:, :, index]))
        return prefills


class _CachedAttention:
    """The `Attend` function of one pass of BatchedDecoder. It also writes the new keys and values to the cache.

    The first `len(cached_lengths)` tokens of the pass decode, one for each row. The prefills follow in order.
    """

    def __init__(self, cache: Tensor, cached_lengths: Tensor, prefills: list[_Prefill]) -> None:
        self._cache = cache
        self._cached_lengths = cached_lengths
        self._prefills = prefills
        self._decode_rows = torch.arange(len(cached_lengths), device=cache.device)

        positions = torch.arange(cache.shape[4], device=cache.device)
        longest = int(cached_lengths.max()) + 1 if len(cached_lengths) else 0
        visible = positions[:longest] <= cached_lengths[:, None]
        self._decode_mask = visible[:, None, None]  # [rows, 1, 1, longest]
        self._prefill_masks = []  # Each is [end - start, end].
        for prefill in prefills:
            query_positions = positions[prefill.start : prefill.end, None]
            self._prefill_masks.append(positions[: prefill.end] <= query_positions)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        cache = self._cache[layer]  # [2, rows, kv heads, tokens, head size]
        new_kv = torch.cat([key, value])  # [2, kv heads, tokens of the pass, head size]
        outputs = []
        if len(self._decode_rows):
            outputs.append(self._decode(cache, query, new_kv, scale))

        offset = len(self._decode_rows)
        for (row, start, end, source), mask in zip(self._prefills, self._prefill_masks, strict=True):
            if source is not None:
                cache[:, row, :, :start] = source[layer, :, :, :start]
            chunk = slice(offset, offset + end - start)
            cache[:, row, :, start:end] = new_kv[:, :, chunk]
            keys, values = cache[:, row : row + 1, :, :end]
            outputs.append(grouped_attention(query[:, :, chunk], keys, values, mask, scale))
            offset = chunk.stop
        return torch.cat(outputs, dim=2)

    def _decode(self, cache: Tensor, query: Tensor, new_kv: Tensor, scale: float | None) -> Tensor:
        """Attends from the newest token of each row to that row. Returns [1, heads, rows, head size]."""
        rows = len(self._decode_rows)
        cache[:, self._decode_rows, :, self._cached_lengths] = new_kv[:, :, :rows].permute(2, 0, 1, 3)
        keys, values = cache[:, :rows, :, : self._decode_mask.shape[-1]]
        # The query heads that share a KV head act as that head's queries, so no key is repeated.
        kv_heads = keys.shape[1]
        queries = query[0, :, :rows].transpose(0, 1).unflatten(1, (kv_heads, -1))  # [rows, kv heads, group, head size]
        output = scaled_dot_product_attention(queries, keys, values, self._decode_mask, scale=scale)
        return output.flatten(1, 2).transpose(0, 1)[None]
