"""A thread that works beside the learner's step."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from rlray.watchdog import progress_count


class Background:
    """Runs one job at a time and has no queue, so at most one staged copy waits for it.

    What a job raises comes out of every later `check`, `wait` and `start`.
    """

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=name)
        self.job: Future[None] = Future()
        """The latest job."""
        self.job.set_result(None)

    def start(self, job: Callable[[], None]) -> None:
        self.wait()
        self.job = self._thread.submit(job)

    def wait(self) -> None:
        self.job.result()

    def check(self) -> None:
        """Raises if the latest job has failed, and does not wait for it."""
        if self.job.done():
            self.wait()

    def close(self, timeout: float) -> None:
        """Lets the latest job end, however it does, unless it makes no progress for `timeout` seconds.

        After a failure it may be waiting for a rank that never comes.
        """
        count = None
        while not self.job.done() and count != progress_count():
            count = progress_count()
            wait([self.job], timeout)
        self._thread.shutdown(wait=False)
