"""Checkpoint folders: whole or absent, verified before use, and stamped with a format version."""

import json
import logging
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlray.config import Config
from rlray.errors import RunError, UserError
from rlray.store.files import discard, staged

logger = logging.getLogger(__name__)
FORMAT_VERSION = 1
MANIFEST = "manifest.json"


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def by_step(folder: Path) -> dict[int, Path]:
    """The entries of a folder that are named for a step, in order."""
    matches = ((re.fullmatch(r"step-(\d+)(\.parquet)?", path.name), path) for path in folder.glob("step-*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def _checksum(path: Path) -> dict[str, int]:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            crc = zlib.crc32(block, crc)
    return {"bytes": path.stat().st_size, "crc32": crc}


@dataclass(frozen=True)
class Checkpoint:
    step: int
    path: Path

    def _manifest(self) -> dict[str, Any] | None:
        try:
            manifest = json.loads((self.path / MANIFEST).read_bytes())
            newer = manifest["format_version"] > FORMAT_VERSION
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None
        if newer:
            raise UserError(f"{self.path} has format {manifest['format_version']}, which needs a newer rlray")
        return manifest if manifest.keys() >= {"step", "evaluated", "files"} else None

    @property
    def evaluated(self) -> bool:
        """Whether an evaluation of this version was begun."""
        return bool((self._manifest() or {}).get("evaluated"))

    def damage(self) -> str | None:
        """What is wrong with the files, if anything. Reads them all."""
        manifest = self._manifest()
        if manifest is None or manifest["step"] != self.step:
            return f"{MANIFEST} is missing or unreadable"
        for name, expected in manifest["files"].items():
            if not (self.path / name).is_file():
                return f"{name} is missing"
            if _checksum(self.path / name) != expected:
                return f"{name} does not match its checksum"
        return None


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self._run, self._folder, self._scratch = run, run / "checkpoints", run / ".tmp"

    def path(self, step: int) -> Path:
        return self._folder / step_name(step)

    def all(self) -> list[Checkpoint]:
        """Oldest first."""
        return [Checkpoint(step, path) for step, path in by_step(self._folder).items()]

    def write(self, step: int, evaluated: bool, fill: Callable[[Path], None]) -> None:
        with staged(self.path(step), self._scratch) as folder:
            folder.mkdir()
            fill(folder)
            files = {str(p.relative_to(folder)): _checksum(p) for p in sorted(folder.rglob("*")) if p.is_file()}
            manifest = {"format_version": FORMAT_VERSION, "step": step, "evaluated": evaluated, "files": files}
            (folder / MANIFEST).write_text(json.dumps(manifest, indent=1))

    def remove(self, step: int) -> None:
        discard(self.path(step), self._scratch)

    def whole(self, step: int | None) -> Checkpoint:
        """The checkpoint of `step`, or the newest, verified."""
        known = {checkpoint.step: checkpoint for checkpoint in self.all()}
        if not known:
            raise UserError(f"{self._run} has no checkpoint")
        checkpoint = known.get(max(known) if step is None else step)
        if checkpoint is None:
            raise UserError(f"{self._run} has no checkpoint of step {step}, only of {', '.join(map(str, known))}")
        if damage := checkpoint.damage():
            raise UserError(f"{checkpoint.path} is damaged: {damage}")
        return checkpoint

    def newest_whole(self) -> Checkpoint | None:
        """The checkpoint to resume from. Damaged ones after it are moved aside, not deleted."""
        damaged: list[tuple[Checkpoint, str]] = []
        for checkpoint in reversed(self.all()):
            if damage := checkpoint.damage():
                damaged.append((checkpoint, damage))
                continue
            for bad, damage in damaged:
                logger.warning("Checkpoint %d is damaged (%s). Going back to %d.", bad.step, damage, checkpoint.step)
                with staged(self._run / "damaged" / bad.path.name, self._scratch) as aside:
                    bad.path.rename(aside)
            return checkpoint
        if damaged:
            raise RunError(
                f"{damaged[0][0].path} is damaged ({damaged[0][1]}), and no earlier checkpoint is whole. "
                f"To train from the start, remove {self._folder}."
            )
        return None


def branch_point(config: Config) -> Checkpoint:
    run, _, step = str(config.init_from).rpartition("@")
    return Checkpoints(Path(run)).whole(int(step))
