"""What one choice of settings means on some hardware: memory, disk and time."""

import bisect
from dataclasses import dataclass
from functools import cached_property

from rlray.config import Config
from rlray.models.sizes import ModelSizes
from rlray.planning import speed
from rlray.planning.generator_memory import GeneratorMemory, cache_bytes, generator_memory, update_bytes
from rlray.planning.hardware import GIB, Hardware
from rlray.planning.learner_memory import FP32, LearnerMemory, learner_memory, moment_bytes, offloaded_bytes
from rlray.planning.workload import Workload

# A rank's GPU also holds CUDA's context and, with several ranks, NCCL's buffers.
CONTEXT_BYTES = GIB
NCCL_BYTES = GIB
# The share of the rest that is planned for. The remainder is for fragmentation and for the plan's own error.
PLANNED_SHARE = 0.92
# A token in the buffer: its arrays, and its text.
BUFFER_TOKEN_BYTES = 17
# A process with torch, before it holds any data.
LIBRARY_BYTES = 2 * GIB


@dataclass(frozen=True)
class Plan:
    """`config` has numbers for the GPUs of both roles, and for the count of generators. Sizes are in bytes."""

    config: Config
    model: ModelSizes
    hardware: Hardware
    workload: Workload

    @cached_property
    def has_engines(self) -> bool:
        """A run on demonstrations may have none, and then the learner can have all GPUs."""
        return self.config.needs_engine

    @property
    def gpus_used(self) -> float:
        learner = self.config.learner
        generators = self.config.generators
        of_generators = int(generators.count) * (generators.gpus or 1) if self.has_engines else 0
        return learner.workers * (learner.gpus or 1) + of_generators

    @property
    def has_its_gpus(self) -> bool:
        learner = self.config.learner
        generators = self.config.generators
        if not self.has_engines:
            return self.gpus_used <= self.hardware.gpus
        room = self.hardware.generators_beside(learner.workers, learner.gpus or 1, generators.gpus or 1)
        return room >= int(generators.count)

    @cached_property
    def learner(self) -> LearnerMemory:
        return learner_memory(self.config, self.model, self.workload.longest_pass(self.config))

    @property
    def learner_limit(self) -> float:
        """What a rank's tensors may take."""
        settings = self.config.learner
        reserved = CONTEXT_BYTES + (NCCL_BYTES if settings.workers > 1 else 0)
        return PLANNED_SHARE * ((settings.gpus or 1) * self.hardware.rank_memory - reserved)

    @property
    def learner_shortfall(self) -> float:
        return max(0, self.learner.peak - self.learner_limit)

    @property
    def longest_trainable(self) -> int:
        """The most tokens that fit one pass of the learner, up to the context."""

        def is_too_long(tokens: int) -> bool:
            return learner_memory(self.config, self.model, tokens).peak > self.learner_limit

        return bisect.bisect_left(range(1, self.model.context + 1), True, key=is_too_long)

    @cached_property
    def generator(self) -> GeneratorMemory:
        return generator_memory(self.config, self.model, self.hardware.generator_memory)

    @property
    def generator_shortfall(self) -> float:
        """vLLM does not start unless its cache holds one sequence of the full context."""
        if not self.has_engines:
            return 0
        tokens = self.workload.longest if self.config.generators.engine == "transformers" else self.model.context
        return max(0, cache_bytes(self.config, self.model, tokens) - self.generator.cache)

    def episodes_in_cache(self, tokens: float) -> int:
        """How many episodes of that length a generator's cache holds."""
        return max(0, int(self.generator.cache / max(1, cache_bytes(self.config, self.model, tokens))))

    @property
    def fits(self) -> bool:
        return self.has_its_gpus and not self.learner_shortfall and not self.generator_shortfall

    @property
    def is_hopeless(self) -> bool:
        """Whether a rank's state or a generator's weights alone are more than its GPU has.

        That is no estimate, so such a run is refused. One whose estimated peak is too high starts with a warning.
        """
        rank_bytes = (self.config.learner.gpus or 1) * self.hardware.rank_memory
        if self.learner.state > rank_bytes:
            return True
        generator_bytes = min(self.config.generators.gpus or 1, 1) * self.hardware.generator_memory
        is_resized = self.config.generators.vllm.keys() & {"quantization", "cpu_offload_gb", "pipeline_parallel_size"}
        return self.has_engines and not is_resized and self.generator.weights > generator_bytes

    @cached_property
    def learner_seconds(self) -> float:
        return speed.learner_seconds(self.config, self.model, self.hardware, self.workload)

    @cached_property
    def generator_seconds(self) -> float:
        if self.config.imitates:
            return 0
        held = self.episodes_in_cache(self.workload.typical)
        return speed.generator_seconds(self.config, self.model, self.workload, held)

    @property
    def step_seconds(self) -> float:
        return speed.step_seconds(self.config, self.learner_seconds, self.generator_seconds)

    @property
    def checkpoint(self) -> int:
        return FP32 * self.model.trained_weights + moment_bytes(self.config, self.model)

    @property
    def kept_checkpoints(self) -> int:
        """The most that are on the disk at once: the newest, the best, and one that is being written."""
        return self.config.checkpoint.keep + self.config.checkpoint.keep_best + 1

    @property
    def disk(self) -> int:
        """For those, the snapshots and the final model."""
        every = self.config.checkpoint.snapshot_every
        models = 1 + (self.config.train.steps // every if every else 0)
        return self.kept_checkpoints * self.checkpoint + models * FP32 * self.model.weights

    @property
    def host(self) -> dict[str, float]:
        """The host memory of one rank, of one generator and of the buffer."""
        config = self.config
        model = self.model
        # A rank stages its part of a checkpoint or of the final model, and the first also a weight version.
        staged = max(self.checkpoint, FP32 * model.weights) / config.learner.workers + update_bytes(model)
        base = model.compute_bytes * model.weights if config.lora.rank else 0
        waiting = 0 if self.generator.update else update_bytes(model)
        episodes = config.train.groups_per_step * config.train.group_size
        tokens = (config.train.max_staleness + 3) * episodes * self.workload.longest
        return {
            "rank": LIBRARY_BYTES + staged + offloaded_bytes(config, model),
            "generator": LIBRARY_BYTES + base + waiting,
            "buffer": BUFFER_TOKEN_BYTES * tokens,
        }

    def problems(self) -> list[str]:
        """Says in a sentence each why it does not fit."""
        found = []
        if not self.has_its_gpus:
            found.append(f"Its actors need {self.gpus_used:g} GPUs, and cannot be placed on {self.hardware}.")
        if self.learner_shortfall:
            found.append(
                f"A learner rank needs {self.learner.peak / GIB:.1f} GiB for episodes of {self.workload.longest:,} "
                f"tokens, {self.learner.state / GIB:.1f} of them for its state, and has {self.learner_limit / GIB:.1f}."
            )
        if self.generator_shortfall:
            found.append(
                f"A generator lacks {self.generator_shortfall / GIB:.1f} GiB on each GPU for its weights and for the "
                f"cache of one context of {self.model.context:,} tokens."
            )
        return found
