"""The list of parts, and what a part is given and gives back. Nothing here imports torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

# Each takes a few seconds on an H100, or up to about 40 s at 16k tokens. The limits only end a part that hangs.
CHECK_SECONDS = 45
LARGE_SECONDS = 90


@dataclass(frozen=True)
class Setup:
    """What every part is given."""

    small: bool
    """Shrinks the models of real shape and their batches, for a CPU."""
    scratch: Path
    """A temporary folder for the whole run, in which parts share the models that they make."""


@dataclass(frozen=True)
class Part:
    """A check or a measurement. It runs as `function(setup, **arguments)`, which returns Findings."""

    name: str
    function: str
    """As `module:name`, so that only the worker process imports it."""
    arguments: dict[str, Any] = field(default_factory=dict)
    seconds: float = CHECK_SECONDS


@dataclass(frozen=True)
class Comparison:
    """A measured value and its bound."""

    name: str
    value: float
    relation: Literal["<=", ">="]
    bound: float

    @property
    def holds(self) -> bool:
        """NaN never holds."""
        if self.relation == "<=":
            return self.value <= self.bound
        return self.value >= self.bound


@dataclass
class Findings:
    """What a part that ran to its end found."""

    comparisons: list[Comparison] = field(default_factory=list)
    metrics: dict[str, float | str | None] = field(default_factory=dict)
    """Measurements, which have no bound."""

    def at_most(self, name: str, value: float, bound: float) -> None:
        self.comparisons.append(Comparison(name, float(value), "<=", float(bound)))

    def at_least(self, name: str, value: float, bound: float) -> None:
        self.comparisons.append(Comparison(name, float(value), ">=", float(bound)))


Status = Literal["ok", "failed", "error", "crashed", "timed out", "not run"]


@dataclass(frozen=True)
class Result:
    """How a part ended. `failed` is a broken bound, `error` an exception, and `crashed` the death of the process."""

    part: str
    status: Status
    seconds: float = 0.0
    findings: Findings = field(default_factory=Findings)
    error: str | None = None


def _checks() -> list[Part]:
    gradient = "benchmarks.gpu.learner_checks:check_gradient"
    lora_gradient = "benchmarks.gpu.learner_checks:check_lora_gradient"
    resume = "benchmarks.gpu.learner_checks:check_resume"
    logprobs = "benchmarks.gpu.engine_checks:check_logprobs"
    update = "benchmarks.gpu.engine_checks:check_weight_update"
    exact = "benchmarks.gpu.engine_checks:check_exact_verification"
    fp32 = {"dtype": "float32"}
    bf16 = {"dtype": "bfloat16"}
    # A window with sinks, soft caps, and linear attention.
    of_families = []
    for family in ("gpt_oss", "gemma2", "qwen3_5"):
        of_families.append(Part(f"gradient-{family}", gradient, bf16 | {"model": family, "workload": "check-state"}))
        of_families.append(Part(f"engine-{family}", logprobs, bf16 | {"model": family}))
    return [
        Part("gradient-fp32", gradient, fp32),
        Part("gradient-bf16", gradient, bf16),
        Part("gradient-16k", gradient, bf16 | {"workload": "check-16k", "activation_checkpointing": True}),
        Part("gradient-0.5b", gradient, bf16 | {"model": "0.5b", "workload": "check-wide"}, LARGE_SECONDS),
        Part("engine-fp32", logprobs, fp32),
        Part("engine-bf16", logprobs, bf16),
        *of_families,
        Part("update-fp32", update, fp32),
        Part("update-bf16", update, bf16),
        Part("keep-cache", "benchmarks.gpu.engine_checks:check_kept_cache"),
        Part("exact-bf16", exact),
        Part("lora-gradient-fp32", lora_gradient, fp32),
        Part("lora-gradient-bf16", lora_gradient, bf16),
        Part("lora-update-fp32", update, fp32 | {"lora": True}),
        Part("lora-update-bf16", update, bf16 | {"lora": True}),
        Part("lora-exact-bf16", exact, {"lora": True}),
        Part("resume", resume),
        Part("lora-resume", resume, {"lora": True}),
        Part("learning", "benchmarks.gpu.learning:check_learning", seconds=LARGE_SECONDS),
    ]


def _measurements() -> list[Part]:
    parts = [Part("speed-matmul", "benchmarks.gpu.speed:measure_matmul")]
    for workload in ("short", "16k", "16k-shared"):
        for model in ("0.5b", "1.5b"):
            for system in ("rlray", "padded"):
                name = f"speed-{model}-{workload}-{system}"
                arguments = {"model": model, "workload": workload}
                parts.append(Part(name, f"benchmarks.gpu.speed:measure_{system}", arguments, LARGE_SECONDS))
    return parts


# In the order of running, so the overall deadline cuts the last ones first.
PARTS = [*_checks(), *_measurements()]
