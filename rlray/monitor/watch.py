"""The driver's entry to monitoring: `watching` while a run trains, and `sum_up` when it has ended."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

from rlray.config import Config
from rlray.monitor.diagnosis import Diagnosis, Symptoms
from rlray.monitor.progress import Progress
from rlray.monitor.report import write_report
from rlray.monitor.trackers.feeds import Trackers
from rlray.store.run_folder import RunFolder

logger = logging.getLogger(__name__)
Show = Callable[[dict[str, Any]], None]


@contextlib.contextmanager
def watching(config: Config, folder: RunFolder, progress: Progress, *others: Show) -> Iterator[Show]:
    """Yields a function that passes each new metrics row to the progress bar, warnings, trackers and `others`."""
    symptoms = Symptoms(folder.metrics())
    with Trackers(config, folder) as trackers:

        def show(row: dict[str, Any]) -> None:
            progress.show(row)
            symptoms.show(row)
            trackers.show(row)
            for other in others:
                other(row)

        yield show


def sum_up(folder: RunFolder) -> None:
    """Logs the run's diagnosis and writes its report. A failure here is only a warning."""
    try:
        rows = folder.metrics()
        if not rows:  # The run did not get started, and its error should be all that is said.
            return
        for line in Diagnosis.of(rows, folder.saved_config()).lines():
            logger.info("%s", line)
        logger.info("Report: %s", write_report(folder))
    except (Exception, KeyboardInterrupt) as error:  # noqa: BLE001 - Nothing here may change the run's outcome.
        logger.warning("No report was written: %s", str(error) or type(error).__name__)
