"""Finds the GPUs that a run will get, and fills in from the plan the settings that its config leaves out."""

import logging
import math
import os
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rlray.cluster.job_context import secret_values
from rlray.cluster.placement import Placement
from rlray.cluster.resources import Needs, Node, without_teachers
from rlray.config import Config, left_to_the_plan, value_of, with_settings
from rlray.errors import UserError
from rlray.models.sizes import ModelSizes
from rlray.monitor.memory import Card, smallest_card
from rlray.planning.advice import advise, as_overrides, changed_settings
from rlray.planning.hardware import GpuNode, Hardware
from rlray.planning.workload import Workload

logger = logging.getLogger(__name__)
# The size of the cluster that a run which waits for an autoscaler is planned for, in GPUs, beside those that it names.
GROWTH = 64


def sized_on_ray(config: Config, shared_cluster: bool) -> Config:
    """Asks the nodes of the connected Ray. The driver's own may have no GPU, no torch and no way to the model."""
    if not any(node["Alive"] and node["Resources"].get("GPU") for node in ray.nodes()):
        return config
    placement = Placement(config, training=True)
    nodes = [node for node in placement.nodes() if node.gpus > 0]
    timeout = config.recovery.start_timeout  # A node may first have to install the job's packages.
    try:
        cards = ray.get([_on_node(node, smallest_card) for node in nodes], timeout=timeout)
        hardware = find_hardware(placement.needs, nodes, cards)
        if hardware is None:
            return config
        node = next(node for node in nodes if placement.needs.rank.accepts_labels_of(node))
        bf16 = all(card.has_bf16 for card in cards if card)
        model = ray.get(_on_node(node, _measure, config, bf16, secret_values(config)), timeout=timeout)
    except RayError as error:  # If the cause is the model, the actors will name it.
        logger.warning("The run could not be sized, and takes the defaults: %s", str(error).strip().splitlines()[-1])
        return config
    return sized(config, model, hardware, shared_cluster)


def find_hardware(needs: Needs, nodes: list[Node], cards: list[Card | None]) -> Hardware | None:
    """Returns None unless both roles will be on GPUs whose size is known. `cards` has each node's."""
    if not needs.rank.gpus or (needs.engine and not needs.generator.gpus):
        return None
    gpu_nodes = []
    for node, card in zip(without_teachers(needs, nodes), cards, strict=True):
        takes_ranks = needs.rank.accepts_labels_of(node)
        takes_generators = needs.generator.accepts_labels_of(node) if needs.engine else takes_ranks
        if (node.gpus >= 1 or not needs.teachers) and (takes_ranks or takes_generators):
            if card is None:
                return None
            gpu_nodes.append(GpuNode(node.gpus, card.memory, takes_ranks, takes_generators))
    has_both = any(node.takes_ranks for node in gpu_nodes) and any(node.takes_generators for node in gpu_nodes)
    return Hardware(tuple(gpu_nodes)) if has_both else None


def sized(config: Config, model: ModelSizes, hardware: Hardware, shared_cluster: bool) -> Config:
    """Returns the config with the plan's values for what it leaves out. Refuses it if it cannot possibly fit."""
    keys = left_to_the_plan(config)
    planned_config = config
    if (shared_cluster or config.cluster.wait) and "generators.count" in keys:
        keys.remove("generators.count")  # A cluster's other GPUs are taken only when asked for.
    if config.cluster.wait:
        count = config.generators.required_count
        planned_config = with_settings(config, {"generators.count": count})
        named = config.learner.workers + count * (config.generators.gpus or 1)
        hardware = Hardware(hardware.nodes * math.ceil((named + GROWTH) / hardware.gpus))

    plan = advise(planned_config, model, hardware, Workload.of(config, model.context), keys)
    if not plan.has_its_gpus:  # Placement says what is wanted and what is there.
        return config
    advice = "`rlray plan` says what would."
    if plan.is_hopeless:
        raise UserError(" ".join([f"The run does not fit {hardware}.", *plan.problems(), advice]))
    if not plan.fits:
        logger.warning(" ".join([f"The run may not fit {hardware}.", *plan.problems(), advice]))
    changed = changed_settings(config, plan, keys)
    if changed:
        logger.info("Settings for these GPUs: %s", " ".join(as_overrides(changed)))
    return with_settings(config, {key: value_of(plan.config, key) for key in keys})


def _on_node(node: Node, function: Callable[..., Any], *arguments: Any) -> Any:
    strategy = NodeAffinitySchedulingStrategy(node.id, soft=False)
    # With one call, the worker ends, and takes the libraries that it has imported with it.
    remote: Any = ray.remote(num_cpus=0, max_calls=1)(function)
    return remote.options(scheduling_strategy=strategy).remote(*arguments)


def _measure(config: Config, bf16: bool, secrets: dict[str, str]) -> ModelSizes:
    os.environ.update(secrets | {"CUDA_VISIBLE_DEVICES": ""})
    from rlray.models.footprint import model_sizes  # Brings in torch.

    return model_sizes(config, bf16)
