"""The tokens a second of agents that reach the model through a generator's endpoint, beside those that use `llm.chat`.

    python -m benchmarks.endpoint [--episodes 256] [--turns 4] [--tokens 64] [--repeats 3]

All episodes run at once, on the Transformers engine with a tiny random model. The HTTP clients run in a process of
their own, as a command's would, and that process is started once.
"""

import asyncio
import multiprocessing
import statistics
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import aiohttp
import torch

from benchmarks.common import make_parser, publish
from rlray import LLM, Config, Task
from rlray.chat.renderer import Renderer
from rlray.engines.transformers import TransformersEngine
from rlray.generator.env_runner import open_env_runner
from rlray.generator.recorder import EpisodeRecorder
from rlray.models.spec import ModelSpec
from tests.tiny import make_model


async def converse(session: aiohttp.ClientSession, url: str, key: str, number: str, turns: int) -> None:
    messages = [{"role": "user", "content": f"Task {number}"}]
    for _ in range(turns):
        headers = {"Authorization": f"Bearer {key}"}
        async with session.post(f"{url}/chat/completions", json={"messages": messages}, headers=headers) as response:
            reply = (await response.json())["choices"][0]["message"]
        messages += [reply, {"role": "user", "content": "More."}]


async def serve_clients(jobs: Any, done: Any) -> None:
    async def run(job: tuple[str, str, str, int]) -> None:
        await converse(session, *job)
        done.put(job[1])

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session, asyncio.TaskGroup() as tasks:
        while job := await asyncio.to_thread(jobs.get):
            tasks.create_task(run(job))


def clients_main(jobs: Any, done: Any) -> None:
    asyncio.run(serve_clients(jobs, done))


class Clients:
    """The process of the HTTP clients."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._jobs = context.SimpleQueue()
        self._done = context.SimpleQueue()
        self._waiting: dict[str, asyncio.Future[None]] = {}
        context.Process(target=clients_main, args=[self._jobs, self._done], daemon=True).start()
        threading.Thread(target=self._listen, daemon=True).start()

    async def converse(self, llm: LLM, number: str, turns: int) -> None:
        self._waiting[llm.api_key] = future = asyncio.get_running_loop().create_future()
        self._jobs.put((llm.base_url, llm.api_key, number, turns))
        await future

    def _listen(self) -> None:
        while True:
            future = self._waiting.pop(self._done.get())
            future.get_loop().call_soon_threadsafe(future.set_result, None)


async def measure(model: Path, arguments: Any) -> list[dict[str, Any]]:
    clients = Clients()

    async def by_llm_chat(task: Task, llm: LLM) -> float:
        messages: list[Any] = [{"role": "user", "content": f"Task {task.id}"}]
        for _ in range(arguments.turns):
            messages += [await llm.chat(messages), {"role": "user", "content": "More."}]
        return 0

    async def by_endpoint(task: Task, llm: LLM) -> float:
        await clients.converse(llm, task.id, arguments.turns)
        return 0

    rates: dict[str, list[float]] = {"llm.chat": [], "endpoint": []}
    for _ in range(arguments.repeats + 1):  # The first round warms up.
        for way, agent in zip(rates, (by_llm_chat, by_endpoint), strict=True):
            env = {"type": "agent", "code": agent}
            config = Config(model=str(model), output="unused", env=env, sampling={"max_tokens": arguments.tokens})
            rates[way].append(await tokens_per_second(config, arguments.episodes))
    medians = {way: statistics.median(values[1:]) for way, values in rates.items()}
    return [
        {"way": way, "tokens_per_s": round(rate), "share": round(rate / medians["llm.chat"], 3)}
        for way, rate in medians.items()
    ]


async def tokens_per_second(config: Config, episodes: int) -> float:
    spec = ModelSpec.from_config(config)
    engine = TransformersEngine(spec, config.generators.batching)
    await engine.load_own_files()
    renderer = Renderer(spec.tokenizer)
    async with open_env_runner(config.env, 1) as runner:
        recorders = [EpisodeRecorder(engine, renderer, spec.context, config.sampling, seed) for seed in range(episodes)]
        began = time.monotonic()
        await asyncio.gather(*(runner.run_episode(Task(str(each.seed), each.seed), each) for each in recorders))
        seconds = time.monotonic() - began
    await engine.aclose()
    return sum(recorder.sampled_tokens for recorder in recorders) / seconds


def main() -> None:
    parser = make_parser(__doc__)
    for name, default in (("episodes", 256), ("turns", 4), ("tokens", 64), ("repeats", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        rows = asyncio.run(measure(make_model(Path(scratch, "model")), arguments))
    publish("endpoint", rows, vars(arguments))


if __name__ == "__main__":
    main()
