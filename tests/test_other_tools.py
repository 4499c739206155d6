"""What we do not understand in a file is refused by name or warned of, and never taken as a symbol in silence."""

import json
import random
import re
import warnings

import pytest
from aalpy import utils as aalpy
from oracles import words_up_to
from test_formats import dot, jff

import cachestate as cs

FINAL = "q [shape=doublecircle];"


@pytest.fixture
def read(tmp_path):
    """The automaton, and all warnings as one text."""

    def call(extension, text):
        (tmp_path / f"a.{extension}").write_bytes(text.encode())
        with warnings.catch_warnings(record=True, action="always") as caught:
            automaton = cs.load_automaton(tmp_path / f"a.{extension}").minimal()
        return automaton, " ".join(str(warning.message) for warning in caught)

    return call


def moves(*labels, name=""):
    return dot(FINAL + "".join(f'p -> q [label="{label}"];' for label in labels)).replace("{", name + " {", 1)


def fstdraw(*labels):
    arcs = "".join(f'{n} -> {n + 1} [label = "{label}"];' for n, label in enumerate(labels))
    return f'digraph FST {{ 0 [style = bold]; {len(labels)} [label = "9/0", shape = doublecircle]; {arcs} }}'


@pytest.mark.parametrize(
    ("extension", "text", "pattern", "warning"),
    [
        ("att", "0\t1\t \t \n1\t2\tb\tb\n2\n", " b", ""),
        ("att", "0\t1\t@_COLON_@\t@_COLON_@\t0.000\n1\t2\t@\t@\t0.000\n2\t0.000\n", ":@", ""),
        ("att", "0 1 a a\n1 1 a a Infinity\n1\n", "a", ""),
        ("att", "0 1 a\n1 1 a Infinity\n1\n", "a", "weights"),
        ("att", "0 1 a a 1.5\n1\n", "a", "weights are dropped"),
        ("att", "0 1 0 0\n1 2 3 3\n2\n", "03", "it is the empty move"),
        ("att", "0 0 0 0\n0 0 1 1\n0\n", "[01]*", ""),
        ("att", "0 1 λ\n1\n", "λ", "not as an empty move"),
        ("dot", dot(FINAL + "p -> r [label=𝜖]; r -> q [label=ɛ]; q -> q [label=a]"), "a*", ""),
        ("dot", dot(FINAL + "q -> p [label=a, dir=back]"), "a", ""),
        ("dot", dot(FINAL + "q -> p [label=a, dir=both]"), "a(aa)*", ""),
        ("dot", "digraph { p [style=bold]; q [shape=doublecircle]; p -> q [label=a] }", "a", ""),
        ("dot", fstdraw("a:a", "<eps>:<eps>", ":::"), "a:", ""),
        ("dot", fstdraw("a/0.5", "/"), "a/", "weights are dropped"),
        ("dot", moves("a", "X", name="MONA_DFA").replace("X", "b"), "a|b", ""),
        ("dot", moves("!", "&", "<", "1"), "[!&<1]", ""),
        ("jff", jff([(0, 1, "<read>a</read>")]).replace("<structure>", '<structure type="fa">'), "a", ""),
        ("jff", jff([(0, 1, "<read>ε</read>")]), "ε", "not as an empty move"),
    ],
)
@pytest.mark.filterwarnings("ignore::cachestate.Notice")
def test_acceptors(read, extension, text, pattern, warning):
    automaton, warned = read(extension, text)
    assert automaton == cs.load_automaton(f"regex:{pattern}") and warning in warned and bool(warning) == bool(warned)


@pytest.mark.parametrize(
    ("extension", "text", "warning"),
    [
        ("att", "0 1 a 7\n1 0 b 1\n0\n1\n", "if it holds weights"),
        ("att", "0 1 a x\n1\n", "final is dropped"),
        ("att", "0 1 eps\n1\n", "not as an empty move"),
        ("dot", moves("epsilon"), "not as an empty move"),
        ("dot", moves(r"$\\varepsilon$"), "not as an empty move"),
        ("dot", moves("a") + moves("b"), "several graphs"),
        ("dot", f'digraph {{ I -> 0; 0 [label="fin: 0:{"9" * 5000} path:"]; 0 -> 0 [label=a] }}', "empty language"),
        ("json", '{"alphabet": ["a"], "start": 0, "delta": [[0]], "labels": ["Accept "]}', "not as a DFA"),
        ("dot", moves("a-z"), "as one symbol"),
        ("dot", moves("a|b"), "as one symbol"),
        ("dot", moves("!ack", "?req"), "not as a guard"),
        ("dot", moves("a:2.5"), "not as a weight"),
        ("jff", jff([(0, 1, "<read>a</read><transout/>")], "mealy"), "final is dropped"),
        ("json", '{"alphabet": ["ε"], "start": 0, "delta": [[0]], "labels": ["x"]}', "not as an empty move"),
    ],
)
def test_the_other_reading_is_named(read, extension, text, warning):
    assert warning in read(extension, text)[1]


@pytest.mark.parametrize(
    ("extension", "text", "cause"),
    [
        ("att", "0 1 @U.case.up@ @U.case.up@\n1", "flag diacritic"),
        ("att", "0 1 a @_UNKNOWN_SYMBOL_@\n1", "any other symbol"),
        ("att", "0 1 @_LM_@\n1", "special symbol"),
        ("att", "0 1 a\n1\n--\n0 1 b\n1", "second machine"),
        ("dot", moves("a & !b"), "guard"),
        ("dot", moves("p", "!p"), "guard"),
        ("dot", moves("true", name="MONA_DFA"), "guard"),
        ("dot", moves("x <= 2.5"), "guard"),
        ("dot", moves(r"0 1\nX,1"), "columns of bits"),
        ("dot", moves("X", "0", name="MONA_DFA"), "columns of bits"),
        ("dot", moves("a").replace("{", '{ label="Inf(0)";', 1), "infinite words"),
        ("dot", moves("a, Z → AZ"), "pushdown"),
        ("dot", r'digraph { I -> 0; 0 [label="fin: path:"]; 0 -> 0 [label="a \nsize < 3"] }', "guard"),
        ("jff", jff([(0, 1, "<read>a</read>")], "mealy"), "<transout>"),
        ("jff", jff([(0, 1, "<read>a</read>")], "moore"), "<output>"),
        ("jff", jff([(0, 1, "<input>a</input>")]), "<read>"),
        ("jff", jff([], "re"), "regex:"),
        ("json", '{"types": [], "alphabet": [], "nodes": [], "edges": []}', "FlexFringe"),
    ],
)
def test_refused_by_name(read, extension, text, cause):
    with pytest.raises(cs.Error, match=cause):
        read(extension, text)


def test_the_limit_of_states_holds_for_json(read):
    fields = {"alphabet": ["a"], "start": 0, "delta": [[0]] * 100_001, "labels": ["x"] * 100_001}
    with pytest.raises(cs.LimitError, match="100,000 states"):
        read("json", json.dumps(fields))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: aalpy.generate_random_mdp(4, 2, 3), "Markov decision process"),
        (lambda: aalpy.generate_random_smm(4, 2, 3), "stochastic Mealy"),
        (lambda: aalpy.generate_random_sevpa(3, 2, 2, 2, 0.5, 0.5), "pushdown"),
        (lambda: aalpy.generate_random_ONFSM(4, 2, 3, multiple_out_prob=1), "two moves"),
    ],
)
def test_the_other_kinds_that_aalpy_writes(tmp_path, make, cause):
    random.seed(0)
    aalpy.save_automaton_to_file(make(), tmp_path / "a")
    with pytest.raises(cs.Error, match=cause):
        cs.load_automaton(tmp_path / "a.dot")


@pytest.mark.parametrize(("label", "outputs"), [("0/x, 1/y", "xy"), ("0,1/x", "xx"), (r"0 / x\n1 / y", "xy")])
def test_several_moves_of_a_mealy_machine_on_one_edge(read, label, outputs):
    automaton, warned = read("dot", dot(f'p -> p [label="{label}"]'))
    assert "".join(automaton.label(symbol) for symbol in "01") == outputs and not warned


def test_states_that_show_only_their_outputs(read):
    automaton, warned = read("dot", dot("p [label=low]; q [label=high]; p -> q [label=t]; q -> p [label=t]"))
    assert automaton == cs.Automaton("t", [[1], [0]], ["low", "high"]) and "read as its output" in warned


@pytest.mark.parametrize("extension", ["dot", "json", "jff", "att"])
def test_what_we_write_is_never_taken_for_any_of_these(read, tmp_path, extension):
    symbols = ["0", "λ", "ɛ", "eps", "@P.x@", "@_LM_@", "@0@", "--", "a & b", "x<3", "a:1.0", "true", r"\u001b"]
    machine = cs.Automaton(sorted(symbols), [[1] * len(symbols), [0] * len(symbols)], ["accept", "reject"])
    with warnings.catch_warnings(action="ignore"):
        machine.save(tmp_path / f"b.{extension}")
    assert read(extension, (tmp_path / f"b.{extension}").read_text()) == (machine, "")


PIECES = [
    *"aAb.é |()*+?^$", r"\w", r"\W", r"\d", r"\S", r"[\S\s]", "[^a]", "[]a]", r"[^\Wb]", r"\n", r"\x61", r"\141", "{2}",
    "{,1}", "{1,}", "{", "{}", "(?:", "(?i:", "(?s:", "(?-i:", "(?a:", "(?x:", "(?P<n>", "(?#)", "#", "\n", r"\Z",
]  # fmt: skip


def random_pattern(rng):
    return rng.choice(["", "", "(?i)", "(?s)", "(?x)"]) + "".join(rng.choices(PIECES, k=rng.randint(1, 7)))


def agrees_with_re(pattern):
    """None if it is refused."""
    try:
        machine = cs.load_automaton(f"regex:{pattern}", alphabet="aAbé1 \n{")
    except cs.Error as error:
        if not re.search("anchor|possessive|look-around|back-reference", str(error)):
            with pytest.raises((re.error, ValueError)):
                re.compile(pattern)
        return None
    words = map("".join, words_up_to(machine.alphabet, 3))
    return all((machine.label(word) == "accept") == bool(re.fullmatch(pattern, word)) for word in words)


@pytest.mark.filterwarnings("ignore")
def test_random_regular_expressions_agree_with_re():
    rng = random.Random(0)
    patterns = [r"\w+", r"[\S\s]a", "(?i)ab", "(?s)a.", *(random_pattern(rng) for _ in range(500))]
    found = [agrees_with_re(pattern) for pattern in patterns]
    assert found[:4] == [True] * 4 and False not in found and found.count(True) > 100


HFST = """digraph H {{ q0 [label="q0"]; q1 [shape=doublecircle]; {start}
q0 -> q1 [label="{first} "]; q1 -> q1 [label="{loop} "] }}"""


def drawn(tmp_path, text):
    (tmp_path / "a.dot").write_text(text)
    return cs.load_automaton(tmp_path / "a.dot")


@pytest.mark.parametrize("start", ["", "s [shape=point]; s -> q0;"])
def test_hfsts_drawings(tmp_path, start):
    for first, loop, pattern in ("x", "y, z", "x(y|z)*"), ("00, x", "y", "x?y*"):
        machine = drawn(tmp_path, HFST.format(start=start, first=first, loop=loop))
        assert machine.isomorphic(cs.load_automaton(f"regex:{pattern}"))
    assert drawn(tmp_path, HFST.format(start=start, first="x:u", loop="x:v, y:w")).label("xy") == "w"
    for loop, cause in (
        ("y, ??", "any other symbol"),
        ("?1:?2", "any other symbol"),
        (", ".join("abcdefghijklmnopqrstuv")[:63], "cut the label"),
    ):
        with pytest.raises(cs.Error, match=cause):
            drawn(tmp_path, HFST.format(start=start, first="x", loop=loop))


def test_gap_marks_the_start_with_a_triangle(tmp_path):
    text = (
        "digraph Automaton { 2 -> 1 [label=y]; 1 -> 2 [label=x]; 1 [shape=triangle, peripheries=2]; 2 [shape=circle] }"
    )
    assert drawn(tmp_path, text).isomorphic(cs.load_automaton("regex:(xy)*"))


def test_a_procedural_automaton_is_refused(tmp_path):
    states = 'a [label="F 0"]; b [label="F 1", shape=doublecircle]; __start0 -> a;'
    with pytest.raises(cs.Error, match='"F" calls a procedure'):
        drawn(tmp_path, f'digraph g {{ {states} a -> b [label="F", style=bold]; a -> b [label=x] }}')
    assert drawn(tmp_path, f'digraph g {{ {states} a -> b [label="G", style=bold] }}').label("G") == "accept"


@pytest.mark.parametrize(
    ("label", "cause"),
    [("x, ??", "any other"), ("anything_else", "any other"), ("x, y, ...", "shortened"), ("x, …, z", "shortened")],
)
def test_wildcards_and_shortened_labels_are_refused(tmp_path, label, cause):
    with pytest.raises(cs.Error, match=cause):
        drawn(tmp_path, f'digraph {{ __start0 -> a; a [shape=doublecircle]; a -> a [label="{label}"] }}')


def test_a_mark_that_may_be_a_wildcard_is_warned_of(tmp_path):
    with pytest.warns(cs.Notice, match='"@" is read as a symbol'):
        drawn(tmp_path, 'digraph { __start0 -> a; a [shape=doublecircle]; a -> a [label="x, @"] }')
