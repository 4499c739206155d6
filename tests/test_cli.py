import json
import os
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import numba
import pytest
import torch
from makers import untrained

import cachestate as cs
from cachestate.automata.layered import product, query_states
from cachestate.automata.layered.precompile import compile_loops
from cachestate.util.compilation import MESSAGE, precompiling

ROOT = Path(__file__).parent.parent
REPORT_KEYS = [
    "format",
    "version",
    "settings",
    "states",
    "engine",
    "stopped",
    "max_length",
    "exact_length",
    "certified_length",
    "tolerance",
    "min_margin",
    "growth",
    "candidates",
    "unique",
    "counterexample",
    "agreement",
    "expect",
]


def test_the_round_trip_of_the_readme(run, tmp_path):
    code, out, _ = run("verify", "zoo:ring", "--max-length", 24, "--out", "dfa.dot", "--report", "report.json")
    assert code == 0 and out.startswith(
        "the transformer compiled from zoo:ring agrees with zoo:ring\n  right:       on every word of up to 24 symbols"
    )
    assert "extracted an automaton of 6 states, isomorphic to zoo:ring" in out.splitlines()
    assert (tmp_path / "dfa.dot").read_text().count("->") == 19
    assert set(REPORT_KEYS) <= set(json.loads((tmp_path / "report.json").read_text()))


def test_a_python_file_is_a_source(run):
    source = ROOT / "examples" / "parity_program.py"
    assert run("compile", source, "--out", "m.pt", "--max-length", 12)[0] == 0
    code, out, err = run("extract", "m.pt", "--expect", source)
    assert code == 0 and "1      reject  1     0" in out and "later positions" in err
    assert run("verify", source, "--max-length", 8, "--expect", "zoo:tomita5")[0] == 1


@pytest.mark.filterwarnings("ignore::cachestate.Notice")
@pytest.mark.parametrize("name", ["define_an_automaton", "compile_and_verify", "extract_from_a_file"])
def test_examples(name, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert "states" in capsys.readouterr().out


class RunsCode:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def spoil(path, how):
    content = torch.load(path, weights_only=True)
    how(content["weights"], content["config"])
    torch.save(content, path)


BROKEN = {
    "is empty": lambda path: path.write_bytes(b""),
    "cut off": lambda path: path.write_bytes(path.read_bytes()[:3000]),
    "holds code": lambda path: torch.save({"weights": RunsCode()}, path),
    "tensors and plain data": lambda path: path.write_bytes(pickle.dumps(RunsCode())),
    "No such file": lambda path: path.unlink(),
    "blocks.1.attn.W_K is missing": lambda path: spoil(path, lambda w, c: w.pop("blocks.1.attn.W_K")),
    "blocks.0.mlp.b_in is missing": lambda path: spoil(path, lambda w, c: w.pop("blocks.0.mlp.b_in")),
    "has shape [3, 3]": lambda path: spoil(path, lambda w, c: w.update({"blocks.0.mlp.W_out": torch.ones(3, 3)})),
    "NaN": lambda path: spoil(path, lambda w, c: w["unembed.W_U"].fill_(torch.nan)),
    "logits are NaN or infinite": lambda path: spoil(path, lambda w, c: w["embed.W_E"].mul_(1e300)),
    "unknown config key 'window'": lambda path: spoil(path, lambda w, c: c.update(window=3)),
    "the limit is": lambda path: spoil(
        path, lambda w, c: w.update(big=torch.empty(10**6, 10**6, layout=torch.sparse_coo))
    ),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_model_gets_one_line_and_leaves_files_whole(refused, tmp_path, cause):
    untrained(0).save("m.pt")
    BROKEN[cause](tmp_path / "m.pt")
    (tmp_path / "old.dot").write_text("old")
    assert cause in refused("extract", "m.pt", "--out", "old.dot")
    assert (tmp_path / "old.dot").read_text() == "old" and {p.name for p in tmp_path.iterdir()} <= {"m.pt", "old.dot"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--max-length", 9], "past the model's positions"),
        (["--max-length", -1], "--max-length must be"),
        (["--max-length", "x"], "neither a whole number nor all"),
        (["--out", "missing/a.dot"], "cannot be written"),
        (["--out", "a.txt"], "extension"),
        (["--expect", "zoo:ring"], "alphabets differ"),
        (["--expect", "zoo:unicorn"], 'no "unicorn"'),
        (["--alphabet", "0,7"], "'7'"),
        (["--device", "abacus"], "--device"),
    ],
)
def test_bad_options(refused, arguments, cause):
    untrained(0).save("m.pt")
    assert cause in refused("extract", "m.pt", *arguments)


def test_sparse_and_half_precision_weights():
    model = cs.compile("zoo:parity", max_length=8)
    weights = {name: t.half().to_sparse() if t.dim() > 1 else t.float() for name, t in model.weights.items()}
    result = cs.extract(cs.Transformer.from_weights(model.config, weights), expect="zoo:parity")
    assert result.expect.ok and result.report["precision"] == {"stored": "float16, float32", "evaluated": "float64"}


@pytest.mark.parametrize(
    ("arguments", "absent"),
    [(["--help"], ["torch", "jax", "numba"]), (["extract", str(ROOT / "tests/data/model-v1.pt")], ["jax", "tracr"])],
)
def test_heavy_imports_are_lazy(tmp_path, arguments, absent):
    script = (
        "import atexit, sys; from cachestate.cli import main\n"
        f"atexit.register(lambda: print([name for name in {absent} if name in sys.modules])); main({arguments})"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path)
    assert done.stdout.endswith("[]\n") and "error" not in done.stderr


def test_only_the_run_that_compiles_loops_says_so(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    arguments = [sys.executable, "-m", "cachestate", "extract", ROOT / "tests/data/model-v1.pt", "--engine", "tree"]
    first, second = (
        subprocess.run(arguments, capture_output=True, text=True, cwd=tmp_path, env=environment) for _ in range(2)
    )
    assert first.stderr.splitlines().count(MESSAGE) == 1 and MESSAGE not in second.stderr
    assert first.stdout == second.stdout and first.returncode == second.returncode == 0


def test_the_rehearsal_compiles_loops_for_the_types_that_a_cascade_uses():
    cs.extract(cs.compile("zoo:ring", max_length=6))
    compile_loops()
    for loop in query_states._follow, product._multiply:
        assert len(loop.signatures) == 1


@pytest.mark.parametrize("compilations", [0, 1, 2])
def test_one_helper_starts_with_the_first_compilation_and_none_outlives_it(compilations, monkeypatch):
    helpers, start = [], subprocess.Popen

    def sleeping(_, **streams):
        helpers.append(start([sys.executable, "-c", "import time; time.sleep(60)"], **streams))
        return helpers[-1]

    monkeypatch.setattr(subprocess, "Popen", sleeping)
    with precompiling("any"):
        for _ in range(compilations):
            numba.njit(lambda: 0)()
    numba.njit(lambda: 0)()
    assert len(helpers) == min(compilations, 1)
    assert all(helper.returncode not in (None, 0) for helper in helpers)


@pytest.mark.filterwarnings("ignore::cachestate.Notice")
def test_the_notebook_runs_from_training_to_proof(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells, names = json.loads((ROOT / "examples" / "tour.ipynb").read_text())["cells"], {}
    for cell in (cell for cell in cells if cell["cell_type"] == "code"):
        exec("".join(cell["source"]), names)
    assert names["checked"].ok and names["result"].expect.certified_length == 32
    assert "wrong on" in capsys.readouterr().out and "symbol(1)" in names["explanation"]._repr_html_()
