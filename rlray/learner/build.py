"""Assembles one rank of the learner from a config."""

from rlray.config import Config
from rlray.learner.ranks import Ranks
from rlray.models.device import keep_freed_memory, keep_to_share, own_device
from rlray.weights.broadcast import BroadcastSender, Receivers
from rlray.weights.object_store import ObjectStore, StoreSender
from rlray.weights.rendezvous import Address, Rendezvous
from rlray.weights.update import Sender


def join_ranks(config: Config, rank: int, host: str, rendezvous: Rendezvous | Address | None, gpus: float) -> Ranks:
    """Waits for all ranks to connect. A single rank has no rendezvous."""
    keep_to_share(gpus)
    keep_freed_memory()
    if rendezvous is None:
        return Ranks()
    # The supervisor enforces the deadlines. A rank waits for rank 0 as long as rank 0 may wait for anything else.
    timeout = config.cluster.wait + 2 * config.recovery.start_timeout + config.recovery.progress_timeout
    return Ranks.join(rank, config.learner.workers, host, rendezvous, timeout)


def make_sender(config: Config, store: ObjectStore, receivers: Receivers, host: str) -> Sender:
    """The learner's end of `weights.transport`. An `auto` that `fit_config` has not settled is the object store."""
    if config.weights.transport != "collective":
        return StoreSender(store, config.weights.deltas)
    fallback = StoreSender(store, deltas=False)
    return BroadcastSender(receivers, fallback, host, own_device(), config.weights.broadcast_timeout)
