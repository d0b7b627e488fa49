"""Reading a model's folder, and the errors for one that is wrong."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from rlray import UserError
from rlray.models.hub import model_folder
from rlray.models.spec import ModelSpec
from tests.tiny import CONTEXT, END, END_OF_TEXT


def test_the_spec_follows_the_config_and_the_models_files(configure):
    spec = ModelSpec.from_config(configure(precision={"dtype": "bfloat16", "fp32_head": False}))
    assert spec.dtype == torch.bfloat16
    assert spec.head_dtype == torch.bfloat16
    assert spec.context == CONTEXT
    assert spec.stop_ids == {END, END_OF_TEXT}


def test_max_context_can_lower_the_models_limit_but_not_raise_it(configure):
    assert ModelSpec.from_config(configure(generators={"max_context": 64})).context == 64
    with pytest.raises(UserError, match=f"the model's limit is {CONTEXT}"):
        _ = ModelSpec.from_config(configure(generators={"max_context": CONTEXT + 1})).context


def test_a_model_with_a_tensor_missing_is_refused_and_not_filled_at_random(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    tensors = load_file(tiny / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"model\.norm\.weight"):
        ModelSpec(folder).load(torch.float32)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json", "model.safetensors"])
def test_an_unreadable_file_is_the_users_error(tiny, tmp_path, name):
    spec = ModelSpec(shutil.copytree(tiny, tmp_path / "model"))
    (spec.folder / name).write_text("version https://git-lfs")
    with pytest.raises(UserError, match="model: cannot load"):
        _ = spec.stop_ids
        spec.load(torch.float32)


@pytest.mark.parametrize(
    ("model", "message"),
    [("./nowhere", "does not exist"), ("a/b/c", "neither a folder nor a hub name"), (".", "has no config.json")],
)
def test_the_error_for_a_wrong_model_name_says_what_is_wrong(tmp_path, monkeypatch, model, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        model_folder(model)
