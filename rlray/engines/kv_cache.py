"""Forward passes for the Transformers engine: many sequences at once over one KV cache, or one at a time."""

from collections import deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel

from rlray.models.attention import common_prefix, grouped_attention, hidden_states


class Decoder(Protocol):
    def next_logits(self, sequences: Mapping[Hashable, list[int]]) -> Tensor:
        """[sequences, vocabulary]. A key of the last call has one more token now; one that is absent has ended."""

    def clear(self) -> None:
        """Forgets all keys and values."""


class PlainDecoder:
    """One forward pass per sequence, on the model's own cache. Right for any architecture."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._caches: dict[Hashable, Any] = {}

    def next_logits(self, sequences: Mapping[Hashable, list[int]]) -> Tensor:
        caches, logits = {}, []
        for key, tokens in sequences.items():
            cache = self._caches.get(key)
            new = torch.tensor([tokens if cache is None else tokens[-1:]], device=self._model.device)
            output = self._model(input_ids=new, past_key_values=cache, use_cache=True, logits_to_keep=1)
            caches[key] = output.get("past_key_values")
            logits.append(output.logits[0, -1])
        self._caches = caches
        return torch.stack(logits)

    def clear(self) -> None:
        self._caches = {}


class _Prefix(NamedTuple):
    tokens: np.ndarray
    cache: Tensor  # [layers, 2, kv heads, at least len(tokens), head size]


@dataclass
class _Row:
    key: Hashable
    tokens: list[int]
    """Those whose keys and values are in the cache."""


class _Prefill(NamedTuple):
    row: int
    start: int
    end: int
    donor: Tensor | None
    """The cache that holds the first `start` tokens."""


class BatchedDecoder:
    """One flat, unpadded forward pass for all sequences: a token for each running one, a chunk for each new one.

    Each sequence has a row of the cache, and rows are kept adjacent so that decoding attends to them in place.
    A new sequence copies its longest known prefix: from a row, even one filled in the same pass, or from a
    sequence that has ended, such as the last turn of its episode.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self.clear()

    def clear(self) -> None:
        self._cache: Tensor | None = None  # [layers, 2, rows, kv heads, tokens, head size]
        self._rows: list[_Row] = []
        self._ended: deque[_Prefix] = deque()

    def next_logits(self, sequences: Mapping[Hashable, list[int]]) -> Tensor:
        device = self._model.device
        cache = self._reserve(len(sequences), max(map(len, sequences.values())))
        self._release(sequences, cache)
        positions = [len(row.tokens) for row in self._rows]
        for row in self._rows:
            row.tokens.append(sequences[row.key][-1])
        token_ids = [row.tokens[-1] for row in self._rows]
        last = {row.key: index for index, row in enumerate(self._rows)}
        lengths = torch.tensor(positions, dtype=torch.long, device=device)

        prefills = self._admit({key: tokens for key, tokens in sequences.items() if key not in last}, cache)
        for prefill in prefills:
            row = self._rows[prefill.row]
            token_ids += row.tokens[prefill.start :]
            positions += range(prefill.start, prefill.end)
            last[row.key] = len(token_ids) - 1

        ids, places = torch.tensor([token_ids, positions], device=device)
        hidden = hidden_states(self._model, ids, places, _CachedAttention(cache, lengths, prefills))
        return self._model.get_output_embeddings()(hidden[[last[key] for key in sequences]])

    def _reserve(self, rows: int, tokens: int) -> Tensor:
        old = self._cache if self._cache is not None else self._empty_cache()
        layers, _, old_rows, heads, old_tokens, size = old.shape
        if rows > old_rows or tokens > old_tokens:
            rows, tokens = max(old_rows, -(-rows // 8) * 8), max(old_tokens, -(-tokens // 64) * 64)
            # Zeros, because masked places still enter the products and must be finite.
            self._cache = old.new_zeros(layers, 2, rows, heads, tokens, size)
            self._cache[:, :, :old_rows, :, :old_tokens] = old
            return self._cache
        return old

    def _empty_cache(self) -> Tensor:
        config = self._model.config.get_text_config()
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        shape = (config.num_hidden_layers, 2, 0, heads, 0, size)
        return torch.zeros(shape, dtype=self._model.dtype, device=self._model.device)

    def _release(self, running: Mapping[Hashable, list[int]], cache: Tensor) -> None:
        for index in reversed(range(len(self._rows))):
            row = self._rows[index]
            if row.key not in running:
                self._ended.append(_Prefix(np.array(row.tokens), cache[:, :, index, :, : len(row.tokens)].clone()))
                moved = self._rows.pop()
                if moved is not row:
                    used = len(moved.tokens)
                    cache[:, :, index, :, :used] = cache[:, :, len(self._rows), :, :used]
                    self._rows[index] = moved
        # Ended sequences may take as much memory again as the rows do.
        excess = sum(len(prefix.tokens) for prefix in self._ended) - cache.shape[2] * cache.shape[4]
        while excess > 0:
            excess -= len(self._ended.popleft().tokens)

    def _admit(self, sequences: Mapping[Hashable, list[int]], cache: Tensor) -> list[_Prefill]:
        if not sequences:
            return []
        known = [*self._ended, *(_Prefix(np.array(r.tokens), cache[:, :, i]) for i, r in enumerate(self._rows))]
        prefills = []
        for key, tokens in sequences.items():
            array, index = np.array(tokens), len(self._rows)
            # The last token always runs: its logits are what is asked for.
            shared = [common_prefix(array[:-1], prefix.tokens) for prefix in known]
            start = max(shared, default=0)
            prefills.append(_Prefill(index, start, len(tokens), known[shared.index(start)].cache if start else None))
            self._rows.append(_Row(key, list(tokens)))
            known.append(_Prefix(array, cache[:, :, index]))
        return prefills


class _CachedAttention:
    """Attention for one pass. The first `len(lengths)` tokens decode, one per row; the prefills follow in order."""

    def __init__(self, cache: Tensor, lengths: Tensor, prefills: list[_Prefill]) -> None:
        self._cache, self._lengths, self._prefills = cache, lengths, prefills
        self._rows = torch.arange(len(lengths), device=cache.device)
        places = torch.arange(cache.shape[4], device=cache.device)
        longest = int(lengths.max()) + 1 if len(lengths) else 0
        self._decode_mask = (places[:longest] <= lengths[:, None])[:, None, None]
        self._prefill_masks = [places[: p.end] <= places[p.start : p.end, None] for p in prefills]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        cache, new = self._cache[layer], torch.cat([key, value])  # new: [2, kv heads, tokens, head size]
        outputs = []
        at = len(self._rows)
        if at:
            cache[:, self._rows, :, self._lengths] = new[:, :, :at].permute(2, 0, 1, 3)
            keys, values = cache[:, :at, :, : self._decode_mask.shape[-1]]
            # The query heads that share a KV head act as that head's queries, so no key is repeated.
            queries = query[0, :, :at].transpose(0, 1).unflatten(1, (keys.shape[1], -1))
            output = scaled_dot_product_attention(queries, keys, values, self._decode_mask, scale=scale)
            outputs.append(output.flatten(1, 2).transpose(0, 1)[None])
        for (row, start, end, donor), mask in zip(self._prefills, self._prefill_masks, strict=True):
            if donor is not None:
                cache[:, row, :, :start] = donor[layer, :, :, :start]
            chunk = slice(at, at + end - start)
            cache[:, row, :, start:end] = new[:, :, chunk]
            keys, values = cache[:, row : row + 1, :, :end]
            outputs.append(grouped_attention(query[:, :, chunk], keys, values, mask, scale))
            at = chunk.stop
        return torch.cat(outputs, dim=2)
