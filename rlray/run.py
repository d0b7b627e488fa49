"""The driver. It starts the actors, restarts the dead and reports. No tokens or weights pass through it."""

import contextlib
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rlray.cluster.job_context import job_id, with_lasting_paths
from rlray.cluster.launch import launch, stop_requests
from rlray.cluster.own_objects import with_epochs_as_steps
from rlray.cluster.ray_supervisor import RaySupervisor
from rlray.config import Config, LoraConfig, check_trainable, run_location
from rlray.errors import RunError, UserError
from rlray.monitor.logs import driver_log_name
from rlray.monitor.progress import Progress
from rlray.monitor.watch import sum_up, watching
from rlray.redaction import keep_secret
from rlray.store.run_folder import RunFolder

logger = logging.getLogger(__name__)


class _Callback:
    """The user's `on_metrics`. If it raises, the run still gets its checkpoint."""

    def __init__(self, function: Callable[[dict[str, Any]], object] | None) -> None:
        self.wants_to_stop = False
        self.error: Exception | None = None
        self._function = function

    def call(self, row: dict[str, Any]) -> None:
        if self._function is None or self.error:
            return
        try:
            returned = self._function(dict(row))
        except Exception as error:  # noqa: BLE001 - `train` raises it once the run has stopped.
            self.error = error
            returned = True
        # Not any true value: a function such as `file.write` returns a number.
        if isinstance(returned, bool | np.bool_) and returned:
            self.wants_to_stop = True


def train(config: Config, on_metrics: Callable[[dict[str, Any]], object] | None = None) -> Path | str:
    """Trains until the last step or a request to stop. Returns the folder of the trained model."""
    callback = _Callback(on_metrics)
    config = with_lasting_paths(config)
    check_trainable(config)
    keep_secret(config.secrets)
    folder = RunFolder(config.output)
    given_loss = config.loss.type
    config = with_epochs_as_steps(folder.continued(config))
    afterwards = contextlib.ExitStack()
    with Progress(config.train.steps, sys.stdout) as progress, afterwards, folder.driving(config, job_id()) as status:
        # The log and the summary are written only if the folder could be locked, and the summary after its status says
        # how the run ended.
        logs = afterwards.enter_context(folder.logs())
        afterwards.enter_context(progress.logging_to(logs / driver_log_name()))
        afterwards.callback(sum_up, folder)
        logger.info("Run folder: %s", folder)
        if config.loss.type != given_loss:
            logger.info("This run began with loss.type=%s, and keeps it.", config.loss.type)
        with (
            watching(config, folder, progress, callback.call) as show,
            launch(config, folder, "train", show) as supervisor,
            stop_requests() as stop_requested,
        ):
            while supervisor.outcome is None:
                if stop_requested.is_set() or status.stop_requested or callback.wants_to_stop:
                    supervisor.stop()
                supervisor.tick()
                requested_generators = status.exchange(supervisor.status())
                if requested_generators:
                    _scale(supervisor, requested_generators)
        status.end(supervisor.outcome)
        if callback.error:
            raise callback.error
        if supervisor.outcome != "done" and callback.wants_to_stop and folder.checkpoints.steps():
            model = folder.checkpoints.of(None).location / ("adapter" if config.lora.rank else "model")
            logger.info("Stopped by on_metrics. The model is in %s", model)
            return run_location(str(model))
        if supervisor.outcome != "done":
            raise RunError(f"Stopped at step {status.step}. Run the same command to resume.")
        logger.info("Done. The model is in %s", folder.model)
    return run_location(str(folder.model))


def evaluate(config: Config) -> dict[str, Any]:
    """Evaluates the config's model without a learner. Returns the metrics row that it adds to evals.jsonl."""
    config = with_lasting_paths(config)
    folder = RunFolder(config.output)
    folder.create()
    config = folder.continued(config).model_copy(update={"lora": LoraConfig()})  # No adapter is trained.
    rows: list[dict[str, Any]] = []
    with Progress(0, sys.stderr), launch(config, folder, "eval", rows.append) as supervisor:
        while supervisor.outcome is None:
            supervisor.tick()
    return folder.append_metrics(rows[0] | {"model": config.model}, "evals.jsonl")


def _scale(supervisor: RaySupervisor, count: int) -> None:
    try:
        supervisor.scale(count)
        logger.info("Generators: %d", count)
    except UserError as error:
        logger.warning("Not scaled: %s", error)
