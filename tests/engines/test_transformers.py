"""The Transformers engine's batching, KV cache and handling of faults."""

import asyncio

import pytest
import torch

from rlray.config import BatchingConfig, SamplingConfig
from rlray.engines import kv_cache
from rlray.engines.transformers import TransformersEngine
from rlray.errors import TaskError
from tests import tiny as t
from tests.architectures import FALLBACKS
from tests.engines.serving import logprob_gap
from tests.families import FAMILIES, load_reference, make_family

pytestmark = pytest.mark.gpu

PROMPT = list(range(10, 60))
TEMPERATURE = 0.7
ONE_TOKEN = SamplingConfig(max_tokens=1)
FEW_TOKENS = SamplingConfig(temperature=TEMPERATURE, max_tokens=8)


def embedding_of(engine):
    """The layer at which the tests watch forward passes and inject faults."""
    return engine._model.get_input_embeddings()


@pytest.fixture
async def start():
    """A function that starts an engine, and returns it with a list that gets the token ids of each forward pass."""
    engines = []

    def start(folder, **batching):
        engine = TransformersEngine(t.spec_of(folder), BatchingConfig(**batching))
        engines.append(engine)
        passes = []
        embedding_of(engine).register_forward_pre_hook(lambda module, inputs: passes.append(inputs[0][0].tolist()))
        return engine, passes

    yield start
    for engine in engines:
        await engine.aclose()


async def test_a_shared_prompt_is_prefilled_once_and_nothing_is_padded(start, tiny):
    engine, passes = start(tiny)
    await asyncio.gather(*(engine.generate(PROMPT, ONE_TOKEN, seed) for seed in range(8)))
    assert passes == [PROMPT + PROMPT[-1:] * 7]


async def test_a_later_turn_computes_only_its_new_tokens(start, tiny):
    engine, passes = start(tiny)
    completion = await engine.generate(PROMPT, FEW_TOKENS, 0)
    reply = completion.token_ids.tolist()
    await engine.generate([*PROMPT, *reply, 7, 8], ONE_TOKEN, 0)
    assert passes[-1] == [reply[-1], 7, 8]


async def test_batches_keep_to_the_maximum_size_and_serve_requests_in_order_of_arrival(start, tiny):
    engine, passes = start(tiny, max_size=3)
    await asyncio.gather(*(engine.generate([token], ONE_TOKEN, 0) for token in range(10, 18)))
    assert passes == [[10, 11, 12], [13, 14, 15], [16, 17]]


async def test_a_pass_admits_no_more_prompts_once_its_prefill_budget_is_spent(start, tiny, monkeypatch):
    monkeypatch.setattr("rlray.engines.transformers.PREFILL_TOKENS", 5)
    engine, passes = start(tiny)
    await asyncio.gather(*(engine.generate([token] * 3, ONE_TOKEN, 0) for token in (10, 11, 12)))
    assert passes == [[10, 10, 10, 11, 11, 11], [12, 12, 12]]


async def test_an_idle_engine_waits_for_the_minimum_batch(start, tiny):
    engine, passes = start(tiny, min_size=2, max_wait=600)
    first = asyncio.create_task(engine.generate([10], ONE_TOKEN, 0))
    for _ in range(10):  # More turns of the event loop than the scheduler needs to start a pass.
        await asyncio.sleep(0)
    await asyncio.gather(first, engine.generate([11], ONE_TOKEN, 0))
    assert passes == [[10, 11]]


@pytest.mark.parametrize("batching", [{"max_wait": 600}, {"min_size": 8, "max_wait": 0.05}])
async def test_a_lone_request_is_served(start, tiny, batching):
    engine, passes = start(tiny, **batching)
    await asyncio.wait_for(engine.generate([10], ONE_TOKEN, 0), 60)
    assert passes == [[10]]


async def test_a_cancelled_request_frees_its_slot(start, untied):
    engine, passes = start(untied, max_size=1)
    never_stops = t.bigram(untied, {None: {5: 0}})
    await engine.load(t.buckets_of(never_stops), 1)
    long_request = asyncio.create_task(engine.generate([10], SamplingConfig(max_tokens=500), 0))
    while not passes:
        await asyncio.sleep(0)
    long_request.cancel()
    await engine.generate([11], ONE_TOKEN, 0)
    assert len(passes) < 100


@pytest.mark.parametrize("fault", ["raises", "nan"])
async def test_a_request_that_breaks_the_forward_pass_fails_alone(start, untied, fault):
    engine, _ = start(untied)
    bad_token = 280

    def inject_fault(module, inputs, output):
        is_bad = inputs[0] == bad_token
        if fault == "raises" and is_bad.any():
            raise RuntimeError("out of memory")
        return output.masked_fill(is_bad[..., None], torch.nan)

    embedding_of(engine).register_forward_hook(inject_fault)
    prompts = [PROMPT, [*PROMPT, bad_token], PROMPT[:5]]
    requests = [engine.generate(prompt, FEW_TOKENS, 1) for prompt in prompts]
    first, bad, last = await asyncio.gather(*requests, return_exceptions=True)

    models = {0: t.load_plain(untied)}
    assert isinstance(bad, TaskError)
    assert logprob_gap(models, prompts[0], first, TEMPERATURE) < 1e-3
    assert logprob_gap(models, prompts[2], last, TEMPERATURE) < 1e-3


@pytest.mark.parametrize("allocator", ["cpu", "cuda"])
async def test_a_batch_that_runs_out_of_memory_is_halved_and_every_reply_is_right(start, untied, caplog, allocator):
    engine, _ = start(untied, min_size=8, max_wait=60)
    refused = []

    def inject_fault(module, inputs):
        rows = len(engine._decoder._cache.rows)
        if rows > 2:
            refused.append(rows)
            if allocator == "cuda":
                raise torch.OutOfMemoryError
            torch.empty(2**60, dtype=torch.uint8)

    embedding_of(engine).register_forward_pre_hook(inject_fault)
    prompts = [PROMPT[:length] for length in range(5, 13)]
    replies = await asyncio.gather(*(engine.generate(prompt, FEW_TOKENS, 1) for prompt in prompts))

    assert refused == [8, 4]
    assert "Lower generators.batching.max_size" in caplog.text
    models = {0: t.load_plain(untied)}
    for prompt, reply in zip(prompts, replies, strict=True):
        assert logprob_gap(models, prompt, reply, TEMPERATURE) < 1e-3


async def test_a_broken_engine_fails_its_health_check_and_blames_no_request(start, untied):
    engine, _ = start(untied)
    embedding_of(engine).register_forward_hook(lambda *arguments: 1 / 0)
    request = asyncio.create_task(engine.generate(PROMPT, FEW_TOKENS, 1))
    with pytest.raises(ZeroDivisionError):
        async with asyncio.timeout(60):
            while not request.done():
                await asyncio.sleep(0.01)
                await engine.ping()
    assert not request.done()
    request.cancel()


async def test_sequences_that_come_and_go_keep_their_own_caches(start, tiny):
    engine, _ = start(tiny, max_size=12)
    prompts = []
    requests = []
    for index in range(60):
        shared_start = PROMPT[: 1 + (index * 7) % 50]
        own_ending = [100 + index % 5] * (30 * (index % 3))
        prompts.append(shared_start + own_ending)
        sampling = SamplingConfig(temperature=TEMPERATURE, max_tokens=1 + (index * 11) % 40)
        requests.append(engine.generate(prompts[-1], sampling, seed=index))
    completions = await asyncio.gather(*requests)

    models = {0: t.load_plain(tiny)}
    for prompt, completion in zip(prompts, completions, strict=True):
        assert logprob_gap(models, prompt, completion, TEMPERATURE) < 1e-3


@pytest.mark.parametrize("family", FAMILIES)
async def test_each_family_shares_prompts_and_earlier_turns_exactly(start, tmp_path, monkeypatch, family):
    monkeypatch.setattr(kv_cache, "PREFILL_BLOCK", 20)
    engine, passes = start(make_family(tmp_path, family), min_size=5, max_wait=60)
    models = {0: load_reference(tmp_path)}

    async def generate_all(prompts):
        requests = []
        for seed, prompt in enumerate(prompts):
            requests.append(engine.generate(prompt, SamplingConfig(temperature=TEMPERATURE, max_tokens=2 + seed), seed))
        completions = await asyncio.gather(*requests)
        for prompt, completion in zip(prompts, completions, strict=True):
            assert logprob_gap(models, prompt, completion, TEMPERATURE) < 1e-4
        return [[*prompt, *reply.token_ids.tolist()] for prompt, reply in zip(prompts, completions, strict=True)]

    first_turns = await generate_all([PROMPT, PROMPT, [7], PROMPT, [8, 9]])
    assert len(passes[0]) == len(PROMPT) + 1 + 1 + 1 + 2
    passes.clear()
    await generate_all([[*tokens, 100, 101] for tokens in first_turns])
    assert len(passes[0]) == 5 * 3
    assert await engine.score(PROMPT) == pytest.approx(t.plain_logprobs(models[0], PROMPT)[1:], abs=1e-4)


@pytest.mark.parametrize("config", FALLBACKS)
async def test_a_model_that_cannot_share_prefixes_is_exact_and_gets_a_notice(start, tmp_path, caplog, config):
    engine, _ = start(t.make_model(tmp_path, config))
    assert "cannot share prefixes" in caplog.text

    model = t.perturbed(tmp_path, 1)
    buckets = t.buckets_of(model)
    sent_names = set()
    for bucket in buckets:
        sent_names.update(entry.name for entry in bucket.entries)
    assert t.spec_of(tmp_path).shapes().keys() == sent_names

    await engine.load(buckets, 1)
    completions = await asyncio.gather(*(engine.generate(PROMPT, FEW_TOKENS, seed) for seed in range(3)))
    for completion in completions:
        assert logprob_gap({1: model}, PROMPT, completion, TEMPERATURE) < 1e-3
    assert await engine.score(PROMPT) == pytest.approx(t.plain_logprobs(model, PROMPT)[1:], abs=1e-3)
