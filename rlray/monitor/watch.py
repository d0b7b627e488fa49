"""All that the driver shows of a run: while it trains, and when it has ended."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

from rlray.config import Config
from rlray.monitor.diagnosis import Diagnosis
from rlray.monitor.progress import Progress
from rlray.monitor.report import write_report
from rlray.monitor.symptoms import Symptoms
from rlray.monitor.trackers.feeds import Trackers
from rlray.store.run_folder import RunFolder

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def watching(config: Config, folder: RunFolder, progress: Progress) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Gives the function that takes each metrics row."""
    symptoms = Symptoms(folder.metrics(), config.train.max_staleness)

    def show(row: dict[str, Any]) -> None:
        for watcher in (progress, symptoms, trackers):
            watcher.show(row)

    with Trackers(config, folder) as trackers:
        yield show


def sum_up(folder: RunFolder) -> None:
    try:
        if not (rows := folder.metrics()):  # It did not get started, and its error should be all that is said.
            return
        for line in Diagnosis.of(rows, folder.saved_config()).lines():
            logger.info("%s", line)
        logger.info("Report: %s", write_report(folder))
    except (Exception, KeyboardInterrupt) as error:  # noqa: BLE001  Nothing here may change the run's outcome.
        logger.warning("No report was written: %s", str(error) or type(error).__name__)
