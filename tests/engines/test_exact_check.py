"""An engine that misses the smallest update, or a part of it, is caught. Faults are injected into real engines."""

import contextlib
import copy

import pytest
import torch
from transformers import Qwen3MoeConfig

from rlray.config import LoraConfig, SamplingConfig
from rlray.engines.verified import VerifiedEngine
from rlray.errors import WeightsError
from rlray.weights.buckets import Bucket
from rlray.weights.checksums import checksums
from tests import tiny as t
from tests.adapters import adapted, adapter_buckets
from tests.engines.serving import ENGINE_KINDS, ENGINE_KINDS_WITH_SLOW_VLLM, nudged, start_engine, update_with_fault
from tests.engines.test_architectures import EXPERTS
from tests.marks import needs_vllm

pytestmark = pytest.mark.gpu

# One layer is dense and one has experts. The head is tied, and the attention has biases.
# vLLM's CPU build pads the experts, whose size is no multiple of 32.
PADDED_EXPERTS = EXPERTS | {"moe_intermediate_size": 104}
ARCHITECTURE = Qwen3MoeConfig(
    **t.SIZES, **PADDED_EXPERTS, mlp_only_layers=[0], tie_word_embeddings=True, attention_bias=True
)
# For each kind of tensor: a part of its name in an update, and its layer in vLLM.
TENSORS = {
    "embedding": ("embed_tokens", "model.embed_tokens"),
    "norm": ("0.input_layernorm", "model.layers.0.input_layernorm"),
    "part of a fused matrix": ("0.self_attn.k_proj.weight", "model.layers.0.self_attn.qkv_proj"),
    "bias": ("0.self_attn.v_proj.bias", "model.layers.0.self_attn.qkv_proj"),
    "matrix": ("0.mlp.down_proj", "model.layers.0.mlp.down_proj"),
    "router": ("1.mlp.gate.weight", "model.layers.1.mlp.gate"),
    "experts": ("1.mlp.experts", "model.layers.1.mlp.experts.routed_experts"),
}
NOT_HELD = "does not hold weight version"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return t.make_model(tmp_path_factory.mktemp("mixture"), ARCHITECTURE)


@pytest.fixture(scope="module")
def weights(folder):
    return t.buckets_of(t.perturbed(folder, 1), torch.bfloat16)


@pytest.fixture(scope="module", params=ENGINE_KINDS)
async def engine(request, folder):
    async with contextlib.aclosing(start_engine(request.param, t.spec_of(folder, dtype=torch.bfloat16))) as engine:
        yield engine


@pytest.fixture
async def verified(engine, folder, weights):
    """The shared engine, serving `weights`."""
    verified = VerifiedEngine(engine, t.spec_of(folder).shapes())
    await verified.update(weights, 1, None, checksums(weights))
    return verified


async def test_the_smallest_updates_are_accepted(verified, weights):
    for version, (name, _) in enumerate(TENSORS.values(), 2):
        weights = nudged(weights, name)
        await verified.update(weights, version, None, checksums(weights))
    completion = await verified.generate([5], SamplingConfig(max_tokens=1), 0)
    assert completion.versions.tolist() == [version]


async def test_an_engine_that_skips_an_update_serves_nothing(verified, weights, monkeypatch):
    async def skip(*arguments):
        pass

    monkeypatch.setattr(verified.engine, "load", skip)
    with pytest.raises(WeightsError, match=NOT_HELD):
        await verified.update(nudged(weights, "o_proj.weight"), 2, None)
    with pytest.raises(WeightsError, match=NOT_HELD):
        await verified.generate([5], SamplingConfig(max_tokens=1), 0)


@pytest.mark.parametrize("tensor", TENSORS)
async def test_one_tensor_that_keeps_its_old_values_is_caught(verified, weights, tensor):
    name, vllm_layer = TENSORS[tensor]
    with pytest.raises(WeightsError, match=NOT_HELD):
        await update_with_fault(verified, nudged(weights, name), name, vllm_layer)


async def test_a_load_that_reads_one_old_tensor_is_caught(verified, weights, monkeypatch):
    all_but_one = nudged(weights, "q_proj")
    load = verified.engine.load
    monkeypatch.setattr(verified.engine, "load", lambda _, *arguments: load(all_but_one, *arguments))
    with pytest.raises(WeightsError, match=r"model.layers.1.self_attn.k_proj.weight differs .*\(1 in all"):
        await verified.update(nudged(all_but_one, "1.self_attn.k_proj.weight"), 2, None)


async def test_weights_that_were_damaged_on_the_way_are_refused_before_any_request_is_held(verified, weights):
    held_seconds = verified.held_seconds
    with pytest.raises(WeightsError, match=r"arrived damaged: model.norm.weight differs .*\(1 in all"):
        await verified.update(nudged(weights, "model.norm"), 2, None, checksums(weights))
    assert verified.held_seconds == held_seconds


@pytest.mark.parametrize(
    ("omitted", "reported"),
    [
        ("model.norm", "model.norm"),
        ("0.self_attn.k_proj.weight", "0.self_attn"),
        ("1.self_attn.v_proj.bias", "1.self_attn"),
    ],
)
async def test_a_parameter_that_is_not_loaded_in_full_is_an_error(engine, weights, omitted, reported):
    incomplete = [
        Bucket([each for each in bucket.entries if omitted not in each.name], bucket.data) for bucket in weights
    ]
    with pytest.raises(WeightsError, match=f"such as .*{reported}"):
        await engine.load(incomplete, 2)


@pytest.mark.parametrize("kind", ENGINE_KINDS_WITH_SLOW_VLLM)
async def test_a_missed_adapter_and_a_missed_merge_are_caught(kind, tiny):
    lora = LoraConfig(rank=4, alpha=8)
    spec = t.spec_of(tiny, lora=lora, dtype=torch.bfloat16)
    first = adapter_buckets(adapted(tiny, lora, seed=1), torch.bfloat16)
    second = nudged(first, "0.mlp.down_proj.lora_B")
    async with contextlib.aclosing(start_engine(kind, spec)) as engine:
        verified = VerifiedEngine(engine, spec.shapes())
        await verified.update(first, 1, None)
        (missed,) = await engine.differing_tensors(second, checksums(second))
        assert "0.mlp.down_proj.lora_B" in missed
        with pytest.raises(WeightsError, match=f"{NOT_HELD} .*0.mlp.down_proj.weight"):
            await update_with_fault(verified, second, "0.mlp.down_proj", "model.layers.0.mlp.down_proj")


@needs_vllm
@pytest.mark.slow
@pytest.mark.parametrize("parallelism", ["tensor_parallel_size", "pipeline_parallel_size"])
async def test_workers_that_each_hold_a_part_of_the_model_verify_it_together(tmp_path, parallelism):
    if t.DEVICE == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    architecture = copy.deepcopy(ARCHITECTURE)
    architecture.moe_intermediate_size = 128
    architecture.mlp_only_layers = []  # vLLM wants experts in every stage of a pipeline.
    spec = t.spec_of(t.make_model(tmp_path, architecture), dtype=torch.bfloat16)
    weights = t.buckets_of(t.perturbed(tmp_path, 1), torch.bfloat16)
    engine = start_engine("vllm", spec, **{parallelism: 2})
    async with contextlib.aclosing(engine):
        verified = VerifiedEngine(engine, spec.shapes())
        await verified.update(weights, 1, None)
        for name in ("embed_tokens", "0.self_attn.k_proj", "0.mlp.experts", "1.self_attn.o_proj", "1.mlp.gate"):
            weights = nudged(weights, name)
            assert await engine.differing_tensors(weights, checksums(weights))
            await verified.update(weights, 2, None)
        with pytest.raises(WeightsError, match=NOT_HELD):
            await update_with_fault(verified, nudged(weights, "model.norm"), "model.norm", "model.norm")
