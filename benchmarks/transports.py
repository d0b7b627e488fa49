"""Bytes and seconds per weight update for each transport, between a real learner and a Ray actor.

    python -m benchmarks.transports [--model NAME] [--lr 1e-6] [--steps 4]

An AdamW step on random tokens comes before each update. The results are medians, without the first update.
`stage_seconds` copy the weights to host memory, and `send_seconds` hand that copy to the transport. `receive_seconds`
follow, until the generator has read every byte once.
Both ends are on this machine, so no network is timed. The broadcast uses NCCL if there are two GPUs, else gloo.
"""

import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ray
import torch

from benchmarks.common import publish
from benchmarks.workload import advantages_of, config_of, parser_of, random_group
from rlray import Config
from rlray.cluster.links import GeneratorLinks, RayObjects
from rlray.cluster.local import private_ray
from rlray.generator.build import gpu_staging_limit
from rlray.learner.learner import Learner
from rlray.models.spec import ModelSpec, named_weights
from rlray.weights.broadcast import BroadcastInfo, BroadcastReceiver, BroadcastSender
from rlray.weights.buckets import Bucket, Weights
from rlray.weights.object_store import StoreReceiver, StoreSender
from rlray.weights.update import PolicyVersion, Receiver, Sender, WeightUpdate

HOST = "127.0.0.1"


class OtherNode(RayObjects):
    """An object store on which the learner seems to be on another node, because deltas are made only then."""

    node = "learner"

    def spans_nodes(self) -> bool:
        return True


def checksum(buckets: Iterable[Bucket]) -> list[int]:
    return [int(bucket.flat.view(torch.int64).sum()) for bucket in buckets]


class ReceivingActor:
    """Stands in for a generator's actor, with a receiver for each transport and no engine."""

    def __init__(self, config: Config, device: str) -> None:
        store = RayObjects()
        gpu_limit = gpu_staging_limit(config)
        self._broadcast = BroadcastReceiver("generator", StoreReceiver(store, deltas=False), HOST, device, gpu_limit)
        self._receivers: dict[str, Receiver] = {
            "full": StoreReceiver(store, deltas=False),
            "delta": StoreReceiver(store, deltas=True),
            "broadcast": self._broadcast,
        }

    async def ready_for_broadcast(self) -> bool:
        return await self._broadcast.ready()

    async def receive_broadcast(self, info: BroadcastInfo) -> bool:
        return await self._broadcast.receive_broadcast(info)

    async def receive(self, transport: str, update: WeightUpdate) -> list[int]:
        async with self._receivers[transport].receive(update) as buckets:
            return checksum(buckets)


@dataclass
class Route:
    """One row of the results: a sender, the weights that it sends, and the name of the receiver for them."""

    name: str
    transport: str
    sender: Sender
    weights: Weights


class Transfer(NamedTuple):
    """The measurements of one weight update."""

    went_as: str
    mib: float
    stage_seconds: float
    send_seconds: float
    receive_seconds: float


@torch.no_grad()
def spread_between_roundings(learner: Learner) -> None:
    """Moves each weight by up to half a bf16 step, as a long run would.

    A downloaded model's weights sit exactly on bf16 values. Few would round another way, and deltas would be too small.
    """
    for parameter in learner.model.module.parameters():
        noise = torch.ldexp(torch.rand_like(parameter) - 0.5, parameter.frexp().exponent - 8)
        parameter += noise * (parameter != 0)


def transfer(route: Route, version: PolicyVersion, receiver: Any) -> Transfer:
    staging_began = time.perf_counter()
    staged = route.weights.stage()
    began = time.perf_counter()
    sent = route.sender.send(version, staged, lasting=False)
    sent_at = time.perf_counter()
    received = ray.get(receiver.receive.remote(route.transport, WeightUpdate(version, sent.refs)))
    received_at = time.perf_counter()
    assert received == checksum(route.weights.buckets()), f"{route.name} changed the weights"
    return Transfer(sent.transport, sent.size / 2**20, began - staging_began, sent_at - began, received_at - sent_at)


def measure(learner: Learner, routes: list[Route], receiver: Any, steps: int) -> list[dict[str, Any]]:
    transfers = defaultdict(list)
    for step in range(steps + 1):
        groups = [random_group(step, learner.model.spec.vocab_size, size=4, prompt=32, reply=32)]
        learner.step(groups, advantages_of(groups), 1)
        for route in routes:
            transfers[route.name].append(transfer(route, PolicyVersion(0, step), receiver))
    return [summary(route.name, transfers[route.name][1:]) for route in routes]


def summary(name: str, transfers: list[Transfer]) -> dict[str, Any]:
    return {
        "transport": name,
        "went_as": ", ".join(sorted({each.went_as for each in transfers})),
        "mib": round(statistics.median(each.mib for each in transfers), 3),
        "stage_seconds": round(statistics.median(each.stage_seconds for each in transfers), 3),
        "send_seconds": round(statistics.median(each.send_seconds for each in transfers), 3),
        "receive_seconds": round(statistics.median(each.receive_seconds for each in transfers), 3),
    }


def measure_full_model(config: Config, receiver: Any, device: str, steps: int) -> list[dict[str, Any]]:
    learner = Learner(config, ModelSpec.from_config(config))
    spread_between_roundings(learner)
    tensors = named_weights(learner.model.module)
    bucket_bytes = int(config.weights.bucket_mb * 2**20)
    fp32 = Weights(tensors, torch.float32, bucket_bytes)
    bf16 = Weights(tensors, torch.bfloat16, bucket_bytes)

    links = GeneratorLinks()
    links.handles = {"generator": receiver}
    full = StoreSender(RayObjects(), deltas=False)
    broadcast = BroadcastSender(links, full, HOST, device, config.weights.broadcast_timeout)
    routes = [
        Route("object store, fp32", "full", full, fp32),
        Route("object store, bf16", "full", full, bf16),
        Route("deltas, bf16", "delta", StoreSender(OtherNode(), deltas=True), bf16),
        Route("broadcast, bf16", "broadcast", broadcast, bf16),
    ]
    return measure(learner, routes, receiver, steps)


def measure_adapter(config: Config, receiver: Any, steps: int) -> list[dict[str, Any]]:
    spec = ModelSpec.from_config(config)
    learner = Learner(config, spec)
    precision = "fp32" if spec.dtype == torch.float32 else "bf16"
    sender = StoreSender(RayObjects(), deltas=False)
    route = Route(f"LoRA rank {config.lora.rank}, {precision}", "full", sender, learner.weights())
    return measure(learner, [route], receiver, steps)


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--lr", type=float, default=1e-6)
    parser.add_argument("--rank", type=int, default=16, help="of the adapter")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.device_count() > 1 else "cpu"
    if device == "cuda":  # Ray gives the actor the first GPU.
        torch.cuda.set_device(1)
    full_config = config_of(args.model, train={"lr": args.lr}, weights={"transport": "collective"})
    lora_config = config_of(args.model, train={"lr": args.lr}, lora={"rank": args.rank})
    with tempfile.TemporaryDirectory() as logs, private_ray(Path(logs), include_dashboard=False):
        actor_class: Any = ray.remote(ReceivingActor)
        receiver = actor_class.options(num_gpus=1 if device == "cuda" else 0).remote(full_config, device)
        ray.get(receiver.ready_for_broadcast.remote())
        rows = measure_full_model(full_config, receiver, device, args.steps)
        rows += measure_adapter(lora_config, receiver, args.steps)
    publish("transports", rows, vars(args) | {"broadcast_device": device})


if __name__ == "__main__":
    main()
