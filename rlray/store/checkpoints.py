"""Checkpoint folders: whole or absent, verified before use, and stamped with a format version."""

import json
import logging
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rlray.errors import RunError, UserError
from rlray.store.location import Location

logger = logging.getLogger(__name__)
FORMAT_VERSION = 1
MANIFEST = "manifest.json"
Checksums = dict[str, dict[str, int]]


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def by_step(folder: Location) -> dict[int, Location]:
    """The entries of a folder that are named for a step, in order."""
    matches = (re.fullmatch(r"step-(\d+)(\.parquet)?", name) for name in folder.names())
    return {step: folder / name for step, name in sorted((int(match[1]), match[0]) for match in matches if match)}


def add_files(folder: Location, fill: Callable[[Path], None]) -> Checksums:
    """Adds what `fill` writes to a checkpoint in the making. Each rank of the learner does so for its own part."""
    with folder.receiving() as local:
        fill(local)
        return {str(path.relative_to(local)): _checksum(path) for path in sorted(local.rglob("*")) if path.is_file()}


def _checksum(path: Path) -> dict[str, int]:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            crc = zlib.crc32(block, crc)
    return {"bytes": path.stat().st_size, "crc32": crc}


@dataclass(frozen=True)
class Checkpoint:
    step: int
    location: Location

    @cached_property
    def path(self) -> Path:
        """Its files on this machine, for as long as this object lives."""
        return self.location.fetch(self)

    def _manifest(self) -> dict[str, Any] | None:
        try:
            manifest = json.loads((self.location / MANIFEST).read() or b"")
            newer = manifest["format_version"] > FORMAT_VERSION
        except (ValueError, KeyError, TypeError):
            return None
        if newer:
            raise UserError(f"{self.location} has format {manifest['format_version']}, which needs a newer rlray")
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
    def __init__(self, run: Location) -> None:
        self._run, self._folder = run, run / "checkpoints"

    def all(self) -> list[Checkpoint]:
        """Oldest first. In a bucket, a folder without its manifest is an upload that was cut short."""
        found = by_step(self._folder).items()
        return [Checkpoint(step, at) for step, at in found if at.whole_folders or (at / MANIFEST).read() is not None]

    def steps(self) -> list[int]:
        return [checkpoint.step for checkpoint in self.all()]

    def write(self, step: int, evaluated: bool, fill: Callable[[Location], Checksums]) -> None:
        with (self._folder / step_name(step)).draft() as folder:
            manifest = {"format_version": FORMAT_VERSION, "step": step, "evaluated": evaluated, "files": fill(folder)}
            (folder / MANIFEST).write(json.dumps(manifest, indent=1).encode())

    def remove(self, step: int) -> None:
        folder = self._folder / step_name(step)
        if not folder.whole_folders:
            (folder / MANIFEST).remove()
        folder.remove()

    def sweep(self) -> None:
        """Removes what is left of interrupted uploads and removals."""
        for step in by_step(self._folder).keys() - set(self.steps()):
            self.remove(step)

    def of(self, step: int | None) -> Checkpoint:
        """The checkpoint of `step`, or the newest."""
        known = {checkpoint.step: checkpoint for checkpoint in self.all()}
        if not known:
            raise UserError(f"{self._run} has no checkpoint")
        checkpoint = known.get(max(known) if step is None else step)
        if checkpoint is None:
            raise UserError(f"{self._run} has no checkpoint of step {step}, only of {', '.join(map(str, known))}")
        return checkpoint

    def whole(self, step: int | None) -> Checkpoint:
        """The same, verified."""
        if damage := (checkpoint := self.of(step)).damage():
            raise UserError(f"{checkpoint.location} is damaged: {damage}")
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
                bad.location.move(self._run / "damaged" / step_name(bad.step))
            return checkpoint
        if damaged:
            raise RunError(
                f"{damaged[0][0].location} is damaged ({damaged[0][1]}), and no earlier checkpoint is whole. "
                f"To train from the start, remove {self._folder}."
            )
        return None
