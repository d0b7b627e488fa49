"""The shipped recipes. Those for datasets also train, on local files and with a tiny model."""

import re
from pathlib import Path

import pytest

from rlray.cluster.resources import Node, make_layout, needs_of
from rlray.config import check_trainable, load_config
from tests import runs, tiny
from tests.marks import DATA, needs_data

FILES = {"gsm8k": "gsm8k/train.jsonl", "ifeval": "ifeval/input_data.jsonl", "math": "math500/first_250.jsonl"}
RECIPES = sorted(Path(__file__).parents[1].glob("configs/*.yaml"))


@pytest.mark.parametrize("file", RECIPES, ids=lambda file: file.stem)
def test_a_recipe_is_valid_for_training_and_says_what_to_expect(file):
    check_trainable(load_config(file.stem))
    header = re.match(r"(#.*\n)*", file.read_text())[0]
    assert re.search(r"Expect .*\d|No result has been measured", header)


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
