"""Sends a weight version to the generators, with the probe that they verify it by."""

import random

import torch
from torch import Tensor

from rlray.config import WeightsConfig
from rlray.learner.learner import Learner
from rlray.weights.update import PolicyVersion, Probe, Sender, Sent

PROBE_TOKENS = 16
# The default of `weights.probe_tolerance`, by the precision that the model computes in.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.2}


def send_weights(learner: Learner, sender: Sender, version: PolicyVersion, lasting: bool) -> Sent | None:
    """Gathers the weights to rank 0, which gives them to the transport. Returns None on the other ranks.

    Each tensor is gathered only when the transport reads it. A transport may read the weights twice, or stop halfway
    when a broadcast fails, so rank 0 announces each tensor's name to the other ranks, and then the end.
    """
    ranks = learner.ranks
    if ranks.rank > 0:
        for name in iter(ranks.broadcast, None):
            learner.full_tensor(name)
        return None

    def gather(name: str) -> Tensor:
        return learner.full_tensor(ranks.broadcast(name))

    sent = sender.send(version, learner.weights(gather).stage(), lasting)
    ranks.broadcast(None)
    return sent


def make_probe(learner: Learner, version: int, config: WeightsConfig) -> Probe:
    """Scores a short random sequence. Its tokens differ by version, to reach many rows of the embedding and head."""
    spec = learner.model.spec
    token_ids = random.Random(version).choices(range(spec.vocab_size), k=PROBE_TOKENS)
    return Probe(token_ids, learner.score(token_ids), config.probe_tolerance or TOLERANCES[spec.dtype])
