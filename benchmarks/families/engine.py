"""Measures how far vLLM is from plain Transformers after a weight update, for the model in one folder.

    python -m benchmarks.families.engine FOLDER

The last line is JSON: `gap`, the largest difference in a token's log-prob in fp32, or the `reason` why vLLM refuses.
"""

import asyncio
import contextlib
import json
import random
import sys
from pathlib import Path

import torch

from rlray.config import BatchingConfig, GeneratorsConfig, SamplingConfig
from rlray.engines.verified import VerifiedEngine
from rlray.engines.vllm import VllmEngine
from rlray.engines.vllm_check import check_vllm
from rlray.errors import UserError
from rlray.models.device import own_device
from rlray.models.spec import ModelSpec, named_weights
from rlray.weights.buckets import Bucket, Weights
from tests.families import load_reference
from tests.tiny import plain_logprobs, worst_gap

SAMPLING = SamplingConfig(temperature=0.8, max_tokens=12)
LONGEST_SEQUENCE = 512


@torch.no_grad()
def make_update(spec: ModelSpec, reference: torch.nn.Module, seed: int) -> list[Bucket]:
    """Changes every tensor of `reference` that a learner would send, and returns those as it would."""
    generator = torch.Generator().manual_seed(seed)
    all_weights = named_weights(reference)
    weights = {name: all_weights[name] for name in spec.shapes()}
    for tensor in weights.values():
        if tensor.is_floating_point():
            tensor += 0.02 * torch.randn(tensor.shape, generator=generator)
    return list(Weights(weights, spec.dtype, 2**20).buckets())


async def largest_gap(engine: VllmEngine, spec: ModelSpec, reference: torch.nn.Module, version: int) -> float:
    """Scores a sequence, and samples replies to prompts that share a prefix. The longest fills the context."""
    length = min(spec.context, LONGEST_SEQUENCE) - SAMPLING.max_tokens
    token_ids = random.Random(0).choices(range(3, 250), k=length)
    prompts = [token_ids[:1], token_ids[:40], token_ids[:90], token_ids]
    replies = await asyncio.gather(*(engine.generate(prompt, SAMPLING, seed) for seed, prompt in enumerate(prompts)))

    scores = zip(await engine.score(token_ids), plain_logprobs(reference, token_ids)[1:], strict=True)
    gaps = [abs(found - expected) for found, expected in scores]
    for prompt, reply in zip(prompts, replies, strict=True):
        sequence = [*prompt, *reply.token_ids.tolist()]
        recorded = (sequence, reply.logprobs.tolist(), reply.versions.tolist())
        gaps.append(worst_gap({version: reference}, *recorded, SAMPLING.temperature))
    return torch.tensor(gaps).max().item()  # Unlike Python's `max`, this passes a NaN on.


async def measure(folder: Path) -> float:
    """Loads two versions, since the second replaces what a reload made and the first what the start did."""
    spec = ModelSpec(folder, own_device())
    reference = load_reference(folder)
    config = GeneratorsConfig(batching=BatchingConfig(max_size=8))
    try:
        engine = VllmEngine(spec, config, gpus=0.1)
    except RuntimeError:  # The cause is only in vLLM's log, and a rehearsal may name it.
        await check_vllm(spec, config, gpus=0.1)
        raise
    gaps = []
    async with contextlib.aclosing(engine):
        verified = VerifiedEngine(engine, spec.shapes())
        for version in (1, 2):
            await verified.update(make_update(spec, reference, seed=version), version, probe=None)
            gaps.append(await largest_gap(engine, spec, reference, version))
    return torch.tensor(gaps).max().item()


def main() -> None:
    try:
        result = {"gap": asyncio.run(measure(Path(sys.argv[1])))}
    except UserError as error:
        result = {"reason": str(error)}
    print(json.dumps(result))


if __name__ == "__main__":
    main()
