"""Sends each weight version to the generators, with what they verify it by, while the learner trains the next step."""

import random
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch

from rlray.buffer.messages import SetMetrics
from rlray.buffer.service import BufferService
from rlray.config import WeightsConfig
from rlray.learner.background import Background
from rlray.learner.learner import Learner
from rlray.learner.shares import Wait
from rlray.weights.buckets import StagedWeights
from rlray.weights.checksums import checksums
from rlray.weights.update import PolicyVersion, Probe, Sender, WeightUpdate

PROBE_TOKENS = 16
# The default of `weights.probe_tolerance`, by the precision that the model computes in.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.2}


@dataclass(frozen=True)
class _StagedVersion:
    version: PolicyVersion
    weights: StagedWeights | None
    probe: Probe | None


class Publisher:
    """All ranks call the same methods. Only rank 0 gets the staged copy, and so only it sends anything.

    Its host memory holds one version in the compute precision, or two with deltas.
    """

    def __init__(self, config: WeightsConfig, sender: Sender, buffer: BufferService, wait: Wait) -> None:
        self._config = config
        self._sender = sender
        self._buffer = buffer
        self._wait = wait
        self._background = Background("publisher")
        self._staged: _StagedVersion | None = None

    @property
    def sending(self) -> Future[None]:
        """Done once the staged version has been announced and its step reported."""
        return self._background.job

    def stage(self, learner: Learner, version: PolicyVersion, probed: bool) -> None:
        """Copies the learner's weights. It first waits until the version before has been sent."""
        self._background.wait()
        self._staged = None  # Frees that version's memory for this one, unless the sender keeps it for deltas.
        weights = learner.stage_weights()
        probe = make_probe(learner, version.number, self._config) if probed else None
        if weights is not None:
            self._staged = _StagedVersion(version, weights, probe)

    def stage_without_weights(self, learner: Learner, version: PolicyVersion) -> None:
        """As `stage`, for a version that nothing will sample from."""
        self._background.wait()
        self._staged = _StagedVersion(version, None, None) if learner.ranks.rank == 0 else None

    def send(
        self, evaluate: bool, losses: SetMetrics, report: Callable[[dict[str, Any]], None] = lambda metrics: None
    ) -> None:
        """Starts sending the staged version. Once it is announced, `report` gets the transport's metrics."""
        if self._staged is not None:
            self._background.start(lambda: report(self._send(lasting=evaluate, evaluate=evaluate, losses=losses)))

    def tend(self) -> None:
        """Raises if sending has failed. Sends the staged version again if a generator has no way to get it."""
        self._background.check()
        has_weights = self._staged is not None and self._staged.weights is not None
        if has_weights and self.sending.done() and self._sender.missed_someone():
            self._background.start(self._resend)

    def close(self, timeout: float) -> None:
        self._background.close(timeout)

    def _resend(self) -> None:
        self._send(lasting=True, evaluate=False, losses={})

    def _send(self, lasting: bool, evaluate: bool, losses: SetMetrics) -> dict[str, Any]:
        """Lasting weights stay available to generators that come later, as those of an evaluation must."""
        staged = self._staged
        assert staged is not None
        if staged.weights is None:
            self._wait(self._buffer.publish(WeightUpdate(staged.version, None, is_sampled=False), evaluate, losses))
            return {"weight_transport": None, "weight_bytes": 0, "send_seconds": 0.0}
        began = time.monotonic()
        tensor_checksums = checksums(staged.weights.buckets())
        sent = self._sender.send(staged.version, staged.weights, lasting)
        update = WeightUpdate(staged.version, sent.refs, staged.probe, tensor_checksums)
        self._wait(self._buffer.publish(update, evaluate, losses))
        return {"weight_transport": sent.transport, "weight_bytes": sent.size, "send_seconds": time.monotonic() - began}


def make_probe(learner: Learner, version: int, config: WeightsConfig) -> Probe:
    """Scores a short random sequence. Its tokens differ by version, to reach many rows of the embedding and head."""
    spec = learner.model.spec
    token_ids = random.Random(version).choices(range(spec.vocab_size), k=PROBE_TOKENS)
    return Probe(token_ids, learner.score(token_ids), config.probe_tolerance or TOLERANCES[spec.dtype])
