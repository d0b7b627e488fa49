"""Bytes and seconds per weight update for each transport, between a real learner and a Ray actor.

    python -m benchmarks.transports [--model NAME] [--lr 1e-6] [--steps 4]

An AdamW step on random tokens comes before each update. The figures are medians, without the first update.
`send_seconds` holds the learner. `receive_seconds` follow it, until the generator has read every byte once.
Both ends are on this machine, so no network is timed. The broadcast uses NCCL if there are two GPUs, else gloo.
"""

import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import torch

from benchmarks.common import publish
from benchmarks.workload import advantages_of, config_of, parser_of, random_group
from rlray import Config
from rlray.cluster.links import GeneratorLinks, RayObjects
from rlray.cluster.local import private_ray
from rlray.learner.learner import Learner
from rlray.models.spec import ModelSpec, named_weights
from rlray.weights.broadcast import BroadcastInfo, BroadcastReceiver, BroadcastSender
from rlray.weights.buckets import Bucket, Weights
from rlray.weights.object_store import StoreReceiver, StoreSender
from rlray.weights.update import PolicyVersion, Sender, WeightUpdate

HOST = "127.0.0.1"


class OtherNode(RayObjects):
    """Deltas are made only for other nodes, so the learner poses as one."""

    node = "learner"

    def spans_nodes(self) -> bool:
        return True


def checksum(buckets: Iterable[Bucket]) -> list[int]:
    return [int(bucket.flat.view(torch.int64).sum()) for bucket in buckets]


@ray.remote
class Receivers:
    def __init__(self, device: str) -> None:
        store = RayObjects()
        self._broadcast = BroadcastReceiver("generator", StoreReceiver(store, deltas=False), HOST, device)
        self._ends = {"full": StoreReceiver(store, False), "delta": StoreReceiver(store, True)}

    async def roll_call(self) -> bool:
        return await self._broadcast.ready()

    async def attend(self, ticket: BroadcastInfo) -> bool:
        return await self._broadcast.attend(ticket)

    async def receive(self, transport: str, snapshot: WeightUpdate) -> list[int]:
        async with (self._ends | {"broadcast": self._broadcast})[transport].receive(snapshot) as buckets:
            return checksum(buckets)


@dataclass
class Route:
    name: str
    transport: str
    sender: Sender
    weights: Weights


@torch.no_grad()
def spread_between_roundings(learner: Learner) -> None:
    """Published weights sit on bf16 values, far from rounding another way. After a long run they would not."""
    for parameter in learner.model.module.parameters():
        parameter += torch.ldexp(torch.rand_like(parameter) - 0.5, parameter.frexp().exponent - 8) * (parameter != 0)


def measure(learner: Learner, routes: list[Route], receivers: Any, steps: int) -> list[dict[str, Any]]:
    runs = defaultdict(list)
    for step in range(steps + 1):
        groups = [random_group(step, learner.model.spec.vocab_size, 4, 32, 32)]
        learner.step(groups, advantages_of(groups), 1)
        for route in routes:
            stamp, began = PolicyVersion(0, step), time.perf_counter()
            sent = route.sender.send(stamp, route.weights, lasting=False)
            between = time.perf_counter()
            arrived = ray.get(receivers.receive.remote(route.transport, WeightUpdate(stamp, sent.refs)))
            figures = {"mb": sent.size / 1e6, "send_seconds": between - began}
            runs[route.name].append((sent.transport, figures | {"receive_seconds": time.perf_counter() - between}))
            assert arrived == checksum(route.weights.buckets()), f"{route.name} changed the weights"
    return [
        {"transport": name, "went_as": ", ".join(sorted({kind for kind, _ in timed}))}
        | {key: round(statistics.median(figures[key] for _, figures in timed), 3) for key in timed[0][1]}
        for name, (_, *timed) in runs.items()
    ]


def whole_model(config: Config, receivers: Any, device: str, steps: int) -> list[dict[str, Any]]:
    learner, audience = Learner(config, ModelSpec.from_config(config)), GeneratorLinks()
    spread_between_roundings(learner)
    tensors, size = named_weights(learner.model.module), int(config.weights.bucket_mb * 2**20)
    fp32, bf16 = (Weights(tensors, dtype, size) for dtype in (torch.float32, torch.bfloat16))
    audience.handles = {"generator": receivers}
    full = StoreSender(RayObjects(), deltas=False)
    broadcast = BroadcastSender(audience, full, HOST, device, config.weights.broadcast_timeout)
    routes = [
        Route("object store, fp32", "full", full, fp32),
        Route("object store, bf16", "full", full, bf16),
        Route("deltas, bf16", "delta", StoreSender(OtherNode(), deltas=True), bf16),
        Route("broadcast, bf16", "broadcast", broadcast, bf16),
    ]
    return measure(learner, routes, receivers, steps)


def adapter(config: Config, receivers: Any, steps: int) -> list[dict[str, Any]]:
    learner = Learner(config, spec := ModelSpec.from_config(config))
    name = f"LoRA rank {config.lora.rank}, {'fp32' if spec.dtype == torch.float32 else 'bf16'}"
    route = Route(name, "full", StoreSender(RayObjects(), deltas=False), learner.weights())
    return measure(learner, [route], receivers, steps)


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--lr", type=float, default=1e-6)
    parser.add_argument("--rank", type=int, default=16, help="of the adapter")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.device_count() > 1 else "cpu"
    if device == "cuda":  # Ray gives the actor the first one.
        torch.cuda.set_device(1)
    with tempfile.TemporaryDirectory() as logs, private_ray(Path(logs), include_dashboard=False):
        receivers = Receivers.options(num_gpus=int(device == "cuda")).remote(device)
        ray.get(receivers.roll_call.remote())
        rows = whole_model(config_of(args.model, train={"lr": args.lr}), receivers, device, args.steps)
        rows += adapter(config_of(args.model, train={"lr": args.lr}, lora={"rank": args.rank}), receivers, args.steps)
    publish("transports", rows, vars(args) | {"broadcast_device": device})


if __name__ == "__main__":
    main()
