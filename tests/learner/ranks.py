"""One rank of a learner on two real ranks over gloo, for test_ranks.py: `python -m ... FOLDER RANK`."""

import pickle
import sys
from pathlib import Path

import torch

from rlray.learner import sharding
from rlray.learner.learner import Learner
from rlray.learner.ranks import Ranks
from rlray.learner.shares import LocalTokens
from rlray.store.run_folder import RunFolder
from tests.groups import flat_gradient, streamed_gradient


class WatchedTokens(LocalTokens):
    """Notes which episodes this rank loads."""

    def __init__(self):
        self.loaded = []

    def segments(self, episodes):
        self.loaded += [(episode.group.id, episode.index) for episode in episodes]
        return super().segments(episodes)


def run_case(case, ranks):
    learner = Learner(case["config"], case["spec"], case.get("checkpoint"), ranks)
    trained = [parameter for parameter in learner.model.module.parameters() if parameter.requires_grad]
    results = {
        "shares": learner.model.shares_prefixes,
        "held": ranks.all_gather(sum(sharding.local(parameter).numel() for parameter in trained)),
        "gradients": [],
        "loaded": [],
        "steps": [],
    }
    for groups, advantages in case.get("gradients", []):
        tokens = WatchedTokens()
        metrics = learner.backward(groups, advantages, tokens)
        results["gradients"].append((metrics, flat_gradient(learner)))
        results["loaded"].append(ranks.all_gather(tokens.loaded))
    if "streamed" in case:
        results["streamed"] = [streamed_gradient(learner, case["config"], parts) for parts in case["streamed"]]
    if "penalised" in case:
        groups = learner.with_kl_in_rewards(case["penalised"])
        metrics = learner.backward([], [])
        results["penalised"] = ([reward for group in groups for reward in group.rewards], metrics)
    for groups, advantages in case.get("steps", []):
        results["steps"].append(learner.step(groups, advantages, 1))
    staged = learner.stage_weights()
    if staged:
        results["weights"] = {name: tensor for bucket in staged.buckets() for name, tensor in bucket.tensors()}
    results["probe"] = learner.score([5, 6, 7, 8])
    if "save" in case:
        learner.stage_checkpoint().add_to_checkpoint(RunFolder(case["save"]).root)
    if "model" in case:
        learner.stage_model().write(RunFolder(case["model"]).root)
    return results


def main(folder, rank):
    ranks = Ranks.join(rank, 2, "127.0.0.1", str(folder / "rendezvous"), 300)
    cases = pickle.loads((folder / "cases").read_bytes())
    results = {name: run_case(case, ranks) for name, case in cases.items()}
    if rank == 0:
        torch.save(results, folder / "results")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
