"""Sends a run's metrics to Weights & Biases. It changes the process's environment, so only the worker may use it."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

from rlray.errors import UserError
from rlray.monitor.trackers import WANDB_JOURNAL, Row, scalars
from rlray.store.disk import Disk
from rlray.store.run_folder import RunFolder

FINISH_SECONDS = 15


class WandbRun:
    """One run in W&B. W&B cannot take a row back, so each step is sent once.

    A journal in the run's folder holds the W&B run's id, and lists what was sent in the order of W&B's history.
    """

    def __init__(self, folder: RunFolder, config: dict[str, Any], logs: Path) -> None:
        target = config["monitor"]["wandb"]
        self._journal_file = folder.root / WANDB_JOURNAL
        self._journal = json.loads(self._journal_file.read() or "{}")
        if self._journal.get("project") != target:
            self._journal = {"project": target, "id": uuid.uuid4().hex[:16], "sent": []}
            self._save_journal()
        name = str(folder).rpartition("/")[2]
        self._run = _open(target, self._journal["id"], name, config, logs)
        for kind in ("train", "eval"):
            self._run.define_metric(f"{kind}/step", hidden=True)
            self._run.define_metric(f"{kind}/*", step_metric=f"{kind}/step")
        if self._run.offline:
            self.notice = f"W&B: offline, in {folder.root / 'logs' / 'wandb'}"
        else:
            self.notice = f"W&B: {self._run.url}"
            self._match_journal_to_server()
        # A bucket gets an offline run's files only at the end. Until then nothing counts as sent.
        self._saves_each_copy = not self._run.offline or isinstance(folder.root, Disk)

    def copy(self, rows: list[Row]) -> None:
        sent = self._journal["sent"]
        already_sent = set(sent)
        new_rows = {}
        for row in rows:
            entry = f"{row['kind']} {row['step']}"
            if entry not in already_sent:
                new_rows[entry] = row
        first_index = len(sent)
        sent.extend(new_rows)
        if new_rows and self._saves_each_copy:
            self._save_journal()
        for index, row in enumerate(new_rows.values(), first_index):
            self._run.log(scalars(row) | {f"{row['kind']}/step": row["step"]}, step=index, commit=True)

    def finish(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
        self._save_journal()

    def _match_journal_to_server(self) -> None:
        """Makes the journal as long as the history that the server has.

        Entries beyond that never reached the server. The history is the longer one if an earlier start sent nothing
        but the empty row below.
        """
        self._run.log({}, commit=False)  # Until the first call, `step` is 0 even on a resume.
        history_length = self._run.step
        sent = self._journal["sent"][:history_length]
        self._journal["sent"] = sent + [""] * (history_length - len(sent))

    def _save_journal(self) -> None:
        self._journal_file.write(json.dumps(self._journal).encode())


def _open(target: str, run_id: str, name: str, config: dict[str, Any], logs: Path) -> Any:
    """Starts or resumes the W&B run. `target` is `project` or `entity/project`."""
    if not os.environ.get("WANDB_API_KEY") and os.environ.get("WANDB_MODE") != "offline":
        raise UserError("WANDB_API_KEY is not set. A job gets it with --secret WANDB_API_KEY")
    os.environ.pop("WANDB_SERVICE", None)  # The user's script may run a W&B service with other settings.
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    for purpose in ("CACHE", "CONFIG", "DATA"):  # By default these are in the user's home folder.
        os.environ[f"WANDB_{purpose}_DIR"] = str(logs / "wandb" / purpose.lower())
    import wandb  # It reads the variables as it is imported.

    settings = wandb.Settings(
        console="off",
        save_code=False,
        disable_code=True,
        disable_git=True,
        x_save_requirements=False,
        # W&B's look at the machine includes a request to the cloud's metadata address.
        x_disable_machine_info=True,
        x_disable_meta=True,
        x_disable_stats=True,
        symlink=False,
        stop_fn=lambda: None,  # The web page's Stop button would end the copying, and not the training.
        x_transaction_log_flush_interval=1,
        finish_timeout=FINISH_SECONDS,
        finish_timeout_raises=True,
    )
    entity, _, project = target.rpartition("/")
    return wandb.init(
        entity=entity or None,
        project=project,
        id=run_id,
        name=os.environ.get("WANDB_NAME", name),
        resume="allow",
        config=config,
        allow_val_change=True,
        dir=logs,
        settings=settings,
    )
