"""A run in an S3 or GCS bucket, through pyarrow's file systems. Writing a file is atomic; a folder is not."""

import contextlib
import functools
import json
import os
import shutil
import tempfile
import threading
import time
import uuid
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import psutil
from pyarrow import fs

from rlray.errors import UserError
from rlray.store.location import LockedError

# A lock is free once its holder has not renewed it for this long.
LEASE_SECONDS = 20
_CHUNK_BYTES = 2**25


@functools.cache
def _file_system(scheme: str, bucket: str) -> Any:
    """Returns pyarrow's file system for a bucket.

    By default both SDKs ask the cloud's metadata address for credentials. Here they do so only if the user allows it.
    """
    if scheme == "gs":
        default = Path(os.environ.get("CLOUDSDK_CONFIG", Path.home() / ".config/gcloud"))
        named = os.environ.keys() & {"GOOGLE_APPLICATION_CREDENTIALS", "GCE_METADATA_ROOT"}
        if not named and not (default / "application_default_credentials.json").is_file():
            raise UserError(
                f"gs://{bucket} needs credentials. Set GOOGLE_APPLICATION_CREDENTIALS, or, to use the machine's "
                "service account, GCE_METADATA_ROOT=metadata.google.internal"
            )
        return fs.GcsFileSystem(retry_time_limit=timedelta(seconds=60))
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if not region:
        region = "us-east-1" if endpoint else fs.resolve_s3_region(bucket)
    return fs.S3FileSystem(
        endpoint_override=endpoint,
        region=region,
        connect_timeout=10,
        request_timeout=60,
        allow_delayed_open=True,  # A small file then takes one request.
    )


def _scratch_prefix() -> str:
    """Returns the prefix of this process's temporary folders.

    It also removes the folders that killed processes left behind, since each can be as large as a model.
    """
    # A process id means something only within its namespace, and containers may share the folder.
    namespace = os.stat("/proc/self/ns/pid").st_ino if os.path.exists("/proc/self/ns/pid") else 0
    stem = f"rlray-copy-{os.getuid()}-{namespace}-"
    for folder in Path(tempfile.gettempdir()).glob(f"{stem}[0-9]*-*"):
        pid = int(folder.name.removeprefix(stem).partition("-")[0])
        if not psutil.pid_exists(pid):
            shutil.rmtree(folder, ignore_errors=True)
    return f"{stem}{os.getpid()}-"


@dataclass(frozen=True)
class Remote:
    """The `Location` of a file or a folder in a bucket."""

    uri: str
    atomic_folders = False
    poll_seconds = 2.0  # GCS takes one write a second to a file.

    def __truediv__(self, name: str) -> "Remote":
        return Remote(f"{self.uri}/{name}")

    def __str__(self) -> str:
        return self.uri

    @property
    def _key(self) -> str:
        return self.uri.partition("://")[2]

    @property
    def _fs(self) -> Any:
        scheme = self.uri.partition("://")[0]
        bucket = self._key.partition("/")[0]
        return _file_system(scheme, bucket)

    def read(self) -> bytes | None:
        try:
            with self.open() as file:
                return bytes(file.read())
        except FileNotFoundError:
            return None

    def open(self) -> BufferedIOBase:
        file: BufferedIOBase = self._fs.open_input_file(self._key)  # Each read is a request for that range.
        return file

    def write(self, data: bytes, durable: bool = True) -> None:
        with self._fs.open_output_stream(self._key, compression=None) as file:
            file.write(data)

    def append(self, data: bytes) -> None:
        self.write((self.read() or b"") + data)

    def names(self) -> list[str]:
        return sorted(entry.base_name for entry in self._list(recursive=False))

    def fetch(self, owner: object) -> Path:
        folder = Path(tempfile.mkdtemp(prefix=_scratch_prefix()))
        weakref.finalize(owner, shutil.rmtree, folder, ignore_errors=True)
        for name in self._file_names():
            self._download(name, folder)
        return folder

    @contextlib.contextmanager
    def receiving(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix=_scratch_prefix()) as name:
            folder = Path(name)
            yield folder
            files = [path for path in folder.rglob("*") if path.is_file()]
            for file in files:
                target = f"{self._key}/{file.relative_to(folder)}"
                fs.copy_files(str(file), target, fs.LocalFileSystem(), self._fs, chunk_size=_CHUNK_BYTES)

    @contextlib.contextmanager
    def draft(self) -> Iterator["Remote"]:
        self.remove()
        yield self

    def move(self, target: "Remote") -> None:
        target.remove()
        # S3 refuses to copy a file of over 5 GB by itself, so the files pass through this machine, one at a time.
        for name in self._file_names():
            with target.receiving() as folder:
                self._download(name, folder)
        self.remove()

    def remove(self) -> None:
        kind = self._fs.get_file_info(self._key).type
        if kind == fs.FileType.Directory:
            self._fs.delete_dir(self._key)
        elif kind == fs.FileType.File:
            self._fs.delete_file(self._key)

    def lock(self) -> contextlib.AbstractContextManager[None]:
        return _Lease(self).held()

    def is_locked(self) -> bool:
        return _is_fresh(_Lease(self).read())

    def _list(self, recursive: bool) -> list[Any]:
        return list(self._fs.get_file_info(fs.FileSelector(self._key, allow_not_found=True, recursive=recursive)))

    def _file_names(self) -> list[str]:
        """Lists the folder's files at any depth. A key that would lead out of a local folder is left out."""
        names = [os.path.relpath(entry.path, self._key) for entry in self._list(recursive=True) if entry.is_file]
        return [name for name in names if ".." not in Path(name).parts]

    def _download(self, name: str, folder: Path) -> None:
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        fs.copy_files(f"{self._key}/{name}", str(target), self._fs, fs.LocalFileSystem(), chunk_size=_CHUNK_BYTES)


class _Lease:
    """A lock in a bucket, which has none of its own: a file that its holder keeps rewriting."""

    def __init__(self, file: Remote) -> None:
        self._file = file
        self._holder = uuid.uuid4().hex
        self._released = threading.Event()

    def read(self) -> dict[str, Any] | None:
        """Returns the current lease, with its "holder" and its "time", if there is one."""
        data = self._file.read()
        return dict(json.loads(data)) if data else None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self._wait_until_free()
        self._renew()
        # Of two processes that found the lease free together, the later writer wins.
        time.sleep(self._file.poll_seconds / 2)
        if not self._is_ours():
            raise LockedError
        renewer = threading.Thread(target=self._keep_renewing, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            self._released.set()
            renewer.join()
            with contextlib.suppress(OSError):
                if self._is_ours():
                    self._file.remove()

    def _wait_until_free(self) -> None:
        """Waits out the lease of a holder that was killed just now. Raises LockedError if the holder is alive."""
        previous = self.read()
        while _is_fresh(previous):
            time.sleep(self._file.poll_seconds / 2)
            current = self.read()
            if current and current != previous:
                raise LockedError
            previous = current

    def _renew(self) -> None:
        lease = json.dumps({"holder": self._holder, "time": time.time()})
        # The file keeps one length, because a reader asks for the size and the content in two requests.
        self._file.write(lease.ljust(99).encode())

    def _is_ours(self) -> bool:
        lease = self.read()
        return lease is not None and lease.get("holder") == self._holder

    def _keep_renewing(self) -> None:
        while not self._released.wait(self._file.poll_seconds):
            with contextlib.suppress(OSError):  # An outage is for the learner to report.
                if not self._is_ours():  # This process was cut off for too long, and another took over.
                    return
                self._renew()


def _is_fresh(lease: dict[str, Any] | None) -> bool:
    return lease is not None and time.time() - lease["time"] < LEASE_SECONDS
