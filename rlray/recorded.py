"""`rlray.Run`: reads what a run has recorded."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlray.config import run_location
from rlray.errors import UserError

if TYPE_CHECKING:
    import pyarrow as pa


class Run:
    """A run's folder or URI. Each property reads it anew, so it also follows a run in progress."""

    def __init__(self, output: str | os.PathLike[str]) -> None:
        from rlray.store.run_folder import RunFolder  # `import rlray` should not wait for storage.

        location = run_location(os.fspath(output))
        self._folder = RunFolder(location.expanduser().absolute() if isinstance(location, Path) else location)
        if not self._folder.is_run:
            raise UserError(f"{self._folder} is no rlray run")

    def __repr__(self) -> str:
        return f"Run({str(self._folder)!r})"

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`: one for each step and each evaluation."""
        return self._folder.metrics()

    @property
    def trajectories(self) -> "pa.Table":
        """All training episodes, one in each row, in memory."""
        import pyarrow as pa

        from rlray.data.arrow import SCHEMA, from_parquet, schema_of
        from rlray.store.checkpoints import by_step

        tables = [SCHEMA.empty_table()]
        for file in by_step(self._folder.root / "trajectories").values():
            data = file.read()
            if data is not None:  # Otherwise a live run has rolled it back.
                tables += [table.cast(schema_of(data)) for table in from_parquet(data)]
        return pa.concat_tables(tables, promote_options="default")

    @property
    def best_step(self) -> int | None:
        """The step with the best evaluation, where 0 is the model before training. None if there has been none."""
        from rlray.store.metrics_file import best_step

        scores = self._folder.metrics_file.evaluation_scores()
        return best_step(scores, scores) if scores else None
