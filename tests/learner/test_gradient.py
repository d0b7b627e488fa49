"""The packed learner against a plain padded implementation that shares none of its code."""

import statistics
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear
from transformers import LlamaConfig

from rlray.config import PRESETS
from rlray.data.trajectory import Group
from rlray.learner import attention as tree_attention
from rlray.learner import head
from rlray.learner.learner import Learner
from rlray.learner.packing import Sample
from rlray.models.spec import ModelSpec
from tests import tiny as t
from tests.architectures import ARCHITECTURES
from tests.groups import advantages_of, chain, flat_gradient, make_group

pytestmark = pytest.mark.gpu
REWARDS = [[1, 0, 0.5, 0.2, 1, 0], [0.3, 0.3, 0.3], [0, None, 1, 0.25, 0.5, 0.1], [2, 0]]


@pytest.fixture
def configure(configure):
    """The loss of `padded_gradient`, unless a test names another."""
    return lambda **changes: configure(**{"loss": {"type": "grpo"}} | changes)


def padded_gradient(model, groups):
    rows = []
    for group in groups:
        mean = statistics.mean(group.rewards)
        std = statistics.stdev(group.rewards)
        for episode in (episode for episode in group.trajectories if episode.reward is not None):
            rows += [(segment, (episode.reward - mean) / (std + 1e-6)) for segment in episode.segments]

    def pad(values):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(value) for value in values], batch_first=True)

    ids = pad([s.token_ids for s, _ in rows]).long()
    present = pad([[1] * len(s.token_ids) for s, _ in rows])
    mask = pad([s.loss_mask for s, _ in rows])[:, 1:]
    old = pad([s.logprobs for s, _ in rows])[:, 1:]
    advantages = torch.tensor([float(advantage) for _, advantage in rows])[:, None]
    logits = model(input_ids=ids, attention_mask=present).logits[:, :-1] / 0.7
    ratio = (logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0] - old).exp()
    loss = -(torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages) * mask).sum() / mask.sum()
    loss.backward()
    return loss.item(), torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def compare(config, folder, prompt=30):
    plain = t.load_plain(folder)
    groups = [make_group(id, rewards, plain, prompt=prompt) for id, rewards in enumerate(REWARDS)]
    loss, expected = padded_gradient(plain, groups)
    learner = Learner(config, t.spec_of(folder))
    metrics = learner.backward(groups, advantages_of(groups, config))
    gradient = flat_gradient(learner)
    assert (gradient - expected).norm() / expected.norm() < 1e-4
    assert metrics["loss"] == pytest.approx(loss, abs=1e-5)
    assert 0.1 < metrics["clip_share"] < 0.9
    return learner, metrics


@pytest.mark.parametrize("budget", [1, 40, 64, 100, 257, 100_000])
@pytest.mark.parametrize("folder", ["tiny", "untied"])
def test_the_gradient_does_not_depend_on_the_micro_batch_size(request, configure, folder, budget):
    learner, _ = compare(configure(learner={"micro_batch_tokens": budget}), request.getfixturevalue(folder))
    assert learner.model.shares_prefixes


@pytest.mark.parametrize("name", PRESETS)
def test_the_gradient_of_each_preset_does_not_depend_on_the_micro_batch_size(configure, tiny, name):
    plain = t.load_plain(tiny)
    found = []
    groups = [make_group(id, rewards, plain) for id, rewards in enumerate(REWARDS)]
    for budget in (100_000, 64, 1):
        config = configure(loss={"type": name}, learner={"micro_batch_tokens": budget})
        learner = Learner(config, t.spec_of(tiny))
        found.append((learner.backward(groups, advantages_of(groups, config)), flat_gradient(learner)))
    (whole, expected), *others = found
    for metrics, gradient in others:
        assert (gradient - expected).norm() / expected.norm() < 1e-5
        for key in ("loss", "entropy", "sampler_kl", "clip_share", "ess"):
            assert metrics[key] == pytest.approx(whole[key], abs=1e-5)


@pytest.mark.parametrize("block", [1, 7, 128])
def test_the_gradient_does_not_depend_on_attention_blocks_or_logit_chunks(configure, tiny, monkeypatch, block):
    monkeypatch.setattr(tree_attention, "MIN_BLOCK", {"cpu": block, "cuda": block})
    monkeypatch.setattr(tree_attention, "MAX_BLOCKS", 200)
    monkeypatch.setattr(head, "CHUNK_LOGITS", block * t.VOCAB)
    compare(configure(), tiny, prompt=200)


@pytest.mark.parametrize("option", [None, "activation_checkpointing", pytest.param("compile", marks=pytest.mark.slow)])
def test_the_bf16_gradient_is_close_and_uses_a_fused_attention_kernel(configure, tiny, option):
    """`compile` generates real kernels here, which on a CPU takes a C++ compiler."""
    plain = t.load_plain(tiny)
    config = configure(learner={option: True} if option else {})
    groups = [make_group(id, rewards, plain) for id, rewards in enumerate(REWARDS)]
    learner = Learner(config, t.spec_of(tiny, dtype=torch.bfloat16))
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        learner.backward(groups, advantages_of(groups, config))
    assert learner.model.shares_prefixes
    assert torch.cosine_similarity(flat_gradient(learner), padded_gradient(plain, groups)[1], 0) > 0.95


def test_the_gradient_does_not_depend_on_compilation(configure, tiny):
    """The backend is one that needs no C++ compiler."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    with torch.compiler.set_stance(force_backend=backend):
        compare(configure(learner={"compile": True, "micro_batch_tokens": 100}), tiny)
    assert 2 <= len(graphs) <= 4  # A norm and a feed-forward block, whatever the layer and the tree's size.


@pytest.mark.parametrize(("architecture", "shares"), ARCHITECTURES)
def test_a_model_that_cannot_do_tree_attention_falls_back_with_a_notice(
    configure, tmp_path, caplog, architecture, shares
):
    learner, _ = compare(configure(), t.make_model(tmp_path / "model", architecture))
    assert learner.model.shares_prefixes == shares == ("cannot share prefixes" not in caplog.text)


def test_logits_are_computed_only_where_a_token_is_trained_and_a_chunk_at_a_time(configure, tiny, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 10 * t.VOCAB)
    learner = Learner(configure(), t.spec_of(tiny))
    group = make_group(0, [1, 0, 2, 3])
    rows = []
    kept = []
    monkeypatch.setattr(head, "linear", lambda states, *weights: rows.append(len(states)) or linear(states, *weights))
    segments = [segment for episode in group.trajectories for segment in episode.segments]
    (samples,) = learner.model.micro_batches([Sample(segment, 1.0) for segment in segments], 4096)
    tree = learner.model.tree(samples)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        learner.model.logprobs(tree, 1.0)
    contexts = {tuple(s.token_ids[:i]) for s in segments for i, trained in enumerate(s.loss_mask) if trained}
    assert max(rows) == 10
    assert sum(rows) == len(contexts) > 30
    assert sum(len(x) for x in kept if x.ndim == 2 and x.shape[1] == t.VOCAB and len(x) != 128) <= 10


def test_8192_tokens_take_far_less_memory_than_one_copy_of_their_logits(configure, tmp_path, monkeypatch):
    """A vocabulary of 151,936 and the chunks, both at a quarter of their size to save time."""
    monkeypatch.setattr(head, "CHUNK_LOGITS", head.CHUNK_LOGITS // 4)
    vocab = 151_936 // 4
    sizes = {"vocab_size": vocab, "hidden_size": 8, "head_dim": 4, "intermediate_size": 8, "num_hidden_layers": 1}
    folder = t.make_model(tmp_path / "model", LlamaConfig(**t.SIZES | sizes, tie_word_embeddings=True))
    learner = Learner(configure(learner={"micro_batch_tokens": 8192}), ModelSpec(folder))
    group = Group("t", 0, [chain([id] * 512, [-12.0] * 512) for id in range(16)])
    process = psutil.Process()
    before = peak = process.memory_info().rss
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(learner.backward, [group], [[1.0] * 16])
        while wait([running], 0.01).not_done:
            peak = max(peak, process.memory_info().rss)
    assert running.result()["trained_tokens"] == 8192
    assert peak - before < 8192 * vocab * 4 / 2
