"""The shipped recipes. Those for datasets also train, on local files and with a tiny model."""

import json
import re
from pathlib import Path

import pytest

from rlray.cluster.resources import Node, make_layout, needs_of
from rlray.commands.plan import plan_run
from rlray.config import check_trainable, load_config, with_settings
from rlray.planning.hardware import GIB, Hardware
from rlray.planning.workload import PROMPT_TOKENS
from tests import runs, tiny
from tests.chat.families import tokenizer_for
from tests.families import make_family
from tests.marks import DATA, needs_data
from tests.real_models import write_config

FILES = {"gsm8k": "gsm8k/train.jsonl", "ifeval": "ifeval/input_data.jsonl", "math": "math500/first_250.jsonl"}
RECIPES = sorted(Path(__file__).parents[1].glob("configs/*.yaml"))
GPU_RECIPES = [file for file in RECIPES if "GPU" in file.read_text()]


def header_of(file):
    return re.match(r"(#.*\n)*", file.read_text())[0]


@pytest.mark.parametrize("file", RECIPES, ids=lambda file: file.stem)
def test_a_recipe_is_valid_for_training_and_says_what_to_expect(file):
    check_trainable(load_config(file.stem))
    assert re.search(r"Expect .*\d|No result has been measured", header_of(file))


@pytest.mark.parametrize("file", GPU_RECIPES, ids=lambda file: file.stem)
def test_a_gpu_recipe_fits_the_hardware_that_it_states(file, tmp_path):
    config = load_config(file.stem)
    config = with_settings(config, {"model": str(write_config(tmp_path, config.model))})
    stated = re.findall(r"(\d+) GPUs? of (\d+) GiB", header_of(file))
    assert stated
    for gpus, gib in stated:
        # A card has a little less than its name says.
        advice = plan_run(config, Hardware.uniform(int(gpus), 0.98 * int(gib) * GIB), PROMPT_TOKENS)
        assert advice.problems_as_written == []


@pytest.mark.parametrize(
    ("recipe", "family", "template"),
    [
        ("qwen3_8b_math", "qwen3", "qwen3"),
        pytest.param("qwen3_5_tools", "qwen3_5", "qwen3_5_think", marks=pytest.mark.slow),
        pytest.param("gpt_oss_lora", "gpt_oss", "gptoss", marks=pytest.mark.slow),
        pytest.param("qwen3_30b_a3b", "qwen3_moe", "qwen3", marks=pytest.mark.slow),
    ],
)
async def test_a_models_recipe_trains_a_tiny_model_of_its_family(tmp_path, recipe, family, template):
    model = make_family(tmp_path / "model", family, max_position_embeddings=4096)
    tokenizer = tokenizer_for(template)
    tokenizer.save_pretrained(model)
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": tokenizer.eos_token_id}))
    rows = [{"prompt": f"What is {number} + 1?", "solution": str(number + 1)} for number in range(50)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    overrides = [f"model={model}", f"output={tmp_path}/run", f"env.path={tmp_path}/rows.json", "env.reward_workers=1"]
    overrides += ["train.steps=2", "train.groups_per_step=2", "train.group_size=2", "sampling.max_tokens=8"]
    config = load_config(recipe, [*overrides, "eval.tasks=1", "generators.count=1", "generators.max_context=4096"])
    assert await runs.train(config)
    runs.assert_accounted(config)
    for row in runs.metrics(config):
        assert "reward/math/correct" in row


@needs_data
@pytest.mark.parametrize(
    ("recipe", "part", "staleness"), [("gsm8k", "correct", 0), ("ifeval", "prompt_loose", 2), ("math", "correct", 2)]
)
async def test_a_recipe_trains_on_a_local_file(tmp_path, recipe, part, staleness):
    model = tiny.make_model(tmp_path / "model", tiny.LlamaConfig(**tiny.SIZES | {"max_position_embeddings": 4096}))
    overrides = [f"model={model}", f"output={tmp_path}/run", f"env.path={DATA / FILES[recipe]}", "env.reward_workers=1"]
    overrides += ["train.steps=2", "train.groups_per_step=2", "train.group_size=2", f"train.max_staleness={staleness}"]
    config = load_config(recipe, [*overrides, "sampling.max_tokens=8", "eval.tasks=2", "generators.count=1"])
    assert await runs.train(config)
    runs.assert_accounted(config)
    for row in runs.metrics(config) + runs.metrics(config, "eval"):
        assert f"reward/{recipe}/{part}" in row


@pytest.mark.parametrize(("recipe", "gpus"), [("1gpu", [1]), ("8gpus", [8]), ("2nodes", [8, 8])])
def test_a_hardware_recipe_fills_its_hardware(recipe, gpus):
    config = load_config(recipe)
    nodes = [Node(str(index), 8, count) for index, count in enumerate(gpus)]
    plan = make_layout(needs_of(config, nodes, True), nodes, config.generators.count)
    assert len(plan.generators) == config.generators.count
    assert len(set(plan.ranks)) == 1
