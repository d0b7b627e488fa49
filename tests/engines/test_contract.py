"""What every engine must do. Both are real: vLLM's tests skip only where it has no build."""

import asyncio
import copy
import itertools
import math

import pytest
import torch

from rlray.chat.renderer import Renderer
from rlray.config import BatchingConfig, GeneratorsConfig, SamplingConfig
from rlray.data.history import History, user
from rlray.data.trajectory import Segment
from rlray.engines.transformers import TransformersEngine
from rlray.engines.verified import VerifiedEngine
from rlray.engines.vllm import VllmEngine, _set_defaults
from rlray.errors import TaskError, UserError, WeightsError
from rlray.generator.recorder import EpisodeRecorder
from rlray.learner.model import PolicyModel
from rlray.learner.packing import Sample
from rlray.models.spec import named_weights
from rlray.weights.buckets import Bucket, Weights
from rlray.weights.update import PolicyVersion, Probe, WeightUpdate
from tests import tiny as t
from tests.marks import needs_vllm
from tests.weights.links import ends

pytestmark = pytest.mark.gpu
KINDS = ["transformers", pytest.param("vllm", marks=needs_vllm)]
PROMPT = [3 + (7 * i) % 250 for i in range(300)]  # Long enough to fill whole blocks of vLLM's prefix cache.
WARM = SamplingConfig(temperature=0.7, max_tokens=12)
ONE = SamplingConfig(max_tokens=1)
_versions = itertools.count(1)


class Rig:
    """A shared engine, and the plain model of each version that it was given."""

    def __init__(self, kind, folder, **options):
        self.folder, self.spec = folder, t.spec_of(folder, **options)
        batching = BatchingConfig(max_size=8)
        self.engine = (
            VllmEngine(self.spec, GeneratorsConfig(batching=batching), 0.1)
            if kind == "vllm"
            else TransformersEngine(self.spec, batching)
        )
        self.proven = VerifiedEngine(self.engine, self.spec.shapes())
        self.models = {0: t.load_plain(folder)}

    async def serve(self, model=None):
        version = next(_versions)
        self.models[version] = model = model or t.perturbed(self.folder, version)
        await self.engine.load(t.buckets_of(model, self.spec.dtype), version)
        return version

    def gap(self, prompt, completion, temperature=0.7):
        tokens = prompt + completion.token_ids.tolist()
        return t.worst_gap(self.models, tokens, completion.logprobs, completion.versions, temperature)

    def learner_logprobs(self, version, prompt, completion, temperature):
        learner = PolicyModel(self.spec)
        learner.module.load_state_dict(self.models[version].state_dict())
        segment = Segment()
        segment.add_context(prompt)
        segment.add_sampled(completion.token_ids, completion.logprobs, completion.versions)
        (tree,) = learner.pack([Sample(segment, 1.0)], 1024)
        return learner.logprobs(tree, temperature).tolist()


@pytest.fixture(scope="module")
async def rigs():
    started = {}

    def get(kind, folder):
        if (kind, folder) not in started:
            started[kind, folder] = Rig(kind, folder)
        return started[kind, folder]

    yield get
    for rig in started.values():
        await rig.engine.aclose()


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(params=["tiny", "untied"], ids=["tied", "untied"])
def either(request, rigs, kind):
    return rigs(kind, request.getfixturevalue(request.param))


@pytest.fixture
def rig(rigs, kind, untied):
    return rigs(kind, untied)


async def test_logprobs_are_a_plain_forward_pass_whatever_the_generation_config_says(either):
    # Not loaded first: when this file runs in order, these are the model's own files.
    prompts = [PROMPT[:length] for length in (1, 5, 5, 40, 40, 41, 300, 300, 129, 17)]
    completions = await asyncio.gather(*(either.engine.generate(p, WARM, seed) for seed, p in enumerate(prompts)))
    assert max(map(either.gap, prompts, completions)) < 1e-3


async def test_a_cached_prompt_is_answered_by_the_new_weights(either):
    await either.serve()
    before = await either.engine.generate(PROMPT, WARM, 1)
    version = await either.serve()
    after = await either.engine.generate(PROMPT, WARM, 1)
    assert set(after.versions) == {version}
    assert either.gap(PROMPT, after) < 1e-3
    assert after.logprobs == pytest.approx(either.learner_logprobs(version, PROMPT, after, 0.7), abs=1e-3)
    stale = t.plain_logprobs(either.models[before.versions[0]], PROMPT + after.token_ids.tolist(), 0.7)[len(PROMPT) :]
    assert after.logprobs != pytest.approx(stale, abs=0.05)


@pytest.mark.parametrize("transport", ["full", "delta", "broadcast"])
async def test_every_transport_gives_the_learners_logprobs(either, transport):
    (sender, receiver), model, before = ends(transport), t.perturbed(either.folder, 7), None
    for seed in range(3):
        with torch.no_grad():  # A few percent of the elements change, as in a bf16 step.
            for parameter in model.parameters():
                parameter += 0.1 * (torch.rand(parameter.shape, generator=torch.manual_seed(seed)) < 0.04)
        stamp = PolicyVersion(1, next(_versions))
        either.models[stamp.number] = copy.deepcopy(model)
        sent = await asyncio.to_thread(sender.send, stamp, Weights(named_weights(model), torch.float32, 200_000), False)
        async with receiver.receive(WeightUpdate(stamp, sent.refs)) as buckets:
            probe = Probe(PROMPT[:16], t.plain_logprobs(model, PROMPT[:16])[1:], 1e-3)
            await either.proven.update(buckets, stamp.number, probe)
        reply = await either.proven.generate(PROMPT, WARM, 1)
        assert reply.logprobs == pytest.approx(either.learner_logprobs(stamp.number, PROMPT, reply, 0.7), abs=1e-3)
        assert reply.logprobs != before
        before = reply.logprobs
    assert sent.transport == transport


@needs_vllm
@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"max_num_seq": 1}, "Did you mean max_num_seqs"), ({"tensor_parallel_size": 3}, "divisible")],
)
def test_arguments_reach_vllm_and_wrong_ones_are_the_users_error(tiny, arguments, message):
    with pytest.raises(UserError, match=message):
        VllmEngine(t.spec_of(tiny), GeneratorsConfig(vllm=arguments))


@needs_vllm
def test_a_build_that_finds_no_device_is_the_users_error(tiny, monkeypatch):
    """The injected fault is what the CUDA build reports on a machine without a GPU."""
    _set_defaults((spec := t.spec_of(tiny)).device)  # Before vLLM is imported.
    monkeypatch.setattr("vllm.platforms.current_platform.is_unspecified", lambda: True)
    with pytest.raises(UserError, match="needs a GPU"):
        VllmEngine(spec, GeneratorsConfig())


async def test_updates_in_mid_generation_give_each_token_its_own_version(either):
    await either.serve()
    sampling = SamplingConfig(temperature=0.7, max_tokens=150)
    prompts = [PROMPT[:150], PROMPT[:150], PROMPT[:9], PROMPT[20:60], PROMPT[:150], PROMPT[5:7]]
    requests = asyncio.gather(*(either.engine.generate(p, sampling, seed) for seed, p in enumerate(prompts)))
    for model in [t.perturbed(either.folder, seed) for seed in (101, 102)]:
        await either.engine.generate([5], WARM, 0)  # Lets the others decode for a while.
        await either.serve(model)
    completions = await requests
    assert max(len(set(completion.versions)) for completion in completions) >= 2
    assert all(completion.versions == sorted(completion.versions) for completion in completions)
    assert max(map(either.gap, prompts, completions)) < 1e-3


async def test_more_prompt_tokens_than_one_pass_takes(rig):
    await rig.serve()
    prompts = [[first, *PROMPT, *PROMPT[:190]] for first in range(10, 34)]
    completions = await asyncio.gather(*(rig.engine.generate(prompt, WARM, 0) for prompt in prompts))
    assert max(map(rig.gap, prompts, completions)) < 1e-3


async def test_score_is_a_plain_forward_pass(either):
    version = await either.serve()
    expected = t.plain_logprobs(either.models[version], PROMPT[:40])[1:]
    assert await either.engine.score(PROMPT[:40]) == pytest.approx(expected, abs=1e-3)


async def test_a_later_turn_continues_from_an_earlier_one_exactly(rig):
    await rig.serve()
    first = await rig.engine.generate(PROMPT[:140], WARM, 0)
    prompt = PROMPT[:140] + first.token_ids.tolist() + [9, 10, 11]
    assert rig.gap(prompt, await rig.engine.generate(prompt, WARM, 1)) < 1e-3


async def test_temperature_applies_on_both_sides(rig):
    version = await rig.serve(t.bigram(rig.folder, {None: {0: 2, 1: 1, 2: 0}}))
    sampling = SamplingConfig(temperature=0.5, max_tokens=1)
    completions = await asyncio.gather(*(rig.engine.generate([9], sampling, seed) for seed in range(8)))
    completion = next(completion for completion in completions if completion.token_ids == [0])
    assert completion.logprobs == pytest.approx([-0.1429], abs=1e-4)
    assert rig.learner_logprobs(version, [9], completion, 0.5) == pytest.approx([-0.1429], abs=1e-4)


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        ({}, {5: 0.5, 6: 0.3, 7: 0.2}),
        ({"top_p": 0.75}, {5: 0.625, 6: 0.375}),
        ({"top_k": 2}, {5: 0.625, 6: 0.375}),
    ],
)
async def test_tokens_are_drawn_as_often_as_their_logprobs_say(rig, sampling, expected):
    await rig.serve(t.bigram(rig.folder, {None: {5: math.log(0.5), 6: math.log(0.3), 7: math.log(0.2)}}))
    sampling = SamplingConfig(max_tokens=100, **sampling)
    completions = await asyncio.gather(*(rig.engine.generate([9], sampling, seed) for seed in range(8)))
    drawn = [pair for c in completions for pair in zip(c.token_ids, c.logprobs, strict=True)]
    assert {token: math.exp(logprob) for token, logprob in drawn} == pytest.approx(expected, abs=1e-4)
    shares = {token: sum(token == other for other, _ in drawn) / len(drawn) for token in expected}
    assert shares == pytest.approx(expected, abs=0.06)


async def test_temperature_zero_is_greedy(rig):
    await rig.serve(t.bigram(rig.folder, {None: {5: math.log(0.4), 6: math.log(0.6)}}))
    completion = await rig.engine.generate([9], SamplingConfig(temperature=0, max_tokens=20), 0)
    assert completion.token_ids == [6] * 20
    assert completion.logprobs == pytest.approx([math.log(0.6)] * 20, abs=1e-4)


@pytest.mark.parametrize("stop", [t.END, t.END_OF_TEXT])
@pytest.mark.parametrize("max_tokens", [3, 10])
async def test_any_stop_id_ends_a_reply_and_is_part_of_it(rig, stop, max_tokens):
    await rig.serve(t.bigram(rig.folder, {None: {5: 0}, 5: {6: 0}, 6: {stop: 0}}))
    completion = await rig.engine.generate([9], SamplingConfig(max_tokens=max_tokens), 0)
    assert (completion.token_ids, completion.finish_reason) == ([5, 6, stop], "stop")


async def test_a_cut_reply_is_marked_and_gets_no_stop_token(rig):
    await rig.serve(t.bigram(rig.folder, {None: {5: 0}}))
    by_length = await rig.engine.generate([9], SamplingConfig(max_tokens=4), 0)
    by_context = await rig.engine.generate([9] * (t.CONTEXT - 2), SamplingConfig(max_tokens=4), 0)
    assert (by_length.token_ids, by_length.finish_reason) == ([5] * 4, "length")
    assert (by_context.token_ids, by_context.finish_reason) == ([5] * 2, "length")


async def test_a_two_token_spelling_survives_into_the_next_prompt_and_the_training_row(rig):
    tokenizer = rig.spec.tokenizer
    h, i = tokenizer.convert_tokens_to_ids(["h", "i"])
    assert len(tokenizer.encode("hi")) == 1 and tokenizer.pad_token_id == t.END
    await rig.serve(t.bigram(rig.folder, {None: {h: 0}, h: {i: 0}, i: {t.END: 0}}))
    policy = EpisodeRecorder(rig.engine, Renderer(tokenizer), t.CONTEXT, WARM, 0)
    history = History([user("a")])
    history.extend([await policy.chat(history), user("b")])
    await policy.chat(history)
    (segment,) = policy.segments
    assert history[1].content == "hi"
    assert list(itertools.compress(segment.token_ids, segment.loss_mask)) == [h, i, t.END] * 2


async def test_a_seed_fixes_the_reply_whatever_else_is_in_the_batch(rig):
    await rig.serve()
    together = await asyncio.gather(*(rig.engine.generate(PROMPT[:9], WARM, 2**62 + seed) for seed in range(8)))
    alone = await rig.engine.generate(PROMPT[:9], WARM, 2**62 + 3)
    assert alone.token_ids == together[3].token_ids
    assert len({tuple(completion.token_ids) for completion in together}) == 8


async def test_a_short_request_under_load_returns_before_the_long_ones(rig):
    await rig.serve(t.bigram(rig.folder, {None: {5: 0}}))
    long = [asyncio.create_task(rig.engine.generate([9], SamplingConfig(max_tokens=500), seed)) for seed in range(4)]
    await rig.engine.generate([9], ONE, 0)
    assert (await rig.engine.generate([8], SamplingConfig(max_tokens=2), 0)).token_ids == [5, 5]
    assert not any(task.done() for task in long)
    for task in long[1:]:
        task.cancel()
    assert len((await long[0]).token_ids) == 500


async def test_a_probe_does_not_queue_behind_the_requests_that_wait(rig):
    await rig.serve(t.bigram(rig.folder, {None: {5: 0}}))
    requests = [asyncio.create_task(rig.engine.generate([9], SamplingConfig(max_tokens=50), 0)) for _ in range(64)]
    await asyncio.wait(requests, return_when=asyncio.FIRST_COMPLETED)
    await rig.engine.score(PROMPT[:16])
    assert sum(request.done() for request in requests) < 48
    await asyncio.gather(*requests)


@pytest.mark.parametrize("prompt", [[], [t.VOCAB], [-1], [9] * t.CONTEXT])
async def test_a_bad_request_fails_alone(rig, prompt):
    await rig.serve()
    requests = (rig.engine.generate(p, WARM, 0) for p in (PROMPT[:9], prompt))
    good, bad = await asyncio.gather(*requests, return_exceptions=True)
    assert isinstance(bad, TaskError)
    assert rig.gap(PROMPT[:9], good) < 1e-3


@pytest.mark.parametrize("fault", ["missing", "unknown", "misshapen", "does not score"])
async def test_after_a_bad_update_nothing_is_served(rig, fault):
    proven = VerifiedEngine(rig.engine, rig.spec.shapes())
    await rig.serve(t.bigram(rig.folder, {None: {5: 0}}))
    version = next(_versions)
    rig.models[version] = model = t.perturbed(rig.folder, version)
    probe = Probe(PROMPT[:16], t.plain_logprobs(model, PROMPT[:16])[1:], 1e-3)
    first, *rest = t.buckets_of(model)
    entry, *others = first.entries
    bad = {
        "missing": [Bucket(others, first.data), *rest],
        "unknown": [Bucket([entry, entry._replace(name="extra.weight"), *others], first.data), *rest],
        "misshapen": [Bucket([entry._replace(shape=(2, 2)), *others], first.data), *rest],
        "does not score": t.buckets_of(t.perturbed(rig.folder, 999)),
    }[fault]
    in_flight = asyncio.create_task(proven.generate([9], SamplingConfig(max_tokens=200), 0))
    await proven.generate([9], ONE, 0)
    with pytest.raises(WeightsError, match=fault):
        await proven.update(bad, version, probe)
    for request in (proven.generate([9], ONE, 0), in_flight):
        with pytest.raises(WeightsError, match=fault):
            await request
    await rig.proven.update([first, *rest], version, probe)
    assert rig.gap([9], await rig.proven.generate([9], WARM, 0)) < 1e-3


async def test_buckets_on_the_engines_device_are_loaded_and_then_freed(rig):
    """As after a broadcast. On CUDA they reach vLLM through IPC."""
    held = []
    for _ in range(4):
        version = next(_versions)
        rig.models[version] = t.perturbed(rig.folder, version)
        weights = Weights(named_weights(rig.models[version]), torch.float32, 200_000)
        await rig.engine.load(list(weights.buckets(t.DEVICE)), version)
        assert rig.gap(PROMPT, await rig.engine.generate(PROMPT, WARM, 0)) < 1e-3
        if t.DEVICE == "cuda":
            torch.cuda.ipc_collect()
            held.append(torch.cuda.memory_allocated())
    assert held[-1:] <= held[1:2]


async def test_an_fp32_head_under_bf16_tells_apart_logits_that_bf16_cannot(kind, untied):
    model = t.bigram(untied, {None: {5: 64, 6: 64}})
    with torch.no_grad():  # A second active dimension adds 0.125 to token 6. Near 64, bf16 moves in steps of 0.5.
        model.model.embed_tokens.weight[:] = 1
        model.model.norm.weight[:] = 0
        model.model.norm.weight[:2] = 1
        model.lm_head.weight[:, 1] = 0
        model.lm_head.weight[6, 1] = 0.125
    expected = [-math.log1p(math.exp(-0.125))]
    rig = Rig(kind, untied, dtype=torch.bfloat16, fp32_head=True)
    try:
        version = await rig.serve(model)
        completion = await rig.engine.generate([9], SamplingConfig(temperature=0, max_tokens=1), 0)
        assert (completion.token_ids, completion.logprobs) == ([6], pytest.approx(expected, abs=1e-4))
        assert await rig.engine.score([9, 6]) == pytest.approx(expected, abs=1e-4)
    finally:
        await rig.engine.aclose()
    assert rig.learner_logprobs(version, [9], completion, 1.0) == pytest.approx(expected, abs=1e-4)
    rig.spec = t.spec_of(untied, dtype=torch.bfloat16, fp32_head=False)
    assert rig.learner_logprobs(version, [9], completion, 1.0) == pytest.approx([math.log(0.5)], abs=1e-4)
