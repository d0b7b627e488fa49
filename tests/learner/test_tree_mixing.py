"""Attention and recurrence within a tree, against each sequence on its own."""

import itertools
import logging

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlray.learner import attention, recurrence
from rlray.learner.attention import TreeAttention
from rlray.learner.packing import tree_of
from rlray.learner.recurrence import TreeRecurrence
from rlray.models.attention import AttentionRules

CPU = torch.device("cpu")
forests = st.lists(st.lists(st.integers(0, 1), min_size=2, max_size=12), min_size=1, max_size=7)
EXAMPLES = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def ancestry(tree):
    """[nodes, nodes]: whether the column is the row or one of its ancestors."""
    nodes = torch.arange(len(tree.ends))
    return (nodes <= nodes[:, None]) & (nodes[:, None] < tree.ends)


def dense_attention(query, key, value, mask, scale, softcap=None, sinks=None):
    """Takes [heads, tokens, head size]. Returns the output and the log-sum-exp."""
    repeats = len(query) // len(key)
    scores = query @ key.repeat_interleave(repeats, 0).mT * scale
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    scores = scores.masked_fill(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None].expand(-1, scores.shape[1], 1)], -1)
    return scores.softmax(-1)[..., : key.shape[1]] @ value.repeat_interleave(repeats, 0), scores.logsumexp(-1)


def assert_equals_dense_attention(tree, window, softcap, has_sinks):
    torch.manual_seed(0)
    size = len(tree.ends)
    inputs = [torch.randn(1, heads, size, 8, requires_grad=True) for heads in (4, 2, 2)]
    sinks = torch.randn(4, 1, requires_grad=True) if has_sinks else None
    mask = ancestry(tree) & (tree.positions[:, None] - tree.positions < (window or size))
    expected, _ = dense_attention(*(tensor[0] for tensor in inputs), mask, 0.4, softcap, sinks)
    found = TreeAttention(tree, CPU)(*inputs, AttentionRules(0.4, window, softcap, sinks))[0]
    output_grad = torch.randn_like(found)
    leaves = [*inputs, sinks] if has_sinks else inputs
    results = [[output, *torch.autograd.grad(output, leaves, output_grad)] for output in (found, expected)]
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)


@EXAMPLES
@given(forests, st.sampled_from([None, 1, 3]), st.sampled_from([None, 1.5]), st.booleans(), st.integers(1, 20))
def test_masked_blocks_equal_dense_attention(sequences, window, softcap, has_sinks, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "MAX_BLOCK", block)
        assert_equals_dense_attention(tree_of(sequences), window, softcap, has_sinks)


@pytest.fixture(scope="module")
def simulated_flash():
    """A fake of CUDA's variable-length flash operators, on the CPU. It follows their documented behaviour."""
    faults = {"window": 0}

    def sequences(query_offsets, key_offsets, max_queries, max_keys, is_causal, left, right):
        assert query_offsets.dtype == key_offsets.dtype == torch.int32
        assert is_causal or right == 0
        bounds = zip(itertools.pairwise(query_offsets.tolist()), itertools.pairwise(key_offsets.tolist()), strict=True)
        for (query_start, query_stop), (key_start, key_stop) in bounds:
            queries = query_stop - query_start
            keys = key_stop - key_start
            assert queries <= max_queries
            assert keys <= max_keys
            distances = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
            mask = (distances >= 0) & (distances <= (keys if left < 0 else left + faults["window"]))
            yield slice(query_start, query_stop), slice(key_start, key_stop), mask

    def forward(query, key, value, *layout, scale, window_size_left, window_size_right):
        *layout, _, is_causal, _ = layout
        query, key, value = (tensor.transpose(0, 1) for tensor in (query, key, value))
        parts = [
            dense_attention(query[:, queries], key[:, keys], value[:, keys], mask, scale)
            for queries, keys, mask in sequences(*layout, is_causal, window_size_left, window_size_right)
        ]
        output, logsumexp = (torch.cat(tensors, 1) for tensors in zip(*parts, strict=True))
        return output.transpose(0, 1), logsumexp, *(torch.empty(0) for _ in range(3))

    def backward(output_grad, query, key, value, output, logsumexp, *layout, scale, **window):
        *layout, _, is_causal, _, _ = layout
        repeats = query.shape[1] // key.shape[1]
        output_grad, query, output = (tensor.transpose(0, 1) for tensor in (output_grad, query, output))
        key, value = (tensor.transpose(0, 1).repeat_interleave(repeats, 0) for tensor in (key, value))
        query_grad, key_grad, value_grad = map(torch.zeros_like, (query, key, value))
        for queries, keys, mask in sequences(*layout, is_causal, *window.values()):
            grad = output_grad[:, queries]
            probabilities = (query[:, queries] @ key[:, keys].mT * scale - logsumexp[:, queries, None]).exp() * mask
            delta = (grad * output[:, queries]).sum(-1, keepdim=True)
            scores_grad = probabilities * (grad @ value[:, keys].mT - delta) * scale
            query_grad[:, queries] = scores_grad @ key[:, keys]
            key_grad[:, keys] = scores_grad.mT @ query[:, queries]
            value_grad[:, keys] = probabilities.mT @ grad
        key_grad, value_grad = (grad.unflatten(0, (-1, repeats)).sum(1) for grad in (key_grad, value_grad))
        return tuple(grad.transpose(0, 1) for grad in (query_grad, key_grad, value_grad))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield faults
    attention._flash_is_right.cache_clear()


@EXAMPLES
@given(forests, st.sampled_from([None, 1, 3]), st.booleans(), st.integers(1, 40))
def test_flash_calls_equal_dense_attention(simulated_flash, sequences, window, has_sinks, gathered):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "_flash_applies", lambda query, rules: True)
        assert attention._flash_is_right(CPU, torch.float32, 8)
        patch.setattr(attention, "_masked_calls", None)
        patch.setattr(attention, "MAX_GATHERED_KEYS", gathered)
        assert_equals_dense_attention(tree_of(sequences), window, None, has_sinks)


def test_a_wrong_flash_kernel_is_replaced_with_a_notice(simulated_flash, monkeypatch, caplog):
    monkeypatch.setitem(simulated_flash, "window", 1)
    monkeypatch.setattr(attention, "_flash_applies", lambda query, rules: True)
    attention._flash_is_right.cache_clear()
    with caplog.at_level(logging.WARNING):
        assert_equals_dense_attention(tree_of([[0, 1] * 5, [0, 1, 1] * 3]), 3, None, True)
    attention._flash_is_right.cache_clear()
    assert "Flash attention failed its check" in caplog.text


def test_torch_accepts_the_shapes_of_the_flash_calls(monkeypatch):
    monkeypatch.setattr(attention, "_flash_applies", lambda query, rules: True)
    monkeypatch.setattr(attention, "_flash_is_right", lambda *kind: True)
    tree = tree_of([[0] * 40, [0] * 30 + [1] * 9])
    options = {"device": "meta", "dtype": torch.bfloat16, "requires_grad": True}
    query, key, value = (torch.empty(1, heads, len(tree.ends), 64, **options) for heads in (4, 2, 2))
    rules = AttentionRules(0.1, 16, sinks=torch.empty(4, 1, **options))
    TreeAttention(tree, torch.device("meta"))(query, key, value, rules).sum().backward()
    assert key.grad.shape == key.shape


@pytest.mark.parametrize("softcap", [None, 50.0])
def test_what_attention_keeps_for_the_backward_pass_is_linear_in_the_row(softcap):
    tree = tree_of([[0] * 1000 + [branch] * 20 for branch in range(1, 30)])
    query, key, value = (torch.randn(1, 2, len(tree.ends), 8, requires_grad=True) for _ in range(3))
    rules = AttentionRules(0.1, softcap=softcap, sinks=torch.randn(2, 1))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        TreeAttention(tree, CPU)(query, key, value, rules)
    assert sum(tensor.numel() for tensor in kept) < 4.2 * query.numel()


def test_scores_are_not_rounded_to_bf16():
    """Scores near 256, as biases of queries and keys give real models, are 2 apart in bf16."""
    torch.manual_seed(0)
    tree = tree_of([[0] * 41])
    query, key, value = (torch.randn(1, 2, 40, 8).bfloat16() for _ in range(3))
    query[..., 0] = key[..., 0] = 16
    with torch.autocast("cpu", torch.bfloat16):
        found = TreeAttention(tree, CPU)(query, key, value, AttentionRules(1.0, softcap=1e4))[0]
    expected, _ = dense_attention(query[0].float(), key[0].float(), value[0].float(), ancestry(tree), 1.0, 1e4)
    torch.testing.assert_close(found.float(), expected, atol=0.03, rtol=0)


def running_sum(calls):
    """A stand-in for a recurrent module, whose state is the sum of its inputs."""

    def mixer(hidden, states):
        calls.append(tuple(hidden.shape[:2]))
        output = hidden.cumsum(1) + torch.stack([state.get("sum", torch.zeros(1)) for state in states])[:, None]
        return output, [{"sum": row[-1]} for row in output]

    return mixer


@EXAMPLES
@given(forests, st.integers(2, 6))
def test_a_branch_starts_from_the_state_of_its_ancestors(sequences, min_shared):
    tree = tree_of(sequences)
    hidden = 2.0 ** torch.arange(len(tree.ends))[:, None].remainder(20)
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recurrence, "MIN_SHARED_TOKENS", min_shared)
        found = TreeRecurrence(tree, CPU)(running_sum(calls), hidden[None])[0]
    assert torch.equal(found, ancestry(tree).float() @ hidden)
    assert all(width > 1 for _, width in calls)


def test_a_group_whose_replies_fork_early_takes_two_calls_of_a_recurrent_module():
    replies = [[1] * index + [2] * (101 - index) for index in range(8)]
    tree = tree_of([[0] * 256 + reply for reply in replies])
    calls = []
    TreeRecurrence(tree, CPU)(running_sum(calls), torch.ones(1, len(tree.ends), 1))
    assert calls == [(1, 256), (8, 100)]
