"""The `Executor` protocol, an ordered and lazy parallel map, with a serial and a threaded implementation.

A *job* is a function, and a *part* is one input to it. A `Budget` limits time and *work*, which is counted in
multiplications. `dask_executor.py` has the implementation for a cluster.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Protocol, TypeVar

from cachestate.util.budget import Budget
from cachestate.util.thread_pools import cores, keep_to_one_core, torch_on_one_thread

Part = TypeVar("Part")
Answer = TypeVar("Answer")

PARTS_AHEAD = 4  # the parts in flight for each worker, so that one slow part does not leave the others idle


class Executor(Protocol):
    """Applies a job to a sequence of parts, possibly in parallel."""

    @property
    def workers(self) -> int:
        """The number of parts that run at once."""

    @property
    def pace(self) -> float:
        """The speed relative to one machine. A budget's work assumes one machine, so callers multiply it by this."""

    @property
    def part_work(self) -> float:
        """The least work that a part needs to be worth dispatching."""

    def answers(
        self, job: Callable[[Part], Answer], parts: Iterable[Part], budget: Budget
    ) -> Generator[Answer, None, None]:
        """Yield `job(part)` for each part, in order. Only a few parts are taken ahead of the results.

        Raises:
            OutOfTime: If the budget's time runs out.
        """


class SerialExecutor:
    """Runs one part at a time in the calling thread."""

    workers = 1
    pace = 1.0
    part_work = 0.0

    def answers(
        self, job: Callable[[Part], Answer], parts: Iterable[Part], budget: Budget
    ) -> Generator[Answer, None, None]:
        for part in parts:
            budget.check_time()
            yield job(part)


class ThreadExecutor(SerialExecutor):
    """Runs one part on each core, in a thread pool.

    Each thread keeps its numerical libraries to one core. If all cores worked on the same part instead, all but one
    would idle during the job's serial steps.
    """

    def __init__(self) -> None:
        self.workers = cores()

    def answers(
        self, job: Callable[[Part], Answer], parts: Iterable[Part], budget: Budget
    ) -> Generator[Answer, None, None]:
        remaining = iter(parts)
        waiting: deque[Future[Answer]] = deque()
        with torch_on_one_thread(), ThreadPoolExecutor(self.workers, initializer=keep_to_one_core) as pool:
            try:
                while True:
                    waiting += [
                        pool.submit(job, part) for part in islice(remaining, PARTS_AHEAD * self.workers - len(waiting))
                    ]
                    if not waiting:
                        return
                    budget.check_time()
                    yield waiting.popleft().result()
            finally:
                pool.shutdown(cancel_futures=True)
