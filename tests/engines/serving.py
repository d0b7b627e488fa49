"""A real engine for tests, with plain Transformers models as the reference for what it should compute."""

import pytest

from rlray.config import BatchingConfig, GeneratorsConfig
from rlray.engines.transformers import TransformersEngine
from rlray.engines.vllm import VllmEngine
from rlray.weights.update import Probe
from tests import tiny as t
from tests.marks import needs_vllm

ENGINE_KINDS = ["transformers", pytest.param("vllm", marks=needs_vllm)]
# For tests that would start vLLM for themselves alone, which takes about half a minute.
ENGINE_KINDS_WITH_SLOW_VLLM = ["transformers", pytest.param("vllm", marks=[needs_vllm, pytest.mark.slow])]


def start_engine(kind, spec):
    batching = BatchingConfig(max_size=8)
    if kind == "vllm":
        return VllmEngine(spec, GeneratorsConfig(batching=batching), gpus=0.1)
    return TransformersEngine(spec, batching)


def probe_of(model, token_ids):
    return Probe(token_ids, t.plain_logprobs(model, token_ids)[1:], 1e-3)


def logprob_gap(models, prompt, completion, temperature):
    """The largest difference between a completion's log-probs and those of `models[version]` for each token."""
    token_ids = [*prompt, *completion.token_ids.tolist()]
    return t.worst_gap(models, token_ids, completion.logprobs.tolist(), completion.versions.tolist(), temperature)
