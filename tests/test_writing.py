"""Nothing is lost: inputs stay as they are, outputs are whole or as they were, and the exit code tells the truth."""

import errno
import json
import os
import shutil
import stat
import subprocess
import sys
import threading
from itertools import count
from pathlib import Path

import pytest
from makers import untrained
from schedules import NO_PROBES

import cachestate as cs

DATA = Path(__file__).parent / "data"
TINY = "--steps", 2, "--width", 4, "--heads", 1, "--blocks", 1, "--max-length", 3, "--batch", 2
RESULTS = "--out", "a.dot", "--out", "a.svg", "--report", "r.json", "--certificate", "c.json", "--plot", "p.svg"
COMMANDS = {
    "extract": ("m.pt", *RESULTS),
    "verify": ("source.json", "--model", "m.pt", "--out", "a.dot", "--report", "r.json"),
    "explain": ("m.pt", "--out", "page.html", "--report", "r.json"),
    "evaluate": ("m.pt", "--expect", "source.json", "--failures", "f.jsonl", *RESULTS[4:]),
    "compile": ("source.json", "--max-length", 3, "--out", "new.pt"),
    "convert": ("source.json", "--out", "a.dot", "--out", "a.tex"),
    "train": ("source.json", *TINY, "--keep-every", 2, "--out", "new.pt"),
    "train --certify": ("regex:[01]*", *TINY, "--certify", "--out", "new.pt", *RESULTS[4:8]),
    "repair": ("m.pt", "--expect", "source.json", "--out", "new.pt", "--report", "r.json", "--certificate", "c.json"),
    "sweep": ("m.pt", "--workers", 0, "--out", "t.csv", "--plot", "p.svg"),
}


def files():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.suffix not in ("", ".lock")}


@pytest.fixture
def inputs(run):
    shutil.copy(DATA / "model-v1.pt", "m.pt")
    shutil.copy(DATA / "automaton-v1.json", "source.json")
    for name in "a.dot", "r.json", "new.pt", "p.svg":
        Path(name).write_text("old")
    return files()


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(("fault", "code"), [(OSError(errno.ENOSPC, "No space left"), 2), (KeyboardInterrupt(), 130)])
def test_a_fault_at_each_write(run, inputs, monkeypatch, command, fault, code):
    """The folder is also looked at in the middle of each write, which is what a kill would leave."""
    arguments = *command.split()[:1], *COMMANDS[command]
    assert run(*arguments, schedule=NO_PROBES)[0] == 0
    whole = files()

    def check():
        results = {name: content for name, content in files().items() if not name.endswith(".resume")}
        assert all(content in (inputs.get(name), whole[name]) for name, content in results.items())
        assert all(files()[name] == inputs[name] for name in ("m.pt", "source.json"))

    for failing in count():
        for name in files():
            Path(name).write_bytes(inputs[name]) if name in inputs else Path(name).unlink()
        writes = count()

        def cut(file, failing=failing, writes=writes):
            if next(writes) == failing:
                os.ftruncate(file, 1)
                check()
                raise fault

        monkeypatch.setattr(os, "fsync", cut)
        found, _, err = run(*arguments, schedule=NO_PROBES)
        check()
        assert not list(Path().glob(".cachestate*"))
        if next(writes) <= failing:
            break
        assert found == code and err.startswith("error: ") and err.count("\n") == 1
    assert found == 0 and failing >= sum(inputs.get(name) != content for name, content in whole.items())


@pytest.mark.parametrize("command", ["convert", "evaluate", "repair"])
def test_a_real_kill_in_the_middle_of_a_write(inputs, command):
    script = "import os, cachestate.cli as cli; os.fsync = lambda _: os.kill(os.getpid(), 9); cli.program()"
    assert subprocess.run([sys.executable, "-c", script, command, *COMMANDS[command]]).returncode == -9
    assert files() == inputs


@pytest.mark.parametrize(
    "arguments",
    [
        ("extract", "m.pt", "--report", "m.pt"),
        ("extract", "m.pt", "--certificate", "link"),
        ("extract", "m.pt", "--expect", "source.json", "--out", "./source.json"),
        ("extract", "m.pt", "--vocab", "@names.json", "--report", "names.json"),
        ("extract", "folder", "--report", "folder/config.json"),
        ("extract", "folder/model.safetensors", "--out", "folder/tokenizer.json"),
        ("extract", "m.pt", "--out", "x.json", "--report", "./x.json"),
        ("explain", "m.pt", "--out", "x", "--report", "x"),
        ("evaluate", "m.pt", "--expect", "source.json", "--failures", "source.json"),
        ("repair", "m.pt", "--expect", "source.json", "--out", "m.pt"),
        ("convert", "source.json", "--out", "source.json"),
        ("compile", "source.json", "--out", "source.json"),
        ("train", "source.json", "--out", "source.json"),
        ("sweep", "m.pt", "--out", "m.pt"),
    ],
)
def test_no_output_takes_the_place_of_an_input_or_of_another(refused, inputs, arguments):
    Path("link").symlink_to("m.pt")
    Path("names.json").write_text('["a"]')
    shutil.copytree(DATA / "classifier-v1", "folder")
    before = files()
    line = refused(*arguments)
    assert ("also an input" in line or "two outputs" in line) and files() == before


def test_the_other_outputs_are_written_when_a_picture_is_too_large(run):
    untrained(0, 12).save("m.pt")
    outputs = "--out", "a.svg", "--out", "a.dot", "--report", "r.json"
    code, out, err = run("extract", "m.pt", "--engine", "tree", "--fit", "exact", *outputs)
    states = json.loads(Path("r.json").read_text())["states"]
    assert code == 2 and f"{states:,} states" in out and cs.load_automaton("a.dot").states == states
    assert "a.svg: a picture holds" in err and "a.dot, r.json were written" in err


def test_a_pipe_is_written_to_and_a_mode_is_kept(run, inputs):
    os.mkfifo("pipe")
    os.chmod("a.dot", 0o600)
    got = []
    reader = threading.Thread(target=lambda: got.append(Path("pipe").read_text()), daemon=True)
    reader.start()
    assert run("extract", "m.pt", "--report", "pipe", "--certificate", os.devnull, "--out", "a.dot")[0] == 0
    reader.join(60)
    assert json.loads(got[0])["states"] == 2 and Path("pipe").is_fifo() and Path(os.devnull).is_char_device()
    assert stat.S_IMODE(os.stat("a.dot").st_mode) == 0o600 and cs.load_automaton("a.dot").states == 2


def test_a_name_that_is_too_long(refused, inputs):
    long = "x" * 300
    for arguments in (f"{long}.pt",), ("m.pt", "--report", long), ("m.pt", "--expect", f"{long}.dot"):
        assert "too long" in refused("extract", *arguments)


def test_no_crash_exits_with_1(refused, monkeypatch):
    monkeypatch.setattr("cachestate.cli.commands.convert.load_automaton", None)
    assert "a fault in cachestate (TypeError" in refused("convert", "zoo:parity")


@pytest.mark.parametrize(("redirection", "code", "lines"), [(">&-", 2, 1), (">/dev/full", 2, 1), ("2>&- >out", 0, 0)])
def test_standard_streams_that_take_nothing(tmp_path, redirection, code, lines):
    if "full" in redirection and not os.path.exists("/dev/full"):
        pytest.skip("there is no /dev/full")
    script = f'"$0" -m cachestate convert zoo:parity --out a.svg {redirection}'
    done = subprocess.run(["sh", "-c", script, sys.executable], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (code, lines)


def test_loops_run_where_they_cannot_be_kept():
    from cachestate.util.jit import compiled

    assert compiled(eval("lambda x: x + 1"))(1) == 2  # it has no file, so numba has no place for it


@pytest.mark.parametrize("text", ["a\x1bb", "a\0b", "x" * 20_000], ids=["ESC", "NUL", "long"])
def test_odd_labels_are_escaped_or_refused(tmp_path, text):
    from xml.etree import ElementTree

    machine = cs.Automaton([text, "b"], [[1, 0], [0, 1]], [text, "y"])
    machine.save(tmp_path / "a.svg")
    assert len(ElementTree.parse(tmp_path / "a.svg").findall(".//{*}text")) >= 8
    for extension in "dot", "jff", "att", "json":
        if extension == ("dot" if len(text) > 3 else "jff"):
            with pytest.raises(cs.Error, match="hold"):
                machine.save(tmp_path / f"a.{extension}")
        else:
            machine.save(tmp_path / f"a.{extension}")
            assert cs.load_automaton(tmp_path / f"a.{extension}").label([text, text]) == text
