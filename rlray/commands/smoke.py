"""`rlray check --smoke`: runs two steps at full length on the run's own cluster and storage, to see what they need."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from rlray.cluster.job_context import with_lasting_paths
from rlray.cluster.launch import launch
from rlray.config import Config, check_trainable
from rlray.monitor.progress import Progress
from rlray.store.run_folder import SMOKE, RunFolder

STEPS = 2


def smoke_config(config: Config) -> Config:
    """The config of the smoke run, which has a folder of its own inside the run's."""
    data = config.to_dict()
    data |= {"output": f"{config.output}/{SMOKE}", "init_from": None, "checkpoint": {}}
    # Without staleness the log-prob gap comes from the arithmetic alone, and each step waits for a weight update.
    data["train"] |= {"steps": STEPS, "max_staleness": 0}
    # Every reply is cut off at its length limit and most groups are flat, and all of them have to be trained.
    data["loss"] |= {"replace_flat": False, "mask_truncated": False}
    data["sampling"]["stop"] = None
    data["eval"]["tasks"] = 0
    return Config.model_validate(data)


def smoke(config: Config) -> Iterator[str]:
    """Runs the two steps, and yields the lines of the report. What the run's own folder holds is left as it is.

    It takes the run's first prompts, so a longer one may need more memory than it reports.
    """
    config = with_lasting_paths(config)
    check_trainable(config)
    run = RunFolder(config.output)
    run.create()
    config = smoke_config(run.continued(config))
    folder = RunFolder(config.output)
    rows: list[dict[str, Any]] = []
    (run.root / SMOKE).remove()
    with contextlib.ExitStack() as stack:
        stack.enter_context(folder.driving(config))
        stack.enter_context(Progress(0, sys.stderr))
        supervisor = stack.enter_context(launch(config, folder, "smoke", rows.append))
        while supervisor.outcome is None:
            supervisor.tick()
        memory = {member.name: supervisor.peak_memory(member.name) for member in supervisor.members if member.health}
        updates = [member.state.update_seconds for member in supervisor.members if member.state.update_seconds]
    (run.root / SMOKE).remove()  # After a failure it stays, with its logs.
    yield from _report_lines(config, rows, max(updates, default=0), memory)


def _report_lines(
    config: Config, rows: list[dict[str, Any]], update_seconds: float, memory: dict[str, dict[str, int]]
) -> Iterator[str]:
    """`rows` has the steps' metrics, `update_seconds` is the slowest generator's, and `memory` is by actor."""
    last = rows[-1]
    if config.imitates:
        yield f"{STEPS} steps ran. The last took {last['train_seconds']:.2f} s for {last['computed_tokens']} tokens"
        yield from _memory_lines(memory)
        return
    yield f"{STEPS} steps ran, of {last['sampled_tokens']} sampled tokens, in replies of {config.sampling.max_tokens}"
    yield f"Log-prob gap: {max(row['logprob_gap'] for row in rows):.1e}"
    yield f"Step {STEPS}: {last['wait_seconds']:.2f} s for its batch, and {last['train_seconds']:.2f} s of training"
    yield (
        f"Weight update: {last['publish_seconds']:.2f} s on the learner, and up to {update_seconds:.2f} s on a "
        f"generator ({last['weight_transport']}, {last['weight_bytes'] / 2**20:.1f} MiB)"
    )
    yield from _memory_lines(memory)


def _memory_lines(memory: dict[str, dict[str, int]]) -> Iterator[str]:
    yield "Peak memory:"
    for name, peaks in memory.items():
        yield f"  {name:<14}{_describe_memory(peaks)}"


def _describe_memory(peaks: dict[str, int]) -> str:
    if not peaks:
        return "did not answer"
    text = f"host {peaks['host'] / 2**30:.2f} GiB"
    if "gpu" in peaks:
        text += f", GPU {peaks['gpu'] / 2**30:.1f} of {peaks['gpu_total'] / 2**30:.1f} GiB"
    return text
