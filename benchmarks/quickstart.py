"""Runs the quickstart, and measures its time, its memory and its gain.

    python -m benchmarks.quickstart [--engines auto vllm] [--seeds 0 1 2] [--keep FOLDER]

The saved model is then evaluated again with nothing but `transformers.generate`, beside the untrained one.
"""

import asyncio
import contextlib
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common import make_parser, running
from rlray import Config
from rlray.commands.export import export
from rlray.config import OpenEnvConfig, load_config
from rlray.envs.openenv.client import SessionPool
from rlray.envs.openenv.server import Server
from rlray.models.hub import model_folder
from rlray.store.run_folder import RunFolder
from rlray.tasks.seeds import SeededTasks


def run(engine: str, seed: int, output: Path) -> dict[str, float]:
    command = ["make", "quickstart", f"ENGINE={engine}", f"ARGS=seed={seed} output={output}"]
    with running(command, output.with_suffix(".log")) as child:
        child.watch()
    folder = RunFolder(output)
    rewards = [row["reward"] for row in folder.metrics() if row["kind"] == "eval"]
    return {
        "seconds": round(time.time() - child.began),
        "peak_gib": child.peak_gib,
        "restarts": folder.status.read()["restarts"],
        "before": round(rewards[0], 3),
        "after": round(rewards[-1], 3),
    }


async def plain_reward(folder: Path, config: Config, url: str, dtype: torch.dtype = torch.float32) -> float:
    """Returns the mean held-out reward of the model in `folder`, decoded greedily by Transformers alone."""
    assert isinstance(config.env, OpenEnvConfig)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    pool = SessionPool(OpenEnvConfig(url=url))
    totals = []
    for task in SeededTasks(0).held_out(config.eval.tasks):
        messages = [{"role": "system", "content": config.env.system_prompt}]
        total = 0.0
        async with pool.session({"seed": task.seed}) as (session, observation):
            while not observation.done:
                messages.append({"role": "user", "content": observation.fields["text"]})
                prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
                ids = model.generate(**prompt, max_new_tokens=config.sampling.max_tokens, do_sample=False)
                reply = tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
                messages.append({"role": "assistant", "content": reply})
                observation = await session.call("step", {"text": reply})
                total += observation.reward or 0.0
        totals.append(total)
    return round(statistics.fmean(totals), 3)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--engines", nargs="+", default=["auto", "vllm"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--keep", type=Path, help="an absolute folder for the runs, which are otherwise removed")
    arguments = parser.parse_args()
    config = load_config("quickstart")
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        server = Server("sums", Path(scratch, "server.log"))
        stack.callback(server.close)
        server.wait_until_up()
        baseline = asyncio.run(plain_reward(model_folder(config.model), config, server.url))
        for engine in arguments.engines:
            for seed in arguments.seeds:
                output = Path(arguments.keep or scratch, f"{engine}-{seed}")
                result = run(engine, seed, output)
                after = asyncio.run(plain_reward(output / "model", config, server.url))
                plain = {"plain_before": baseline, "plain_after": after}
                rounded = output.with_suffix(".bf16")
                export(RunFolder(output), None, rounded, adapter=False, bf16=True)
                for name, folder in (("cast_to_bf16", output / "model"), ("exported_in_bf16", rounded)):
                    plain[name] = asyncio.run(plain_reward(folder, config, server.url, torch.bfloat16))
                print(json.dumps({"engine": engine, "seed": seed} | result | plain), flush=True)


if __name__ == "__main__":
    main()
