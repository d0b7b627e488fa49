"""Writes fixtures/. It is written for the first release's modules, and runs only through make_fixtures.py."""

import asyncio
import contextlib
import dataclasses
import functools
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest.mock import patch

import pyarrow.parquet as pq
import torch
from rlray.learner.team import Team
from rlray.rollout.player import Player
from safetensors.torch import save_file
from transformers import LlamaConfig

import rlray
from rlray import cli
from rlray.buffer.service import BufferService
from rlray.config.training import PRESETS
from rlray.envs.openenv.server import Server
from rlray.learner.build import follow
from rlray.learner.learner import Learner
from rlray.models import adapter
from rlray.models.spec import ModelSpec
from rlray.monitor.gauges import DESCRIPTIONS
from rlray.store.run_folder import RunFolder
from tests import runs, tiny
from tests.groups import advantages_of, backward, make_group
from tests.release import stored, user_program
from tests.release.stored import FIXTURES, LAST_STEP, RUNS, STOPPED_AT

SIZES = tiny.SIZES | {"hidden_size": 16, "intermediate_size": 24, "head_dim": 8, "max_position_embeddings": 2048}
REWARD = """def ascii_share(completion_ids, **columns):
    return [sum(token < 100 for token in ids) / len(ids) + sum(ids) / 10_000 for ids in completion_ids]
"""
LOSSES = {name: {"type": name} for name in PRESETS} | {
    "cispo_at_its_cap": {"type": "cispo", "clip_high": 0.2},
    "kl_in_loss": {"kl": 0.1},
    "kl_unweighted": {"kl": 0.1, "kl_weighted": False},
    "kl_in_reward": {"kl": 0.1, "kl_in": "reward", "advantage": "centered"},
    "discount": {"discount": 0.5},
    "leave_one_out": {"advantage": "leave_one_out"},
    "sequence_ratio": {"ratio": "sequence"},
    "sequence_aggregation": {"aggregation": "sequence"},
    "group_aggregation": {"aggregation": "group"},
    "constant_aggregation": {"aggregation": "constant"},
    "masks": {"mask_truncated": True, "mask_ratio": [0.75, 1.35]},
    "all_terms": {
        "type": "gspo",
        "aggregation": "group",
        "discount": 0.5,
        "kl": 0.1,
        "entropy": 0.1,
        "sampler_kl": 0.1,
    },
    "lora": {},
    "lora_with_kl": {"kl": 0.1},
}
ROWS = {"path": "rows.jsonl", "reward": "gsm8k", "holdout": 0.1}
TOOLS = ["python", "tools.py:convert", {"command": ["python", "server.py"]}]
# Between them, these configs have every key.
EXAMPLE_SETTINGS = {
    "dataset": {
        "env": ROWS | {"reward": ["gsm8k"], "tools": TOOLS},
        "eval": {"sets": {"more": {"path": "more.jsonl", "prompt_column": "prompt", "reward": "gsm8k"}}},
    },
    "openenv": {"env": {"url": "http://127.0.0.1:8000", "observation_rewards": {"score": {}}}},
    "python": {"env": {"type": "python", "code": "own.py:Game"}},
    "gym": {"env": {"type": "gym", "code": "own.py:Game"}},
    "agent": {"env": {"type": "agent", "code": "own.py:run"}},
    "mix": {"env": {"mix": {"rows": ROWS}}},
}


def run_config(project, name):
    settings = {
        "model": str(project / "base"),
        "output": project / "runs" / name,
        "env": {
            "path": str(project / "rows.jsonl"),
            "reward": f"{project / 'rewards.py'}:ascii_share",
            "reward_workers": 1,
            "holdout": 0.25,
        },
        "sampling": {"temperature": 0.7, "max_tokens": 6},
        "train": {"steps": LAST_STEP, "groups_per_step": 2, "group_size": 4, "lr": 1e-2, "weight_decay": 0.01},
        "eval": {"tasks": 2, "every": STOPPED_AT},
        "checkpoint": {"snapshot_every": STOPPED_AT + 1},
        "generators": {"engine": "transformers"},
        "precision": {"dtype": "float32"},
    }
    for section, changes in RUNS[name].items():
        settings[section] = settings.get(section, {}) | changes
    return rlray.Config(**settings)


def join_ranks(project, rank):
    return Team.join(rank, 2, "127.0.0.1", str(project.parent / "rendezvous"), 300)


@contextlib.contextmanager
def second_rank(project):
    """Makes `runs.train` train on two ranks."""
    process = subprocess.Popen([sys.executable, "-m", "tests.release.record", project])
    try:
        with patch.object(runs, "LearnerLoop", functools.partial(runs.LearnerLoop, team=join_ranks(project, 0))):
            yield
    finally:
        process.kill()
        process.wait()


async def train_and_stop(config):
    """Stops with the next step's groups all finished, and those of the step after it in flight."""
    play = Player.play
    cut = BufferService.cut
    loops = []

    async def play_or_hang(self, lease):
        if not lease.evaluation and lease.step > STOPPED_AT + 1:
            await asyncio.Event().wait()
        return await play(self, lease)

    async def cut_when_ready(self):
        ledger = self.buffer._ledger
        while not (ledger.is_whole(STOPPED_AT + 1) and ledger._steps[STOPPED_AT + 2].leased):
            await asyncio.sleep(0.01)
        return await cut(self)

    def stop_in_time(row):
        if row["kind"] == "train" and row["step"] == STOPPED_AT:
            loops[0].stop()

    with patch.object(Player, "play", play_or_hang), patch.object(BufferService, "cut", cut_when_ready):
        complete = await asyncio.wait_for(runs.train(config, stop_in_time, loops.append), 300)
    assert not complete
    with RunFolder(config.output).driving(config) as status:  # As the driver ends a stopped run.
        status.exchange({"state": "stopping", "step": STOPPED_AT, "steps": LAST_STEP, "restarts": 0, "actors": []})
        status.end("stopped")


async def record_run(project, name):
    config = run_config(project, name)
    await train_and_stop(config)
    expected = project / "expected" / name
    assert cli.main(["export", str(config.output), str(expected / "export")]) == 0

    resumed = config.model_copy(update={"output": project.parent / f"resumed-{name}"})
    shutil.copytree(config.output, resumed.output)
    assert await runs.train(resumed)
    shutil.copytree(resumed.output / "snapshots" / f"step-{STOPPED_AT + 1:06d}", expected / "next_model")
    (expected / "next_metrics.json").write_text(json.dumps(runs.metrics(resumed)[STOPPED_AT]))
    (expected / "task_order.json").write_text(json.dumps(stored.task_order(runs.episodes(resumed))))


def write_rows_and_reward(project):
    rows = [json.dumps({"prompt": f"question {index}"}) + "\n" for index in range(8)]
    (project / "rows.jsonl").write_text("".join(rows))
    (project / "rewards.py").write_text(REWARD)


def adapters_without_a_path():
    """An adapter's config is under a checksum, so a test could not fill in a placeholder there."""
    write = adapter.write
    return patch.object(adapter, "write", lambda folder, model, tensors, base: write(folder, model, tensors, "base"))


async def record_runs(project):
    tiny.make_model(project / "base", LlamaConfig(**SIZES, tie_word_embeddings=True))
    write_rows_and_reward(project)
    with adapters_without_a_path():
        for name in RUNS:
            (project / "expected" / name).mkdir(parents=True)
            with second_rank(project) if name == "two_ranks" else contextlib.nullcontext():
                await record_run(project, name)


def golden_groups(project):
    """Several turns and segments, an unscored episode, a flat group, a truncated reply and a long prompt."""
    policy = tiny.load_plain(stored.checkpoint_of(project, "full") / "model")
    groups = [
        make_group(0, [1, 0, 3, None, 2, 0.5], policy),
        make_group(1, [1, 1], policy),
        make_group(2, [0, 1, 0.25], policy),
        make_group(3, [2, -1], policy, prompt=100),
    ]
    groups[2].trajectories[1].turns[-1].finish_reason = "length"
    return groups


def episode_as_json(episode):
    return {
        "reward": episode.reward,
        "segments": [dataclasses.asdict(segment) for segment in episode.segments],
        "turns": [dataclasses.asdict(turn) for turn in episode.turns],
    }


def record_gradients(project):
    """Each policy is a stored checkpoint, so that it differs from its reference and its adapter is not zero."""
    folder = project / "golden"
    folder.mkdir()
    groups = golden_groups(project)
    episodes = [[episode_as_json(episode) for episode in group.trajectories] for group in groups]
    (folder / "groups.json").write_text(json.dumps(episodes))
    cases = {}
    for name, loss in LOSSES.items():
        run = "lora" if name.startswith("lora") else "full"
        settings = {
            "env": {"url": "http://127.0.0.1"},
            "sampling": {"temperature": 0.7, "max_tokens": 16},
            "learner": {"micro_batch_tokens": 80},
            "lora": RUNS[run].get("lora", {}),
            "loss": loss,
        }
        config = rlray.Config(model=str(project / "base"), output="unused", **settings)
        spec = ModelSpec(project / "base", lora=config.lora)
        learner = Learner(config, spec, stored.checkpoint_of(project, run))
        rewarded, kl = learner.with_kl_in_rewards(groups)
        advantages = advantages_of(rewarded, config)
        metrics = backward(learner, groups, advantages) | kl
        gradients = {key: parameter.grad for key, parameter in learner._parameters.items()}
        save_file(gradients, folder / f"{name}.safetensors")
        cases[name] = {"run": run, "settings": settings, "advantages": advantages, "metrics": metrics}
    (FIXTURES / "losses.json").write_text(json.dumps(cases, indent=1) + "\n")


def command_flags():
    subcommands = cli.make_parser()._subparsers._group_actions[0].choices
    return {name: sorted(parser._option_string_actions) for name, parser in subcommands.items()}


async def metric_names(project):
    """Those of the user's program, which has rewards with parts and a mix."""
    folder = project.parent / "program"
    folder.mkdir()
    server = Server(str(runs.GAMES), folder / "server.log")
    try:
        server.wait_until_up()
        config = user_program.make_config(project / "base", folder, server.url)
        await runs.train(config)
    finally:
        server.close()
    return {kind: sorted(set().union(*runs.metrics(config, kind))) for kind in ("train", "eval")}


async def record_interface(project):
    settings = {}
    for name, example in EXAMPLE_SETTINGS.items():
        given = {"model": "m", "output": "o"} | example
        settings[name] = {"given": given, "resolved": rlray.Config(**given).model_dump(mode="json")}
    presets = {}
    for name in PRESETS:
        presets[name] = rlray.Config(model="m", output="o", env=ROWS, loss={"type": name}).to_dict()["loss"]
    schema = pq.read_schema(project / "runs" / "full" / "trajectories" / "step-000001.parquet")
    interface = {
        "names": rlray.__all__,
        "commands": command_flags(),
        "recipes": sorted(path.stem for path in Path("configs").glob("*.yaml")),
        "metrics": await metric_names(project),
        "gauges": sorted(DESCRIPTIONS),
        "columns": {field.name: str(field.type) for field in schema},
        "presets": presets,
        "settings": settings,
    }
    (FIXTURES / "interface.json").write_text(json.dumps(interface, indent=1) + "\n")


def pack(project, name="project"):
    stored.replace_in_settings(project, str(project), stored.PLACEHOLDER)
    with tarfile.open(FIXTURES / f"{name}.tar.xz", "w:xz") as archive:
        for path in sorted(project.rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                assert str(project.parent).encode() not in path.read_bytes(), f"{path} names this machine's folder"
                entry = tarfile.TarInfo(str(path.relative_to(project)))
                entry.size = path.stat().st_size
                with path.open("rb") as file:
                    archive.addfile(entry, file)


async def main():
    assert Path(rlray.__file__).parents[1] == Path.cwd().resolve()
    torch.set_float32_matmul_precision("highest")
    FIXTURES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch).resolve() / "project"
        await record_runs(project)
        record_gradients(project)
        await record_interface(project)
        pack(project)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        asyncio.run(main())
    else:
        shared_project = Path(sys.argv[1])
        follow(run_config(shared_project, "two_ranks"), join_ranks(shared_project, 1))
