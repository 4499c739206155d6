"""Who does the parts of a job: this process, its threads, or the workers of a cluster."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Protocol, TypeVar

from cachestate.util.budget import Budget
from cachestate.util.thread_pools import cores, keep_to_one_core, torch_on_one_thread

Part = TypeVar("Part")
Answer = TypeVar("Answer")

PARTS_AHEAD = 4  # for each hand, so that a slow part keeps no other hand waiting


class Executor(Protocol):
    @property
    def workers(self) -> int:
        """How many parts it does at once."""

    @property
    def pace(self) -> float:
        """How many times the work of a budget it gets through in the same time."""

    @property
    def part_work(self) -> float:
        """A part should take at least this, to repay handing it out."""

    def answers(
        self, job: Callable[[Part], Answer], parts: Iterable[Part], budget: Budget
    ) -> Generator[Answer, None, None]:
        """In the order of the parts, which are taken only a little ahead. Raises `OutOfTime` if the budget's time ends."""


class SerialExecutor:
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
    """A whole part on each core, so that none idles while another compares or files what both have computed."""

    def __init__(self) -> None:
        self.workers = cores()

    def answers(
        self, job: Callable[[Part], Answer], parts: Iterable[Part], budget: Budget
    ) -> Generator[Answer, None, None]:
        coming = iter(parts)
        waiting: deque[Future[Answer]] = deque()
        with torch_on_one_thread(), ThreadPoolExecutor(self.workers, initializer=keep_to_one_core) as pool:
            try:
                while True:
                    waiting += [
                        pool.submit(job, part) for part in islice(coming, PARTS_AHEAD * self.workers - len(waiting))
                    ]
                    if not waiting:
                        return
                    budget.check_time()
                    yield waiting.popleft().result()
            finally:
                pool.shutdown(cancel_futures=True)
