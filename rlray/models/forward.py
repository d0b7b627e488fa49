"""The forward pass that the learner and the Transformers engine share: custom attention, then the LM head.

Custom attention lets a caller decide which tokens attend to which, in any model that uses Transformers' attention
interface. The learner's prefix trees and the engine's KV cache are both such an `Attend` function. A model may have
attention rules of its own that this would bypass, so each is compared with the model's plain forward pass before use.
"""

import logging
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from rlray.models.spec import ModelSpec

logger = logging.getLogger(__name__)

# The name under which custom attention is registered with Transformers.
_IMPLEMENTATION = "rlray"


class Attend(Protocol):
    """A custom attention function, called once for each layer."""

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Takes and returns [1, heads, tokens, head size]. Keys and values may have fewer heads."""


def _custom_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    """Adapts Transformers' attention interface to the `attend` function that was passed to the model."""
    for rule in ("softcap", "s_aux", "position_bias"):
        if options.get(rule) is not None:
            raise NotImplementedError(f"its attention uses {rule}")
    output = attend(module.layer_idx, query, key, value, options.get("scaling"))
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(_IMPLEMENTATION, _custom_attention)


def grouped_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """Computes attention in which several query heads may share a KV head. It is causal if there is no mask."""
    queries_per_kv_head = query.shape[1] // key.shape[1]
    # CUDA's memory-efficient kernel takes masks and fp32, unlike flash attention, but no grouped heads.
    if query.is_cuda and queries_per_kv_head > 1:
        key = key.repeat_interleave(queries_per_kv_head, 1)
        value = value.repeat_interleave(queries_per_kv_head, 1)
    return scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=not query.is_cuda
    )


def causal_attention(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """The `Attend` function for a single sequence."""
    return grouped_attention(query, key, value, None, scale)


def hidden_states(model: PreTrainedModel, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """Returns the last hidden states, [tokens, hidden], of one flat row of tokens."""
    output = model.base_model(input_ids=token_ids[None], position_ids=positions[None], use_cache=False, attend=attend)
    return output.last_hidden_state[0]


def adopt_custom_attention(model: PreTrainedModel, spec: ModelSpec, run: Callable[[], Tensor], plain: Tensor) -> bool:
    """Switches the model to custom attention if that passes a self-check, and returns whether it did.

    `run` computes some log-probs with custom attention. They must match `plain`, from the model's own attention.
    """
    # cuDNN's attention makes a plan for each new shape, and nearly every pass has a new shape.
    torch.backends.cuda.enable_cudnn_sdp(False)

    local_layer_types = _local_layer_types(spec)
    problem: str | None
    if local_layer_types:
        problem = f"it has {', '.join(sorted(local_layer_types))} layers"
    else:
        original = model.config._attn_implementation
        model.set_attn_implementation(_IMPLEMENTATION)
        problem = _self_check(model, spec, run, plain)
        if problem is None:
            return True
        model.set_attn_implementation(original)
    logger.warning("This model cannot share prefixes (%s). Each sequence runs alone: exact, but slower.", problem)
    return False


def _self_check(model: PreTrainedModel, spec: ModelSpec, run: Callable[[], Tensor], plain: Tensor) -> str | None:
    """Returns why custom attention does not reproduce the `plain` log-probs, or None if it does."""
    if model.config._attn_implementation != _IMPLEMENTATION:
        return "it does not use the attention interface"
    try:
        with torch.no_grad():
            gap = (run() - plain).abs().mean().item()
    except (NotImplementedError, TypeError, AttributeError, RuntimeError) as error:
        return str(error).partition("\n")[0]
    tolerance = 1e-4 if spec.dtype == torch.float32 else 0.2
    if gap < tolerance:
        return None
    return f"its log-probs moved by {gap:.2g} in the self-check"


def _local_layer_types(spec: ModelSpec) -> set[str]:
    """Returns the model's types of windowed or chunked layer. The self-check is too short to reach their limits."""
    config = spec.architecture.get_text_config().to_dict()
    window = config.get("sliding_window") or 0
    layer_types = set(config.get("layer_types") or config.get("attention_layers") or ())
    if window and not layer_types:
        layer_types = {"sliding_attention"}
    if window >= spec.context:
        layer_types.discard("sliding_attention")
    return layer_types - {"full_attention", "global"}


def head_operand(tensor: Tensor, spec: ModelSpec) -> Tensor:
    """Converts the LM head's input, weight or bias to the dtype that the head multiplies in."""
    # Rounding first makes the learner's fp32 master weights give what an engine's bf16 copy gives.
    return tensor.to(spec.dtype).to(spec.head_dtype)


def set_head_precision(model: PreTrainedModel, spec: ModelSpec) -> None:
    """Makes the model's LM head multiply in `spec.head_dtype`, regardless of its weights' dtype and of autocast."""
    if spec.head_dtype == spec.dtype:
        return
    head = model.get_output_embeddings()

    def forward(hidden: Tensor) -> Tensor:
        bias = None if head.bias is None else head_operand(head.bias, spec)
        with torch.autocast(hidden.device.type, enabled=False):
            return torch.nn.functional.linear(head_operand(hidden, spec), head_operand(head.weight, spec), bias)

    head.forward = forward
    if spec.device == "cuda":  # TF32 holds bf16 values exactly, and runs on the tensor cores.
        torch.set_float32_matmul_precision("high")


def token_logprobs(logits: Tensor, temperature: float) -> Tensor:
    """Returns the fp32 log-probs of the distribution that tokens are sampled from and scored under."""
    logits = logits.float()
    if temperature != 1:
        logits = logits / temperature
    return torch.log_softmax(logits, dim=-1)
