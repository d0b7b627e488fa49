"""Opens what the first release left in fixtures/. make_fixtures.py says how it was made.

project.tar.xz holds a user's folder:

    base/                      the tiny model that every run starts from
    rows.jsonl, rewards.py     the runs' dataset and reward
    runs/NAME/                 a run that was stopped after step 2 of 5
    expected/NAME/             the release's export of it; and on resuming, its step 3 and its order of tasks
    golden/                    fixed groups, and the release's metrics and gradient on them for each loss

The archives of WRAPPER_RUNS hold the same for a multimodal wrapper, without golden/.
"""

import json
import tarfile
from pathlib import Path

FIXTURES = Path(__file__).parent / "fixtures"
# Stands for the project's folder in the two files of a run that hold absolute paths.
PLACEHOLDER = "/PROJECT"
FILES_WITH_PATHS = ("config.yaml", ".settings.json")

STOPPED_AT = 2
LAST_STEP = 5
# How each stored run differs from the common settings in record.py.
RUNS = {
    "full": {},
    "lora": {"lora": {"rank": 2}, "loss": {"kl": 0.05}},
    "two_ranks": {"learner": {"workers": 2}},
    "replay": {"train": {"max_uses": 2, "max_staleness": 3}},
}
WRAPPER_RUNS = {"qwen3_5_moe": ["full", "lora", "two_ranks"], "gemma3": ["full", "lora"]}


def unpack_project(folder, name="project"):
    with tarfile.open(FIXTURES / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    replace_in_settings(folder, PLACEHOLDER, str(folder))
    return folder


def replace_in_settings(project, old, new):
    for run in (project / "runs").iterdir():
        for name in FILES_WITH_PATHS:
            path = run / name
            path.write_text(path.read_text().replace(old, new))


def checkpoint_of(project, run):
    return project / "runs" / run / "checkpoints" / f"step-{STOPPED_AT:06d}"


def task_order(episodes):
    """The group id, the task and the seed of each episode, in the order of the task stream."""
    return sorted([episode["group_id"], episode["task_id"], episode["seed"]] for episode in episodes)


def read_json(path):
    return json.loads(path.read_text())


def read_interface():
    """The release's settings with their defaults, and its names of commands, flags, recipes, metrics and columns."""
    return read_json(FIXTURES / "interface.json")
