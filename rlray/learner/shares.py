"""Divides a batch's episodes among the ranks, and loads the tokens of this rank's share.

Every rank computes the same division from the groups' token counts, so nobody has to send it.
"""

import bisect
import dataclasses
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any, Protocol

from rlray.algorithms.aggregation import Episode
from rlray.buffer.messages import BatchPart
from rlray.buffer.service import BufferService
from rlray.data.chunks import split_by_size
from rlray.data.packed import PackedGroup, TokenCounts, count_tokens, unpack_group, unpack_segments
from rlray.data.segment import Segment
from rlray.data.trajectory import Group
from rlray.learner.ranks import Ranks

# A call's answer is copied on its way, and holds up the buffer meanwhile. This many tokens are 3 MiB.
TOKENS_PER_CALL = 2**18

# Runs a call of the buffer to its end, and returns its result.
Wait = Callable[[Coroutine[Any, Any, Any]], Any]


class TokenSource(Protocol):
    """Where a rank gets the tokens of a batch."""

    def counts(self, group: Group) -> TokenCounts: ...

    def segments(self, episodes: Sequence[Episode]) -> Iterator[list[Segment]]:
        """Yields the segments of each episode."""


class LocalTokens:
    """The TokenSource for groups that still have their segments."""

    def counts(self, group: Group) -> TokenCounts:
        return count_tokens(group)

    def segments(self, episodes: Sequence[Episode]) -> Iterator[list[Segment]]:
        return (episode.trajectory.segments for episode in episodes)


class BufferTokens:
    """The TokenSource for the groups that the buffer has just delivered."""

    def __init__(self, part: BatchPart, buffer: BufferService, wait: Wait) -> None:
        self._part = part
        self._buffer = buffer
        self._wait = wait

    def counts(self, group: Group) -> TokenCounts:
        return self._part.counts[group.id]

    def segments(self, episodes: Sequence[Episode]) -> Iterator[list[Segment]]:
        keys = [(episode.group.id, episode.index) for episode in episodes]
        for keys_of_call in split_into_calls(self._part, keys):
            yield from map(unpack_segments, self._wait(self._buffer.tokens(keys_of_call)))

    def with_tokens(self, summary: Group) -> Group:
        """Returns a group's summary, whose rewards may have been changed, with its segments and messages added."""
        packed: PackedGroup = self._wait(self._buffer.group(summary.id))
        return unpack_group(dataclasses.replace(packed, summary=summary))


def split_into_calls(part: BatchPart, keys: Sequence[tuple[int, int]]) -> Iterator[list[tuple[int, int]]]:
    """Yields the episodes, each given as its group id and its index, in lists of up to TOKENS_PER_CALL tokens."""

    def tokens_of(key: tuple[int, int]) -> int:
        group_id, index = key
        return part.counts[group_id].distinct[index]

    return split_by_size(keys, tokens_of, TOKENS_PER_CALL)


def load_share(
    episodes: Sequence[Episode], tokens: TokenSource, ranks: Ranks, shares_prefixes: bool
) -> Iterator[tuple[int, list[Segment]]]:
    """Yields the position in `episodes` and the segments of each episode that this rank computes.

    All ranks call this together.
    """
    # Each rank has made its own self-check. If they divided by different costs, their shares would overlap.
    all_share_prefixes = all(ranks.all_gather(shares_prefixes))
    share = divide(episodes, tokens, ranks.size, all_share_prefixes)[ranks.rank]
    return zip(share, tokens.segments(episodes[share.start : share.stop]), strict=True)


def divide(episodes: Sequence[Episode], tokens: TokenSource, ranks: int, shares_prefixes: bool) -> list[range]:
    """Cuts the episodes into one consecutive run for each rank, so that the busiest computes as few tokens as it can.

    A group's episodes are neighbours, so a group is split only at the end of a run.
    """
    if ranks == 1 or not episodes:
        return [range(len(episodes))] + [range(0)] * (ranks - 1)
    alone, added = _costs(episodes, tokens, shares_prefixes)

    def starts_under(limit: int) -> list[int]:
        starts = [0]
        load = alone[0]
        for position in range(1, len(episodes)):
            load += added[position]
            if load > limit:
                starts.append(position)
                load = alone[position]
        return starts

    lowest_limit = bisect.bisect_left(range(sum(added)), True, key=lambda limit: len(starts_under(limit)) <= ranks)
    bounds = starts_under(lowest_limit)
    bounds += [len(episodes)] * (ranks + 1 - len(bounds))
    return [range(bounds[rank], bounds[rank + 1]) for rank in range(ranks)]


def _costs(episodes: Sequence[Episode], tokens: TokenSource, shares_prefixes: bool) -> tuple[list[int], list[int]]:
    """Each episode's tokens as the first of a run, and the tokens that it adds after the episode before it."""
    alone = []
    added = []
    group = None
    for episode in episodes:
        first_of_group = episode.group is not group
        if first_of_group:
            group = episode.group
            counts = tokens.counts(group)
        if shares_prefixes:
            alone.append(counts.distinct[episode.index])
            added.append(alone[-1] if first_of_group else alone[-1] - counts.common)
        else:
            alone.append(counts.total[episode.index])
            added.append(alone[-1])
    return alone, added
