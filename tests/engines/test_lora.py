"""Engines that are given adapters, against PEFT's unmerged forward pass."""

import asyncio
import contextlib

import pytest
import torch
from transformers import GPT2Config

from rlray.config import BatchingConfig, LoraConfig, SamplingConfig
from rlray.engines.transformers import TransformersEngine
from rlray.engines.verified import VerifiedEngine
from rlray.errors import UserError, WeightsError
from rlray.models.lora import factor_names, merge
from rlray.weights.update import Probe
from tests import tiny as t
from tests.adapters import adapted, adapter_buckets

LORA = LoraConfig(rank=4, alpha=8)
PROMPT = list(range(3, 43))


def probe_of(model):
    return Probe(PROMPT, t.plain_logprobs(model, PROMPT)[1:], 1e-3)


@contextlib.asynccontextmanager
async def serving(folder, lora=LORA, **options):
    spec = t.spec_of(folder, lora=lora, **options)
    async with contextlib.aclosing(TransformersEngine(spec, BatchingConfig())) as engine:
        yield VerifiedEngine(engine, spec.shapes())


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("case", ["all layers", "some layers", "transposed layers", "nf4"])
async def test_each_adapter_gives_pefts_logprobs_also_in_mid_generation(tiny, tmp_path, case):
    changes = {"some layers": {"targets": ["q_proj", "1.mlp.up_proj"]}, "nf4": {"quantize": "nf4"}}
    lora, folder = LORA.model_copy(update=changes.get(case)), tiny
    if case == "transposed layers":
        sizes = {"n_layer": 2, "n_head": 2, "n_embd": 64, "vocab_size": t.VOCAB, "initializer_range": 0.1}
        folder = t.make_model(tmp_path, GPT2Config(**sizes, bos_token_id=t.START, eos_token_id=t.END))
    models = {version: adapted(folder, lora, version) for version in (1, 2, 3)}
    async with serving(folder, lora) as proven:
        await proven.update(adapter_buckets(models[1]), 1, probe_of(models[1]))
        requests = asyncio.gather(*(proven.generate(PROMPT, SamplingConfig(max_tokens=30), seed) for seed in range(4)))
        for version in (2, 3):
            await proven.generate([5], SamplingConfig(max_tokens=2), 0)
            await proven.update(adapter_buckets(models[version]), version, probe_of(models[version]))
        replies = await requests
    assert {version for reply in replies for version in reply.versions} == {1, 2, 3}
    assert max(t.worst_gap(models, PROMPT + r.token_ids.tolist(), r.logprobs, r.versions, 1.0) for r in replies) < 1e-3


async def test_in_bf16_an_adapter_gives_the_same_bits_after_many_others(tiny):
    first, other = (adapter_buckets(adapted(tiny, LORA, seed), torch.bfloat16) for seed in (1, 2))
    async with serving(tiny, dtype=torch.bfloat16) as proven:
        scores = []
        for version, buckets in enumerate([first, other] * 10 + [first], 1):
            await proven.update(buckets, version, None)
            scores.append(await proven.engine.score(PROMPT[:8]))
    assert scores[0] == scores[-1] != scores[1]


@pytest.mark.parametrize("change", [0, 2**-11, -(2**-11)])
def test_a_change_below_the_resolution_of_bf16_survives_the_merge_on_average(change):
    base = torch.tensor([1.5, -1.5], dtype=torch.bfloat16).repeat(300, 150)  # Here bf16 moves in steps of 2**-7.
    adapter = dict(zip(factor_names("layer"), (torch.ones(1, 300), torch.full((300, 1), change)), strict=True))
    ((_, merged),) = merge([("layer.weight", base)], adapter, 1.0, [], base.device)
    moved = merged.float() - base.float()
    assert moved.mean().item() == pytest.approx(change, rel=0.05)
    assert moved.abs().max().item() == (2**-7 if change else 0)


async def test_an_adapter_that_is_not_the_learners_is_refused(tiny):
    right = adapted(tiny, LORA, 1)
    wrong = {
        "missing": adapter_buckets(right)[1:],
        "unknown": t.buckets_of(t.load_plain(tiny)),
        "misshapen": adapter_buckets(adapted(tiny, LoraConfig(rank=2), 1)),
        "does not score": adapter_buckets(adapted(tiny, LORA, 2)),
    }
    async with serving(tiny) as proven:
        for fault, buckets in wrong.items():
            with pytest.raises(WeightsError, match=fault):
                await proven.update(buckets, 1, probe_of(right))


@pytest.mark.parametrize("target", ["query", "proj", "lm_head", "embed_tokens"])
def test_a_target_that_is_no_linear_layer_of_the_body_is_the_users_error(tiny, target):
    with pytest.raises(UserError, match=f"lora.targets: .* '{target}' .* down_proj, gate_proj"):
        t.spec_of(tiny, lora=LoraConfig(rank=4, targets=["q_proj", target])).shapes()
