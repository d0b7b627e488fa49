"""Turns the learner's weights into a snapshot that generators can fetch and prove."""

import random

import torch

from rlray.config.schema import WeightsConfig
from rlray.learner.model import PolicyModel
from rlray.models.spec import named_weights
from rlray.weights.buckets import make_buckets
from rlray.weights.snapshot import Probe, Snapshot, Stamp, Transport

PROBE_TOKENS = 16
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.2}


def take_snapshot(
    model: PolicyModel, stamp: Stamp, config: WeightsConfig, transport: Transport, probed: bool
) -> Snapshot:
    buckets = make_buckets(named_weights(model.module), model.spec.dtype, int(config.bucket_mb * 2**20))
    handles = [transport.put(bucket) for bucket in buckets]
    if not probed:
        return Snapshot(stamp, handles)
    # Other tokens each time, so that over a run the probe reaches many rows of the embedding and the head.
    token_ids = random.Random(stamp.version).choices(range(model.spec.vocab_size), k=PROBE_TOKENS)
    tolerance = config.probe_tolerance or TOLERANCES[model.spec.dtype]
    return Snapshot(stamp, handles, Probe(token_ids, model.score(token_ids), tolerance))
