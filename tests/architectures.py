"""Tiny configs of other architectures, with whether each can share prefixes."""

import pytest
from transformers import BloomConfig, Gemma2Config, GPT2Config, GraniteConfig, MistralConfig, Qwen3Config

from tests.tiny import CONTEXT, END, SIZES, VOCAB

_SMALL = {"vocab_size": VOCAB, "n_layer": 2, "n_head": 2, "eos_token_id": END, "initializer_range": 0.1}

ARCHITECTURES = [
    pytest.param(Qwen3Config(**SIZES), True, id="qwen3"),
    pytest.param(GPT2Config(**_SMALL, n_embd=64, n_positions=CONTEXT, bos_token_id=1), True, id="gpt2"),
    pytest.param(MistralConfig(**SIZES, sliding_window=CONTEXT), True, id="window-beyond-the-context"),
    pytest.param(MistralConfig(**SIZES, sliding_window=24), False, id="sliding-window"),
    pytest.param(Gemma2Config(**SIZES, sliding_window=CONTEXT), False, id="soft-capped"),
    pytest.param(GraniteConfig(**SIZES, logits_scaling=2.0), False, id="scaled-logits"),
    pytest.param(BloomConfig(**_SMALL, hidden_size=64), False, id="alibi"),
]
