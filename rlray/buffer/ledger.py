"""The ledger: for every training group, the step that it belongs to and how far it has come."""

import dataclasses
import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from rlray.buffer.messages import Batch, BufferState, Result
from rlray.config import Config, TrainConfig
from rlray.data.task import derive_seed
from rlray.errors import RunError

# Fewer failures than this never stop a run.
TOLERATED_FAILURES = 16


@dataclass
class _Step:
    """The groups of a step that has not been trained yet."""

    pending: set[int] = field(default_factory=set)
    """Group ids whose lease was lost. They are leased again first."""
    leased: set[int] = field(default_factory=set)
    ready: list[Result] = field(default_factory=list)
    rejected: list[Result] = field(default_factory=list)


class Ledger:
    """Fills each step's slots with group ids, in order. A group keeps its step until it is trained or rejected."""

    def __init__(self, config: Config, state: BufferState) -> None:
        self._train = config.train
        self._loss = config.loss
        self._replay = Replay(config.train, config.seed)
        self._replay.advance(state.step, [result for result in state.results if result.steps])
        self._last_taken = state.step
        self._cursor = state.cursor
        self._failures = 0
        self._steps: defaultdict[int, _Step] = defaultdict(_Step)
        self._delivered: set[int] = set()
        """The next step's groups that the learner has been given. They stay here until that step is trained."""
        self._backlog = sorted(group_id for group_id, step in state.steps.items() if step is None)
        """A heap of open group ids that have no step. There are some after a branch or a change of settings."""

        results = {result.group_id: result for result in state.results}
        self._finished_earlier = state.cursor - len(state.steps.keys() - results.keys())
        """How many groups were finished before the restore."""
        for group_id, step in state.steps.items():
            if step is None:
                continue
            if group_id in results:
                self._add_result(step, results[group_id])
            else:
                self._steps[step].pending.add(group_id)

    @property
    def depth(self) -> int:
        """The number of finished groups that wait for their step."""
        return sum(len(step.ready) for step in self._steps.values())

    @property
    def next_step(self) -> int:
        return self._last_taken + 1

    def outstanding(self, version: int, horizon: float) -> int:
        """The number of slots, leased or not, that a generator serving `version` could fill up to `horizon`."""
        return sum(max(0, slots - len(self._steps[step].ready)) for step, slots in self._admitted(version, horizon))

    def lease(self, version: int, horizon: float) -> tuple[int, int] | None:
        """The group id and the step that a generator serving `version` should run next, if there is one."""
        for step, slots in self._admitted(version, horizon):
            groups = self._steps[step]
            if len(groups.leased) + len(groups.ready) < slots:
                group_id = self._next_group_id(groups)
                groups.leased.add(group_id)
                return group_id, step
        return None

    def release(self, group_id: int, step: int) -> None:
        """Takes a lease back, so that the group is leased again for the same step."""
        self._steps[step].leased.remove(group_id)
        self._steps[step].pending.add(group_id)

    def finish(self, step: int, result: Result) -> None:
        """Accepts a leased group's result. Raises RunError if the results show that the run cannot go on."""
        if result.versions and step - 1 - result.versions[0] > self._train.max_staleness:
            raise RunError(f"A group for step {step} has tokens of version {result.versions[0]}, which is too old")
        self._steps[step].leased.remove(result.group_id)
        self._add_result(step, result)
        if result.problem is not None:
            self._failures += 1
            self._stop_if_most_fail(step, result.problem)
        elif result.flat:
            self._stop_if_all_are_flat(step)

    def rejects(self, result: Result) -> bool:
        """Whether another group has to take this one's slot."""
        return result.problem is not None or (result.flat and self._loss.replace_flat)

    def is_complete(self) -> bool:
        """Whether all groups of the next step are finished."""
        return len(self._steps[self.next_step].ready) >= self._slots(self.next_step)

    def undelivered(self) -> int:
        """The number of the next step's finished groups that the learner has not been given."""
        return len(self._steps[self.next_step].ready) + len(self._replay.chosen) - len(self._delivered)

    def deliver(self) -> list[Result]:
        """Returns the next step's finished groups that the learner has not been given yet."""
        finished = self._steps[self.next_step].ready + self._replay.chosen
        results = [result for result in finished if result.group_id not in self._delivered]
        self._delivered.update(result.group_id for result in results)
        return _by_group_id(results)

    def take(self, step: int) -> Batch:
        """Removes and returns the next step's batch, once the learner has trained all of it."""
        if step != self.next_step or len(self._delivered) != self._train.groups_per_step:
            raise RunError(f"Step {step} ended with {len(self._delivered)} groups of step {self.next_step}")
        self._delivered = set()
        groups = self._steps.pop(step)
        self._last_taken = step
        trained = []
        for result in groups.ready + self._replay.chosen:
            trained.append(dataclasses.replace(result, steps=(*result.steps, step)))
        self._replay.advance(step, trained)
        return Batch(step, _by_group_id(trained), _by_group_id(groups.rejected))

    def state(self, fingerprint: str) -> BufferState:
        """The state to save with the weights of the last step that was taken."""
        steps: dict[int, int | None] = dict.fromkeys(self._backlog)
        results = list(self._replay.kept)
        for step, groups in self._steps.items():
            steps |= dict.fromkeys([*groups.pending, *groups.leased], step)
            for result in groups.ready + groups.rejected:
                steps[result.group_id] = step
                # Tokens of a later version come from weights that a rollback would undo.
                if not result.versions or result.versions[1] <= self._last_taken:
                    results.append(result)
        return BufferState(self._last_taken, self._cursor, fingerprint, steps, results)

    def _admitted(self, version: int, horizon: float) -> Iterator[tuple[int, int]]:
        """Yields each open step that may still train tokens of `version`, with its number of slots up to `horizon`.

        Without replay, `max_staleness` is the bound.
        """
        last = min(version + 1 + self._replay.first_staleness, self._train.steps, horizon)
        for step in range(self.next_step, math.ceil(last) + 1):
            share = min(1, last - (step - 1))
            yield step, math.ceil(share * self._slots(step))

    def _slots(self, step: int) -> int:
        """The number of fresh groups that a step needs. The next step also gets the slots that replay left empty."""
        if step == self.next_step:
            return self._train.groups_per_step - len(self._replay.chosen)
        return self._replay.fresh_slots(step)

    def _next_group_id(self, groups: _Step) -> int:
        if groups.pending:
            group_id = min(groups.pending)
            groups.pending.remove(group_id)
            return group_id
        if self._backlog:
            return heapq.heappop(self._backlog)
        self._cursor += 1
        return self._cursor - 1

    def _add_result(self, step: int, result: Result) -> None:
        if self.rejects(result):
            self._steps[step].rejected.append(result)
        else:
            self._steps[step].ready.append(result)

    def _stop_if_all_are_flat(self, step: int) -> None:
        flat = sum(result.problem is None for result in self._steps[step].rejected)
        if flat > self._loss.max_flat * self._train.groups_per_step:
            raise RunError(
                f"Step {step} cannot fill its batch: {flat} groups were flat, with all their rewards equal, and "
                f"{len(self._steps[step].ready)} were not. The tasks are too easy or too hard for the model. "
                "Use other tasks, raise loss.max_flat, or set loss.replace_flat=false."
            )

    def _stop_if_most_fail(self, step: int, problem: str) -> None:
        # Failures tend to return first, so groups that are still running count as good.
        started = self._cursor - self._finished_earlier - len(self._backlog)
        if self._failures > max(TOLERATED_FAILURES, started / 2):
            raise RunError(f"Most tasks fail: {self._failures} of {started} so far. The last one: {problem}")
        in_step = sum(result.problem is not None for result in self._steps[step].rejected)
        if in_step > max(2 * TOLERATED_FAILURES, 3 * self._train.groups_per_step):
            raise RunError(f"Most tasks fail: {in_step} for step {step} alone. The last one: {problem}")


class Replay:
    """Chooses which trained groups are trained again.

    The choice depends only on the seed, the step and the groups, so a resumed run makes the same one.
    """

    def __init__(self, train: TrainConfig, seed: int) -> None:
        self._train = train
        self._seed = seed
        self._uses = min(train.max_uses, train.max_staleness + 1)
        self.first_staleness = train.max_staleness + 1 - self._uses
        """The highest staleness at a group's first step that leaves its other uses within `max_staleness`."""
        self.kept: list[Result] = []
        """The trained groups that may be used again."""
        self.chosen: list[Result] = []
        """The kept groups that are in the next batch."""

    def fresh_slots(self, step: int) -> int:
        """The fewest fresh groups in a step's batch. Over a run, one group in `max_uses` is fresh."""
        size = self._train.groups_per_step
        return math.ceil(step * size / self._uses) - math.ceil((step - 1) * size / self._uses)

    def advance(self, step: int, trained: Iterable[Result]) -> None:
        """Keeps the groups that `step` trained, and chooses those for the step after it."""
        latest = {result.group_id: result for result in [*self.kept, *trained]}
        ranked = []
        for result in latest.values():
            if not result.versions or len(result.steps) >= self._uses:
                continue
            oldest = result.versions[0]
            if step - oldest > self._train.max_staleness:
                continue
            if self._train.replay == "oldest":
                ranked.append((oldest, result.group_id))
            else:
                ranked.append((derive_seed(self._seed, "replay", step, result.group_id), result.group_id))
        self.kept = [latest[group_id] for _, group_id in sorted(ranked)]
        self.chosen = self.kept[: self._train.groups_per_step - self.fresh_slots(step + 1)]


def _by_group_id(results: list[Result]) -> list[Result]:
    return sorted(results, key=lambda result: result.group_id)
