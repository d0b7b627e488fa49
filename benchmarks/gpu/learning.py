"""A whole run in one process: the real buffer, generator and learner loop teach a tiny model to prefer some tokens."""

import asyncio
import contextlib
import json
import statistics
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from benchmarks.gpu import inputs, reference
from benchmarks.gpu.parts import Findings, Setup
from benchmarks.gpu.reward import rewarded_share
from rlray import Config
from rlray.buffer.buffer import Buffer
from rlray.buffer.service import BufferService
from rlray.buffer.writer import RunWriter
from rlray.envs.tasks import RunTasks
from rlray.generator.build import open_generator
from rlray.learner.loop import LearnerLoop
from rlray.store.run_folder import RunFolder
from rlray.weights.object_store import StoreReceiver, StoreSender

STEPS = 12
REPLY_TOKENS = 6
QUESTIONS = [f"{number}?" for number in range(8)]
# A random model scores about 0.25, and the best one 1. The standard error of a gain is under 0.03.
MIN_REWARD_GAIN = 0.25
# The mean gap between the engine's and the learner's log-probs. Rounding to bf16 gives about 0.01.
MAX_LOGPROB_GAP = 0.1


class LocalStore:
    """An object store within one process, in which a value is its own handle."""

    node = "local"

    def spans_nodes(self) -> bool:
        return False

    def put(self, value: Any) -> Any:
        return value

    async def get(self, handle: Any) -> Any:
        return handle


def check_learning(setup: Setup) -> Findings:
    """The saved model earns more reward than the first one, when plain Transformers samples from both."""
    folder = inputs.model_folder(setup)
    dataset = inputs.new_folder(setup) / "questions.jsonl"
    dataset.write_text("".join(json.dumps({"prompt": question}) + "\n" for question in QUESTIONS))
    config = inputs.make_config(
        setup,
        folder,
        "bfloat16",
        env={"path": str(dataset), "reward_workers": 1},
        sampling={"max_tokens": REPLY_TOKENS},
        train={"steps": STEPS, "groups_per_step": 2, "group_size": 8, "lr": 3e-3, "max_staleness": 0},
        eval={"tasks": 0},
    )
    asyncio.run(_train(config))

    gaps = [row["logprob_gap"] for row in RunFolder(config.output).metrics() if row["logprob_gap"] is not None]
    gain = _plain_reward(Path(config.output) / "model") - _plain_reward(folder)
    findings = Findings()
    findings.at_least("reward gained", gain, MIN_REWARD_GAIN)
    findings.at_most("worst step's log-prob gap", max(gaps), MAX_LOGPROB_GAP)
    return findings


async def _train(config: Config) -> None:
    """Connects the parts directly, where a real run has Ray's actors between them."""
    restart_id = 1
    store = LocalStore()
    tasks = RunTasks(config)
    writer = RunWriter(config, lambda row: None)
    buffer = BufferService(Buffer(config, tasks.training, tasks.evaluation, restart_id), (), writer)
    learner_loop = LearnerLoop(config, restart_id, buffer, StoreSender(store, deltas=False))
    with RunFolder(config.output).driving(config), contextlib.closing(buffer):
        receiver = StoreReceiver(store, deltas=False)
        async with open_generator("generator-0", config, buffer, receiver) as generator, asyncio.TaskGroup() as group:
            generating = group.create_task(generator.run())
            await learner_loop.run()
            generating.cancel()


def _plain_reward(folder: Path) -> float:
    """The mean reward of 128 replies to the first question."""
    messages = [{"role": "user", "content": QUESTIONS[0]}]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
    replies = reference.sample(reference.load(folder), prompt, 128, REPLY_TOKENS, inputs.TEMPERATURE)
    return statistics.fmean(rewarded_share(replies))
