"""What a run leaves has the architecture, the files and the tensors of the model that it began from."""

import json
import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from rlray import UserError
from rlray.config import LoraConfig
from rlray.learner import model_writer
from rlray.learner.model_files import ModelFiles
from rlray.models.spec import ModelSpec
from tests.exports import TOKENS, TOLERANCE, export_problem, gap, train_a_step
from tests.families import FAMILIES, load_reference, make_family
from tests.quantized import edit_config, edit_tensors
from tests.runs import read_weights

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")

IN_CI = ["qwen3_5_moe", "gemma3"]
OTHER_FILES = ["preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"]
# Qwen3.5 and others ship a module for speculative decoding, which Transformers does not load.
UNUSED = {"mtp.fc.weight": torch.arange(6.0).bfloat16().view(2, 3)}


def as_shipped(folder, family):
    make_family(folder, family)
    for name in OTHER_FILES:
        (folder / name).write_text(json.dumps({"file": name}))
    return edit_tensors(folder, lambda tensors: tensors | UNUSED)


@pytest.mark.parametrize(
    "family", [family if family in IN_CI else pytest.param(family, marks=pytest.mark.slow) for family in FAMILIES]
)
def test_an_export_is_the_original_with_the_trained_weights(tmp_path, family):
    folder = as_shipped(tmp_path / "model", family)
    assert export_problem(folder, tmp_path) is None
    for written in ("full/exported", "lora/exported", "lora/run/model"):
        torch.testing.assert_close(read_weights(tmp_path / written)["mtp.fc.weight"], UNUSED["mtp.fc.weight"])
        for name in OTHER_FILES:
            assert (tmp_path / written / name).read_bytes() == (folder / name).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "fault", "problem"),
    [
        (model_writer, "_copy_other_files", lambda *arguments: None, "lacks preprocessor_config.json"),
        (ModelFiles, "as_stored", lambda self, tensors: dict(tensors), "does not have the original's tensors"),
    ],
)
def test_an_injected_fault_in_writing_is_reported_as_a_problem(tmp_path, monkeypatch, owner, name, fault, problem):
    monkeypatch.setattr(owner, name, fault)
    assert problem in export_problem(as_shipped(tmp_path / "model", "gemma3"), tmp_path)


def test_a_head_that_the_files_hold_is_trained_by_itself_although_the_config_ties_it(tmp_path):
    folder = make_family(tmp_path / "model", "mistral3")
    edit_config(folder, tie_word_embeddings=True)
    expected = load_reference(folder)
    assert expected.lm_head.weight is not expected.get_input_embeddings().weight
    assert "lm_head.weight" in ModelSpec(folder).shapes()

    learner = train_a_step(folder, tmp_path / "run", {})
    assert gap(load_reference(tmp_path / "run/model"), learner.score(TOKENS)) < TOLERANCE


def test_a_tied_head_that_the_files_repeat_stays_tied_and_is_written_again(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_tensors(folder, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    assert "lm_head.weight" not in ModelSpec(folder).shapes()
    train_a_step(folder, tmp_path / "run", {})
    written = read_weights(tmp_path / "run/model")
    assert torch.equal(written["lm_head.weight"], written["model.embed_tokens.weight"])


@pytest.mark.slow
def test_a_wrappers_text_only_class_loads_the_merged_model_and_refuses_the_adapter(tmp_path):
    folder = make_family(tmp_path / "model", "qwen3_5")
    logprobs = train_a_step(folder, tmp_path / "run", {"rank": 4}).score(TOKENS)
    text_model = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    assert type(text_model).__name__ == "Qwen3_5ForCausalLM"
    assert gap(text_model, logprobs) < TOLERANCE
    # With targets that matched here, PEFT would go on without any of the adapter's tensors.
    with pytest.raises(ValueError, match="not found in the base model"):
        peft.PeftModel.from_pretrained(text_model, tmp_path / "run/model/adapter")


def test_files_that_hold_the_models_own_template_are_left_out_after_training_with_another(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "chat_template.json").write_text("{}")
    train_a_step(folder, tmp_path / "run", {"rank": 2})
    assert (tmp_path / "run/model/chat_template.json").exists()
    spec = ModelSpec(folder, chat_template="plain", lora=LoraConfig(rank=2))
    model_writer.write_merged(tmp_path / "plain", tmp_path / "run/model/adapter", spec)
    assert not (tmp_path / "plain/chat_template.json").exists()


def test_an_adapter_is_not_merged_into_a_model_that_lacks_its_layers(tiny, tmp_path):
    train_a_step(tiny, tmp_path / "run", {"rank": 2})
    other = ModelSpec(make_family(tmp_path / "other", "mixtral"), lora=LoraConfig(rank=2))
    with pytest.raises(UserError, match="no layer for the adapter's"):
        model_writer.write_merged(tmp_path / "merged", tmp_path / "run/model/adapter", other)
