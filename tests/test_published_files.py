"""Checkpoints as people publish them: which file is meant, what its config and tokenizer say, what is refused."""

import argparse
import enum
import json
import os
import pickle
import subprocess
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from oracles import SHARED, needs_shared, words_up_to
from own_modules import VOCAB, Encoder, Lstm, MinGpt, SmallLlama, scrambled
from safetensors.torch import save_model
from test_checkpoints import CONFIGS, GPT2, ROTARY, TOKENS, change_config, ours
from test_converters import hooked
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import cachestate as cs

pytestmark = pytest.mark.filterwarnings("ignore::cachestate.Notice")
WORDS = words_up_to("01", 5, 1)


def gpt2(seed=0):
    return scrambled(hf.GPT2LMHeadModel(CONFIGS["gpt2"]), seed)


def undecided(module, suffix=()):
    """With the first weights that give some words one label, and some another."""
    for seed in range(100):
        scrambled(module, seed)
        logits = torch.cat([module(torch.tensor([[2, *map(int, word), *suffix]])).logits for word in WORDS[:14]])
        if len((logits > 0 if logits.shape[1] == 1 else logits.argmax(1)).unique()) == 2:
            return module


def is_like(source, module):
    logits = module(TOKENS)
    return torch.allclose(ours(source), (logits if torch.is_tensor(logits) else logits[0])[0], atol=2e-4)


def save_tokenizer(folder, names, template=None):
    tokenizer = Tokenizer(models.WordLevel({name: token for token, name in enumerate(names)}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if template:
        used = [(name, names.index(name)) for name in template.split() if name in names]
        tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=used)
    tokenizer.enable_padding(length=6)
    tokenizer.enable_truncation(3)
    tokenizer.save(str(folder / "tokenizer.json"))
    return hf.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))


def test_the_file_that_is_named_is_the_one_that_is_read(tmp_path):
    final, early = gpt2(0), gpt2(1)
    final.save_pretrained(tmp_path / "run")
    save_model(early, tmp_path / "run/model_step100.safetensors")
    assert is_like(tmp_path / "run", final) and is_like(tmp_path / "run/model.safetensors", final)
    assert is_like(tmp_path / "run/model_step100.safetensors", early)
    (tmp_path / "run/model.safetensors").rename(tmp_path / "run/model_step200.safetensors")
    with pytest.raises(cs.Error, match="several checkpoints"):
        cs.load_model(tmp_path / "run")

    final.save_pretrained(tmp_path / "parts", max_shard_size="10KB")
    save_model(early, tmp_path / "parts/model_step100.safetensors")
    shards = sorted((tmp_path / "parts").glob("model-*"))
    assert len(shards) > 1 and is_like(tmp_path / "parts", final) and is_like(shards[1], final)


@pytest.mark.parametrize(
    ("family", "template", "prompt", "suffix"),
    [("gpt2", None, [], []), ("gpt2", "<bos> $A", ["<bos>"], []), ("bert", "<bos> $A <eos>", ["<bos>"], ["<eos>"])],
)
def test_a_classifier_gets_what_its_tokenizer_gives(run, tmp_path, family, template, prompt, suffix):
    config = CONFIGS["gpt2"] if family == "gpt2" else hf.BertConfig(**ROTARY)
    module = scrambled(hf.AutoModelForSequenceClassification.from_config(config), 3)
    module.save_pretrained("m")
    tokenizer = save_tokenizer(tmp_path / "m", VOCAB, template)
    out = run("extract", "m", "--fit", "exact", "--out", "a.json", "--report", "r.json")[1]
    assert ("prompt <bos>" if prompt else "no prompt") in out
    settings, automaton = json.loads(Path("r.json").read_text())["settings"], cs.load_automaton("a.json")
    assert (settings["prompt"], settings["suffix"]) == (prompt, suffix)
    for word in WORDS:
        assert (
            automaton.label(word) == f"LABEL_{module(torch.tensor([tokenizer.encode(' '.join(word))])).logits.argmax()}"
        )


def test_prompt_text_is_neither_padded_nor_cut(tmp_path):
    gpt2().save_pretrained(tmp_path)
    tokenizer = save_tokenizer(tmp_path, VOCAB, "<bos> $A")
    for text in "1", "1 0 0 1":
        prompt = cs.extract(tmp_path, prompt_text=text).report["settings"]["prompt"]
        assert prompt == tokenizer.convert_ids_to_tokens(tokenizer.encode(text))


@pytest.mark.parametrize("by_tokenizer", [False, True])
def test_default_ids_that_fall_on_symbols(tmp_path, by_tokenizer):
    sizes = {key: value for key, value in ROTARY.items() if "token" not in key} | {"vocab_size": 5}
    hf.LlamaForCausalLM(hf.LlamaConfig(**sizes)).save_pretrained(tmp_path)
    names = ["0", "1", "2", "3", "<s>"]
    if by_tokenizer:
        save_tokenizer(tmp_path, names)
    settings = cs.extract(tmp_path, vocab=None if by_tokenizer else names, max_length=2).report["settings"]
    assert (settings["alphabet"], settings["prompt"]) == (names[:4], ["<s>"])


def test_berts_own_token_names_give_their_roles():
    module = hf.BertForSequenceClassification(
        hf.BertConfig(**ROTARY | {"vocab_size": 5, "bos_token_id": None, "eos_token_id": None})
    )
    settings = cs.extract(module, vocab=["[PAD]", "[CLS]", "[SEP]", "a", "b"], max_length=2).report["settings"]
    assert [settings[key] for key in ("alphabet", "prompt", "suffix", "read_at")] == [
        ["a", "b"],
        ["[CLS]"],
        ["[SEP]"],
        "first",
    ]


@pytest.mark.parametrize(("pad", "suffix"), [(3, ["<eos>"]), (3, ["1", "<eos>", "<eos>"]), (0, [])])
def test_padding_is_passed_over_as_transformers_does(pad, suffix):
    config = hf.GPT2Config(**GPT2 | {"pad_token_id": pad, "n_positions": 9})
    module = undecided(hf.GPT2ForSequenceClassification(config), [VOCAB.index(name) for name in suffix])
    result = cs.extract(module, vocab=VOCAB, alphabet="01", suffix=suffix, fit="exact", certify=True, max_length=5)
    labels = [module(torch.tensor([[2, *map(VOCAB.index, (*word, *suffix))]])).logits.argmax() for word in WORDS]
    assert [result.automaton.label(word) for word in WORDS] == [f"LABEL_{top}" for top in labels]
    assert len(set(map(int, labels))) == 2 and cs.check(cs.load_model(module, vocab=VOCAB), result.certificate).ok


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"is_causal": False}),
        ("gpt2", {"num_attention_heads": 4}),
        ("mistral", {"use_sliding_window": False, "sliding_window": 3}),
        ("llama", {"sliding_window": 3}),
        ("neox", {"rope_parameters": None, "rotary_pct": 0.5, "partial_rotary_factor": 1.0}),
        ("neox", {"rope_parameters": None, "rotary_emb_base": 50, "rope_theta": 7}),
        ("mistral", {"max_position_embeddings": 131_072, "sliding_window": 4096}),
    ],
)
def test_configs_are_read_as_transformers_reads_them(tmp_path, name, changes):
    scrambled(hf.AutoModelForCausalLM.from_config(CONFIGS[name])).save_pretrained(tmp_path)
    change_config(tmp_path, **changes)
    assert is_like(tmp_path, hf.AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize("prepends", [True, False])
def test_a_hooked_transformer_prepends_what_it_would(tmp_path, prepends):
    module, tokenizer = hooked(default_prepend_bos=prepends), save_tokenizer(tmp_path, VOCAB)
    tokenizer.add_special_tokens({"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<eos>"})
    module.tokenizer, module.cfg.tokenizer_prepends_bos = tokenizer, False
    assert cs.extract(module, max_length=2).report["settings"]["prompt"] == ["<bos>"] * prepends


def test_a_lens_file_from_the_time_of_numpy_1(tmp_path):
    module = hooked(attn_scale=np.float64(3.0))
    torch.save({"cfg": module.cfg.to_dict(), "state_dict": module.state_dict()}, tmp_path / "new.pt")
    with zipfile.ZipFile(tmp_path / "new.pt") as new, zipfile.ZipFile(tmp_path / "old.pt", "w") as old:
        assert b"numpy._core." in new.read("new/data.pkl")
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"numpy._core.", b"numpy.core."))
    assert is_like(tmp_path / "old.pt", module)


def test_one_output_is_read_by_its_sign(tmp_path):
    module = undecided(hf.GPT2ForSequenceClassification(hf.GPT2Config(**GPT2, num_labels=1)))
    module.save_pretrained(tmp_path)
    signs = [bool(module(torch.tensor([[2, *map(int, word)]])).logits > 0) for word in WORDS]
    for names in None, ["no", "yes"]:
        result = cs.extract(tmp_path, vocab=VOCAB, outputs=names, fit="exact", certify=True)
        assert [result.automaton.label(word) for word in WORDS] == [(names or ["reject", "accept"])[s] for s in signs]
        assert len(set(signs)) == 2 and cs.check(tmp_path, result.certificate).ok


def test_our_own_models_of_one_label_keep_it():
    nothing = cs.Automaton("ab", [[0, 0]], ["reject"])
    trained = cs.train(nothing, objective="labels", steps=3, width=8, blocks=1, max_length=3)
    assert all(cs.extract(model, expect=nothing).expect.ok for model in (cs.compile(nothing, max_length=3), trained))


def test_a_llama2c_checkpoint(tmp_path):
    module = scrambled(SmallLlama("llama2.c", 0))
    arguments = {"dim": 16, "n_layers": module.cfg.n_layers, "n_heads": module.cfg.n_heads, "multiple_of": 4}
    content = {"model": module.state_dict(), "model_args": arguments | {"max_seq_len": 9}, "config": {"dim": 288}}
    torch.save(content | {"best_val_loss": torch.tensor(1.0)}, tmp_path / "ckpt.pt")
    assert is_like(tmp_path, module) and cs.load_model(tmp_path).positions == 9


class Stage(enum.Enum):
    FIT = "fit"


def test_a_lightning_checkpoint_with_objects_in_it(tmp_path):
    module = scrambled(SmallLlama("centigpt", 1))
    state = {f"net._orig_mod.{name}": tensor for name, tensor in module.state_dict().items()}
    chosen = {
        "config": module.cfg,
        "stage": Stage.FIT,
        "folder": Path("runs"),
        "more": argparse.Namespace(lr=np.float32(1)),
    }
    content = {"epoch": 3, "state_dict": state | {"criterion.weight": torch.ones(4)}, "hyper_parameters": chosen}
    torch.save(content | {"callbacks": {"best": {"a": torch.ones(1), "b": np.ones(2)}}}, tmp_path / "last.ckpt")
    assert is_like(tmp_path / "last.ckpt", module)


def test_settings_in_the_run_folder_above_checkpoints(tmp_path):
    module = scrambled(SmallLlama("centigpt", 1))
    (tmp_path / "checkpoints").mkdir()
    torch.save(module.state_dict(), tmp_path / "checkpoints/last.pt")
    with pytest.raises(cs.Error, match="heads"):
        cs.load_model(tmp_path / "checkpoints/last.pt")
    (tmp_path / "config.json").write_text(json.dumps(module.cfg, default=vars))
    assert is_like(tmp_path / "checkpoints/last.pt", module)


@pytest.mark.parametrize("how", ["old torch", "protocol 5", "pickle"])
def test_a_whole_module_whose_class_is_gone(tmp_path, monkeypatch, how):
    gone = types.ModuleType("gone")
    gone.Net = type("Net", (MinGpt,), {"__module__": "gone"})
    module = scrambled(gone.Net(0, True))
    with monkeypatch.context() as patch, (tmp_path / "m.pkl").open("wb") as file:
        patch.setitem(sys.modules, "gone", gone)
        options = {"pickle_protocol": 5} if how == "protocol 5" else {"_use_new_zipfile_serialization": False}
        pickle.dump(module, file) if how == "pickle" else torch.save(module, file, **options)
    assert is_like(tmp_path / "m.pkl", module)


@pytest.mark.parametrize("is_first", [True, False])
def test_a_fork_with_another_activation(tmp_path, is_first):
    module = scrambled(MinGpt(0, is_first))
    for block in module.blocks if is_first else module.transformer.h:
        block.mlp[1 if is_first else "act"] = torch.nn.ReLU()
    torch.save(module, tmp_path / "m.pt")
    assert is_like(tmp_path / "m.pt", module)
    config = {"n_head": module.n_head}
    assert is_like(cs.load_model(module.state_dict(), config=config | {"activation": "ReLU"}), module)
    with pytest.raises(cs.Error, match="option activaton is not implemented"):
        cs.load_model(module.state_dict(), config=config | {"activaton": "relu"})


class Calls:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("is_zipped", [True, False])
@pytest.mark.parametrize(
    "call",
    [
        (os.system, ("touch ran",)),
        (subprocess.Popen, (["touch", "ran"],)),
        (exec, ("open('ran', 'w')",)),
        (Path.touch, (Path("ran"),)),
        (np.savetxt, ("ran", [1])),
    ],
)
def test_a_pickle_that_would_run_code(refused, call, is_zipped):
    module = MinGpt(0, True)
    module.extra = Calls(*call)
    torch.save(module, "m.pt", _use_new_zipfile_serialization=is_zipped)
    assert "nothing was run" in refused("extract", "m.pt", "--vocab", "0,1,2,3") and not Path("ran").exists()


def test_files_that_are_refused_with_their_true_cause(refused):
    save_model(gpt2(), "gpt2.safetensors")
    torch.save(Lstm().state_dict(), "lstm.pt")
    torch.save(Encoder(0).state_dict(), "encoder.pt")
    torch.save({"student": gpt2().state_dict(), "teacher": gpt2().state_dict()}, "two.pt")
    torch.jit.script(torch.nn.Linear(2, 2)).save("script.pt")
    loop = MinGpt(0, True)
    loop.itself = loop
    torch.save(loop, "loop.pt")
    causes = {"gpt2.safetensors": "do not tell n_head", "lstm.pt": "Python file", "two.pt": "student, teacher"}
    causes |= {"encoder.pt": "nhead, norm_first, activation, is_causal", "script.pt": "TorchScript", "loop.pt": "limit"}
    for name, cause in causes.items():
        assert cause in refused("extract", name, "--vocab", "0,1,2,3")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ('{"act_fn": "relu", "d_model": 99}', "d_model = 99, but the tensors' sizes give 12"),
        ('{"act_fn": "relu", "n_heads": 2}', "n_heads = 2"),
        ('{"act_fn": "relu", "n_layers": 1}', "n_layers = 1"),
        ('{"act_fn": "relu", "n_ctx": 50}', "n_ctx = 50"),
        ('{"act_fn": "relu", "normalization_type": null}', "no place"),
        ('{"act_fn": "relu",}', "--config"),
        ("absent.json", "absent.json"),
        ("{}", "act_fn"),
        ('{"act_fn": null}', "do not tell act_fn"),
    ],
)
def test_a_config_that_contradicts_the_shapes(refused, config, cause):
    torch.save(hooked().state_dict(), "m.pt")
    assert cause in refused("extract", "m.pt", "--vocab", "0,1,2,3", "--config", config)


def test_where_a_config_may_stand(run):
    torch.save(hooked(act_fn="gelu").state_dict(), "m.pt")
    Path("train_config.json").write_text(
        '{"act_fn": "gelu", "optimizer": "sgd", "num_epochs": 3, "learning_rate": 0.1}'
    )
    assert cs.load_model("m.pt").config["act_fn"] == "gelu"
    Path("other.json").write_text('{"model": {"act_fn": "silu"}}')
    assert cs.load_model("m.pt", config="other.json").config["act_fn"] == "silu"
    given = ["--config", "other.json", "--vocab", "-5,-4,-,<bos>"]
    assert (
        run(
            "extract",
            "m.pt",
            *given,
            "--alphabet",
            "-5,-",
            "--fit",
            "exact",
            "--max-length",
            3,
            "--certificate",
            "c.json",
        )[0]
        == 0
    )
    assert (run("check", "m.pt", "c.json", *given)[0], run("check", "m.pt", "c.json")[0]) == (0, 1)


def test_what_the_trainer_saves_beside_a_model_changes_nothing(tmp_path):
    lens, trainer = hooked(), {"lr": 0.1, "eps": 0.5, "language": "tomita3"}
    content = {"tl": lens.cfg.to_dict() | {"p": 113}, "args": trainer, "model": lens.state_dict(), "first": {}}
    assert is_like(content | {"metrics": {"loss": torch.ones(1), "accuracy": torch.ones(1)}}, lens)

    module = scrambled(Encoder(1, layer_norm_eps=1e-5, read_at=None))
    module.encoder_layer = torch.nn.TransformerEncoderLayer(8, 2)  # kept, and never called
    config = {key: value for key, value in module.as_config.items() if key != "layer_norm_eps"}
    assert is_like({"run": {"model": module.state_dict()}, "hyper_parameters": trainer | config}, module)

    module.fc = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 3))
    with pytest.raises(cs.Error, match="Python file"):
        cs.load_model(module.state_dict(), config=config | {"head_act_fn": "relu"})


def test_a_hub_revision(tmp_path, monkeypatch):
    import huggingface_hub

    gpt2(1).save_pretrained(tmp_path / "refs/pr/1")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, revision, **_: tmp_path / revision)
    assert is_like("someone/model@refs/pr/1", gpt2(1))


@needs_shared
def test_the_published_checkpoints(monkeypatch):
    monkeypatch.chdir(SHARED / "models")
    encoder = cs.load_model("encoder/model.py")
    assert isinstance(encoder, cs.Transformer) and encoder.logits("0010010011111000")[-1].argmax() == 1
    brackets = cs.load_model("arena/brackets/brackets_model_state_dict.pt", vocab=["[start]", "[pad]", "[end]", *"()"])
    words = "()())((())(()()()())((()))()", "(())", "())("
    assert [int(brackets.logits(["[start]", *word, "[end]"])[0].argmax()) for word in words] == [1, 1, 0]
    vocab = json.loads(Path("taysir/vocab.json").read_text())
    frame = {"prompt": ["<cls>", "<start>"], "suffix": ["<end>"], "outputs": ["reject", "accept"]}
    assert cs.extract("taysir/model.pth", vocab=vocab, **frame, max_length=2, expect="taysir/truth.json").expect.ok
    probabilities = cs.load_model("shai/rrxor/509376000.pt", vocab="01").logits("110110110")[-1].softmax(0)
    assert 0.3 < probabilities[0] < 0.7


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_word_piece_vocabulary_as_editors_save_it(tmp_path, line_end):
    names = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", "a", "é"]
    hf.BertForSequenceClassification(hf.BertConfig(**ROTARY | {"vocab_size": 7})).save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_bytes((line_end.join(names) + line_end).encode())
    config = cs.load_model(tmp_path).config
    assert [config[key] for key in ("vocab", "special", "prompt", "suffix")] == [names, [0, 1, 2, 3, 4], [1], [2]]


@pytest.mark.parametrize("number", ["Infinity", "NaN", "null"])
def test_a_vocabulary_whose_id_is_no_whole_number(tmp_path, number):
    gpt2().save_pretrained(tmp_path)
    (tmp_path / "vocab.json").write_text(f'{{"a": 0, "b": {number}}}')
    with pytest.raises(cs.Error, match="no vocabulary"):
        cs.load_model(tmp_path)
