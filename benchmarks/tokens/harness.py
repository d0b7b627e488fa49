"""Starts a generator, a buffer and the learner's ranks as processes, connects them, and measures each one.

`current.py` and `release.py` say what those processes run in each version of rlray.
"""

import asyncio
import contextlib
import functools
import gc
import json
import multiprocessing
import pickle
import resource
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil
import pyarrow.parquet as pq

import rlray
from benchmarks.tokens.workload import MEASURED_STEP, WARM_UP_STEP, Workload
from rlray import Config
from rlray.data.trajectory import Group

# Each process is forked from one that has imported torch but has touched no token.
FORK = multiprocessing.get_context("fork")
HOST = "127.0.0.1"
TIMEOUT = 1800


class BufferPipe:
    """Forwards any method call to the buffer's process, pickled as between actors, and counts the answers' bytes."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.received_bytes = 0

    def __getattr__(self, method: str) -> Any:
        return functools.partial(self._call, method)

    async def _call(self, method: str, *arguments: Any) -> Any:
        self._connection.send((method, arguments))
        answer = self._connection.recv_bytes()
        self.received_bytes += len(answer)
        result = pickle.loads(answer)
        if isinstance(result, Exception):
            raise result
        return result


class Meter:
    """Measures one process over the measured step. All processes call `start` together, and then `stop`."""

    def __init__(self, barrier: Any, report: Path, pipe: BufferPipe | None = None) -> None:
        self._barrier = barrier
        self._report = report
        self._pipe = pipe

    def start(self) -> None:
        self._barrier.wait()
        self._memory = psutil.Process().memory_info().rss
        self._cpu = time.process_time()
        if self._pipe is not None:
            self._pipe.received_bytes = 0
        self._barrier.wait()

    def stop(self) -> None:
        self._barrier.wait()
        usage = {
            "memory": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - self._memory,
            "cpu": time.process_time() - self._cpu,
            "fetched": 0 if self._pipe is None else self._pipe.received_bytes,
        }
        self._report.write_text(json.dumps(usage))


@dataclass(frozen=True)
class Version:
    """The parts of the benchmark that differ between versions of rlray."""

    training_result: Callable[[Group], Any]
    """Converts a group to what a generator sends."""
    make_service: Callable[[Config], Any]
    heartbeat: Callable[[Any, int, dict[Any, Any]], Any]
    """A coroutine function. It takes the buffer, the weight version being served and results by lease id, and returns
    the group id of each new lease by the lease's id."""
    make_rendezvous: Callable[[str], Any]
    run_rank: Callable[[Config, int, int, Any, Any, Meter], Any]
    """A coroutine function. It takes the config, the rank, the number of ranks, the rendezvous, the buffer and the
    meter, and trains the warm-up step and the measured one."""


def main(version: Version) -> None:
    """Runs the job in the command line, and prints a row for each number of ranks as one line of JSON."""
    assert Path(rlray.__file__).parents[1].samefile(Path.cwd()), "rlray was imported from another checkout"
    job = json.loads(sys.argv[1])
    workload = Workload(**job["workload"])
    gc.freeze()  # As rlray's actors do after their imports.
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "results")
        _run_together([FORK.Process(target=_store_results, args=(version, workload, results))])
        rows = [_measure(version, workload, ranks, results, Path(scratch, str(ranks))) for ranks in job["rank_counts"]]
    gc.unfreeze()  # Extension modules would report frozen objects as leaks at exit.
    print(json.dumps(rows))


def _store_results(version: Version, workload: Workload, folder: Path) -> None:
    """Makes the generator's results once, for all numbers of ranks."""
    folder.mkdir()
    for group_id in range(MEASURED_STEP * workload.groups):
        result = version.training_result(workload.group(group_id))
        (folder / str(group_id)).write_bytes(pickle.dumps(result))


def _measure(version: Version, workload: Workload, ranks: int, results: Path, folder: Path) -> dict[str, Any]:
    (folder / "run").mkdir(parents=True)
    config = workload.config(folder / "run")
    barrier = FORK.Barrier(ranks + 2, timeout=TIMEOUT)
    buffer_ends = []
    processes = []

    def connect() -> BufferPipe:
        own_end, buffer_end = FORK.Pipe()
        buffer_ends.append(buffer_end)
        return BufferPipe(own_end)

    def add_process(function: Callable[..., Any], *arguments: Any) -> None:
        processes.append(FORK.Process(target=lambda: asyncio.run(function(*arguments))))

    rendezvous = version.make_rendezvous(HOST)
    for rank in range(ranks):
        pipe = connect()
        meter = Meter(barrier, folder / f"rank-{rank}.json", pipe)
        add_process(version.run_rank, config, rank, ranks, rendezvous, pipe, meter)
    add_process(_run_generator, version, workload, results, connect(), Meter(barrier, folder / "generator.json"))
    add_process(_run_buffer, version, config, buffer_ends, Meter(barrier, folder / "buffer.json"))
    try:
        _run_together(processes)
    finally:
        Path(rendezvous.address).unlink(missing_ok=True)

    _check_records(workload, folder / "run")
    return {"ranks": ranks} | _per_token(folder, workload.batch_tokens)


async def _run_generator(version: Version, workload: Workload, results: Path, buffer: Any, meter: Meter) -> None:
    async def submit_batch(step: int) -> None:
        submitted = 0
        finished: dict[Any, Any] = {}
        while submitted < workload.groups:
            leases = await version.heartbeat(buffer, step - 1, finished)
            submitted += len(finished)
            finished = {}
            for lease_id, group_id in leases.items():
                finished[lease_id] = pickle.loads((results / str(group_id)).read_bytes())
            if not leases:
                await asyncio.sleep(0.05)

    await submit_batch(WARM_UP_STEP)
    meter.start()
    await submit_batch(MEASURED_STEP)
    meter.stop()


async def _run_buffer(version: Version, config: Config, connections: Sequence[Connection], meter: Meter) -> None:
    service = version.make_service(config)
    event_loop = asyncio.get_running_loop()

    def answer_one_call(connection: Connection) -> None:
        method, arguments = connection.recv()
        call = asyncio.run_coroutine_threadsafe(getattr(service, method)(*arguments), event_loop)
        connection.send(call.exception() or call.result())

    def answer_calls(connection: Connection) -> None:
        with contextlib.suppress(EOFError):
            while True:
                answer_one_call(connection)

    for connection in connections:
        threading.Thread(target=answer_calls, args=(connection,), daemon=True).start()
    await asyncio.to_thread(meter.start)
    await asyncio.to_thread(meter.stop)


def _run_together(processes: Sequence[BaseProcess]) -> None:
    """Runs the processes to their end. If one fails, the others would wait for it, so they are killed."""
    for process in processes:
        process.start()
    running: dict[Any, BaseProcess] = {process.sentinel: process for process in processes}
    try:
        while running:
            ended = wait(list(running), TIMEOUT)
            if not ended:
                raise SystemExit(f"No process of the benchmark ended within {TIMEOUT} s")
            for sentinel in ended:
                process = running.pop(sentinel)
                process.join()
                if process.exitcode != 0:
                    raise SystemExit(f"A process of the benchmark ended with status {process.exitcode}")
    finally:
        for process in running.values():
            process.kill()


def _check_records(workload: Workload, run: Path) -> None:
    """Checks that every sampled token reached a micro-batch, and that every episode was recorded."""
    metrics = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    assert metrics["step"] == MEASURED_STEP
    assert metrics["trained_tokens"] == workload.sampled_tokens
    trajectories = max((run / "trajectories").glob("*.parquet"))
    assert pq.read_metadata(trajectories).num_rows == workload.groups * workload.group_size


def _per_token(folder: Path, tokens: int) -> dict[str, float]:
    ranks = [json.loads(report.read_text()) for report in folder.glob("rank-*.json")]
    buffer = json.loads((folder / "buffer.json").read_text())
    return {
        "rank_memory_bytes": round(max(rank["memory"] for rank in ranks) / tokens, 1),
        "rank_cpu_us": round(1e6 * max(rank["cpu"] for rank in ranks) / tokens, 3),
        "rank_fetched_bytes": round(max(rank["fetched"] for rank in ranks) / tokens, 2),
        "buffer_memory_bytes": round(buffer["memory"] / tokens, 1),
        "buffer_cpu_us": round(1e6 * buffer["cpu"] / tokens, 3),
    }
