"""Writes a checkpoint out as a Hugging Face folder."""

import contextlib
import shutil
from pathlib import Path
from typing import Any, Literal

from rlray.commands.runs import open_run
from rlray.config import LoraConfig
from rlray.config.paths import as_submitted
from rlray.errors import UserError
from rlray.store.disk import Disk
from rlray.store.metrics_file import best_step
from rlray.store.run_folder import RunFolder
from rlray.text import printable

# A checkpoint's step, the best evaluated one, or None for the newest.
Step = int | Literal["best"] | None


def export_run(run: str, target: Path, step: Step, adapter: bool, bf16: bool, trust_remote_code: bool) -> None:
    target = target.absolute()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} already holds something. Choose a new or empty folder.")
    if adapter and bf16:
        raise UserError("--dtype is for a full model, and does not go with --adapter")
    with open_run(run) as folder:
        chosen = _best_checkpoint(folder) if step == "best" else step
        exported_step = export(folder, chosen, target, adapter, bf16, trust_remote_code)
    print(printable(f"Wrote step {exported_step} to {target}"))


def _best_checkpoint(run: RunFolder) -> int:
    scores = run.metrics_file.evaluation_scores()
    kept = [step for step in run.checkpoints.steps() if step in scores]
    if not kept:
        raise UserError(f"--step best: no checkpoint of {run} has been evaluated")
    step = best_step(scores, kept)
    overall = best_step(scores, scores)
    if scores[overall] != scores[step]:
        reason = "is the model before training" if overall == 0 else "has no checkpoint"
        best = scores[overall].value
        chosen = scores[step].value
        print(f"Step {overall} scored {best:.3f}, but {reason}. Step {step} scored {chosen:.3f}.")
    return step


def export(
    run: RunFolder, step: int | None, target: Path, adapter: bool, bf16: bool = False, trust_remote_code: bool = False
) -> int:
    """Writes a checkpoint's model, or only its adapter, and returns its step. The default is the newest step."""
    settings = as_submitted(run.edited_config())  # If the base model has moved, the user can write its new path there.
    lora = LoraConfig(**settings["lora"])
    if adapter and not lora.rank:
        raise UserError(f"--adapter: {run} was trained without LoRA")
    checkpoint = run.checkpoints.intact(step)
    saved = checkpoint.location / ("adapter" if lora.rank else "model")
    source = saved.fetch(owner=checkpoint)
    with _destination(target) as destination, destination.receiving() as folder:
        if lora.rank and not adapter:
            _write_merged(folder, source, settings, lora, trust_remote_code)
        else:
            shutil.copytree(source, folder, dirs_exist_ok=True)
        if bf16:
            from rlray.learner.rounding import round_folder_to_bf16  # It brings in torch.

            round_folder_to_bf16(folder)
    return checkpoint.step


def _destination(target: Path) -> contextlib.AbstractContextManager[Disk]:
    if target.exists():
        # An existing folder may be a link, a mount or the working folder, so it is filled and not replaced.
        return contextlib.nullcontext(Disk(target, scratch=target))
    return Disk(target, scratch=target.parent).draft()


def _write_merged(
    target: Path, adapter: Path, settings: dict[str, Any], lora: LoraConfig, trust_remote_code: bool
) -> None:
    from rlray.learner.model_writer import write_merged  # These bring in torch.
    from rlray.models.source import find_model
    from rlray.models.spec import ModelSpec

    # Anyone may have written the run's folder, so its own `trust_remote_code` grants nothing.
    try:
        base = ModelSpec.from_source(
            find_model(settings | {"trust_remote_code": trust_remote_code}),
            trust_remote_code=trust_remote_code,
            chat_template=settings["chat"]["template"],
            lora=lora,
        )
        write_merged(target, adapter, base)
    except UserError as error:
        if trust_remote_code or "trust_remote_code" not in str(error):
            raise
        raise UserError(
            f"Merging needs the code of {settings['model']}. If you trust it, add --trust-remote-code."
        ) from None
