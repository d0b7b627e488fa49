"""Trained completion tokens per second in steady state: TRL's GRPOTrainer, and then rlray on each engine.

    python -m benchmarks.throughput --data GSM8K.jsonl [--work gsm8k|shared|long] [--engines ...] [--runs 3]

gsm8k:   the questions as they are, and 64 new tokens
shared:  prompts of 256 tokens, 192 of them a common system prompt, and 16 new tokens
long:    prompts of 32 tokens that ask for a story, and 256 new tokens

rlray's first two steps are not timed, since it reaches its pace in them, and nor is a short first step of TRL's. After
those, both systems train on the same prompts in the same order. Each run has the next seed, and so other prompts. A
speedup compares two systems of one run.
"""

import argparse
import functools
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from benchmarks.common import make_parser, publish
from benchmarks.steady import learner_seconds, rate, run_past, steady_settings, with_speedups
from benchmarks.systems import (
    PEER,
    Row,
    add_arguments,
    make_config,
    measure_and_print,
    read_lines,
    run_peer,
    systems_of,
    trained_rows,
    use_device,
    write_lines,
)
from rlray import Config
from rlray.config import TrainConfig
from rlray.models.hub import model_folder

PROMPTS = 1024
EXAMPLES = 8
SYSTEM_TOKENS = 192
PEER_MICRO_BATCH = 8
MAX_STALENESS = TrainConfig().max_staleness
FIRST_TIMED = 3


@dataclass(frozen=True)
class Work:
    prompt_tokens: int | None
    new_tokens: int
    steps: int
    peer_steps: int
    """Where all prompts have one length, TRL's steps are alike, and one is enough."""


WORKS = {"gsm8k": Work(None, 64, 4, 2), "shared": Work(256, 16, 6, 1), "long": Work(32, 256, 2, 1)}


def prompt_length(tokenizer: PreTrainedTokenizerBase, prompt: list[Row]) -> int:
    return len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"])


def make_prompts(name: str, problems: list[Row], tokenizer: PreTrainedTokenizerBase) -> list[list[Row]]:
    """Returns a work's prompts. Where it fixes their length, questions are truncated and shorter ones are left out."""
    prompt_tokens = WORKS[name].prompt_tokens
    if prompt_tokens is None:
        return [[{"role": "user", "content": problem["question"]}] for problem in problems]

    encode = functools.partial(tokenizer.encode, add_special_tokens=False)
    if name == "shared":
        examples = "\n\n".join(f"{problem['question']}\n{problem['answer']}" for problem in problems[:EXAMPLES])
        system_ids = encode(f"Solve it as in these examples.\n\n{examples}")
        system = tokenizer.decode(system_ids[:SYSTEM_TOKENS])
        request = ""
    else:
        system = "Write."
        request = "Write a very long story: "

    def prompt(question: str) -> list[Row]:
        return [{"role": "system", "content": system}, {"role": "user", "content": question}]

    question_tokens = max(1, prompt_tokens - prompt_length(tokenizer, prompt("")))
    questions = []
    for problem in problems[EXAMPLES:]:
        token_ids = encode(request + problem["question"])
        if len(token_ids) >= question_tokens:
            questions.append(tokenizer.decode(token_ids[:question_tokens]))
    distinct_questions = dict.fromkeys(questions)
    return [prompt(question) for question in distinct_questions]


def measure(system: str, config: Config, arguments: argparse.Namespace, tokenizer: PreTrainedTokenizerBase) -> Row:
    work = WORKS[arguments.work]
    default_steps = work.peer_steps if system == PEER else work.steps
    window = range(FIRST_TIMED, FIRST_TIMED + (arguments.steps or default_steps))
    rows = trained_rows(config, window)
    mean_length = statistics.fmean(prompt_length(tokenizer, row["prompt"]) for row in rows)
    prompts = {"prompt_tokens": round(mean_length, 1)}
    if system == PEER:
        record = run_peer(config, rows, PEER_MICRO_BATCH, arguments.trl, warm_up=True)
        return rate(config, record, range(2, 2 + len(window)), pipelined=False) | prompts
    record = run_past(config, window[-1])
    return rate(config, record, window) | prompts | {"learner_s": learner_seconds(record, window)}


def measure_systems(settings: Row, arguments: argparse.Namespace, tokenizer: PreTrainedTokenizerBase) -> list[Row]:
    """Runs each system once, one after the other."""
    prompts = make_prompts(arguments.work, read_lines(arguments.data)[:PROMPTS], tokenizer)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        env = {"path": write_lines(Path(scratch, "prompts.jsonl"), [{"prompt": prompt} for prompt in prompts])}
        configs = {}
        for system in systems_of(arguments):
            folder = Path(scratch, system)
            run_settings = settings | steady_settings(folder, env, MAX_STALENESS)
            configs[system] = make_config(folder, system, run_settings, arguments.rlray)
        for system, config in configs.items():
            train = config.train.model_dump(include={"groups_per_step", "group_size", "max_staleness"})
            if system == PEER:
                train["max_staleness"] = 0  # GRPOTrainer is on-policy.
            labels = {"system": system, "seed": config.seed} | train
            rows.append(measure_and_print(labels, functools.partial(measure, system, config, arguments, tokenizer)))
    return rows if arguments.no_peer else with_speedups(rows)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="JSON lines with `question` and `answer`")
    parser.add_argument("--work", choices=WORKS, default="gsm8k")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--steps", type=int, help="timed steps of each system; by default 1 to 6, by the work")
    add_arguments(parser)
    arguments = parser.parse_args()
    use_device(arguments.device)
    tokenizer = AutoTokenizer.from_pretrained(model_folder(arguments.model))
    settings = {
        "model": arguments.model,
        "sampling": {"temperature": 1.0, "max_tokens": WORKS[arguments.work].new_tokens},
        "precision": {"dtype": arguments.dtype},
    }
    rows = []
    for seed in range(arguments.runs):
        rows += measure_systems(settings | {"seed": seed}, arguments, tokenizer)
    publish("throughput", rows, vars(arguments) | settings)


if __name__ == "__main__":
    main()
