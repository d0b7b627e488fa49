"""`rlray plan`: sizes a run for some GPUs, from the model's config.json alone."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rlray.cluster.resources import Node, needs_of, without_teachers
from rlray.config import PLANNED_KEYS, Config, left_to_the_plan, with_settings
from rlray.errors import UserError
from rlray.models.footprint import model_sizes
from rlray.planning import speed
from rlray.planning.advice import advise, as_overrides, changed_settings
from rlray.planning.hardware import GIB, ROUNDING, GpuNode, Hardware
from rlray.planning.plan import Plan
from rlray.planning.workload import Workload

# Remedies are looked for within these.
MAX_GPUS = 512
SHORTEST_CONTEXT = 1024
LORA_RANK = 32


@dataclass(frozen=True)
class Advice:
    plan: Plan
    overrides: list[str]
    """What turns the user's config into the plan's."""
    problems_as_written: list[str]
    """Why the config does not fit if only the settings that it leaves out are chosen."""
    remedies: list[str]
    """If no choice of those settings fits, other changes of which each would."""


def plan_run(config: Config, hardware: Hardware, prompt_tokens: int) -> Advice:
    """The user's own settings are kept if the run can fit with them."""
    if 0 in (config.learner.gpus, config.generators.gpus):
        raise UserError("rlray plan sizes runs on GPUs, and this config gives the learner or the generators none")
    if config.teacher.model:
        hardware = _beside_teachers(config, hardware)
    model = model_sizes(config)
    workload = Workload.of(config, model.context, prompt_tokens)
    as_written = advise(config, model, hardware, workload, left_to_the_plan(config))
    plan = as_written if as_written.fits else advise(config, model, hardware, workload, PLANNED_KEYS)
    remedies = [] if plan.fits else list(_remedies(plan, prompt_tokens))
    return Advice(plan, as_overrides(changed_settings(config, plan, PLANNED_KEYS)), as_written.problems(), remedies)


def _beside_teachers(config: Config, hardware: Hardware) -> Hardware:
    """The GPUs that are left once the teachers are placed as a run places them."""
    nodes = [Node(str(index), cpus=0, gpus=node.gpus) for index, node in enumerate(hardware.nodes)]
    needs = needs_of(config, nodes, training=True).anywhere()
    wanted = needs.teachers * needs.teacher.gpus
    nodes_left = without_teachers(needs, nodes)
    usable = tuple(GpuNode(node.gpus, hardware.rank_memory) for node in nodes_left if node.gpus >= 1)
    if not usable or hardware.gpus - wanted < 1:
        raise UserError(f"The teachers take {wanted:g} of the {hardware.gpus:g} GPUs, which leaves too few to plan for")
    placed = hardware.gpus - sum(node.gpus for node in nodes_left)
    if placed < wanted - ROUNDING:
        raise UserError(f"The teachers do not fit: each needs its {needs.teacher.gpus:g} GPUs on one node")
    return Hardware(usable)


def _remedies(plan: Plan, prompt_tokens: int) -> Iterator[str]:
    config = plan.config
    hardware = plan.hardware

    def fits(**changes: Any) -> bool:
        tried = dataclasses.replace(plan, **changes)
        workload = Workload.of(tried.config, tried.model.context, prompt_tokens)
        return advise(tried.config, tried.model, tried.hardware, workload, PLANNED_KEYS).fits

    per_node = int(hardware.per_node) if len(hardware.nodes) > 1 else 8
    gpus = 2 * int(hardware.gpus)
    while gpus <= MAX_GPUS:
        larger = Hardware.uniform(gpus, hardware.rank_memory, per_node)
        if fits(hardware=larger):
            yield str(larger)
            break
        gpus *= 2

    for gib in (24, 48, 80, 140):
        larger = Hardware.uniform(int(hardware.gpus), gib * GIB, per_node)
        if gib * GIB > hardware.rank_memory and fits(hardware=larger):
            yield str(larger)
            break

    context = plan.model.context // 2
    while context >= SHORTEST_CONTEXT:
        shorter = {"generators.max_context": context}
        if fits(config=with_settings(config, shorter), model=dataclasses.replace(plan.model, context=context)):
            yield " ".join(as_overrides(shorter))
            break
        context //= 2

    adapter = {} if config.lora.rank else {"lora.rank": LORA_RANK}
    for settings in (adapter, adapter | {"lora.quantize": "nf4"}):
        adapted = with_settings(config, settings)
        if adapted != config and fits(config=adapted, model=model_sizes(adapted)):
            yield " ".join(as_overrides(settings))
            break


def as_json(advice: Advice) -> dict[str, Any]:
    plan = advice.plan
    return {
        "fits": plan.fits,
        "fits_as_written": not advice.problems_as_written,
        "overrides": advice.overrides,
        "problems": plan.problems(),
        "remedies": advice.remedies,
        "longest_episode_tokens": plan.workload.longest,
        "learner_peak_gib": _gib(plan.learner.peak),
        "learner_limit_gib": _gib(plan.learner_limit),
        "learner_parts_gib": _all_in_gib(dataclasses.asdict(plan.learner)),
        "generator_parts_gib": _all_in_gib(dataclasses.asdict(plan.generator)),
        "episodes_in_cache": plan.episodes_in_cache(plan.workload.longest),
        "host_gib": _all_in_gib(plan.host),
        "checkpoint_gib": _gib(plan.checkpoint),
        "disk_gib": _gib(plan.disk),
        "estimated_seconds": {
            "step": round(plan.step_seconds, 1),
            "learner": round(plan.learner_seconds, 1),
            "generators": round(plan.generator_seconds, 1),
        },
    }


def as_lines(advice: Advice) -> Iterator[str]:
    plan = advice.plan
    model = plan.model
    yield f"{plan.config.model}, with {model.weights / 1e9:.1f}B weights, on {plan.hardware}"
    yield f"Episodes of up to {plan.workload.longest:,} tokens, in a context of {model.context:,}"
    yield ""
    yield from _learner_lines(plan)
    if plan.has_engines:
        yield from _generator_lines(plan)
    if plan.config.teacher.model:
        yield "Teachers: their GPUs are not among those above, and their memory and time are not estimated"
    host = _all_in_gib(plan.host)
    yield f"Host memory: {host['rank']} GiB a rank, {host['generator']} a generator, {host['buffer']} for the buffer"
    yield (
        f"Disk: {_gib(plan.disk)} GiB, for {plan.kept_checkpoints} checkpoints of {_gib(plan.checkpoint)}, "
        "any snapshots and the final model"
    )
    if plan.fits:
        yield (
            f"Estimated step: {plan.step_seconds:.1f} s ({plan.learner_seconds:.1f} s to train and "
            f"{plan.generator_seconds:.1f} s to generate), on H100s at {speed.UTILIZATION:.0%} utilisation, "
            f"for episodes of {plan.workload.typical:,.0f} tokens"
        )
    yield ""
    yield from _verdict(advice)


def _learner_lines(plan: Plan) -> Iterator[str]:
    settings = plan.config.learner
    yield (
        f"Learner: {settings.workers} x {settings.gpus:g} GPU. A rank peaks at {_gib(plan.learner.peak)} GiB of the "
        f"{_gib(plan.learner_limit)} that it may use, in a pass of {plan.workload.longest_pass(plan.config):,} tokens"
    )
    yield _parts(dataclasses.asdict(plan.learner))
    if plan.model.rough_because:
        yield f"  The activations are a rule of thumb, because {plan.model.rough_because}."
    if plan.fits and plan.longest_trainable < plan.model.context:
        yield f"  An episode of more than {plan.longest_trainable:,} tokens would not fit."


def _generator_lines(plan: Plan) -> Iterator[str]:
    settings = plan.config.generators
    workload = plan.workload
    yield (
        f"Generators: {settings.count} x {settings.gpus:g} GPU. The KV cache of each holds "
        f"{plan.episodes_in_cache(workload.longest):,} episodes of {workload.longest:,} tokens"
    )
    yield _parts(dataclasses.asdict(plan.generator))


def _parts(parts: dict[str, float]) -> str:
    sizes = [f"{name} {size}" for name, size in _all_in_gib(parts).items() if size]
    return f"  GiB on each GPU: {', '.join(sizes)}"


def _verdict(advice: Advice) -> Iterator[str]:
    plan = advice.plan
    if not plan.fits:
        yield " ".join(["It does not fit, even with the most frugal settings.", *plan.problems()])
        yield "It would with any one of:" if advice.remedies else "No single change would make it fit."
        yield from (f"  {remedy}" for remedy in advice.remedies)
        return
    if advice.problems_as_written:
        yield " ".join(["It does not fit as written.", *advice.problems_as_written])
    if plan.gpus_used < plan.hardware.gpus - ROUNDING:
        yield f"It uses {plan.gpus_used:g} of the GPUs."
    yield "It fits with:" if advice.overrides else "It fits."
    if advice.overrides:
        yield "  " + " ".join(advice.overrides)


def _gib(size: float) -> float:
    return round(max(size, 0) / GIB, 1)


def _all_in_gib(sizes: dict[str, float]) -> dict[str, float]:
    return {name: _gib(size) for name, size in sizes.items()}
