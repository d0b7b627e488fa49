"""Writes the fixtures of multimodal wrappers. As record.py, it is written for the first release's modules."""

import asyncio
import contextlib
import json
import tempfile
from pathlib import Path

import torch
import transformers

from tests import tiny
from tests.release import record, stored

TEXT = tiny.SIZES | {"hidden_size": 8, "intermediate_size": 8, "head_dim": 8, "initializer_range": 0.3}
VISION = {"hidden_size": 4, "intermediate_size": 4, "patch_size": 2}
CONFIGS = {
    "qwen3_5_moe": transformers.Qwen3_5MoeConfig(
        text_config=TEXT
        | {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 4,
            "linear_value_head_dim": 4,
            "num_experts": 2,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 8,
            "shared_expert_intermediate_size": 8,
            "tie_word_embeddings": True,
        },
        vision_config=VISION | {"depth": 1, "num_heads": 1, "out_hidden_size": 8, "num_position_embeddings": 4},
        tie_word_embeddings=True,
    ),
    "gemma3": transformers.Gemma3Config(
        text_config=TEXT | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16},
        vision_config=VISION | {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 4},
        mm_tokens_per_image=4,
    ),
}


async def record_family(project, family):
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(CONFIGS[family])
    model.bfloat16().save_pretrained(project / "base")
    tiny.make_tokenizer().save_pretrained(project / "base")
    (project / "base/generation_config.json").write_text(json.dumps({"eos_token_id": tiny.END}))
    record.write_rows_and_reward(project)
    with record.adapters_without_a_path():
        for name in stored.WRAPPER_RUNS[family]:
            (project / "expected" / name).mkdir(parents=True)
            with record.second_rank(project) if name == "two_ranks" else contextlib.nullcontext():
                await record.record_run(project, name)


async def main():
    for family in stored.WRAPPER_RUNS:
        with tempfile.TemporaryDirectory() as scratch:
            project = Path(scratch).resolve() / "project"
            await record_family(project, family)
            record.pack(project, family)


if __name__ == "__main__":
    asyncio.run(main())
