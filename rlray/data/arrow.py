"""Groups as Arrow tables with one row for each episode: the form in which they are stored."""

import io
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rlray.data.chunks import split_by_size
from rlray.data.history import History
from rlray.data.packed import PackedGroup, set_teacher_logprobs, unpack_segments
from rlray.data.segment import TOKEN_COLUMNS, Segment
from rlray.data.trajectory import Advantage, Advantages, Group, Trajectory, Turn, by_turn

# Rows are converted and compressed up to this many tokens at a time, so that a batch is never in memory twice.
TABLE_TOKENS = 2**18
FORMAT_VERSION = 1

_TURN = pa.struct(
    {
        "segment": pa.int32(),
        "start": pa.int32(),
        "end": pa.int32(),
        "finish_reason": pa.string(),
        "rewards": pa.list_(pa.float64()),
        "advantage": pa.float64(),
    }
)
_SEGMENT = pa.struct(
    {
        "token_ids": pa.list_(pa.int32()),
        "loss_mask": pa.list_(pa.bool_()),
        "logprobs": pa.list_(pa.float32()),
        "versions": pa.list_(pa.int32()),
    }
)
SCHEMA = pa.schema(
    {
        "task_id": pa.string(),
        "group_id": pa.int64(),
        "step": pa.int64(),
        "steps": pa.list_(pa.int64()),
        "status": pa.string(),
        "reward": pa.float64(),
        "advantage": pa.float64(),
        "messages": pa.string(),
        "turns": pa.list_(_TURN),
        "segments": pa.list_(_SEGMENT),
        "ending": pa.string(),
        "seed": pa.int64(),
        "extras": pa.string(),
        "reward_parts": pa.map_(pa.string(), pa.float64()),
        "generator": pa.string(),
        "started": pa.float64(),
        "finished": pa.float64(),
        "retries": pa.map_(pa.string(), pa.int32()),
        "metrics": pa.map_(pa.string(), pa.float64()),
        "error": pa.string(),
    },
    metadata={"rlray.trajectories.version": str(FORMAT_VERSION)},
)
EVALUATION_SCHEMA = SCHEMA.append(pa.field("eval_set", pa.string()))
# A run with a teacher also stores that teacher's log-probs of each episode's sampled tokens, segment after segment.
TEACHER_SCHEMA = SCHEMA.append(pa.field("teacher_logprobs", pa.list_(pa.float32())))


def group_rows(
    packed: PackedGroup, step: int | None = None, advantages: Advantages | None = None, filtered: bool = False
) -> list[dict[str, Any]]:
    """The rows of a group. `step` and `advantages` are those of its first training step, if it has had one.

    A group that was set aside has a single row. Where each turn has its own advantage, the row's is the first turn's.
    A row has Segments, whose shared tokens are spelled out only in `to_table`. A file has every segment in full.
    """
    group = packed.summary
    of_group = {
        "task_id": group.task_id,
        "group_id": group.id,
        "generator": group.generator,
        "started": group.started,
        "finished": group.finished,
        "retries": group.retries,
        "metrics": group.metrics,
        "error": group.error,
    }
    if group.error is not None:
        return [of_group | {"status": "set_aside", "steps": [], "messages": "[]", "turns": [], "segments": []}]

    if filtered or group.problem:
        untrained_status = "filtered"
    elif step is None:
        untrained_status = "ready"
    else:
        untrained_status = "unscored"

    rows = []
    for index, trajectory in enumerate(group.trajectories):
        advantage = advantages[index] if advantages else None
        row = of_group | {
            "step": None,
            "steps": [],
            "status": untrained_status,
            "reward": trajectory.reward,
            "advantage": advantage[0] if isinstance(advantage, list) else advantage,
            "messages": packed.messages[index],
            "turns": _turn_rows(trajectory, advantage),
            "segments": unpack_segments(packed.tokens[index]),
            "ending": trajectory.ending,
            "seed": trajectory.seed,
            "extras": json.dumps(trajectory.extras),
            "reward_parts": trajectory.parts,
        }
        if packed.tokens[index].teacher:
            row["teacher_logprobs"] = np.frombuffer(packed.tokens[index].teacher, np.float32)
        if advantage is not None:
            row |= {"step": step, "steps": [step], "status": "trained"}
        rows.append(row)
    return rows


def _turn_rows(trajectory: Trajectory, advantage: Advantage | None) -> list[dict[str, Any]]:
    if advantage is None:
        return [vars(turn) for turn in trajectory.turns]
    values = by_turn(trajectory, advantage)
    return [vars(turn) | {"advantage": value} for turn, value in zip(trajectory.turns, values, strict=True)]


def to_table(rows: Iterable[dict[str, Any]], schema: pa.Schema = SCHEMA) -> pa.Table:
    in_full = [row | {"segments": [segment.columns() for segment in row["segments"]]} for row in rows]
    return pa.Table.from_pylist(in_full, schema=schema)


def to_tables(rows: Iterable[dict[str, Any]], schema: pa.Schema = SCHEMA) -> Iterator[pa.Table]:
    """Yields the rows as tables of up to TABLE_TOKENS tokens each, or of one longer row."""

    def tokens_of(row: dict[str, Any]) -> int:
        return sum(segment.length for segment in row["segments"])

    return (to_table(chunk, schema) for chunk in split_by_size(rows, tokens_of, TABLE_TOKENS))


def to_parquet(tables: Iterable[pa.Table], schema: pa.Schema = SCHEMA) -> bytes:
    """The bytes of a Parquet file that has each table as a row group."""
    sink = io.BytesIO()  # Arrow's own buffer would be copied each time that it grows, and again into bytes.
    with pq.ParquetWriter(sink, schema, compression="zstd") as writer:
        for table in tables:
            writer.write_table(table.cast(schema))  # Parquet renames the items of lists.
    return sink.getvalue()


def schema_of(data: bytes) -> pa.Schema:
    """The schema of a Parquet file of training episodes."""
    return TEACHER_SCHEMA if "teacher_logprobs" in pq.read_schema(pa.BufferReader(data)).names else SCHEMA


def from_parquet(data: bytes) -> Iterator[pa.Table]:
    """Yields each row group of a Parquet file as a table."""
    file = pq.ParquetFile(pa.BufferReader(data))
    for index in range(file.num_row_groups):
        yield file.read_row_group(index)


def read_groups(tables: Iterable[pa.Table]) -> Iterator[Group]:
    """Yields the groups that `group_rows` made the rows of."""
    for group_id, grouped in itertools.groupby(_rows(tables), key=lambda row: row["group_id"]):
        rows = list(grouped)
        first = rows[0]
        set_aside = first["error"] is not None
        yield Group(
            task_id=first["task_id"],
            id=group_id,
            trajectories=[] if set_aside else [_trajectory(row) for row in rows],
            generator=first["generator"],
            started=first["started"],
            finished=first["finished"],
            retries=dict(first["retries"]),
            metrics=dict(first["metrics"]),
            error=first["error"],
        )


def _rows(tables: Iterable[pa.Table]) -> Iterator[dict[str, Any]]:
    """Yields rows as Python values, except that their tokens become Segments without passing through lists."""
    for table in tables:
        rows = table.drop_columns("segments").to_pylist()
        for row, segments in zip(rows, table["segments"], strict=True):
            yield row | {"segments": _segments(segments)}


def _segments(stored: pa.ListScalar) -> list[Segment]:
    segments: list[Segment] = []
    for columns in stored:
        segment = Segment(**{name: columns[name].values.to_numpy(zero_copy_only=False) for name in TOKEN_COLUMNS})
        # Even the first is copied, since a view would keep the entire table in memory.
        segments.append(segment.sharing_with(segments[-1] if segments else Segment()))
    return segments


def _trajectory(row: dict[str, Any]) -> Trajectory:
    if row.get("teacher_logprobs"):
        set_teacher_logprobs(row["segments"], np.array(row["teacher_logprobs"], np.float32))
    turns = []
    for turn in row["turns"]:
        turns.append(Turn(turn["segment"], turn["start"], turn["end"], turn["finish_reason"], turn["rewards"]))
    return Trajectory(
        seed=row["seed"],
        history=History.from_dicts(json.loads(row["messages"])),
        segments=row["segments"],
        turns=turns,
        ending=row["ending"],
        reward=row["reward"],
        extras=json.loads(row["extras"]),
        parts=dict(row["reward_parts"]),
    )
