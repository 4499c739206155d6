import json
import signal
from pathlib import Path

import pytest
import torch
from makers import untrained
from oracles import SHARED, arrays, needs_shared, plain_labels, plain_logits, words_up_to

import cachestate as cs
from cachestate.extractor.cascade import passes
from cachestate.extractor.prefix_tree import PrefixTree
from cachestate.models.trainer import Trainer
from cachestate.verification.schedule import Schedule

pytestmark = pytest.mark.filterwarnings("ignore::cachestate.Notice")
RING = Path(__file__).parent.parent / "examples" / "ring.pt"


@pytest.mark.parametrize("seed", [0, 1, 4, 6])
def test_the_tree_equals_brute_force_in_any_memory(seed):
    model = untrained(seed, 10)
    labels = plain_labels(model, 10)
    for memory in 4, 0.001:
        result = cs.extract(model, engine="tree", fit="exact", memory=memory)
        assert result.exact_length == 10 and all(result.automaton.label(w) == label for w, label in labels.items())
    labels[()] = model.config["outputs"][plain_logits(arrays(model), [[0]]).argmax()]
    core = cs.extract(model, engine="tree", max_states=8)
    differing = sorted(
        (word for word, label in labels.items() if core.automaton.label(word) != label), key=lambda w: (len(w), w)
    )
    assert (core.exact_length, core.counterexample) == (len(differing[0]) - 1, differing[0])
    assert [row.length for row in core.agreement] == list(range(len(differing[0]), 11))
    for row in core.agreement:
        assert row.share == pytest.approx(1 - sum(len(word) == row.length for word in differing) / 2**row.length)


@pytest.mark.parametrize("engine", ["cascade", "tree"])
def test_support_follows_only_what_the_model_allows(engine):
    sinks = 0
    for seed in range(8):
        model, outputs = untrained(seed, 6, blocks=1, outputs=["0", "1", "a,b"]), ["0", "1", "a\\,b"]
        result = cs.extract(model, labels="support", fit="exact", engine=engine)
        for word in words_up_to("01", 6):
            logits = plain_logits(arrays(model), [[0, *(int(symbol) + 1 for symbol in word)]])[0]
            live = all(row[int(symbol)] > 0 for row, symbol in zip(logits, word))
            sinks += not live
            assert result.automaton.label(word) == (
                ",".join(n for n, x in zip(outputs, logits[-1]) if x > 0) if live else "dead"
            )
    assert 100 < sinks < 1000


@pytest.mark.parametrize("seed", [0, 2, 3, 5, 6])
def test_no_small_automaton_fits_an_untrained_model(run, seed):
    untrained(seed, 12).save("m.pt")
    code, out, _ = run("extract", "m.pt", "--engine", "tree", "--out", "a.json", "--report", "r.json")
    assert code == 3 and out.startswith("no small automaton fits") and Path("a.json").exists()


def test_a_near_tie_is_reported():
    w = arrays(model := untrained(0, 4, outputs="uv"))
    w["unembed.W_U"][:, 1], w["unembed.b_U"][1] = w["unembed.W_U"][:, 0], w["unembed.b_U"][0] + 1e-9
    with pytest.warns(cs.Notice, match="near tie"):
        assert cs.extract(cs.Transformer.from_weights(model.config, w)).report["near_tie"]


def test_the_core_grows_past_the_tree():
    schedule = Schedule().without("bounds", "search")  # bounds would go on from there, and there is nothing to find
    result = cs.extract(cs.compile("zoo:counter:20", max_length=48), engine="tree", memory=0.001, schedule=schedule)
    assert result.report["covered_length"] < 19 and result.automaton == cs.load_automaton("zoo:counter:20")
    assert result.exact_length == result.report["covered_length"] and all(row.samples for row in result.agreement)


def test_the_shipped_ring(run):
    ring, model = cs.load_automaton("zoo:ring"), cs.load_model(RING)
    assert RING.stat().st_size < 1e6
    for word in words_up_to("012", 7, 7)[::5]:
        assert [str(int(top)) for top in model.logits(word).argmax(1)] == [ring.label(word[:n]) for n in range(8)]
    code, out, _ = run("extract", RING, "--max-length", 7, "--expect", "zoo:ring", "--plot", "agreement.svg")
    assert code == 0 and "6 states" in out and "every word counted" in Path("agreement.svg").read_text()
    result = cs.extract(model, labels="distribution", max_length=6)
    assert result.states == 6 and result.report["centres"]["d0"] == pytest.approx([0.55, 0.25, 0.2], abs=0.01)


def test_ctrl_c_keeps_the_levels_that_were_finished(monkeypatch, run):
    stride = PrefixTree.stride

    def interrupted(tree, suffixes, budget):
        if tree.length + suffixes.depth > 9:
            signal.raise_signal(signal.SIGINT)
        stride(tree, suffixes, budget)

    monkeypatch.setattr(PrefixTree, "stride", interrupted)
    assert "interrupted" in run("extract", RING, "--seconds", 1000, "--report", "r.json")[1]
    report = json.loads(Path("r.json").read_text())
    assert report["stopped"] == "interrupt" and 4 <= report["covered_length"] <= 9


def test_ctrl_c_in_the_cascade_claims_nothing_unfinished(monkeypatch):
    model, run_head = cs.compile("zoo:parity", max_length=8), passes.run_head
    monkeypatch.setattr(passes, "run_head", lambda *given: signal.raise_signal(signal.SIGINT) or run_head(*given))
    result = cs.extract(model, expect="zoo:parity")
    assert (result.stopped, result.exact_length, result.expect.status) == ("interrupt", 0, "unsettled")


def test_training_resumes_to_the_same_weights(run, monkeypatch):
    arguments = ["train", "zoo:tomita4", "--steps", 60, "--width", 16, "--max-length", 8, "--out"]
    assert run(*arguments, "whole.pt")[0] == 0
    draw, calls = Trainer.draw, []

    def interrupted(*given):
        calls.append(0)
        if len(calls) == 25:
            signal.raise_signal(signal.SIGINT)
        return draw(*given)

    monkeypatch.setattr(Trainer, "draw", interrupted)
    assert run(*arguments, "parts.pt")[0] == 130 and torch.load("parts.pt.resume")["step"] == 25
    assert "other settings" in run(*arguments, "parts.pt", "--seed", 1)[2]
    assert "the optimum is 0.0000" in run(*arguments, "parts.pt")[1] and not Path("parts.pt.resume").exists()
    whole, parts = (cs.load_model(name).weights for name in ("whole.pt", "parts.pt"))
    assert all(torch.equal(whole[name], parts[name]) for name in whole)


def test_a_model_trained_on_labels_gives_its_automaton():
    model = cs.train("zoo:flip_flop", steps=300, width=16, blocks=1, max_length=8)
    assert cs.extract(model, expect="zoo:flip_flop").expect.isomorphic


def huang(name):
    symbols = json.loads((SHARED / f"models/huang/{name}/truth.json").read_text())["alphabet"]
    return {"vocab": [*symbols, "<bos>", "<sep>", "<eos>", "<pad>"], "labels": "support"}


@needs_shared
@pytest.mark.parametrize("name", ["tomita1", "tomita2", "D2", "tomita4"])
def test_published_checkpoints_give_their_automata(name):
    result = cs.extract(SHARED / "models/huang" / name, **huang(name), max_length=14)
    assert result.fits and result.automaton == cs.load_automaton(SHARED / f"models/huang/{name}/truth.json")
    assert result.exact_length == 14


@needs_shared
def test_accept_gives_the_zoos_dfa():
    result = cs.extract(
        SHARED / "models/huang/tomita4", **huang("tomita4"), accept="<eos>", max_length=14, expect="zoo:tomita4"
    )
    assert result.expect.ok and result.automaton == cs.load_automaton("zoo:tomita4")


@needs_shared
def test_the_nanogpt_ring_has_six_states_and_one_flaw():
    result = cs.extract(SHARED / "models/ring/ckpt.pt", vocab=["0", "1", "2", "<bos>"], max_length=10)
    assert result.automaton == cs.load_automaton("zoo:ring")
    assert (result.exact_length, "".join(result.counterexample)) == (8, "102020202")
    assert result.agreement[0].share == pytest.approx(1 - 3**-9)


@pytest.mark.parametrize("breaks_at", [9, 11])
def test_a_model_that_breaks_down_past_its_training_length_keeps_its_small_automaton(breaks_at):
    def no_00_until_it_breaks(ids):
        is_zero = ids == 0
        has_00 = torch.nn.functional.pad(is_zero[:, 1:] & is_zero[:, :-1], (1, 0)).cumsum(1) > 0
        places = torch.arange(ids.shape[1])
        noise = (ids * (places**3 % 17)).cumsum(1) % 7 == 0
        return 1.0 - 2 * (has_00 ^ (noise & (places >= breaks_at)))

    result = cs.extract(no_00_until_it_breaks, vocab=["0", "1", "<bos>"], max_length=16)
    assert result.fits and result.automaton.isomorphic(cs.load_automaton("regex:(1|01)*0?").minimal())
    assert result.exact_length == breaks_at - 1 and max(row["states"] for row in result.candidates) > 50
