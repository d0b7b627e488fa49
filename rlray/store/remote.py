"""A run in an S3 or GCS bucket, through pyarrow's file systems. Writing a file is atomic; a folder is not."""

import contextlib
import errno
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
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import pyarrow as pa
from pyarrow import fs

from rlray.errors import UserError
from rlray.store.location import LockedError, OpenFile
from rlray.store.transfers import CONNECTIONS, read_files
from rlray.watchdog import note_progress

# A lock is free once its holder has not renewed it for this long.
LEASE_SECONDS = 20
# The AWS SDK's default strategy waits 50 ms before its second retry, and twice as long before each further one. So the
# last of these comes after 102 s. Its standard strategy would not do: all requests of a process share 100 retries.
S3_RETRIES = 12
GCS_RETRY_SECONDS = 120
# Arrow uploads a file's parts of 10 MiB in parallel, and holds all that it is given until they are sent.
_UPLOAD_BLOCK_BYTES = 8 * 10 * 2**20
_UPLOADED_FILES = 4


@functools.cache
def _file_system(scheme: str, bucket: str, patient: bool) -> Any:
    """Returns pyarrow's file system for a bucket. A `patient` one retries each request until an outage is over.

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
        return fs.GcsFileSystem(retry_time_limit=timedelta(seconds=GCS_RETRY_SECONDS if patient else 2))
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if not region:
        region = "us-east-1" if endpoint else fs.resolve_s3_region(bucket)
    pa.set_io_thread_count(max(pa.io_thread_count(), CONNECTIONS))  # These threads upload the parts.
    return fs.S3FileSystem(
        endpoint_override=endpoint,
        region=region,
        connect_timeout=10,
        request_timeout=60,
        allow_delayed_open=True,  # A small file then takes one request.
        retry_strategy=fs.AwsDefaultS3RetryStrategy(S3_RETRIES if patient else 2),
    )


@functools.cache
def _check_reachable(scheme: str, bucket: str) -> None:
    """Only success is cached, so once a bucket has answered, a lost connection counts as an outage."""
    try:
        _file_system(scheme, bucket, False).get_file_info(bucket)
    except OSError as error:
        # Arrow has one class for all errors. Any answer, also a refusal or a 503, shows that the address is right.
        if "NETWORK_CONNECTION" in str(error):
            raise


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
    patient: bool = True
    atomic_folders = False
    poll_seconds = 2.0  # GCS takes one write a second to a file.

    def __truediv__(self, name: str) -> "Remote":
        return Remote(f"{self.uri}/{name}", self.patient)

    def __str__(self) -> str:
        return self.uri

    @property
    def _key(self) -> str:
        return self.uri.partition("://")[2]

    @property
    def _bucket(self) -> tuple[str, str]:
        """The scheme, and the bucket's name."""
        return self.uri.partition("://")[0], self._key.partition("/")[0]

    @property
    def _fs(self) -> Any:
        return _file_system(*self._bucket, self.patient)

    @property
    def impatient(self) -> "Remote":
        return replace(self, patient=False)

    def check_reachable(self) -> None:
        _check_reachable(*self._bucket)

    def read(self) -> bytes | None:
        try:
            with self._fs.open_input_file(self._key) as file:
                return bytes(file.read())
        except FileNotFoundError:
            return None

    def open(self) -> contextlib.AbstractContextManager[OpenFile]:
        return contextlib.closing(self._fs.open_input_file(self._key))  # Each read is a request for that range.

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
        self._download(self._file_names(), folder)
        return folder

    @contextlib.contextmanager
    def receiving(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix=_scratch_prefix()) as name:
            folder = Path(name)
            yield folder
            files = [path for path in folder.rglob("*") if path.is_file()]
            files.sort(key=lambda file: -file.stat().st_size)  # So that no large one is left to go alone at the end.
            with ThreadPoolExecutor(_UPLOADED_FILES) as threads:
                list(threads.map(lambda file: (self / str(file.relative_to(folder)))._upload(file), files))

    @contextlib.contextmanager
    def draft(self) -> Iterator["Remote"]:
        self.remove()
        yield self

    def move(self, target: "Remote") -> None:
        target.remove()
        # S3 refuses to copy a file of over 5 GB by itself, so the files pass through this machine, one at a time.
        for name in self._file_names():
            with target.receiving() as folder:
                self._download([name], folder)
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

    def _download(self, names: list[str], folder: Path) -> None:
        for name, part in read_files(self, names):
            target = folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("ab") as file:
                file.write(part)
        for name in names:
            if not (folder / name).exists():
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self / name))

    def _upload(self, source: Path) -> None:
        with source.open("rb") as local, self._fs.open_output_stream(self._key, compression=None) as stream:
            while block := local.read(_UPLOAD_BLOCK_BYTES):
                stream.flush()  # Waits until the block before is sent.
                note_progress()
                stream.write(block)
        note_progress()


class _Lease:
    """A lock in a bucket, which has none of its own: a file that its holder keeps rewriting.

    The holder's time is compared with the reader's, so the machines' clocks should agree within a few seconds.
    """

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
        # A renewal that was waiting between retries would leave the lease to lapse after an outage has ended.
        self._file = self._file.impatient
        renewer = threading.Thread(target=self._keep_renewing, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            self._released.set()
            renewer.join()
            with contextlib.suppress(OSError):  # The lease then lapses.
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
