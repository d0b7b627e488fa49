"""Multimodal wrappers run as text models."""

import logging

import pytest
import torch

from rlray.config import LoraConfig
from rlray.learner.model import PolicyModel
from rlray.models.spec import ModelSpec, named_weights
from tests import runs
from tests.exports import TOKENS, gap
from tests.families import FAMILIES, load_reference, make_family
from tests.tiny import plain_logprobs

WRAPPERS = [family for family, (name, _) in FAMILIES.items() if name.endswith("ForConditionalGeneration")]


@pytest.mark.parametrize("family", WRAPPERS)
def test_a_wrapper_holds_and_adapts_only_its_decoder_and_its_head(tmp_path, family):
    folder = make_family(tmp_path, family)
    plain = load_reference(folder)
    model = ModelSpec(folder).load(torch.float32)
    assert type(model) is type(plain)
    assert gap(plain, plain_logprobs(model, TOKENS)[1:]) < 1e-5

    text_names = {name for name in named_weights(plain) if name.startswith(("model.language_model.", "lm_head."))}
    assert text_names < named_weights(plain).keys()
    assert named_weights(model).keys() == text_names == ModelSpec(folder).shapes().keys()
    adapter_names = ModelSpec(folder, lora=LoraConfig(rank=2, targets=["q_proj"])).shapes()
    assert adapter_names
    assert all(".language_model." in name for name in adapter_names)


def test_transformers_does_not_warn_about_the_removed_tower(tmp_path, caplog, monkeypatch):
    spec = ModelSpec(make_family(tmp_path, "mistral3"))
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    assert PolicyModel(spec).shares_prefixes
    assert "vision_config" not in caplog.text


@pytest.mark.parametrize("lora", [{}, {"rank": 2}], ids=["full", "lora"])
@pytest.mark.parametrize("family", WRAPPERS)
@pytest.mark.slow
async def test_a_run_of_a_wrapper_trains_on_what_it_sampled(configure, tmp_path, family, lora):
    train = {"steps": 2, "max_staleness": 0, "lr": 3e-3}
    config = configure(model=make_family(tmp_path / "model", family), train=train, lora=lora)
    assert await runs.train(config)
    assert [row["logprob_gap"] < 1e-4 for row in runs.metrics(config)] == [True, True]
    assert all(row["grad_norm"] > 0 for row in runs.metrics(config))
