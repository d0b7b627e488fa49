"""A tracker's worker process. At each request it copies `metrics.jsonl` to TensorBoard or to W&B."""

import contextlib
from typing import Any, Protocol

from rlray.config import run_location
from rlray.errors import UserError
from rlray.monitor.trackers import Row
from rlray.store.run_folder import RunFolder
from rlray.workers import Service


class Tracker(Protocol):
    notice: str
    """Tells the user where to find the charts."""

    def copy(self, rows: list[Row]) -> None:
        """Brings the tracker up to date with all the rows of the run so far."""

    def finish(self, failed: bool) -> None:
        """Closes the tracker's run."""


class TrackerService(Service):
    """Whatever a tracker raises goes to the driver, which makes a warning of it and replaces this worker."""

    def load(self, setup: dict[str, Any]) -> str:
        # Closing this uploads the logs to a run's bucket. That must precede a last reply, which ends the worker.
        self._logs = contextlib.ExitStack()
        try:
            self._folder = RunFolder(run_location(setup["output"]))
            self._tracker = self._open(setup["tracker"], setup["config"])
        except Exception as error:  # noqa: BLE001 - A tracker's library may raise anything.
            self._logs.close()
            raise UserError(_describe(error)) from None
        return self._tracker.notice

    def answer(self, request: dict[str, Any]) -> None:
        try:
            self._tracker.copy(self._folder.metrics())
            if request["finish"]:
                self._tracker.finish(request["failed"])
                self._logs.close()
        except Exception as error:  # noqa: BLE001 - A tracker's library may raise anything.
            self._logs.close()
            self.reply(request, {"error": _describe(error)})
        else:
            self.reply(request, {})

    def _open(self, name: str, config: dict[str, Any]) -> Tracker:
        """Each tracker's package is an extra, so only the one in use is imported."""
        if name == "tensorboard":
            from rlray.monitor.trackers.events import EventFiles

            return EventFiles(self._folder)
        from rlray.monitor.trackers.wandb_run import WandbRun

        return WandbRun(self._folder, config, self._logs.enter_context(self._folder.logs()))


def _describe(error: Exception) -> str:
    return str(error) or type(error).__name__


if __name__ == "__main__":
    TrackerService().run()
