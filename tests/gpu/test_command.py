"""`python -m benchmarks.gpu` as a user runs it, and the runner that keeps one part's trouble from the others."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.gpu import report
from benchmarks.gpu.__main__ import LISTED_MODULES, select_parts
from benchmarks.gpu.parts import PARTS, Part, Setup
from benchmarks.gpu.runner import run_parts

ROOT = Path(__file__).parents[2]
# A real run needs these, and the GPU check must not.
NOT_NEEDED = ["ray", "vllm"]


@pytest.fixture
def python(tmp_path):
    """Runs Python with no GPU, and with the `hidden` modules unimportable in it and in every process that it starts."""

    def run(*arguments, hidden=NOT_NEEDED):
        (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({hidden!r}))\n")
        variables = os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
        return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=variables, capture_output=True, text=True)

    return run


def test_every_part_passes_on_a_cpu_without_ray_and_vllm(python, tmp_path):
    for module in NOT_NEEDED:
        assert "ModuleNotFoundError" in python("-c", f"import {module}").stderr

    done = python("-m", "benchmarks.gpu", "--small", "--json", tmp_path / "results.json")

    assert done.returncode == 0, done.stdout + done.stderr
    assert f"{len(PARTS)} of {len(PARTS)} parts ok" in done.stdout
    results = json.loads((tmp_path / "results.json").read_text())
    assert f"torch {results['machine']['torch']}" in done.stdout
    findings = {part["part"]: part["findings"] for part in results["parts"]}
    assert list(findings) == [part.name for part in PARTS]
    for name, found in findings.items():
        assert found["metrics"] if name.startswith("speed-") else found["comparisons"]
        if name.endswith("-rlray"):  # The baseline is fair only if it computes the same gradient.
            baseline = findings[name.replace("-rlray", "-padded")]
            assert found["metrics"]["grad norm"] == pytest.approx(baseline["metrics"]["grad norm"], rel=0.02)


def test_parts_past_the_overall_deadline_are_listed_and_fail_the_run(python):
    done = python("-m", "benchmarks.gpu", "--small", "--deadline", "0", "--only", "resume")
    assert done.returncode == 1
    assert done.stdout.splitlines()[-2:] == ["not run: resume", "not run: lora-resume"]


@pytest.mark.parametrize(
    ("arguments", "hidden", "message"),
    [
        ([], [], "needs a GPU"),
        (
            ["--small"],
            ["tensordict"],
            "needs tensordict. Run: pip install --no-deps -r benchmarks/gpu/requirements.txt",
        ),
        (["--small"], ["peft"], "needs peft. Run: pip install peft"),
        (["--only", "nothing"], [], "No part's name contains 'nothing'"),
        (["--json", "no/such/folder/results.json"], [], "a folder that exists"),
    ],
)
def test_a_run_that_cannot_work_is_refused_in_one_line(python, arguments, hidden, message):
    done = python("-m", "benchmarks.gpu", *arguments, hidden=hidden)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert message in line


def test_parts_are_selected_by_pattern_and_keep_their_order():
    selected = select_parts(["1.5b-short-*", "engine-bf16"])
    assert [part.name for part in selected] == ["engine-bf16", "speed-1.5b-short-rlray", "speed-1.5b-short-padded"]


def test_the_requirements_file_has_the_modules_that_the_command_looks_for():
    lines = (ROOT / "benchmarks/gpu/requirements.txt").read_text().splitlines()
    names = {line.partition("==")[0].replace("-", "_") for line in lines if not line.startswith("#")}
    assert names == {*LISTED_MODULES, "typing_extensions"}


def test_a_part_that_fails_hangs_or_crashes_does_not_hide_the_others(tmp_path):
    def part(name, seconds=300):
        return Part(name, f"tests.gpu.troubled_parts:{name}", seconds=seconds)

    expected = [
        (part("report_process"), "ok", None),
        (part("measure_nan"), "failed", None),
        (part("raise_error"), "error", "a planted error"),
        (part("fall_back"), "error", "a planted fallback"),
        (part("does_not_exist"), "error", "does_not_exist"),
        (part("report_process"), "ok", None),
        (part("hang", seconds=0.5), "timed out", "Gave up waiting for the part"),
        (part("crash"), "crashed", "exit code -9"),
        (part("break_the_gpu"), "error", "illegal memory access"),
        (part("report_process"), "ok", None),
    ]
    parts = [each for each, _, _ in expected]
    results = list(run_parts(parts, Setup(small=True, scratch=tmp_path), deadline=time.monotonic() + 800))

    for result, (_, status, message) in zip(results, expected, strict=True):
        assert result.status == status
        assert message is None or message in report.progress_lines(result)
    first, after_errors, last = (result.findings.metrics["pid"] for result in results if result.status == "ok")
    assert first == after_errors != last
    assert "3 of 10 parts ok" in report.summary(results, {}, seconds=0)
    report.write_json(tmp_path / "results.json", results, {}, small=True)
    written = json.loads((tmp_path / "results.json").read_text())
    assert written["parts"][1]["findings"]["comparisons"][0]["value"] == "nan"
