"""The hand-written backward pass of the head, against autograd."""

from types import SimpleNamespace

import pytest
import torch

from rlray.learner import head
from rlray.learner.learner import Learner
from rlray.models.head import Head
from tests import tiny as t
from tests.groups import flat_gradient, make_group

VOCAB = 50
BENDS = {"scaled": {"scale": 0.3}, "capped": {"scale": 0.5, "cap": 1.5}}
# Unsorted, with a state that has several targets and a pair that occurs twice.
ROWS = torch.tensor([6, 0, 0, 0, 3, 1, 2, 5, 4, 3])
TARGETS = torch.tensor([1, 7, 7, 9, 0, 49, 3, 3, 20, 8])


def hand_written_scores(states, weight, bias, rows, targets, temperature, entropy, scale=1.0, cap=None):
    layer = None if weight is None else SimpleNamespace(weight=weight, bias=bias)
    scoring = head.Scoring(Head(layer, True, scale, cap), torch.float32, temperature, entropy)
    return head.score_tokens(states, rows, targets, scoring)


def plain_scores(states, weight, bias, rows, targets, temperature, entropy, scale=1.0, cap=None):
    logits = states if weight is None else torch.nn.functional.linear(states, weight, bias) * scale
    if cap:
        logits = cap * (logits / cap).tanh()
    logprobs = (logits / temperature).log_softmax(1)
    entropies = -(logprobs.exp() * logprobs).sum(1)
    entropies = {"train": entropies, "measure": entropies.detach(), "skip": torch.zeros(len(states))}[entropy]
    return torch.stack([logprobs[rows, targets], entropies[rows]])


def make_inputs(kind):
    if kind == "logits":
        return torch.randn(7, VOCAB, requires_grad=True), None, None
    weight = torch.randn(VOCAB, 4, requires_grad=kind != "frozen")
    bias = torch.randn(VOCAB, requires_grad=True) if kind == "bias" else None
    return torch.randn(7, 4, requires_grad=True), weight, bias


@pytest.mark.parametrize("chunk_rows", [3, 100])
@pytest.mark.parametrize("entropy", ["skip", "measure", "train"])
@pytest.mark.parametrize("kind", ["weight", "bias", "frozen", "logits", "scaled", "capped"])
def test_scores_and_the_gradient_of_two_passes_equal_those_of_autograd(monkeypatch, kind, entropy, chunk_rows):
    monkeypatch.setattr(head, "CHUNK_LOGITS", chunk_rows * VOCAB)
    monkeypatch.setattr(head, "SLICE_LOGITS", 2 * VOCAB)
    found = []
    for score in (hand_written_scores, plain_scores):
        torch.manual_seed(0)
        inputs = make_inputs(kind)
        for _ in range(2):
            scores = score(*inputs, ROWS, TARGETS, 0.7, entropy, **BENDS.get(kind, {}))
            scores.backward(torch.randn_like(scores))
        found.append([scores, *(tensor.grad for tensor in inputs if tensor is not None)])
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-5)


def test_a_second_backward_pass_is_refused_because_the_first_overwrites_the_logprobs():
    total = hand_written_scores(*make_inputs("weight"), ROWS, TARGETS, 1.0, "skip").sum()
    total.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("folder", ["tiny", "untied"])
def test_a_second_pass_adds_to_the_gradient_and_leaves_it_dense(request, configure, folder, dtype):
    learner = Learner(configure(), t.spec_of(request.getfixturevalue(folder), dtype=dtype))
    batch = ([make_group(0, [1, 0, 2])], [[1.0, -1.0, 0.5]])
    learner.backward(*batch)
    once = flat_gradient(learner)
    learner.accumulate(*batch, 1)
    learner.backward(*batch)
    assert not any(parameter.grad.is_sparse for parameter in learner.model.module.parameters())
    torch.testing.assert_close(flat_gradient(learner), once)  # Twice the sum, over twice the tokens.
