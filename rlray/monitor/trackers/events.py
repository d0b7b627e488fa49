"""Writes TensorBoard's event files, in the run's folder or bucket."""

import io
import re
import time

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from rlray.monitor.trackers import TENSORBOARD_FOLDER, Row, scalars
from rlray.store.run_folder import RunFolder

_FILE_NAME = re.compile(r"events\.out\.tfevents\.([0-9]+)\.rlray")


class EventFiles:
    """The newest file holds the entire run. Rows that cannot simply be appended to it start a new one."""

    def __init__(self, folder: RunFolder) -> None:
        self.location = folder.root / TENSORBOARD_FOLDER
        self.notice = f"TensorBoard: tensorboard --logdir {self.location}"
        self._file_name = ""
        self._written: dict[str, list[Row]] = {}
        """The rows in the newest file, by their kind."""

    def copy(self, rows: list[Row]) -> None:
        # TensorBoard takes a step back in a curve for a restart, and an evaluation may end before an earlier one.
        ordered = sorted(rows, key=lambda row: row["step"])
        curves = {}
        for kind in ("train", "eval"):
            curves[kind] = [row for row in ordered if row["kind"] == kind]
        step_times = {row["step"]: row["started"] for row in curves["train"]}
        first_time = min(step_times.values(), default=time.time())

        appending = self._can_append(curves)
        events = []
        for kind, curve in curves.items():
            already_written = len(self._written[kind]) if appending else 0
            for row in curve[already_written:]:
                events.append(_event(row, step_times.get(row["step"], first_time)))
        if not appending:
            self._start_file(events, first_time)
        elif events:
            (self.location / self._file_name).append(_records(events))
        self._written = curves

    def finish(self, failed: bool) -> None:
        """Does nothing, since each copy leaves the files complete."""

    def _can_append(self, curves: dict[str, list[Row]]) -> bool:
        """Whether each curve begins with the rows that the newest file has."""
        if not self._file_name:
            return False
        return all(curves[kind][: len(written)] == written for kind, written in self._written.items())

    def _start_file(self, events: list[Event], began: float) -> None:
        older_files = {}
        for name in self.location.names():
            match = _FILE_NAME.fullmatch(name)
            if match:
                older_files[int(match[1])] = self.location / name
        self._file_name = f"events.out.tfevents.{max(older_files, default=0) + 1:06d}.rlray"
        header = Event(wall_time=began, file_version="brain.Event:2")
        # START makes a running TensorBoard forget what it has read.
        restart = Event(wall_time=began, step=0, session_log=SessionLog(status=SessionLog.START))
        (self.location / self._file_name).write(_records([header, restart, *events]))
        # Older files are emptied and not removed: TensorBoard's Python reader never gets past a file that is gone.
        for file in older_files.values():
            if file.read():
                file.write(b"")


def _event(row: Row, wall_time: float) -> Event:
    values = [Summary.Value(tag=name, simple_value=value) for name, value in scalars(row).items()]
    return Event(step=row["step"], wall_time=wall_time, summary=Summary(value=values))


def _records(events: list[Event]) -> bytes:
    buffer = io.BytesIO()
    writer = RecordWriter(buffer)
    for event in events:
        writer.write(event.SerializeToString())
    return buffer.getvalue()
