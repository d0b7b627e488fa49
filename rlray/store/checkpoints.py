"""Checkpoint folders. Each is complete or absent, carries a format version, and is verified before use."""

import json
import logging
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlray.errors import RunError, UserError
from rlray.store.disk import Disk
from rlray.store.location import Location
from rlray.store.transfers import read_files

logger = logging.getLogger(__name__)
# Format 2 stores the optimizer's moments in shards. Format 1 can still be read.
FORMAT_VERSION = 2
MANIFEST = "manifest.json"
# For each file's path within a checkpoint, its "bytes" and its "crc32".
Checksums = dict[str, dict[str, int]]


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def by_step(folder: Location) -> dict[int, Location]:
    """Returns the entries of a folder that are named for a step, in the order of their steps."""
    entries = {}
    for name in folder.names():
        match = re.fullmatch(r"step-(\d+)(\.parquet)?", name)
        if match:
            entries[int(match[1])] = folder / name
    return {step: entries[step] for step in sorted(entries)}


def add_files(folder: Location, fill: Callable[[Path], None]) -> Checksums:
    """Adds the files that `fill` writes to an unfinished checkpoint. Each rank calls this for its own files."""
    with folder.receiving() as local:
        fill(local)
        names = [str(path.relative_to(local)) for path in sorted(local.rglob("*")) if path.is_file()]
        return _checksums(Disk(local, scratch=local), names)


def _checksums(folder: Location, names: list[str]) -> Checksums:
    """Reads those of the files that exist, and returns their checksums."""
    checksums: Checksums = {}
    for name, part in read_files(folder, names):
        checksum = checksums.setdefault(name, {"bytes": 0, "crc32": 0})
        checksum["bytes"] += len(part)
        checksum["crc32"] = zlib.crc32(part, checksum["crc32"])
    return checksums


@dataclass(frozen=True)
class Checkpoint:
    step: int
    location: Location

    @property
    def evaluated(self) -> bool:
        """Whether an evaluation of the checkpoint's weights was begun."""
        manifest = self._manifest()
        return manifest is not None and bool(manifest["evaluated"])

    def damage(self, rank: int = 0, ranks: int = 1) -> str | None:
        """Reads the files and says what is wrong with them, or returns None if they are intact.

        Several ranks can divide the work: each then reads only its share of the files.
        """
        manifest = self._manifest()
        if manifest is None or manifest["step"] != self.step:
            return f"{MANIFEST} is missing or unreadable"
        files: Checksums = manifest["files"]
        # Taking turns from the largest file down gives each rank about equally many bytes.
        names = sorted(files, key=lambda name: -files[name].get("bytes", 0))
        own_names = names[rank::ranks]
        found = _checksums(self.location, own_names)
        for name in own_names:
            if name not in found:
                return f"{name} is missing"
            if found[name] != files[name]:
                return f"{name} does not match its checksum"
        return None

    def _manifest(self) -> dict[str, Any] | None:
        """Returns the manifest, or None if it is missing or unreadable."""
        try:
            manifest = json.loads((self.location / MANIFEST).read() or b"")
            is_newer = manifest["format_version"] > FORMAT_VERSION
        except (ValueError, KeyError, TypeError):
            return None
        if is_newer:
            raise UserError(f"{self.location} has format {manifest['format_version']}, which needs a newer rlray")
        return manifest if manifest.keys() >= {"step", "evaluated", "files"} else None


# Says what is wrong with a checkpoint, or returns None.
FindDamage = Callable[[Checkpoint], str | None]


class Checkpoints:
    """The `checkpoints/` folder of a run."""

    def __init__(self, run: Location) -> None:
        self._run = run
        self._folder = run / "checkpoints"

    def all(self) -> list[Checkpoint]:
        """Lists the checkpoints, oldest first. In a bucket, a folder without a manifest is an interrupted upload."""
        return [
            Checkpoint(step, folder)
            for step, folder in by_step(self._folder).items()
            if folder.atomic_folders or (folder / MANIFEST).read() is not None
        ]

    def steps(self) -> list[int]:
        return [checkpoint.step for checkpoint in self.all()]

    def write(self, step: int, evaluated: bool, fill: Callable[[Location], Checksums]) -> None:
        """Writes a checkpoint. `fill` adds its files, and the manifest with their checksums comes last."""
        with (self._folder / step_name(step)).draft() as folder:
            files = fill(folder)
            manifest = {"format_version": FORMAT_VERSION, "step": step, "evaluated": evaluated, "files": files}
            (folder / MANIFEST).write(json.dumps(manifest, indent=1).encode())

    def remove(self, step: int) -> None:
        folder = self._folder / step_name(step)
        if not folder.atomic_folders:
            # Without its manifest, a half-removed folder does not count as a checkpoint.
            (folder / MANIFEST).remove()
        folder.remove()

    def remove_incomplete(self) -> None:
        """Removes what is left of interrupted uploads and removals."""
        for step in by_step(self._folder).keys() - set(self.steps()):
            self.remove(step)

    def of(self, step: int | None) -> Checkpoint:
        """Returns the checkpoint of `step`, or the newest for None, without verifying it."""
        known = {checkpoint.step: checkpoint for checkpoint in self.all()}
        if not known:
            raise UserError(f"{self._run} has no checkpoint")
        if step is None:
            return known[max(known)]
        if step not in known:
            raise UserError(f"{self._run} has no checkpoint of step {step}, only of {', '.join(map(str, known))}")
        return known[step]

    def intact(self, step: int | None, find_damage: FindDamage = Checkpoint.damage) -> Checkpoint:
        """Returns the checkpoint of `step`, or the newest for None. A damaged one is an error."""
        checkpoint = self.of(step)
        damage = find_damage(checkpoint)
        if damage:
            raise UserError(f"{checkpoint.location} is damaged: {damage}")
        return checkpoint

    def newest_intact(self, find_damage: FindDamage = Checkpoint.damage) -> Checkpoint | None:
        """Returns the checkpoint to resume from, if there is one. Damaged ones after it are moved to `damaged/`."""
        damaged: list[tuple[Checkpoint, str]] = []
        for checkpoint in reversed(self.all()):
            damage = find_damage(checkpoint)
            if damage:
                damaged.append((checkpoint, damage))
                continue
            for later, damage in damaged:
                logger.warning("Checkpoint %d is damaged (%s). Going back to %d.", later.step, damage, checkpoint.step)
                later.location.move(self._run / "damaged" / step_name(later.step))
            return checkpoint
        if damaged:
            newest, damage = damaged[0]
            raise RunError(
                f"{newest.location} is damaged ({damage}), and no earlier checkpoint is intact. "
                f"To train from the start, move {self._folder} away."
            )
        return None
