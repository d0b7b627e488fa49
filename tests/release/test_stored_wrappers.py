"""Runs of multimodal wrappers that the first release stopped midway.

It loaded Qwen3.5 as its text-only class and adapted no experts. It loaded and adapted Gemma with its vision tower.
"""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import rlray
from rlray import cli
from rlray.store.run_folder import RunFolder
from tests import runs
from tests.release.stored import STOPPED_AT, WRAPPER_RUNS, checkpoint_of, read_json, unpack_project
from tests.release.test_stored_runs import NEXT_STEP, config_of

# An update moves a weight by about 1e-2, and one without the stored moments differs by as much. The gradients of linear
# attention's decay are near 0 here, and AdamW magnifies their rounding to 1e-4.
WEIGHT_TOLERANCE = 3e-4

IN_CI = [("qwen3_5_moe", "two_ranks"), ("qwen3_5_moe", "lora"), ("gemma3", "lora")]
every_run = pytest.mark.parametrize(
    ("family", "run"),
    [
        pytest.param(family, run, marks=[] if (family, run) in IN_CI else pytest.mark.slow)
        for family, names in WRAPPER_RUNS.items()
        for run in names
    ],
)


def distance(a, b):
    """The largest difference between two folders' weights, as the class that the release loaded has them."""
    left, right = (AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).state_dict() for folder in (a, b))
    return max((left[name] - right[name]).abs().max().item() for name in left)


@every_run
async def test_a_resumed_run_of_a_wrapper_makes_the_update_that_the_release_made(tmp_path, family, run):
    project = unpack_project(tmp_path / "project", family)
    config = config_of(project, run, "learner.workers=1", f"train.steps={NEXT_STEP}")
    assert await runs.train(config)

    expected = project / "expected" / run
    for name in ("loss", "grad_norm", "updates"):
        expected_value = read_json(expected / "next_metrics.json")[name]
        assert runs.metrics(config)[STOPPED_AT][name] == pytest.approx(expected_value, rel=1e-4, abs=1e-6), name
    final = config.output / "model"
    assert distance(final, expected / "next_model") < WEIGHT_TOLERANCE
    assert distance(final, expected / "export") > 10 * WEIGHT_TOLERANCE
    # From here on, the run writes what it began from.
    assert runs.read_weights(final).keys() == runs.read_weights(project / "base").keys()
    assert AutoConfig.from_pretrained(final).architectures == AutoConfig.from_pretrained(project / "base").architectures


@every_run
def test_an_export_of_a_stored_wrapper_has_the_weights_of_the_releases_export(tmp_path, family, run):
    project = unpack_project(tmp_path / "project", family)
    assert cli.main(["export", str(project / "runs" / run), str(tmp_path / "exported")]) == 0
    assert distance(tmp_path / "exported", project / "expected" / run / "export") < 1e-6


def test_the_stored_runs_have_the_names_that_need_translating(tmp_path):
    qwen = unpack_project(tmp_path / "qwen", "qwen3_5_moe")
    assert "model.norm.weight" in runs.read_weights(checkpoint_of(qwen, "two_ranks") / "model")
    assert "model.norm.weight:exp_avg" in runs.read_weights(checkpoint_of(qwen, "full"))
    qwen_factors = runs.read_weights(checkpoint_of(qwen, "lora") / "adapter")
    assert not any("language_model" in name or ".experts." in name for name in qwen_factors)
    gemma = unpack_project(tmp_path / "gemma", "gemma3")
    assert any("vision_tower" in name for name in runs.read_weights(checkpoint_of(gemma, "lora") / "adapter"))


@pytest.mark.slow
async def test_an_adapter_without_experts_stays_so_through_resumes_and_branches(tmp_path):
    project = unpack_project(tmp_path / "project", "qwen3_5_moe")
    config = config_of(project, "lora", f"train.steps={NEXT_STEP}")
    assert config.lora.experts == "auto"
    branch = rlray.Config(**config.to_dict() | {"output": tmp_path / "branch", "init_from": f"{config.output}@2"})
    assert await runs.train(branch)

    run = RunFolder(config.output)
    with run.driving(run.continued(config)):  # This records today's settings.
        pass
    assert run.continued(config).lora.experts is False
    with pytest.raises(rlray.UserError, match=r"lora\.experts: False -> True"):
        await runs.train(config_of(project, "lora", "lora.experts=true"))
