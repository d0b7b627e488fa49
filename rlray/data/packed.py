"""A group as it travels from a generator to the buffer, with each episode's tokens as one block of bytes.

The buffer can then give each learner rank the tokens of its own episodes without decoding them. Context that segments
share is packed once: the group's prompt, and what an episode's later segments repeat of its earlier ones.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rlray.data.history import History
from rlray.data.segment import TOKEN_COLUMNS, Segment, common_prefix
from rlray.data.trajectory import Group

# Among the numbers of an episode's segments, this one stands for the group's prompt.
_PROMPT = -1


class PackedSegments(NamedTuple):
    """The segments of one episode."""

    prompt: bytes
    """The ids that all episodes of the group start with. They have the same object, so a message holds it once."""
    data: bytes
    """As int32, the number of segments and each one's parent, shared tokens and own tokens. Then each own column of
    all segments, end to end."""
    teacher: bytes = b""
    """With a teacher, the `teacher_logprobs` of all segments, end to end."""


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
    tokens: list[PackedSegments]
    messages: list[str]
    """Each episode's conversation, as JSON."""


def pack_group(group: Group) -> PackedGroup:
    """Packs a group. The environment's raw observations can be large, and are left out."""
    summaries = []
    messages = []
    for trajectory in group.trajectories:
        summaries.append(replace(trajectory, history=History(), segments=[], env_steps=[]))
        messages.append(json.dumps(trajectory.history.to_dicts(), ensure_ascii=False))
    return PackedGroup(replace(group, trajectories=summaries), count_tokens(group), pack_tokens(group), messages)


def pack_tokens(group: Group) -> list[PackedSegments]:
    prompt = _common_prompt(group)
    prompt_bytes = prompt.token_ids.tobytes()
    tokens = []
    for trajectory in group.trajectories:
        taught = [each.teacher_logprobs.tobytes() for each in trajectory.segments if each.teacher_logprobs is not None]
        tokens.append(PackedSegments(prompt_bytes, _pack_segments(trajectory.segments, prompt), b"".join(taught)))
    return tokens


def unpack_group(packed: PackedGroup) -> Group:
    trajectories = []
    for summary, tokens, messages in zip(packed.summary.trajectories, packed.tokens, packed.messages, strict=True):
        history = History.from_dicts(json.loads(messages))
        trajectories.append(replace(summary, history=history, segments=unpack_segments(tokens)))
    return replace(packed.summary, trajectories=trajectories)


def _common_prompt(group: Group) -> Segment:
    """The context that the first segments of all episodes start with."""
    firsts = [trajectory.segments[0] for trajectory in group.trajectories if trajectory.segments]
    contexts = [segment.first_ids(segment.context_length) for segment in firsts]
    prompt = Segment()
    if contexts:
        length = min(common_prefix(contexts[0], context) for context in contexts)
        prompt.add_context(contexts[0][:length])
    return prompt


def _pack_segments(segments: Sequence[Segment], prompt: Segment) -> bytes:
    """Makes `PackedSegments.data`. A segment without an earlier one as its parent shares with the one before it."""
    numbers: dict[int, int] = {}  # By a segment's identity.
    header = [len(segments)]
    own_columns = []
    for number, segment in enumerate(segments):
        if id(segment.parent) in numbers:
            parent = numbers[id(segment.parent)]
            packed = segment
        else:
            parent = number - 1 if number else _PROMPT
            packed = segment.sharing_with(segments[parent] if number else prompt)
        numbers[id(segment)] = number
        header += [parent, packed.shared, packed.length - packed.shared]
        own_columns.append(packed.own)

    parts = [np.array(header, np.int32).tobytes()]
    for name in TOKEN_COLUMNS:
        parts += [columns[name].tobytes() for columns in own_columns]
    return b"".join(parts)


def unpack_segments(packed: PackedSegments) -> list[Segment]:
    """The segments' own arrays are read-only views of the packed bytes."""
    count = int(np.frombuffer(packed.data, np.int32, 1)[0])
    header = np.frombuffer(packed.data, np.int32, 1 + 3 * count)
    parents, shared, lengths = header[1:].reshape(count, 3).T.tolist()
    offset = header.nbytes
    own_columns: list[dict[str, np.ndarray]] = [{} for _ in range(count)]
    for name, dtype in TOKEN_COLUMNS.items():
        for columns, length in zip(own_columns, lengths, strict=True):
            columns[name] = np.frombuffer(packed.data, dtype, length, offset)
            offset += columns[name].nbytes

    prompt = Segment(np.frombuffer(packed.prompt, np.int32))  # A parent needs only its ids.
    segments: list[Segment] = []
    for parent, shared_tokens, columns in zip(parents, shared, own_columns, strict=True):
        segments.append(Segment.after(prompt if parent == _PROMPT else segments[parent], shared_tokens, **columns))
    if packed.teacher:
        set_teacher_logprobs(segments, np.frombuffer(packed.teacher, np.float32))
    return segments


def set_teacher_logprobs(segments: Sequence[Segment], logprobs: np.ndarray) -> None:
    """Divides the teacher's log-probs of an episode's sampled tokens among its segments."""
    ends = np.cumsum([segment.sampled_tokens for segment in segments])
    for segment, part in zip(segments, np.split(logprobs, ends[:-1]), strict=True):
        segment.teacher_logprobs = part


def count_tokens(group: Group) -> TokenCounts:
    distinct = []
    total = []
    overlaps: list[int] = []  # Of each segment with the one before it.
    previous = None
    for trajectory in group.trajectories:
        length = sum(segment.length for segment in trajectory.segments)
        repeated = 0
        for index, segment in enumerate(trajectory.segments):
            token_ids = segment.token_ids
            if previous is not None:
                overlaps.append(common_prefix(previous, token_ids))
            if index > 0:
                repeated += max(overlaps[-1], segment.shared)
            previous = token_ids
        distinct.append(length - repeated)
        total.append(length)
    return TokenCounts(min(overlaps, default=0), distinct, total)
