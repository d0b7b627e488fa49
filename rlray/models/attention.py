"""Attention of one block of queries under a mask, with the rules that models add: soft-capping and sinks.

The kernels also return each query's log-sum-exp of scores. Sinks are applied with it, and the backward pass uses it to
recompute the probabilities, so no matrix of scores is kept.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


@dataclass(frozen=True)
class AttentionRules:
    """What one layer's attention does besides being causal."""

    scale: float
    window: int | None = None
    """A token sees this many positions, its own included."""
    softcap: float | None = None
    """A score s becomes softcap * tanh(s / softcap)."""
    sinks: Tensor | None = None
    """[heads, 1]: a further score in each head's softmax, whose value is zero."""


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, rules: AttentionRules) -> Tensor:
    """Attention without a gradient. All tensors are [batch, heads, tokens, head size], and `mask` includes the window.

    Several query heads may share a KV head.
    """
    if rules.softcap or rules.sinks is not None:
        output, logsumexp = masked_forward(query, key, value, mask, rules)
        return output if rules.sinks is None else with_sinks(output, logsumexp, rules.sinks)[0]
    queries_per_kv_head = query.shape[1] // key.shape[1]
    # CUDA's memory-efficient kernel takes masks and fp32, unlike flash attention, but no grouped heads.
    if query.is_cuda and queries_per_kv_head > 1:
        key = key.repeat_interleave(queries_per_kv_head, 1)
        value = value.repeat_interleave(queries_per_kv_head, 1)
    return scaled_dot_product_attention(query, key, value, mask, scale=rules.scale, enable_gqa=not query.is_cuda)


def with_sinks(output: Tensor, logsumexp: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exp of a softmax that also has the sinks."""
    total = torch.logaddexp(logsumexp, sinks.float())
    share_of_tokens = (logsumexp - total).exp()
    return (output * share_of_tokens[..., None]).to(output.dtype), total


def masked_forward(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, rules: AttentionRules
) -> tuple[Tensor, Tensor]:
    """Returns the output without sinks, and the log-sum-exp as [batch, heads, queries] in fp32."""
    if query.is_cpu and not rules.softcap:
        fused: tuple[Tensor, Tensor] = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, attn_mask=_additive(mask, query.dtype), scale=rules.scale
        )
        return fused
    scores = _scores(query, key, rules).masked_fill_(~mask, -torch.inf)
    logsumexp = scores.logsumexp(-1)
    probabilities = scores.sub_(logsumexp[..., None]).exp_().to(value.dtype)
    output = _by_kv_head(probabilities, key) @ value
    return output.view(query.shape), logsumexp


def masked_backward(
    output_grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    mask: Tensor,
    rules: AttentionRules,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of the query, the key and the value. `output` and `logsumexp` include any sinks."""
    if query.is_cpu and not rules.softcap:
        bias = _additive(mask, query.dtype)
        fused: tuple[Tensor, Tensor, Tensor] = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            output_grad, query, key, value, output, logsumexp, 0.0, False, attn_mask=bias, scale=rules.scale
        )
        return fused
    scores = _scores(query, key, rules)
    probabilities = (scores - logsumexp[..., None]).masked_fill_(~mask, -torch.inf).exp_()
    grouped_grad = _by_kv_head(output_grad, key)
    value_grad = _by_kv_head(probabilities.to(value.dtype), key).mT @ grouped_grad

    # Through the softmax, a score's gradient is p * (g - E[g]), where g is the gradient of its probability p.
    expectation = (output_grad.float() * output).sum(-1, keepdim=True)
    scores_grad = _fp32_products(grouped_grad, value.mT).view(scores.shape).sub_(expectation).mul_(probabilities)
    if rules.softcap:
        scores_grad *= 1 - scores.div_(rules.softcap).square_()
    scores_grad = _by_kv_head(scores_grad.mul_(rules.scale).to(query.dtype), key)
    return (scores_grad @ key).view(query.shape), scores_grad.mT @ _by_kv_head(query, key), value_grad


def _scores(query: Tensor, key: Tensor, rules: AttentionRules) -> Tensor:
    """Returns the unmasked scores, [batch, heads, queries, keys], in fp32."""
    scores = _fp32_products(_by_kv_head(query, key), key.mT).view(*query.shape[:3], -1).mul_(rules.scale)
    if rules.softcap:
        scores.div_(rules.softcap).tanh_().mul_(rules.softcap)
    return scores


def _fp32_products(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies [batch, heads] of matrices without rounding the results. Real scores are too large for bf16."""
    with torch.autocast("cuda" if left.is_cuda else "cpu", enabled=False):
        if left.is_cuda and left.dtype != torch.float32:
            products = torch.bmm(left.flatten(0, 1), right.flatten(0, 1), out_dtype=torch.float32)
            return products.view(*left.shape[:3], -1)
        return left.float() @ right.float()


def _by_kv_head(tensor: Tensor, key: Tensor) -> Tensor:
    """Joins the rows of the query heads that share a KV head, so that no key has to be repeated."""
    return tensor.reshape(len(tensor), key.shape[1], -1, tensor.shape[-1])


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)
