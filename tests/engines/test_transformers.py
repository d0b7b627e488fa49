import asyncio

import pytest
import torch

from rlray.config import BatchingConfig, SamplingConfig
from rlray.engines.transformers import TransformersEngine
from rlray.errors import TaskError
from tests import tiny as t
from tests.architectures import ARCHITECTURES

pytestmark = pytest.mark.gpu
PROMPT = list(range(10, 60))
ONE, FEW = SamplingConfig(max_tokens=1), SamplingConfig(temperature=0.7, max_tokens=8)


def start(folder, **batching):
    """An engine, and the token ids of each of its forward passes."""
    engine, passes = TransformersEngine(t.spec_of(folder), BatchingConfig(**batching)), []
    engine._model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: passes.append(ids[0][0].tolist()))
    return engine, passes


async def test_a_shared_prompt_is_prefilled_once_and_nothing_is_padded(tiny):
    engine, passes = start(tiny)
    await asyncio.gather(*(engine.generate(PROMPT, ONE, seed) for seed in range(8)))
    assert passes == [PROMPT + PROMPT[-1:] * 7]


async def test_a_later_turn_computes_only_its_new_tokens(tiny):
    engine, passes = start(tiny)
    reply = (await engine.generate(PROMPT, FEW, 0)).token_ids.tolist()
    await engine.generate(PROMPT + reply + [7, 8], ONE, 0)
    assert passes[-1] == [reply[-1], 7, 8]


async def test_batches_keep_to_the_maximum_and_serve_in_order_of_arrival(tiny):
    engine, passes = start(tiny, max_size=3)
    await asyncio.gather(*(engine.generate([token], ONE, 0) for token in range(10, 18)))
    assert passes == [[10, 11, 12], [13, 14, 15], [16, 17]]


async def test_an_idle_engine_waits_for_the_minimum_batch(tiny):
    engine, passes = start(tiny, min_size=2, max_wait=600)
    first = asyncio.create_task(engine.generate([10], ONE, 0))
    await asyncio.sleep(0.2)
    await asyncio.gather(first, engine.generate([11], ONE, 0))
    assert passes == [[10, 11]]


@pytest.mark.parametrize("batching", [{"max_wait": 600}, {"min_size": 8, "max_wait": 0.05}])
async def test_a_lone_request_is_served(tiny, batching):
    engine, passes = start(tiny, **batching)
    await asyncio.wait_for(engine.generate([10], ONE, 0), 60)
    assert passes == [[10]]


async def test_a_cancelled_request_frees_its_place(untied):
    engine, passes = start(untied, max_size=1)
    await engine.load(t.buckets_of(t.bigram(untied, {None: {5: 0}})), 1)
    endless = asyncio.create_task(engine.generate([10], SamplingConfig(max_tokens=500), 0))
    while not passes:
        await asyncio.sleep(0)
    endless.cancel()
    await engine.generate([11], ONE, 0)
    assert len(passes) < 100


@pytest.mark.parametrize("fault", ["raises", "nan"])
async def test_a_request_that_breaks_the_forward_pass_fails_alone(untied, fault):
    engine, _ = start(untied)

    def poison(module, ids, output):  # An injected fault.
        if fault == "raises" and 280 in ids[0]:
            raise RuntimeError("out of memory")
        return output.masked_fill((ids[0] == 280)[..., None], torch.nan)

    engine._model.get_input_embeddings().register_forward_hook(poison)
    prompts = [PROMPT, [*PROMPT, 280], PROMPT[:5]]
    first, bad, last = await asyncio.gather(*(engine.generate(p, FEW, 1) for p in prompts), return_exceptions=True)
    assert isinstance(bad, TaskError)
    for prompt, good in ((prompts[0], first), (prompts[2], last)):
        assert (
            t.worst_gap([t.load_plain(untied)], prompt + good.token_ids.tolist(), good.logprobs, good.versions, 0.7)
            < 1e-3
        )


async def test_a_broken_engine_fails_its_health_check_and_blames_no_request(untied):
    engine, _ = start(untied)
    engine._model.get_input_embeddings().register_forward_hook(lambda *_: 1 / 0)  # An injected fault.
    request = asyncio.create_task(engine.generate(PROMPT, FEW, 1))
    with pytest.raises(ZeroDivisionError):
        async with asyncio.timeout(60):
            while not request.done():
                await asyncio.sleep(0.01)
                await engine.ping()
    assert request.cancel()


async def test_sequences_that_come_and_go_keep_their_own_caches(tiny):
    engine, _ = start(tiny, max_size=12)
    prompts = [PROMPT[: 1 + (i * 7) % 50] + [100 + i % 5] * (i % 3) * 30 for i in range(60)]
    samplings = [SamplingConfig(temperature=0.7, max_tokens=1 + (i * 11) % 40) for i in range(60)]
    completions = await asyncio.gather(*map(engine.generate, prompts, samplings, range(60)))
    models = [t.load_plain(tiny)]
    for prompt, c in zip(prompts, completions, strict=True):
        assert t.worst_gap(models, prompt + c.token_ids.tolist(), c.logprobs, c.versions, 0.7) < 1e-3


@pytest.mark.parametrize(("config", "shares"), ARCHITECTURES)
async def test_other_architectures_are_exact_with_or_without_shared_prefixes(tmp_path, caplog, config, shares):
    engine, _ = start(t.make_model(tmp_path, config))
    assert ("cannot share prefixes" not in caplog.text) == shares
    models = {1: t.perturbed(tmp_path, 1)}
    assert t.spec_of(tmp_path).shapes().keys() == {e.name for b in t.buckets_of(models[1]) for e in b.entries}
    await engine.load(t.buckets_of(models[1]), 1)
    for c in await asyncio.gather(*(engine.generate(PROMPT, FEW, seed) for seed in range(3))):
        assert t.worst_gap(models, PROMPT + c.token_ids.tolist(), c.logprobs, c.versions, 0.7) < 1e-3
    assert await engine.score(PROMPT) == pytest.approx(t.plain_logprobs(models[1], PROMPT)[1:], abs=1e-3)
