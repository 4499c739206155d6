"""The workers of a Dask cluster, as a crew."""

import pickle
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

from cachestate.util.budget import Budget
from cachestate.util.errors import Error, first_line, warn
from cachestate.util.executors import PARTS_AHEAD, Answer, Executor, Part, SerialExecutor
from cachestate.util.imports import optional

CONNECT_SECONDS = 10
BUDGET_CORES = 2  # a budget counts the work of so many
PART_WORK = 5e9  # half a second of one core: handing a part out takes some milliseconds
LOOK_SECONDS = 0.25  # between two looks at the clock, at Ctrl-C, and at whether any worker is left
DESERTED_SECONDS = 15  # without a worker, which is time enough for one to be restarted


def connected(cluster: Any) -> Any:
    """A client of a cluster, or of the scheduler at an address."""
    dask = optional("distributed", "dask[distributed]")
    try:
        return dask.Client(cluster, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise Error(f'`scheduler="{cluster}"` cannot be reached ({first_line(error)})') from error


@contextmanager
def executor_for(scheduler: str | None) -> Iterator[Executor]:
    if scheduler is None:
        yield SerialExecutor()
        return
    with connected(scheduler) as client:
        yield DaskExecutor(client, count_workers(client, scheduler))


def count_workers(client: Any, scheduler: str) -> int:
    """The threads of its workers, of which there must be some."""
    with suppress(TimeoutError):
        client.wait_for_workers(1, timeout=CONNECT_SECONDS)
    if not (workers := sum(client.nthreads().values())):
        raise Error(f'`scheduler="{scheduler}"` has no workers; start some with `dask worker {scheduler}`')
    return workers


class WorkerWatch:
    """Notices that a cluster has been without workers for too long to expect any back."""

    def __init__(self, client: Any) -> None:
        self.client, self.last_seen = client, time.monotonic()

    def is_deserted(self) -> bool:
        """Look for workers, and return whether none has been seen for `DESERTED_SECONDS`."""
        with suppress(OSError, CancelledError):
            if self.client.status == "running" and self.client.nthreads():
                self.last_seen = time.monotonic()
        return time.monotonic() - self.last_seen > DESERTED_SECONDS


class DaskExecutor:
    """Dask gives a lost worker's parts to another. What it cannot get done at all is done in this process."""

    part_work = PART_WORK

    def __init__(self, client: Any, workers: int) -> None:
        self.client, self.workers = client, workers
        self.pace = workers / BUDGET_CORES
        self.is_lost = False

    def answers(
        self, job: Callable[[Part], Answer], parts: Iterable[Part], budget: Budget
    ) -> Generator[Answer, None, None]:
        coming, sent = iter(parts), self._sent(job)
        waiting: deque[tuple[Part, Any]] = deque()
        while True:
            for part in islice(coming, PARTS_AHEAD * self.workers - len(waiting)):
                waiting.append((part, self._submitted(_called, sent, part)))
            if not waiting:
                return
            part, future = waiting.popleft()
            is_done = self._is_done(future, budget)
            yield future.result() if is_done else job(part)

    def _sent(self, job: Callable) -> Any:
        """As a task and not as data, so that it outlives the worker that holds it."""
        try:
            packed = optional("cloudpickle", "dask[distributed]").dumps(job)
        except Exception as error:  # a user's function may hold anything
            self._give_up(f"the model cannot be sent to the workers ({first_line(error)})")
            return None
        with warnings.catch_warnings(action="ignore"):  # that a task is large
            return self._submitted(pickle.loads, packed)

    def _submitted(self, function: Callable, *arguments: Any) -> Any:
        if self.client.status != "running":
            self._give_up("the scheduler is lost")
        return None if self.is_lost else self.client.submit(function, *arguments, pure=False)

    def _is_done(self, future: Any, budget: Budget) -> bool:
        """Waits for it. False if the cluster will not do it."""
        watch = WorkerWatch(self.client)
        while True:
            budget.check_time()
            if self.is_lost:
                return False
            try:
                if (error := future.exception(LOOK_SECONDS)) is None and future.status == "finished":
                    return True
                if type(error).__module__.startswith("cachestate"):
                    raise error
                self._give_up(f"a worker failed ({type(error).__name__}: {first_line(error)})")
            except CancelledError:
                self._give_up("the scheduler is lost")
            except TimeoutError:
                if watch.is_deserted():
                    self._give_up("no worker is left")

    def _give_up(self, why: str) -> None:
        if not self.is_lost:
            warn(f"{why}, so the rest is done in this process")
        self.is_lost, self.pace = True, 1.0


def _called(job: Callable[[Part], Answer], part: Part) -> Answer:
    return job(part)
