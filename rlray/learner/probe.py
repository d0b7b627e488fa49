"""The probe with which a generator proves that it has a version right."""

import random

import torch

from rlray.config import WeightsConfig
from rlray.learner.learner import Learner
from rlray.weights.update import Probe

PROBE_TOKENS = 16
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.2}


def make_probe(learner: Learner, version: int, config: WeightsConfig) -> Probe:
    spec = learner.model.spec
    # Other tokens each time, so that over a run the probe reaches many rows of the embedding and the head.
    token_ids = random.Random(version).choices(range(spec.vocab_size), k=PROBE_TOKENS)
    return Probe(token_ids, learner.score(token_ids), config.probe_tolerance or TOLERANCES[spec.dtype])
