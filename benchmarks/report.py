"""Times `rlray report` on made-up runs of 100,000 episodes, in several shapes.

    python -m benchmarks.report [--episodes 100000]

Prints the seconds and the CPU seconds of the whole command, and the size of the page.
"""

import json
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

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


def make_episode(draw: random.Random, turns: int, tokens: int) -> Trajectory:
    def words() -> str:
        return "".join(draw.choices(string.ascii_lowercase + "     \n<", k=4 * tokens))

    history, segment, spans = History(), Segment(), []
    for _ in range(turns):
        history.extend([user(words()), assistant(words())])
        segment.add_context(draw.choices(range(150_000), k=tokens))
        spans.append(Turn(0, len(segment.token_ids), len(segment.token_ids) + tokens, "stop", [0.5]))
        logprobs = [-draw.expovariate(2) for _ in range(tokens)]
        segment.add_sampled(draw.choices(range(150_000), k=tokens), logprobs, [0] * tokens)
    return Trajectory(0, history, [segment], spans, "done", draw.random())


def make_run(path: Path, episodes: int, groups: int, turns: int, tokens: int) -> RunFolder:
    """All steps share one file of trajectories, which saves the report nothing."""
    draw, folder, steps = random.Random(0), RunFolder(path), -(-episodes // (groups * GROUP_SIZE))
    rows = []
    for id in range(groups):
        plays = [make_episode(draw, turns, tokens) for _ in range(GROUP_SIZE)]
        group = Group(str(id), id, plays, f"generator-{id % 4}", 1.0, 2.0)
        rows += group_rows(pack_group(group), 1, [play.reward - 0.5 for play in plays])
    config = Config(model="made/up", output=path, env={"url": "http://127.0.0.1:1"}, train={"steps": steps})
    with folder.driving(config) as status:
        folder.trajectories(1).write(to_parquet([to_table(rows)]))
        first, lines = path / "trajectories" / f"{step_name(1)}.parquet", []
        for step in range(1, steps + 1):
            if step > 1:
                os.link(first, first.with_stem(step_name(step)))
            row = {"kind": "train", "step": step, "reward": step / steps + draw.gauss(0, 0.1), "elapsed": 4.0 * step}
            row |= {"started": 2.0, "wait_seconds": 1.0, "train_seconds": 2.0, "publish_seconds": 0.5}
            lines.append(json.dumps(row | {f"figure_{index}": draw.random() for index in range(40)}) + "\n")
        (path / "metrics.jsonl").write_text("".join(lines))
        status.end("done")
    return folder


def measure(path: Path) -> dict:
    start = time.perf_counter()
    command = subprocess.Popen([sys.executable, "-m", "rlray", "report", str(path)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(command.pid, 0)
    if status:
        raise SystemExit("rlray report failed")
    return {
        "seconds": round(time.perf_counter() - start, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "page_mb": round((path / "report.html").stat().st_size / 1e6, 1),
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--episodes", type=int, default=100_000)
    episodes = parser.parse_args().episodes
    for name, shape in SHAPES.items():
        with tempfile.TemporaryDirectory() as folder:
            make_run(path := Path(folder, "run"), episodes, *shape)
            print(json.dumps({"shape": name, "episodes": episodes, **measure(path)}), flush=True)


if __name__ == "__main__":
    main()
