"""The packed learner against a plain padded implementation that shares none of its code."""

import functools
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from rlray.data.trajectory import Group
from rlray.learner import attention as tree_attention
from rlray.learner import head
from rlray.learner.learner import Learner
from rlray.learner.packing import Sample, fully_trained
from rlray.models.head import Head
from rlray.models.spec import ModelSpec
from tests import tiny as t
from tests.architectures import ALIBI, FALLBACKS
from tests.groups import advantages_of, chain, flat_gradient, make_group, padded_gradient
from tests.presets import REWARD_PRESETS

pytestmark = pytest.mark.gpu
REWARDS = [[1, 0, 0.5, 0.2, 1, 0], [0.3, 0.3, 0.3], [0, None, 1, 0.25, 0.5, 0.1], [2, 0]]


@pytest.fixture
def configure(configure):
    """The loss of `padded_gradient`, unless a test names another."""
    return lambda **changes: configure(**{"loss": {"type": "grpo"}} | changes)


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


@pytest.mark.parametrize("name", REWARD_PRESETS)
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
    monkeypatch.setattr(tree_attention, "MIN_BLOCK", block)
    monkeypatch.setattr(tree_attention, "MAX_BLOCK", block)
    monkeypatch.setattr(head, "CHUNK_LOGITS", block * t.VOCAB)
    compare(configure(), tiny, prompt=200)


@pytest.mark.parametrize("option", [None, "activation_checkpointing", pytest.param("compile", marks=pytest.mark.slow)])
def test_the_bf16_gradient_is_close(configure, tiny, option):
    """`compile` generates real kernels here, which on a CPU takes a C++ compiler."""
    plain = t.load_plain(tiny)
    config = configure(learner={option: True} if option else {})
    groups = [make_group(id, rewards, plain) for id, rewards in enumerate(REWARDS)]
    learner = Learner(config, t.spec_of(tiny, dtype=torch.bfloat16))
    learner.backward(groups, advantages_of(groups, config))
    assert learner.model.shares_prefixes
    assert torch.cosine_similarity(flat_gradient(learner), padded_gradient(plain, groups)[1], 0) > 0.95


@pytest.mark.parametrize(("budget", "runs_of_a_layer"), [(100_000, 1), (1, 2)])
def test_checkpointing_of_long_passes_recomputes_only_those(configure, tiny, budget, runs_of_a_layer):
    config = configure(learner={"activation_checkpointing": "long", "micro_batch_tokens": budget})
    learner, _ = compare(config, tiny)
    runs = []
    learner.model.module.model.layers[0].input_layernorm.register_forward_hook(lambda *_: runs.append(1))
    learner.backward([Group("t", 0, [chain([3, 4], [-1.0, -1.0])])], [[1.0]])
    assert len(runs) == runs_of_a_layer


def test_the_gradient_does_not_depend_on_compilation(configure, tiny):
    """The backend is one that needs no C++ compiler."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    with torch.compiler.set_stance(force_backend=backend):
        compare(configure(learner={"compile": True, "micro_batch_tokens": 100}), tiny)
    assert 2 <= len(graphs) <= 4  # A norm and a feed-forward block, whatever the layer and the tree's size.


@pytest.mark.parametrize("architecture", FALLBACKS)
def test_a_model_that_cannot_run_a_tree_falls_back_to_padded_rows_with_a_notice(
    configure, tmp_path, caplog, architecture
):
    learner, _ = compare(configure(), t.make_model(tmp_path / "model", architecture))
    assert not learner.model.shares_prefixes
    assert "cannot share prefixes" in caplog.text
    samples = [fully_trained(list(range(length))) for length in (40, 33, 31, 10)]
    assert [len(batch) for batch in learner.model.micro_batches(samples, 4096, 0)] == [3, 1]
    assert [len(batch) for batch in learner.model.micro_batches(samples, 80, 0)] == [2, 1, 1]


def test_a_model_with_a_head_of_its_own_runs_each_sample_alone(configure, tiny, monkeypatch, caplog):
    forward = LlamaForCausalLM.forward

    @functools.wraps(forward)
    def with_a_banned_token(self, *args, **options):
        output = forward(self, *args, **options)
        output.logits = output.logits - 9 * (torch.arange(t.VOCAB, device=self.device) == 5)
        return output

    monkeypatch.setattr(LlamaForCausalLM, "forward", with_a_banned_token)
    learner, _ = compare(configure(), tiny)
    assert "not those of a linear head" in caplog.text
    assert len(learner.model.micro_batches([fully_trained([5, 6, 7])] * 2, 4096, 0)) == 2


@pytest.mark.parametrize("architecture", [None, ALIBI], ids=["tree", "padded rows"])
def test_logits_are_computed_only_where_a_token_is_trained_and_a_chunk_at_a_time(
    configure, tmp_path, monkeypatch, architecture
):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 10 * t.VOCAB)
    learner = Learner(configure(), t.spec_of(t.make_model(tmp_path / "model", architecture)))
    group = make_group(0, [1, 0, 2, 3])
    rows = []
    kept = []
    logits_with = Head.logits_with

    def counted(self, states, *weights):
        rows.append(len(states))
        return logits_with(self, states, *weights)

    monkeypatch.setattr(Head, "logits_with", counted)
    segments = [segment for episode in group.trajectories for segment in episode.segments]
    tree = learner.model.tree(sorted((Sample(segment, 1.0) for segment in segments), key=lambda s: list(s.inputs)))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        learner.model.logprobs(tree, 1.0)
    contexts = {tuple(s.token_ids[:i]) for s in segments for i, trained in enumerate(s.loss_mask) if trained}
    assert max(rows) == 10
    assert sum(rows) == (len(tree.trained) if architecture else len(contexts)) > 30
    assert sum(len(x) for x in kept if x.ndim == 2 and x.shape[1] == t.VOCAB and len(x) not in (64, 128)) <= 10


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
