"""The printed lines on what is right, wrong and open claim no more than the run established."""

import json
from pathlib import Path

import numpy as np
import pytest

import cachestate as cs

pytestmark = pytest.mark.filterwarnings("ignore::cachestate.Notice")


def lines(out):
    return dict(line.strip().split(":", 1) for line in out.splitlines()[1:4])


@pytest.fixture
def parity(run):
    cs.compile("zoo:parity", max_length=6).save("m.pt")


def test_states_are_shown_by_the_users_names(run, parity):
    cs.Automaton("01", [[0, 1], [1, 0]], ["accept", "reject"], names=["even", "odd"]).save("p.json")
    assert "odd    reject  odd   even" in run("extract", "m.pt", "--expect", "p.json")[1]
    assert "0 is even, 1 is odd" in run("extract", "m.pt", "--expect", "p.json", "--out", "a.json")[1]


def test_an_empty_word_that_was_never_compared_is_not_called_right(run, parity):
    cs.Automaton("01", [[1, 1], [1, 1]], [None, "accept"]).save("p.json")
    code, out, _ = run("extract", "m.pt", "--expect", "p.json")
    assert code == 1 and "empty word" not in out and "0 symbols" not in out and "shortest" in lines(out)["still open"]


def test_a_run_that_compares_no_word_settles_nothing():
    model = cs.load_model(lambda ids: np.ones(np.shape(ids)), vocab="01")
    assert cs.extract(model, max_length=0, expect="regex:[01]*").expect.status == "unsettled"


def test_the_open_line_names_who_limited_the_length(run, parity):
    assert "no longer word" in lines(run("extract", "m.pt")[1])["still open"]
    assert "--max-length left out" in lines(run("extract", "m.pt", "--max-length", 4)[1])["still open"]


def test_a_printed_margin_is_rounded_down(run):
    model = cs.compile("zoo:parity", max_length=6)
    weights = {name: 0.9996 * own if name.startswith("unembed") else own for name, own in model.weights.items()}
    cs.Transformer.from_weights(model.config, weights).save("m.pt")
    assert "at least 0.999;" in run("extract", "m.pt", "--certify")[1]


def test_tokens_are_shown_as_they_were_typed(run):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast, set_seed

    tokenizer = Tokenizer(models.WordLevel({"The": 0, "Ġon": 1, "Ġoff": 2}, unk_token="The"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("lm")
    set_seed(0)
    GPT2LMHeadModel(GPT2Config(vocab_size=3, n_embd=8, n_layer=1, n_head=1, n_positions=6)).save_pretrained("lm")
    cs.Automaton(["Ġoff", "Ġon"], [[0, 0]], ["Ġon"]).save("on.json")
    alphabet = json.dumps([" on", " off"])
    code, out, _ = run("extract", Path("lm"), "--prompt-text", "The on", "--alphabet", alphabet, "--expect", "on.json")
    assert code == 1 and "Ġ" not in out and "' off'" in out and "prompt 'The on'" in out


def test_a_dfa_need_not_be_minimal_to_stand_for_its_prefixes():
    def only_a(ids):
        return np.broadcast_to([1.0, -1.0], (*np.shape(ids), 2))

    model = cs.load_model(only_a, vocab=["a", "b", "<bos>"], outputs="ab")
    a_star = cs.Automaton("ab", [[0, 1], [2, 2], [2, 2]], ["accept", "reject", "reject"])
    assert cs.extract(model, labels="support", max_length=5, expect=a_star).expect.ok
