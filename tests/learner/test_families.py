"""The learner on each family of models, against plain Transformers."""

import dataclasses

import pytest
import torch
import transformers
from transformers.integrations import moe

from benchmarks.families.steps import shared_prompt_group
from rlray.learner import attention, recurrence
from rlray.learner.learner import Learner
from rlray.learner.packing import Sample, fully_trained
from rlray.models import forward
from rlray.models.forward import sharing_obstacle
from tests import tiny as t
from tests.architectures import MAMBA_1
from tests.families import FAMILIES, ROPE_SWITCH, branching_groups, gradient_error, load_reference, make_family
from tests.groups import make_group

pytestmark = pytest.mark.gpu


@pytest.fixture
def configure(configure):
    return lambda **changes: configure(**{"loss": {"type": "grpo"}} | changes)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tree_gives_the_gradient_of_plain_transformers(configure, tmp_path, family):
    folder = make_family(tmp_path / "model", family)
    spec = t.spec_of(folder)
    learner = Learner(configure(), spec)
    assert learner.model.shares_prefixes
    assert sharing_obstacle(spec.skeleton(torch.float32)) is None
    assert gradient_error(learner, folder, branching_groups(folder)) < 1e-5
    assert learner.backward([shared_prompt_group()], [[1.0] * 8])["computed_tokens"] == 256 + 8 * 15


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2", "gpt_oss", "gemma2"])
def test_the_gradient_does_not_depend_on_cuts_blocks_or_checkpointing(configure, tmp_path, monkeypatch, family):
    monkeypatch.setattr(recurrence, "MIN_SHARED_TOKENS", 2)
    monkeypatch.setattr(attention, "MAX_BLOCK", 7)
    folder = make_family(tmp_path / "model", family)
    learner = Learner(configure(learner={"activation_checkpointing": True}), t.spec_of(folder))
    assert learner.model.shares_prefixes
    assert gradient_error(learner, folder, branching_groups(folder)) < 1e-5


@pytest.mark.parametrize("family", ["qwen3_5", "gpt_oss", "gemma4", "granite4", "deepseek_v3"])
def test_the_bf16_gradient_is_close(configure, tmp_path, family):
    folder = make_family(tmp_path / "model", family)
    learner = Learner(configure(), t.spec_of(folder, dtype=torch.bfloat16))
    assert learner.model.shares_prefixes
    assert gradient_error(learner, folder, branching_groups(folder)) < 0.3


MAMBA_2 = {"mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 16}
NEMOTRON = {
    "layers_block_type": ["linear_attention", "full_attention", "mlp"],
    "mamba_num_heads": 4,
    "n_groups": 1,
    "ssm_state_size": 16,
    "chunk_size": 16,
}
SHARED_BLOCK = {"layers_block_type": ["linear_attention", "hybrid"], "mamba_d_state": 16, "chunk_size": 16}
WITHOUT_HEAD_SIZE = {key: value for key, value in t.SIZES.items() if key != "head_dim"}


@pytest.mark.parametrize(
    "config",
    [
        transformers.NemotronHConfig(**t.SIZES | NEMOTRON | {"num_hidden_layers": 3}),
        transformers.FalconH1Config(**t.SIZES | MAMBA_2, mamba_d_ssm=256),
        transformers.BambaConfig(**t.SIZES | MAMBA_2, attn_layer_indices=[1]),
        transformers.LlamaConfig(**t.SIZES, sliding_window=t.CONTEXT),
    ],
    ids=["nemotron_h", "falcon_h1", "bamba", "a-window-as-long-as-the-context"],
)
def test_models_beyond_the_table_share_prefixes_too(configure, tmp_path, config):
    folder = t.make_model(tmp_path / "model", config)
    learner = Learner(configure(), t.spec_of(folder))
    assert learner.model.shares_prefixes
    assert gradient_error(learner, folder, branching_groups(folder)) < 1e-5


@pytest.mark.parametrize(
    "config",
    [
        MAMBA_1,
        transformers.MambaConfig(vocab_size=t.VOCAB, hidden_size=64, num_hidden_layers=2),
        transformers.RecurrentGemmaConfig(**t.SIZES, block_types=["recurrent", "attention"]),
        transformers.Zamba2Config(**WITHOUT_HEAD_SIZE | SHARED_BLOCK),
    ],
    ids=lambda config: config.model_type,
)
def test_a_recurrent_layer_that_a_tree_would_break_is_found_whatever_the_tolerance(
    configure, tmp_path, monkeypatch, config
):
    monkeypatch.setattr(forward, "FP32_TOLERANCE", torch.inf)
    learner = Learner(configure(), t.spec_of(t.make_model(tmp_path / "model", config)))
    assert not learner.model.shares_prefixes


def test_a_lone_rank_computes_experts_in_bf16(configure, tmp_path, monkeypatch):
    dtypes = set()
    grouped_mm = moe._grouped_mm
    monkeypatch.setattr(moe, "_grouped_mm", lambda *args, **kw: dtypes.add(args[1].dtype) or grouped_mm(*args, **kw))
    spec = t.spec_of(make_family(tmp_path / "model", "mixtral"), dtype=torch.bfloat16)
    learner = Learner(configure(learner={"activation_checkpointing": True}), spec)
    assert gradient_error(learner, spec.folder, branching_groups(spec.folder)) < 0.3
    dtypes.clear()
    learner.backward([shared_prompt_group()], [[1.0] * 8])
    assert dtypes == {torch.bfloat16}


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "gemma2", "olmo3", "gpt_oss"])
def test_a_pass_never_reads_a_value_from_the_device(configure, tmp_path, family):
    """The meta device holds no values, so whatever would make a GPU's host wait is an error there."""
    config = configure(loss={"type": "gspo", "entropy": 0.1})
    learner = Learner(config, t.spec_of(make_family(tmp_path / "model", family)))
    learner.model.module.to("meta", torch.bfloat16)
    learner.model.module.get_input_embeddings().sparse = False  # That is only for a CPU.
    learner.model.spec = dataclasses.replace(learner.model.spec, dtype=torch.bfloat16)
    segments = [segment for episode in make_group(0, [1, 0, 2], prompt=70).trajectories for segment in episode.segments]
    (samples,) = learner.model.micro_batches([Sample(segment, 1.0) for segment in segments], 4096, 0)
    sums = learner._backward_tree(learner.model.tree(samples), is_padding=False)
    assert sums["loss"].is_meta
    assert learner.model.module.get_output_embeddings().weight.grad.is_meta


@pytest.mark.parametrize("max_context", [None, t.CONTEXT])
def test_longrope_caps_the_context_so_that_no_sequence_moves_its_neighbours(configure, tmp_path, caplog, max_context):
    folder = make_family(tmp_path / "model", "phi4_mini")
    spec = t.spec_of(folder, max_context=max_context)
    assert spec.context == ROPE_SWITCH
    assert f"capped at {ROPE_SWITCH} tokens" in caplog.text

    short = list(range(10, 60))
    longest = [100 + index % 90 for index in range(spec.context)]
    model = Learner(configure(), spec).model
    logprobs = model.logprobs(model.tree([fully_trained(short), fully_trained(longest)]), 1.0).tolist()
    plain = load_reference(folder)
    expected = t.plain_logprobs(plain, short)[1:] + t.plain_logprobs(plain, longest)[1:]
    assert logprobs == pytest.approx(expected, abs=1e-4)
