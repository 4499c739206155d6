"""A file of each format version, as the releases wrote them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import cachestate as cs

DATA = Path(__file__).parent / "data"


def test_an_automaton_a_model_and_a_report():
    parity = cs.load_automaton("zoo:parity")
    assert cs.load_automaton(DATA / "automaton-v1.json") == parity
    report = cs.extract(DATA / "model-v1.pt", expect=parity).report
    stored = json.loads((DATA / "report-v1.json").read_text())
    assert stored.pop("expect").items() <= report["expect"].items()
    assert stored.pop("tolerance") < 1e-12 > report["tolerance"]
    assert stored.pop("settings").items() <= report["settings"].items()
    assert stored == {key: report[key] for key in stored}


@pytest.mark.parametrize(
    ("model", "certificate", "method"),
    [
        ("model-v1.pt", "certificate-v1.json", "cascade"),
        ("one-block-v1.pt", "certificate-bounds-v1.json", "bounds"),
        ("two-blocks-v1.pt", "certificate-bounds-v2.json", "bounds"),
        ("one-block-v1.pt", "certificate-enumeration-v1.json", "enumeration"),
    ],
)
def test_certificates(model, certificate, method):
    assert json.loads((DATA / certificate).read_text())["method"] == method
    assert cs.check(DATA / model, DATA / certificate).ok


@pytest.mark.parametrize("length", [1, 3, 5])
def test_a_first_version_certificate_with_too_wide_a_margin_is_rejected(length):
    certificate = json.loads((DATA / "certificate-bounds-v1.json").read_text())
    certificate["margins"][length] = 1000.0
    assert not cs.check(DATA / "one-block-v1.pt", certificate).ok


def test_every_certificate_is_written_in_the_latest_version():
    assert cs.extract(DATA / "model-v1.pt", certify=True).certificate["version"] == 3


def test_a_certificate_outlives_a_corrected_prompt():
    assert cs.load_model(DATA / "classifier-v1").config["prompt"] == []  # the release put its end token in front
    assert cs.check(DATA / "classifier-v1", DATA / "certificate-classifier-v1.json").ok


@pytest.mark.parametrize("folder", sorted((DATA / "folders-v1").iterdir()), ids=lambda path: path.name)
def test_certificates_for_folders_that_are_now_read_by_transformers(folder, tmp_path):
    """Release f32ce2e wrote them, with its own reading of the config and the tokenizer."""
    model = cs.load_model(folder)
    named = cs.load_model(folder, vocab=model.config.get("vocab", ["a", "b", "<s>", "</s>", "<pad>", "<unk>"]))
    assert cs.check(model, folder / "certificate.json").ok and cs.check(named, folder / "certificate-named.json").ok

    shutil.copytree(folder, tmp_path / "changed")
    weights = load_file(folder / "model.safetensors")
    weights[max(weights)].view(-1)[0] += 0.01
    save_file(weights, tmp_path / "changed/model.safetensors")
    assert "other weights" in cs.check(tmp_path / "changed", folder / "certificate.json").message


def test_an_interrupted_training_run_resumes(run):
    shutil.copy(DATA / "training-v1.pt.resume", "m.pt.resume")
    sizes = ["--steps", 12, "--width", 4, "--heads", 1, "--blocks", 1, "--max-length", 3, "--batch", 4]
    assert run("train", "zoo:parity", *sizes, "--out", "m.pt")[0] == 0 and not Path("m.pt.resume").exists()
    ours, theirs = cs.load_model("m.pt").weights, cs.load_model(DATA / "trained-v1.pt").weights
    # A key's bias has no gradient but rounding, which Adam scales up, and which differs between processors.
    assert all(torch.allclose(ours[name], theirs[name], atol=1e-4) for name in theirs if not name.endswith("b_K"))


@pytest.mark.parametrize("table", ["sweep-v1.csv", "sweep-v2.csv"])
def test_a_sweep_goes_on_from_its_table(run, table):
    shutil.copy(DATA / table, "t.csv")
    shutil.copy(DATA / "model-v1.pt", "new.pt")
    assert run("sweep", "model-v1.pt", "new.pt", "--out", "t.csv", "--workers", 0, "--max-length", 3)[0] == 0
    header, old, new = Path("t.csv").read_text().splitlines()
    assert [header, old] == (DATA / "sweep-v2.csv").read_text().splitlines() and new == old.replace("model-v1", "new")
