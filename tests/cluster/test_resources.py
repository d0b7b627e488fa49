import os
import re
from collections import Counter

import pytest

from rlray import Config
from rlray.cluster.messages import ActorSpec
from rlray.cluster.resources import NoCapacityError, Node, fit_config, make_layout, needs_of


def nodes(*gpus, cpus=8, **labels):
    """Nodes `a`, `b` and `c` with these numbers of GPUs. Each label has one value for each node."""
    result = []
    for index, count in enumerate(gpus):
        own_labels = {key: values[index] for key, values in labels.items()}
        result.append(Node("abc"[index], cpus, count, own_labels))
    return result


def lay_out(config, cluster):
    count = config.generators.count
    return make_layout(needs_of(config, cluster, True), cluster, 1 if count == "auto" else count)


@pytest.mark.parametrize(
    ("count", "gpus", "each"), [(3, 0, (0, 0)), (1, 1, (0.65, 0.35)), (1, 2, (1, 1)), (7, 8, (1, 1))]
)
def test_by_default_a_gpu_is_shared_only_where_there_is_a_single_one(configure, count, gpus, each):
    config = configure(generators={"count": count})
    needs = needs_of(config, nodes(gpus), True)
    assert (needs.rank.gpus, needs.generator.gpus, needs.shared) == (*each, gpus == 1)
    assert len(lay_out(config, nodes(gpus)).generators) >= count


@pytest.mark.parametrize(
    ("cluster", "ranks", "gpus", "expected"),
    [
        ((8, 8), 4, 2, ("aaaa", {"a": 2, "b": 4})),
        ((8, 8), 12, 4, ("a" * 8 + "bbbb", {"b": 1})),
        ((8, 4), 4, 8, ("bbbb", {"a": 1})),
        ((2, 4, 2), 4, 1, ("bbbb", {"a": 2, "c": 2})),
        ((3,), 1, 0.4, ("a", {"a": 4})),
    ],
)
def test_ranks_are_packed_and_generators_take_the_rest(configure, cluster, ranks, gpus, expected):
    layout = lay_out(configure(learner={"workers": ranks}, generators={"count": "auto", "gpus": gpus}), nodes(*cluster))
    assert ("".join(layout.ranks), Counter(layout.generators)) == expected


@pytest.mark.parametrize(("rule", "chosen"), [("x", "a"), ("!x", "bc"), ("in(x, z)", "ac"), ("!in(x,z)", "b")])
def test_labels_select_nodes_by_rays_rules(configure, rule, chosen):
    layout = lay_out(configure(generators={"labels": {"pool": rule}}), nodes(0, 0, 0, pool="xyz"))
    assert set(layout.generators) == set(chosen)


@pytest.mark.parametrize(
    ("settings", "cluster", "message"),
    [
        ({"generators": {"count": 7}}, nodes(1), "so 8 GPUs in all. Available: 1 node with 1 GPU and 8 CPUs."),
        ({"learner": {"cpus": 2}}, nodes(0, 0, cpus=1), "rank with 2 CPUs, and 1 generator with a share of a CPU. Av"),
        ({"generators": {"gpus": 8}}, nodes(6, 6), "1 generator with 8 GPUs"),
        ({"generators": {"accelerator": "H100"}}, nodes(0), "1 GPU on a node with ray.io/accelerator-type=H100"),
        ({}, nodes(0, cpus=0), "1 node with 0 GPUs and 0 CPUs"),
    ],
)
def test_what_cannot_fit_is_refused_with_wanted_and_available(configure, settings, cluster, message):
    with pytest.raises(NoCapacityError, match=re.escape(message)):
        lay_out(configure(**settings), cluster)


def test_the_actors_of_a_node_divide_its_cores_unless_they_take_turns_or_reserve_some(configure, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    config = configure()
    layout = lay_out(config, nodes(0))

    def threads(cpus=None, in_turns=False):
        return ActorSpec("a", config, "train", 1, "", 0, cpus, layout.busiest(1, in_turns)).threads()

    assert (threads(), threads(in_turns=True), threads(cpus=3)) == (4, 8, 3)


@pytest.mark.parametrize(("gpus", "dtype", "transport"), [(1, "auto", "collective"), (0, "float32", "object_store")])
def test_a_learner_on_the_cpu_shares_a_precision_and_a_transport_with_generators_on_gpus(gpus, dtype, transport):
    settings = {"learner": {"gpus": gpus}, "weights": {"transport": "collective"}}
    config = Config(model="m", output="o", env={"url": "http://127.0.0.1"}, **settings)
    config = fit_config(config, needs_of(config, [Node("a", 8, 2)], training=True))
    assert (config.precision.dtype, config.weights.transport) == (dtype, transport)


@pytest.mark.parametrize(
    ("cluster_gpus", "settings", "transport"),
    [
        (8, {}, "collective"),
        (8, {"generators": {"gpus": 2}}, "collective"),
        (0, {}, "object_store"),
        (1, {}, "object_store"),
        (8, {"generators": {"gpus": 0.5}}, "object_store"),
        (8, {"learner": {"gpus": 0}}, "object_store"),
        (8, {"weights": {"transport": "object_store"}}, "object_store"),
    ],
)
def test_by_default_weights_are_broadcast_where_every_actor_has_whole_gpus(
    configure, caplog, cluster_gpus, settings, transport
):
    config = configure(**settings)
    assert fit_config(config, needs_of(config, nodes(cluster_gpus), training=True)).weights.transport == transport
    assert not caplog.records
