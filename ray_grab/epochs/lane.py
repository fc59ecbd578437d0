"""Work that is kept off the training thread."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class Lane:
    """Runs jobs on one thread, in their order. A job's error is raised by a later call.

    `post` waits while more than `backlog` jobs are unfinished, which bounds the memory that they hold.
    """

    def __init__(self, name: str, backlog: int) -> None:
        self._thread, self._backlog = ThreadPoolExecutor(1, f"ray_grab {name}"), backlog
        self._jobs: deque[tuple[Future[Any], Any]] = deque()

    def post(self, job: Callable[..., Any], *args: Any) -> None:
        # The arguments are freed here: each tensor freed on the other thread would take the GIL from this one.
        self._jobs.append((self._thread.submit(job, *args), args))
        while self._jobs and (self._jobs[0][0].done() or len(self._jobs) > self._backlog):
            self._jobs.popleft()[0].result()

    def settle(self) -> None:
        """Wait until all jobs are done."""
        while self._jobs:
            self._jobs.popleft()[0].result()
