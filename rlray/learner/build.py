"""Assembles a learner's rank from a config."""

import gc
from typing import NoReturn

from rlray.config import Config
from rlray.learner.learner import Learner
from rlray.learner.ranks import Ranks
from rlray.models.device import keep_to_share, own_device
from rlray.models.spec import ModelSpec
from rlray.weights.broadcast import BroadcastSender, Receivers
from rlray.weights.object_store import ObjectStore, StoreSender
from rlray.weights.rendezvous import Address, Rendezvous
from rlray.weights.update import Sender


def form_team(config: Config, rank: int, host: str, meeting: Rendezvous | Address | None, gpus: float) -> Ranks:
    keep_to_share(gpus)
    if meeting is None:
        return Ranks()
    # The supervisor holds the deadlines. A rank waits for rank 0 for as long as that may wait for anything else.
    timeout = config.cluster.wait + 2 * config.recovery.start_timeout + config.recovery.progress_timeout
    return Ranks.join(rank, config.learner.workers, host, meeting, timeout)


def make_sender(config: Config, store: ObjectStore, audience: Receivers, host: str) -> Sender:
    if config.weights.transport == "object_store":
        return StoreSender(store, config.weights.deltas)
    return BroadcastSender(
        audience, StoreSender(store, deltas=False), host, own_device(), config.weights.broadcast_timeout
    )


def follow(config: Config, team: Ranks) -> NoReturn:
    """The life of a rank above 0. It ends with its process, or with a RuntimeError when another rank is gone."""
    spec, learner = ModelSpec.from_config(config), None
    while True:
        name, args, options = team.share()
        if name == "__init__":
            del learner
            gc.collect()  # FSDP's hooks keep the old shards in a cycle.
            learner = Learner(config, spec, team=team)
        else:
            getattr(learner, name)(*args, **options)
