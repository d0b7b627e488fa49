"""Computes each recorded loss on the release's fixed groups. As a program it is one of two ranks: `PROJECT RANK`."""

import pickle
import sys
from pathlib import Path

from rlray import Config, History
from rlray.data.trajectory import Group, Segment, Trajectory, Turn
from rlray.learner.learner import Learner
from rlray.learner.ranks import Ranks
from rlray.models.spec import ModelSpec
from tests.groups import advantages_of
from tests.release.stored import FIXTURES, checkpoint_of, read_json

CASES = read_json(FIXTURES / "losses.json")


def read_groups(project):
    groups = []
    for group_id, episodes in enumerate(read_json(project / "golden" / "groups.json")):
        trajectories = []
        for seed, episode in enumerate(episodes):
            segments = [Segment(**columns) for columns in episode["segments"]]
            turns = [Turn(**turn) for turn in episode["turns"]]
            trajectories.append(Trajectory(seed, History(), segments, turns, "done", episode["reward"]))
        groups.append(Group(f"task-{group_id}", group_id, trajectories))
    return groups


def compute(project, case, ranks=None):
    """Returns the advantages, the metrics and the gradient of one case."""
    settings = case["settings"] | {"loss": {"type": "grpo"} | case["settings"]["loss"]}  # The release's default.
    config = Config(model=str(project / "base"), output="unused", **settings)
    spec = ModelSpec(project / "base", lora=config.lora)
    learner = Learner(config, spec, checkpoint_of(project, case["run"]), ranks)
    groups = read_groups(project)
    advantages = advantages_of(learner.with_kl_in_rewards(groups), config)
    metrics = learner.backward(groups, advantages)
    return advantages, metrics, learner.take_gradients()


def main(project, rank):
    ranks = Ranks.join(rank, 2, "127.0.0.1", str(project / "rendezvous"), 300)
    results = {name: compute(project, case, ranks) for name, case in CASES.items()}
    if rank == 0:
        (project / "results.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
