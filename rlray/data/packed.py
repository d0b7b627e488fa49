"""A group as it travels from a generator to the buffer, with each episode's tokens as one block of bytes.

The buffer can then give each learner rank the tokens of its own episodes without decoding them.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from rlray.data.history import History
from rlray.data.trajectory import TOKEN_COLUMNS, Group, Segment

T = TypeVar("T")


@dataclass(frozen=True)
class TokenCounts:
    """How many tokens a group's episodes cost the learner. It divides a batch among its ranks by these."""

    common: int
    """The length of the prefix that all segments of the group share, which is usually the prompt."""
    distinct: list[int]
    """For each episode, its tokens with the prefixes that its segments share counted once."""
    total: list[int]
    """For each episode, the sum of its segments' lengths."""


@dataclass(frozen=True)
class PackedGroup:
    summary: Group
    """The group without its segments and messages. It has the rewards and the turns, and is small."""
    counts: TokenCounts
    tokens: list[bytes]
    """Each episode's segments, from `pack_segments`."""
    messages: list[str]
    """Each episode's conversation, as JSON."""


def pack_group(group: Group) -> PackedGroup:
    """Packs a group. The environment's raw observations can be large, and are left out."""
    summaries = []
    tokens = []
    messages = []
    for trajectory in group.trajectories:
        summaries.append(replace(trajectory, history=History(), segments=[], env_steps=[]))
        tokens.append(pack_segments(trajectory.segments))
        messages.append(json.dumps(trajectory.history.to_dicts(), ensure_ascii=False))
    return PackedGroup(replace(group, trajectories=summaries), count_tokens(group), tokens, messages)


def unpack_group(packed: PackedGroup) -> Group:
    trajectories = []
    for summary, tokens, messages in zip(packed.summary.trajectories, packed.tokens, packed.messages, strict=True):
        history = History.from_dicts(json.loads(messages))
        trajectories.append(replace(summary, history=history, segments=unpack_segments(tokens)))
    return replace(packed.summary, trajectories=trajectories)


def pack_segments(segments: Sequence[Segment]) -> bytes:
    """Writes the number of segments and their lengths as int32, and then each column of all segments end to end."""
    lengths = [len(segment.token_ids) for segment in segments]
    parts = [np.array([len(segments), *lengths], np.int32).tobytes()]
    for name in TOKEN_COLUMNS:
        parts += [vars(segment)[name].tobytes() for segment in segments]
    return b"".join(parts)


def unpack_segments(data: bytes) -> list[Segment]:
    """Reads what `pack_segments` wrote. The arrays are read-only views of `data`."""
    count = int(np.frombuffer(data, np.int32, 1)[0])
    header = np.frombuffer(data, np.int32, 1 + count)
    offset = header.nbytes
    columns: list[dict[str, np.ndarray]] = [{} for _ in range(count)]
    for name, dtype in TOKEN_COLUMNS.items():
        for of_segment, length in zip(columns, header[1:].tolist(), strict=True):
            of_segment[name] = np.frombuffer(data, dtype, length, offset)
            offset += of_segment[name].nbytes
    return [Segment(**of_segment) for of_segment in columns]


def count_tokens(group: Group) -> TokenCounts:
    distinct = []
    total = []
    overlaps: list[int] = []  # Of each segment with the one before it.
    previous = None
    for trajectory in group.trajectories:
        length = sum(len(segment.token_ids) for segment in trajectory.segments)
        repeated = 0
        for index, segment in enumerate(trajectory.segments):
            if previous is not None:
                overlaps.append(common_prefix(previous, segment.token_ids))
            if index > 0:
                repeated += overlaps[-1]
            previous = segment.token_ids
        distinct.append(length - repeated)
        total.append(length)
    return TokenCounts(min(overlaps, default=0), distinct, total)


def chunks_of_tokens(items: Iterable[T], tokens_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Yields the items in order, in lists that each end with the item that brings their tokens to `limit`."""
    waiting = []
    tokens = 0
    for item in items:
        waiting.append(item)
        tokens += tokens_of(item)
        if tokens >= limit:
            yield waiting
            waiting = []
            tokens = 0
    if waiting:
        yield waiting


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    """The number of tokens at the start of two sequences that are equal."""
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length
