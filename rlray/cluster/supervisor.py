"""Decides how to keep a run's actors alive: which to start, which to replace, and when the run has ended.

This is a pure state machine. Observations and the time go in, and decisions come out. `RaySupervisor` gathers the
observations and carries out the decisions.
"""

import itertools
import logging
from typing import Any

from rlray.cluster.member import Member, RestartBudget, ShownLines
from rlray.cluster.messages import (
    ActorSpec,
    AttachToBuffer,
    Decision,
    DismissGenerator,
    Exit,
    Fail,
    KillActor,
    Log,
    Mode,
    Observation,
    Poll,
    ReportMetrics,
    ReserveForLearner,
    RestartServer,
    Role,
    SetReceivers,
    SetTeachers,
    StartActor,
    StartEngine,
    StopActor,
    Survey,
)
from rlray.cluster.resources import Capacity, Node
from rlray.config import Config
from rlray.errors import RunError

# The core's name in the restart budget and its error.
CORE = "learner or the buffer"
# Seconds for which the learner waits for its resources before the supervisor looks for others.
PLACEMENT_PATIENCE = 10


class Supervisor:
    """Supervises the core, the generators and the teachers.

    The core is the buffer and the learner's ranks. If one of them fails, all come back from the last checkpoint. Each
    generator and teacher has a numbered slot and is replaced alone. Its successor takes the slot and its restart count.
    """

    def __init__(self, config: Config, mode: Mode, claim: str, capacity: Capacity, server_urls: list[str]) -> None:
        self.outcome: str | None = None
        """`done` or `stopped`, once the run has ended without an error."""
        self.restarts = 0
        self._config = config
        self._mode = mode
        self._claim = claim
        self._capacity = capacity
        self._server_urls = server_urls
        self._budget = RestartBudget(config.recovery.max_restarts)
        self._decisions: list[Decision] = []

        self._core: list[Member] = []  # The buffer, and then the ranks in order.
        self._restart_id = 0
        self._learner_nodes: list[str] = []  # The nodes to which the ranks are pinned, if any.
        self._learner_placed = False
        self._receivers: list[str] = []  # The generators that rank 0 has been told of.

        self._generators: dict[int, Member] = {}  # By slot.
        self._leaving: list[Member] = []  # Generators that have lost their slot and are finishing their episodes.
        self._generator_numbers = itertools.count()
        self._automatic_count = config.generators.count == "auto"
        self._slots = capacity.automatic_count if self._automatic_count else int(config.generators.count)
        self._code_checked = False
        self._killers = 0  # How many tasks the buffer has found to kill their generator.

        self._teachers: dict[int, Member] = {}  # By slot.
        self._teacher_numbers = itertools.count()

        self._shown_lines = ShownLines()

        self._furthest_step = 0
        self._progress_at = 0.0  # When the core last made progress, or a step or an evaluation ended.
        self._capacity_at = 0.0  # When the learner and one generator last had their resources.
        self._final_exit: Exit | None = None  # The exit that ends the run, once there is one.
        self._final_buffer_answer = 0
        self._final_write_deadline = 0.0

    @property
    def members(self) -> list[Member]:
        return [*self._core, *self._teachers.values(), *self._all_generators]

    @property
    def _all_generators(self) -> list[Member]:
        return [*self._generators.values(), *self._leaving]

    @property
    def _buffer(self) -> Member:
        return self._core[0]

    @property
    def _ranks(self) -> list[Member]:
        return self._core[1:]

    @property
    def _leader(self) -> Member:
        """The actor whose end is the run's end: rank 0, or the buffer in an evaluation."""
        return self._ranks[0] if self._ranks else self._buffer

    def status(self) -> dict[str, Any]:
        """The content of status.json. Its `step` is None until the learner has restored it."""
        if self._leader.stopping:
            state = "stopping"
        elif self._leader.ready:
            state = "running"
        else:
            state = "starting"
        return {
            "state": state,
            "step": self._leader.state.version,
            "steps": self._config.train.steps,
            "restarts": self.restarts,
            "actors": [member.status() for member in self.members if member.health],
            "starting": [
                {"role": member.shown_role, "name": member.name} for member in self.members if not member.health
            ],
        }

    def start(self, now: float) -> list[Decision]:
        """Starts the core. The generators follow in `update`."""
        self._capacity_at = now
        if self._capacity.needs.ranks:
            # On the layout's nodes, so that its generators fit too. Without a layout, wherever Ray finds capacity.
            layout = self._capacity.layout
            self._reserve_for_learner(layout.ranks if layout else [])
        self._start_core(now)
        return self._take_decisions()

    def update(self, observation: Observation, now: float) -> list[Decision]:
        """Takes in what has happened since the last update, and decides what to do about it."""
        if self.outcome is not None:
            return []
        self._learner_placed = observation.learner_placed
        for member in self.members:
            self._record(member, observation.polls.get(member.name, Poll()), now)
        self._extend_deadlines(now)
        self._find_final_exit(now)
        if self._final_exit is not None:
            self._end_after_last_metrics(self._final_exit, now)
        else:
            try:
                self._supervise(observation, now)
            except RunError as error:
                self._decisions.append(Fail(error))
        return self._take_decisions()

    def scale(self, count: int, nodes: list[Node], now: float) -> list[Decision]:
        """Sets the number of generators. Raises NoCapacityError if they do not fit on `nodes`.

        The generators in the highest slots leave, each after finishing its episodes.

        This ends the growth of `generators.count: auto`. It is not recorded, so the next start follows the config.
        """
        if count > self._slots:
            self._capacity.update(nodes)
            self._capacity.check(count)
        self._slots = count
        self._automatic_count = False
        for slot in list(self._generators):
            if slot >= count:
                generator = self._generators.pop(slot)
                self._stop(generator, now)
                self._leaving.append(generator)
        return self._take_decisions()

    def stop(self, now: float) -> list[Decision]:
        """Has the learner write a checkpoint and end. If it is still starting, the run ends at once."""
        if self._final_exit is not None or self._leader.stopping:
            return []
        if self._leader.ready:
            self._decisions.append(Log(logging.INFO, "Stopping after a checkpoint. A second Ctrl-C stops at once."))
            self._stop(self._leader, now)
        else:
            self.outcome = "stopped"
        return self._take_decisions()

    def _supervise(self, observation: Observation, now: float) -> None:
        if observation.survey:
            self._review_capacity(observation.survey, now)
        for member in self.members:
            member.check_deadlines(now)
        self._supervise_core(now)
        if self.outcome is not None:
            return
        self._supervise_teachers(now)
        self._supervise_generators(now)
        for url, failure in observation.failed_servers.items():
            self._count_restart(_server_part(url), failure, "Restarting the environment's server")
            self._decisions.append(RestartServer(url))
        self._connect_actors(now)
        self._start_engines_in_turn(now)

    def _record(self, member: Member, poll: Poll, now: float) -> None:
        """Updates a member's record, and passes on the metrics rows and log lines that it has reported."""
        member.record(poll, now)
        if poll.health is None:
            return
        for event in poll.health.events:
            if isinstance(event, dict):
                self._record_metrics(event, now)
                continue
            level, text = event
            if self._shown_lines.admit(member, level, text):
                self._decisions.append(Log(level, text))

    def _record_metrics(self, row: dict[str, Any], now: float) -> None:
        """Reports a row. A step that the run has never reached before gives the working parts their restarts back."""
        self._decisions.append(ReportMetrics(row))
        self._progress_at = now
        if row["kind"] != "train" or row["step"] <= self._furthest_step:
            return
        self._furthest_step = row["step"]
        self._budget.reset(CORE)
        for url in self._server_urls:
            self._budget.reset(_server_part(url))
        for slot, generator in self._generators.items():
            if generator.state.version is not None:
                self._budget.reset(_generator_part(slot))
        for slot, teacher in self._teachers.items():
            if teacher.ready:
                self._budget.reset(_teacher_part(slot))

    def _extend_deadlines(self, now: float) -> None:
        """Counts deadlines from the latest progress, so that they hold for a model of any size.

        One actor's progress counts for others, which may be waiting for it: ranks for each other and for the buffer,
        and the actors of a node for the one that downloads the model.
        """
        starting = [member for member in self.members if not member.ready]
        if any(member.made_progress for member in starting):
            for member in starting:
                member.reset_start_deadline(now)
        if any(member.made_progress for member in self._core):
            self._progress_at = now
            if self._leader.stopping:
                self._leader.set_stop_deadline(now)

    def _find_final_exit(self, now: float) -> None:
        """Looks for an exit that ends the run: any actor's error, or else the leader's finished work."""
        if self._final_exit is not None:
            return
        exits = [member.exit for member in self.members if member.exit and member.exit.kind == "error"]
        if self._leader.exit and self._leader.exit.kind != "crash":
            exits.append(self._leader.exit)
        if exits:
            self._final_exit = exits[0]
            # The buffer's outstanding health check may be older than this exit. The one after it cannot be.
            self._final_buffer_answer = self._buffer.answers + 2
            self._final_write_deadline = now + self._config.recovery.stop_timeout

    def _end_after_last_metrics(self, final_exit: Exit, now: float) -> None:
        """Ends the run once the buffer, which writes and reports the steps' records, has none left."""
        buffer = self._buffer
        buffer.check_deadlines(now)
        answer_is_stale = buffer.answers < self._final_buffer_answer
        still_writing = buffer.state.writing and now <= self._final_write_deadline
        if buffer.ready and buffer.exit is None and (answer_is_stale or still_writing):
            return
        if final_exit.error is not None:
            self._decisions.append(Fail(final_exit.error))
        else:
            self.outcome = final_exit.kind

    def _review_capacity(self, survey: Survey, now: float) -> None:
        """Follows the nodes. Generators and teachers may wait for resources for ever, while one of each has its own."""
        self._capacity.update(survey.nodes)
        if self._automatic_count:
            self._slots = max(self._slots, self._capacity.automatic_count)

        learner_waits = bool(self._ranks) and not self._leader.ready and not self._learner_placed
        learner_waited_long = learner_waits and now - self._capacity_at > PLACEMENT_PATIENCE
        # A long wait for pinned nodes means that another job has taken them.
        if self._learner_nodes and (learner_waited_long or not self._capacity.has_nodes(self._learner_nodes)):
            self._move_learner(now)
            return

        generators = self._all_generators
        waiting = [member for member in generators if member.name in survey.unplaced and not member.health]
        all_generators_wait = bool(waiting) and len(waiting) == len(generators)
        teachers = list(self._teachers.values())
        waiting_teachers = [member for member in teachers if member.name in survey.unplaced and not member.health]
        all_teachers_wait = bool(teachers) and waiting_teachers == teachers
        teachers_waited_long = all_teachers_wait and now - self._capacity_at > PLACEMENT_PATIENCE
        if (learner_waited_long or teachers_waited_long) and self._capacity.layout and len(waiting) < len(generators):
            # The nodes could hold the run, but generators have taken what another role needs.
            role = "learner" if learner_waited_long else "teacher"
            self._warn(f"The {role} has no capacity, so the generators start again around it.")
            while self._generators:
                self._retire(self._generators.popitem()[1])

        if learner_waits:
            waiting.extend(self._ranks)
        for member in waiting + waiting_teachers:
            member.reset_start_deadline(now)
        if learner_waits or all_generators_wait or all_teachers_wait:
            self._check_capacity_deadline(now)
        else:
            self._capacity_at = now

    def _check_capacity_deadline(self, now: float) -> None:
        key = "cluster.wait" if self._config.cluster.wait else "recovery.start_timeout"
        limit = self._config.cluster.wait or self._config.recovery.start_timeout
        if now - self._capacity_at > limit:
            raise RunError(
                f"The cluster has had no capacity for {limit:g} s ({key}). {self._capacity.describe_shortage()}"
            )

    def _reserve_for_learner(self, nodes: list[str]) -> None:
        self._learner_nodes = nodes
        self._learner_placed = False
        self._decisions.append(ReserveForLearner(nodes))

    def _move_learner(self, now: float) -> None:
        """Restarts the core with the ranks on any nodes that Ray finds."""
        # Ranks that have never answered lose nothing. If their node has died, that restart has been counted already.
        if any(rank.health for rank in self._ranks):
            self._count_restart(CORE, "the learner's node is gone or taken", "Going back to the last checkpoint")
        self._kill_core()
        self._reserve_for_learner([])
        self._start_core(now)

    def _supervise_core(self, now: float) -> None:
        leader = self._leader
        failures = [str(member.exit.error) for member in self._core if member.exit and member.exit.kind == "crash"]
        timeout = self._config.recovery.progress_timeout
        if not leader.ready or not any(generator.ready for generator in self._generators.values()):
            self._progress_at = now  # The start timeout applies instead.
        elif now - self._progress_at > timeout:
            activity = leader.state.activity
            failures.append(f"the {leader.name} is still {activity} after {timeout:g} s (recovery.progress_timeout)")

        if leader.stopping and (failures or leader.missed_stop_deadline(now)):
            self._warn("No checkpoint could be written in time. The run will resume from the one before.")
            self.outcome = "stopped"
        elif failures:
            self._count_restart(CORE, failures[0], "Going back to the last checkpoint")
            self._kill_core()
            self._start_core(now)

    def _start_core(self, now: float) -> None:
        self._restart_id += 1
        self._shown_lines.forget_startup()
        self._progress_at = now
        self._receivers = []
        self._core = [self._start_actor("buffer", "buffer", now)]
        for rank in range(self._capacity.needs.ranks):
            name = f"learner-{rank}" if rank else "learner"
            self._core.append(self._start_actor("learner", name, now, rank))

    def _kill_core(self) -> None:
        self._decisions.extend(KillActor(member.name) for member in self._core)

    @property
    def _learner_goes_first(self) -> bool:
        """If all would fit, the learner gets its resources first. Otherwise another actor might take them."""
        return bool(self._ranks and self._capacity.layout and not self._learner_placed)

    def _supervise_teachers(self, now: float) -> None:
        for slot, teacher in list(self._teachers.items()):
            if teacher.exit:
                self._count_restart(_teacher_part(slot), str(teacher.exit.error), f"Replacing {teacher.name}")
                self._decisions.append(KillActor(self._teachers.pop(slot).name))
        for slot in range(self._capacity.needs.teachers):
            if slot not in self._teachers and not self._learner_goes_first:
                self._teachers[slot] = self._start_actor("teacher", f"teacher-{next(self._teacher_numbers)}", now)

    def _supervise_generators(self, now: float) -> None:
        if self._buffer.state.killers > self._killers:  # The deaths so far are explained, and will not recur.
            for slot in range(self._slots):
                self._budget.reset(_generator_part(slot))
        self._killers = self._buffer.state.killers
        for slot, generator in list(self._generators.items()):
            if generator.exit:
                self._count_restart(_generator_part(slot), str(generator.exit.error), f"Replacing {generator.name}")
                self._retire(self._generators.pop(slot), cause_of_death=str(generator.exit.error))
        for generator in list(self._leaving):
            if generator.exit or not generator.ready or generator.missed_stop_deadline(now):
                self._retire(generator)
                self._leaving.remove(generator)

        if self._learner_goes_first:
            return
        for slot in range(self._slots):
            if slot not in self._generators:
                name = f"{'generator' if self._capacity.needs.engine else 'reader'}-{next(self._generator_numbers)}"
                self._generators[slot] = self._start_actor("generator", name, now)

    def _retire(self, generator: Member, cause_of_death: str | None = None) -> None:
        self._decisions.append(KillActor(generator.name))
        self._shown_lines.forget_warnings_of(generator)
        if self._buffer.ready:  # The generator's leases would expire anyway. This frees them at once.
            self._decisions.append(DismissGenerator(generator.name, cause_of_death))

    def _connect_actors(self, now: float) -> None:
        """Attaches the actors to the current buffer once it can answer, and tells them of the ready peers."""
        clients = self._all_generators
        if any(generator.state.checked for generator in clients):
            self._code_checked = True
        # Ranks load no weights without a buffer. Holding it back makes a fault in the user's code show first.
        if self._code_checked:
            clients.extend(self._ranks)
        else:
            for rank in self._ranks:
                rank.reset_start_deadline(now)
        for member in clients:
            if self._buffer.ready and member.attached_to != self._restart_id:
                member.attached_to = self._restart_id
                self._decisions.append(AttachToBuffer(member.name))

        teachers = [teacher.name for teacher in self._teachers.values() if teacher.ready]
        for generator in self._all_generators:
            if generator.teachers != teachers:
                generator.teachers = teachers
                self._decisions.append(SetTeachers(generator.name, teachers))

        receivers = [generator.name for generator in self._all_generators if generator.ready]
        if self._ranks and receivers != self._receivers:
            self._receivers = receivers
            self._decisions.append(SetReceivers(receivers))

    def _start_engines_in_turn(self, now: float) -> None:
        """Lets engines on shared GPUs start one at a time on each node, and after the roles that share with them.

        vLLM counts all memory that is allocated on its GPU while it starts as its own.
        """
        needs = self._capacity.needs
        if not needs.generator.shares_gpu:
            return
        teacher_is_starting = needs.teacher.shares_gpu and not all(each.ready for each in self._teachers.values())
        others_are_starting = teacher_is_starting or (needs.shared and not self._leader.ready)
        starting = [generator for generator in self._generators.values() if generator.health and not generator.ready]
        for generator in starting:
            if generator.may_start_engine:
                continue
            node_is_busy = any(other.may_start_engine and other.node == generator.node for other in starting)
            if not node_is_busy and not others_are_starting:
                generator.may_start_engine = True
                self._decisions.append(StartEngine(generator.name))
            elif generator.state.checked:  # It has nothing left to do but wait for its turn.
                generator.reset_start_deadline(now)

    def _start_actor(self, role: Role, name: str, now: float, rank: int = 0) -> Member:
        needs = self._capacity.needs
        gpus, cpus = {
            "buffer": (0, None),
            "learner": (needs.rank.gpus, self._config.learner.cpus),
            "generator": (needs.generator.gpus, self._config.generators.cpus),
            "teacher": (needs.teacher.gpus, self._config.teacher.cpus),
        }[role]
        spec = ActorSpec(
            name,
            self._config,
            self._mode,
            self._restart_id,
            self._claim,
            gpus,
            cpus,
            neighbours=self._capacity.busiest(self._slots),
            checks=not self._code_checked,
        )
        self._decisions.append(StartActor(role, spec, rank))
        return Member(role, name, self._config.recovery, now)

    def _stop(self, member: Member, now: float) -> None:
        member.set_stop_deadline(now)
        self._decisions.append(StopActor(member.name))

    def _count_restart(self, part: str, cause: str, remedy: str) -> None:
        """Takes a restart from the part's budget, and tells the user. Raises RunError if none is left."""
        self._budget.spend(part, cause)
        self.restarts += 1
        self._warn(f"{remedy}: {cause.strip().splitlines()[-1]}")

    def _warn(self, text: str) -> None:
        self._decisions.append(Log(logging.WARNING, text))

    def _take_decisions(self) -> list[Decision]:
        decisions = self._decisions
        self._decisions = []
        return decisions


def _generator_part(slot: int) -> str:
    return f"generator in slot {slot}"


def _teacher_part(slot: int) -> str:
    return f"teacher in slot {slot}"


def _server_part(url: str) -> str:
    return f"environment's server at {url}"
