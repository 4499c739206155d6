"""What a newcomer tries first must work, or say what to do instead."""

import json
import re
import warnings
from pathlib import Path

import pytest
from processes import exact_model
from schedules import NO_PROBES
from test_trained import RING

import cachestate as cs
from cachestate.extractor.probabilistic.corpus import Corpus
from cachestate.util import clock

GUIDE = (Path(__file__).parent.parent / "docs" / "guide.md").read_text()
COMPILED = Path(__file__).parent / "data" / "model-v1.pt"
NO_11 = cs.Weighted("01", [1, 0], [[[0.5, 0], [1, 0]], [[0, 0.5], [0, 0]]], [1, 1])


def notices(job):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        job()
    return [own for own in caught if own.category is cs.Notice]


def test_the_guides_language_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = next(block for block in re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL) if "support" in block)
    figure, language = code.splitlines()
    names = {"cs": cs, "model": exact_model(NO_11, 8)}
    exec(figure, names)
    assert Path("machine.pdf").read_bytes().startswith(b"%PDF") and eval(language, names).expect.ok


def test_a_dfa_stands_for_its_prefixes_under_support():
    def verdict(pattern):
        return cs.extract(exact_model(NO_11, 8), labels="support", threshold=0.05, expect=f"regex:{pattern}").expect

    assert verdict("(0|10)*").ok and "the prefixes of" in verdict("(0|10)*").statement
    found = verdict("(0|100)*")
    assert (found.counterexample, found.model_label, found.expected_label) == (("1", "0"), "0,1", "0")


def test_a_language_model_that_is_read_by_its_top_symbol_gets_advice():
    model = exact_model(NO_11, 8)
    tied = notices(lambda: cs.extract(model))[0]
    assert '`fit="probabilistic"`' in str(tied.message) and tied.filename == __file__
    with pytest.raises(cs.Error, match='`labels="support"`'):
        cs.extract(model, expect="regex:(0|10)*")
    assert not notices(lambda: cs.extract(RING, max_length=5))


@pytest.mark.parametrize("fit", ["probabilistic", "hidden"])
def test_a_slow_first_stage_may_use_the_time_of_the_later_ones(monkeypatch, fit):
    time, drawn = [0.0], Corpus.drawn

    def slowly(*arguments):
        time[0] += 3
        return drawn(*arguments)

    monkeypatch.setattr(clock, "now", lambda: time[0])
    monkeypatch.setattr(Corpus, "drawn", slowly)
    assert cs.extract(exact_model(NO_11, 8), fit=fit, seconds=10).fits


@pytest.mark.parametrize(
    "edges",
    [
        'A -> A [label="0: 0.5"]; A -> B [label="1: 0.5"]; B -> A [label="0: 1.0"]',
        'A -> A [label="0:.5"]; A -> B [label="1:.5"]; B -> A [label="0:1\\n1:0"]',
        'A -> A [label="0: 1/2"]; A -> B [label="1: 50%"]; B -> A [label="0: 100 %"]',
        'A -> A [label="0|0.5"]; A -> B [label="1 | 1/2"]; B -> A [label="0|1"]',
        'A -> A [label="1/2|0"]; A -> B [label="0.5 | 1"]; B -> A [label="1|0"]',
        'A -> A [label="0.5|0"]; A -> B [label="0.5|1"]; B -> A [label="1.0|0"]',
        "A -> A [label=0, probability=0.5]; A -> B [label=1, probability=0.5]; B -> A [label=0, probability=1]",
    ],
)
def test_a_process_drawn_by_hand(tmp_path, edges):
    (path := tmp_path / "m.dot").write_text(f"digraph {{ start [shape=point]; start -> A; {edges} }}")
    assert cs.load_process(path).matrices.tolist() == NO_11.matrices.tolist()


def test_a_drawn_process_whose_probabilities_are_off(refused):
    Path("m.dot").write_text('digraph { __start -> A; A -> A [label="0: 0.5, 1: 0.3"] }')
    assert "state A sum to 0.8" in refused("convert", "m.dot")


@pytest.mark.parametrize("fields", [{"states": ["p"]}, {"matrices": []}])
def test_a_guess_at_the_json_is_answered_with_an_example_that_loads(run, refused, fields):
    Path("m.json").write_text(json.dumps(fields))
    Path("m.json").write_text(refused("convert", "m.json").partition("as in ")[2])
    assert run("convert", "m.json")[0] == 0


def test_alphabets_that_differ_say_which_side_has_what(refused):
    assert "zoo:ring has '2', and the model has '0', '1'" in refused("extract", COMPILED, "--expect", "zoo:ring")
    assert "the model has '2', which zoo:parity lacks" in refused("extract", RING, "--expect", "zoo:parity")


def test_a_picture_leaves_out_labels_that_only_number_the_states(tmp_path):
    path, emissions = tmp_path / "a.svg", {"d0": [0.5, 0.5], "d1": [0.999, 0.001]}

    def picture(labels):
        delta = [[0, 1], [0, len(labels) - 1], [2, 0]][: len(labels)]
        cs.Automaton("01", delta, labels, emissions=emissions).save(path)
        return path.read_text()

    assert ">d0<" not in picture(["d0", "d1"]) and "0: 0.999" in path.read_text()
    assert ">d0<" in picture(["d0", "d1", "d0"])


def test_an_explanation_prints_its_statement_and_is_no_picture(tmp_path):
    explanation = cs.explain(COMPILED, schedule=NO_PROBES)
    assert str(explanation) == explanation.result.statement
    with pytest.warns(cs.Notice, match="HTML"):
        explanation.save(tmp_path / "page.pdf")


def test_a_start_token_of_ones_own_is_no_symbol():
    def ones_are_even(ids):
        return 1.0 - 2 * ((ids == 1).cumsum(1) % 2)

    given = {"vocab": [*"01^$"], "prompt": ["^"], "suffix": ["$"], "max_length": 4}
    with pytest.warns(cs.Notice, match="so it is no symbol"):
        assert cs.extract(ones_are_even, expect="zoo:parity", **given).expect.ok
    assert cs.extract(ones_are_even, alphabet=[*"01^"], **given).automaton.alphabet == ("0", "1", "^")
