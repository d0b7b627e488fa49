"""Who plays what, on which weights. Deterministic: the time comes in as an argument, and nothing here waits."""

import dataclasses
import itertools
import logging
import math
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass

from rlray.buffer.evaluation import Evaluation
from rlray.buffer.ledger import Ledger
from rlray.buffer.messages import Assignment, BufferState, Delivery, Heartbeat, Lease, LeaseId, Result
from rlray.config import Config
from rlray.data.task import Task, TaskSource, derive_seed
from rlray.errors import UserError
from rlray.weights.update import PolicyVersion, WeightUpdate

logger = logging.getLogger(__name__)


def other_tasks(config: Config, step: int) -> UserError:
    return UserError(
        "The training data differs from what the checkpoint was trained on. Restore it, or branch into "
        f"a new output with init_from={config.output}@{step}"
    )


@dataclass
class _Generator:
    state: Heartbeat
    seen: float
    leases: dict[LeaseId, Lease]


class Buffer:
    """One incarnation's buffer. A rollback makes a new one, which knows no older lease and so refuses them all."""

    def __init__(self, config: Config, tasks: TaskSource, held_out: Mapping[str, list[Task]], restart_id: int) -> None:
        self._config, self._tasks, self._restart_id = config, tasks, restart_id
        self.held_out = [(name, task) for name, members in held_out.items() for task in members]
        self._plays = {name: each.samples for name, each in config.eval_sets.items()}
        self._ledger: Ledger | None = None
        self._latest: WeightUpdate | None = None
        self._evaluations: dict[int, Evaluation] = {}
        self._generators: OrderedDict[str, _Generator] = OrderedDict()
        """The longest silent comes first. With the three below, a check-in need not look at every lease."""
        self._holders: dict[LeaseId, _Generator] = {}
        self._askers: set[str] = set()
        self._in_episode: set[str] = set()
        self._serials = itertools.count()
        self.revision = 0
        """Rises whenever a generator might get new orders."""

    @property
    def depth(self) -> int:
        return self._ledger.depth if self._ledger else 0

    def restore(self, cut: BufferState, branch: bool) -> None:
        """Opens training. A branch plays its open draws anew, since its reward and batch size may differ."""
        if cut.fingerprint not in (None, self._tasks.fingerprint):
            if not branch:
                raise other_tasks(self._config, cut.step)
            logger.warning("The tasks differ from those of init_from, so they start from their beginning.")
            cut = BufferState(cut.step)
        if branch:
            cut = dataclasses.replace(cut, steps=dict.fromkeys(cut.steps), results=[])
        self._ledger = Ledger(self._config, cut)

    def publish(self, snapshot: WeightUpdate, evaluate: bool) -> None:
        self._latest = snapshot
        self.revision += 1
        if evaluate:
            self._evaluations[snapshot.version.number] = Evaluation(snapshot, [name for name, _ in self.held_out])

    def can_deliver(self, step: int | None) -> bool:
        whole = step is not None and self._open_ledger().is_whole(step)
        return whole or any(not evaluation.outstanding for evaluation in self._evaluations.values())

    def collect(self, step: int | None) -> Delivery:
        batch = None if step is None else self._open_ledger().take(step)
        finished = [version for version, evaluation in self._evaluations.items() if not evaluation.outstanding]
        evaluations = [self._evaluations.pop(version).metrics() for version in finished]
        return Delivery(batch, evaluations, self._awaited(None if batch else step))

    def cut(self) -> BufferState:
        return self._open_ledger().cut(self._tasks.fingerprint)

    def heartbeat(self, state: Heartbeat, now: float) -> Assignment:
        generator = self._generators.setdefault(state.generator, _Generator(state, now, {}))
        generator.state, generator.seen = state, now
        self._generators.move_to_end(state.generator)
        for lease in generator.leases.keys() - state.held:
            self._release(self._end(lease))
        self._recount(generator)
        revoked = state.held - generator.leases.keys()

        serving, target = self._version(state.serving), self._target(generator)
        if target is None:
            return Assignment([], revoked, None)
        going_back = serving is not None and target.version.number < serving
        # Episodes in flight were admitted under the newer version, so they finish before an older one is loaded.
        move = state.loading is None and state.serving != target.version and not (going_back and generator.leases)
        leases = []
        if serving is not None and not going_back:
            loading = self._version(state.loading)
            if state.loading is None and not move:
                leases += self._lease_evaluation(generator, serving, state.room)
            if state.loading is None or (loading is not None and loading > serving):
                leases += self._lease_training(generator, serving, state.room - sum(len(e.seeds) for e in leases))
        busy = any(name != state.generator for name in self._in_episode)
        return Assignment(leases, revoked, target if move else None, busy)

    def submit(self, lease_id: LeaseId, result: Result) -> bool:
        """Files a result, or refuses it if its lease has ended."""
        if lease_id not in self._holders:
            return False
        lease = self._end(lease_id)
        if lease.evaluation:
            self._evaluations[lease.step].finish(result)
        else:
            self._open_ledger().finish(lease.step, result)
        return True

    def dismiss(self, name: str) -> None:
        """Forgets a generator and offers its leases again."""
        if generator := self._generators.pop(name, None):
            for lease in list(generator.leases):
                self._release(self._end(lease))
            self._askers.discard(name)
            self._in_episode.discard(name)
            self.revision += 1

    def expire(self, now: float) -> None:
        timeout = self._config.recovery.heartbeat_timeout
        for silent in list(itertools.takewhile(lambda each: now - each.seen > timeout, self._generators.values())):
            self.dismiss(silent.state.generator)

    def _open_ledger(self) -> Ledger:
        assert self._ledger is not None, "restore comes first"
        return self._ledger

    def _version(self, stamp: PolicyVersion | None) -> int | None:
        return stamp.number if stamp and stamp.restart_id == self._restart_id else None

    def _recount(self, generator: _Generator) -> None:
        state = generator.state
        (self._askers.add if state.room > 0 or generator.leases else self._askers.discard)(state.generator)
        (self._in_episode.add if state.in_episode else self._in_episode.discard)(state.generator)

    def _end(self, lease_id: LeaseId) -> Lease:
        holder = self._holders.pop(lease_id)
        lease = holder.leases.pop(lease_id)
        self._recount(holder)
        return lease

    def _release(self, lease: Lease) -> None:
        self.revision += 1
        if lease.evaluation:
            self._evaluations[lease.step].pending.add(lease.group_id)
        else:
            self._open_ledger().release(lease.group_id, lease.step)

    def _target(self, generator: _Generator) -> WeightUpdate | None:
        """The weights that a generator should serve: those of an evaluation that needs it, or else the latest."""
        for lease in generator.leases.values():
            if lease.evaluation:
                return self._evaluations[lease.step].snapshot
        serving = self._version(generator.state.serving)
        for version, evaluation in sorted(self._evaluations.items()):
            others = (other.state for other in self._generators.values() if other is not generator)
            served = (other.loading or other.serving for other in others)
            if evaluation.pending and (
                serving is None or serving <= version or evaluation.snapshot.version not in served
            ):
                return evaluation.snapshot
        return self._latest

    def _share(self, generator: _Generator, outstanding: int, evaluation: bool) -> int:
        """How many more leases it may take, so that the quickest to ask does not leave the others idle.

        Work for later steps is rounded up only once all have their even part. Otherwise the last to ask would get
        none of one step and twice as much of the next, which would then wait for them.
        """
        held = sum(lease.evaluation == evaluation for lease in generator.leases.values())
        even, remainder = divmod(outstanding, max(len(self._askers), 1))
        if remainder and not evaluation and outstanding > self._config.train.groups_per_step:
            others = (self._generators[name] for name in self._askers - {generator.state.generator})
            remainder = all(len(other.leases) >= even for other in others)
        return even + bool(remainder) - held

    def _lease_evaluation(self, generator: _Generator, version: int, room: int) -> list[Lease]:
        if (evaluation := self._evaluations.get(version)) is None:
            return []
        share = self._share(generator, evaluation.outstanding, evaluation=True)
        leases: list[Lease] = []
        while evaluation.pending and len(leases) < share and room > 0:
            name, task = self.held_out[draw := evaluation.lease()]
            leases.append(self._grant(generator, task, draw, version, name))
            room -= len(leases[-1].seeds)
        return leases

    def _lease_training(self, generator: _Generator, version: int, room: int) -> list[Lease]:
        if self._ledger is None:
            return []
        share = self._share(generator, self._ledger.outstanding(version), evaluation=False)
        count = min(math.ceil(room / self._config.train.group_size), share)
        leases: list[Lease] = []
        while len(leases) < count and (place := self._ledger.lease(version)):
            draw, step = place
            leases.append(self._grant(generator, self._tasks.task_at(draw), draw, step, None))
        return leases

    def _grant(self, generator: _Generator, task: Task, draw: int, step: int, eval_set: str | None) -> Lease:
        plays = self._config.train.group_size if eval_set is None else self._plays[eval_set]
        seeds = tuple(derive_seed(self._config.seed, task.id, task.seed, play) for play in range(plays))
        lease = Lease(LeaseId(self._restart_id, next(self._serials)), task, seeds, draw, step, eval_set)
        generator.leases[lease.id], self._holders[lease.id] = lease, generator
        return lease

    def _awaited(self, step: int | None) -> str:
        parts = [f"{e.outstanding} tasks of the evaluation of version {v}" for v, e in self._evaluations.items()]
        if step is not None:
            playing = [
                f"task {lease.task.id} on {name}"
                for name, generator in self._generators.items()
                for lease in generator.leases.values()
                if lease.step == step and not lease.evaluation
            ]
            parts.append(f"the batch of step {step} ({', '.join(playing[:4]) or 'no generator is playing it'})")
        return " and ".join(parts)
