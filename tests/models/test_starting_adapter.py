"""A LoRA adapter as `model`. PEFT makes the adapters, and its unmerged forward pass is the reference."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from transformers import AutoModelForCausalLM

import rlray
from rlray import UserError
from rlray.cli import main
from rlray.cluster.local import private_ray
from rlray.cluster.package import Package
from rlray.config import LoraConfig
from rlray.learner.learner import Learner
from rlray.models.lora import factor_names
from rlray.models.source import with_local_base
from rlray.models.spec import ModelSpec
from rlray.store.run_folder import RunFolder
from tests import runs
from tests import tiny as t
from tests.adapters import make_adapter, plain_base
from tests.engines.serving import ENGINE_KINDS_WITH_SLOW_VLLM
from tests.engines.test_architectures import FAMILIES
from tests.families import load_reference, make_family
from tests.groups import make_group

TOKENS = list(range(3, 30))
KINDS_OF_RUN = pytest.mark.parametrize("lora", [{}, {"rank": 6, "alpha": 5}], ids=["full", "lora"])


def logprobs(model):
    return pytest.approx(t.plain_logprobs(model, TOKENS)[1:], abs=2e-4)


def learner_of(config):
    return Learner(config, ModelSpec.from_config(config))


def edit_config(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_step_sampled_from(model, config, step):
    segments = [row["segments"][0] for row in runs.episodes(config) if row["step"] == step]
    assert segments
    for segment in segments:
        assert (
            t.worst_gap({step - 1: model}, segment["token_ids"], segment["logprobs"], segment["versions"], 0.7) < 1e-3
        )


@KINDS_OF_RUN
@pytest.mark.parametrize("engine", ENGINE_KINDS_WITH_SLOW_VLLM)
async def test_a_run_starts_from_base_plus_adapter_resumes_and_exports_both(configure, untied, tmp_path, engine, lora):
    start = make_adapter(tmp_path / "start", t.load_plain(untied), modules_to_save=["lm_head"])
    for steps in (1, 3) if engine == "transformers" else (3,):
        train = {"steps": steps, "max_staleness": 0, "lr": 3e-3}
        settings = {"generators": {"engine": engine}, "checkpoint": {"every": 1, "keep": 3}}
        config = configure(model=tmp_path / "start", lora=lora, train=train, **settings)
        assert await runs.train(config)
    assert_step_sampled_from(start, config, 1)

    run = str(config.output)
    assert main(["export", run, str(tmp_path / "second"), "--step", "2"]) == 0
    assert_step_sampled_from(t.load_plain(tmp_path / "second"), config, 3)
    assert main(["export", run, str(tmp_path / "last")]) == 0
    assert runs.weight_distance(tmp_path / "last", config.output / "model") == 0
    if lora:
        assert main(["export", run, str(tmp_path / "adapter"), "--step", "2", "--adapter"]) == 0
        shutil.rmtree(tmp_path / "start")
        assert_step_sampled_from(peft.PeftModel.from_pretrained(t.load_plain(untied), tmp_path / "adapter"), config, 3)
        assert learner_of(configure(model=tmp_path / "adapter")).score(TOKENS) == logprobs(
            t.load_plain(tmp_path / "second")
        )


@KINDS_OF_RUN
@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "lora_dropout": 0.5, "target_modules": ["q_proj", "down_proj"]},
        {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"v_proj": 40}},
        {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
    ],
    ids=["rslora", "patterns", "tied embedding"],
)
def test_pefts_options_are_honoured(configure, tiny, tmp_path, options, lora):
    start = make_adapter(tmp_path / "start", t.load_plain(tiny), **options)
    assert learner_of(configure(model=tmp_path / "start", lora=lora)).score(TOKENS) == logprobs(start)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@KINDS_OF_RUN
@pytest.mark.parametrize("family", ["gpt2", "mixtral", "gpt_oss", "gemma3", "qwen3_5", "qwen3_5 as text"])
def test_transposed_layers_experts_and_wrappers_are_adapted(configure, tmp_path, family, lora):
    base = tmp_path / "base"
    options = {"target_modules": ["q_proj", "v_proj"]}
    if family == "gpt2":
        model = t.load_plain(t.make_model(base, FAMILIES[family]))
        options = {}
    elif family.endswith("as text"):
        model = AutoModelForCausalLM.from_pretrained(make_family(base, "qwen3_5"), dtype=torch.float32)
    else:
        model = load_reference(make_family(base, family))
    if family in ("mixtral", "gpt_oss"):
        options["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
    start = make_adapter(tmp_path / "start", model, **options)
    assert learner_of(configure(model=tmp_path / "start", lora=lora)).score(TOKENS) == logprobs(start)


@KINDS_OF_RUN
def test_an_adapter_with_a_wrappers_names_from_transformers_4_is_read(configure, tmp_path, lora):
    base = make_family(tmp_path / "base", "gemma3")
    start = make_adapter(tmp_path / "start", load_reference(base), target_modules=["q_proj"])
    path = tmp_path / "start/adapter_model.safetensors"
    old_names = {name: name.replace("model.language_model.", "language_model.model.") for name in load_file(path)}
    save_file({old_names[name]: tensor.clone() for name, tensor in load_file(path).items()}, path)
    assert learner_of(configure(model=tmp_path / "start", lora=lora)).score(TOKENS) == logprobs(start)


@KINDS_OF_RUN
def test_an_adapter_with_factors_for_each_expert_from_transformers_4_is_read(configure, tmp_path, lora):
    base = make_family(tmp_path / "base", "mixtral")
    weights = {name: tensor.float() for name, tensor in load_file(base / "model.safetensors").items()}
    factors = {}
    for name, weight in weights.items():
        if ".experts." in name:
            a, b = 0.1 * torch.randn(2, weight.shape[1]), 0.1 * torch.randn(len(weight), 2)
            factors |= dict(zip(factor_names(name.removesuffix(".weight")), (a, b), strict=True))
            weight += 3 * b @ a
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["w1", "w2", "w3"], base_model_name_or_path=str(base))
    config.save_pretrained(tmp_path / "start")
    save_file(factors, tmp_path / "start/adapter_model.safetensors")
    save_file(weights, shutil.copytree(base, tmp_path / "merged") / "model.safetensors", {"format": "pt"})
    expected = logprobs(t.load_plain(tmp_path / "merged"))
    assert learner_of(configure(model=tmp_path / "start", lora=lora)).score(TOKENS) == expected


def test_an_adapter_that_changes_a_vision_tower_is_refused(configure, tmp_path):
    base = make_family(tmp_path / "base", "gemma3")
    make_adapter(tmp_path / "start", load_reference(base), target_modules=["q_proj"])
    path = tmp_path / "start/adapter_model.safetensors"
    save_file({name: tensor + 0.1 for name, tensor in load_file(path).items()}, path)
    with pytest.raises(UserError, match=r"vision_tower.*no linear layer of its base's text model"):
        ModelSpec.from_config(configure(model=tmp_path / "start"))


def test_a_4_bit_base_is_rounded_without_the_adapter(configure, tiny, tmp_path):
    lora = LoraConfig(rank=4, quantize="nf4")
    start = make_adapter(tmp_path / "start", plain_base(tiny, lora))
    assert learner_of(configure(model=tmp_path / "start", lora=lora)).score(TOKENS) == logprobs(start)


def test_a_rank_below_the_adapters_is_raised_at_the_same_scale(configure, tiny, tmp_path, caplog):
    start = make_adapter(tmp_path / "start", t.load_plain(tiny))
    config = configure(model=tmp_path / "start", lora={"rank": 3, "alpha": 7}, train={"lr": 1e-2})
    learner = learner_of(config)
    assert learner.score(TOKENS) == logprobs(start)
    assert "has rank 4, so lora.rank is raised" in caplog.text
    learner.step([make_group(0, [0, 1], start, turns=1)], [[-1.0, 1.0]], 1)
    learner.stage_model().write(RunFolder(tmp_path / "result").root)
    saved = peft.PeftModel.from_pretrained(t.load_plain(tiny), tmp_path / "result/adapter")
    assert learner.score(TOKENS) == logprobs(saved) != logprobs(start)


@KINDS_OF_RUN
def test_the_kl_reference_is_base_plus_adapter_also_after_a_resume(configure, untied, tmp_path, lora):
    start = make_adapter(tmp_path / "start", t.load_plain(untied), modules_to_save=["lm_head"])
    config = configure(model=tmp_path / "start", lora=lora, loss={"kl": 0.1, "kl_weighted": False}, train={"lr": 3e-3})
    learner = learner_of(config)
    batch = [make_group(0, [0, 1], start, turns=1)], [[-1.0, 1.0]]
    assert learner.step(*batch, 1)["kl"] == pytest.approx(0, abs=1e-6)
    learner.stage_checkpoint().add_to_checkpoint(RunFolder(tmp_path / "checkpoint").root)
    learner.stage_model().write(RunFolder(tmp_path / "policy").root)

    policy = t.load_plain(tmp_path / "policy")
    log_ratios = []
    for (segment,) in (episode.segments for episode in batch[0][0].trajectories):
        new, old = (torch.tensor(t.plain_logprobs(model, segment.token_ids, 0.7)) for model in (policy, start))
        log_ratios.append((old - new)[torch.tensor(segment.loss_mask)])
    expected = (torch.cat(log_ratios).expm1() - torch.cat(log_ratios)).mean().item()
    resumed = Learner(config, ModelSpec.from_config(config), tmp_path / "checkpoint")
    for each in (learner, resumed):
        assert each.backward(*batch)["kl"] == pytest.approx(expected, rel=1e-3)
    assert resumed.score(TOKENS) == logprobs(policy)


def test_in_bf16_an_engine_keeps_an_adapter_that_is_below_the_spacing_of_the_weights(configure, tmp_path):
    base = make_family(tmp_path / "base", "llama")
    start = make_adapter(tmp_path / "start", t.load_plain(base), size=1e-4)
    merged = ModelSpec.from_config(configure(model=tmp_path / "start")).load(torch.bfloat16).state_dict()
    name = "model.layers.0.mlp.up_proj.weight"
    before = load_file(base / "model.safetensors")[name].float()
    wanted = (start.merge_and_unload().state_dict()[name] - before).flatten()
    found = (merged[name].cpu().float() - before).flatten()
    assert (found @ wanted / (wanted @ wanted)).item() == pytest.approx(1, abs=0.2)


def test_the_adapters_own_tokenizer_and_stop_ids_are_used(configure, tiny, tmp_path):
    make_adapter(tmp_path / "start", t.load_plain(tiny))
    config = configure(model=tmp_path / "start")
    assert ModelSpec.from_config(config).tokenizer.chat_template == t.CHATML
    t.make_tokenizer("!" + t.CHATML).save_pretrained(tmp_path / "start")
    (tmp_path / "start/generation_config.json").write_text('{"eos_token_id": 9}')
    spec = ModelSpec.from_config(config)
    assert spec.tokenizer.chat_template == "!" + t.CHATML
    assert spec.stop_ids == {9, t.END}


@pytest.mark.parametrize(
    ("options", "lora", "message"),
    [
        ({"use_dora": True}, {}, "no plain LoRA adapter"),
        ({"init_lora_weights": "pissa"}, {}, "no plain LoRA adapter"),
        ({"target_modules": ["embed_tokens"]}, {}, "lora_embedding_A.*cannot be applied"),
        ({"target_modules": ["lm_head"]}, {}, "which its base ties"),
        ({"modules_to_save": ["lm_head"]}, {}, "which its base ties"),
        ({}, {"rank": 4, "targets": ["q_proj"]}, "would not adapt"),
        ({"target_modules": ["q_proj"], "modules_to_save": ["o_proj"]}, {"rank": 4}, "cannot hold too"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_cannot_be_applied_in_full_is_refused(configure, tiny, tmp_path, options, lora, message):
    make_adapter(tmp_path / "start", t.load_plain(tiny), **options)
    with pytest.raises(UserError, match=message):
        ModelSpec.from_config(configure(model=tmp_path / "start", lora=lora), weights=False)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("layers.1.", "layers.7.", "layers.7.*no linear layer"), ("lora_A", "lora_C", "has only one factor")],
)
def test_a_tensor_that_has_no_place_in_the_base_is_refused(configure, tiny, tmp_path, old, new, message):
    make_adapter(tmp_path / "start", t.load_plain(tiny))
    path = tmp_path / "start/adapter_model.safetensors"
    save_file({name.replace(old, new): tensor.clone() for name, tensor in load_file(path).items()}, path)
    with pytest.raises(UserError, match=message):
        ModelSpec.from_config(configure(model=tmp_path / "start"))


def test_base_model_takes_the_place_of_a_base_that_has_moved(configure, tiny, tmp_path):
    adapter = tmp_path / "start"
    start = make_adapter(adapter, t.load_plain(tiny))
    edit_config(adapter, base_model_name_or_path=str(tmp_path / "gone"))
    with pytest.raises(UserError, match=r"base_model can name its base\. But the folder .*gone does not exist"):
        ModelSpec.from_config(configure(model=adapter))
    assert learner_of(configure(model=adapter, base_model=tiny)).score(TOKENS) == logprobs(start)

    other = t.make_model(tmp_path / "other", FAMILIES["llama"].__class__(**t.SIZES | {"intermediate_size": 64}))
    for model, base, message in [(adapter, other, "does not fit"), (adapter, adapter, "so is"), (tiny, tiny, "no eff")]:
        with pytest.raises(UserError, match=message):
            ModelSpec.from_config(configure(model=model, base_model=base))
    shutil.copytree(tiny, adapter, dirs_exist_ok=True)
    with pytest.raises(UserError, match="both an adapter and a full model"):
        ModelSpec.from_config(configure(model=adapter))


def test_a_job_ships_the_adapter_and_its_local_base(configure, tiny, tmp_path, monkeypatch):
    base = shutil.copytree(tiny, tmp_path / "base")
    start = make_adapter(tmp_path / "start", t.load_plain(base))
    package = Package()
    shipped = package.take(with_local_base(configure(model=tmp_path / "start")))
    package.write(tmp_path / "job.zip")
    shutil.unpack_archive(tmp_path / "job.zip", tmp_path / "node")
    shutil.rmtree(base)
    shutil.rmtree(tmp_path / "start")
    monkeypatch.chdir(tmp_path / "node")
    assert learner_of(shipped).score(TOKENS) == logprobs(start)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINE_KINDS_WITH_SLOW_VLLM)
def test_an_evaluation_is_that_of_base_plus_adapter(configure, dataset, tiny, tmp_path, engine):
    merged_model = make_adapter(tmp_path / "start", t.load_plain(tiny), size=0.3).merge_and_unload()
    save_model(merged_model, shutil.copytree(tiny, tmp_path / "merged") / "model.safetensors", {"format": "pt"})
    settings = {"env": dataset(32, holdout=0.75), "eval": {"tasks": 24, "sampling": {"temperature": 0}}}
    with private_ray(tmp_path, include_dashboard=False):
        found = rlray.evaluate(
            configure(model=tmp_path / "start", lora={"rank": 4}, generators={"engine": engine}, **settings)
        )
        merged, base = (rlray.evaluate(configure(model=model, **settings)) for model in (tmp_path / "merged", tiny))
    assert found["reward"] == merged["reward"] != base["reward"]
