"""The GPUs that a run is sized for."""

from dataclasses import dataclass
from typing import Self

GIB = 2**30
# Fractions of a CPU or a GPU do not add up exactly in floating point.
ROUNDING = 1e-6


@dataclass(frozen=True)
class GpuNode:
    gpus: float
    """Those that are free."""
    memory: float
    """The bytes on each."""
    takes_ranks: bool = True
    takes_generators: bool = True


@dataclass(frozen=True)
class Hardware:
    """Nodes with GPUs. Where those of one role differ, the smallest counts."""

    nodes: tuple[GpuNode, ...]

    @classmethod
    def uniform(cls, gpus: int, memory: float, per_node: int = 8) -> Self:
        counts = [min(per_node, gpus - first) for first in range(0, gpus, per_node)]
        return cls(tuple(GpuNode(count, memory) for count in counts))

    @property
    def gpus(self) -> float:
        return sum(node.gpus for node in self.nodes)

    @property
    def per_node(self) -> float:
        return max(node.gpus for node in self.nodes)

    @property
    def rank_memory(self) -> float:
        return min(node.memory for node in self.nodes if node.takes_ranks)

    @property
    def generator_memory(self) -> float:
        return min(node.memory for node in self.nodes if node.takes_generators)

    def generators_beside(self, ranks: int, rank_gpus: float, generator_gpus: float) -> int:
        """How many generators fit once the ranks have filled as few nodes as they can. 0 if the ranks do not fit."""
        generators = 0
        for node in sorted(self.nodes, key=lambda node: (node.takes_generators, -node.gpus)):
            placed = min(ranks, int(node.gpus / rank_gpus + ROUNDING)) if node.takes_ranks else 0
            ranks -= placed
            if node.takes_generators:
                generators += int((node.gpus - placed * rank_gpus) / generator_gpus + ROUNDING)
        return 0 if ranks else generators

    def __str__(self) -> str:
        smallest = min(node.memory for node in self.nodes)
        return f"{self.gpus:g} GPU{'' if self.gpus == 1 else 's'} of {smallest / GIB:.0f} GiB"
