"""Decides which generator runs which task, on which weights.

This is a pure state machine: the time comes in as an argument, and nothing here waits or touches a file.
"""

import dataclasses
import itertools
import logging
import math
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass

from rlray.buffer.evaluation import Evaluation
from rlray.buffer.ledger import Ledger
from rlray.buffer.messages import Assignment, Batch, BufferState, Heartbeat, Lease, LeaseId, Result, SetMetrics
from rlray.buffer.pacer import Pacer
from rlray.buffer.suspects import Suspects
from rlray.config import Config
from rlray.data.task import Task, TaskSource, derive_seed
from rlray.errors import RunError, UserError
from rlray.tasks.curriculum import Curriculum
from rlray.tasks.mix import continued_tasks
from rlray.weights.update import PolicyVersion, WeightUpdate

logger = logging.getLogger(__name__)
# How many running tasks `awaited` names.
TASKS_NAMED = 4
# When this many tasks in a row kill their generator, the fault is not theirs.
KILLERS_IN_A_ROW = 3


def other_tasks(config: Config, step: int) -> UserError:
    """The error for a resume whose tasks are not those of its checkpoint."""
    return UserError(
        "The training data differs from what the checkpoint was trained on. Restore it, or branch into "
        f"a new output with init_from={config.output}@{step}"
    )


def _smallest_part(config: Config) -> int:
    """The fewest groups that the learner takes at a time, unless they complete the batch."""
    train = config.train
    # Which groups make a mini-batch is known only once the batch is. By arrival, short episodes would come first.
    # Demonstrations are there at once, and share the most prefixes when they are trained together.
    if train.updates_per_step > 1 or not config.learner.stream or config.imitates:
        return train.groups_per_step
    # A pass takes as long if some ranks have no episode.
    return min(train.groups_per_step, math.ceil(config.learner.workers / train.group_size))


@dataclass
class _Generator:
    heartbeat: Heartbeat
    """Its latest."""
    last_seen: float
    leases: dict[LeaseId, Lease]


class Buffer:
    """The buffer of one restart. A rollback makes a new one, which knows no older lease and so refuses them all."""

    def __init__(self, config: Config, tasks: TaskSource, held_out: Mapping[str, list[Task]], restart_id: int) -> None:
        """`held_out` has the tasks of each evaluation set."""
        self._config = config
        self._tasks = tasks
        self._curriculum = Curriculum(config, tasks)
        self._restart_id = restart_id
        self.held_out = [(name, task) for name, members in held_out.items() for task in members]
        """The evaluation set and the task of each of an evaluation's group ids."""
        self._eval_group_sizes = {name: eval_set.samples for name, eval_set in config.eval_sets.items()}
        self._ledger: Ledger | None = None
        self._smallest_part = _smallest_part(config)
        self._pacer = Pacer(config.train.max_staleness, self._smallest_part / config.train.groups_per_step)
        self._wave_opened: dict[LeaseId, float] = {}
        """For each training lease, the time from which its lead time counts."""
        self.gather_until = -math.inf
        """The time until which the next step's finished groups wait for more."""
        self._latest: WeightUpdate | None = None
        self._evaluations: dict[int, Evaluation] = {}
        """By weight version."""
        self._generators: OrderedDict[str, _Generator] = OrderedDict()
        """By name. The one that has been silent longest comes first."""
        self._holders: dict[LeaseId, _Generator] = {}
        self._active: set[str] = set()
        """The generators that hold leases or want some. The open work is divided among them."""
        self._expired: dict[str, list[Lease]] = {}
        """What each silent generator was running, until it is heard of again or known to be dead."""
        self.suspects = Suspects()
        self._serials = itertools.count()
        self.revision = 0
        """Rises whenever a generator might get a new assignment."""

    @property
    def depth(self) -> int:
        """The number of finished groups that wait for their step."""
        return self._ledger.depth if self._ledger else 0

    @property
    def evaluating(self) -> set[int]:
        """The weight versions whose evaluation has begun and has not been taken."""
        return set(self._evaluations)

    def restore(self, state: BufferState, branch: bool, settings_changed: bool = False) -> None:
        """Starts training from a checkpoint's state.

        In a branch, or if settings have changed since the checkpoint, the open groups are run again: their reward,
        their size and their step may now differ. The groups that were kept for replay are dropped.
        """
        if state.step > self._config.train.steps:
            raise UserError(f"train.steps is {self._config.train.steps}, but the checkpoint is at step {state.step}")
        tasks = continued_tasks(self._tasks, state.fingerprint, state.cursor)
        if tasks is not None:
            self._tasks = tasks
        elif branch:
            logger.warning("The tasks differ from those of init_from, so they start from their beginning.")
            state = BufferState(state.step)
        else:
            raise other_tasks(self._config, state.step)
        if branch or settings_changed:
            state = dataclasses.replace(state, steps=dict.fromkeys(state.steps), results=[])
        self._curriculum.restore(state.curriculum)
        self._ledger = Ledger(self._config, state)

    def state(self) -> BufferState:
        state = self._restored_ledger().state(self._tasks.fingerprint)
        return dataclasses.replace(state, curriculum=self._curriculum.state())

    def publish(self, update: WeightUpdate, evaluate: bool, losses: SetMetrics | None = None) -> None:
        """Makes `update` the weights that generators should serve. With `evaluate`, also starts its evaluation."""
        self._latest = update
        self.revision += 1
        if evaluate:
            self._evaluations[update.version.number] = Evaluation(update, [name for name, _ in self.held_out], losses)

    def has_batch(self) -> bool:
        """Whether all groups of the next step are finished."""
        return self._restored_ledger().is_complete()

    def has_part(self) -> bool:
        """Whether the next step has enough finished groups for the learner to go on."""
        return self.has_batch() or self._restored_ledger().undelivered() >= self._smallest_part

    def deliver(self, now: float) -> list[Result]:
        """Returns the groups that the learner should train next. It may be none, while they wait for more."""
        if self.has_batch() or (self.has_part() and now >= self.gather_until):
            return self._restored_ledger().deliver()
        return []

    def finish_step(self, step: int, train_seconds: float, now: float) -> Batch:
        """Removes and returns the batch that the learner has just trained."""
        batch = self._restored_ledger().take(step)
        self._pacer.step_finished(step, train_seconds, now)
        self.gather_until = -math.inf
        if self._config.curriculum.type == "uniform":
            return batch
        rewards = {result.group_id: result.packed.summary.rewards for result in batch.results + batch.rejected}
        return dataclasses.replace(batch, curriculum=self._curriculum.observe(rewards))

    def take_evaluations(self, up_to: float = math.inf) -> list[Evaluation]:
        """Removes and returns the finished evaluations of versions up to `up_to`."""
        finished = []
        for version, evaluation in list(self._evaluations.items()):
            if version <= up_to and not evaluation.outstanding:
                finished.append(self._evaluations.pop(version))
        return finished

    def awaited(self, step: int | None) -> str:
        """Describes the running evaluations and, if a step is given, the tasks that its batch still waits for."""
        parts = []
        for version, evaluation in self._evaluations.items():
            parts.append(f"{evaluation.outstanding} tasks of the evaluation of version {version}")
        if step is not None:
            running = []
            for name, generator in self._generators.items():
                for lease in generator.leases.values():
                    if lease.step == step and not lease.evaluation:
                        running.append(f"task {lease.task.id} on {name}")
            tasks = ", ".join(running[:TASKS_NAMED]) or "no generator is running it"
            parts.append(f"the batch of step {step} ({tasks})")
        return " and ".join(parts)

    def heartbeat(self, heartbeat: Heartbeat, now: float) -> Assignment:
        """Renews the leases that a generator still holds, and assigns it weights and further leases."""
        generator = self._generators.setdefault(heartbeat.generator, _Generator(heartbeat, now, {}))
        self._expired.pop(heartbeat.generator, None)
        generator.heartbeat = heartbeat
        generator.last_seen = now
        self._generators.move_to_end(heartbeat.generator)
        for lost in generator.leases.keys() - heartbeat.held:
            self._release(self._end_lease(lost))
        self._update_active(generator)
        revoked = heartbeat.held - generator.leases.keys()

        target = self._target_weights(generator)
        if target is None:
            return Assignment([], revoked, None)
        serving = self._number(heartbeat.serving)
        loading = self._number(heartbeat.loading)
        is_loading = heartbeat.loading is not None
        going_back = serving is not None and target.version.number < serving
        # Running episodes were admitted under the newer version, so they finish before an older one is loaded.
        must_drain = going_back and bool(generator.leases)
        should_load = not is_loading and heartbeat.serving != target.version and not must_drain
        is_changing = is_loading or should_load

        leases = []
        if serving is not None and not going_back:
            if not is_changing:
                leases += self._lease_evaluation(generator, serving, heartbeat.capacity)
            if not is_loading or (loading is not None and loading > serving):
                capacity = heartbeat.capacity - sum(len(lease.seeds) for lease in leases)
                # While an evaluation holds a generator back, the newest version's wave is leased on older weights.
                wave = self._latest.version.number if self._latest and not is_changing else serving
                leases += self._lease_training(generator, serving, wave, capacity, now)
        return Assignment(leases, revoked, target if should_load else None)

    def submit(self, lease_id: LeaseId, result: Result, now: float) -> bool:
        """Accepts a result and returns True, unless its lease has ended."""
        if lease_id not in self._holders:
            return False
        wave_opened = self._wave_opened.get(lease_id, now)
        lease = self._end_lease(lease_id)
        self.suspects.task_finished(lease)
        if lease.evaluation:
            self._evaluations[lease.step].finish(result)
            return True

        ledger = self._restored_ledger()
        if ledger.rejects(result):
            self.revision += 1
        elif lease.step == ledger.next_step and not ledger.undelivered():
            self.gather_until = now + self._pacer.gather_seconds
        self._pacer.group_finished(lease.step, now - wave_opened)
        ledger.finish(lease.step, result)
        return True

    def dismiss(self, name: str, cause_of_death: str | None = None) -> None:
        """Forgets a generator, and offers its leases to the others. If it has died, they become suspects.

        Raises a RunError if generators die whatever they run.
        """
        leases = self._take_back_leases(name) or self._expired.pop(name, [])
        if cause_of_death is None:
            return
        killer = self.suspects.generator_died(leases, cause_of_death)
        if killer is None:
            return
        if self.suspects.found_in_a_row >= KILLERS_IN_A_ROW:
            raise RunError(f"Generators die on one task after the other. On task {killer.task.id}: {cause_of_death}")
        logger.warning("Task %s keeps killing its generator, and is set aside from now on.", killer.task.id)

    def expire(self, now: float) -> None:
        """Dismisses the generators that have been silent for `recovery.heartbeat_timeout`."""
        while self._generators:
            name, generator = next(iter(self._generators.items()))
            if now - generator.last_seen <= self._config.recovery.heartbeat_timeout:
                break
            self._expired[name] = self._take_back_leases(name)

    def _take_back_leases(self, name: str) -> list[Lease]:
        generator = self._generators.pop(name, None)
        if generator is None:
            return []
        leases = list(generator.leases.values())
        for lease in leases:
            self._release(self._end_lease(lease.id))
        self._active.discard(name)
        self.revision += 1
        return leases

    def _restored_ledger(self) -> Ledger:
        assert self._ledger is not None, "restore comes first"
        return self._ledger

    def _number(self, version: PolicyVersion | None) -> int | None:
        """A version's number, or None if it comes from before the last rollback."""
        if version is None or version.restart_id != self._restart_id:
            return None
        return version.number

    def _update_active(self, generator: _Generator) -> None:
        if generator.heartbeat.capacity > 0 or generator.leases:
            self._active.add(generator.heartbeat.generator)
        else:
            self._active.discard(generator.heartbeat.generator)

    def _end_lease(self, lease_id: LeaseId) -> Lease:
        holder = self._holders.pop(lease_id)
        lease = holder.leases.pop(lease_id)
        self._wave_opened.pop(lease_id, None)
        self._update_active(holder)
        return lease

    def _release(self, lease: Lease) -> None:
        """Offers the task of an ended lease again."""
        self.revision += 1
        if lease.evaluation:
            self._evaluations[lease.step].pending.add(lease.group_id)
        else:
            self._restored_ledger().release(lease.group_id, lease.step)

    def _target_weights(self, generator: _Generator) -> WeightUpdate | None:
        """The weights that a generator should serve: those of an evaluation that needs it, or else the latest."""
        for lease in generator.leases.values():
            if lease.evaluation:
                return self._evaluations[lease.step].weights
        serving = self._number(generator.heartbeat.serving)
        for version, evaluation in sorted(self._evaluations.items()):
            if not evaluation.pending:
                continue
            # A generator that is past this version goes back to it only if no other one serves it.
            if serving is None or serving <= version or not self._served_by_another(evaluation.weights, generator):
                return evaluation.weights
        return self._latest

    def _served_by_another(self, weights: WeightUpdate, generator: _Generator) -> bool:
        others = (other.heartbeat for other in self._generators.values() if other is not generator)
        return any((other.loading or other.serving) == weights.version for other in others)

    def _allowance(self, generator: _Generator, outstanding: int, evaluation: bool) -> int:
        """How many more leases a generator may take, so that the quickest to ask does not leave the others idle.

        Work for later steps is rounded up only once all generators have their even part. Otherwise the last to ask
        would get none of one step and twice as much of the next, which would then wait for it.
        """
        held = sum(lease.evaluation == evaluation for lease in generator.leases.values())
        even, remainder = divmod(outstanding, max(len(self._active), 1))
        round_up = remainder > 0
        if round_up and not evaluation and outstanding > self._config.train.groups_per_step:
            others = self._active - {generator.heartbeat.generator}
            round_up = all(len(self._generators[name].leases) >= even for name in others)
        return even + int(round_up) - held

    def _lease_evaluation(self, generator: _Generator, version: int, capacity: int) -> list[Lease]:
        evaluation = self._evaluations.get(version)
        if evaluation is None:
            return []
        allowance = self._allowance(generator, evaluation.outstanding, evaluation=True)
        leases: list[Lease] = []
        while evaluation.pending and len(leases) < allowance and capacity > 0:
            group_id = evaluation.lease()
            eval_set, task = self.held_out[group_id]
            if not self._may_run(generator, task, eval_set):
                evaluation.pending.add(group_id)
                break
            lease = self._grant(generator, task, group_id, version, eval_set)
            leases.append(lease)
            capacity -= len(lease.seeds)
        return leases

    def _lease_training(self, generator: _Generator, version: int, wave: int, capacity: int, now: float) -> list[Lease]:
        """Leases groups to be sampled by `version`, as far as the wave of the version `wave` reaches."""
        if self._ledger is None:
            return []
        horizon = self._pacer.horizon(wave)
        allowance = self._allowance(generator, self._ledger.outstanding(version, horizon), evaluation=False)
        wanted = math.ceil(capacity / self._config.train.group_size)
        leases: list[Lease] = []
        for _ in range(min(wanted, allowance)):
            slot = self._ledger.lease(version, horizon)
            if slot is None:
                break
            group_id, step = slot
            task = self._curriculum.task_for(group_id, self._tasks.task_at(group_id))
            if not self._may_run(generator, task, None):
                self._ledger.release(group_id, step)
                break
            lease = self._grant(generator, task, group_id, step, None)
            self._wave_opened[lease.id] = self._pacer.opened(wave, now)
            leases.append(lease)
        return leases

    def _may_run(self, generator: _Generator, task: Task, eval_set: str | None) -> bool:
        """Whether the task may join those that a generator has. A suspect waits until one has finished all others."""
        if not generator.leases:
            return True
        first = next(iter(generator.leases.values()))
        return not (self.suspects.runs_alone(task, eval_set) or self.suspects.runs_alone(first.task, first.eval_set))

    def _grant(self, generator: _Generator, task: Task, group_id: int, step: int, eval_set: str | None) -> Lease:
        size = self._config.train.group_size if eval_set is None else self._eval_group_sizes[eval_set]
        seeds = tuple(derive_seed(self._config.seed, task.id, task.seed, index) for index in range(size))
        lease_id = LeaseId(self._restart_id, next(self._serials))
        lease = Lease(lease_id, task, seeds, group_id, step, eval_set, self.suspects.verdict(task, eval_set))
        generator.leases[lease.id] = lease
        self._holders[lease.id] = generator
        return lease
