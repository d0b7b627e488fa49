"""Models that come with their own Python code."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from rlray import UserError
from rlray.cli import main
from rlray.models.spec import ModelSpec
from rlray.store.run_folder import RunFolder
from tests.models.averager import Averager, AveragerConfig
from tests.runs import metrics, train, weight_distance
from tests.tiny import END, VOCAB, make_tokenizer


@pytest.fixture
def custom(tmp_path, monkeypatch):
    """A model folder with code that creates the file `ran` when it is imported."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = tmp_path / "custom"
    make_tokenizer().save_pretrained(folder)
    code = Path(__file__).with_name("averager.py").read_text()
    (folder / "averager.py").write_text(f"{code}\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n")
    classes = {"AutoConfig": "averager.AveragerConfig", "AutoModelForCausalLM": "averager.Averager"}
    settings = {"model_type": "averager", "vocab_size": VOCAB, "eos_token_id": END, "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(settings))
    torch.manual_seed(0)
    save_file(Averager(AveragerConfig(vocab_size=VOCAB)).state_dict(), folder / "model.safetensors")
    return folder


def test_a_models_code_does_not_run_unless_it_is_trusted(configure, custom, tmp_path):
    spec = ModelSpec.from_config(configure(model=custom))
    for use in (lambda: spec.tokenizer, spec.shapes, lambda: spec.load(torch.float32)):
        with pytest.raises(UserError, match=r"needs its own Python code.*set trust_remote_code=true"):
            use()
    assert not (tmp_path / "ran").exists()


async def test_a_trusted_model_trains_and_is_saved_with_its_code(configure, custom, tmp_path):
    config = configure(model=custom, trust_remote_code=True, train={"steps": 2, "max_staleness": 0})
    assert await train(config)
    assert (tmp_path / "ran").exists()
    assert [row["logprob_gap"] < 1e-3 for row in metrics(config)] == [True, True]
    assert weight_distance(custom, config.output / "model") > 1e-3
    shutil.rmtree(custom)
    saved = ModelSpec(config.output / "model", trust_remote_code=True).load(torch.float32)
    assert type(saved).__name__ == "Averager"


def test_only_the_command_can_let_an_export_run_a_models_code(configure, custom, tmp_path, capsys):
    config = configure(model=custom, trust_remote_code=True, lora={"rank": 2})
    folder = RunFolder(config.output)
    with folder.driving(config):
        folder.checkpoints.write(1, False, lambda draft: {})
    assert main(["export", str(config.output), str(tmp_path / "exported")]) == 2
    assert "If you trust it, add --trust-remote-code." in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()
    with contextlib.suppress(Exception):  # The checkpoint is empty.
        main(["export", str(config.output), str(tmp_path / "exported"), "--trust-remote-code"])
    assert (tmp_path / "ran").exists()
