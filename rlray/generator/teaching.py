"""What a generator asks of a teacher: its log-prob of every token that the student has sampled."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from rlray.data.packed import PackedSegments, pack_tokens
from rlray.data.trajectory import Group
from rlray.errors import TaskError

Logprobs = NDArray[np.float32]


class Teacher(Protocol):
    async def score(self, episodes: Sequence[PackedSegments]) -> list[Logprobs]:
        """For each segment of each episode, returns the log-probs of its sampled tokens, at temperature 1.

        A TaskError means that these episodes cannot be scored. While the teacher itself is down, the call waits.
        """


async def add_teacher_logprobs(teacher: Teacher, group: Group) -> None:
    segments = [segment for trajectory in group.trajectories for segment in trajectory.segments]
    for segment, logprobs in zip(segments, await teacher.score(pack_tokens(group)), strict=True):
        if len(logprobs) != segment.sampled_tokens or not np.isfinite(logprobs).all():
            raise TaskError("the teacher did not give a finite log-prob for each sampled token")
        segment.teacher_logprobs = logprobs
