"""The account of every training draw: which step it belongs to, and how far it has come."""

import dataclasses
import heapq
from collections import defaultdict
from dataclasses import dataclass, field

from rlray.buffer.messages import Batch, BufferState, Result
from rlray.buffer.replay import Replay
from rlray.config import Config
from rlray.errors import RunError

# Fewer failures than this never stop a run.
TOLERATED_FAILURES = 16


@dataclass
class _Step:
    pending: set[int] = field(default_factory=set)
    leased: set[int] = field(default_factory=set)
    ready: list[Result] = field(default_factory=list)
    rejected: list[Result] = field(default_factory=list)


class Ledger:
    """Draws fill the places of steps in order. A draw keeps its step until it is trained or rejected."""

    def __init__(self, config: Config, cut: BufferState) -> None:
        self._train, self._loss = config.train, config.loss
        self._replay = Replay(config.train, config.seed)
        self._replay.advance(cut.step, (result for result in cut.results if result.steps))
        self._taken = cut.step
        self._cursor = cut.cursor
        self._failures = 0
        self._steps: defaultdict[int, _Step] = defaultdict(_Step)
        self._backlog = sorted(draw for draw, step in cut.steps.items() if step is None)
        results = {result.group_id: result for result in cut.results}
        self._settled = cut.cursor - len(cut.steps.keys() - results.keys())
        """How many draws an earlier start has finished."""
        for draw, step in cut.steps.items():
            if step is not None and draw in results:
                self._file(step, results[draw])
            elif step is not None:
                self._steps[step].pending.add(draw)

    @property
    def depth(self) -> int:
        """The finished groups that wait for their step."""
        return sum(len(step.ready) for step in self._steps.values())

    def _admitted(self, version: int) -> range:
        """The open steps that may still train tokens of `version`."""
        return range(self._taken + 1, min(version + 1 + self._replay.first_staleness, self._train.steps) + 1)

    def _places(self, number: int) -> int:
        """For fresh groups. The next step also gets those that replay turned out not to fill."""
        if number == self._taken + 1:
            return self._train.groups_per_step - len(self._replay.chosen)
        return self._replay.fresh_places(number)

    def _unleased(self, number: int) -> int:
        step = self._steps[number]
        return self._places(number) - len(step.leased) - len(step.ready)

    def outstanding(self, version: int) -> int:
        """The places, leased or not, that a generator at `version` could fill."""
        return sum(self._places(number) - len(self._steps[number].ready) for number in self._admitted(version))

    def lease(self, version: int) -> tuple[int, int] | None:
        """The draw and the step that a generator at `version` should play next."""
        number = next((number for number in self._admitted(version) if self._unleased(number) > 0), None)
        if number is None:
            return None
        step = self._steps[number]
        if step.pending:
            draw = min(step.pending)
            step.pending.remove(draw)
        elif self._backlog:
            draw = heapq.heappop(self._backlog)
        else:
            draw, self._cursor = self._cursor, self._cursor + 1
        step.leased.add(draw)
        return draw, number

    def release(self, draw: int, step: int) -> None:
        self._steps[step].leased.remove(draw)
        self._steps[step].pending.add(draw)

    def finish(self, step: int, result: Result) -> None:
        if result.versions and step - 1 - result.versions[0] > self._train.max_staleness:
            raise RunError(f"A group for step {step} has tokens of version {result.versions[0]}, which is too old")
        self._steps[step].leased.remove(result.group_id)
        self._file(step, result)
        if result.problem is not None:
            self._failures += 1
            self._stop_if_most_fail(step, result.problem)
        elif result.flat:
            self._stop_if_all_are_flat(step)

    def _file(self, step: int, result: Result) -> None:
        rejected = result.problem is not None or (result.flat and self._loss.replace_flat)
        (self._steps[step].rejected if rejected else self._steps[step].ready).append(result)

    def _stop_if_all_are_flat(self, step: int) -> None:
        flat = sum(result.problem is None for result in self._steps[step].rejected)
        if flat > self._loss.max_flat * self._train.groups_per_step:
            raise RunError(
                f"Step {step} cannot fill its batch: {flat} groups were flat, with all their rewards equal, and "
                f"{len(self._steps[step].ready)} were not. The tasks are too easy or too hard for the model. "
                "Use other tasks, raise loss.max_flat, or set loss.replace_flat=false."
            )

    def _stop_if_most_fail(self, step: int, problem: str) -> None:
        # Failures tend to return first, so draws still in play count as good.
        drawn = self._cursor - self._settled - len(self._backlog)
        here = sum(result.problem is not None for result in self._steps[step].rejected)
        if self._failures > max(TOLERATED_FAILURES, drawn / 2):
            raise RunError(f"Most tasks fail: {self._failures} of {drawn} so far. The last one: {problem}")
        if here > max(2 * TOLERATED_FAILURES, 3 * self._train.groups_per_step):
            raise RunError(f"Most tasks fail: {here} for step {step} alone. The last one: {problem}")

    def is_whole(self, number: int) -> bool:
        return len(self._steps[number].ready) >= self._places(number)

    def take(self, number: int) -> Batch | None:
        """The next step's batch, once it is whole. It is given once."""
        if number != self._taken + 1:
            raise RunError(f"Step {number} was asked for after step {self._taken}")
        if not self.is_whole(number):
            return None
        step = self._steps.pop(number)
        self._taken = number
        trained = [dataclasses.replace(r, steps=(*r.steps, number)) for r in step.ready + self._replay.chosen]
        self._replay.advance(number, trained)
        return Batch(number, *(sorted(results, key=lambda r: r.group_id) for results in (trained, step.rejected)))

    def cut(self, fingerprint: str) -> BufferState:
        """The state to save with the weights of the last step taken."""
        steps: dict[int, int | None] = dict.fromkeys(self._backlog)
        results = list(self._replay.kept)
        for number, step in self._steps.items():
            finished = step.ready + step.rejected
            steps |= dict.fromkeys([*step.pending, *step.leased, *(result.group_id for result in finished)], number)
            results += [result for result in finished if not result.versions or result.versions[1] <= self._taken]
        return BufferState(self._taken, self._cursor, fingerprint, steps, results)
