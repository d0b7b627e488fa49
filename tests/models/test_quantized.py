"""Checkpoints that ship in FP8 or MXFP4, against the same values in plain files."""

import json
import shutil

import pytest
import torch
import yaml

from rlray import UserError
from rlray.cli import main
from rlray.learner.model_files import ModelFiles
from rlray.models.spec import ModelSpec, named_weights
from rlray.store.run_folder import locate
from tests import runs
from tests.exports import export_problem
from tests.families import load_reference, make_family
from tests.quantized import edit_config, edit_tensors, to_fp8, to_mxfp4

# The family, and what quantizes it.
FORMS = {
    "mxfp4": ("gpt_oss", to_mxfp4),
    "fp8 blocks": ("qwen3_moe", to_fp8),
    "fp8 blocks that overhang": ("deepseek_v3", lambda *folders: to_fp8(*folders, block=(48, 80))),
    "fp8 tensors in a wrapper": ("mistral3", lambda *folders: to_fp8(*folders, block=None)),
}
Q_PROJ = "model.layers.0.self_attn.q_proj.weight"


def make_quantized(tmp_path, form):
    """Returns the quantized folder and the plain one."""
    family, quantize = FORMS[form]
    plain = make_family(tmp_path / "plain", family)
    return quantize(plain, tmp_path / "quantized"), plain


def read_everything(spec):
    with ModelFiles(locate(spec.folder), spec.skeleton(torch.float32), spec.quantization) as files:
        return {name: files.read(name) for name in spec.shapes()}


@pytest.mark.parametrize("form", FORMS)
def test_the_entire_model_and_any_rows_of_it_are_read_as_the_plain_values(tmp_path, form):
    folder, plain = make_quantized(tmp_path, form)
    spec = ModelSpec(folder)
    expected = named_weights(ModelSpec(plain).load(torch.float32))
    torch.testing.assert_close(named_weights(spec.load(torch.float32)), expected, rtol=0, atol=0)
    with ModelFiles(locate(folder), spec.skeleton(torch.float32), spec.quantization) as files:
        for name, tensor in expected.items():
            rows = range(len(tensor) // 3, len(tensor) - 1)
            assert torch.equal(files.read(name, rows).float(), tensor[rows.start : rows.stop]), name


@pytest.mark.parametrize("form", ["mxfp4", "fp8 blocks"])
def test_transformers_dequantizes_the_same_files_to_the_same_values(tmp_path, form):
    folder, _ = make_quantized(tmp_path, form)
    expected = {name: tensor.float() for name, tensor in named_weights(load_reference(folder)).items()}
    torch.testing.assert_close(named_weights(ModelSpec(folder).load(torch.float32)), expected, rtol=2**-8, atol=0)


@pytest.mark.parametrize(
    "form", [form if form == "mxfp4" else pytest.param(form, marks=pytest.mark.slow) for form in FORMS]
)
def test_a_quantized_model_trains_resumes_and_exports_as_a_plain_one(tmp_path, form):
    folder, plain = make_quantized(tmp_path, form)
    assert export_problem(folder, tmp_path, unquantized=plain) is None
    for run in ("full", "lora"):
        assert "quantization_config" not in json.loads((tmp_path / run / "exported/config.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("lora", [{}, {"rank": 2}], ids=["full", "lora"])
@pytest.mark.parametrize("form", ["mxfp4", "fp8 blocks"])
async def test_a_broken_run_of_a_quantized_model_ends_as_an_unbroken_one_of_the_plain_model(
    configure, tmp_path, form, lora
):
    folder, plain = make_quantized(tmp_path, form)
    settings = {"lora": lora, "train": {"max_staleness": 0}, "learner": {"stream": False}, "checkpoint": {"every": 2}}
    unbroken = configure(model=plain, output=tmp_path / "unbroken", **settings)
    assert await runs.train(unbroken)
    broken = configure(model=folder, **settings)
    await runs.crash(broken, 3)
    assert await runs.train(broken)
    assert all(row["logprob_gap"] < 1e-4 for row in runs.metrics(broken))
    assert runs.weight_distance(broken.output / "model", unbroken.output / "model") < 1e-4
    assert runs.weight_distance(broken.output / "model", plain) > 1e-3


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "bitsandbytes", "load_in_4bit": True},
        {"load_in_8bit": True},
        {"quant_method": "awq", "bits": 4},
        {"quant_method": "compressed-tensors"},
        {"quant_method": "mxfp4"},  # Only gpt-oss's layout of it is known.
    ],
    ids=str,
)
def test_check_refuses_any_other_quantization_and_points_to_lora(configure, tiny, tmp_path, capsys, settings):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_config(folder, quantization_config=settings)
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(configure(model=folder).to_dict()))
    assert main(["check", str(tmp_path / "config.yaml")]) == 2
    error = capsys.readouterr().err
    assert settings.get("quant_method", "bitsandbytes") in error
    assert "lora.quantize" in error


@pytest.mark.parametrize("read", [read_everything, lambda spec: spec.load(torch.float32)], ids=["sharded", "alone"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{Q_PROJ}_scale_inv": None}, "has no scales"),
        ({f"{Q_PROJ}_scale_inv": torch.ones(3, 3)}, "do not fit its shape"),
        ({Q_PROJ: torch.ones(128, 128)}, "but has FP8 scales"),
    ],
)
def test_fp8_files_that_do_not_add_up_are_refused(tiny, tmp_path, read, changes, message):
    folder = to_fp8(shutil.copytree(tiny, tmp_path / "plain"), tmp_path / "quantized")
    edit_tensors(folder, lambda tensors: {name: x for name, x in (tensors | changes).items() if x is not None})
    with pytest.raises(UserError, match=message):
        read(ModelSpec(folder))


@pytest.mark.parametrize("read", [read_everything, lambda spec: spec.load(torch.float32)], ids=["sharded", "alone"])
def test_fp8_files_whose_config_names_no_quantization_are_refused(tiny, tmp_path, read):
    folder = to_fp8(shutil.copytree(tiny, tmp_path / "plain"), tmp_path / "quantized")
    edit_config(folder, quantization_config=None)
    with pytest.raises(UserError, match="has no scales"):
        read(ModelSpec(folder))
