"""What every engine must do. Both engines are real: vLLM's tests are skipped only where it has no build.

Engines are shared, because vLLM takes long to start. So that the tests pass alone and in any order, each one loads the
weights that it needs, from fixed seeds, and leaves no request running.
"""

import asyncio
import contextlib
import copy
import gc
import math
import os
import time
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from rlray.chat.renderer import Renderer
from rlray.config import GeneratorsConfig, SamplingConfig
from rlray.data.history import History, user
from rlray.data.trajectory import Segment
from rlray.engines.verified import VerifiedEngine
from rlray.engines.vllm import VllmEngine
from rlray.engines.vllm_settings import set_environment_defaults
from rlray.errors import TaskError, UserError, WeightsError
from rlray.generator.recorder import EpisodeRecorder
from rlray.learner.model import PolicyModel
from rlray.learner.packing import Sample
from rlray.models.spec import named_weights
from rlray.weights.buckets import Bucket, Weights
from rlray.weights.update import PolicyVersion, WeightUpdate
from tests import tiny as t
from tests.engines.serving import (
    ENGINE_KINDS,
    ENGINE_KINDS_WITH_SLOW_VLLM,
    logprob_gap,
    nudged,
    probe_of,
    start_engine,
    update_with_fault,
)
from tests.marks import needs_vllm
from tests.weights.links import ends

pytestmark = pytest.mark.gpu

PROMPT = [3 + (7 * i) % 250 for i in range(300)]  # Long enough to fill several blocks of vLLM's prefix cache.
PROBE_TOKENS = PROMPT[:16]
OVERLAPPING_PROMPTS = [PROMPT[:length] for length in (1, 5, 5, 40, 40, 41, 300, 300, 129, 17)]
TEMPERATURE = 0.7
SAMPLING = SamplingConfig(temperature=TEMPERATURE, max_tokens=12)
ONE_TOKEN = SamplingConfig(max_tokens=1)
ALWAYS_5 = {None: {5: 0}}  # The bigram table of a model that never stops.


class Served:
    """An engine, and the plain model of each weight version that it was given."""

    def __init__(self, kind, folder, **options):
        self.folder = folder
        self.spec = t.spec_of(folder, **options)
        self.engine = start_engine(kind, self.spec)
        self.models = {0: t.load_plain(folder)}
        self.first_completions = None
        """The replies to OVERLAPPING_PROMPTS before any weights were loaded."""

    def add_version(self, model):
        version = len(self.models)
        self.models[version] = model
        return version

    async def load(self, model):
        version = self.add_version(model)
        await self.engine.load(t.buckets_of(model, self.spec.dtype), version)
        return version

    async def load_random(self, seed=1):
        return await self.load(t.perturbed(self.folder, seed))

    async def load_bigram(self, table):
        return await self.load(t.bigram(self.folder, table))

    def generate_all(self, prompts, sampling, first_seed=0):
        """Starts all requests at once, with consecutive seeds."""
        requests = [self.engine.generate(prompt, sampling, seed) for seed, prompt in enumerate(prompts, first_seed)]
        return asyncio.gather(*requests)

    def verified(self):
        return VerifiedEngine(self.engine, self.spec.shapes())

    def gap(self, prompt, completion):
        return logprob_gap(self.models, prompt, completion, TEMPERATURE)


def learner_logprobs(spec, model, prompt, completion, temperature=TEMPERATURE):
    """The log-probs that the learner gives to a completion, with the weights of `model`."""
    learner = PolicyModel(spec)
    learner.module.load_state_dict(model.state_dict())
    segment = Segment()
    segment.add_context(prompt)
    segment.add_sampled(completion.token_ids, completion.logprobs, completion.versions)
    tree = learner.tree([Sample(segment, 1.0)])
    return learner.logprobs(tree, temperature).tolist()


@pytest.fixture(scope="module")
async def shared_engine(tiny, untied):
    """A function that returns the engine of a kind, with a tied or an untied head, and starts it on first use."""
    folders = {"tied": tiny, "untied": untied}
    started = {}

    async def get(kind, head):
        if (kind, head) not in started:
            served = Served(kind, folders[head])
            started[kind, head] = served
            served.first_completions = await served.generate_all(OVERLAPPING_PROMPTS, SAMPLING)
        return started[kind, head]

    yield get
    for served in started.values():
        await served.engine.aclose()


@pytest.fixture(params=ENGINE_KINDS)
def kind(request):
    return request.param


@pytest.fixture
async def served(shared_engine, kind):
    return await shared_engine(kind, "untied")


@pytest.fixture(params=["tied", "untied"])
async def either_head(request, shared_engine, kind):
    return await shared_engine(kind, request.param)


def test_a_new_engine_serves_the_models_files_and_ignores_their_generation_config(either_head):
    for prompt, completion in zip(OVERLAPPING_PROMPTS, either_head.first_completions, strict=True):
        assert set(completion.versions.tolist()) == {0}
        assert either_head.gap(prompt, completion) < 1e-3


async def test_a_prompt_may_be_an_array_or_a_list_and_a_completion_is_typed_arrays(served):
    await served.load_random()
    from_array = await served.engine.generate(np.array(PROMPT, np.int32), SAMPLING, 0)
    from_list = await served.engine.generate(PROMPT, SAMPLING, 0)
    assert from_array.token_ids.tolist() == from_list.token_ids.tolist()
    assert from_array.token_ids.dtype == np.int32
    assert from_array.logprobs.dtype == np.float32
    assert from_array.versions.dtype == np.int32


async def test_a_cached_prompt_is_answered_by_the_new_weights(either_head):
    served = either_head
    old_model = served.models[await served.load_random(seed=1)]
    await served.engine.generate(PROMPT, SAMPLING, 1)
    version = await served.load_random(seed=2)
    completion = await served.engine.generate(PROMPT, SAMPLING, 1)

    logprobs = completion.logprobs.tolist()
    assert set(completion.versions.tolist()) == {version}
    assert served.gap(PROMPT, completion) < 1e-3
    expected = learner_logprobs(served.spec, served.models[version], PROMPT, completion)
    assert logprobs == pytest.approx(expected, abs=1e-3)
    old_logprobs = t.plain_logprobs(old_model, PROMPT + completion.token_ids.tolist(), TEMPERATURE)[len(PROMPT) :]
    assert logprobs != pytest.approx(old_logprobs, abs=0.05)


@torch.no_grad()
def change_a_few_percent(model, seed):
    """Changes the weights as sparsely as an optimizer step does in bf16."""
    for parameter in model.parameters():
        chosen = torch.rand(parameter.shape, generator=torch.Generator().manual_seed(seed)) < 0.04
        parameter += 0.1 * chosen


@pytest.mark.parametrize("transport", ["full", "delta", "broadcast"])
async def test_every_transport_gives_the_learners_logprobs(either_head, transport):
    served = either_head
    verified = served.verified()
    sender, receiver = ends(transport)
    model = t.perturbed(served.folder, 7)
    previous_logprobs = None
    for seed in range(3):
        change_a_few_percent(model, seed)
        version = PolicyVersion(1, served.add_version(copy.deepcopy(model)))
        weights = Weights(named_weights(model), torch.float32, 200_000).stage()
        sent = await asyncio.to_thread(sender.send, version, weights, False)
        async with receiver.receive(WeightUpdate(version, sent.refs)) as buckets:
            await verified.update(buckets, version.number, probe_of(model, PROBE_TOKENS))

        completion = await verified.generate(PROMPT, SAMPLING, 1)
        logprobs = completion.logprobs.tolist()
        assert logprobs == pytest.approx(learner_logprobs(served.spec, model, PROMPT, completion), abs=1e-3)
        assert logprobs != previous_logprobs
        previous_logprobs = logprobs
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
def test_a_vllm_build_that_finds_no_device_is_the_users_error(tiny, monkeypatch):
    spec = t.spec_of(tiny)
    set_environment_defaults(spec.device)  # The next line imports vLLM.
    # This is what the CUDA build reports on a machine without a GPU.
    monkeypatch.setattr("vllm.platforms.current_platform.is_unspecified", lambda: True)
    with pytest.raises(UserError, match="needs a GPU"):
        VllmEngine(spec, GeneratorsConfig())


async def test_updates_in_mid_generation_give_each_token_its_own_version(either_head):
    served = either_head
    await served.load_random()
    later_models = [t.perturbed(served.folder, seed) for seed in (101, 102)]
    prompts = [PROMPT[:150], PROMPT[:150], PROMPT[:9], PROMPT[20:60], PROMPT[:150], PROMPT[5:7]]
    requests = served.generate_all(prompts, SamplingConfig(temperature=TEMPERATURE, max_tokens=150))
    for model in later_models:
        await served.engine.generate([5], SAMPLING, 0)  # Lets the other requests decode for a while.
        await served.load(model)
    completions = await requests

    assert max(len(set(completion.versions.tolist())) for completion in completions) >= 2
    for prompt, completion in zip(prompts, completions, strict=True):
        assert completion.versions.tolist() == sorted(completion.versions.tolist())
        assert served.gap(prompt, completion) < 1e-3


@torch.no_grad()
def logprobs_on_one_cache(models, prompt, completion):
    """Plain Transformers decodes the reply, each token under its own version, and never drops `past_key_values`."""
    cache = None
    inputs = prompt
    logprobs = []
    for token_id, version in zip(completion.token_ids.tolist(), completion.versions.tolist(), strict=True):
        output = models[version](input_ids=torch.tensor([inputs]), past_key_values=cache, use_cache=True)
        logprobs.append((output.logits[0, -1] / TEMPERATURE).log_softmax(0)[token_id].item())
        cache = output.past_key_values
        inputs = [token_id]
    return logprobs


async def test_requests_that_keep_their_cache_report_the_logprobs_that_they_were_sampled_with(served):
    await served.load_random()
    later_models = [t.perturbed(served.folder, seed) for seed in (101, 102)]
    prompts = [PROMPT[:150], PROMPT[:150], PROMPT[:9], PROMPT[20:60]]
    requests = served.generate_all(prompts, SamplingConfig(temperature=TEMPERATURE, max_tokens=150))
    verified = VerifiedEngine(served.engine, served.spec.shapes(), keep_cache=True)
    for model in later_models:
        await served.engine.generate([5], SAMPLING, 0)  # Lets the other requests decode for a while.
        await verified.update(t.buckets_of(model), served.add_version(model), probe_of(model, PROBE_TOKENS))
    completions = await requests

    for prompt, completion in zip(prompts, completions, strict=True):
        expected = logprobs_on_one_cache(served.models, prompt, completion)
        assert completion.logprobs.tolist() == pytest.approx(expected, abs=1e-3)
    # A recomputed cache would have given other log-probs.
    assert max(map(served.gap, prompts, completions)) > 0.05


async def test_an_update_that_keeps_the_cache_is_verified_while_a_full_batch_goes_on(served):
    await served.load_bigram(ALWAYS_5)
    model = t.bigram(served.folder, ALWAYS_5)
    sampling = SamplingConfig(temperature=0, max_tokens=500)
    requests = [asyncio.create_task(served.engine.generate([7], sampling, seed)) for seed in range(9)]
    await served.engine.score(PROBE_TOKENS)
    verified = VerifiedEngine(served.engine, served.spec.shapes(), keep_cache=True)
    await verified.update(t.buckets_of(model), served.add_version(model), probe_of(model, PROBE_TOKENS))
    assert not any(request.done() for request in requests)
    for request in requests:
        request.cancel()


async def test_new_requests_use_no_kept_cache_even_if_the_version_number_repeats(served):
    version = await served.load_bigram(ALWAYS_5)
    ended_prompt, running_prompt, ending_prompt = ([first, *PROMPT[:99]] for first in (10, 11, 12))
    await served.engine.generate(ended_prompt, ONE_TOKEN, 0)
    # Greedy, so that no stop token ends them by chance.
    sampling = SamplingConfig(temperature=0, max_tokens=400)
    running = asyncio.create_task(served.engine.generate(running_prompt, sampling, 0))
    ending = asyncio.create_task(served.engine.generate(ending_prompt, sampling, 0))
    await served.engine.generate([5], SAMPLING, 0)

    served.models[version] = t.perturbed(served.folder, 1)
    await served.engine.load(t.buckets_of(served.models[version]), version, keep_cache=True)
    assert not running.done()
    assert not ending.done()
    ending.cancel()
    prompts = [ended_prompt, running_prompt, ending_prompt]
    completions = await served.generate_all(prompts, SAMPLING)
    await running
    assert max(map(served.gap, prompts, completions)) < 1e-3


@needs_vllm
@pytest.mark.skipif(t.DEVICE != "cpu", reason="only vLLM's CPU build packs matrices")
@pytest.mark.parametrize(
    ("name", "layer"), [("embed_tokens", "lm_head"), ("1.self_attn.k_proj", "model.layers.1.self_attn.qkv_proj")]
)
async def test_a_packed_copy_that_misses_the_smallest_update_is_caught(shared_engine, name, layer):
    served = await shared_engine("vllm", "tied")
    weights = t.buckets_of(served.models[await served.load_random()])
    with pytest.raises(WeightsError, match=rf"the packed copy of {layer}.weight differs .*\(1 in all"):
        await update_with_fault(served.verified(), nudged(weights, name), name, layer, only_packed_copy=True)


async def test_requests_are_served_while_an_update_is_staged(served, monkeypatch):
    old_version = await served.load_random()
    verified = served.verified()
    stage = served.engine.stage
    staging = asyncio.Event()
    may_finish = asyncio.Event()

    async def slow_stage(buckets):  # An injected delay.
        staging.set()
        await may_finish.wait()
        return await stage(buckets)

    monkeypatch.setattr(served.engine, "stage", slow_stage)
    model = t.perturbed(served.folder, 2)
    update = asyncio.create_task(verified.update(t.buckets_of(model), served.add_version(model), None))
    await staging.wait()
    completion = await asyncio.wait_for(verified.generate(PROMPT, SAMPLING, 0), 60)
    staged_at = time.monotonic()
    may_finish.set()
    await update
    assert set(completion.versions.tolist()) == {old_version}
    assert 0 < verified.held_seconds < time.monotonic() - staged_at


@needs_vllm
@pytest.mark.parametrize("transport", ["delta", "broadcast"])
async def test_vllm_reads_patched_and_broadcast_weights_where_they_are(shared_engine, transport):
    served = await shared_engine("vllm", "untied")
    sender, receiver = ends(transport)
    for number in (1, 2):
        version = PolicyVersion(1, number)
        weights = Weights(named_weights(served.models[0]), torch.float32, 200_000).stage()
        sent = await asyncio.to_thread(sender.send, version, weights, False)
        async with receiver.receive(WeightUpdate(version, sent.refs)) as buckets:
            staged = await served.engine.stage(buckets)
    assert sent.transport == transport
    assert all(after.data is before.data for before, after in zip(buckets, staged, strict=True))


async def test_long_prompts_that_do_not_fit_in_one_pass_are_exact(served, monkeypatch):
    # vLLM's limit on a CPU. Under the Transformers engine's own limit, a batch of 8 such prompts would fit.
    monkeypatch.setattr("rlray.engines.transformers.PREFILL_TOKENS", 2048)
    await served.load_random()
    prompts = [[first, *PROMPT, *PROMPT[:190]] for first in range(10, 34)]
    completions = await served.generate_all(prompts, SAMPLING)
    assert max(map(served.gap, prompts, completions)) < 1e-3


async def test_score_equals_a_plain_forward_pass(either_head):
    version = await either_head.load_random()
    expected = t.plain_logprobs(either_head.models[version], PROMPT[:40])[1:]
    assert await either_head.engine.score(PROMPT[:40]) == pytest.approx(expected, abs=1e-3)


async def test_a_later_turn_continues_from_an_earlier_one_exactly(served):
    await served.load_random()
    first_turn = await served.engine.generate(PROMPT[:140], SAMPLING, 0)
    prompt = [*PROMPT[:140], *first_turn.token_ids.tolist(), 9, 10, 11]
    second_turn = await served.engine.generate(prompt, SAMPLING, 1)
    assert served.gap(prompt, second_turn) < 1e-3


async def test_the_engine_and_the_learner_both_apply_the_temperature(served):
    version = await served.load_bigram({None: {0: 2, 1: 1, 2: 0}})
    completions = await served.generate_all([[9]] * 8, SamplingConfig(temperature=0.5, max_tokens=1))
    completion = next(completion for completion in completions if completion.token_ids.tolist() == [0])
    expected = pytest.approx([-0.1429], abs=1e-4)
    assert completion.logprobs.tolist() == expected
    assert learner_logprobs(served.spec, served.models[version], [9], completion, temperature=0.5) == expected


@pytest.mark.parametrize(
    ("settings", "probabilities"),
    [
        ({}, {5: 0.5, 6: 0.3, 7: 0.2}),
        ({"top_p": 0.75}, {5: 0.625, 6: 0.375}),
        ({"top_k": 2}, {5: 0.625, 6: 0.375}),
    ],
)
async def test_tokens_are_sampled_as_often_as_their_logprobs_say(served, settings, probabilities):
    await served.load_bigram({None: {5: math.log(0.5), 6: math.log(0.3), 7: math.log(0.2)}})
    completions = await served.generate_all([[9]] * 8, SamplingConfig(max_tokens=100, **settings))
    token_ids = np.concatenate([completion.token_ids for completion in completions])
    logprobs = np.concatenate([completion.logprobs for completion in completions])

    assert set(token_ids.tolist()) == set(probabilities)
    for token_id, probability in probabilities.items():
        sampled_here = token_ids == token_id
        assert np.exp(logprobs[sampled_here]) == pytest.approx(probability, abs=1e-4)
        assert sampled_here.mean() == pytest.approx(probability, abs=0.06)


async def test_temperature_zero_is_greedy(served):
    await served.load_bigram({None: {5: math.log(0.4), 6: math.log(0.6)}})
    completion = await served.engine.generate([9], SamplingConfig(temperature=0, max_tokens=20), 0)
    assert completion.token_ids.tolist() == [6] * 20
    assert completion.logprobs.tolist() == pytest.approx([math.log(0.6)] * 20, abs=1e-4)


@pytest.mark.parametrize("stop_id", [t.END, t.END_OF_TEXT])
@pytest.mark.parametrize("max_tokens", [3, 10])
async def test_any_stop_id_ends_a_reply_and_is_part_of_it(served, stop_id, max_tokens):
    await served.load_bigram({None: {5: 0}, 5: {6: 0}, 6: {stop_id: 0}})
    completion = await served.engine.generate([9], SamplingConfig(max_tokens=max_tokens), 0)
    assert completion.token_ids.tolist() == [5, 6, stop_id]
    assert completion.finish_reason == "stop"


@pytest.mark.parametrize("max_tokens", [3, 400])
@pytest.mark.parametrize(
    ("stop", "length", "stop_string"), [("a\u00e9", 3, "a\u00e9"), (["zz", "a"], 1, "a"), (["zz", "ID"], 2, None)]
)
async def test_a_reply_ends_with_the_token_that_completes_a_stop(served, stop, length, stop_string, max_tokens):
    token_ids = t.make_tokenizer().encode("a\u00e9")  # The second character takes two tokens.
    a, b, c = token_ids
    await served.load_bigram({None: {a: 0}, a: {b: 0}, b: {c: 0}})
    stop = [b if each == "ID" else each for each in stop] if isinstance(stop, list) else stop
    completion = await served.engine.generate([4], SamplingConfig(max_tokens=max_tokens, stop=stop), 0)
    assert completion.token_ids.tolist() == token_ids[:length]
    assert len(completion.logprobs) == len(completion.versions) == length
    assert (completion.finish_reason, completion.stop_string) == ("stop", stop_string)


@pytest.mark.parametrize(("prompt_length", "reply_length"), [(1, 4), (t.CONTEXT - 2, 2)], ids=["max_tokens", "context"])
async def test_a_truncated_reply_is_marked_and_gets_no_stop_token(served, prompt_length, reply_length):
    await served.load_bigram(ALWAYS_5)
    completion = await served.engine.generate([9] * prompt_length, SamplingConfig(max_tokens=4), 0)
    assert completion.token_ids.tolist() == [5] * reply_length
    assert completion.finish_reason == "length"


async def test_a_two_token_spelling_survives_into_the_next_prompt_and_the_training_row(served):
    tokenizer = served.spec.tokenizer
    h, i = tokenizer.convert_tokens_to_ids(["h", "i"])
    assert len(tokenizer.encode("hi")) == 1
    assert tokenizer.pad_token_id == t.END
    await served.load_bigram({None: {h: 0}, h: {i: 0}, i: {t.END: 0}})

    recorder = EpisodeRecorder(served.engine, Renderer(tokenizer), t.CONTEXT, SAMPLING, 0)
    history = History([user("a")])
    history.extend([await recorder.chat(history), user("b")])
    await recorder.chat(history)

    (segment,) = recorder.segments
    assert history[1].content == "hi"
    assert segment.token_ids[segment.loss_mask].tolist() == [h, i, t.END] * 2


async def test_a_seed_fixes_the_reply_whatever_else_is_in_the_batch(served):
    await served.load_random()
    together = await served.generate_all([PROMPT[:9]] * 8, SAMPLING, first_seed=2**62)
    alone = await served.engine.generate(PROMPT[:9], SAMPLING, 2**62 + 3)
    assert alone.token_ids.tolist() == together[3].token_ids.tolist()
    assert len({tuple(completion.token_ids) for completion in together}) == 8


async def test_a_short_request_under_load_returns_before_the_long_ones(served):
    await served.load_bigram(ALWAYS_5)
    long_sampling = SamplingConfig(max_tokens=500)
    long_requests = [asyncio.create_task(served.engine.generate([9], long_sampling, seed)) for seed in range(4)]
    await served.engine.generate([9], ONE_TOKEN, 0)  # The long requests are running once this returns.

    short = await served.engine.generate([8], SamplingConfig(max_tokens=2), 0)
    assert short.token_ids.tolist() == [5, 5]
    assert not any(request.done() for request in long_requests)

    kept, *cancelled = long_requests
    for request in cancelled:
        request.cancel()
    await asyncio.wait(long_requests)
    assert len(kept.result().token_ids) == 500


async def test_scoring_does_not_queue_behind_the_requests_that_wait(served):
    await served.load_bigram(ALWAYS_5)
    sampling = SamplingConfig(max_tokens=50)
    requests = [asyncio.create_task(served.engine.generate([9], sampling, 0)) for _ in range(64)]
    await asyncio.wait(requests, return_when=asyncio.FIRST_COMPLETED)
    await served.engine.score(PROBE_TOKENS)
    finished_before_the_score = sum(request.done() for request in requests)
    await asyncio.gather(*requests)
    assert finished_before_the_score < 48


@pytest.mark.parametrize(
    "bad_prompt", [[], [t.VOCAB], [-1], [9] * t.CONTEXT], ids=["empty", "id too large", "negative id", "too long"]
)
async def test_a_bad_request_fails_alone(served, bad_prompt):
    await served.load_random()
    requests = [served.engine.generate(prompt, SAMPLING, 0) for prompt in (PROMPT[:9], bad_prompt)]
    good, bad = await asyncio.gather(*requests, return_exceptions=True)
    assert isinstance(bad, TaskError)
    assert served.gap(PROMPT[:9], good) < 1e-3


def faulty_buckets(buckets, fault, folder):
    if fault == "does not score":
        return t.buckets_of(t.perturbed(folder, 999))
    first_bucket, *other_buckets = buckets
    first_entry, *other_entries = first_bucket.entries
    replacements = {
        "missing": [],
        "unknown": [first_entry, first_entry._replace(name="extra.weight")],
        "misshapen": [first_entry._replace(shape=(2, 2))],
    }
    return [Bucket(replacements[fault] + other_entries, first_bucket.data), *other_buckets]


@pytest.mark.parametrize("fault", ["missing", "unknown", "misshapen", "does not score"])
async def test_after_a_bad_update_nothing_is_served(served, fault):
    await served.load_bigram(ALWAYS_5)
    model = t.perturbed(served.folder, 1)
    version = served.add_version(model)
    probe = probe_of(model, PROBE_TOKENS)
    good_buckets = t.buckets_of(model)
    bad_buckets = faulty_buckets(good_buckets, fault, served.folder)

    verified = served.verified()
    in_flight = asyncio.create_task(verified.generate([9], SamplingConfig(max_tokens=200), 0))
    await verified.generate([9], ONE_TOKEN, 0)
    with pytest.raises(WeightsError, match=fault):
        await verified.update(bad_buckets, version, probe)
    with pytest.raises(WeightsError, match=fault):
        await verified.generate([9], ONE_TOKEN, 0)
    with pytest.raises(WeightsError, match=fault):
        await in_flight

    # The same update without the fault is accepted.
    replacement = served.verified()
    await replacement.update(good_buckets, version, probe)
    assert served.gap([9], await replacement.generate([9], SAMPLING, 0)) < 1e-3


def memory_files_in_use():
    """The memory files with weights that this process or its children, such as vLLM's, have open or mapped."""
    if not psutil.LINUX:
        return []
    found = []
    this_process = psutil.Process()
    for process in [this_process, *this_process.children(recursive=True)]:
        folder = Path(f"/proc/{process.pid}")
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It has exited.
            found += (folder / "maps").read_text().splitlines()
            found += [os.path.realpath(descriptor) for descriptor in (folder / "fd").iterdir()]
    return [name for name in found if "memfd:rlray-weights" in name]


async def test_buckets_on_the_engines_device_are_loaded_and_then_freed(served):
    """A broadcast delivers such buckets. They reach vLLM through IPC on CUDA, and through memory files on a CPU."""
    gc.collect()  # The receivers of earlier tests are in reference cycles, and hold memory files.
    cuda_bytes = []
    for seed in range(4):
        model = t.perturbed(served.folder, seed)
        buckets = list(Weights(named_weights(model), torch.float32, 200_000).buckets(t.DEVICE))
        references = [weakref.ref(bucket.data) for bucket in buckets]
        await served.engine.load(buckets, served.add_version(model))
        del buckets
        assert served.gap(PROMPT, await served.engine.generate(PROMPT, SAMPLING, 0)) < 1e-3

        assert all(reference() is None for reference in references)
        assert memory_files_in_use() == []
        if t.DEVICE == "cuda":
            torch.cuda.ipc_collect()
            cuda_bytes.append(torch.cuda.memory_allocated())
    if t.DEVICE == "cuda":
        assert cuda_bytes[-1] <= cuda_bytes[1]


@pytest.mark.parametrize("engine_kind", ENGINE_KINDS_WITH_SLOW_VLLM)
async def test_an_fp32_head_under_bf16_tells_apart_logits_that_bf16_cannot(engine_kind, untied):
    model = t.bigram(untied, {None: {5: 64, 6: 64}})
    with torch.no_grad():  # A second active dimension adds 0.125 to token 6. Near 64, bf16 moves in steps of 0.5.
        model.model.embed_tokens.weight[:] = 1
        model.model.norm.weight[:] = 0
        model.model.norm.weight[:2] = 1
        model.lm_head.weight[:, 1] = 0
        model.lm_head.weight[6, 1] = 0.125
    expected = pytest.approx([-math.log1p(math.exp(-0.125))], abs=1e-4)

    served = Served(engine_kind, untied, dtype=torch.bfloat16, fp32_head=True)
    async with contextlib.aclosing(served.engine) as engine:
        await served.load(model)
        completion = await engine.generate([9], SamplingConfig(temperature=0, max_tokens=1), 0)
        assert completion.token_ids.tolist() == [6]
        assert completion.logprobs.tolist() == expected
        assert await engine.score([9, 6]) == expected
    assert learner_logprobs(served.spec, model, [9], completion, temperature=1.0) == expected

    bf16_head = t.spec_of(untied, dtype=torch.bfloat16, fp32_head=False)
    tie = pytest.approx([math.log(0.5)], abs=1e-4)
    assert learner_logprobs(bf16_head, model, [9], completion, temperature=1.0) == tie
