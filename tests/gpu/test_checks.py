"""Each check of `python -m benchmarks.gpu` fails when a fault of the kind that it looks for is planted in rlray."""

import dataclasses

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.gpu import inputs, reference, speed
from benchmarks.gpu.parts import PARTS, Setup
from benchmarks.gpu.runner import run_part
from rlray.engines.decoders import BatchedDecoder
from rlray.engines.transformers import TransformersEngine
from rlray.engines.verified import VerifiedEngine
from rlray.learner.learner import Learner
from rlray.learner.model import PolicyModel

PARTS_BY_NAME = {part.name: part for part in PARTS}


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    return Setup(small=True, scratch=tmp_path_factory.mktemp("gpu-check"))


def positions_wrap_around(monkeypatch):
    """Positions wrap, as they would in too narrow a type. The self-check's rows are too short to show it."""
    make_tree = PolicyModel.tree

    def wrapped(self, samples):
        tree = make_tree(self, samples)
        return dataclasses.replace(tree, positions=tree.positions % 16)

    monkeypatch.setattr(PolicyModel, "tree", wrapped)


def branches_lose_their_state(monkeypatch):
    def run_unchecked(compute, *arguments):
        compute()

    monkeypatch.setattr("rlray.models.recurrent._Cache.has_previous_state", lambda *arguments, **options: False)
    # The learner's own checks would notice, and it would fall back to whole sequences.
    monkeypatch.setattr("rlray.models.recurrent.Mixer.continues_its_state", lambda *arguments: True)
    monkeypatch.setattr("rlray.models.forward.self_check", run_unchecked)


def engine_ignores_the_temperature(monkeypatch):
    generate = TransformersEngine.generate

    def at_temperature_1(self, prompt, sampling, seed):
        return generate(self, prompt, sampling.model_copy(update={"temperature": 1.0}), seed)

    monkeypatch.setattr(TransformersEngine, "generate", at_temperature_1)


def engine_misses_an_unverified_update(monkeypatch):
    """The engine takes the new version's number but keeps the first weights that it was sent."""
    first_buckets = []

    async def update(self, buckets, version, probe, checksums=None):
        if not first_buckets:
            first_buckets.extend(buckets)
        await self.engine.load(first_buckets, version)

    monkeypatch.setattr(VerifiedEngine, "update", update)


def probe_is_skipped(monkeypatch):
    update = VerifiedEngine.update
    monkeypatch.setattr(
        VerifiedEngine, "update", lambda self, buckets, version, *_: update(self, buckets, version, None)
    )


def old_cache_is_shared(monkeypatch):
    monkeypatch.setattr(BatchedDecoder, "stop_sharing", lambda self: None)


def engine_compares_no_checksums(monkeypatch):
    monkeypatch.setattr("rlray.engines.transformers.mismatches", lambda expected, found: [])


def resume_loses_the_moments(monkeypatch):
    make_learner = inputs.make_learner

    def forgetful(config, checkpoint=None):
        learner = make_learner(config, checkpoint)
        learner._state.optimizer.state.clear()
        return learner

    monkeypatch.setattr(inputs, "make_learner", forgetful)


def advantages_have_the_wrong_sign(monkeypatch):
    step = Learner.step

    def negated(self, groups, advantages, *rest):
        return step(self, groups, [[-value for value in values] for values in advantages], *rest)

    monkeypatch.setattr(Learner, "step", negated)


FAMILIES = ["gpt_oss", "gemma2", "qwen3_5"]
# A check, the fault that is planted, and the comparison that has to notice it.
FAULTS = [
    ("gradient-fp32", positions_wrap_around, "gradient's error"),
    ("gradient-bf16", positions_wrap_around, "gradient's error"),
    ("gradient-16k", positions_wrap_around, "gradient's error"),
    ("gradient-0.5b", positions_wrap_around, "worst tensor's error"),
    ("engine-fp32", engine_ignores_the_temperature, "largest log-prob gap"),
    ("engine-bf16", engine_ignores_the_temperature, "mean log-prob gap"),
    ("gradient-gpt_oss", positions_wrap_around, "gradient's error"),
    ("gradient-gemma2", positions_wrap_around, "gradient's error"),
    ("gradient-qwen3_5", branches_lose_their_state, "gradient's error"),
    *((f"engine-{family}", engine_ignores_the_temperature, "mean log-prob gap") for family in FAMILIES),
    ("update-fp32", engine_misses_an_unverified_update, "largest log-prob gap"),
    ("update-bf16", probe_is_skipped, "stale weights refused"),
    ("lora-gradient-fp32", positions_wrap_around, "gradient's error"),
    ("lora-gradient-bf16", positions_wrap_around, "gradient's error"),
    ("lora-update-fp32", probe_is_skipped, "stale weights refused"),
    ("lora-update-bf16", engine_misses_an_unverified_update, "mean log-prob gap"),
    ("keep-cache", old_cache_is_shared, "largest log-prob gap"),
    ("exact-bf16", engine_compares_no_checksums, "missed updates that pass"),
    ("lora-exact-bf16", engine_compares_no_checksums, "missed updates that pass"),
    ("resume", resume_loses_the_moments, "error of three updates"),
    ("lora-resume", resume_loses_the_moments, "error of three updates"),
    ("learning", advantages_have_the_wrong_sign, "reward gained"),
    ("learning", engine_misses_an_unverified_update, "worst step's log-prob gap"),
]


@pytest.mark.parametrize(("name", "plant_fault", "comparison"), FAULTS)
def test_a_check_notices_a_planted_fault(setup, monkeypatch, name, plant_fault, comparison):
    plant_fault(monkeypatch)
    result = run_part(PARTS_BY_NAME[name], setup)
    assert result.status == "failed", result
    assert comparison in [each.name for each in result.findings.comparisons if not each.holds]


def test_every_check_has_a_planted_fault():
    assert {name for name, _, _ in FAULTS} == {name for name in PARTS_BY_NAME if not name.startswith("speed-")}


def test_running_out_of_memory_is_a_result_of_the_baseline_and_an_error_of_the_learner(setup, monkeypatch):
    def run_out_of_memory(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(reference, "backward", run_out_of_memory)
    monkeypatch.setattr(Learner, "step", run_out_of_memory)
    baseline = run_part(PARTS_BY_NAME["speed-0.5b-16k-padded"], setup)
    assert baseline.status == "ok"
    assert baseline.findings.metrics == {"peak GiB": "out of memory"}
    assert run_part(PARTS_BY_NAME["speed-0.5b-16k-rlray"], setup).status == "error"


def test_the_useful_flops_of_one_episode_are_those_that_torch_counts(setup):
    shape = inputs.shape_of(setup, "1.5b")
    workload = inputs.Workload(1, 2, prompt=20, longest_reply=13, shortest_reply=13, micro_batch_tokens=64)
    batch = [inputs.random_episodes(workload, shape.vocabulary)[0][:1]]
    plain = reference.load(inputs.model_folder(setup, "1.5b"))
    plain.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        reference.backward(plain, batch, 1.0, torch.float32)

    # Eager attention also multiplies the pairs that the causal mask hides.
    tokens = 20 + 13 - 1
    masked_flops = 12 * shape.layers * shape.hidden * tokens * (tokens - 1) // 2
    assert speed.useful_flops(shape, batch) == pytest.approx(counter.get_total_flops() - masked_flops, rel=1e-3)
