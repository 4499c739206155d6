"""One extraction on a Dask scheduler that loses one of its two workers, beside the same in one process."""

import logging
import os
import signal
import threading

from checkpoints import available, checkpoint
from distributed import LocalCluster
from harness import header, row, timed, warm_up

import cachestate as cs

LOCAL = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.CRITICAL}
CHECKPOINT = "huang/tomita4"  # bounds gain nothing on it, so its time goes to the words that workers share
KILLED_AFTER = 0.5  # of the time that the run took with both workers


def main() -> None:
    if not available(CHECKPOINT):
        return print(f"This needs --published, for {CHECKPOINT}.")
    warm_up()
    model, _, options = checkpoint(CHECKPOINT).load()

    def extraction(name: str, scheduler: str | None) -> float:
        result, seconds = timed(lambda: cs.extract(model, **options, scheduler=scheduler))
        row(name, seconds, result.exact_length, result.report["min_margin"])
        return seconds

    header("Run on", "Seconds", "Exact to", "Least margin")
    extraction("one process, two cores", None)
    with LocalCluster(n_workers=2, threads_per_worker=1, **LOCAL) as cluster, cluster.get_client() as client:
        seconds = extraction("two workers", cluster.scheduler_address)
        worker = min(client.run(os.getpid).values())
        threading.Timer(KILLED_AFTER * seconds, os.kill, (worker, signal.SIGKILL)).start()
        extraction("two workers, one killed midway", cluster.scheduler_address)
