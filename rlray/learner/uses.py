"""Keeps `steps` true in trajectories/. A replayed episode still has one row, in the file of its first step."""

from collections.abc import Callable, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from rlray.buffer.messages import Result
from rlray.config import TrainConfig
from rlray.store.checkpoints import step_name
from rlray.store.run_folder import RunFolder


def record_uses(folder: RunFolder, replayed: Sequence[Result]) -> None:
    uses = {result.group_id: list(result.steps) for result in replayed}
    for first in sorted({steps[0] for steps in uses.values()}):
        _rewrite(folder, first, lambda draw, steps: steps and uses.get(draw, steps))


def roll_back_uses(folder: RunFolder, train: TrainConfig, step: int) -> None:
    """Forgets the uses after `step`, which only groups within the staleness bound can have had."""
    for first in range(max(1, step + 1 - train.max_staleness), step + 1) if train.max_uses > 1 else ():
        _rewrite(folder, first, lambda _, steps: [use for use in steps if use <= step])


def _rewrite(folder: RunFolder, step: int, change: Callable[[int, list[int]], list[int]]) -> None:
    data = (folder.root / "trajectories" / f"{step_name(step)}.parquet").read()
    if data is None:  # A branch has no files from before its start, and a user may clear old ones away.
        return
    table = pq.ParquetFile(pa.BufferReader(data)).read()
    place, field = table.schema.get_field_index("steps"), table.schema.field("steps")
    steps = list(map(change, table["group_id"].to_pylist(), table["steps"].to_pylist()))
    folder.write_trajectories(step, table.set_column(place, field, pa.array(steps, field.type)))
