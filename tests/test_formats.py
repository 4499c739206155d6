import json
import random
import re
import warnings
from xml.etree import ElementTree

import pygraphviz
import pytest
from aalpy.utils import load_automaton_from_file
from automata.fa.nfa import NFA
from oracles import SHARED, needs_shared, random_automaton, words_up_to

import cachestate as cs

pytestmark = pytest.mark.filterwarnings("ignore::cachestate.Notice")
EXPECTED = json.loads((SHARED / "automata/expected.json").read_text()) if SHARED.is_dir() else {}
ODD = ["<bos>", "a:b", "a,b", '"', "\\", "|", " ", "é", "a/b", "ε", "{x}", "&amp;"]


@pytest.fixture
def read(tmp_path):
    def call(extension, text):
        (tmp_path / f"a.{extension}").write_bytes(text.encode())
        return cs.load_automaton(tmp_path / f"a.{extension}").minimal()

    return call


@needs_shared
@pytest.mark.parametrize("name", EXPECTED)
def test_files_from_other_tools(name, run, refused, tmp_path):
    if "refused" in EXPECTED[name]:
        assert re.search(
            "no start state|two moves on .* different outputs", refused("convert", SHARED / "automata" / name)
        )
    else:
        assert run("convert", SHARED / "automata" / name, "--out", "a.json")[0] == 0
        assert EXPECTED[name].items() <= json.loads((tmp_path / "a.json").read_text()).items()


def dot(body, start="s [shape=point]; s -> p;"):
    return f"digraph {{ {start} {body} }}"


def jff(moves, kind="fa", states='<state id="0"><initial/></state><state id="1"><final/></state>'):
    listed = "".join(f"<transition><from>{a}</from><to>{b}</to>{rest}</transition>&#13;" for a, b, rest in moves)
    body = f"<type>{kind}</type>{states}<note><text>x</text></note>{listed}"
    return f'<?xml version="1.0"?><structure>&#13;{body}</structure>'


ONE = "q [shape=doublecircle]; p -> q [label=a];"
LANGUAGES = [
    ("dot", "digraph { node [shape=doublecircle]; p q; node [shape=circle]; s -> p; p -> q -> r [label=a] }", "a?"),
    ("dot", dot("q [peripheries=2]; p -> q [label=a]"), "a"),
    ("dot", dot(ONE, 'x [style=invis]; x -> p [label="start"];'), "a"),
    ("dot", dot(ONE, '"" -> p;'), "a"),
    ("dot", dot('q [shape=doublecircle]; p -> q [label="a,b"]; q -> q [label="a, c"]'), "[ab][ac]*"),
    ("dot", dot('q [shape=doublecircle]; p -> q [label="(, )"]'), "[()]"),
    ("dot", dot('subgraph x { "q" [shape=doublecircle] } /**/ "p" -> q [label=a] //\n u -> q [label=a]'), "a"),
    ("dot", dot('r [shape=doublecircle]; p -> q [label="ε"]; q -> r [label=a]; r -> p [label="&epsilon;"]'), "a+"),
    ("dot", dot('r [shape=doublecircle]; p -> r [label="λ"]; p -> r [label=a]; p -> p [label=a]'), "a*"),
    ("GV", "\ufeff" + dot(ONE).replace(";", ";\r\n"), "a"),
    ("dot", 'digraph DFA {-1 [label="root"]; I -> -1; -1 [label="#3 fin: 0:8 , \n path: 1:2 , "]; '
     '1 [label="fin: 0:1 , 1:4 , path: "]; -1 -> 1 [label="a "]; 1 -> 1 [label="b \n 1:2"]}', "ab*"),
    ("jff", jff([(0, 1, "<read/>"), (0, 0, "<read>a</read>")]), "a*"),
    ("jff", jff([(0, 1, "<read>ab</read>")]), "ab"),
    ("JFF", "\ufeff" + jff([(0, 1, "<read>[0-9]</read>")]), "[0-9]"),
    ("att", "3 1 a\r\n1 1 b\r\n1 0.5\r\n7 1 a\r\n", "ab*"),
    ("att", "0\t1\ta\ta\t0.5\n1\t0\t<eps>\t<eps>\t1\n1\n", "a+"),
    ("att", "0 1 a 0.5\n1\n0 Infinity", "a"),
]  # fmt: skip


@pytest.mark.parametrize(("extension", "text", "pattern"), LANGUAGES)
def test_acceptors(read, extension, text, pattern):
    assert read(extension, text) == cs.load_automaton(f"regex:{pattern}")


MOORE_STATES = '<state id="0"><initial/><output>x</output></state><state id="1"><output>y</output></state>'
WITH_OUTPUTS = [
    ("dot", dot('p [label="p|x", shape=doublecircle]; q [label="q / y"]; p -> q [label=a]'), "a", ["x", "y", "dead"]),
    ("dot", dot('p -> q [label="a,b / 1,2"]'), "a,b", [None, "1,2", "dead"]),
    ("dot", dot('q [shape=doublecircle]; p -> q [label="f(a,b)"]'), "f(a,b)", ["reject", "accept", "reject"]),
    ("jff", jff([(0, 1, "<read>a</read>")], "moore", MOORE_STATES), "a", ["x", "y", "dead"]),
    ("jff", jff([(0, 1, "<read>a</read><transout>y</transout>")], "mealy"), "a", [None, "y", "dead"]),
    ("att", "0 1 a y\n1\n", "a", [None, "y", "dead"]),
]


@pytest.mark.parametrize(("extension", "text", "symbol", "labels"), WITH_OUTPUTS)
def test_machines_with_outputs(read, extension, text, symbol, labels):
    assert read(extension, text) == cs.Automaton([symbol], [[1], [2], [2]], labels)


def test_no_accepting_state_is_the_empty_language_with_a_warning(read):
    with pytest.warns(cs.Notice, match="empty language"):
        assert read("dot", dot("p -> q [label=a]")).labels == ("reject",)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.dot", "digraph { p -> q [label=a] }", "no start state"),
        ("a.dot", "digraph {\n p -> ; }", "line 2"),
        ("a.dot", dot('p -> q [label="a/1"]; p -> r [label="a/2"]'), 'state p has two moves on "a"'),
        ("a.dot", dot("p -> q"), "from p to q has no label"),
        ("a.jff", jff([], "pda"), "pushdown"),
        ("a.jff", jff([], "turing"), "Turing"),
        ("a.jff", '<structure type="editor_panel"><structure type="fsa"/></structure>', "JFLAP 8"),
        ("a.jff", jff([(0, 1, "<read>a,b</read>")]), "ambiguous"),
        ("a.jff", jff([(0, 5, "<read>a</read>")]), "no state"),
        ("a.jff", '<!DOCTYPE s [<!ENTITY x "y">]><structure>&x;</structure>', "entities"),
        ("a.att", "0 1 a\nwhat is this\n", "line 2"),
        ("a.json", "", "empty"),
        (r"regex:(a)\1", None, "back-reference"),
        ("regex:(a", None, "not a valid regular expression"),
        ("regex:[ab]*a[ab]{30}", None, "limit"),
        ("regex:a{99999}", None, "limit"),
        ("zoo:dyck:x", None, "dyck[:depth=2]"),
        ("zoo:counter:99999999", None, "limit"),
    ],
)
def test_bad_sources(refused, tmp_path, name, text, cause):
    if text is not None:
        (tmp_path / name).write_text(text)
    assert cause in refused("convert", name, "--out", "out.json")


@pytest.mark.parametrize("pattern", ["(ab|b)*a?", "^a{2,3}[^a].$", "(a|b+?)(|c)", "(a*b)*c{2,}", "^ab$|^c$", "(a*)*b"])
def test_regular_expressions_agree_with_re(pattern):
    machine = cs.load_automaton(f"regex:{pattern}", alphabet="abc")
    for word in map("".join, words_up_to("abc", 6)):
        assert (machine.label(word) == "accept") == bool(re.fullmatch(pattern, word))


def odd_machine(labels):
    rng = random.Random(0)
    return cs.Automaton(ODD, [[rng.randrange(len(labels)) for _ in ODD] for _ in labels], labels).minimal()


@pytest.mark.parametrize("extension", ["dot", "json", "jff", "att"])
@pytest.mark.parametrize("labels", [["accept", "reject"], [*ODD, ""], ["0.5", "1.0"]], ids=["dfa", "moore", "numbers"])
def test_we_read_back_what_we_write(tmp_path, extension, labels):
    machine = odd_machine(labels)
    mealy = cs.Automaton(ODD, [*machine.delta, machine.delta[0]], [*machine.labels, None], machine.states)
    for written in machine, mealy:
        written.save(tmp_path / f"a.{extension}")
        back = cs.load_automaton(tmp_path / f"a.{extension}")
        assert back.isomorphic(written) and (back.label("") == written.label("") or extension == "att")


@pytest.mark.parametrize(
    ("kind", "labels"), [("dfa", ["accept", "reject"]), ("moore", ["x", "a,b", '"', "|", "<eos>", "\\"])]
)
def test_aalpy_and_graphviz_read_what_we_write(tmp_path, kind, labels):
    (machine := odd_machine(labels)).save(tmp_path / "a.dot")
    assert cs.load_automaton(load_automaton_from_file(tmp_path / "a.dot", kind)).isomorphic(machine)
    drawn = ElementTree.fromstring(pygraphviz.AGraph(tmp_path / "a.dot").draw(format="svg", prog="dot"))
    assert {text.text for text in drawn.iterfind(".//{*}g[@class='edge']/{*}text")} | {" "} == set(ODD)


def test_pictures_keep_text_as_text(tmp_path):
    machine = cs.Automaton(["<script>"], [[0]], ["<b>&"])
    machine.save(tmp_path / "a.png")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert "&lt;script&gt;" in machine._repr_svg_() and "&lt;b&gt;&amp;" in machine._repr_svg_()
    with pytest.raises(cs.LimitError, match="arrows"):
        cs.load_automaton("zoo:random:500").save(tmp_path / "b.svg")


@pytest.mark.parametrize("seed", range(5))
def test_objects_of_other_libraries(seed):
    dfa, moore = (random_automaton(random.Random(seed), 7, labels=labels) for labels in (2, 3))
    for machine, objects in (dfa, [dfa.to_automata_lib()]), (moore, []):
        assert all(
            cs.load_automaton(o).isomorphic(machine) for o in [*objects, machine.to_aalpy(), machine.to_networkx()]
        )
    for word in words_up_to("ab", 5, 1):
        theirs = moore.to_aalpy()
        assert theirs.execute_sequence(theirs.initial_state, word)[-1] == moore.label(word)
        assert dfa.to_automata_lib().accepts_input("".join(word)) == (dfa.label(word) == "accept")
    with warnings.catch_warnings(action="ignore"):
        assert cs.load_automaton(NFA.from_regex("(a|b)*ab")).isomorphic(cs.load_automaton("regex:[ab]*ab"))
