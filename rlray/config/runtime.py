"""The sections that say where and how a run is carried out. All of them may change when it resumes."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, ValidationError, ValidatorFunctionWrapHandler, field_validator, model_validator

from rlray.config.section import Count, OnResume, Seconds, Section

PLANNED_KEYS = (
    "learner.workers",
    "learner.gpus",
    "learner.micro_batch_tokens",
    "learner.tree_headroom",
    "learner.activation_checkpointing",
    "learner.offload",
    "generators.count",
    "generators.gpus",
    "generators.max_episodes",
    "generators.batching.max_size",
)
"""On GPUs, those of these that a config leaves out follow the plan. So a saved config leaves them out too."""

# `generators.vllm` may not hold these: exact log-probs and weight updates depend on them, or another key sets them.
OWN_VLLM_ARGUMENTS = frozenset(
    {
        "data_parallel_size",
        "distributed_executor_backend",
        "dtype",
        "generation_config",
        "logprobs_mode",
        "max_model_len",
        "model",
        "override_generation_config",
        "scheduling_policy",
        "skip_tokenizer_init",
        "trust_remote_code",
        "worker_extension_cls",
    }
)


def check_engine(engine: str, vllm_arguments: dict[str, JsonValue], gpus: float | None) -> None:
    reserved = OWN_VLLM_ARGUMENTS & vllm_arguments.keys()
    if reserved:
        raise ValueError(f"vllm.{min(reserved)} is set by rlray and cannot be passed through")
    if engine == "transformers" and (gpus or 0) > 1:
        raise ValueError("the Transformers engine uses one GPU, so gpus above 1 needs vLLM")


class Resources(Section):
    """What each actor of a role reserves, and on which nodes."""

    gpus: Annotated[float | None, OnResume.MAY_CHANGE] = Field(None, ge=0)
    """GPUs for each actor. By default 1 if there are any, or a [share of a lone GPU](clusters.md#placement)."""
    cpus: Annotated[float | None, OnResume.MAY_CHANGE] = Field(None, ge=0.01)
    """CPUs to reserve for each actor, and so its thread count. By default a node's actors divide its cores."""
    accelerator: Annotated[str | None, OnResume.MAY_CHANGE] = None
    """Use only nodes with this type of GPU, as Ray names it: `H100`, `A100`, `L4`."""
    labels: Annotated[dict[str, str], OnResume.MAY_CHANGE] = {}
    """Use only nodes with these Ray labels. A value may also be `!a`, `in(a,b)` or `!in(a,b)`."""

    @field_validator("gpus")
    @classmethod
    def _integer_above_one(cls, value: float | None) -> float | None:
        if value and value > 1 and not value.is_integer():
            raise ValueError("should be a whole number, or a fraction below 1")
        return value


class BatchingConfig(Section):
    """How an engine batches requests."""

    max_size: Count = 64
    """The most requests decoded together. Where there is no plan, vLLM on a GPU keeps its own default."""
    min_size: Count = 1
    """An idle Transformers engine waits for this many requests."""
    max_wait: Seconds = 0.01
    """The most seconds that it waits for `min_size` requests."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_size > self.max_size:
            raise ValueError("min_size is above max_size")
        return self


class GeneratorsConfig(Resources):
    """The actors that run episodes. With several `gpus` each, vLLM runs tensor-parallel over them."""

    count: Count | Literal["auto"] = 1
    """Generators at the start. `auto` takes the GPUs that the learner leaves free, also on nodes that join later."""
    engine: Literal["auto", "vllm", "transformers"] = "auto"
    """`auto` is vLLM on a GPU and Transformers elsewhere."""
    vllm: dict[str, JsonValue] = {}
    """Further engine arguments for vLLM, such as `gpu_memory_utilization`."""
    max_episodes: Count = 256
    """A generator takes no further task while it runs this many episodes."""
    max_context: int | None = Field(None, ge=32)
    """Tokens in a prompt and its reply. By default the model's limit, up to 32,768."""
    batching: BatchingConfig = BatchingConfig()

    @property
    def required_count(self) -> int:
        """How many generators have to fit for the run to start."""
        return 1 if self.count == "auto" else self.count

    @field_validator("count", mode="before")
    @classmethod
    def _auto_or_positive(cls, value: object) -> object:
        """Gives one error message, where the union would give one for each of its types."""
        is_positive = isinstance(value, int | str) and str(value).isdecimal() and int(value) > 0
        if value != "auto" and not is_positive:
            raise ValueError("should be auto or a whole number from 1")
        return value

    @model_validator(mode="after")
    def _suits_the_engine(self) -> Self:
        check_engine(self.engine, self.vllm, self.gpus)
        return self


class LearnerConfig(Resources):
    """The actors that update the policy. A rank takes at most one GPU; for more, raise `workers`."""

    workers: Count = 1
    """The number of ranks. With more than one, the model and the optimizer are sharded over them with FSDP2."""
    micro_batch_tokens: Count = 2048
    """Tokens per forward pass on each rank, shared prefixes counted once. A segment is never split."""
    tree_headroom: float = Field(0.4, ge=0)
    """To share a long prefix, a pass may exceed that: up to the longest segment, plus this share of it."""
    stream: bool = True
    """Train a step's groups as they finish. Without it a step waits for all, so timing cannot change its rounding."""
    activation_checkpointing: bool | Literal["long"] = False
    """Compute each layer again in the backward pass, to save memory. `long` does so only above `micro_batch_tokens`."""
    offload: Literal["none", "optimizer"] = "none"
    """`optimizer` keeps Adam's moments in host memory: 8 of a trained weight's 16 bytes. The update is the same."""
    compile: bool = False
    """Run the layers' norms and feed-forward blocks through `torch.compile`. The first step takes longer."""

    @field_validator("activation_checkpointing", mode="wrap")
    @classmethod
    def _switch_or_long(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        """Gives one error message, where the union would give one for each of its types."""
        try:
            return validate(value)
        except ValidationError:
            raise ValueError("should be true, false or long") from None

    @model_validator(mode="after")
    def _one_gpu_a_rank(self) -> Self:
        if self.gpus is None or self.gpus in (0, 1):
            return self
        if self.workers > 1 or self.gpus > 1:
            raise ValueError("a rank takes one GPU, and only a lone rank can share it. For more GPUs, raise workers")
        return self


class WeightsConfig(Section):
    """How weights reach the generators."""

    transport: Literal["auto", "object_store", "collective"] = "auto"
    """`collective` is a broadcast that falls back to the object store. `auto` uses it if every actor has whole GPUs."""
    deltas: bool = True
    """Send generators on other nodes only the changed elements. They and the learner keep a copy in host memory."""
    broadcast_timeout: Seconds = 60
    """Seconds after which a broadcast is given up, and that version goes through the object store."""
    bucket_mb: float = Field(128, gt=0)
    """MiB per bucket. A larger tensor is sent alone."""
    kv_cache: Literal["recompute", "keep"] = "recompute"
    """Whether an update recomputes the KV cache of requests in flight, or they keep that of the old weights."""
    probe_every: Count = 1
    """Policy versions between probes, which compare log-probs. The first after a start or a restore is probed."""
    probe_tolerance: float | None = Field(None, gt=0)
    """The largest median log-prob gap on the probe. By default 0.001 in float32 and 0.2 in bfloat16."""


class ClusterConfig(Section):
    """Running on a Ray cluster of your own."""

    wait: float = Field(0, ge=0)
    """Seconds to wait for an autoscaler to add capacity for the learner and one generator. 0 refuses at once."""
    secrets: list[Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]] = []
    """Names of environment variables to pass to every actor. Their values are recorded nowhere."""


class RecoveryConfig(Section):
    """The restart budget, and [deadlines](runs.md#deadlines), which long work extends while it makes progress."""

    max_restarts: int = Field(3, ge=0)
    """Restarts of one actor without progress in between."""
    heartbeat_timeout: float = Field(60, ge=2)
    """Seconds of silence after which an actor counts as frozen and its leases expire."""
    start_timeout: Seconds = 1800
    """Seconds for an actor to start and load its model, counted from the latest progress of a transfer."""
    engine_timeout: Seconds = 600
    """Seconds for an engine to answer a health check or to load a weight update."""
    progress_timeout: Seconds = 7200
    """Seconds that the run may go without a pass of the learner, a transfer, or the end of a step or evaluation."""
    stop_timeout: Seconds = 120
    """Seconds that a stopped or failed run's last writes may go without progress, and a leaving generator's time."""


class CheckpointConfig(Section):
    """Checkpoints. One is also written for each evaluated step, at the end, and on Ctrl-C or SIGTERM."""

    every: Count = 10
    """Steps between checkpoints."""
    keep: Count = 2
    """How many of the newest to keep."""
    keep_best: bool = True
    """Also keep the one with the best evaluation."""
    snapshot_every: Count | None = None
    """Steps between weights-only snapshots, which are never removed."""


class PrecisionConfig(Section):
    """The arithmetic of the learner and the engines. Master weights are always fp32."""

    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is bfloat16 where the learner and the generators have GPUs that support it, and otherwise float32."""
    fp32_head: bool = True
    """Compute logits in fp32 under bfloat16, which narrows the log-prob gap."""


class MonitorConfig(Section):
    """Where a run's metrics go, besides `metrics.jsonl` and Ray's own metrics."""

    prometheus_port: int | None = Field(None, ge=1024, le=65535)
    """The loopback port on which a run's private Ray serves its metrics. By default any free one."""
    tensorboard: bool = False
    """Write TensorBoard's event files to `tensorboard/` in the run's folder. Needs the `tensorboard` extra."""
    wandb: str | None = Field(None, pattern=r"^([^/\\#?%:]+/)?[^/\\#?%:]+$")
    """The Weights & Biases `entity/project`, or `project`, to log to. Needs the `wandb` extra and `WANDB_API_KEY`."""
