"""Complete training runs of tiny random models, on each engine."""

import re

import pytest
from safetensors.torch import load_file
from transformers import Gemma3TextConfig, GPT2Config, LlamaConfig, Qwen2Config, Qwen3Config, Qwen3MoeConfig

from tests.engines.serving import ENGINE_KINDS_WITH_SLOW_VLLM
from tests.runs import assert_exact, episodes, metrics, train, versions
from tests.tiny import CONTEXT, END, SIZES, START, VOCAB, make_model

WINDOW = 16
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "norm_topk_prob": True}
LAYERS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
GPT2 = {"n_layer": 2, "n_head": 2, "n_embd": 128, "n_positions": CONTEXT, "initializer_range": 0.1}
FAMILIES = {
    "llama": LlamaConfig(**SIZES),
    "qwen2": Qwen2Config(**SIZES),
    "qwen3": Qwen3Config(**SIZES, tie_word_embeddings=True),
    "qwen3_moe": Qwen3MoeConfig(**SIZES, **EXPERTS),
    "gemma3": Gemma3TextConfig(**SIZES | {"initializer_range": 0.02}, **LAYERS, query_pre_attn_scalar=32),
    "gpt2": GPT2Config(**GPT2, vocab_size=VOCAB, bos_token_id=START, eos_token_id=END),
}


def unchanged_matrices(before_folder, after_folder):
    """A layer's experts count as one matrix, because an expert that no trained token chose has no gradient."""
    before = load_file(before_folder / "model.safetensors")
    after = load_file(after_folder / "model.safetensors")
    assert before.keys() == after.keys()
    matrices = set()
    changed = set()
    for name, tensor in before.items():
        if tensor.dim() < 2:
            continue
        matrix = re.sub(r"experts\.\d+", "experts", name)
        matrices.add(matrix)
        if (tensor - after[name]).abs().max() > 1e-3:
            changed.add(matrix)
    return matrices - changed


# Where slow tests are left out, test_contract.py still runs vLLM on Llama, and test_lora.py on Qwen3-MoE.
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("engine", ENGINE_KINDS_WITH_SLOW_VLLM)
async def test_two_steps_train_on_what_the_engine_sampled(configure, tmp_path, engine, family):
    config = configure(
        model=make_model(tmp_path / family, FAMILIES[family]),
        train={"steps": 2, "max_staleness": 0, "lr": 3e-3},
        generators={"engine": engine},
        checkpoint={"snapshot_every": 1},
    )
    assert await train(config)
    assert [row["logprob_gap"] < 1e-3 for row in metrics(config)] == [True, True]
    assert_exact(config)

    sampled_versions = set()
    for episode in episodes(config):
        sampled_versions.update(versions(episode))
        prompt_length = episode["segments"][0]["loss_mask"].index(True)
        assert prompt_length > WINDOW
    assert sampled_versions == {0, 1}
    # Version 1 differs in every matrix, so one that the engine had left as it was would show in the second gap.
    assert unchanged_matrices(tmp_path / family, config.output / "snapshots" / "step-000001") == set()
