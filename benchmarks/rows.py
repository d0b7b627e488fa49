"""Times what the buffer does before its first task, for a small and a large dataset in each format.

    python -m benchmarks.rows [--rows 1000000] [--characters 250] [--formats jsonl csv parquet verl json]

Each dataset is opened in a new process. Prints the seconds, the CPU seconds, the memory that the rows keep, the peak
memory, and the milliseconds that the first task of a new epoch takes.
"""

import csv
import json
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import psutil

from benchmarks.common import make_parser
from rlray.config import DatasetConfig
from rlray.tasks.dataset import DatasetTasks

SUFFIXES = {"jsonl": "jsonl", "csv": "csv", "parquet": "parquet", "verl": "parquet", "json": "json"}


def make_row(index: int, characters: int, verl: bool) -> dict[str, Any]:
    question = f"What is {index} + 7? ".ljust(characters, "x")
    if not verl:
        return {"prompt": question, "answer": str(index + 7)}
    return {
        "data_source": "sums",
        "prompt": [{"role": "user", "content": question}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": str(index + 7)},
        "extra_info": {"split": "train", "index": index},
    }


def write(path: Path, kind: str, count: int, characters: int) -> None:
    rows = (make_row(index, characters, kind == "verl") for index in range(count))
    if path.suffix == ".parquet":
        # Imported only here, so that the measured process pays for pyarrow only if its format needs it.
        import pyarrow as pa
        import pyarrow.parquet as pq

        tables = []
        while chunk := list(islice(rows, 50_000)):
            tables.append(pa.Table.from_pylist(chunk))
        pq.write_table(pa.concat_tables(tables), path)
        return
    with path.open("w", newline="") as file:
        if kind == "csv":
            writer = csv.DictWriter(file, ["prompt", "answer"])
            writer.writeheader()
            writer.writerows(rows)
        elif kind == "json":
            file.write(json.dumps(list(rows)))
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def measure(path: Path, count: int) -> dict[str, float]:
    memory_before = psutil.Process().memory_info().rss
    began = time.perf_counter()
    cpu_before = time.process_time()
    config = DatasetConfig.model_validate({"path": path, "reward": "unused:unused", "holdout": 0.01})
    tasks = DatasetTasks(config, seed=0)
    tasks.held_out(64)
    tasks.task_at(0)
    ready = time.perf_counter()
    cpu_seconds = time.process_time() - cpu_before
    tasks.task_at(count)
    return {
        "new_epoch_ms": round(1000 * (time.perf_counter() - ready), 2),
        "seconds": round(ready - began, 2),
        "cpu_seconds": round(cpu_seconds, 2),
        "kept_mib": (psutil.Process().memory_info().rss - memory_before) // 2**20,
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 2**10,
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--characters", type=int, default=250, help="the length of a prompt")
    parser.add_argument("--formats", nargs="+", choices=SUFFIXES, default=list(SUFFIXES))
    arguments = parser.parse_args()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for kind in arguments.formats:
            for count in (1000, arguments.rows):
                with tempfile.TemporaryDirectory() as folder:
                    path = Path(folder, f"rows.{SUFFIXES[kind]}")
                    pool.submit(write, path, kind, count, arguments.characters).result()
                    result = pool.submit(measure, path, count).result()
                    print(json.dumps({"format": kind, "rows": count, **result}), flush=True)


if __name__ == "__main__":
    main()
