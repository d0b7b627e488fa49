"""Reserves room for the actors with placement groups, and follows the nodes as they come and go."""

import logging
import time
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rlray.cluster.resources import Layout, Need, Needs, NoCapacityError, Node, describe, make_layout, needs_of
from rlray.config import Config
from rlray.errors import UserError

logger = logging.getLogger(__name__)
NODE_LABEL = "ray.io/node-id"
# Ray's account of free resources lags, as after a run that has just ended.
SETTLING_SECONDS = 4


class Reservation:
    """A placement group: all of its bundles are reserved together, or none."""

    def __init__(self, need: Need, count: int = 1, nodes: list[str] | None = None) -> None:
        self._need, self.nodes = need, nodes or []
        bundle = {"CPU": need.cpus} | ({"GPU": need.gpus} if need.gpus else {})
        selectors = [need.labels | ({NODE_LABEL: nodes[index]} if nodes else {}) for index in range(count)]
        try:
            self._group: PlacementGroup = placement_group([bundle] * count, "PACK", bundle_label_selector=selectors)
        except ValueError as error:
            raise UserError(f"Ray refuses the labels {need.labels}: {error}") from None

    @property
    def reserved(self) -> bool:
        return bool(placement_group_table(self._group)["state"] == "CREATED")

    def wait(self, timeout: float) -> None:
        self._group.wait(timeout)

    def options(self, index: int = 0) -> dict[str, Any]:
        strategy = PlacementGroupSchedulingStrategy(self._group, index)
        return {"num_cpus": self._need.cpus, "num_gpus": self._need.gpus, "scheduling_strategy": strategy}

    def release(self) -> None:
        remove_placement_group(self._group)


def beside_the_driver() -> dict[str, Any]:
    """For the buffer: that node has the data files, and outlives the workers."""
    return {"num_cpus": 0, "label_selector": {NODE_LABEL: ray.get_runtime_context().get_node_id()}}


class Placement:
    """Refuses at once what cannot fit, unless the run may wait for an autoscaler."""

    def __init__(self, config: Config, training: bool) -> None:
        self._config, self._training = config, training
        self._count = 1 if config.generators.count == "auto" else config.generators.count
        self.plan: Layout | None = None
        """None while the nodes cannot hold the learner and a generator."""
        self._reviewed: list[Node] | None = None
        deadline = time.monotonic() + SETTLING_SECONDS
        while not self._survey(settled=time.monotonic() > deadline):
            time.sleep(0.5)

    def _survey(self, settled: bool) -> bool:
        free = available_resources_per_node()
        self._others: dict[str, dict[str, float]] = {}
        everything = self.nodes()
        self._others = {
            node.id: {"CPU": node.cpus - free[node.id].get("CPU", 0), "GPU": node.gpus - free[node.id].get("GPU", 0)}
            for node in everything
            if node.id in free
        }
        # A cluster whose GPUs are all taken is still one with GPUs, and the run must not slip onto its CPUs.
        self.needs: Needs = needs_of(self._config, everything, self._training)
        if not settled and any(taken["GPU"] for taken in self._others.values()):
            return False
        try:
            self.plan = make_layout(self.needs, self.nodes(), self._count)
        except NoCapacityError as error:
            if not settled and self.nodes() != everything:
                return False
            if not self._config.cluster.wait:
                raise NoCapacityError(f"{error} To wait for an autoscaler, set cluster.wait.") from None
            logger.info("%s Waiting for the cluster to grow.", error)
            self.review()
        return True

    def nodes(self) -> list[Node]:
        nodes = []
        for node in (node for node in ray.nodes() if node["Alive"]):
            taken = self._others.get(node["NodeID"], {})
            cpus, gpus = (node["Resources"].get(name, 0) - taken.get(name, 0) for name in ("CPU", "GPU"))
            nodes.append(Node(node["NodeID"], cpus, gpus, node["Labels"]))
        return nodes

    def review(self) -> None:
        """Plans anew if the nodes have changed. For many CPUs that is slow."""
        if (nodes := self.nodes()) == self._reviewed:
            return
        self._reviewed = nodes
        try:
            self.plan = make_layout(self.needs, nodes, 1)
        except NoCapacityError:
            self.plan = None

    def check(self, generators: int) -> None:
        if not self._config.cluster.wait:
            make_layout(self.needs, self.nodes(), generators)

    def shortage(self) -> str:
        return describe(self.needs, self.nodes(), 1)

    @property
    def automatic_count(self) -> int:
        return len(self.plan.generators) if self.plan and self.needs.generator.gpus else 1

    def busiest(self, generators: int) -> int:
        """Without staleness the learner and the generators take turns."""
        if self.plan is None:
            return self.needs.ranks + generators
        return self.plan.busiest(generators, in_turns=not self._config.train.max_staleness)

    def reserve_for_the_learner(self) -> Reservation:
        """On the planned nodes, so that the planned generators fit; or wherever Ray finds room in the end."""
        room = Reservation(self.needs.rank, self.needs.ranks, self.plan.ranks if self.plan else None)
        if self.plan:
            room.wait(SETTLING_SECONDS)  # Before any generator can take its place.
        return room

    def lost(self, room: Reservation) -> bool:
        return not set(room.nodes) <= {node.id for node in self.nodes()}
