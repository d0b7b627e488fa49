"""Attention within a prefix tree, in which each token sees only itself and its ancestors.

The row is cut into spans, and each span attends to the keys that `Tree.visible` gathers for it. The backward pass
gathers them again, so what a pass keeps is linear in the row's length however the tree branches. There are two kernels:

- Masked blocks, for any device and any model. A span is a block of the row, and a mask sorts out its branches.
- Variable-length flash attention, on a GPU. A span is a branch, for which plain causal attention is right.
"""

import functools
import logging
import math
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rlray.data.chunks import split_by_size
from rlray.learner.packing import Tree, tree_of
from rlray.models.attention import AttentionRules, masked_backward, masked_forward, with_sinks
from rlray.models.device import on_device

logger = logging.getLogger(__name__)

# Smaller blocks skip more masked pairs, and larger ones take fewer calls. Between these, a path has about 8 blocks.
MIN_BLOCK = 64
MAX_BLOCK = 256
# A flash call takes branches until it has gathered this many keys, which bounds the memory of the copies.
MAX_GATHERED_KEYS = 2**16
MAX_FLASH_HEAD_SIZE = 256
# The relative error of a flash kernel's output or gradient against fp32. Rounding gives 0.5%, a wrong mask over 30%.
FLASH_TOLERANCE = 0.03


class _Call(Protocol):
    """One call of a kernel. Its methods are those of `models.attention`, on the call's queries and gathered keys."""

    @property
    def queries(self) -> slice: ...

    @property
    def keys(self) -> Tensor: ...

    def forward(self, query: Tensor, key: Tensor, value: Tensor, rules: AttentionRules) -> tuple[Tensor, Tensor]: ...

    def backward(self, tensors: tuple[Tensor, ...], rules: AttentionRules) -> tuple[Tensor, Tensor, Tensor]:
        """`tensors` are the output's gradient, the query, the key, the value, the output and the log-sum-exp."""


class TreeAttention:
    """The attention of one pass. Layers with the same window share its index tensors."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self._tree = tree
        self._device = device
        self._calls: dict[tuple[bool, int | None], list[_Call]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rules: AttentionRules) -> Tensor:
        """Takes and returns [1, heads, nodes, head size], all in one dtype."""
        use_flash = _flash_applies(query, rules) and _flash_is_right(query.device, query.dtype, query.shape[-1])
        kind = (use_flash, rules.window)
        if kind not in self._calls:
            plan = _flash_calls if use_flash else _masked_calls
            self._calls[kind] = plan(self._tree, rules.window, self._device)
        output: Tensor = _Attention.apply(query, key, value, rules.sinks, self._calls[kind], rules)
        return output


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        calls: list[_Call],
        rules: AttentionRules,
    ) -> Tensor:
        output = torch.empty_like(query)
        logsumexp = query.new_empty(query.shape[:3], dtype=torch.float32)
        for call in calls:
            span = call.queries
            gathered = (key.index_select(2, call.keys), value.index_select(2, call.keys))
            output[:, :, span], logsumexp[:, :, span] = call.forward(query[:, :, span], *gathered, rules)
        if sinks is not None:
            output, logsumexp = with_sinks(output, logsumexp, sinks)
        ctx.save_for_backward(query, key, value, sinks, output, logsumexp)
        ctx.calls = calls
        ctx.rules = replace(rules, sinks=None)
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        # Given the output and the log-sum-exp with the sinks, a kernel that knows nothing of sinks is exact.
        query, key, value, sinks, output, logsumexp = ctx.saved_tensors
        query_grad = torch.empty_like(query)
        key_grad = torch.zeros_like(key, dtype=torch.float32)
        value_grad = torch.zeros_like(value, dtype=torch.float32)
        for call in ctx.calls:
            span = call.queries
            gathered = (key.index_select(2, call.keys), value.index_select(2, call.keys))
            tensors = (output_grad[:, :, span], query[:, :, span], *gathered, output[:, :, span], logsumexp[:, :, span])
            query_grad[:, :, span], of_keys, of_values = call.backward(tensors, ctx.rules)
            key_grad.index_add_(2, call.keys, of_keys.float())
            value_grad.index_add_(2, call.keys, of_values.float())

        sinks_grad = None
        if sinks is not None:
            sink_probabilities = (sinks - logsumexp[0]).exp()  # [heads, nodes]
            sinks_grad = -(sink_probabilities * (output_grad[0].float() * output[0]).sum(-1)).sum(1, keepdim=True)
        return query_grad, key_grad, value_grad, sinks_grad, None, None


@dataclass(frozen=True)
class _MaskedBlock:
    queries: slice
    keys: Tensor
    ends: Tensor
    """`Tree.ends`, on the device."""
    positions: Tensor
    """`Tree.positions`, on the device."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, rules: AttentionRules) -> tuple[Tensor, Tensor]:
        return masked_forward(query, key, value, self._mask(rules.window), rules)

    def backward(self, tensors: tuple[Tensor, ...], rules: AttentionRules) -> tuple[Tensor, Tensor, Tensor]:
        output_grad, query, key, value, output, logsumexp = tensors
        return masked_backward(output_grad, query, key, value, output, logsumexp, self._mask(rules.window), rules)

    def _mask(self, window: int | None) -> Tensor:
        """[queries, keys]. It is made anew for each use, since all blocks' masks together are quadratic in the row."""
        nodes = torch.arange(self.queries.start, self.queries.stop, device=self.keys.device)[:, None]
        mask = (self.keys <= nodes) & (nodes < self.ends[self.keys])
        if window:
            mask &= self.positions[self.keys] > self.positions[nodes] - window
        return mask


def _masked_calls(tree: Tree, window: int | None, device: torch.device) -> list[_Call]:
    size = len(tree.ends)
    depth = int(tree.positions.numpy().max()) + 1
    block = min(max(MIN_BLOCK, math.ceil(depth / 8)), MAX_BLOCK) if device.type == "cpu" else MAX_BLOCK
    ends = on_device(tree.ends, device)
    positions = on_device(tree.positions, device)
    spans = [slice(start, min(start + block, size)) for start in range(0, size, block)]
    return [_MaskedBlock(span, on_device(tree.visible(span, window), device), ends, positions) for span in spans]


@dataclass(frozen=True)
class _FlashBranches:
    """Adjacent branches. Flash attention aligns a branch's last query with its last key, as a tree needs.

    These are the operators behind torch's `varlen_attn`, whose own backward pass cannot be given the sinks.
    """

    queries: slice
    keys: Tensor
    layout: tuple[Tensor, Tensor, int, int]
    """The branches' offsets among the queries and among the keys, and the most queries and keys of one."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, rules: AttentionRules) -> tuple[Tensor, Tensor]:
        inputs = map(_tokens_first, (query, key, value))
        is_causal = rules.window is None
        output, logsumexp, *_ = torch.ops.aten._flash_attention_forward(
            *inputs, *self.layout, 0.0, is_causal, False, **_flash_options(rules)
        )
        return _heads_first(output), logsumexp[None]

    def backward(self, tensors: tuple[Tensor, ...], rules: AttentionRules) -> tuple[Tensor, Tensor, Tensor]:
        inputs = map(_tokens_first, tensors[:-1])
        logsumexp = tensors[-1][0].contiguous()
        is_causal = rules.window is None
        dropout_state = torch.zeros(2, dtype=torch.uint64, device=logsumexp.device)
        unused = torch.empty(0, device=logsumexp.device)
        query_grad, key_grad, value_grad = torch.ops.aten._flash_attention_backward(
            *inputs, logsumexp, *self.layout, 0.0, is_causal, dropout_state, unused, **_flash_options(rules)
        )
        return _heads_first(query_grad), _heads_first(key_grad), _heads_first(value_grad)


def _flash_options(rules: AttentionRules) -> dict[str, Any]:
    earlier_tokens = rules.window - 1 if rules.window else -1
    return {"scale": rules.scale, "window_size_left": earlier_tokens, "window_size_right": 0}


def _tokens_first(tensor: Tensor) -> Tensor:
    return tensor[0].transpose(0, 1).contiguous()


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1)[None]


def _flash_calls(tree: Tree, window: int | None, device: torch.device) -> list[_Call]:
    branches = [(branch, tree.visible(branch, window)) for branch in tree.branches()]
    calls: list[_Call] = []
    for batch in split_by_size(branches, lambda pair: len(pair[1]), MAX_GATHERED_KEYS):
        query_counts = [branch.stop - branch.start for branch, _ in batch]
        key_counts = [len(keys) for _, keys in batch]
        query_offsets = on_device(np.cumsum([0, *query_counts], dtype=np.int32), device)
        key_offsets = on_device(np.cumsum([0, *key_counts], dtype=np.int32), device)
        # At a maximum of 1 the kernel would take its path for decoding, which lays out the log-sum-exp differently.
        layout = (query_offsets, key_offsets, max(2, *query_counts), max(2, *key_counts))
        queries = slice(batch[0][0].start, batch[-1][0].stop)
        all_keys = np.concatenate([keys for _, keys in batch])
        calls.append(_FlashBranches(queries, on_device(all_keys, device), layout))
    return calls


def _flash_applies(query: Tensor, rules: AttentionRules) -> bool:
    head_size = query.shape[-1]
    has_kernel = head_size <= MAX_FLASH_HEAD_SIZE and head_size % 8 == 0 and not rules.softcap
    return query.is_cuda and query.dtype != torch.float32 and has_kernel


@functools.cache
def _flash_is_right(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Checks the flash kernel once, in the self-check at the start, and gives notice if masked blocks replace it."""
    try:
        error = flash_error(device, dtype, head_size)
        problem = None if error < FLASH_TOLERANCE else f"its error is {error:.2g}"
    except RuntimeError as failure:  # As on a GPU before Ampere.
        problem = str(failure).partition("\n")[0]
    if problem:
        logger.warning("Flash attention failed its check (%s). Masked attention is exact, but slower.", problem)
    return problem is None


def flash_error(device: torch.device, dtype: torch.dtype, head_size: int) -> float:
    """The largest relative error of flash attention's output and gradients on a small tree, against masked blocks."""
    stem = list(range(150))
    tree = tree_of([stem + [1] * 40, stem + [2] * 2, stem[:9] + [3] * 70, [4] * 2])
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    query, output_grad = random(2, 1, 4, len(tree.ends), head_size)
    key, value = random(2, 1, 2, len(tree.ends), head_size)
    sinks = random(4, 1)

    def results(calls: list[_Call], rules: AttentionRules, precision: torch.dtype) -> list[Tensor]:
        inputs = [tensor.to(precision, copy=True).requires_grad_() for tensor in (query, key, value)]
        with torch.enable_grad(), torch.autocast(device.type, enabled=False):
            output = _Attention.apply(*inputs, sinks, calls, rules)
            return [output, *torch.autograd.grad(output, inputs, output_grad.to(precision))]

    errors = []
    for window in (None, 5):
        rules = AttentionRules(scale=1.5 * head_size**-0.5, window=window)
        found = results(_flash_calls(tree, window, device), rules, dtype)
        expected = results(_masked_calls(tree, window, device), rules, torch.float32)
        errors += [(actual - exact).norm() / exact.norm() for actual, exact in zip(found, expected, strict=True)]
    return torch.stack(errors).max().item()
