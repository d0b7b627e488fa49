"""Simulated actors around the real buffer, writer and checkpoints. A model's weights are the list of its steps.

They follow the protocol of `BufferService`, `LearnerLoop` and `Generator`, one simulated second at a time.
"""

import json
from collections import Counter, deque
from dataclasses import dataclass, field

from rlray.buffer.buffer import Buffer
from rlray.buffer.checkpoint import load_state
from rlray.buffer.messages import BufferState, Heartbeat, StepReport
from rlray.buffer.writer import RunWriter
from rlray.data.history import History
from rlray.data.trajectory import Group, Segment, Trajectory, Turn
from rlray.envs.tasks import RunTasks
from rlray.generator.results import result_of
from rlray.store.checkpoints import add_files, step_name
from rlray.store.run_folder import RunFolder
from rlray.weights.update import PolicyVersion, WeightUpdate

# The entry of a model's history that stands for the weights before training.
UNTRAINED = {"id": 0, "trained": [], "closed": []}


class BufferProcess:
    def __init__(self, spec, report):
        tasks = RunTasks(spec.config)
        self.buffer = Buffer(spec.config, tasks.training, tasks.evaluation, spec.restart_id)
        self.writer = RunWriter(spec.config, report)
        self.writes = deque()
        """What the writer's thread has yet to do."""
        self.checkpointed = -1

    def heartbeat(self, heartbeat, results, now):
        for lease_id, result in results.items():
            self.buffer.submit(lease_id, result, now)
        self.record_evaluations()
        assignment = self.buffer.heartbeat(heartbeat, now)
        self.buffer.expire(now)
        return assignment

    def checkpoint_saved(self, step):
        self.checkpointed = step
        self.record_evaluations()
        self.writes.append((self.writer.prune_checkpoints, self.buffer.evaluating))

    def record_evaluations(self):
        unrecorded = self.buffer.evaluating
        for evaluation in self.buffer.take_evaluations(self.checkpointed):
            unrecorded = unrecorded - {evaluation.version}
            self.writes.append((self.writer.record_evaluation, evaluation, unrecorded))

    def write_one(self):
        function, *arguments = self.writes.popleft()
        function(*arguments)


class LearnerProcess:
    """Rank 0. Its constructor restores the run."""

    def __init__(self, spec, service, new_id):
        self.config = spec.config
        self.restart_id = spec.restart_id
        self.service = service
        self.new_id = new_id
        self.folder = RunFolder(self.config.output)
        self.delivered = []
        self.publishing = None
        """The batch whose weights are being sent in the background."""
        self.saving = None
        """The history and the ledger that are being written in the background."""

        self.folder.begin_writing()
        checkpoint = self.folder.checkpoints.newest_intact()
        self.history = _history_in(checkpoint)
        service.writer.open(self.folder.claim)
        state = load_state(checkpoint.location) if checkpoint else BufferState()
        service.buffer.restore(state, False, service.writer.settings_changed_since(state.step))
        evaluated = service.writer.roll_back(state.step)
        self.checkpointed = self.step

        earlier = [each for each in self.folder.checkpoints.all() if each.step < self.step and each.evaluated]
        for source in [None, *earlier] if self.step else []:
            if len(_history_in(source)) - 1 not in evaluated:
                self._publish(_history_in(source), evaluate=True)
        due = checkpoint is None or checkpoint.evaluated or self.step == self.config.train.steps
        self._publish(self.history, due and self.step not in evaluated)
        service.checkpoint_saved(self.step)

    @property
    def step(self):
        return len(self.history) - 1

    @property
    def is_done(self):
        busy = self.publishing or self.saving or self.service.buffer.evaluating or self.service.writes
        return self.step == self.config.train.steps and not busy

    def train(self, now):
        """Trains what the buffer has for the next step. Returns whether that ended the step."""
        buffer = self.service.buffer
        step = self.step + 1
        if step > self.config.train.steps:
            return False
        for result in buffer.deliver(now):
            self._check_is_fresh(result, step)
            self.delivered.append(result.group_id)
        if not buffer.has_batch() or self.publishing or (self.saving and self._is_saved(step)):
            return False

        batch = buffer.finish_step(step, 1.0, now)
        assert sorted(self.delivered) == [result.group_id for result in batch.results], "a step trained other groups"
        assert len(self.delivered) == self.config.train.groups_per_step, "a batch is not full"
        closed = [result.group_id for result in batch.results + batch.rejected if not result.replayed]
        self.history = [*self.history, {"id": self.new_id(), "trained": sorted(self.delivered), "closed": closed}]
        self.delivered = []
        self.publishing = batch
        if self._is_saved(step):
            self.saving = (self.history, buffer.state())
        return True

    def finish_publishing(self):
        batch = self.publishing
        self.publishing = None
        self._publish(self.history, self._is_evaluated(batch.step))
        advantages = {result.group_id: [0.0] * len(result.packed.tokens) for result in batch.results}
        report = StepReport(batch.step, advantages, {"wait_seconds": 0.0})
        self.service.writes.append((self.service.writer.record_step, batch, report))

    def finish_saving(self):
        """Writes the snapshot and the checkpoint, unless their step has yet to be recorded."""
        history, state = self.saving
        if (self.publishing and self.publishing.step == state.step) or self.service.writes:
            return
        weights = json.dumps(history).encode()
        with (self.folder.snapshots / step_name(state.step)).draft() as snapshot:
            (snapshot / "weights").write(weights)

        def fill(draft):
            checksums = add_files(draft, lambda folder: (folder / "weights").write_bytes(weights))
            return checksums | self.service.writer.save_state(state, draft)

        self.folder.checkpoints.write(state.step, self._is_evaluated(state.step), fill)
        self.saving = None
        self.service.checkpoint_saved(state.step)

    def check_ledger(self):
        """Every group that was ever leased is either open or closed in these weights' history, exactly once."""
        state = self.service.buffer.state()
        closed = [group_id for step in self.history for group_id in step["closed"]]
        assert Counter([*closed, *state.steps]) == Counter(range(state.cursor)), "a task is lost or repeated"

    def _check_is_fresh(self, result, step):
        allowed = {each["id"] for each in self.history[max(0, step - 1 - self.config.train.max_staleness) :]}
        episodes = result.packed.summary.trajectories
        assert len(episodes) == self.config.train.group_size, "a group has the wrong size"
        assert set(episodes[0].extras["weights"]) <= allowed, "a group is too stale, or of weights that were undone"

    def _publish(self, history, evaluate):
        version = PolicyVersion(self.restart_id, len(history) - 1)
        self.service.buffer.publish(WeightUpdate(version, [history[-1]["id"]]), evaluate)

    def _is_evaluated(self, step):
        return step % self.config.eval.every == 0 or step == self.config.train.steps

    def _is_saved(self, step):
        return step % self.config.checkpoint.every == 0 or self._is_evaluated(step)


def _history_in(checkpoint):
    return json.loads((checkpoint.location / "weights").read()) if checkpoint else [UNTRAINED]


@dataclass
class GeneratorProcess:
    name: str
    serving: PolicyVersion | None = None
    weights_id: int | None = None
    loading: WeightUpdate | None = None
    running: dict = field(default_factory=dict)
    """For each lease, the lease and the (version, weights id) pairs that were served while it ran."""
    finished: dict = field(default_factory=dict)
    accidents: list = field(default_factory=list)
    """What will happen to its next heartbeats."""

    def heartbeat(self, capacity):
        """Returns a heartbeat with the results that go along."""
        episodes = sum(len(lease.seeds) for lease, _ in self.running.values())
        loading = self.loading.version if self.loading else None
        results = self.finished
        self.finished = {}
        return Heartbeat(self.name, self.serving, loading, frozenset(self.running), capacity - episodes), results

    def take(self, assignment):
        for revoked in assignment.revoked & self.running.keys():
            del self.running[revoked]
        for lease in assignment.leases:
            self.running[lease.id] = (lease, [(self.serving.number, self.weights_id)])
        if assignment.weights:
            self.loading = assignment.weights

    def finish_loading(self):
        self.serving = self.loading.version
        (self.weights_id,) = self.loading.refs
        self.loading = None
        for _, served in self.running.values():
            served.append((self.serving.number, self.weights_id))

    def finish_group(self, lease_id, fails):
        lease, served = self.running.pop(lease_id)
        group = Group(lease.task.id, lease.group_id, [], self.name, error=lease.error or ("failed" if fails else None))
        if group.error is None:
            segment = Segment()
            segment.add_context([1])
            segment.add_sampled([2] * len(served), [-1.0] * len(served), [version for version, _ in served])
            turns = [Turn(0, 1, segment.length, "stop")]
            extras = {"weights": [weights_id for _, weights_id in served]}
            for index, seed in enumerate(lease.seeds):
                group.trajectories.append(Trajectory(seed, History(), [segment], turns, "done", float(index), extras))
        self.finished[lease_id] = result_of(lease, group)
