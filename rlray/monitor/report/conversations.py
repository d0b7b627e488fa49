"""One stored group, in the form in which the page shows it."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rlray.data.trajectory import UNSAMPLED
from rlray.monitor.report.encoding import figure
from rlray.text import printable

# The page has a place for these columns. Any other is listed under its episode.
_PLACED = {
    *("task_id", "group_id", "step", "steps", "generator", "started", "finished", "error"),
    *("status", "reward", "advantage", "ending", "messages", "turns", "segments", "reward_parts"),
}


def describe(step: int, table: pa.Table, limit: int) -> dict[str, Any]:
    """`table` holds the group's rows. No text is left longer than `limit`."""
    rows = table.select([name for name in table.column_names if name != "segments"]).to_pylist()
    tokens = table["segments"] if "segments" in table.column_names else [()] * len(rows)
    episodes = [
        _episode(row, [_trained_versions(segment) for segment in segments or ()], limit)
        for row, segments in zip(rows, tokens, strict=True)
    ]
    first, shared = rows[0], _shared_start([episode["messages"] for episode in episodes])
    return {
        "id": first["group_id"],
        "task": _text(first.get("task_id"), limit),
        "step": step,
        "steps": sorted({used for row in rows for used in row.get("steps") or ()}),
        "generator": first.get("generator"),
        "error": _text(first.get("error"), limit),
        "prompt": episodes[0]["messages"][:shared],
        "episodes": [episode | {"messages": episode["messages"][shared:]} for episode in episodes],
    }


def _episode(row: dict[str, Any], segments: list[np.ndarray], limit: int) -> dict[str, Any]:
    messages = [_message(message, limit) for message in json.loads(row.get("messages") or "[]")]
    turns = [_turn(turn, segments) for turn in row.get("turns") or ()]
    # A prompt may hold replies of its own, so the sampled ones are the last. An agent that rewrote its history can
    # have more turns than replies, and then nothing says which is which.
    replies = [message for message in messages if message["role"] == "assistant"]
    if len(turns) <= len(replies):
        for reply in reversed(replies[len(replies) - len(turns) :]):
            reply["turn"] = turns.pop()
    return {
        "status": row.get("status"),
        "reward": figure(row.get("reward")),
        "advantage": figure(row.get("advantage")),
        "ending": row.get("ending"),
        "parts": [[name, figure(value)] for name, value in row.get("reward_parts") or ()],
        "messages": messages,
        "turns": turns,
        "segments": [_runs(segment) for segment in segments],
        "more": _fields({key: value for key, value in row.items() if key not in _PLACED}, limit),
    }


def _message(message: dict[str, Any], limit: int) -> dict[str, Any]:
    role, content = message.pop("role", ""), message.pop("content", "")
    calls = [call.get("function", call) for call in message.pop("tool_calls", None) or ()]
    parts = {
        "calls": [[_text(call.get("name"), limit), _text(call.get("arguments"), limit)] for call in calls],
        "more": _fields(message, limit),
    }
    return {"role": _text(role, limit), "text": _text(content, limit)} | {k: v for k, v in parts.items() if v}


def _turn(turn: dict[str, Any], segments: list[np.ndarray]) -> dict[str, Any]:
    runs = _runs(segments[turn["segment"]][turn["start"] : turn["end"]]) if turn["segment"] < len(segments) else []
    return {
        "tokens": turn["end"] - turn["start"],
        "versions": [run for run in runs if run[0] != UNSAMPLED],
        "cut": turn.get("finish_reason") == "length",
        "rewards": [figure(reward) for reward in turn.get("rewards") or ()],
        "advantage": figure(turn.get("advantage")),
    }


def _trained_versions(segment: pa.StructScalar) -> np.ndarray:
    """The version of each token that is in the loss, and UNSAMPLED for the others."""
    mask, versions = (segment[name].values.to_numpy(zero_copy_only=False) for name in ("loss_mask", "versions"))
    return np.where(mask, versions, UNSAMPLED)


def _runs(versions: np.ndarray) -> list[tuple[int, int]]:
    """Each stretch of one version, as the version and its count of tokens."""
    starts = [0, *(np.flatnonzero(versions[1:] != versions[:-1]) + 1).tolist()]
    return [(int(versions[a]), b - a) for a, b in zip(starts, [*starts[1:], len(versions)], strict=True) if b > a]


def _shared_start(conversations: Sequence[list[dict[str, Any]]]) -> int:
    """How many messages all episodes begin with before the model speaks."""
    count = 0
    for first, *others in zip(*conversations, strict=False):
        if "turn" in first or any(other != first for other in others):
            break
        count += 1
    return count


def _fields(values: dict[str, Any], limit: int) -> list[tuple[str, str]]:
    return [(name, _text(value, limit)) for name, value in values.items() if value not in (None, "", "{}", [], {})]


def _text(value: object, limit: int) -> str:
    """A long text loses its middle, since an answer is usually at the end."""
    text = (
        "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    )
    if len(text) > limit:
        half = limit // 2
        text = f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out of this report …]\n{text[-half:]}"
    return printable(text)
