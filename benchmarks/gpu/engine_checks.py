"""Checks of the Transformers engine: the log-probs that it reports, and weight updates from the learner."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from benchmarks.gpu import inputs, reference
from benchmarks.gpu.inputs import LORA, TEMPERATURE
from benchmarks.gpu.learner_checks import BF16_FACTOR, attach_saved_adapter, save_model
from benchmarks.gpu.parts import Findings, Setup
from rlray import Config
from rlray.config import SamplingConfig
from rlray.engines.base import Completion
from rlray.engines.transformers import TransformersEngine
from rlray.engines.verified import VerifiedEngine
from rlray.errors import WeightsError
from rlray.learner.learner import Learner
from rlray.learner.publisher import make_probe
from rlray.models.spec import ModelSpec
from rlray.weights.checksums import checksums

# The largest gap of any token's log-prob in fp32. Sums in another order give about 1e-5, and TF32 about 5e-3.
FP32_LOGPROB_GAP = 5e-4
# Large enough that one step changes every tensor in bf16, and the log-probs far more than rounding does.
LEARNING_RATE = 1e-2
LORA_LEARNING_RATE = 4e-2
# The mean gap that one such step must open, or a missed update could pass for rounding.
MIN_LOGPROB_CHANGE = 0.2
# Small enough that even an adapter takes several buckets.
BUCKET_MB = 0.02


@dataclass(frozen=True)
class Reply:
    prompt: list[int]
    completion: Completion


@dataclass(frozen=True)
class PlainPolicy:
    """One weight version in plain Transformers."""

    fp32: PreTrainedModel
    bf16: PreTrainedModel

    @classmethod
    def load(cls, folder: Path) -> "PlainPolicy":
        return cls(reference.load(folder), reference.load(folder, torch.bfloat16))


def check_logprobs(setup: Setup, dtype: str, model: str = "tiny") -> Findings:
    """Sampled tokens have the log-probs of a plain pass, in a batch that shares prefixes and over a second turn."""
    folder = inputs.model_folder(setup, model)
    config = inputs.make_config(setup, folder, dtype, generators={"batching": {"max_size": 6}})

    async def two_turns() -> list[Reply]:
        async with _open_engine(config) as engine:
            # There are more requests than slots, so some prompts are read while other requests decode.
            prompts = _prompts(setup, count=8)
            first = await asyncio.gather(*(_generate(engine, p, 6 + 2 * i, seed=i) for i, p in enumerate(prompts)))
            prompts = [[*reply.prompt, *reply.completion.token_ids.tolist(), 7, 8, 9] for reply in first]
            second = await asyncio.gather(*(_generate(engine, p, 8, seed=i) for i, p in enumerate(prompts)))
        return [*first, *second]

    findings = Findings()
    _compare_logprobs(findings, asyncio.run(two_turns()), {0: PlainPolicy.load(folder)}, dtype)
    return findings


def check_weight_update(setup: Setup, dtype: str, lora: bool = False) -> Findings:
    """The engine follows two of the learner's steps with requests in flight, and refuses stale weights."""
    return asyncio.run(_check_weight_update(setup, dtype, lora))


async def _check_weight_update(setup: Setup, dtype: str, lora: bool) -> Findings:
    folder = inputs.model_folder(setup)
    sections = {"lora": LORA, "train": {"lr": LORA_LEARNING_RATE}} if lora else {"train": {"lr": LEARNING_RATE}}
    config = inputs.make_config(setup, folder, dtype, weights={"bucket_mb": BUCKET_MB}, **sections)
    learner = inputs.make_learner(config)
    policies = {0: PlainPolicy.load(folder)}
    initial_buckets = list(learner.weights().buckets())
    prompts = _prompts(setup, count=4)
    replies: list[Reply] = []

    async with _open_engine(config) as engine:
        # The object store delivers buckets in host memory, and a broadcast delivers them on the device.
        for version, device in ((1, "cpu"), (2, reference.DEVICE)):
            policies[version] = _train_one_step(setup, config, learner, version)
            buckets = list(learner.weights().buckets(device))
            probe = make_probe(learner, version, config.weights)
            in_flight = asyncio.gather(*(_generate(engine, p, 24, seed=i) for i, p in enumerate(prompts)))
            await _generate(engine, prompts[0], 3, seed=0)  # The others have begun by the time that this one ends.
            await engine.update(buckets, version, probe)
            replies += await in_flight

        try:
            await engine.update(initial_buckets, 3, probe)
        except WeightsError:
            refused_stale_weights = True
        else:
            refused_stale_weights = False

    findings = Findings()
    _compare_logprobs(findings, replies, policies, dtype)
    change = _plain_logprobs(replies, policies[2].fp32) - _plain_logprobs(replies, policies[1].fp32)
    findings.at_least("log-prob change of a step", change.abs().mean(), MIN_LOGPROB_CHANGE)
    findings.at_least("replies of two versions", sum(len(set(r.completion.versions)) > 1 for r in replies), 1)
    findings.at_least("stale weights refused", refused_stale_weights, 1)
    return findings


def check_kept_cache(setup: Setup) -> Findings:
    """With `weights.kv_cache: keep`, requests in flight continue on their cache, and later ones use none of it."""
    folder = inputs.model_folder(setup)
    config = inputs.make_config(setup, folder, "float32", train={"lr": LEARNING_RATE}, weights={"kv_cache": "keep"})
    learner = inputs.make_learner(config)
    models = {0: reference.load(folder), 1: _train_one_step(setup, config, learner, 1).fp32}
    prompts = _prompts(setup, count=4)

    async def across_an_update() -> list[Reply]:
        async with _open_engine(config) as engine:
            in_flight = asyncio.gather(*(_generate(engine, p, 48, seed=i) for i, p in enumerate(prompts)))
            await _generate(engine, prompts[0], 3, seed=0)
            await engine.update(list(learner.weights().buckets()), 1, make_probe(learner, 1, config.weights))
            later = await asyncio.gather(*(_generate(engine, p, 8, seed=i) for i, p in enumerate(prompts)))
            return [*await in_flight, *later]

    replies = asyncio.run(across_an_update())
    reported = torch.cat([torch.tensor(reply.completion.logprobs) for reply in replies])
    expected = torch.cat([_logprobs_on_one_cache(reply, models) for reply in replies])
    findings = Findings()
    findings.at_most("largest log-prob gap", (reported - expected).abs().max(), FP32_LOGPROB_GAP)
    findings.at_least("replies of two versions", sum(len(set(r.completion.versions)) > 1 for r in replies), 1)
    return findings


@torch.no_grad()
def _logprobs_on_one_cache(reply: Reply, models: Mapping[int, PreTrainedModel]) -> Tensor:
    """Plain Transformers decodes the reply, each token under its own version, and never drops `past_key_values`."""
    cache = None
    new_ids = reply.prompt
    logprobs = []
    for token_id, version in zip(reply.completion.token_ids.tolist(), reply.completion.versions.tolist(), strict=True):
        input_ids = torch.tensor([new_ids], device=reference.DEVICE)
        output = models[version](input_ids=input_ids, past_key_values=cache, use_cache=True)
        logprobs.append((output.logits[0, -1] / TEMPERATURE).log_softmax(0)[token_id].item())
        cache = output.past_key_values
        new_ids = [token_id]
    return torch.tensor(logprobs)


def check_exact_verification(setup: Setup, lora: bool = False) -> Findings:
    """In bf16 the engine notices that any one tensor is a unit in the last place away from what it has loaded."""
    sections = {"lora": LORA} if lora else {}
    config = inputs.make_config(setup, inputs.model_folder(setup), "bfloat16", **sections)
    weights = inputs.make_learner(config).weights()
    # The learner sums in host memory, and a generator that got a broadcast sums on its GPU.
    learner_checksums = checksums(weights.buckets())
    buckets = list(weights.buckets(reference.DEVICE))

    async def count_unnoticed() -> int:
        unnoticed = 0
        async with _open_engine(config) as verified:
            await verified.update(buckets, 1, None, learner_checksums)
            for bucket in buckets:
                for name, tensor in bucket.tensors():
                    bits = tensor.view(-1).view(torch.int16)
                    bits[0] += 1
                    if await verified.engine.differing_tensors(buckets, checksums(buckets)) != [name]:
                        unnoticed += 1
                    bits[0] -= 1
        return unnoticed

    findings = Findings()
    findings.at_most("missed updates that pass", asyncio.run(count_unnoticed()), 0)
    return findings


def _train_one_step(setup: Setup, config: Config, learner: Learner, step: int) -> PlainPolicy:
    """Returns the new version, read from the files that the learner saves and so not through its buckets."""
    batch = inputs.random_episodes(inputs.workload_of(setup, "check"), inputs.shape_of(setup, "tiny").vocabulary, step)
    learner.step(*inputs.as_groups(batch), step)
    saved = save_model(setup, learner)
    if not config.lora.rank:
        return PlainPolicy.load(saved)
    # The engine merges the adapter into its base. The fp32 reference keeps the two apart.
    unmerged = reference.load(Path(config.model))
    attach_saved_adapter(unmerged, saved)
    return PlainPolicy(unmerged, reference.load(saved, torch.bfloat16))


@contextlib.asynccontextmanager
async def _open_engine(config: Config) -> AsyncIterator[VerifiedEngine]:
    spec = ModelSpec.from_config(config)
    async with contextlib.aclosing(TransformersEngine(spec, config.generators.batching)) as engine:
        yield VerifiedEngine(engine, spec.shapes(), keep_cache=config.weights.kv_cache == "keep")


def _prompts(setup: Setup, count: int) -> list[list[int]]:
    """Prompts of different lengths that begin alike. The lengths are odd, so CUDA's kernels have to pad masks."""
    random = np.random.default_rng(0)
    vocabulary = inputs.shape_of(setup, "tiny").vocabulary
    common = random.integers(vocabulary, size=33).tolist()
    return [common + random.integers(vocabulary, size=4 * index).tolist() for index in range(count)]


async def _generate(engine: VerifiedEngine, prompt: list[int], max_tokens: int, seed: int) -> Reply:
    sampling = SamplingConfig(temperature=TEMPERATURE, max_tokens=max_tokens)
    return Reply(prompt, await engine.generate(prompt, sampling, seed))


def _plain_logprobs(replies: Sequence[Reply], model: PreTrainedModel) -> Tensor:
    """The log-probs of all sampled tokens, end to end."""
    parts = [reference.reply_logprobs(model, r.prompt, r.completion.token_ids.tolist(), TEMPERATURE) for r in replies]
    return torch.cat(parts)


def _compare_logprobs(
    findings: Findings, replies: Sequence[Reply], policies: Mapping[int, PlainPolicy], dtype: str
) -> None:
    """Compares each token's reported log-prob with a plain pass under the version that it names."""
    reported = torch.cat([torch.tensor(reply.completion.logprobs) for reply in replies])
    versions = torch.cat([torch.tensor(reply.completion.versions) for reply in replies])

    def by_version(models: Mapping[int, PreTrainedModel]) -> Tensor:
        logprobs = torch.full_like(reported, torch.nan)
        for version, model in models.items():
            logprobs = torch.where(versions == version, _plain_logprobs(replies, model), logprobs)
        return logprobs

    expected = by_version({version: policy.fp32 for version, policy in policies.items()})
    gaps = (reported - expected).abs()
    if dtype == "float32":
        findings.at_most("largest log-prob gap", gaps.max(), FP32_LOGPROB_GAP)
    else:
        plain_gaps = (by_version({version: policy.bf16 for version, policy in policies.items()}) - expected).abs()
        findings.at_most("mean log-prob gap", gaps.mean(), BF16_FACTOR * plain_gaps.mean())
