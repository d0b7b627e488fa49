"""Tiny configs of models that cannot share prefixes, and so take the exact fallback."""

import pytest
from transformers import BloomConfig, JambaConfig, Llama4TextConfig, LlamaConfig

from tests.tiny import END, SIZES, VOCAB

ALIBI = BloomConfig(vocab_size=VOCAB, n_layer=2, n_head=2, hidden_size=64, eos_token_id=END, initializer_range=0.1)
_CHUNKED = {"attention_chunk_size": 24, "num_local_experts": 2, "intermediate_size_mlp": 128}

MAMBA_1 = JambaConfig(**SIZES, attn_layer_period=2, attn_layer_offset=1, num_experts=1, use_mamba_kernels=False)

FALLBACKS = [
    pytest.param(ALIBI, id="alibi"),
    pytest.param(Llama4TextConfig(**SIZES, **_CHUNKED), id="chunked-attention"),
    pytest.param(MAMBA_1, id="a-state-that-only-one-token-continues"),
    pytest.param(LlamaConfig(**SIZES, sliding_window=400), id="a-window-that-the-model-ignores"),
]
