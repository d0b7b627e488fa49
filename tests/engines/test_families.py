"""vLLM on each family of models, against plain Transformers."""

import contextlib
import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Ministral3Config

from benchmarks.families.engine import largest_gap, make_update, measure
from benchmarks.families.steps import shared_prompt_group
from rlray.config import LoraConfig
from rlray.engines.verified import VerifiedEngine
from rlray.errors import WeightsError
from rlray.learner.learner import Learner
from rlray.weights.buckets import Bucket
from tests import tiny as t
from tests.engines.serving import nudged, start_engine, update_with_fault
from tests.families import FAMILIES, load_reference, make_family
from tests.marks import needs_vllm
from tests.quantized import to_fp8, to_mxfp4

pytestmark = [needs_vllm, pytest.mark.gpu]

MAX_GAP = 1e-3
# This one is a wrapper, a hybrid and a mixture at once.
QUICK_FAMILY = "qwen3_5_moe"


def without(buckets, part_of_name):
    return [
        Bucket([each for each in bucket.entries if part_of_name not in each.name], bucket.data) for bucket in buckets
    ]


def test_the_command_prints_the_gap_after_an_update(tmp_path):
    command = [sys.executable, "-m", "benchmarks.families.engine", make_family(tmp_path, QUICK_FAMILY)]
    last_line = subprocess.check_output(command, text=True).splitlines()[-1]
    assert 0 < json.loads(last_line)["gap"] < MAX_GAP


@pytest.mark.slow
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != QUICK_FAMILY])
async def test_vllm_agrees_with_transformers_after_an_update(tmp_path, family):
    assert await measure(make_family(tmp_path, family)) < MAX_GAP


@pytest.mark.slow
@pytest.mark.parametrize(("family", "quantize"), [("gpt_oss", to_mxfp4), ("qwen3_moe", to_fp8)])
async def test_a_quantized_checkpoint_is_served_and_updated_as_a_plain_model(tmp_path, family, quantize):
    spec = t.spec_of(quantize(make_family(tmp_path / "plain", family), tmp_path / "quantized"))
    reference = load_reference(tmp_path / "plain")
    async with contextlib.aclosing(start_engine("vllm", spec)) as engine:
        with pytest.raises(WeightsError, match="started without weights"):
            await engine.score([5, 6])
        await engine.load_own_files()
        assert await largest_gap(engine, spec, reference, version=0) < MAX_GAP
        await VerifiedEngine(engine, spec.shapes()).update(make_update(spec, reference, seed=1), 1, None)
        assert await largest_gap(engine, spec, reference, version=1) < MAX_GAP


@pytest.mark.slow
async def test_ministral_scales_the_queries_of_late_tokens(tmp_path):
    rope = Ministral3Config().rope_parameters | {"original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.1}
    rope["max_position_embeddings"] = t.CONTEXT
    assert await measure(t.make_model(tmp_path, Ministral3Config(**t.SIZES, rope_parameters=rope))) < MAX_GAP


@pytest.mark.slow
async def test_a_tied_head_is_updated_when_the_files_hold_a_copy_of_it(tmp_path):
    path = make_family(tmp_path, "qwen3") / "model.safetensors"
    tensors = load_file(path)
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, path)
    assert await measure(tmp_path) < MAX_GAP


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "vllm_layers"),
    [
        ("gpt_oss", {"0.self_attn.sinks": "0.attn", "1.mlp.experts.down_proj_bias": "1.mlp.experts.routed_experts"}),
        ("glm4_moe", {"e_score_correction_bias": "1.mlp.gate", "1.mlp.experts.down": "1.mlp.experts.routed_experts"}),
        ("qwen3_5", {"dt_bias": "0.linear_attn", "in_proj_z": "0.linear_attn.in_proj_qkvz"}),
    ],
)
async def test_in_bf16_an_update_lands_and_a_missed_tensor_is_caught(tmp_path, family, vllm_layers):
    spec = t.spec_of(make_family(tmp_path, family), dtype=torch.bfloat16)
    reference = load_reference(tmp_path)
    weights = make_update(spec, reference, seed=1)
    async with contextlib.aclosing(start_engine("vllm", spec)) as engine:
        for name, layer in vllm_layers.items():
            with pytest.raises(WeightsError, match=f"did not load .*such as model.layers.{layer[0]}"):
                await engine.load(without(weights, name), 1)
            verified = VerifiedEngine(engine, spec.shapes())
            await verified.update(weights, 1, None)
            with pytest.raises(WeightsError, match="does not hold weight version"):
                await update_with_fault(verified, nudged(weights, name), name, f"model.layers.{layer}")

        await VerifiedEngine(engine, spec.shapes()).update(weights, 1, None)
        token_ids = list(range(3, 100))
        gaps = torch.tensor(await engine.score(token_ids)) - torch.tensor(t.plain_logprobs(reference, token_ids)[1:])
        assert gaps.abs().median() < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gpt_oss"])
async def test_an_adapter_lands_as_the_learner_computes_it(configure, tmp_path, family):
    lora = LoraConfig(rank=4, alpha=8)
    spec = t.spec_of(make_family(tmp_path / "model", family), lora=lora)
    learner = Learner(configure(lora=lora.model_dump(), loss={"type": "grpo"}, train={"lr": 0.01}), spec)
    token_ids = list(range(3, 100))
    before = learner.score(token_ids)
    learner.step([shared_prompt_group()], [[1.0, -1.0] * 4], 1)
    async with contextlib.aclosing(start_engine("vllm", spec)) as engine:
        await VerifiedEngine(engine, spec.shapes()).update(list(learner.weights().buckets()), 1, None)
        scores = await engine.score(token_ids)
    assert scores == pytest.approx(learner.score(token_ids), abs=MAX_GAP)
    assert scores != pytest.approx(before, abs=0.05)
