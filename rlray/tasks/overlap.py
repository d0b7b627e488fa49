"""Finds the evaluation rows that are also trained."""

from collections.abc import Sequence

import numpy as np

from rlray.config import DatasetConfig
from rlray.tasks.dataset import Dataset, DatasetTasks

# Outside a dataset, fewer prompts than this are taken for instructions that many different tasks share.
_FEW_PROMPTS = 16


def overlap_warning(rows: Dataset, indices: Sequence[int], training: DatasetTasks) -> str | None:
    """Describes how far these evaluation rows are also among those that `training` trains. None if they are not."""
    trained_rows = training.rows
    config = trained_rows.config
    is_dataset = isinstance(config, DatasetConfig)
    is_own_holdout = rows is trained_rows
    if not indices or (is_own_holdout and is_dataset and rows.prompt_count == 1):
        return None
    by_prompt = is_dataset or trained_rows.prompt_count >= _FEW_PROMPTS
    if is_own_holdout and not is_dataset and config.holdout_by:
        by_prompt = False  # The user has said what tells tasks apart.
    keys = rows.prompt_keys if by_prompt else rows.column_keys()
    trained_keys = trained_rows.prompt_keys if by_prompt else trained_rows.column_keys()
    evaluated = np.asarray(indices)
    trained = np.asarray(training.trained)
    shared = evaluated[np.isin(keys[evaluated], trained_keys[trained])]
    if len(shared) == 0:
        return None

    example = int(shared[0])
    twin = int(trained[trained_keys[trained] == keys[example]][0])
    warning = (
        f"{len(shared)} of the {len(indices)} evaluation rows of {rows.source} overlap with training, so the "
        f"evaluation will look too good: {rows.where(example)} has the same {'prompt' if by_prompt else 'values'} as "
        f"{trained_rows.where(twin)}."
    )
    if not is_own_holdout or config.holdout_by:
        return warning
    if config.row_rules == 1:
        return f"{warning} Under env.row_rules=1, which a run of the first release keeps, rows are held out singly."
    return f"{warning} Name the columns that tell tasks apart, as in env.holdout_by=[{config.prompt_column}]."
