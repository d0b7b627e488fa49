"""A tracker's process. It answers each line of JSON with one: first the run, then "copy", at last the outcome."""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator

from rlray.config import run_location
from rlray.monitor.trackers.figures import Row
from rlray.store.run_folder import RunFolder


def _serve(name: str) -> Iterator[str]:
    requests = map(json.loads, sys.stdin)
    opening = next(requests)
    folder = RunFolder(run_location(opening["output"]))
    copy: Callable[[list[Row]], None]
    with contextlib.ExitStack() as stack:
        if name == "tensorboard":
            from rlray.monitor.trackers.events import EventFiles

            files = EventFiles(folder)
            copy, notice = files.copy, f"TensorBoard: tensorboard --logdir {files.place}"
        else:
            from rlray.monitor.trackers.wandb_run import WandbRun

            run = WandbRun(folder, opening["config"], stack.enter_context(folder.logs()))
            copy, notice = run.copy, run.notice
        yield notice
        for request in requests:
            copy(folder.metrics())
            if request != "copy":
                if name == "wandb":
                    run.finish(failed=request == "failed")
                break
            yield ""
    yield ""


def main() -> None:
    with os.fdopen(os.dup(1), "w", buffering=1) as replies:
        os.dup2(2, 1)  # What a library prints is no reply.
        try:
            for notice in _serve(sys.argv[1]):
                print(json.dumps({"notice": notice}), file=replies)
        except Exception as error:  # noqa: BLE001  Whatever it is, the driver makes a warning of it.
            print(json.dumps({"error": str(error) or type(error).__name__}), file=replies)


if __name__ == "__main__":
    main()
