"""`rlray plan` for published models, of which only the config.json is here."""

import json

import pytest
import yaml

from benchmarks.plan.__main__ import TOLERANCE, compare
from benchmarks.plan.cases import Case
from rlray.cli import main
from rlray.engines import vllm_settings
from rlray.generator import build
from rlray.learner import attention, head, optimizer
from rlray.planning import generator_memory, learner_memory
from tests.real_models import write_config

LONG = ["sampling.max_tokens=14000", "generators.max_context=16384"]


@pytest.fixture
def rlray_plan(capsys, tmp_path):
    """Plans a config that sets only a model and a dataset. Returns the exit status, stdout and stderr."""

    def run(model, gpus, gib, *arguments):
        folder = write_config(tmp_path / model, model)
        settings = {"model": str(folder), "output": "run", "env": {"path": "absent.jsonl", "reward": "gsm8k"}}
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
        status = main(["plan", str(tmp_path / "config.yaml"), *arguments, f"--gpus={gpus}", f"--gpu-memory={gib}"])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def plan(rlray_plan):
    def run(model, gpus, gib, *overrides):
        status, out, _ = rlray_plan(model, gpus, gib, *overrides, "--json")
        assert status == 0
        return json.loads(out)

    return run


def settings_of(result):
    return {key: yaml.safe_load(value) for key, value in (text.split("=") for text in result["overrides"])}


def test_the_overrides_make_7b_fit_at_16k_and_then_need_no_change(plan):
    result = plan("Qwen/Qwen2.5-7B-Instruct", 8, 80, *LONG)
    assert result["fits"]
    assert result["learner_peak_gib"] < 72
    assert result["learner_peak_gib"] == pytest.approx(sum(result["learner_parts_gib"].values()), abs=0.4)
    settings = settings_of(result)
    assert settings["learner.activation_checkpointing"] is True
    assert settings["learner.micro_batch_tokens"] == 16384  # The longest episode needs that much anyway.

    again = plan("Qwen/Qwen2.5-7B-Instruct", 8, 80, *LONG, *result["overrides"])
    assert again == result | {"overrides": []}


def test_a_setting_of_the_users_is_kept_unless_the_run_cannot_fit_with_it(plan):
    kept = plan("Qwen/Qwen2.5-7B-Instruct", 8, 80, *LONG, "learner.workers=5")
    assert kept["fits_as_written"]
    assert "learner.workers" not in settings_of(kept)

    changed = plan("Qwen/Qwen2.5-7B-Instruct", 8, 80, *LONG, "learner.activation_checkpointing=false")
    assert (changed["fits_as_written"], changed["fits"]) == (False, True)
    assert settings_of(changed)["learner.activation_checkpointing"] is True


def test_where_nothing_fits_each_remedy_does(plan):
    result = plan("Qwen/Qwen3-8B", 2, 40, *LONG)
    assert not result["fits"]
    assert "A learner rank needs" in result["problems"][0]
    more_gpus, *_, adapter = result["remedies"]
    assert plan("Qwen/Qwen3-8B", int(more_gpus.split()[0]), 40, *LONG)["fits"]
    assert adapter.startswith("lora.rank")
    assert plan("Qwen/Qwen3-8B", 2, 40, *LONG, *adapter.split())["fits"]


@pytest.mark.parametrize(("model", "ranks", "gpus"), [("Qwen/Qwen3-8B", 2, 4), ("Qwen/Qwen3-30B-A3B", 8, 16)])
def test_offloading_is_what_lets_a_model_train_in_full_on_few_cards(plan, model, ranks, gpus):
    layout = [*LONG, f"learner.workers={ranks}"]
    assert not plan(model, gpus, 80, *layout, "learner.offload=none")["fits_as_written"]
    result = plan(model, gpus, 80, *layout)
    assert result["fits_as_written"]
    assert settings_of(result)["learner.offload"] == "optimizer"
    assert result["learner_parts_gib"]["optimizer"] == 0


def test_episodes_of_many_turns_are_admitted_as_far_as_the_cache_holds_them(plan):
    agent = ["env.tools=python", "generators.max_context=32768", "generators.gpus=1", "train.group_size=4"]
    result = plan("Qwen/Qwen3-8B", 8, 80, *agent)
    # A token takes 2 x 36 layers x 8 heads x 128 x 2 bytes, so an episode takes 4.5 GiB.
    assert result["episodes_in_cache"] == int(result["generator_parts_gib"]["cache"] / 4.5)
    assert 0 <= result["episodes_in_cache"] - settings_of(result)["generators.max_episodes"] < 4


def test_short_episodes_get_vllms_full_batch(plan):
    assert settings_of(plan("Qwen/Qwen2.5-1.5B-Instruct", 8, 80))["generators.batching.max_size"] == 1024


def test_windows_and_recurrent_layers_take_less_of_the_cache(plan):
    lora = [*LONG, "lora.rank=8", "generators.gpus=1"]
    for model, gib in (("openai/gpt-oss-20b", 12 * 8 * 64 * 4 / 2**16), ("Qwen/Qwen3.5-9B", 8 * 4 * 256 * 4 / 2**16)):
        result = plan(model, 8, 80, *lora)
        assert result["episodes_in_cache"] == pytest.approx(result["generator_parts_gib"]["cache"] / gib, rel=0.15)


def test_a_checkpoint_has_12_bytes_a_weight_and_the_disk_holds_the_retention(plan):
    result = plan("Qwen/Qwen2.5-14B-Instruct", 16, 80, "checkpoint.keep=2", "checkpoint.keep_best=0")
    assert result["checkpoint_gib"] * 2**30 == pytest.approx(177e9, rel=0.01)
    assert result["disk_gib"] == pytest.approx((3 + 1 / 3) * result["checkpoint_gib"], rel=0.01)


def test_the_text_labels_times_as_estimates_and_ends_with_the_overrides(rlray_plan, plan):
    status, out, _ = rlray_plan("Qwen/Qwen3-8B", 8, 80, *LONG)
    assert status == 0
    assert "with 8.2B weights, on 8 GPUs of 80 GiB" in out
    assert "Estimated step:" in out
    assert out.splitlines()[-1].split() == plan("Qwen/Qwen3-8B", 8, 80, *LONG)["overrides"]


@pytest.mark.parametrize(
    ("gpus", "gib", "overrides", "message"),
    [(0, 80, [], "--gpus should be from 1"), (8, "nan", [], "--gpu-memory"), (8, 80, ["learner.gpus=0"], "on GPUs")],
)
def test_hardware_that_cannot_be_planned_for_is_refused(rlray_plan, gpus, gib, overrides, message):
    status, _, err = rlray_plan("Qwen/Qwen3-0.6B", gpus, gib, *overrides)
    assert status == 2
    assert message in err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "case"),
    [("real", Case("qwen3", 2048, dtype="float32")), ("fake", Case("Qwen/Qwen2.5-7B-Instruct", 16384, 4, True))],
)
def test_the_learners_peak_is_what_the_learner_takes(method, case):
    row = compare(method, case)
    assert row["plan_gib"] == pytest.approx(row["measured_gib"], rel=TOLERANCE)


@pytest.mark.parametrize(
    ("copy", "original", "names"),
    [
        (learner_memory, head, ["CHUNK_LOGITS", "SLICE_LOGITS", "GPU_SLICE_LOGITS", "SLICE_VOCABULARY"]),
        (learner_memory, attention, ["MAX_BLOCK", "MAX_FLASH_HEAD_SIZE"]),
        (learner_memory, optimizer, ["PIECE_WEIGHTS"]),
        (generator_memory, vllm_settings, ["GPU_MEMORY", "CUDA_CONTEXT_BYTES", "PROMPT_LOGPROBS_CHUNK"]),
        (generator_memory, build, ["GPU_STAGING_SHARE", "VLLM_MEMORY_ARGUMENTS"]),
    ],
)
def test_the_plan_has_the_constants_of_the_code_that_it_models(copy, original, names):
    assert [vars(copy)[name] for name in names] == [vars(original)[name] for name in names]
