import csv
from pathlib import Path

import torch
from distributed import LocalCluster
from makers import untrained

import cachestate as cs
from cachestate.cli import sweep
from cachestate.tasks.options import Options

NAMES = ["=cmd.pt", "b.pt", "007", "broken.pt"]


def rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def checkpoints():
    for seed, name in enumerate(NAMES):
        untrained(seed, 5).save(name)
    Path("broken.pt").write_text("no")


def test_a_local_cluster_gives_the_table_of_a_serial_run(run):
    checkpoints()
    assert run("sweep", *NAMES, "--out", "serial.csv", "--workers", 0, "--engine", "tree")[0] == 0
    assert run("sweep", *NAMES, "--out", "dask.csv", "--workers", 2, "--engine", "tree")[0] == 0
    assert Path("serial.csv").read_text() == Path("dask.csv").read_text()
    table = rows("dask.csv")
    assert [row["model"] for row in table] == ["'=cmd.pt", "b.pt", "'007", "broken.pt"]
    assert [bool(row["error"]) for row in table] == [not row["states"] for row in table] == [False, False, False, True]


def before_loading(monkeypatch, action):
    """Calls it with the name of each checkpoint that torch is about to load."""
    load = torch.load

    def loading(file, *arguments, **settings):
        action(Path(file).name)
        return load(file, *arguments, **settings)

    monkeypatch.setattr(torch, "load", loading)


def test_a_second_run_does_only_what_is_left(run, refused, monkeypatch):
    checkpoints()
    torch.save({"no": "model"}, "broken.pt")  # which torch reads, so that it is counted
    done = []

    def counted(name):
        done.append(name)
        if done == NAMES[:3]:
            raise KeyboardInterrupt

    before_loading(monkeypatch, counted)
    arguments = ["sweep", *NAMES, "--out", "t.csv", "--workers", 0]
    assert run(*arguments)[0] == 130 and len(rows("t.csv")) == 2
    assert run(*arguments)[0] == 0 and done[3:] == NAMES[2:] and len(rows("t.csv")) == 4
    assert "other options" in refused(*arguments, "--max-length", 2)
    Path("t.csv").write_text("my,own\n1,2\n")
    assert "not a table" in refused(*arguments) and Path("t.csv").read_text() == "my,own\n1,2\n"


def test_a_training_run_shows_when_the_automaton_appears(run):
    small = ["--width", 16, "--blocks", 1, "--max-length", 6, "--steps", 200]
    assert run("train", "zoo:flip_flop", "--out", "m.pt", "--keep-every", 100, *small)[0] == 0
    kept = sorted(Path().glob("m-*.pt"))
    assert run("sweep", *kept, "--out", "t.csv", "--workers", 0, "--plot", "t.svg")[0] == 0
    first, _, last = rows("t.csv")
    assert int(first["exact_length"]) < 6 and (last["states"], last["exact_length"]) == ("2", "6")
    assert "exact to length" in Path("t.svg").read_text()


def test_two_sweeps_on_one_table_lose_nothing(run, monkeypatch):
    checkpoints()

    def meanwhile(name):
        if name == "b.pt":
            sweep.run_sweep(["007"], "t.csv", Options(), None, 0)

    before_loading(monkeypatch, meanwhile)
    assert run("sweep", "=cmd.pt", "b.pt", "--out", "t.csv", "--workers", 0)[0] == 0
    assert sorted(row["model"] for row in rows("t.csv") if row["states"]) == ["'007", "'=cmd.pt", "b.pt"]


def test_the_table_says_why_a_row_stopped_and_failure_is_no_success(run, refused):
    untrained(0, 40).save("long.pt")
    Path("broken.pt").write_text("no")
    assert run("sweep", "long.pt", "--out", "t.csv", "--workers", 0, "--seconds", 0.2, "--fit", "exact")[0] == 0
    assert rows("t.csv")[0]["stopped"] in ("seconds", "difference")
    assert "every checkpoint failed" in refused("sweep", "broken.pt", "--out", "u.csv", "--workers", 0)


def test_a_scheduler_without_workers(refused, short_wait):
    untrained(0, 5).save("m.pt")
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        assert "no workers" in refused("sweep", "m.pt", "--out", "t.csv", "--scheduler", cluster.scheduler_address)


def test_a_worker_for_each_core_that_is_allowed(run, monkeypatch):
    def started(n_workers, **settings):
        raise cs.Error(f"{n_workers} workers")

    checkpoints()
    monkeypatch.setattr("dask.system.CPU_COUNT", 1)
    monkeypatch.setattr("distributed.LocalCluster", started)
    assert "1 workers" in run("sweep", *NAMES, "--out", "t.csv")[2]


def test_a_row_whose_numbers_were_spoilt_is_redone(run):
    untrained(0, 3).save("m.pt")
    arguments = "sweep", "m.pt", "--out", "t.csv", "--workers", 0, "--plot", "p.svg"
    assert run(*arguments)[0] == 0
    whole = Path("t.csv").read_text()
    Path("t.csv").write_text(whole.replace("m.pt,", "m.pt,about "))
    assert run(*arguments)[0] == 0 and Path("t.csv").read_text() == whole
