"""Loading, saving and resuming on one, two and three real ranks. Three ranks have shards of unequal size."""

import errno
import json
import os
import pickle
import shutil
import subprocess
import sys
import uuid
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers as hf
from safetensors.torch import load_file, save_file

from rlray import RunError
from rlray.config import LoraConfig
from rlray.learner.learner import Learner
from rlray.learner.model_writer import write_merged
from rlray.learner.ranks import Ranks
from rlray.models.spec import ModelSpec, named_weights
from rlray.store.run_folder import RunFolder
from tests import tiny as t
from tests.families import make_family
from tests.learner.checkpoint_ranks import CONFIG, Job, run_job, train
from tests.models.averager import Averager, AveragerConfig
from tests.quantized import edit_tensors, to_fp8, to_mxfp4
from tests.release import stored

TRAINED = ["tied", "untied bf16 files", "experts", "lora"]
ONLY_LOADED = ["gpt2 without prefix", "own code", "hybrid bf16 lora", "mxfp4 lora", "fp8 wrapper"]
FORMAT_1 = ["full", "lora", "two_ranks"]


def model_with_own_code(folder):
    t.make_tokenizer().save_pretrained(folder)
    shutil.copy(Path(__file__).parents[1] / "models/averager.py", folder)
    classes = {"AutoConfig": "averager.AveragerConfig", "AutoModelForCausalLM": "averager.Averager"}
    config = {"model_type": "averager", "vocab_size": t.VOCAB, "eos_token_id": t.END, "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(Averager(AveragerConfig(vocab_size=t.VOCAB)).state_dict(), folder / "model.safetensors")
    return folder


def make_specs(folder, tiny):
    def make(name, config):
        return t.make_model(folder / name, config)

    def in_bf16(tensors):
        return {name: tensor.bfloat16() for name, tensor in tensors.items()}

    def without_prefix(tensors):
        return {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}

    mxfp4 = to_mxfp4(make_family(folder / "plain mxfp4", "gpt_oss"), folder / "mxfp4")
    fp8 = to_fp8(make_family(folder / "plain fp8", "gemma3"), folder / "fp8")
    untied = make("untied", hf.LlamaConfig(**t.SIZES | {"num_hidden_layers": 4}))
    # With three ranks, the last has none of the four experts and none of the adapter's four rows.
    experts = make(
        "experts", hf.Qwen3MoeConfig(**t.SIZES, num_experts=4, num_experts_per_tok=4, moe_intermediate_size=8)
    )
    gpt2 = make("gpt2", hf.GPT2Config(vocab_size=t.VOCAB, n_layer=1, n_head=2, n_embd=16, n_positions=t.CONTEXT))
    # Loading this model consumes random numbers.
    linear_attention = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_value_head_dim": 16}
    layer_types = ["linear_attention", "full_attention"]
    hybrid = make("hybrid", hf.Qwen3_5TextConfig(**t.SIZES, **linear_attention, layer_types=layer_types))
    return {
        "tied": ModelSpec(tiny),
        "untied bf16 files": ModelSpec(edit_tensors(untied, in_bf16)),
        "experts": ModelSpec(experts),
        "lora": ModelSpec(experts, lora=LoraConfig(rank=4)),
        "gpt2 without prefix": ModelSpec(edit_tensors(gpt2, without_prefix)),
        "own code": ModelSpec(model_with_own_code(folder / "own code"), trust_remote_code=True),
        "hybrid bf16 lora": ModelSpec(hybrid, dtype=torch.bfloat16, lora=LoraConfig(rank=4)),
        "mxfp4 lora": ModelSpec(mxfp4, lora=LoraConfig(rank=4)),
        "fp8 wrapper": ModelSpec(fp8),
    }


def make_jobs(folder, tiny, bucket):
    """Returns the jobs by name. "2 -> 3: x" resumes on three ranks what two ranks saved, and saves it unchanged."""
    jobs = {}

    def add(name, ranks, spec, **options):
        jobs[name] = Job(ranks, spec, options.pop("output", folder / "runs" / name), **options)

    def resume(name, before, after, **options):
        source = jobs[f"{before}: {name}"]
        add(f"{before} -> {after}: {name}", after, source.spec, resume_from=source.output, **options)

    specs = make_specs(folder, tiny)
    for name in TRAINED:
        add(f"1: {name}", 1, specs[name], steps=1)
        add(f"2: {name}", 2, specs[name], steps=1)
        resume(name, 1, 2)
        resume(name, 2, 3, save_model=True)
    for name in ("tied", "lora"):
        jobs[f"2: {name}"].steps_after_saving = 1
        resume(name, 2, 2, steps=1)
    for ranks in (1, 2):
        add(f"{ranks}: offloaded", ranks, specs["experts"], steps=1, steps_after_saving=1, offload="optimizer")
        add(f"{ranks}: not offloaded", ranks, specs["experts"], steps=1, steps_after_saving=1)
        resume("offloaded", ranks, ranks, steps=1)
        resume("not offloaded", ranks, ranks, steps=1, offload="optimizer")
    for name in ONLY_LOADED:
        add(f"1: {name}", 1, specs[name])
        add(f"3: {name}", 3, specs[name], save_model=True)
    add("2: bucket", 2, specs["untied bf16 files"], steps=1, output=bucket)
    resume("bucket", 2, 3)
    project = stored.unpack_project(folder / "project")
    for run in FORMAT_1:
        spec = ModelSpec(project / "base", lora=LoraConfig(**stored.RUNS[run].get("lora", {})))
        for ranks in (1, 3):
            add(f"format 1 -> {ranks}: {run}", ranks, spec, resume_from=project / "runs" / run)
    wrapper = stored.unpack_project(folder / "wrapper", "qwen3_5_moe")
    for run in FORMAT_1:
        lora = LoraConfig(rank=2, experts=False) if run == "lora" else LoraConfig()
        for ranks in (1, 3):
            spec = ModelSpec(wrapper / "base", lora=lora)
            add(f"text class -> {ranks}: {run}", ranks, spec, resume_from=wrapper / "runs" / run)
    return dict(sorted(jobs.items(), key=lambda item: item[1].ranks))


@pytest.fixture(scope="module")
def done(tmp_path_factory, tiny, s3):
    """Runs all jobs. Returns each job with its ranks' outcomes, by name."""
    folder = tmp_path_factory.mktemp("checkpoints")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (s3 | {"HF_MODULES_CACHE": str(folder / "modules"), "CUDA_VISIBLE_DEVICES": ""}).items():
            patch.setenv(name, value)
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder / "modules"))
        jobs = make_jobs(folder, tiny, f"s3://runs/{uuid.uuid4().hex}")
        # A spec caches its tokenizer and its config, which other processes may be unable to unpickle.
        sharded = {name: replace(job, spec=replace(job.spec)) for name, job in jobs.items() if job.ranks > 1}
        (folder / "jobs").write_bytes(pickle.dumps(sharded))
        outcomes = {name: [run_job(job, Ranks())] for name, job in jobs.items() if job.ranks == 1}
        command = [sys.executable, "-m", "tests.learner.checkpoint_ranks", folder]
        subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=900)
        for name in sharded:
            outcomes[name] = pickle.loads((folder / f"outcomes of {name}").read_bytes())
        yield {name: (job, outcomes[name]) for name, job in jobs.items()}


def checkpoint_folder(run):
    """Returns a local folder with the run's newest checkpoint."""
    return RunFolder(run).checkpoints.intact(None).location.fetch(owner=checkpoint_folder)


def tensors_in(folder, pattern="*.safetensors"):
    return {name: tensor for file in folder.glob(pattern) for name, tensor in load_file(file).items()}


def read_with_pytorch(folder):
    reader = dcp.HuggingFaceStorageReader(str(folder))
    tensors = {name: torch.empty(entry.size) for name, entry in reader.read_metadata().state_dict_metadata.items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(tensors, storage_reader=reader, no_dist=True)
    return tensors


def contents(run):
    """Returns a checkpoint's weights, moments and random state as full tensors, read without rlray's readers."""
    folder = checkpoint_folder(run)
    tensors = (
        tensors_in(folder) | tensors_in(folder, "model/*.safetensors") | tensors_in(folder, "adapter/*.safetensors")
    )
    if (folder / "optimizer").is_dir():
        tensors |= read_with_pytorch(folder / "optimizer")
    assert any(name.endswith(":exp_avg_sq") and tensor.any() for name, tensor in tensors.items())
    return tensors | {"updates": torch.tensor(json.loads((folder / "learner.json").read_text())["updates"])}


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def size_of(folder, pattern="**/*.safetensors"):
    return sum(file.stat().st_size for file in folder.glob(pattern))


@pytest.mark.parametrize("name", [f"2: {name}" for name in TRAINED] + [f"3: {name}" for name in ONLY_LOADED])
def test_several_ranks_start_with_the_weights_buffers_and_new_adapter_of_one(done, name):
    job, outcomes = done[name]
    _, (expected,) = done[f"1{name[1:]}"]
    for outcome in outcomes:
        assert_same_bits(outcome.first_weights, expected.first_weights)
        tolerance = 1e-5 if job.spec.dtype == torch.float32 else 0.05
        assert outcome.first_probe == pytest.approx(expected.first_probe, abs=tolerance)


@pytest.mark.parametrize(
    "name",
    [
        *(f"1 -> 2: {name}" for name in TRAINED),
        *(f"2 -> 3: {name}" for name in [*TRAINED, "bucket"]),
        *(f"format 1 -> 1: {run}" for run in FORMAT_1),
        *(f"format 1 -> 3: {run}" for run in FORMAT_1),
    ],
)
def test_another_number_of_ranks_resumes_with_the_same_bits(done, name):
    job, _ = done[name]
    assert_same_bits(contents(job.output), contents(job.resume_from))


@pytest.mark.parametrize("run", FORMAT_1)
def test_three_ranks_resume_a_wrapper_that_was_stored_as_its_text_class_as_one_does(done, run):
    one, three = (done[f"text class -> {ranks}: {run}"][0] for ranks in (1, 3))
    assert_same_bits(contents(three.output), contents(one.output))


@pytest.mark.parametrize(("name", "plain"), [("3: mxfp4 lora", "plain mxfp4"), ("3: fp8 wrapper", "plain fp8")])
def test_three_ranks_write_a_quantized_model_with_all_of_its_tensors_in_plain_form(done, name, plain):
    job, _ = done[name]
    written, expected = (tensors_in(folder) for folder in (job.output / "model", job.spec.folder.parent / plain))
    torch.testing.assert_close(written, expected, rtol=0, atol=0, check_dtype=False)
    index = json.loads((job.output / "model/model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == expected.keys()


@pytest.mark.parametrize("name", [*(f"2: {name}" for name in TRAINED), "2 -> 3: experts", "2 -> 3: lora", "2: bucket"])
def test_one_rank_resumes_what_several_saved_with_the_same_bits(done, name, tmp_path):
    job, _ = done[name]
    run_job(Job(1, job.spec, tmp_path, resume_from=job.output), Ranks())
    assert_same_bits(contents(tmp_path), contents(job.output))


@pytest.mark.parametrize("name", ["tied", "lora"])
def test_a_step_after_resuming_has_the_same_bits_as_without_the_break(done, name):
    _, (unbroken, _) = done[f"2: {name}"]
    _, (resumed, _) = done[f"2 -> 2: {name}"]
    assert resumed.last_probe != resumed.first_probe
    assert_same_bits(resumed.last_weights, unbroken.last_weights)


@pytest.mark.parametrize("ranks", [1, 2])
def test_offloading_the_optimizer_changes_no_bit_and_may_change_on_a_resume(done, ranks):
    plain_job, (plain, *_) = done[f"{ranks}: not offloaded"]
    offloaded_job, _ = done[f"{ranks}: offloaded"]
    assert_same_bits(contents(offloaded_job.output), contents(plain_job.output))
    resumed = f"{ranks} -> {ranks}"
    for name in (f"{ranks}: offloaded", f"{resumed}: offloaded", f"{resumed}: not offloaded"):
        _, (outcome, *_) = done[name]
        assert_same_bits(outcome.last_weights, plain.last_weights)


@pytest.mark.parametrize("name", ["2 -> 3: tied", "2 -> 3: untied bf16 files", "2 -> 3: experts", "3: own code"])
def test_the_saved_model_is_a_hugging_face_folder_with_the_original_tensor_names(done, name):
    job, outcomes = done[name]
    for folder in (job.output / "model", checkpoint_folder(job.output) / "model"):
        assert tensors_in(folder).keys() == tensors_in(job.spec.folder).keys()
        model = hf.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=job.spec.trust_remote_code)
        assert_same_bits(named_weights(model), outcomes[0].last_weights)
        assert hf.GenerationConfig.from_pretrained(folder).eos_token_id == sorted(job.spec.stop_ids)


@pytest.mark.parametrize("name", ["2 -> 3: lora", "3: hybrid bf16 lora"])
def test_several_ranks_merge_an_adapter_as_one_does(done, name, tmp_path):
    job, _ = done[name]
    merged = job.output / "model"
    write_merged(tmp_path, merged / "adapter", job.spec)
    assert len(list(merged.glob("model-*.safetensors"))) > 1
    assert_same_bits(tensors_in(merged), tensors_in(tmp_path))
    for file in ("config.json", "generation_config.json", "tokenizer_config.json"):
        assert json.loads((merged / file).read_text()) == json.loads((tmp_path / file).read_text())


@pytest.mark.parametrize("name", ["1: tied", "2 -> 3: lora", "2: bucket"])
def test_a_checkpoint_holds_no_pickle_and_its_manifest_covers_every_file(done, name):
    folder = checkpoint_folder(done[name][0].output)
    files = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    assert {Path(file).suffix for file in files} == {".safetensors", ".json", ".jinja"}
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest["format_version"] == 2
    assert manifest["files"].keys() == files - {"manifest.json"}


@pytest.mark.parametrize("name", ["2: untied bf16 files", "2: experts", "2: lora"])
def test_each_of_two_ranks_reads_half_of_the_models_files(done, name):
    job, outcomes = done[name]
    for outcome in outcomes:
        assert outcome.bytes_loaded / size_of(job.spec.folder) == pytest.approx(1 / 2, abs=0.01)


@pytest.mark.parametrize("name", ["2 -> 3: untied bf16 files", "2 -> 3: bucket"])
def test_each_of_three_ranks_verifies_and_loads_about_a_third_of_a_checkpoint(done, name):
    job, outcomes = done[name]
    size = size_of(checkpoint_folder(job.resume_from))
    for outcome in outcomes:
        assert outcome.bytes_loaded / size == pytest.approx(1 / 3, abs=0.02)
        assert outcome.bytes_verified / size == pytest.approx(1 / 3, abs=0.12)


def test_saving_sends_each_weight_to_one_rank_and_no_moments_to_any(done):
    job, outcomes = done["2 -> 3: untied bf16 files"]
    folder = checkpoint_folder(job.output)
    shares = [outcome.bytes_gathered / size_of(folder / "model") for outcome in outcomes]
    assert sum(shares) == pytest.approx(1, abs=0.02)
    assert max(shares) < 0.45
    for rank in range(3):
        own_moments = size_of(folder, f"optimizer/rank-{rank:05d}-*")
        assert own_moments / size_of(folder / "optimizer") == pytest.approx(1 / 3, abs=0.02)
    assert len(list(folder.glob("optimizer/rank-00000-*"))) > 1


def test_a_disk_that_fills_while_the_moments_are_written_is_reported(tiny, tmp_path, monkeypatch):
    def no_space(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    learner = Learner(CONFIG, ModelSpec(tiny))
    train(learner, steps=1)
    monkeypatch.setattr(dcp.HuggingFaceStorageWriter, "write_data", no_space)
    with pytest.raises(RunError, match="The disk is full"):
        RunFolder(tmp_path).checkpoints.write(1, False, learner.stage_checkpoint().add_to_checkpoint)
    assert RunFolder(tmp_path).checkpoints.steps() == []
