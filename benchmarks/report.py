"""Times `rlray report` on made-up runs of 100,000 episodes, in several shapes.

    python -m benchmarks.report [--episodes 100000]

Prints the seconds and the CPU seconds of the whole command, and the size of the page.
"""

import json
import math
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.common import make_parser
from rlray import Config
from rlray.data.arrow import group_rows, to_parquet, to_table
from rlray.data.history import History, assistant, user
from rlray.data.packed import pack_group
from rlray.data.trajectory import Group, Segment, Trajectory, Turn
from rlray.store.checkpoints import step_name
from rlray.store.run_folder import RunFolder

GROUP_SIZE = 8
# Groups in a step, turns in an episode, and tokens in a message.
SHAPES = {"short replies": (64, 1, 4), "many steps": (4, 3, 100), "long replies": (64, 1, 2000)}


def random_text(rng: random.Random, tokens: int) -> str:
    return "".join(rng.choices(string.ascii_lowercase + "     \n<", k=4 * tokens))


def make_episode(rng: random.Random, turn_count: int, tokens: int) -> Trajectory:
    history = History()
    segment = Segment()
    turns = []
    for _ in range(turn_count):
        history.extend([user(random_text(rng, tokens)), assistant(random_text(rng, tokens))])
        segment.add_context(rng.choices(range(150_000), k=tokens))
        start = len(segment.token_ids)
        turns.append(Turn(0, start, start + tokens, "stop", [0.5]))
        logprobs = [-rng.expovariate(2) for _ in range(tokens)]
        segment.add_sampled(rng.choices(range(150_000), k=tokens), logprobs, [0] * tokens)
    return Trajectory(0, history, [segment], turns, "done", rng.random())


def make_metrics_row(rng: random.Random, step: int, steps: int) -> dict[str, Any]:
    row = {"kind": "train", "step": step, "reward": step / steps + rng.gauss(0, 0.1), "elapsed": 4.0 * step}
    row |= {"started": 2.0, "wait_seconds": 1.0, "train_seconds": 2.0, "publish_seconds": 0.5}
    return row | {f"metric_{index}": rng.random() for index in range(40)}


def make_run(path: Path, episodes: int, groups: int, turns: int, tokens: int) -> RunFolder:
    """Writes a finished run. All steps are hard links to one file of trajectories, which saves the report nothing."""
    rng = random.Random(0)
    steps = math.ceil(episodes / (groups * GROUP_SIZE))
    rows = []
    for group_id in range(groups):
        trajectories = [make_episode(rng, turns, tokens) for _ in range(GROUP_SIZE)]
        group = Group(str(group_id), group_id, trajectories, f"generator-{group_id % 4}", 1.0, 2.0)
        advantages = [reward - 0.5 for reward in group.rewards]
        rows += group_rows(pack_group(group), 1, advantages)

    settings = {"model": "made/up", "output": path, "env": {"url": "http://127.0.0.1:1"}, "train": {"steps": steps}}
    folder = RunFolder(path)
    with folder.driving(Config.model_validate(settings)) as status:
        folder.trajectories(1).write(to_parquet([to_table(rows)]))
        first_file = path / "trajectories" / f"{step_name(1)}.parquet"
        for step in range(2, steps + 1):
            os.link(first_file, first_file.with_stem(step_name(step)))
        lines = [json.dumps(make_metrics_row(rng, step, steps)) + "\n" for step in range(1, steps + 1)]
        (path / "metrics.jsonl").write_text("".join(lines))
        status.end("done")
    return folder


def measure(path: Path) -> dict[str, float]:
    start = time.perf_counter()
    command = subprocess.Popen([sys.executable, "-m", "rlray", "report", str(path)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(command.pid, 0)
    if status:
        raise SystemExit("rlray report failed")
    return {
        "seconds": round(time.perf_counter() - start, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "page_mib": round((path / "report.html").stat().st_size / 2**20, 1),
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--episodes", type=int, default=100_000)
    episodes = parser.parse_args().episodes
    for name, shape in SHAPES.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "run")
            make_run(path, episodes, *shape)
            print(json.dumps({"shape": name, "episodes": episodes, **measure(path)}), flush=True)


if __name__ == "__main__":
    main()
