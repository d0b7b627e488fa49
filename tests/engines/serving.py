"""A real engine for tests, with plain Transformers models as the reference for what it should compute."""

from unittest import mock

import pytest
import torch

from rlray.config import BatchingConfig, GeneratorsConfig
from rlray.engines.transformers import TransformersEngine
from rlray.engines.vllm import VllmEngine
from rlray.weights.buckets import Bucket
from rlray.weights.update import Probe
from tests import tiny as t
from tests.marks import needs_vllm

ENGINE_KINDS = ["transformers", pytest.param("vllm", marks=needs_vllm)]
# For tests that would start vLLM for themselves alone, which takes about half a minute.
ENGINE_KINDS_WITH_SLOW_VLLM = ["transformers", pytest.param("vllm", marks=[needs_vllm, pytest.mark.slow])]


def start_engine(kind, spec, **vllm_arguments):
    batching = BatchingConfig(max_size=8)
    if kind == "vllm":
        with mock.patch("rlray.engines.vllm_settings.WORKER_EXTENSION", "tests.engines.faulty_worker.FaultyWorker"):
            return VllmEngine(spec, GeneratorsConfig(batching=batching, vllm=vllm_arguments), gpus=0.1)
    return TransformersEngine(spec, batching)


def probe_of(model, token_ids):
    return Probe(token_ids, t.plain_logprobs(model, token_ids)[1:], 1e-3)


def logprob_gap(models, prompt, completion, temperature):
    """The largest difference between a completion's log-probs and those of `models[version]` for each token."""
    token_ids = [*prompt, *completion.token_ids.tolist()]
    return t.worst_gap(models, token_ids, completion.logprobs.tolist(), completion.versions.tolist(), temperature)


def nudged(buckets, part_of_name):
    """A copy in which each tensor with this in its name has one element a unit in the last place up, and one down."""
    copies = [Bucket(bucket.entries, bucket.data.copy()) for bucket in buckets]
    tensors = [tensor for bucket in copies for name, tensor in bucket.tensors() if part_of_name in name]
    assert tensors
    for tensor in tensors:
        bits = tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int32)
        # In a matrix they are in the same column, where a plain sum would not change.
        elements = bits.view(-1, bits.shape[-1])[:, 3] if bits.dim() > 1 else bits
        elements[1] += 1
        elements[2 % len(elements)] -= 1
    return copies


async def update_with_fault(verified, buckets, part_of_name, vllm_layer, only_packed_copy=False):
    """Runs an update with an injected fault: once the engine has loaded it, some tensors get their old values back."""
    engine = verified.engine
    load = engine.load

    async def faulty_load(*arguments):
        if isinstance(engine, VllmEngine):
            await engine._llm.collective_rpc("remember_layer", args=(vllm_layer,))
            await load(*arguments)
            await engine._llm.collective_rpc("restore_layer", args=(only_packed_copy,))
        else:
            state = engine._model.state_dict()
            old = {name: tensor.clone() for name, tensor in state.items() if part_of_name in name}
            await load(*arguments)
            engine._model.load_state_dict(old, strict=False)

    with mock.patch.object(engine, "load", faulty_load):
        await verified.update(buckets, 2, None)
