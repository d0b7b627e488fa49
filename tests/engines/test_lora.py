"""Engines that are given LoRA adapters, checked against PEFT's unmerged forward pass."""

import asyncio
import contextlib

import pytest
import torch
from transformers import GPT2Config

from rlray.config import LoraConfig, SamplingConfig
from rlray.engines.verified import VerifiedEngine
from rlray.errors import UserError, WeightsError
from rlray.models.lora import factor_names, merge
from tests import tiny as t
from tests.adapters import adapted, adapter_buckets
from tests.engines.serving import ENGINE_KINDS, logprob_gap, probe_of, start_engine
from tests.engines.test_architectures import FAMILIES

LORA = LoraConfig(rank=4, alpha=8)
PROMPT = list(range(3, 43))
# Its layers store their weights transposed.
GPT2 = GPT2Config(
    n_layer=2, n_head=2, n_embd=64, vocab_size=t.VOCAB, initializer_range=0.1, bos_token_id=t.START, eos_token_id=t.END
)


@contextlib.asynccontextmanager
async def serving(folder, lora=LORA, kind="transformers", **options):
    spec = t.spec_of(folder, lora=lora, **options)
    async with contextlib.aclosing(start_engine(kind, spec)) as engine:
        yield VerifiedEngine(engine, spec.shapes())


async def load_adapter(verified, model, version):
    await verified.update(adapter_buckets(model), version, probe_of(model, PROMPT))


@pytest.mark.parametrize("kind", ENGINE_KINDS)
async def test_each_adapter_replaces_the_previous_one(tmp_path, kind):
    # A mixture of experts, so that this start of vLLM also tests that an update packs the experts again.
    folder = t.make_model(tmp_path, FAMILIES["qwen3_moe"])
    lora = LORA.model_copy(update={"targets": ["q_proj", "v_proj", "o_proj", "experts"]})
    models = {version: adapted(folder, lora, seed=version) for version in (1, 2)}
    async with serving(folder, lora, kind) as verified:
        for version, model in models.items():
            await load_adapter(verified, model, version)
            completion = await verified.generate(PROMPT, SamplingConfig(max_tokens=8), 0)
            assert set(completion.versions.tolist()) == {version}
            assert logprob_gap(models, PROMPT, completion, 1.0) < 1e-3


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        pytest.param(None, {}, id="all layers"),
        pytest.param(None, {"targets": ["q_proj", "1.mlp.up_proj"]}, id="some layers"),
        pytest.param(GPT2, {}, id="transposed layers"),
        pytest.param(None, {"quantize": "nf4"}, id="nf4"),
    ],
)
async def test_adapters_loaded_in_mid_generation_give_pefts_logprobs(tiny, tmp_path, architecture, settings):
    lora = LORA.model_copy(update=settings)
    folder = tiny if architecture is None else t.make_model(tmp_path, architecture)
    models = {version: adapted(folder, lora, seed=version) for version in (1, 2, 3)}
    async with serving(folder, lora) as verified:
        await load_adapter(verified, models[1], 1)
        sampling = SamplingConfig(max_tokens=30)
        requests = asyncio.gather(*(verified.generate(PROMPT, sampling, seed) for seed in range(4)))
        for version in (2, 3):
            await verified.generate([5], SamplingConfig(max_tokens=2), 0)  # Lets the other requests decode for a while.
            await load_adapter(verified, models[version], version)
        completions = await requests

    versions = set()
    for completion in completions:
        versions.update(completion.versions.tolist())
        assert logprob_gap(models, PROMPT, completion, 1.0) < 1e-3
    assert versions == {1, 2, 3}


async def test_in_bf16_an_adapter_gives_the_same_bits_after_many_other_updates(tiny):
    first = adapter_buckets(adapted(tiny, LORA, seed=1), torch.bfloat16)
    other = adapter_buckets(adapted(tiny, LORA, seed=2), torch.bfloat16)
    scores = []
    async with serving(tiny, dtype=torch.bfloat16) as verified:
        for version, buckets in enumerate([first, other] * 10 + [first], 1):
            await verified.update(buckets, version, probe=None)
            scores.append(await verified.engine.score(PROMPT[:8]))
    assert scores[-1] == scores[0]
    assert scores[1] != scores[0]


@pytest.mark.parametrize("change", [0, 2**-11, -(2**-11)])
def test_a_change_below_the_resolution_of_bf16_survives_the_merge_on_average(change):
    base = torch.tensor([1.5, -1.5], dtype=torch.bfloat16).repeat(300, 150)  # Here bf16 moves in steps of 2**-7.
    a_name, b_name = factor_names("layer")
    adapter = {a_name: torch.ones(1, 300), b_name: torch.full((300, 1), change)}
    merged = dict(merge([("layer.weight", base)], adapter, scale=1.0, transposed=[], device=base.device))
    difference = merged["layer.weight"].float() - base.float()
    assert difference.mean().item() == pytest.approx(change, rel=0.05)
    assert difference.abs().max().item() == (2**-7 if change else 0)


async def test_an_adapter_that_is_not_the_learners_is_refused(tiny):
    learners = adapted(tiny, LORA, seed=1)
    buckets_by_fault = {
        "missing": adapter_buckets(learners)[1:],
        "unknown": t.buckets_of(t.load_plain(tiny)),
        "misshapen": adapter_buckets(adapted(tiny, LoraConfig(rank=2), seed=1)),
        "does not score": adapter_buckets(adapted(tiny, LORA, seed=2)),
    }
    async with serving(tiny) as verified:
        for fault, buckets in buckets_by_fault.items():
            with pytest.raises(WeightsError, match=fault):
                await verified.update(buckets, 1, probe_of(learners, PROMPT))


@pytest.mark.parametrize("target", ["query", "proj", "lm_head", "embed_tokens"])
def test_a_target_that_names_no_adaptable_layer_is_the_users_error(tiny, target):
    spec = t.spec_of(tiny, lora=LoraConfig(rank=4, targets=["q_proj", target]))
    with pytest.raises(UserError, match=f"lora.targets: .* '{target}' .* down_proj, gate_proj"):
        spec.shapes()
