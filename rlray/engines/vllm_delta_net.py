"""Gated delta-net layers, as in Qwen3.5, in fp32. The kernel in vLLM's CPU build takes only bf16."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name

_VLLM_KERNEL = gdn_attention.cpu_gdn_attention_core


def use_delta_net_fallback() -> None:
    """Lets delta-net layers run in fp32. It has to be called before the model is built."""
    gdn_attention.cpu_gdn_attention_core = _delta_net


def _delta_net(mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: LayerNameType) -> None:
    """Runs vLLM's kernel in bf16, and otherwise Transformers' plain version."""
    context = get_forward_context()
    if context.attn_metadata is None or mixed_qkv.dtype == torch.bfloat16:
        _VLLM_KERNEL(mixed_qkv, b, a, core_attn_out, layer_name)
        return

    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    batch = context.attn_metadata[layer.prefix]
    conv_states, recurrent_states = layer.kv_cache[:2]
    if not is_conv_state_dim_first():
        conv_states = conv_states.transpose(1, 2)  # [slots, channels, width - 1]
    spans = itertools.pairwise(batch.non_spec_query_start_loc.tolist())
    for request, (start, end) in enumerate(spans):
        slot = batch.non_spec_state_indices_tensor[request].item()
        # Requests that decode come first, and a slot that a new request takes holds another's state.
        if request >= batch.num_decodes and not batch.has_initial_state[request]:
            conv_states[slot] = 0
            recurrent_states[slot] = 0
        convolved = _convolve(layer, mixed_qkv[start:end], conv_states[slot])
        core_attn_out[start:end] = _recur(layer, convolved, a[start:end], b[start:end], recurrent_states[slot])


def _convolve(layer: Any, inputs: Tensor, state: Tensor) -> Tensor:
    """The causal convolution of one request's [tokens, channels]. It moves `state` on to their end."""
    history = torch.cat([state.to(inputs.dtype), inputs.T], dim=1)
    state.copy_(history[:, -state.shape[1] :])
    convolved = nn.functional.conv1d(history, layer.conv1d.weight, layer.conv1d.bias, groups=len(history))
    return nn.functional.silu(convolved).T.contiguous()


def _recur(layer: Any, mixed_qkv: Tensor, a: Tensor, b: Tensor, state: Tensor) -> Tensor:
    """The gated delta rule for one request, as [tokens, heads, size]. It moves `state` on to their end."""
    # Imported here, so that other models do not wait for it.
    from transformers.models.qwen3_next import modeling_qwen3_next as reference

    query, key, value = layer.rearrange_mixed_qkv(mixed_qkv)  # [1, tokens, heads, size]
    repeats = value.shape[2] // key.shape[2]
    log_decay = -layer.A_log.float().exp() * nn.functional.softplus(a.float() + layer.dt_bias)
    is_decoding = len(mixed_qkv) == 1
    rule = reference.torch_recurrent_gated_delta_rule if is_decoding else reference.torch_chunk_gated_delta_rule
    output, final_state = rule(
        query.repeat_interleave(repeats, dim=2),
        key.repeat_interleave(repeats, dim=2),
        value,
        g=log_decay[None],
        beta=b.sigmoid()[None],
        initial_state=state.mT[None].float(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    state.copy_(final_state[0].mT)
    result: Tensor = output[0]
    return result
