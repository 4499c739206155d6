"""Figures for a paper."""

import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import cachestate as cs

needs_tex = pytest.mark.skipif(shutil.which("pdflatex") is None, reason="pdflatex is not on PATH")


def places(path):
    """[state] where its name is."""
    nodes = {
        node.get("id"): node.find("{*}text") for node in ElementTree.parse(path).iterfind(".//{*}g[@class='node']")
    }
    texts = [nodes[name] for name in sorted(nodes) if name.startswith("state-")]
    return np.array([complex(float(text.get("x")), float(text.get("y"))) for text in texts])


def test_a_circle_and_a_line(run):
    assert run("convert", "zoo:cyclic:7", "--out", "circle.svg", "--layout", "circle")[0] == 0
    assert run("convert", "zoo:cyclic:7", "--out", "line.svg", "--out", "line.pdf", "--layout", "line")[0] == 0
    radii = np.abs(places("circle.svg") - places("circle.svg").mean())
    assert len(radii) == 7 and np.ptp(radii) < 0.05 * radii.mean()
    assert np.ptp(places("line.svg").imag) < 1 and len(set(places("line.svg").real)) == 7
    assert Path("line.pdf").read_bytes().startswith(b"%PDF")
    with pytest.raises(cs.Error, match="auto, circle, line"):
        cs.load_automaton("zoo:parity").save("a.svg", layout="round")


def test_a_large_machine_has_every_state_apart_and_every_arrow(tmp_path):
    machine = cs.load_automaton("zoo:random:150").minimal()
    machine.save(tmp_path / "a.svg")
    found = places(tmp_path / "a.svg")
    assert len(found) == machine.states > 90 and np.sort(np.abs(found[:, None] - found), 1)[:, 1].min() > 40
    arrows = {f"{state}-{target}" for state, row in enumerate(machine.delta) for target in row}
    assert set(re.findall(r'id="arrow-(\d+-\d+)', (tmp_path / "a.svg").read_text().replace("&#45;", "-"))) == arrows


def test_arrows_have_probabilities(tmp_path):
    cs.load_automaton("zoo:ring").save(tmp_path / "a.tex")
    probabilities = re.findall(r"[012]\{:\} (0\.\d\d)", (tmp_path / "a.tex").read_text())
    assert sorted(probabilities) == ["0.20"] * 6 + ["0.25"] * 6 + ["0.55"] * 6


ODD = cs.Automaton(["\\input{x}", "%$&#_^~"], [[1, 0], [0, 1]], ["}\\bye", "[3pt]<|>"])


def test_names_are_no_commands_in_tex(tmp_path):
    ODD.save(tmp_path / "a.tex")
    commands = set(re.findall(r"\\([a-z]+)", (tmp_path / "a.tex").read_text()))
    assert "textbackslash" in commands and not commands & {"input", "bye"}


@needs_tex
@pytest.mark.parametrize("layout", ["auto", "circle", "line"])
def test_tex_compiles(tmp_path, layout):
    ODD.save(tmp_path / "a.tex", layout=layout)
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{tikz}\begin{document}\input{a}\end{document}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, check=True, capture_output=True)
    assert (tmp_path / "paper.pdf").stat().st_size > 1000
