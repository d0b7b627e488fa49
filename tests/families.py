"""Tiny random models of the families that people train, saved as their real checkpoints are.

They are stored in bf16 under the class that their makers use, which may be a multimodal wrapper. Norms and biases are
random, so that leaving one out shows, and windows are shorter than any prompt.
"""

import json

import torch
import transformers
from transformers import AutoConfig

from tests.groups import advantages_of, make_group, padded_gradient
from tests.tiny import CONTEXT, END, END_OF_TEXT, SIZES, START, VOCAB, make_tokenizer

WINDOW = 16
# The position from which Phi's longrope switches to its other frequencies.
ROPE_SWITCH = 448

_TEXT = SIZES | {"initializer_range": 0.05, "pad_token_id": END_OF_TEXT}
_NO_HEAD_SIZE = {key: value for key, value in _TEXT.items() if key != "head_dim"}
_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_ROUTED_EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "topk_method": "noaux_tc",  # Only vLLM reads these two.
    "scoring_func": "sigmoid",
}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
# Only vLLM reads these sizes.
_SHORT_CONV = {"layer_types": ["conv", "full_attention"], "conv_dim": 128, "block_dim": 128}
_SHARED_EXPERT = {"shared_expert_intermediate_size": 128}
_LATENT_ATTENTION = {
    "num_key_value_heads": 2,
    "q_lora_rank": 64,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_MROPE = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    }
}
_LONGROPE = {
    "original_max_position_embeddings": ROPE_SWITCH,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 32, "long_factor": [4.0] * 32},
}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_WRAPPER = {
    "vision_config": {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128},
    "image_token_id": VOCAB - 1,
    "video_token_id": VOCAB - 2,
    "vision_start_token_id": VOCAB - 3,
    "vision_end_token_id": VOCAB - 4,
}
_GEMMA4_TEXT = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": WINDOW,
    "global_head_dim": 128,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": VOCAB,
    "hidden_size_per_layer_input": 32,
    "final_logit_softcapping": 3.0,
}

# For each family, its class in Transformers and the settings of its config.
FAMILIES = {
    "llama": ("LlamaForCausalLM", _TEXT),
    "qwen2": ("Qwen2ForCausalLM", _TEXT),
    "qwen3": ("Qwen3ForCausalLM", _TEXT | {"tie_word_embeddings": True}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _TEXT | _EXPERTS | {"norm_topk_prob": True}),
    "qwen3_next": ("Qwen3NextForCausalLM", _TEXT | _DELTA_NET | _EXPERTS | _SHARED_EXPERT),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", _QWEN_WRAPPER | {"text_config": _TEXT | _DELTA_NET | _MROPE}),
    "qwen3_5_moe": (
        "Qwen3_5MoeForConditionalGeneration",
        _QWEN_WRAPPER | {"text_config": _TEXT | _DELTA_NET | _MROPE | _EXPERTS | _SHARED_EXPERT},
    ),
    "gpt_oss": ("GptOssForCausalLM", _TEXT | _WINDOWED | _LOCAL_EXPERTS),
    "gemma2": (
        "Gemma2ForCausalLM",
        _TEXT | _WINDOWED | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0},
    ),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": _TEXT | _WINDOWED | {"query_pre_attn_scalar": 32},
            "vision_config": _VISION | {"image_size": 28, "patch_size": 14, "vision_use_head": False},
            "mm_tokens_per_image": 4,
            "image_token_index": VOCAB - 1,
            "boi_token_index": VOCAB - 2,
            "eoi_token_index": VOCAB - 3,
        },
    ),
    "gemma4": (
        "Gemma4ForConditionalGeneration",
        {
            "text_config": _TEXT | _GEMMA4_TEXT,
            "vision_config": _VISION | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
        },
    ),
    "mistral": ("MistralForCausalLM", _TEXT | {"sliding_window": WINDOW}),
    "mistral3": (
        "Mistral3ForConditionalGeneration",
        {
            "text_config": _TEXT | {"model_type": "mistral", "sliding_window": None},
            "vision_config": _VISION | {"model_type": "pixtral", "head_dim": 16, "image_size": 28, "patch_size": 14},
            "image_token_index": VOCAB - 1,
            "tie_word_embeddings": False,
        },
    ),
    "mixtral": ("MixtralForCausalLM", _TEXT | _LOCAL_EXPERTS),
    "deepseek_v3": ("DeepseekV3ForCausalLM", _NO_HEAD_SIZE | _LATENT_ATTENTION | _ROUTED_EXPERTS),
    "glm4_moe": ("Glm4MoeForCausalLM", _TEXT | _ROUTED_EXPERTS),
    "phi4_mini": ("Phi3ForCausalLM", _NO_HEAD_SIZE | _LONGROPE),
    "olmo3": ("Olmo3ForCausalLM", _TEXT | _WINDOWED),
    "lfm2": ("Lfm2ForCausalLM", _NO_HEAD_SIZE | _SHORT_CONV),
    "granite": ("GraniteForCausalLM", _TEXT | {"logits_scaling": 2.0, "attention_multiplier": 0.125}),
    "granite4": (
        "GraniteMoeHybridForCausalLM",
        _NO_HEAD_SIZE
        | _LOCAL_EXPERTS
        | {
            "layer_types": ["mamba", "attention"],
            "shared_intermediate_size": 128,
            "attention_multiplier": 0.125,
            "mamba_n_heads": 4,
            "mamba_d_state": 16,
            "mamba_chunk_size": 16,
        },
    ),
    "cohere2": ("Cohere2ForCausalLM", _NO_HEAD_SIZE | _WINDOWED | {"logit_scale": 0.5}),
    "gpt2": (
        "GPT2LMHeadModel",
        {
            "vocab_size": VOCAB,
            "n_layer": 2,
            "n_head": 2,
            "n_embd": 128,
            "n_positions": CONTEXT,
            "initializer_range": 0.05,
            "bos_token_id": START,
            "eos_token_id": END,
        },
    ),
}


@torch.no_grad()
def make_family(folder, family, **changes):
    """Writes a Hugging Face folder with a random model of that family. `changes` are to its text model's config."""
    class_name, settings = FAMILIES[family]
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    settings = json.loads(json.dumps(settings))
    settings.get("text_config", settings).update(changes)
    model = model_class(model_class.config_class(**settings))
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # A slow decay, so that a recurrent state still matters many tokens later.
            tensor.uniform_(-5, -3)
        elif family == "gemma4" and name.endswith("k_norm.weight"):  # Its attention has no other scale.
            tensor.normal_(0.125, 0.0125)
        elif tensor.is_floating_point() and (tensor.dim() == 1 or name.endswith("bias")):
            tensor += 0.1 * torch.randn_like(tensor)
    model.bfloat16().save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, END_OF_TEXT]}))
    return folder


def load_reference(folder):
    """The model in fp32, under its own class. Its attention is eager, since SDPA leaves soft-capping out."""
    model_class = getattr(transformers, AutoConfig.from_pretrained(folder).architectures[0])
    return model_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def branching_groups(folder):
    plain = load_reference(folder)
    return [make_group(0, [1, 0, 0.5, 0.2, 1, 0], plain, prompt=70), make_group(1, [2, 0, 1], plain, prompt=20)]


def gradient_error(learner, folder, groups):
    """The relative error of a learner's GRPO gradient, against padded rows in plain Transformers."""
    plain = load_reference(folder)
    padded_gradient(plain, groups)
    learner.backward(groups, advantages_of(groups, learner._config))
    # A learner may hold a wrapper's text model alone.
    expected = {name.replace("language_model.", ""): tensor.grad for name, tensor in plain.named_parameters()}
    expected = {name: gradient for name, gradient in expected.items() if gradient is not None}
    found = {name.replace("language_model.", ""): tensor.cpu() for name, tensor in learner.take_gradients().items()}
    assert found.keys() == expected.keys()
    errors = torch.stack([(found[name] - gradient).norm() for name, gradient in expected.items()])
    return (errors.norm() / torch.stack([gradient.norm() for gradient in expected.values()]).norm()).item()
