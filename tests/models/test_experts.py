"""LoRA on fused experts, against PEFT's own forward pass over Transformers' loop of experts."""

import contextlib
import dataclasses

import peft
import pytest
import torch
from transformers import PhimoeConfig

from rlray.config import LoraConfig, SamplingConfig
from rlray.engines.verified import VerifiedEngine
from rlray.errors import UserError
from rlray.learner.learner import Learner
from rlray.learner.packing import fully_trained
from rlray.models import adapter, lora
from rlray.models.spec import ModelSpec, named_weights
from rlray.store.run_folder import RunFolder
from tests import tiny as t
from tests.engines.serving import ENGINE_KINDS_WITH_SLOW_VLLM, logprob_gap, probe_of, start_engine
from tests.exports import TOKENS, TOLERANCE, gap
from tests.families import load_reference, make_family
from tests.groups import advantages_of, make_group, padded_gradient

# Between them: matrices stored either way round, biases, a gate of the model's own, and shared experts.
IN_CI = ["gpt_oss", "deepseek_v3"]
OTHERS = ["qwen3_moe", "qwen3_next", "qwen3_5_moe", "mixtral", "glm4_moe", "granite4"]
MIXTURES = [*IN_CI, *(pytest.param(family, marks=pytest.mark.slow) for family in OTHERS)]


@pytest.fixture
def start(configure):
    """Makes a learner whose adapter moves every log-prob."""

    def make(folder, dtype=torch.float32, learner=(), **lora_settings):
        config = configure(lora={"rank": 3, "alpha": 6} | lora_settings, loss={"type": "grpo"}, learner=dict(learner))
        made = Learner(config, t.spec_of(folder, lora=config.lora, dtype=dtype))
        randomize(made)
        return made

    return make


@torch.no_grad()
def randomize(learner):
    for name, factor in adapter.factors(learner.model.module).items():
        if "lora_B" in name:
            factor.normal_(std=0.05)


def in_peft(learner, output):
    learner.stage_checkpoint().add_to_checkpoint(RunFolder(output).root)
    plain = load_reference(learner.model.spec.folder)
    plain.set_experts_implementation("eager")
    return peft.PeftModel.from_pretrained(plain, output / "adapter", is_trainable=True).eval()


def gradient_errors(learner, plain, groups):
    """The relative error of each factor's gradient."""
    padded_gradient(plain, groups)
    expected = {name.replace(".default", ""): p.grad for name, p in plain.named_parameters() if p.requires_grad}
    learner.backward(groups, advantages_of(groups, learner._config))
    found = learner.take_gradients()
    assert found.keys() == expected.keys()
    return {name: ((found[name].cpu() - exact).norm() / exact.norm()).item() for name, exact in expected.items()}


@pytest.mark.gpu
@pytest.mark.parametrize("family", MIXTURES)
def test_the_gradient_of_an_adapter_on_experts_is_pefts(start, tmp_path, family):
    learner = start(make_family(tmp_path / "model", family), learner={"activation_checkpointing": True})
    assert learner.model.shares_prefixes
    factors = adapter.factors(learner.model.module)
    assert {name: tuple(factor.shape) for name, factor in factors.items()} == learner.model.spec.shapes()

    plain = in_peft(learner, tmp_path / "saved")
    errors = gradient_errors(learner, plain, [make_group(0, [1, 0, 0.5, 0.2], plain)])
    assert any(".experts." in name for name in errors)
    assert max(errors.values()) < 1e-4


@pytest.mark.gpu
def test_in_bf16_the_gradient_of_an_adapter_on_experts_is_close(start, tmp_path):
    learner = start(make_family(tmp_path / "model", "gpt_oss"), torch.bfloat16, targets=["experts"])
    plain = in_peft(learner, tmp_path / "saved")
    assert max(gradient_errors(learner, plain, [make_group(0, [1, 0, 0.5, 0.2], plain)]).values()) < 0.3


@pytest.mark.gpu
def test_an_expert_that_no_token_chose_has_a_zero_gradient(start, tmp_path):
    learner = start(make_family(tmp_path / "model", "mixtral"), targets=["1.mlp.experts"])
    learner.model.logprobs(learner.model.tree([fully_trained([5, 6])]), 1.0).sum().backward()
    for name, gradient in learner.take_gradients().items():
        by_expert = gradient.unflatten(0, (4, 3)) if "lora_A" in name else gradient.unflatten(1, (3, 4)).movedim(2, 0)
        assert by_expert.flatten(1).any(1).sum() == 2  # One token is trained, and it chooses two of the four.


def test_adapted_experts_never_read_a_value_from_the_device(start, tmp_path):
    """The meta device holds no values, so whatever would make a GPU's host wait is an error there."""
    module = start(make_family(tmp_path / "model", "gpt_oss"), torch.bfloat16).model.module.to("meta")
    hidden = torch.empty(1, 9, 128, dtype=torch.bfloat16, device="meta")
    output, _ = module.model.layers[0].mlp(hidden)
    output.sum().backward()
    assert module.model.layers[0].mlp.experts.lora_A["default"].weight.grad.is_meta


def test_with_the_adapter_switched_off_the_experts_are_the_originals(start, tmp_path):
    folder = make_family(tmp_path / "model", "mixtral")
    learner = start(folder, targets=["experts"])
    plain = load_reference(folder)
    with adapter.switched_off(learner.model.module):
        assert gap(plain, learner.score(TOKENS)) < TOLERANCE
    assert gap(plain, learner.score(TOKENS)) > 100 * TOLERANCE


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("kind", ENGINE_KINDS_WITH_SLOW_VLLM)
async def test_each_version_of_an_adapter_on_experts_reaches_the_engine(start, tmp_path, kind, family):
    learner = start(make_family(tmp_path / "model", family), targets=["experts"])
    spec = learner.model.spec
    async with contextlib.aclosing(start_engine(kind, spec)) as engine:
        verified = VerifiedEngine(engine, spec.shapes())
        for version in (1, 2):
            randomize(learner)
            plain = in_peft(learner, tmp_path / str(version))
            await verified.update(list(learner.weights().buckets()), version, probe_of(plain, TOKENS))
            completion = await verified.generate(TOKENS, SamplingConfig(max_tokens=8), 0)
            assert logprob_gap({version: plain}, TOKENS, completion, 1.0) < 1e-3


def test_the_merge_does_not_depend_on_how_many_experts_it_takes_at_once(start, tmp_path, monkeypatch):
    learner = start(make_family(tmp_path / "model", "gpt_oss"))
    spec = learner.model.spec
    base = spec.base(torch.float32)
    factors = {name: factor.detach() for name, factor in adapter.factors(learner.model.module).items()}
    arguments = (named_weights(base).items(), factors, *lora.merge_settings(base, spec.lora), base.device)
    together = dict(lora.merge(*arguments))
    monkeypatch.setattr(lora, "_MERGED_AT_ONCE", 3 * 128 * 128)
    torch.testing.assert_close(dict(lora.merge(*arguments)), together)


def test_a_router_that_derives_from_a_linear_layer_is_not_adapted(start, tmp_path):
    folder = t.make_model(tmp_path / "model", PhimoeConfig(**t.SIZES, num_local_experts=4))
    learner = start(folder)
    assert not any("router" in name for name in learner.model.spec.shapes())
    assert gap(in_peft(learner, tmp_path / "saved"), learner.score(TOKENS)) < TOLERANCE


def test_experts_are_adapted_unless_the_settings_leave_them_out(tmp_path):
    spec = ModelSpec(make_family(tmp_path, "mixtral"))

    def adapts_experts(**settings):
        shapes = dataclasses.replace(spec, lora=LoraConfig(rank=2, **settings)).shapes()
        return any(".experts." in name for name in shapes)

    assert adapts_experts()
    assert not adapts_experts(experts=False)
    assert not adapts_experts(targets=["q_proj"])
    with pytest.raises(UserError, match=r"no layer 'gate_proj' .* only experts, k_proj"):
        adapts_experts(targets=["gate_proj"])
