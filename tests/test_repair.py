"""`repair` and `train --certify`, judged by running every word through the model that comes back."""

import itertools
import json
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers as hf
from makers import untrained
from oracles import words_up_to

import cachestate as cs
from cachestate.models.optimisers import Optimisers
from cachestate.models.transformer import network_of
from cachestate.util import clock
from cachestate.verification.schedule import Schedule

SHORT = Schedule(repair_steps=150, repair_seconds=40, round_proof_seconds=2, first_proof_seconds=0.5)
ONE_ROUND = replace(SHORT, repair_seconds=2.5)
ENDS_IN_1 = "regex:(0|1)*1"
NO_11 = "regex:(0|10)*1?"
VOCAB = ["0", "1", "<bos>"]


@pytest.fixture
def flawed(run):
    """An untrained classifier in the file m.pt."""
    model = cs.train(ENDS_IN_1, steps=0, width=8, heads=2, blocks=2, max_length=8)
    model.save("m.pt")
    return model


def is_right(model, length, accepts):
    network, accept = network_of(model), model.config["outputs"].index("accept")
    return all(
        (network(torch.tensor([[0, *(1 + int(symbol) for symbol in word)]]))[0, -1].argmax() == accept)
        == accepts("".join(word))
        for word in words_up_to("01", length)
    )


def ends_in_1(word):
    return word.endswith("1")


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def tiny_gpt2(folder, **config):
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_head": 2, "n_layer": 1, "n_positions": 9, "vocab_size": 3}
    hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=2, eos_token_id=2, **config)).save_pretrained(folder)


@torch.no_grad()
def library_logits(folder):
    """Every word of 8 symbols without 11, and the logits after each of their prefixes."""
    words = [[*map(int, word)] for word in words_up_to("01", 8) if len(word) == 8 and "11" not in "".join(word)]
    tokens = torch.tensor([[2, *word] for word in words])
    return tokens, hf.AutoModelForCausalLM.from_pretrained(folder).eval()(tokens).logits


def test_a_file_is_repaired_and_its_certificate_checks(run, flawed):
    before = files()
    assert not is_right(flawed, 8, ends_in_1)
    outputs = "--out", "new.pt", "--report", "r.json", "--certificate", "c.json", "--plot", "p.svg"
    code, out, _ = run("repair", "m.pt", "--expect", ENDS_IN_1, *outputs, schedule=SHORT)
    assert code == 0 and "wrote new.pt, which is proved" in out
    assert {path.name for path in files().keys() - before} == {"new.pt", "r.json", "c.json", "p.svg"}
    assert files()[Path("m.pt")] == before[Path("m.pt")]
    assert is_right(new := cs.load_model("new.pt"), 8, ends_in_1)
    assert run("check", "new.pt", "c.json")[0] == 0 and run("check", "m.pt", "c.json")[0] == 1

    report = json.loads(Path("r.json").read_text())
    old, moved = (torch.cat([one.weights[name].flatten() for name in new.weights]).double() for one in (flawed, new))
    assert report["repair"]["weights_moved"] == pytest.approx(float((moved - old).norm() / old.norm()), rel=1e-4)
    assert report["repair"]["right_before"] < report["repair"]["right_after"] == 1
    assert report["expect"]["certified_length"] == 8


def test_a_model_in_memory_is_left_alone_and_a_right_one_is_not_trained(flawed):
    weights = {name: tensor.clone() for name, tensor in flawed.weights.items()}
    repaired = cs.repair(flawed, expect=ENDS_IN_1, schedule=SHORT)
    assert repaired.proved and repaired.result.expect.ok and cs.check(repaired.model, repaired.certificate).ok
    assert all(torch.equal(flawed.weights[name], weights[name]) for name in weights)
    again = cs.repair(repaired.model, expect=ENDS_IN_1, schedule=SHORT)
    assert again.proved and (again.changes.weights_moved, again.report["repair"]["steps"]) == (0, 0)


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_folder_comes_back_as_one_that_transformers_loads(run, is_tied):
    tiny_gpt2("old", tie_word_embeddings=is_tied)
    before, task = files(), ("--vocab", "0,1,<bos>", "--labels", "support", "--expect", NO_11)
    assert run("repair", "old", *task, "--out", "new", "--certificate", "c.json", schedule=SHORT)[0] == 0
    assert all(files()[path] == content for path, content in before.items())
    tokens, logits = library_logits("new")
    assert (logits[..., 0] > 0).all() and torch.equal(logits[..., 1] > 0, tokens != 1)
    assert json.loads(Path("new/config.json").read_text())["tie_word_embeddings"] == is_tied
    assert run("check", "new", "c.json")[0] == 0


def test_a_language_model_keeps_its_probabilities_where_it_was_right(run):
    """The model learns that a 1 is rare after a 0, but on words that stop short of its last positions."""
    tiny_gpt2("old", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    module, tokens = hf.AutoModelForCausalLM.from_pretrained("old"), library_logits("old")[0]
    targets = torch.tensor([[0.8, 0.2, 0], [1, 0, 0], [0.8, 0.2, 0]])[tokens]
    targets[:, -1] = torch.tensor([0.8, 0.2, 0])  # the flaw: at the last position it allows 11
    optimiser = torch.optim.Adam(module.parameters(), 0.01)
    for _ in range(250):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(module(tokens).logits.mT, targets.mT).backward()
        optimiser.step()
    module.save_pretrained("old")
    repaired = cs.repair("old", NO_11, vocab=VOCAB, labels="support", threshold=0.05, schedule=SHORT)
    repaired.save("new")
    old, new = (library_logits(folder)[1].softmax(2) for folder in ("old", "new"))
    assert repaired.proved and not torch.equal(old[..., 1] > 0.05, tokens != 1)
    assert torch.equal(new[..., 1] > 0.05, tokens != 1)
    assert (old - new)[:, :-1].abs().max() < 0.05 and repaired.changes.max_tv < 0.05


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({}, {"suffix": ["<bos>"]}),
        ({"attention_dir": "bidirectional"}, {"read_at": "mean"}),
    ],
)
def test_other_kinds_of_model(config, options):
    model = untrained(0, length=7, blocks=1, outputs=["reject", "accept"], scale=0.3, **config)
    spec = "regex:0*1(0|1)*"
    assert not cs.evaluate(model, spec, **options).expect.ok
    repaired = cs.repair(model, spec, schedule=SHORT, **options)
    assert repaired.proved and cs.check(repaired.model, repaired.certificate).ok
    assert cs.extract(repaired.model, expect=spec, **options).expect.ok


def test_an_interrupted_repair_resumes_to_the_same_model(run, monkeypatch):
    monkeypatch.setattr(clock, "now", lambda: 0.0)  # so that only the work limits a round, on any machine
    cs.train("zoo:parity", steps=0, width=8, heads=2, max_length=5).save("m.pt")
    command, schedule = ("repair", "m.pt", "--expect", "zoo:parity", "--seconds", 60), replace(SHORT, repair_steps=100)
    assert run(*command, "--out", "whole.pt", "--report", "r.json", schedule=schedule)[0] == 0
    assert json.loads(Path("r.json").read_text())["repair"]["rounds"] > 1
    backward = torch.Tensor.backward

    def interrupting(loss, *arguments, **settings):
        if Path("new.pt.resume").exists():
            signal.raise_signal(signal.SIGINT)
        backward(loss, *arguments, **settings)

    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "backward", interrupting)
        assert run(*command, "--out", "new.pt", schedule=schedule)[0] == 130 and not Path("new.pt").exists()
    code, _, err = run(*command, "--out", "new.pt", "--seed", 1, schedule=schedule)
    assert code == 2 and "other settings" in err
    assert run(*command, "--out", "new.pt", schedule=schedule)[0] == 0 and not Path("new.pt.resume").exists()
    ours, theirs = (cs.load_model(name).weights for name in ("new.pt", "whole.pt"))
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)


@pytest.mark.parametrize(("schedule", "cause"), [(ONE_ROUND, "budget"), (SHORT, "stalled")])
def test_what_the_model_cannot_represent_is_not_called_proved(run, schedule, cause):
    """Without positions, one block cannot tell 011 from 101."""
    cs.train("regex:1(0|1)*", steps=0, width=8, heads=2, blocks=1, position_encoding="none").save("m.pt")
    task = "--expect", "regex:1(0|1)*", "--max-length", 8
    code, out, _ = run("repair", "m.pt", *task, "--out", "new.pt", "--report", "r.json", schedule=schedule)
    assert code == 3 and "the best model so far" in out and "represent this automaton" in out
    assert json.loads(Path("r.json").read_text())["repair"]["stopped"] == cause
    assert run("evaluate", "new.pt", *task)[0] == 1


def test_a_loss_that_diverges_leaves_the_model_as_it_was(flawed):
    """These logits are finite in float64, in which the model is verified, and not in float32."""
    huge = {
        name: tensor.double() * 1e25 ** ("ln_final.w" in name or "W_U" in name)
        for name, tensor in flawed.weights.items()
    }
    repaired = cs.repair(cs.Transformer.from_weights(flawed.config, huge), ENDS_IN_1, schedule=SHORT)
    assert (repaired.proved, repaired.stopped, repaired.changes.weights_moved) == (False, "diverged", 0)
    json.dumps(repaired.report, allow_nan=False)


def test_bad_input(refused, flawed):
    Path("box.py").write_text("import torch\nvocab = ['0', '1']\ndef model(x): return torch.zeros(*x.shape, 2)\n")
    tiny_gpt2("folder")
    assert "black box" in refused("repair", "box.py", "--expect", ENDS_IN_1, "--out", "new.pt")
    assert "m.pt" in refused("repair", "m.pt", "--expect", ENDS_IN_1, "--out", "m.pt")
    assert "folder" in refused("repair", "folder", "--vocab", "0,1,<bos>", "--expect", NO_11, "--out", "folder")
    assert "label" in refused("repair", "m.pt", "--expect", "zoo:cyclic:2", "--out", "new.pt")
    assert "--certify" in refused("train", "zoo:mess3", "--certify", "--out", "new.pt")
    assert "raise --memory" in refused("repair", "m.pt", "--expect", ENDS_IN_1, "--out", "new.pt", "--memory", 0.001)
    assert not Path("new.pt").exists()


def test_train_certify_takes_the_labels_of_an_automaton_that_has_probabilities_too(run):
    shape = "--width", 8, "--heads", 2, "--max-length", 2, "--steps", 100
    assert run("train", "zoo:ring", *shape, "--certify", "--out", "m.pt", schedule=SHORT)[0] == 0


def test_a_lone_logit_is_compared_by_its_sign(flawed):
    weights = flawed.weights | {name: flawed.weights[name][..., :1] for name in ("unembed.W_U", "unembed.b_U")}
    lone = cs.Transformer.from_weights(flawed.config | {"outputs": ["accept"]}, weights)
    assert cs.repair(lone, ENDS_IN_1, schedule=SHORT).changes.other_inputs_kept < 0.95


def test_train_certify(run):
    shape = "--width", 8, "--heads", 2, "--max-length", 8, "--steps", 1
    code, out, _ = run(
        "train", "zoo:tomita1", *shape, "--certify", "--certificate", "c.json", "--out", "m.pt", schedule=SHORT
    )
    assert code == 0 and "weights:     moved" in out and {path.name for path in files()} == {"m.pt", "c.json"}
    assert is_right(cs.load_model("m.pt"), 8, lambda word: "0" not in word) and run("check", "m.pt", "c.json")[0] == 0


def test_the_auxiliary_loss_teaches_the_previous_token_to_the_first_block():
    from sklearn.linear_model import LogisticRegression

    def probe_accuracy(auxiliary_loss):
        shape = {"max_length": 8, "width": 16, "heads": 2, "steps": 150}
        network = network_of(cs.train("zoo:even_pairs", auxiliary_loss=auxiliary_loss, **shape))
        tokens, residuals = torch.tensor([[0, *word] for word in itertools.product((1, 2), repeat=8)]), []
        network.run(tokens, residuals=residuals)
        inputs, previous = residuals[1][:, 3:].flatten(0, 1).numpy(), tokens[:, 2:-1].flatten().numpy()
        return LogisticRegression(max_iter=1000).fit(inputs, previous).score(inputs, previous)

    assert probe_accuracy(False) < 0.8 and probe_accuracy(True) > 0.99


def test_a_round_that_the_clock_cuts_short_keeps_its_steps(flawed, monkeypatch):
    """On this made-up machine only the steps take time, a second each."""
    time, descend = [0.0], Optimisers.descend

    def slowly(*arguments):
        time[0] += 1
        return descend(*arguments)

    monkeypatch.setattr(clock, "now", lambda: time[0])
    monkeypatch.setattr(Optimisers, "descend", slowly)
    repaired = cs.repair(flawed, ENDS_IN_1, seconds=100, schedule=SHORT)
    assert repaired.proved and 50 < repaired.report["repair"]["steps"] <= 100


def test_a_seed_gives_the_same_weights_on_several_threads(monkeypatch):
    """At this size, torch sums the gradient of an indexed tensor on several threads, in any order."""
    schedule = replace(SHORT, repair_steps=3, first_proof_seconds=0.1)
    threads, descend, steps = torch.get_num_threads(), Optimisers.descend, []

    def noting(optimisers, *arguments):
        descend(optimisers, *arguments)
        steps.append(torch.cat([tensor.detach().flatten() for tensor in optimisers.parameters.values()]))
        if len(steps) % 8 == 0:  # after five steps of training and three of repair
            raise KeyboardInterrupt

    monkeypatch.setattr(Optimisers, "descend", noting)
    torch.set_num_threads(2)
    try:
        for _ in range(3):
            with pytest.raises(KeyboardInterrupt):
                cs.repair(cs.train("zoo:dyck", max_length=40, steps=5), "zoo:dyck", schedule=schedule)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(steps[7], steps[15]) and torch.equal(steps[7], steps[23])
