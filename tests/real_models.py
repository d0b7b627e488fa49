"""The sizes in the config.json of published models, so that runs on them can be planned without the hub."""

import json

import transformers


def _decoder(layers, hidden, intermediate, heads, kv_heads, vocab, context, tied=False, **more):
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "max_position_embeddings": context,
        "tie_word_embeddings": tied,
    } | more


_QWEN3_30B_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_QWEN3_5_LAYERS = {
    "head_dim": 256,
    "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"] * 8,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_GPT_OSS_LAYERS = {
    "head_dim": 64,
    "layer_types": ["sliding_attention", "full_attention"] * 12,
    "sliding_window": 128,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "quantization_config": {"quant_method": "mxfp4"},
}

# For each name on the hub, its class in Transformers and the settings of its config.
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("LlamaForCausalLM", _decoder(30, 576, 1536, 9, 3, 49152, 8192, True)),
    "HuggingFaceTB/SmolLM2-360M-Instruct": ("LlamaForCausalLM", _decoder(32, 960, 2560, 15, 5, 49152, 8192, True)),
    "Qwen/Qwen2.5-0.5B-Instruct": ("Qwen2ForCausalLM", _decoder(24, 896, 4864, 14, 2, 151936, 32768, True)),
    "Qwen/Qwen2.5-1.5B-Instruct": ("Qwen2ForCausalLM", _decoder(28, 1536, 8960, 12, 2, 151936, 32768, True)),
    "Qwen/Qwen2.5-7B-Instruct": ("Qwen2ForCausalLM", _decoder(28, 3584, 18944, 28, 4, 152064, 32768)),
    "Qwen/Qwen2.5-14B-Instruct": ("Qwen2ForCausalLM", _decoder(48, 5120, 13824, 40, 8, 152064, 32768)),
    "Qwen/Qwen3-0.6B": ("Qwen3ForCausalLM", _decoder(28, 1024, 3072, 16, 8, 151936, 40960, True, head_dim=128)),
    "Qwen/Qwen3-8B": ("Qwen3ForCausalLM", _decoder(36, 4096, 12288, 32, 8, 151936, 40960, head_dim=128)),
    "Qwen/Qwen3-32B": ("Qwen3ForCausalLM", _decoder(64, 5120, 25600, 64, 8, 151936, 40960, head_dim=128)),
    "Qwen/Qwen3-30B-A3B": (
        "Qwen3MoeForCausalLM",
        _decoder(48, 2048, 6144, 32, 4, 151936, 40960, head_dim=128, norm_topk_prob=True, **_QWEN3_30B_EXPERTS),
    ),
    "Qwen/Qwen3.5-9B": (
        "Qwen3_5ForConditionalGeneration",
        {
            "text_config": _decoder(32, 4096, 12288, 16, 4, 248320, 262144, **_QWEN3_5_LAYERS),
            "vision_config": {"out_hidden_size": 4096},
            "tie_word_embeddings": False,
        },
    ),
    "openai/gpt-oss-20b": ("GptOssForCausalLM", _decoder(24, 2880, 2880, 64, 8, 201088, 131072, **_GPT_OSS_LAYERS)),
}


def write_config(folder, name):
    """Makes a folder that holds only the config.json of that model."""
    class_name, settings = MODELS[name]
    config_class = getattr(transformers, class_name).config_class
    config = config_class(**json.loads(json.dumps(settings)), architectures=[class_name], dtype="bfloat16")
    config.save_pretrained(folder)
    return folder
