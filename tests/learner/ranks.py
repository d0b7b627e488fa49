"""A program that runs a learner on two real ranks over gloo, for test_ranks.py: `python -m ... FOLDER RANK`."""

import pickle
import sys
from pathlib import Path

import torch

from rlray.learner import sharding
from rlray.learner.learner import Learner
from rlray.learner.ranks import Ranks, on_every_rank
from rlray.store.run_folder import RunFolder
from tests.groups import backward, gradient_of


@on_every_rank
def look(self):
    """The gradient, which is then dropped, and how many elements each rank holds."""
    parameters = [parameter for parameter in self.model.module.parameters() if parameter.requires_grad]
    gradient = gradient_of(self.model.module)
    return gradient, self.team.collect(sum(sharding.local(parameter).numel() for parameter in parameters))


def lead(case, team):
    learner = Learner(case["config"], case["spec"], case.get("checkpoint"), team)
    results = {"shares": learner.model.shares_prefixes, "gradients": [], "steps": []}
    for batch in case.get("gradients", []):
        results["gradients"].append((backward(learner, *batch), *learner.look()))
    if "penalised" in case:
        results["penalised"] = learner.with_kl_in_rewards(case["penalised"])[1]
    for batch in case.get("steps", []):
        results["steps"].append(learner.step(*batch, 1))
    results["weights"] = {name: t for bucket in learner.weights().buckets() for name, t in bucket.tensors()}
    results["probe"] = learner.score([5, 6, 7, 8])
    if "save" in case:
        learner.save(RunFolder(case["save"]).root)
    if "model" in case:
        learner.save_model(RunFolder(case["model"]).root)
    return results


def main(folder, rank):
    Learner.look = look
    team = Ranks.join(rank, 2, "127.0.0.1", str(folder / "meeting"), 300)
    results = {}
    for name, case in pickle.loads((folder / "cases").read_bytes()).items():
        if rank == 0:
            results[name] = lead(case, team)
            team.share(None)
            continue
        team.share()
        learner = Learner(case["config"], case["spec"], team=team)
        while order := team.share():  # As `follow` does, but each case has a config of its own.
            getattr(learner, order[0])(*order[1], **order[2])
    if rank == 0:
        torch.save(results, folder / "results")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
