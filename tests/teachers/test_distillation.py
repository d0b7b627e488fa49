"""Distillation with the real parts in one process, against plain Transformers."""

import json
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pyarrow.parquet as pq
import pytest
import torch
import yaml
from pydantic import ValidationError
from ray.exceptions import ActorDiedError
from transformers import LlamaConfig

import rlray
from rlray import Config, UserError
from rlray.cli import main
from rlray.cluster.links import TeacherLinks
from rlray.data.packed import pack_tokens
from rlray.engines.vllm_model import ServedModel
from rlray.engines.vllm_settings import engine_arguments
from rlray.errors import TaskError
from rlray.teachers.model import VLLM_REQUESTS, ModelTeacher, open_model_teacher, teacher_spec
from tests import runs
from tests import tiny as t
from tests.families import ROPE_SWITCH, make_family
from tests.groups import make_group
from tests.marks import needs_vllm
from tests.runs import episodes, metrics
from tests.teachers.plain import assert_taught_by, sampled_logprobs

DISTILL = {"type": "distill"}


@pytest.mark.parametrize("loss", [DISTILL, {"teacher_kl": 0.3}], ids=["alone", "beside a reward"])
async def test_the_gradient_is_that_of_a_plain_reference(configure, games, tiny, untied, loss):
    config = configure(
        env={"url": games, "max_turns": 3},
        loss=loss,
        teacher={"model": untied},
        train={"steps": 1, "optimizer": "sgd", "lr": 1},
    )
    assert await runs.train(config)
    rows = episodes(config)
    assert max(len(row["turns"]) for row in rows) > 1

    student = t.load_plain(tiny)
    teacher = t.load_plain(untied)
    terms = []
    divergences = []
    for row in rows:
        logprobs = sampled_logprobs(student, row, config.sampling.temperature)
        divergences.append((logprobs - sampled_logprobs(teacher, row)).detach())
        terms.append((config.loss.teacher_kl * divergences[-1] - row["advantage"]) * logprobs)
    torch.cat(terms).mean().backward()

    trained = dict(t.load_plain(config.output / "model").named_parameters())
    ours = torch.cat([(weight - trained[name]).flatten() for name, weight in student.named_parameters()])
    theirs = torch.cat([weight.grad.flatten() for weight in student.parameters()])
    assert (ours - theirs).norm() / theirs.norm() < 1e-5
    assert metrics(config)[0]["teacher_kl"] == pytest.approx(torch.cat(divergences).mean().item(), abs=1e-5)
    assert {row["advantage"] for row in rows} == {0} or loss != DISTILL


@torch.no_grad()
def exact_reverse_kl(student, teacher, rows):
    """Of the first token, over the whole vocabulary, and summed over the rows' distinct prompts."""
    prompts = torch.tensor(sorted({tuple(row["segments"][0]["token_ids"][:-1]) for row in rows}))
    ours, theirs = (t.load_plain(folder)(prompts).logits[:, -1].log_softmax(-1) for folder in (student, teacher))
    return (ours.exp() * (ours - theirs)).sum().item()


async def test_without_a_reward_the_student_nears_its_teacher(configure, dataset, tiny, untied):
    config = configure(
        env={"path": dataset(2)["path"]},
        loss=DISTILL,
        teacher={"model": untied},
        sampling={"temperature": 1, "max_tokens": 1},
        train={"steps": 24, "groups_per_step": 2, "group_size": 32, "max_staleness": 0, "lr": 1e-4},
    )
    assert await runs.train(config)
    before, after = (exact_reverse_kl(folder, untied, episodes(config)) for folder in (tiny, config.output / "model"))
    assert after < 0.8 * before
    assert {(row["reward"], row["flat_share"]) for row in metrics(config)} == {(None, None)}


async def test_groups_in_a_checkpoint_keep_their_teachers_logprobs(configure, untied, unpaced):
    train = {"steps": 6, "group_size": 1, "max_uses": 2}
    config = configure(loss=DISTILL, teacher={"model": untied}, train=train, checkpoint={"every": 1})
    await runs.crash(config, 4)
    newest = max((config.output / "checkpoints").glob("step-*"))
    assert pq.read_table(newest / "groups.parquet").num_rows > 0
    assert await runs.train(config)
    assert_taught_by(untied, episodes(config))
    assert rlray.Run(config.output).trajectories["teacher_logprobs"].null_count == 0


async def test_a_resume_refuses_another_teacher_of_the_same_name(configure, tmp_path):
    first, second = (t.make_model(tmp_path / name / "model") for name in "ab")
    assert await runs.train(configure(loss=DISTILL, teacher={"model": first}, train={"steps": 1}))
    with pytest.raises(UserError, match=r"teacher\.model: "):
        await runs.train(configure(loss=DISTILL, teacher={"model": second}))


async def test_a_group_that_kills_one_teacher_after_the_other_is_set_aside():
    """The teachers are fakes, each of which has died."""

    async def dead(episodes):
        raise ActorDiedError

    links = TeacherLinks()
    links.handles = {name: SimpleNamespace(score=SimpleNamespace(remote=dead)) for name in "abc"}
    with pytest.raises(TaskError, match="3 teachers have died"):
        await links.score([])


async def test_a_teachers_failure_sets_the_task_aside_and_is_never_a_score(configure, untied, monkeypatch):
    plain_score = ModelTeacher.score
    faults = iter(["refusal", "nan"])

    async def score(self, packed):
        logprobs = await plain_score(self, packed)
        fault = next(faults, None)
        if fault == "refusal":
            raise TaskError("injected")
        return [each * float("nan") for each in logprobs] if fault else logprobs

    monkeypatch.setattr(ModelTeacher, "score", score)
    config = configure(loss=DISTILL, teacher={"model": untied})
    assert await runs.train(config)
    errors = sorted(row["error"] for row in episodes(config, "set_aside"))
    assert errors == ["injected", "the teacher did not give a finite log-prob for each sampled token"]
    assert_taught_by(untied, episodes(config, "trained"))


@needs_vllm
@pytest.mark.slow
async def test_a_teacher_under_vllm_scores_as_one_under_transformers(configure, tiny, untied):
    packed = pack_tokens(make_group(0, [0, 1, 2], t.load_plain(tiny), turns=2))
    scores = []
    for engine in ("transformers", "vllm"):
        config = configure(loss=DISTILL, teacher={"model": untied, "engine": engine}, generators={"max_context": 256})
        async with open_model_teacher(config) as teacher:
            scores.append(await teacher.score(packed))
    for ours, theirs in zip(*scores, strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize(("vllm", "requests"), [({}, VLLM_REQUESTS), ({"max_num_seqs": 4}, 4)])
async def test_a_teachers_vllm_is_sized_for_the_requests_that_it_gets(configure, untied, monkeypatch, vllm, requests):
    arguments = {}

    def start_engine(spec, config, gpus):
        arguments.update(engine_arguments(spec, ServedModel.of(spec), config, gpus, spare_bytes=0))
        return AsyncMock()

    monkeypatch.setattr("rlray.teachers.model.VllmEngine", start_engine)
    teacher = {"model": untied, "engine": "vllm", "vllm": vllm}
    async with open_model_teacher(configure(loss=DISTILL, teacher=teacher, generators={"max_context": 256})):
        assert arguments["max_num_seqs"] == requests + 1


def test_a_teacher_whose_longrope_keeps_vllm_from_the_longest_episodes_is_refused(configure, tmp_path):
    folder = make_family(tmp_path / "phi", "phi4_mini")
    student = t.spec_of(folder)
    assert student.context == ROPE_SWITCH
    under_vllm = configure(loss=DISTILL, teacher={"model": folder, "engine": "vllm"})
    with pytest.raises(UserError, match=f"Set generators.max_context={ROPE_SWITCH - 1}"):
        teacher_spec(under_vllm, student)

    teacher_spec(under_vllm, t.spec_of(folder, max_context=ROPE_SWITCH - 1))
    teacher_spec(configure(loss=DISTILL, teacher={"model": folder}), student)


def test_check_refuses_a_teacher_of_another_vocabulary_or_a_shorter_context(configure, untied, tmp_path, capsys):
    def check(teacher):
        config = configure(loss=DISTILL, teacher={"model": teacher})
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config.to_dict()))
        return main(["check", str(tmp_path / "config.yaml")]), "".join(capsys.readouterr())

    status, text = check(untied)
    assert status == 0 and "with the student's vocabulary" in text and "1 teacher with" in text

    other = t.make_model(tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    status, text = check(other)
    assert status == 2 and "another vocabulary than the student: 2 ids differ" in text

    status, text = check(t.make_model(tmp_path / "short", LlamaConfig(**t.SIZES | {"max_position_embeddings": 64})))
    assert status == 2 and "Set generators.max_context=64" in text
    status, text = check(tmp_path / "missing")
    assert status == 2 and "teacher.model: " in text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": DISTILL}, "needs teacher.model or teacher.url"),
        ({"teacher": {"model": "a"}}, "teacher has no effect unless"),
        ({"loss": DISTILL | {"teacher_kl": 0}}, "teacher_kl has to be above 0"),
        ({"loss": DISTILL | {"replace_flat": True}}, "need rewards"),
        ({"teacher": {"model": "a", "url": "http://a"}}, "give model or url, not both"),
        ({"teacher": {"url": "http://a", "gpus": 2}}, "gpus has no effect unless teacher.model"),
        ({"teacher": {"url": "http://a", "api_key": "sk-123"}}, "should name a variable"),
        ({"teacher": {"url": "http://me:password@a"}}, "no credentials"),
        ({"teacher": {"model": "a"}, "loss": {"teacher_kl": 1}, "train": {"group_size": 1}}, "at least 2"),
    ],
)
def test_a_teacher_that_would_not_teach_is_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        Config(model="model", output="run", env={"url": "http://127.0.0.1:1"}, **settings)
