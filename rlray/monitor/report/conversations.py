"""Converts a stored group into the form in which the report's page shows it."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rlray.data.segment import UNSAMPLED
from rlray.monitor.report.encoding import plottable
from rlray.text import printable

# The page's layout shows these columns. Any other is listed under its episode.
_KNOWN_COLUMNS = {
    *("task_id", "group_id", "step", "steps", "generator", "started", "finished", "error"),
    *("status", "reward", "advantage", "ending", "messages", "turns", "segments", "reward_parts"),
}


def describe_group(step: int, table: pa.Table, limit: int) -> dict[str, Any]:
    """Describes the group whose rows are in `table`. Each text is shortened to about `limit` characters."""
    rows = table.select([name for name in table.column_names if name != "segments"]).to_pylist()
    episodes = []
    trained_in: set[int] = set()
    for index, row in enumerate(rows):
        segments = table["segments"][index] if "segments" in table.column_names else None
        versions = [_trained_versions(segment) for segment in segments or ()]
        episodes.append(_episode(row, versions, limit))
        trained_in.update(row.get("steps") or ())
    first = rows[0]
    prompt_length = _shared_prompt_length([episode["messages"] for episode in episodes])
    return {
        "id": first["group_id"],
        "task": _text(first.get("task_id"), limit),
        "step": step,
        "steps": sorted(trained_in),
        "generator": first.get("generator"),
        "error": _text(first.get("error"), limit),
        "prompt": episodes[0]["messages"][:prompt_length],
        "episodes": [episode | {"messages": episode["messages"][prompt_length:]} for episode in episodes],
    }


def _episode(row: dict[str, Any], segments: list[np.ndarray], limit: int) -> dict[str, Any]:
    """`segments` has an array from `_trained_versions` for each of the episode's segments."""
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
        "reward": plottable(row.get("reward")),
        "advantage": plottable(row.get("advantage")),
        "ending": row.get("ending"),
        "parts": [[name, plottable(value)] for name, value in row.get("reward_parts") or ()],
        "messages": messages,
        "turns": turns,
        "segments": [_version_spans(segment) for segment in segments],
        "more": _fields({key: value for key, value in row.items() if key not in _KNOWN_COLUMNS}, limit),
    }


def _message(message: dict[str, Any], limit: int) -> dict[str, Any]:
    role = message.pop("role", "")
    content = message.pop("content", "")
    described: dict[str, Any] = {"role": _text(role, limit), "text": _text(content, limit)}
    calls = [call.get("function", call) for call in message.pop("tool_calls", None) or ()]
    if calls:
        described["calls"] = [[_text(call.get("name"), limit), _text(call.get("arguments"), limit)] for call in calls]
    other_fields = _fields(message, limit)
    if other_fields:
        described["more"] = other_fields
    return described


def _turn(turn: dict[str, Any], segments: list[np.ndarray]) -> dict[str, Any]:
    spans = []
    if turn["segment"] < len(segments):
        spans = _version_spans(segments[turn["segment"]][turn["start"] : turn["end"]])
    return {
        "tokens": turn["end"] - turn["start"],
        "versions": [(version, count) for version, count in spans if version != UNSAMPLED],
        "cut": turn.get("finish_reason") == "length",
        "rewards": [plottable(reward) for reward in turn.get("rewards") or ()],
        "advantage": plottable(turn.get("advantage")),
    }


def _trained_versions(segment: pa.StructScalar) -> np.ndarray:
    """The version of each token that is in the loss, and UNSAMPLED for the others."""
    mask = segment["loss_mask"].values.to_numpy(zero_copy_only=False)
    versions = segment["versions"].values.to_numpy(zero_copy_only=False)
    return np.where(mask, versions, UNSAMPLED)


def _version_spans(versions: np.ndarray) -> list[tuple[int, int]]:
    """For each stretch of tokens that have one version, that version and the number of tokens."""
    changes = np.flatnonzero(versions[1:] != versions[:-1]) + 1
    bounds = [0, *changes.tolist(), len(versions)]
    return [(int(versions[start]), end - start) for start, end in itertools.pairwise(bounds) if end > start]


def _shared_prompt_length(conversations: Sequence[list[dict[str, Any]]]) -> int:
    """How many messages all episodes begin with before the model speaks."""
    count = 0
    for first, *others in zip(*conversations, strict=False):
        if "turn" in first or any(other != first for other in others):
            break
        count += 1
    return count


def _fields(values: dict[str, Any], limit: int) -> list[tuple[str, str]]:
    """The name and the text of each value that is not empty."""
    return [(name, _text(value, limit)) for name, value in values.items() if value not in (None, "", "{}", [], {})]


def _text(value: object, limit: int) -> str:
    """Any value as printable text. A long text loses its middle, since an answer is usually at the end."""
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    if len(text) > limit:
        half = limit // 2
        text = f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out of this report …]\n{text[-half:]}"
    return printable(text)
