"""Runs many checkpoints, on Dask or serially, and writes a CSV table with one row for each.

Either an automaton is extracted from each model, or each is evaluated against a *specification*, a machine that gives
every word its expected label.
"""

import hashlib
import logging
import os
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cachestate.automata.runs import format_runs, length_of
from cachestate.cli.sweep_table import (
    COLUMNS,
    EVALUATION_COLUMNS,
    NUMBERS,
    Row,
    add_row,
    is_finished,
    read_table,
    write_table,
)
from cachestate.tasks.options import SAMPLING_MODES, Options
from cachestate.util.dask_executor import NO_WORKER_SECONDS, POLL_SECONDS, WorkerWatch, connected, count_workers
from cachestate.util.errors import Error, as_flags, first_line, warn
from cachestate.util.files import PathLike, is_stream
from cachestate.util.imports import import_optional
from cachestate.util.interrupts import deferred_interrupt
from cachestate.util.progress import progress_bar


def run_sweep(
    models: Sequence[str],
    out: PathLike,
    options: Options,
    scheduler: str | None,
    workers: int | None,
    expect: str | None = None,
) -> list[Row]:
    """Extract from each model, or evaluate it against `expect`, and return the rows in the order of `models`.

    The table is rewritten as each row finishes. Rows that it already holds without an error are not redone, so an
    interrupted sweep can be resumed. The column "settings" holds a hash of the options, and a table that was made with
    other options is refused.

    Args:
        models: The paths or names of the checkpoints.
        out: The CSV file.
        options: The options of every extraction or evaluation.
        scheduler: The address of a Dask scheduler, or None for a local cluster.
        workers: The size of the local cluster. None means one worker for each core, and 0 means no Dask.
        expect: The file or name of the specification to evaluate against, or None to extract.
    """
    values = vars(replace(options, progress=False))
    non_default = {key: value for key, value in values.items() if value != getattr(type(options), key)}
    # `labels` is the rule from logits to a label. Without a specification its default, None, means "argmax", so the two
    # are hashed alike, and spelling it out still matches an existing table.
    hashed = sorted(item for item in non_default.items() if expect is not None or item != ("labels", "argmax"))
    if expect is not None:  # a file counts by its content, so that a table is not continued against an edited one
        hashed.append(("expect", Path(expect).read_bytes() if os.path.isfile(expect) else expect))
        non_default["expect"] = _absolute(expect)
    columns = COLUMNS if expect is None else EVALUATION_COLUMNS
    options_hash = "s" + hashlib.sha256(repr(hashed).encode()).hexdigest()[:8]
    # The model's `config` is a path or JSON text, and `words` is a way to sample test words or the path of a list.
    if isinstance(options.config, str) and not options.config.lstrip().startswith("{"):
        non_default["config"] = _absolute(options.config)
    if isinstance(options.tokenizer, str):
        non_default["tokenizer"] = _absolute(options.tokenizer)
    if options.words not in SAMPLING_MODES:
        non_default["words"] = _absolute(options.words)
    rows = {row["model"]: row for row in read_table(out, options_hash, columns)}
    waiting = {name: _absolute(name) for name in models if name not in rows or not is_finished(rows[name])}
    if scheduler is None and workers is None and not find_spec("distributed"):
        warn("Dask is not installed (the extra `sweep`), so the checkpoints were taken one after another")
        workers = 0
    if not waiting or (scheduler is None and workers == 0):
        results: Iterator[tuple[str, Row]] = ((name, extract_row(path, non_default)) for name, path in waiting.items())
    else:
        results = _on_dask(waiting, non_default, scheduler, workers)
    for name, row in progress_bar("sweep", len(waiting), "model", options.progress, iterable=results):
        rows[name] = dict.fromkeys(columns, "") | row | {"model": name, "settings": options_hash}
        if not is_stream(out):
            add_row(rows[name], out, models, columns)
    if is_stream(out):  # a pipe or a device cannot be rewritten, so it is written once at the end
        write_table((rows[name] for name in dict.fromkeys(models)), out, columns)
    return [rows[name] for name in dict.fromkeys(models)]


def _absolute(name: str) -> str:
    """Make an existing path absolute, since workers may have another working directory."""
    return str(Path(name).absolute()) if os.path.exists(name) else name


def extract_row(model: str, options: Mapping[str, Any]) -> Row:
    """Return one model's row: an evaluation if `options` has `expect`, and else an extraction.

    A failure is returned in the `error` column.
    """
    from cachestate.api import evaluate, extract

    try:
        with warnings.catch_warnings(action="ignore"), deferred_interrupt() as interrupted:
            result = evaluate(model, **options) if "expect" in options else extract(model, **options)
            if interrupted.is_set():  # after Ctrl-C, both return a partial result, which must not be stored
                raise KeyboardInterrupt
        report = result.report
    except Exception as error:  # a failing checkpoint must not stop the others
        # `as_flags` rewrites the names of Python arguments in the message as command-line flags.
        return {"error": first_line(Exception(as_flags(str(error)).removeprefix(f"{model}: ") or type(error).__name__))}
    runs = (report["expect"] if "expect" in options else report)["counterexample_runs"]
    word = {
        "counterexample": "" if runs is None else format_runs(tuple((tuple(block), times) for block, times in runs))
    }
    if "expect" in options:
        return _evaluation_row(report) | word
    # The columns that are copied from the report. `NUMBERS` are the count of states and the lengths that were checked.
    # The rest say which method found the labels, whether a small automaton fits them, whether it is the only one of its
    # size that does, and why the run stopped short of the maximum length.
    keys = *NUMBERS, "engine", "fits", "unique", "stopped"
    row = {key: "" if report[key] is None else str(report[key]).lower() for key in keys}
    return row | word


def _evaluation_row(report: Mapping[str, Any]) -> Row:
    """Return the columns that come from an evaluation's report.

    All words of up to "exact_length" agree with the specification, and up to "certified_length" their logit margins
    are proved too. "agreement" has the accuracy at each length. "myhill_nerode" scores how well the model merges
    prefixes that have the same state, and distinguishes those that do not.
    """
    verdict, wrong = report["expect"], report["expect"]["counterexample_runs"]
    values = {key: verdict[key] for key in ("status", "exact_length", "certified_length")}
    values["wrong_length"] = None if wrong is None else length_of(wrong)
    values["accuracy"] = " ".join(f"{row['length']}:{row['share']:.10g}" for row in verdict["agreement"])
    values |= {name: score["value"] for name, score in report.get("myhill_nerode", {}).items()}
    return {key: "" if value is None else str(value) for key, value in values.items()}


def _on_dask(
    models: Mapping[str, str], options: Mapping[str, Any], scheduler: str | None, workers: int | None
) -> Iterator[tuple[str, Row]]:
    """Yield each model's name and row as its Dask task finishes. `models` maps names to paths.

    Dask reruns a lost worker's task elsewhere, and gives up on a task that keeps killing workers.
    """
    dask = import_optional("distributed", "dask[distributed]")
    cores = import_optional("dask.system", "dask[distributed]").CPU_COUNT  # the cores that this process may use
    with ExitStack() as stack:
        cluster = scheduler or stack.enter_context(
            dask.LocalCluster(
                n_workers=min(workers or cores, len(models)), threads_per_worker=1, memory_limit=0,
                host="127.0.0.1", dashboard_address="127.0.0.1:0", silence_logs=logging.CRITICAL,
            )
        )  # fmt: skip
        client = stack.enter_context(connected(cluster))
        if scheduler:
            count_workers(client, scheduler)  # raises if the scheduler has none
        names = {client.submit(extract_row, path, options, pure=False): name for name, path in models.items()}
        watch = WorkerWatch(client)
        while names:
            for future in [future for future in names if future.done()]:
                try:
                    row = future.result(timeout=NO_WORKER_SECONDS)
                except Exception as error:
                    row = {"error": f"the worker was lost ({type(error).__name__})"}
                yield names.pop(future), row
            if names and watch.has_lost_all_workers():
                raise Error(
                    f"no worker is left, with {len(names)} of {len(models)} checkpoints still to do; the table keeps "
                    "the finished rows, and the same command goes on from there"
                )
            time.sleep(POLL_SECONDS if names else 0)
