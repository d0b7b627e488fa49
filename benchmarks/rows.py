"""Times what the buffer does before its first task, for a small and a large dataset in each format.

    python -m benchmarks.rows [--rows 1000000] [--characters 250] [--formats jsonl csv parquet verl json]

Each dataset is opened in a new process. Prints the seconds, the CPU seconds, the memory that the rows keep, the peak
memory, and the milliseconds that the first draw of a new epoch takes.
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

import psutil

from benchmarks.common import make_parser
from rlray.config import DatasetConfig
from rlray.tasks.dataset import DatasetTasks

SUFFIXES = {"jsonl": "jsonl", "csv": "csv", "parquet": "parquet", "verl": "parquet", "json": "json"}


def row(index: int, characters: int, verl: bool) -> dict:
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
    rows = (row(index, characters, kind == "verl") for index in range(count))
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        chunks = iter(lambda: list(islice(rows, 50_000)), [])
        pq.write_table(pa.concat_tables(map(pa.Table.from_pylist, chunks)), path)
        return
    with path.open("w", newline="") as file:
        if kind == "csv":
            csv.writer(file).writerows([["prompt", "answer"], *map(dict.values, rows)])
        elif kind == "json":
            file.write(json.dumps(list(rows)))
        else:
            file.writelines(json.dumps(each) + "\n" for each in rows)


def measure(path: Path, count: int) -> dict:
    before, start, cpu = psutil.Process().memory_info().rss, time.perf_counter(), time.process_time()
    tasks = DatasetTasks(DatasetConfig(path=path, reward="unused:unused", holdout=0.01), seed=0)
    tasks.held_out(64)
    tasks.task_at(0)
    ready, cpu = time.perf_counter(), time.process_time() - cpu
    tasks.task_at(count)
    return {
        "new_epoch_ms": round(1000 * (time.perf_counter() - ready), 2),
        "seconds": round(ready - start, 2),
        "cpu_seconds": round(cpu, 2),
        "kept_mib": (psutil.Process().memory_info().rss - before) // 2**20,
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
                    figures = pool.submit(measure, path, count).result()
                    print(json.dumps({"format": kind, "rows": count, **figures}), flush=True)


if __name__ == "__main__":
    main()
