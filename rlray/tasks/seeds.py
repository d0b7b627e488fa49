"""The tasks of an environment that has no dataset."""

from collections.abc import Iterator

from rlray.data.task import Task, derive_seed

# Training seeds lie below this and evaluation seeds from it on. All fit the int32 that many environments need.
FIRST_EVAL_SEED = 2**30


class SeededTasks:
    """A `TaskSource` in which each task is only a reset seed. Training seeds count up from a derived start."""

    def __init__(self, seed: int) -> None:
        self._first = derive_seed(seed, "reset")
        self.fingerprint = f"seeds:{seed}"

    def task_at(self, index: int) -> Task:
        seed = (self._first + index) % FIRST_EVAL_SEED
        return Task(str(seed), seed)

    def held_out(self, count: int) -> list[Task]:
        return [Task(str(seed), seed) for seed in range(FIRST_EVAL_SEED, FIRST_EVAL_SEED + count)]

    def preflight_tasks(self, longest: int | None) -> Iterator[tuple[str, Task]]:
        task = self.task_at(0)
        yield f"reset seed {task.seed}", task

    def __str__(self) -> str:
        return "a reset seed for each group"
