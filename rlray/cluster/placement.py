"""How the actors share the cluster's GPUs and a node's cores."""

import os
from dataclasses import dataclass

from rlray.config import Config
from rlray.errors import UserError


@dataclass(frozen=True)
class Placement:
    gpus: float
    """For the learner and for each generator."""
    gpu_memory: float
    """The share of its GPU that vLLM may fill."""
    busy_actors: int
    """How many compute at the same time."""

    def threads(self) -> int:
        """Ray does not confine threads, and too many of them slow every actor on the node."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return max(1, cores // self.busy_actors)


def place(config: Config, generators: int, learners: int, gpus: float) -> Placement:
    """One GPU each; or one GPU shared by a learner and a generator; or none where the cluster has none."""
    wanted = generators + learners
    # Without staleness the learner and the generators take turns.
    busy = wanted if config.train.max_staleness else generators
    if gpus == 0:
        return Placement(0, 0.9, busy)
    if gpus >= wanted:
        return Placement(1, 0.9, busy)
    if generators == learners == 1:
        return Placement(0.5, 0.3, busy)
    raise UserError(f"{generators} generators and {learners} learner want {wanted} GPUs, but the cluster has {gpus:g}")
