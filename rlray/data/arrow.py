"""Groups as Arrow tables, one row an episode: the form in which they are stored."""

import itertools
import json
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from rlray.data.history import History
from rlray.data.trajectory import Advantage, Advantages, Group, Segment, Trajectory, Turn, by_turn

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


def group_rows(
    group: Group, step: int | None = None, advantages: Advantages | None = None, filtered: bool = False
) -> list[dict[str, Any]]:
    """The rows of a group that was first trained at `step`, or else of one that was not or not yet."""
    shared = {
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
        return [shared | {"status": "set_aside", "steps": [], "messages": "[]", "turns": [], "segments": []}]
    untrained = "filtered" if filtered or group.problem else "ready" if step is None else "unscored"
    return [
        shared
        | {
            "step": None if advantage is None else step,
            "steps": [] if advantage is None else [step],
            "status": untrained if advantage is None else "trained",
            "reward": trajectory.reward,
            "advantage": advantage[0] if isinstance(advantage, list) else advantage,
            "messages": json.dumps(trajectory.history.to_dicts(), ensure_ascii=False),
            "turns": _turns(trajectory, advantage),
            "segments": [vars(segment) for segment in trajectory.segments],
            "ending": trajectory.ending,
            "seed": trajectory.seed,
            "extras": json.dumps(trajectory.extras),
            "reward_parts": trajectory.parts,
        }
        for trajectory, advantage in zip(
            group.trajectories, advantages or [None] * len(group.trajectories), strict=True
        )
    ]


def _turns(play: Trajectory, advantage: Advantage | None) -> list[dict[str, Any]]:
    if advantage is None:
        return list(map(vars, play.turns))
    return [vars(turn) | {"advantage": x} for turn, x in zip(play.turns, by_turn(play, advantage), strict=True)]


def to_table(rows: Iterable[dict[str, Any]]) -> pa.Table:
    return pa.Table.from_pylist(list(rows), schema=SCHEMA)


def from_table(table: pa.Table) -> list[Group]:
    groups = []
    for group_id, grouped in itertools.groupby(table.to_pylist(), key=lambda row: row["group_id"]):
        rows = list(grouped)
        first = rows[0]
        groups.append(
            Group(
                first["task_id"],
                group_id,
                [] if first["error"] is not None else [_trajectory(row) for row in rows],
                first["generator"],
                first["started"],
                first["finished"],
                dict(first["retries"]),
                dict(first["metrics"]),
                first["error"],
            )
        )
    return groups


def _trajectory(row: dict[str, Any]) -> Trajectory:
    return Trajectory(
        row["seed"],
        History.from_dicts(json.loads(row["messages"])),
        [Segment(**segment) for segment in row["segments"]],
        [Turn(t["segment"], t["start"], t["end"], t["finish_reason"], t["rewards"]) for t in row["turns"]],
        row["ending"],
        row["reward"],
        json.loads(row["extras"]),
        dict(row["reward_parts"]),
    )
