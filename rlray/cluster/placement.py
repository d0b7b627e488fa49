"""Reads the cluster's nodes, and reserves resources on them with Ray's placement groups."""

import time
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rlray.cluster.ray_internals import free_resources_by_node
from rlray.cluster.resources import Capacity, Need, NoCapacityError, Node, make_layout, needs_of
from rlray.config import Config
from rlray.errors import UserError

NODE_LABEL = "ray.io/node-id"
# Ray's account of free resources lags by up to this long, for instance after a run that has just ended.
SETTLING_SECONDS = 4


class Reservation:
    """A placement group with one bundle for each actor. Ray reserves all of its bundles together, or none."""

    def __init__(self, need: Need, count: int = 1, nodes: list[str] | None = None) -> None:
        """With `nodes`, each bundle is pinned to its node. Otherwise Ray chooses."""
        self._need = need
        bundle = {"CPU": need.cpus}
        if need.gpus:
            bundle["GPU"] = need.gpus
        if nodes:
            selectors = [need.labels | {NODE_LABEL: node} for node in nodes]
        else:
            selectors = [dict(need.labels) for _ in range(count)]
        try:
            self._group: PlacementGroup = placement_group([bundle] * count, "PACK", bundle_label_selector=selectors)
        except ValueError as error:
            raise UserError(f"Ray refuses the labels {need.labels}: {error}") from None

    def is_granted(self) -> bool:
        return bool(placement_group_table(self._group)["state"] == "CREATED")

    def wait(self, timeout: float) -> None:
        self._group.wait(timeout)

    def actor_options(self, bundle_index: int = 0) -> dict[str, Any]:
        strategy = PlacementGroupSchedulingStrategy(self._group, bundle_index)
        return {"num_cpus": self._need.cpus, "num_gpus": self._need.gpus, "scheduling_strategy": strategy}

    def release(self) -> None:
        remove_placement_group(self._group)


def on_the_drivers_node() -> dict[str, Any]:
    """The buffer's actor options. The driver's node has the data files, and outlives the workers."""
    return {"num_cpus": 0, "label_selector": {NODE_LABEL: ray.get_runtime_context().get_node_id()}}


class Placement:
    """The cluster as one run sees it: the live nodes, less what other jobs held when the run started."""

    def __init__(self, config: Config, training: bool) -> None:
        """Raises NoCapacityError if the run does not fit, unless it may wait for an autoscaler."""
        deadline = time.monotonic() + SETTLING_SECONDS
        while True:
            full_nodes = _live_nodes()
            self._held_by_others = _held_resources(full_nodes)
            # A cluster whose GPUs are all taken is still one with GPUs, and the run must not slip onto its CPUs.
            self.needs = needs_of(config, full_nodes, training)
            if time.monotonic() > deadline or not self._worth_waiting(config, full_nodes):
                break
            time.sleep(0.5)
        self.capacity = Capacity(config, self.needs, self.nodes())

    def _worth_waiting(self, config: Config, full_nodes: list[Node]) -> bool:
        """Whether resources that matter to the run look taken, which may only be the lag in Ray's account."""
        if any(held["GPU"] for held in self._held_by_others.values()):
            return True
        nodes = self.nodes()
        if nodes == full_nodes:
            return False
        try:
            make_layout(self.needs, nodes, config.generators.required_count)
        except NoCapacityError:
            return True
        return False

    def nodes(self) -> list[Node]:
        nodes = []
        for node in _live_nodes():
            held = self._held_by_others.get(node.id, {"CPU": 0, "GPU": 0})
            nodes.append(Node(node.id, node.cpus - held["CPU"], node.gpus - held["GPU"], node.labels))
        return nodes


def _live_nodes() -> list[Node]:
    """The live nodes with all of their resources, free or not."""
    return [
        Node(node["NodeID"], node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0), node["Labels"])
        for node in ray.nodes()
        if node["Alive"]
    ]


def _held_resources(full_nodes: list[Node]) -> dict[str, dict[str, float]]:
    """The CPUs and GPUs that are reserved now, by node id."""
    free_by_node = free_resources_by_node()
    held = {}
    for node in full_nodes:
        if node.id in free_by_node:
            free = free_by_node[node.id]
            held[node.id] = {"CPU": node.cpus - free.get("CPU", 0), "GPU": node.gpus - free.get("GPU", 0)}
    return held
