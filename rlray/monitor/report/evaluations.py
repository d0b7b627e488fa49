"""The report's view of the evaluations: how the reply to one held-out task changes from version to version."""

from collections import defaultdict
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rlray.monitor.report.conversations import describe_group
from rlray.monitor.report.encoding import encode
from rlray.store.checkpoints import by_step
from rlray.store.location import Location
from rlray.text import printable

MAX_VERSIONS = 8
MAX_TASKS = 200
PAGE_BYTES = 3_000_000
TEXT_LIMIT = 2000


def evaluated_tasks(folder: Location) -> list[dict[str, Any]]:
    """For as many tasks as fit the page, the first episode in each of a few evaluations from the first to the last."""
    files = by_step(folder)
    first_episodes: dict[str, dict[int, pa.Table]] = defaultdict(dict)
    for step in _spread(list(files), MAX_VERSIONS):
        try:
            table = pq.ParquetFile(pa.BufferReader(files[step].read() or b"")).read(use_threads=False)
        except pa.ArrowException:  # It is damaged, or a live run has rolled it back.
            continue
        for number, row in enumerate(table.select(["eval_set", "task_id"]).to_pylist()):
            name = f"{row['eval_set']}: {row['task_id']}" if row["eval_set"] else row["task_id"]
            first_episodes[name].setdefault(step, table.slice(number, 1).drop_columns("eval_set"))

    tasks = []
    size = 0
    # The page may be full before the end, so the tasks are taken from all over the list.
    names = list(first_episodes)
    for name in sorted(_spread(names, MAX_TASKS), key=lambda name: names.index(name) % 10):
        versions = [describe_group(step, episode, TEXT_LIMIT) for step, episode in first_episodes[name].items()]
        task = {"name": printable(name), "position": names.index(name), "versions": versions}
        size += len(encode(task))
        if size > PAGE_BYTES:
            break
        tasks.append(task)
    return sorted(tasks, key=lambda task: task["position"])


def _spread(items: list[Any], count: int) -> list[Any]:
    """Up to `count` evenly spaced items, with the first and the last."""
    if len(items) <= count:
        return items
    return [items[index * (len(items) - 1) // (count - 1)] for index in range(count)]
