"""Writes that are whole or absent, whenever the process or the machine stops."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from rlray.errors import RunError


@contextlib.contextmanager
def reporting_full_disk(target: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # safetensors, tokenizers, Arrow and shutil each wrap the error in their own way, but all keep its text.
        if not any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
            raise
        raise RunError(
            f"The disk is full: cannot write {target}. Earlier checkpoints are whole. Free some space and run again."
        ) from None


@contextlib.contextmanager
def staged(target: Path, scratch: Path, durable: bool = True) -> Iterator[Path]:
    """A path in `scratch` for a file or a folder, which takes the place of `target` if the block ends well."""
    path = scratch / f".{target.name}.{uuid.uuid4().hex[:8]}"
    try:
        with reporting_full_disk(target):
            scratch.mkdir(parents=True, exist_ok=True)
            target.parent.mkdir(parents=True, exist_ok=True)
            yield path
            for part in [*path.rglob("*"), path] if durable else []:
                sync(part)
            if target.is_dir() and any(target.iterdir()):
                discard(target, scratch)
            path.replace(target)
            if durable:
                sync(target.parent)
    finally:
        if path.is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)


def write_text(target: Path, text: str, durable: bool = True) -> None:
    with staged(target, target.parent / ".tmp", durable) as path:
        path.write_text(text)


def discard(folder: Path, scratch: Path) -> None:
    """Removes a folder without ever leaving half of it under its name."""
    scratch.mkdir(exist_ok=True)
    shutil.rmtree(folder.rename(scratch / f".{folder.name}.{uuid.uuid4().hex[:8]}"))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
