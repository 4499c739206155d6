"""An `Executor`, which is an ordered and lazy parallel map, that runs on the workers of a Dask cluster.

A *job* is a function, and a *part* is one input to it. A `Budget` limits time and *work*, which is counted in
multiplications.
"""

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
from cachestate.util.imports import import_optional

CONNECT_SECONDS = 10
BUDGET_CORES = 2  # a budget converts seconds to work at the speed of a machine with this many cores
PART_WORK = 5e9  # the least work to put in one part: half a second on one core, since dispatching takes milliseconds
POLL_SECONDS = 0.25  # the interval for polling the deadline, Ctrl-C, and whether any worker is left
NO_WORKER_SECONDS = 15  # how long to wait without any worker, which is enough for one to be restarted


def connected(cluster: Any) -> Any:
    """Return a Dask client for a cluster object, or for the scheduler at an address."""
    dask = import_optional("distributed", "dask[distributed]")
    try:
        return dask.Client(cluster, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise Error(f'`scheduler="{cluster}"` cannot be reached ({first_line(error)})') from error


@contextmanager
def executor_for(scheduler: str | None) -> Iterator[Executor]:
    """Provide an executor for the Dask scheduler at that address, or a serial one if there is no address."""
    if scheduler is None:
        yield SerialExecutor()
        return
    with connected(scheduler) as client:
        yield DaskExecutor(client, count_workers(client, scheduler))


def count_workers(client: Any, scheduler: str) -> int:
    """Return the total number of worker threads. Raise an `Error` if no worker appears in time."""
    with suppress(TimeoutError):
        client.wait_for_workers(1, timeout=CONNECT_SECONDS)
    if not (workers := sum(client.nthreads().values())):
        raise Error(f'`scheduler="{scheduler}"` has no workers; start some with `dask worker {scheduler}`')
    return workers


class WorkerWatch:
    """Detects that a cluster has been without workers for too long to expect any to return."""

    def __init__(self, client: Any) -> None:
        self.client, self.last_seen = client, time.monotonic()

    def has_lost_all_workers(self) -> bool:
        """Look for workers, and return whether none has been seen for `NO_WORKER_SECONDS`."""
        with suppress(OSError, CancelledError):
            if self.client.status == "running" and self.client.nthreads():
                self.last_seen = time.monotonic()
        return time.monotonic() - self.last_seen > NO_WORKER_SECONDS


class DaskExecutor:
    """Runs each part as a Dask task, and falls back to this process, with a warning, if the cluster fails.

    Dask itself reassigns the parts of a lost worker.

    Attributes:
        workers: The number of parts that run at once.
        pace: The cluster's speed, relative to a machine with `BUDGET_CORES` cores.
        part_work: The least work that a caller should put in one part.
        is_lost: Whether the cluster has been given up.
    """

    part_work = PART_WORK

    def __init__(self, client: Any, workers: int) -> None:
        self.client, self.workers = client, workers
        self.pace = workers / BUDGET_CORES
        self.is_lost = False

    def answers(
        self, job: Callable[[Part], Answer], parts: Iterable[Part], budget: Budget
    ) -> Generator[Answer, None, None]:
        """Yield `job(part)` for each part, in order. Raise `OutOfTime` if the budget's time runs out."""
        remaining, job_future = iter(parts), self._send_job(job)
        waiting: deque[tuple[Part, Any]] = deque()
        while True:
            # Keep `PARTS_AHEAD` parts in flight for each worker, so that one slow part leaves no other worker idle.
            for part in islice(remaining, PARTS_AHEAD * self.workers - len(waiting)):
                waiting.append((part, self._submitted(_run_part, job_future, part)))
            if not waiting:
                return
            part, future = waiting.popleft()
            is_done = self._wait_for(future, budget)
            yield future.result() if is_done else job(part)

    def _send_job(self, job: Callable) -> Any:
        """Send the job to the cluster once, and return its future, or None on failure.

        It is sent as a task and not as scattered data, so that Dask can recompute it if the worker that holds it is
        lost.
        """
        try:
            packed = import_optional("cloudpickle", "dask[distributed]").dumps(job)
        except Exception as error:  # pickling a user's function can raise anything
            self._give_up(f"the model cannot be sent to the workers ({first_line(error)})")
            return None
        with warnings.catch_warnings(action="ignore"):  # Dask warns that the task is large
            return self._submitted(pickle.loads, packed)

    def _submitted(self, function: Callable, *arguments: Any) -> Any:
        """Submit a task and return its future, or None if the cluster has been given up."""
        if self.client.status != "running":
            self._give_up("the scheduler is lost")
        return None if self.is_lost else self.client.submit(function, *arguments, pure=False)

    def _wait_for(self, future: Any, budget: Budget) -> bool:
        """Wait for the future, and return False if the cluster will not complete it.

        An exception of cachestate's own is re-raised, since running the part locally would raise it too.
        """
        watch = WorkerWatch(self.client)
        while True:
            budget.check_time()
            if self.is_lost:
                return False
            try:
                if (error := future.exception(POLL_SECONDS)) is None and future.status == "finished":
                    return True
                if type(error).__module__.startswith("cachestate"):
                    raise error
                self._give_up(f"a worker failed ({type(error).__name__}: {first_line(error)})")
            except CancelledError:
                self._give_up("the scheduler is lost")
            except TimeoutError:
                if watch.has_lost_all_workers():
                    self._give_up("no worker is left")

    def _give_up(self, why: str) -> None:
        """Stop using the cluster, and warn once."""
        if not self.is_lost:
            warn(f"{why}, so the rest is done in this process")
        self.is_lost, self.pace = True, 1.0


def _run_part(job: Callable[[Part], Answer], part: Part) -> Answer:
    return job(part)
