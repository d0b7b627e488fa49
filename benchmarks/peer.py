"""The process in which TRL's GRPOTrainer runs. `benchmarks.systems` writes its job and reads its events."""

import functools
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset  # type: ignore[import-untyped]
from transformers import GenerationConfig, TrainerCallback, TrainerState
from trl import GRPOConfig, GRPOTrainer

from benchmarks import rewards

# TRL's quickest settings for the same work. One update for each generated batch needs no pass for old
# log-probs, and a beta of 0 no reference.
FAST_SETTINGS: dict[str, Any] = {
    "beta": 0.0,
    "num_iterations": 1,
    "gradient_checkpointing": False,
    "disable_dropout": True,
    "optim": "adamw_torch_fused",
    "pad_to_multiple_of": None,
    "save_strategy": "no",
    "logging_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}


class Timer(TrainerCallback):
    """Appends an event to the job's file at the start, after each step and after each evaluation, which it runs."""

    def __init__(self, trainer: GRPOTrainer, job: dict[str, Any]) -> None:
        self._trainer = trainer
        self._job = job

    def _log_event(self, kind: str, step: int, **metrics: float) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        with open(self._job["events"], "a") as file:
            file.write(json.dumps({"kind": kind, "step": step, "time": time.time(), **metrics}) + "\n")

    def on_train_begin(self, args: GRPOConfig, state: TrainerState, control: Any, **_: Any) -> None:
        self._log_event("ready", 0)
        self._evaluate_if_due(0)

    def on_step_begin(self, args: GRPOConfig, state: TrainerState, control: Any, **_: Any) -> None:
        if self._job["warm_up"] and not args.use_vllm:
            is_warm_up_step = state.global_step == 0
            self._trainer.generation_config.max_new_tokens = 2 if is_warm_up_step else args.max_completion_length

    def on_step_end(self, args: GRPOConfig, state: TrainerState, control: Any, **_: Any) -> None:
        self._log_event("train", state.global_step)
        self._evaluate_if_due(state.global_step)

    def _evaluate_if_due(self, step: int) -> None:
        trainer = self._trainer
        rows = self._job["held_out"]
        if not rows:
            return
        is_due = step % self._job["eval_every"] == 0 or step >= trainer.args.max_steps
        if not is_due:
            return
        model: Any = trainer.model
        tokenizer: Any = trainer.processing_class
        prompts = tokenizer.apply_chat_template(
            [row["prompt"] for row in rows], add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(model.device)
        greedy = GenerationConfig(
            do_sample=False,
            repetition_penalty=1.0,
            use_cache=True,
            max_new_tokens=trainer.args.max_completion_length,
            eos_token_id=trainer.eos_token_ids,
            pad_token_id=tokenizer.pad_token_id,
        )
        model.eval()
        sequences = model.generate(**prompts, generation_config=greedy)
        model.train()

        prompt_length = prompts["input_ids"].shape[1]
        texts = tokenizer.batch_decode(sequences[:, prompt_length:], skip_special_tokens=True)
        replies = [[{"content": text}] for text in texts]
        columns = {}
        for name in rows[0]:
            columns[name] = [row[name] for row in rows]
        scores = trainer.reward_funcs[0](completions=replies, **columns)
        self._log_event("eval", step, reward=sum(scores) / len(scores))


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text())
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    function = getattr(rewards, job["reward"])
    reward = functools.partial(function, **job["reward_options"])
    functools.update_wrapper(reward, function)  # TRL reads the function's name.

    settings = dict(FAST_SETTINGS)
    if not job["settings"].get("use_vllm"):
        settings["generation_kwargs"] = {"use_cache": True}
    settings |= job["settings"]
    config = GRPOConfig(**settings, use_cpu=not torch.cuda.is_available())
    trainer = GRPOTrainer(job["model"], reward, config, Dataset.from_list(job["rows"]))
    trainer.add_callback(Timer(trainer, job))
    trainer.train()


if __name__ == "__main__":
    main()
