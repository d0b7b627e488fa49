"""`rlray train` with vLLM on this year's models, with no setting that is special to any of them."""

import json

import pytest

from tests.families import make_family
from tests.marks import needs_vllm
from tests.runs import assert_exact, episodes, metrics, versions

pytestmark = [needs_vllm, pytest.mark.slow]


@pytest.mark.parametrize("family", ["qwen3_5", "gpt_oss", "gemma3", "mixtral"])
def test_two_steps_train_on_what_vllm_sampled(command, configure, tmp_path, family):
    config = configure(
        model=str(make_family(tmp_path / family, family)),
        train={"steps": 2, "max_staleness": 0, "lr": 3e-3},
        generators={"engine": "vllm"},
        checkpoint={"snapshot_every": 1},
    )
    command(config).finish()
    assert [row["logprob_gap"] < 1e-3 for row in metrics(config)] == [True, True]
    assert {version for episode in episodes(config) for version in versions(episode)} == {0, 1}
    assert_exact(config)


def test_eval_serves_a_wrappers_own_files(command, configure, dataset, tmp_path):
    folder = make_family(tmp_path / "model", "gemma3")
    config = configure(model=str(folder), env=dataset(holdout=0.5), eval={"tasks": 4}, generators={"engine": "vllm"})
    command(config, verb="eval").finish()
    assert json.loads((config.output / "evals.jsonl").read_text())["failed"] == 0
