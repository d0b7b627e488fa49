"""Gets the Python objects of a config to where they are used: its tables to the buffer, and its code to all actors."""

import contextlib
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rlray.config import Config, PathKind, with_settings
from rlray.config.paths import CODE_KINDS, map_paths
from rlray.config.walk import Setting
from rlray.errors import UserError
from rlray.host import environment, removed_when_killed
from rlray.objects import REFERENCE, find_object, pickle_code, publish_pickles
from rlray.tasks.dataset import DatasetTasks
from rlray.tasks.row_files import write_rows


def pickled_code(config: Config) -> dict[str, bytes]:
    """The functions and classes that the config refers to."""
    found = []

    def note(setting: Setting, source: str) -> str:
        if REFERENCE.fullmatch(source):
            found.append((setting.key.partition("[")[0], source))
        return source

    map_paths(config.to_dict(), note, CODE_KINDS)
    return pickle_code(found) if found else {}


@contextlib.contextmanager
def code_for_workers(pickles: dict[str, bytes]) -> Iterator[None]:
    """Lets this process and the workers that it starts load those objects."""
    if not pickles:
        yield
        return
    with _private_folder() as folder, environment(**publish_pickles(pickles, folder)):
        yield


@contextlib.contextmanager
def rows_in_files(config: Config) -> Iterator[Config]:
    """Yields the config with a temporary file for each table. The buffer, which reads them, is on this machine."""
    with contextlib.ExitStack() as stack:
        files: dict[str, str] = {}

        def file_for(setting: Setting, path: str) -> str:
            if REFERENCE.fullmatch(path) and path not in files:
                key = setting.key.removesuffix("path") + "rows"
                files[path] = str(write_rows(key, find_object(key, path), stack.enter_context(_private_folder())))
            return files.get(path, path)

        settings = map_paths(config.to_dict(), file_for, {PathKind.DATA})
        yield Config.model_validate(settings) if files else config


def with_epochs_as_steps(config: Config) -> Config:
    """Returns the config with the `train.steps` that its `train.epochs` come to.

    The rows that replace a failed or a flat group come on top of these, and add no steps.
    """
    train = config.train
    if train.epochs is None:
        return config
    with rows_in_files(config) as readable:
        if readable.env.type == "mix" or not readable.env.path:
            raise UserError("train.epochs needs one environment with rows. Set train.steps.")
        rows = len(DatasetTasks(readable.env, config.seed).trained)
    steps = math.ceil(round(train.epochs * rows / train.fresh_groups, 6))
    return with_settings(config, {"train.steps": max(1, steps), "train.epochs": None})


@contextlib.contextmanager
def _private_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="rlray-objects-") as folder, removed_when_killed(Path(folder)):
        yield Path(folder)
