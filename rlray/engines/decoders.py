"""Forward passes for the Transformers engine: many sequences at once over one cache, or one at a time."""

from collections.abc import Hashable, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlray.engines.kv_cache import Cache
from rlray.models.forward import is_recurrent, mixed_states
from rlray.models.head import Head

Sequences = Mapping[Hashable, np.ndarray]
"""All token ids of each running sequence, by a key that identifies it from one pass to the next."""


class Decoder(Protocol):
    """Runs the model on growing sequences, and keeps their KV cache between passes."""

    def next_logits(self, sequences: Sequences) -> Tensor:
        """Returns the logits of each sequence's next token, as [sequences, vocabulary].

        A sequence that was in the previous call must be exactly one token longer now. If it is absent, it has ended.
        The decoder may keep the arrays, so the caller must not overwrite their tokens.
        """

    def all_logits(self, tokens: np.ndarray) -> Tensor:
        """Returns the logits after each of the tokens. It neither uses nor changes the cache."""

    def clear(self) -> None:
        """Drops the KV cache. The next pass recomputes each sequence from its first token."""

    def stop_sharing(self) -> None:
        """Leaves each running sequence its KV cache, but lets no new sequence copy anything that is cached so far."""


class PlainDecoder:
    """Runs one forward pass per sequence, on the model's own cache. It is correct for any architecture."""

    def __init__(self, model: PreTrainedModel, head: Head) -> None:
        self._model = model
        self._head = head
        self._caches: dict[Hashable, Any] = {}

    def next_logits(self, sequences: Sequences) -> Tensor:
        caches = {}
        last_states = []
        for key, tokens in sequences.items():
            cache = self._caches.get(key)
            input_ids = self._row(tokens if cache is None else tokens[-1:])
            inputs = {"input_ids": input_ids, "past_key_values": cache, "use_cache": True, "logits_to_keep": 1}
            if self._head.layer is None:
                output = self._model(**inputs)
                last_states.append(output.logits[0, -1])
            else:
                with self._head.bypassed() as seen:
                    output = self._model(**inputs)
                last_states.append(seen[0][0, -1])
            caches[key] = output.get("past_key_values")
        self._caches = caches
        return self._head.logits(torch.stack(last_states))

    def all_logits(self, tokens: np.ndarray) -> Tensor:
        every_token = torch.arange(len(tokens), device=self._model.device)
        return self._head.logits(self._head.states(self._model, every_token, input_ids=self._row(tokens)))

    def clear(self) -> None:
        self._caches = {}

    def stop_sharing(self) -> None:
        """Does nothing, because this decoder never shares."""

    def _row(self, tokens: np.ndarray) -> Tensor:
        return torch.tensor(tokens[None], dtype=torch.long, device=self._model.device)


class BatchedDecoder:
    """Runs one flat, unpadded forward pass: one token for each running sequence, then a chunk for each new one."""

    def __init__(self, model: PreTrainedModel, head: Head) -> None:
        self._model = model
        self._head = head
        self._is_recurrent = is_recurrent(model)
        self.clear()

    def next_logits(self, sequences: Sequences) -> Tensor:
        return self._run(self._cache, sequences, every_token=False)

    def all_logits(self, tokens: np.ndarray) -> Tensor:
        return self._run(Cache(self._model.device, self._is_recurrent), {0: tokens}, every_token=True)

    def clear(self) -> None:
        self._cache = Cache(self._model.device, self._is_recurrent)

    def stop_sharing(self) -> None:
        self._cache.stop_sharing()

    def _run(self, cache: Cache, sequences: Sequences, every_token: bool) -> Tensor:
        device = self._model.device
        plan = cache.next_pass(sequences)
        token_ids, positions = torch.as_tensor(np.stack([plan.token_ids, plan.positions]), device=device)
        kept = range(len(token_ids)) if every_token else [plan.last_tokens[key] for key in sequences]
        states = mixed_states(self._model, self._head, token_ids, positions, plan, torch.tensor(kept, device=device))
        return self._head.logits(states)
