"""On fixed groups, the loss, its metrics and its gradient equal the first release's, on one rank and on two."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.release.gradients import CASES, compute
from tests.release.stored import read_interface, unpack_project

TOLERANCE = 1e-6
# These count the work of one way to pack and share out the tokens, and are no part of the loss.
PACKING_METRICS = {"computed_tokens", "busiest_rank_tokens"}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """One copy for all cases, since they only read it."""
    return unpack_project(tmp_path_factory.mktemp("project"))


@pytest.fixture(scope="module")
def two_rank_results(project):
    """Every case, computed by one pair of real ranks over gloo."""
    command = [sys.executable, "-m", "tests.release.gradients", project]
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"CUDA_VISIBLE_DEVICES": ""}}
    processes = [subprocess.Popen([*command, str(rank)], **options) for rank in range(2)]
    try:
        for process in processes:
            assert process.wait(600) == 0
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return pickle.loads((project / "results.pickle").read_bytes())


def flatten(gradients):
    return torch.cat([gradients[name].flatten().double() for name in sorted(gradients)])


def assert_equals_the_release(project, name, advantages, metrics, gradients):
    case = CASES[name]
    for values, expected_values in zip(advantages, case["advantages"], strict=True):
        for value, expected in zip(values, expected_values, strict=True):
            assert value == (None if expected is None else pytest.approx(expected, abs=TOLERANCE))

    assert abs(metrics["loss"] - case["metrics"]["loss"]) <= TOLERANCE
    for key in case["metrics"].keys() - PACKING_METRICS:
        expected = case["metrics"][key]
        if expected is None:
            assert metrics[key] is None, key
        else:
            assert metrics[key] == pytest.approx(expected, rel=TOLERANCE, abs=TOLERANCE), key

    expected_gradients = load_file(project / "golden" / f"{name}.safetensors")
    assert gradients.keys() == expected_gradients.keys()
    expected = flatten(expected_gradients)
    difference = flatten(gradients) - expected
    assert difference.abs().max() <= TOLERANCE
    assert difference.norm() / expected.norm() <= TOLERANCE


def test_every_released_preset_has_a_case():
    assert read_interface()["presets"].keys() <= CASES.keys()


@pytest.mark.parametrize("name", CASES)
def test_one_rank_gives_the_loss_and_gradient_of_the_release(project, name):
    assert_equals_the_release(project, name, *compute(project, CASES[name]))


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_give_the_loss_and_gradient_of_the_release(project, two_rank_results, name):
    assert_equals_the_release(project, name, *two_rank_results[name])
