"""Writes a checkpoint out as a Hugging Face folder."""

import contextlib
import shutil
from pathlib import Path
from typing import Any

from rlray.config import LoraConfig
from rlray.errors import UserError
from rlray.store.disk import Disk
from rlray.store.run_folder import RunFolder


def export(run: RunFolder, step: int | None, target: Path, adapter: bool) -> int:
    """Writes a checkpoint's model, or only its adapter, and returns its step. The default is the newest step."""
    settings = run.edited_config()  # If the base model has moved, the user can write its new path there.
    lora = LoraConfig(**settings["lora"])
    if adapter and not lora.rank:
        raise UserError(f"--adapter: {run} was trained without LoRA")
    checkpoint = run.checkpoints.intact(step)
    saved = checkpoint.location / ("adapter" if lora.rank else "model")
    source = saved.fetch(owner=checkpoint)
    with _destination(target) as destination, destination.receiving() as folder:
        if lora.rank and not adapter:
            _write_merged(folder, source, settings, lora)
        else:
            shutil.copytree(source, folder, dirs_exist_ok=True)
    return checkpoint.step


def _destination(target: Path) -> contextlib.AbstractContextManager[Disk]:
    if target.exists():
        # An existing folder may be a link, a mount or the working folder, so it is filled and not replaced.
        return contextlib.nullcontext(Disk(target, scratch=target))
    return Disk(target, scratch=target.parent).draft()


def _write_merged(target: Path, adapter: Path, settings: dict[str, Any], lora: LoraConfig) -> None:
    from rlray.learner.model_writer import write_merged  # These bring in torch.
    from rlray.models.source import find_model
    from rlray.models.spec import ModelSpec

    base = ModelSpec.from_source(
        find_model(settings),
        trust_remote_code=settings["trust_remote_code"],
        chat_template=settings["chat"]["template"],
        lora=lora,
    )
    write_merged(target, adapter, base)
