"""A checkpoint gives the logits and the tokens that its own library gives, or is refused with the true cause."""

import json
import pickle
import subprocess
import sys

import peft
import pytest
import torch
import transformers as hf
from oracles import words_up_to
from own_modules import POSITIONS, VOCAB, Encoder, MinGpt, SmallLlama, scrambled
from test_checkpoints import CONFIGS, GPT2, ROTARY, change_config
from test_converters import hooked
from test_published_files import gpt2, is_like, save_tokenizer
from torch import nn
from torch.nn.utils import prune

import cachestate as cs

pytestmark = pytest.mark.filterwarnings("ignore::cachestate.Notice")
LM, CLASSIFIER = hf.AutoModelForCausalLM, hf.AutoModelForSequenceClassification


def saved(folder, config, auto=LM, **changes):
    scrambled(auto.from_config(config)).save_pretrained(folder)
    change_config(folder, **changes)
    return auto.from_pretrained(folder)


@pytest.mark.parametrize("is_alone", [False, True])
def test_an_adapter(tmp_path, monkeypatch, is_alone):
    base = saved(tmp_path / "base", CONFIGS["llama"])
    tuned = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
    tuned.save_pretrained(folder := tmp_path / ("adapter" if is_alone else "base"))
    assert is_like(folder, tuned) and is_like(tuned, tuned) and isinstance(cs.load_model(folder), cs.Transformer)
    with tuned.disable_adapter():
        assert not is_like(folder, tuned)
    monkeypatch.setitem(sys.modules, "peft", None)  # as if it were not installed
    with pytest.raises(cs.Error, match="adapter.*pip install peft"):
        cs.load_model(folder)


@pytest.mark.parametrize(
    ("config", "auto", "changes"),
    [
        (
            CONFIGS["mistral"],
            LM,
            {"sliding_window": 3, "head_dim": 8, "layer_types": ["full_attention", "sliding_attention"]},
        ),
        (hf.BertConfig(**ROTARY), hf.AutoModelForTokenClassification, {"is_causal": True}),
        (CONFIGS["neox"], LM, {"head_dim": 16}),
        (hf.GPTBigCodeConfig(**GPT2), LM, {}),
        (hf.GemmaConfig(**ROTARY, head_dim=8, num_key_value_heads=1), LM, {}),
    ],
)
def test_a_folder_gives_what_from_pretrained_gives(tmp_path, config, auto, changes):
    theirs = saved(tmp_path, config, auto, **changes)
    assert is_like(tmp_path, theirs) and is_like(tmp_path / "model.safetensors", theirs)


def test_no_code_in_a_folder_is_run(tmp_path):
    theirs = saved(tmp_path, CONFIGS["gpt2"])
    for name in "own.py", "custom_generate/generate.py":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    save_tokenizer(tmp_path, VOCAB)
    options = {"tokenizer_class": "PreTrainedTokenizerFast", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(options))
    change_config(tmp_path, _attn_implementation_internal="not a kernel", attn_implementation="not a kernel")
    assert is_like(tmp_path, theirs) and not (tmp_path / "ran").exists()


def test_other_models_do_not_wait_for_transformers(tmp_path):
    torch.save(MinGpt(0, True), tmp_path / "m.pt")
    program = "import sys, cachestate as cs; cs.load_model(sys.argv[1]); sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-P", "-c", program, tmp_path / "m.pt"]).returncode == 0


def own_markers(folder):
    (folder / "vocab.txt").write_text("<pad>\n<unk>\n<cls>\n<sep>\na\nb\n")
    roles = {f"{role}_token": f"<{role}>" for role in ("pad", "unk", "cls", "sep")} | {"mask_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "BertTokenizer", **roles}))


def token_beyond_the_embedding(folder):
    tokenizer = save_tokenizer(folder, ["a", "b", "c", "d", "<s>", "</s>"], "<s> $A </s>")
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(folder)


def add_eos_token(folder):
    (folder / "vocab.json").write_text(json.dumps({"a": 0, "b": 1, "c": 2, "<unk>": 3, "<s>": 4, "</s>": 5}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    options = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "add_bos_token": True,
        "add_eos_token": True,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer", **options}))


@pytest.mark.parametrize("write_tokenizer", [own_markers, token_beyond_the_embedding, add_eos_token])
def test_a_classifier_gets_the_tokens_of_auto_tokenizer(tmp_path, write_tokenizer):
    sizes = {"vocab_size": 6, "bos_token_id": None, "eos_token_id": None}
    saved(
        tmp_path,
        hf.BertConfig(**ROTARY | sizes) if write_tokenizer is own_markers else hf.GPT2Config(**GPT2 | sizes),
        CLASSIFIER,
    )
    write_tokenizer(tmp_path)
    settings, theirs = cs.extract(tmp_path, max_length=1).report["settings"], hf.AutoTokenizer.from_pretrained(tmp_path)
    assert [*settings["prompt"], "a", *settings["suffix"]] == theirs.convert_ids_to_tokens(theirs.encode("a"))
    assert settings["prompt"] and settings["suffix"] and set(settings["alphabet"]) <= set("abcd")


def test_a_list_of_end_tokens(tmp_path):
    saved(tmp_path, CONFIGS["llama"], eos_token_id=[3, 2])
    save_tokenizer(tmp_path, ["a", "b", "begin or end", "end"])
    settings = cs.extract(tmp_path, max_length=1).report["settings"]
    assert (settings["alphabet"], settings["prompt"]) == (["a", "b"], [])


@pytest.mark.parametrize("activation", ["gelu", "mish"])
def test_a_multi_label_classifier_is_read_as_a_set(tmp_path, activation):
    names = {"id2label": dict(enumerate("xyz")), "problem_type": "multi_label_classification"}
    theirs = saved(tmp_path, hf.GPT2Config(**GPT2, **names, activation_function=activation), CLASSIFIER)
    theirs.score.weight.data[2] = theirs.score.weight.data[1] + theirs.score.weight.data[0] / 4
    theirs.save_pretrained(tmp_path)
    result = cs.extract(tmp_path, vocab=VOCAB, fit="exact", max_length=5, certify=activation == "gelu")
    words = words_up_to("01", 5)
    logits = [theirs(torch.tensor([[2, *map(int, word)]])).logits[0] for word in words]
    sets = [",".join(name for name, logit in zip("xyz", own) if logit > 0) for own in logits]
    assert [result.automaton.label(word) for word in words] == sets and any("," in label for label in sets)
    assert activation != "gelu" or cs.check(tmp_path, result.certificate).ok
    assert set(cs.extract(tmp_path, vocab=VOCAB, labels="argmax").automaton.labels) <= set("xyz")


def fork(change=lambda module: None, is_first=False):
    module = MinGpt(0, is_first)
    change(module)
    return scrambled(module)


def with_norms(make):
    def change(module):
        for name, part in list(module.named_modules()):
            if isinstance(part, nn.LayerNorm):
                module.set_submodule(name, make())

    return change


@pytest.mark.parametrize(
    ("make", "config"),
    [
        (lambda: nn.RMSNorm(8), {"normalization_type": "RMS", "eps": 1.2e-7}),
        (lambda: nn.RMSNorm(8, 0.3), {"norm_type": "rmsnorm", "norm_eps": 0.3}),
        (lambda: nn.LayerNorm(8, 0.3), {"layer_norm_epsilon": 0.3}),
    ],
)
def test_a_forks_norms_come_from_its_pickle_or_its_config(tmp_path, make, config):
    torch.save(module := fork(with_norms(make)), tmp_path / "m.pt")
    assert is_like(tmp_path / "m.pt", module)
    assert is_like(cs.load_model(module.state_dict(), config=config | {"n_head": module.n_head}), module)


@pytest.mark.parametrize(
    ("given", "effect"),
    [({"is_causal": False}, {"attention_dir": "bidirectional"}), ({"sliding_window": 3}, {"window_size": 3})],
)
def test_keys_that_are_honoured(given, effect):
    state = {name: tensor for name, tensor in fork().state_dict().items() if not name.endswith("attn.bias")}
    assert effect.items() <= cs.load_model(state, config={"n_head": 2} | given).config.items()
    with pytest.raises(cs.Error, match="attn.bias contradicts the config"):
        cs.load_model(fork().state_dict(), config={"n_head": 2} | given)


@pytest.mark.parametrize("key", [{"use_qk_norm": True}, {"logit_cap": 30}, {"pre_norm": False}])
@pytest.mark.parametrize("place", ["--config", "hyper_parameters", "top", "folder"])
def test_keys_that_are_refused_by_name(tmp_path, key, place):
    name, content = list(key)[-1], {"state_dict": fork().state_dict(), "config": {"n_head": 2}}
    content |= {"hyper_parameters": key} if place == "hyper_parameters" else key if place == "top" else {}
    if place == "folder":
        gpt2().save_pretrained(content := tmp_path)
    with pytest.raises(cs.Error, match=f"option {name} is not implemented"):
        cs.load_model(content, config=key if place in ("--config", "folder") else None)
    assert isinstance(cs.load_model(content, config={name: None}), cs.Transformer)


def test_an_unknown_switch_is_refused_in_a_config_and_is_bookkeeping_beside_the_weights():
    content = {"state_dict": fork().state_dict(), "config": {"n_head": 2}}
    assert isinstance(cs.load_model(content | {"is_best": True}), cs.Transformer)
    with pytest.raises(cs.Error, match="option mystery is not implemented"):
        cs.load_model(content | {"hyper_parameters": {"mystery": True}})


def test_two_models_under_unusual_keys_are_asked_for_by_name():
    content = {"final": (final := fork()).state_dict(), "init": scrambled(fork(), 5).state_dict()}
    with pytest.raises(cs.Error, match="holds the models final, init"):
        cs.load_model(content, config={"n_head": 2})
    assert is_like(cs.load_model(content, config={"n_head": 2, "state_key": "final"}), final)


def test_a_loaded_model_can_be_pickled():
    module = gpt2()
    for model in cs.load_model(module), cs.load_model(module.state_dict(), config={"n_head": 2}):
        assert is_like(pickle.loads(pickle.dumps(model)), module)


def test_a_subclass_may_read_a_key_that_its_library_does_not(tmp_path):
    theirs = saved(tmp_path, CONFIGS["gpt2"], attention_cap=5)
    assert is_like(tmp_path, theirs)
    change_config(tmp_path, architectures=["OwnGPT2"])
    with pytest.raises(cs.Error, match="option attention_cap"):
        cs.load_model(tmp_path)


class Twist(nn.Module):
    pass


def hook(module, arguments, answer):
    return answer


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.transformer.h[0].add_module("extra", Twist()), "transformer.h.0.extra, a Twist"),
        (lambda m: m.add_module("last", nn.Softmax(-1)), "a Softmax, is not the activation"),
        (lambda m: m.transformer.add_module("ln_f", nn.LayerNorm(8, 0.5)), "differs in its kind or its eps"),
        (lambda m: m.transformer.add_module("ln_f", nn.GroupNorm(2, 8)), "a GroupNorm"),
        (lambda m: m.lm_head.register_forward_hook(hook), "has a hook"),
        (lambda m: setattr(m.transformer.wte, "max_norm", 1.0), "max_norm"),
        (lambda m: setattr(m, "logit_scale", 3.0), "option logit_scale"),
        (lambda m: setattr(m, "offset", torch.ones(8)), "tensor offset"),
        (lambda m: m.register_buffer("gain", torch.ones(8), persistent=False), "tensor gain"),
    ],
)
def test_what_else_a_pickle_holds_is_refused_by_name(tmp_path, change, cause):
    torch.save(fork(change), tmp_path / "m.pt")
    with pytest.raises(cs.Error, match=cause):
        cs.load_model(tmp_path / "m.pt")


@pytest.mark.parametrize("part", [nn.RMSNorm(16), nn.LayerNorm(16, 0.5), nn.Sequential(nn.LayerNorm(16))])
def test_a_pickled_library_model_with_another_layer(tmp_path, part):
    module = gpt2()
    module.transformer.ln_f = part
    torch.save(module, tmp_path / "m.pt")
    with pytest.raises(cs.Error, match="ln_f"):
        cs.load_model(tmp_path / "m.pt")


DISTANCE = torch.arange(POSITIONS)[:, None] - torch.arange(POSITIONS)


@pytest.mark.parametrize(
    ("mask", "effect"),
    [
        (DISTANCE < 0, {}),
        (torch.zeros(9, 9).masked_fill(DISTANCE < 0, -torch.inf), {}),
        (torch.ones(9, 9), {"attention_dir": "bidirectional"}),
        (((DISTANCE >= 0) & (DISTANCE < 3)).float(), {"window_size": 3}),
        (((DISTANCE >= 0) | (torch.arange(9) < 4)).float(), "neither causal nor a sliding window"),
        (-DISTANCE.abs().float(), "adds a bias"),
    ],
)
def test_a_saved_mask_is_honoured_or_refused(mask, effect):
    state = {name: mask if name.endswith(".mask") else own for name, own in fork(is_first=True).state_dict().items()}
    if isinstance(effect, str):
        with pytest.raises(cs.Error, match=f"attn.mask.*{effect}"):
            cs.load_model(state, config={"n_head": 2})
    else:
        config = cs.load_model(state, config={"n_head": 2}).config
        assert {key: config[key] for key in ("attention_dir", "window_size") if key in config} == effect


@pytest.mark.parametrize("options", [{"rotary_base": 50}, {"rotary_adjacent_pairs": True}, {"rotary_dim": 2}])
def test_rotary_tables_show_their_options(options):
    module, config = (
        hooked(positional_embedding_type="rotary", **options),
        {"act_fn": "relu", "positional_embedding_type": "rotary"},
    )
    assert is_like(cs.load_model(module.state_dict(), config=config), module)
    usual = {key: {"rotary_base": 10_000, "rotary_adjacent_pairs": False, "rotary_dim": 4}[key] for key in options}
    with pytest.raises(cs.Error, match="rotary_sin contradicts the config"):
        cs.load_model(module.state_dict(), config=config | usual)


def test_scaled_rotary_speeds_are_refused():
    module = scrambled(SmallLlama("llama2.c", 0))
    pairs, config = 8 // module.cfg.n_heads, vars(module.cfg)
    speeds = 1e4 ** -(torch.arange(pairs) / pairs)
    assert is_like(cs.load_model(module.state_dict() | {"inv_freq": speeds}, config=config), module)
    with pytest.raises(cs.Error, match="inv_freq holds scaled"):
        cs.load_model(module.state_dict() | {"inv_freq": speeds / 4}, config=config)


@pytest.mark.parametrize("name", ["llama with biases", "mistral", "qwen2"])
def test_keys_that_fit_several_families_need_the_familys_name(name):
    theirs = scrambled(LM.from_config(CONFIGS[name]))
    with pytest.raises(cs.Error, match="Llama, Mistral.*model_type"):
        cs.load_model(theirs.state_dict(), config={"n_heads": 4})
    assert is_like(cs.load_model(theirs.state_dict(), config={"n_heads": 4, "model_type": name.split()[0]}), theirs)


def test_a_table_of_positions_that_is_not_added():
    module = scrambled(Encoder(0, positions="none", read_at=None))
    assert is_like(cs.load_model(module.state_dict() | {"pe": torch.randn(9, 8)}, config=module.as_config), module)


def test_of_two_models_in_a_file_it_says_which_was_read():
    raw, mean = gpt2(0), gpt2(1)
    content = {"ema_state_dict": mean.state_dict(), "state_dict": raw.state_dict(), "config": {"n_head": 2}}
    with pytest.warns(cs.Notice, match='read from state_dict.*"state_key": "ema_state_dict"'):
        assert is_like(content, raw)
    assert is_like(cs.load_model(content, config={"state_key": "ema_state_dict"}), mean)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "change",
    [
        nn.utils.parametrizations.weight_norm,
        nn.utils.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_weights_that_are_stored_as_two_tensors(change):
    module = fork(lambda module: change(module.transformer.h[0].mlp.c_fc))
    assert is_like(cs.load_model(module.state_dict(), config={"n_head": module.n_head}), module)


def test_an_averaged_model():
    module = gpt2()
    assert is_like(
        cs.load_model(torch.optim.swa_utils.AveragedModel(module).state_dict(), config={"n_head": 2}), module
    )


def test_refusals_name_the_true_cause(refused, tmp_path):
    gpt2().save_pretrained("run/checkpoint-90")
    gpt2().save_pretrained("run/checkpoint-500")
    torch.save({}, "run/training_args.bin")
    bigcode = scrambled(LM.from_config(hf.GPTBigCodeConfig(**GPT2)))
    torch.save(bigcode.state_dict(), "bigcode.pt")
    torch.save(
        {name: own.transpose(-1, -2) if own.dim() == 3 else own for name, own in hooked().state_dict().items()},
        "lens.pt",
    )
    torch.save(fork(lambda module: nn.utils.parametrizations.spectral_norm(module.lm_head)).state_dict(), "spectral.pt")
    causes = {
        "run": "training run; name one of its checkpoints, such as run/checkpoint-500",
        "bigcode.pt": "GPT-BigCode",
    }
    causes |= {"lens.pt": "TransformerLens's names but not its layout", "spectral.pt": "parametrization"}
    for name, cause in causes.items():
        assert cause in refused("extract", name, "--vocab", "0,1,2,3")
    assert is_like(cs.load_model("bigcode.pt", config={"model_type": "gpt_bigcode", "n_head": 2}), bigcode)


def test_an_adapters_task_chooses_the_head(tmp_path):
    options = {"r": 2, "init_lora_weights": False, "task_type": "SEQ_CLS"}
    sizes = {
        "hidden_size": 8,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
        "intermediate_size": 8,
        "vocab_size": 4,
    }
    saved(tmp_path / "llama", CONFIGS["llama"])
    saved(tmp_path / "bert", hf.BertConfig(**sizes), hf.AutoModelForMaskedLM)
    tuned = {}
    for name, target in ("llama", "v_proj"), ("bert", "query"):
        base = CLASSIFIER.from_pretrained(tmp_path / name)
        tuned[name] = peft.get_peft_model(base, peft.LoraConfig(target_modules=[target], **options)).eval()
        tuned[name].save_pretrained(tmp_path / f"tuned_{name}")
    found = cs.load_model(tmp_path / "tuned_llama", vocab=VOCAB).logits("011")[-1].float()
    assert torch.allclose(found, tuned["llama"](torch.tensor([[2, 0, 1, 1]])).logits[0], atol=1e-4)
    with pytest.raises(cs.Error, match="neither the adapter nor its base model holds the tensor bert.pooler"):
        cs.load_model(tmp_path / "tuned_bert")


def test_a_token_classifier_is_read_at_the_last_symbol(tmp_path):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 8}
    config = hf.BertConfig(**sizes, vocab_size=4, pad_token_id=None, max_position_embeddings=8, num_labels=4)
    theirs = saved(tmp_path, config, hf.AutoModelForTokenClassification)
    tokenizer = save_tokenizer(tmp_path, ["0", "1", "[CLS]", "[SEP]"], "[CLS] $A [SEP]")
    result, words = cs.extract(tmp_path, fit="exact"), words_up_to("01", 6, 1)
    logits = [theirs(torch.tensor([tokenizer.encode(" ".join(word))])).logits[0] for word in words]
    at_symbol, at_end = ([f"LABEL_{own[place].argmax()}" for own in logits] for place in (-2, -1))
    assert result.exact_length == 6 and [result.automaton.label(word) for word in words] == at_symbol != at_end
    with pytest.raises(cs.Error, match="token classifier.*`suffix="):
        cs.extract(tmp_path, certify=True)
    assert cs.extract(tmp_path, certify=True, fit="exact", suffix=[]).certified_length == 7


def changed_encoder(change):
    module = next(own for seed in range(9) if len((own := Encoder(seed, **PLAIN_ENCODER)).encoder.layers) == 2)
    change(module)
    return module, module.as_config


PLAIN_ENCODER = {"nhead": 2, "norm_first": False, "activation": "relu", "head_act_fn": None, "batch_first": True}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda own: setattr(own.encoder.layers[1], "norm_first", True), "first block's in its norm_first"),
        (lambda own: setattr(own.encoder.layers[1].self_attn, "num_heads", 4), "first block's in its num_heads"),
        (lambda own: setattr(own.encoder.layers[1], "activation", nn.functional.gelu), "in its activation"),
        (lambda own: setattr(own, "fc", nn.Sequential(nn.ReLU(), own.fc)), "not between two linear maps"),
        (lambda own: setattr(own, "fc", nn.Sequential(own.fc, nn.ReLU())), "not between two linear maps"),
    ],
)
def test_a_pickled_encoder_that_no_config_describes(change, cause, tmp_path):
    module, config = changed_encoder(change)
    torch.save(module, tmp_path / "m.pt")
    with pytest.raises(cs.Error, match=cause):
        cs.load_model(tmp_path / "m.pt", config=config)


def test_a_pickled_fork_without_an_activation_or_a_mask(tmp_path):
    torch.save(fork(lambda own: own.transformer.h[0].mlp.update({"act": nn.Identity()})), tmp_path / "m.pt")
    with pytest.raises(cs.Error, match="Identity, stands where the MLP has its activation"):
        cs.load_model(tmp_path / "m.pt")
    module = fork()
    for block in module.transformer.h:
        del block.attn.bias
        block.attn.causal = False
    torch.save(module, tmp_path / "m.pt")
    assert cs.load_model(tmp_path / "m.pt").config["attention_dir"] == "bidirectional"


def test_a_second_model_wherever_it_is_kept():
    state, average = fork().state_dict(), scrambled(fork(), 5)
    content = {"model": state, "ema": {"decay": 0.9, "module": average.state_dict()}}
    with pytest.warns(cs.Notice, match="also holds ema.module"):
        cs.load_model(content, config={"n_head": 2})
    assert is_like(cs.load_model(content, config={"n_head": 2, "state_key": "ema.module"}), average)
    with pytest.raises(cs.Error, match="state_key has nothing to choose"):
        cs.load_model(state, config={"n_head": 2, "state_key": "ema"})
    with pytest.raises(cs.Error, match="two models"):
        cs.load_model({f"{own}.{name}": state[name] for own in ("net", "ema") for name in state}, config={"n_head": 2})


def test_a_family_that_is_not_converted_keeps_its_context(tmp_path):
    saved(tmp_path, hf.Qwen3Config(**ROTARY, num_key_value_heads=4))
    report = cs.extract(tmp_path, vocab=VOCAB).report
    assert (report["model"]["kind"], report["max_length"], report["limited_by"]) == ("black box", 7, "model")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: hf.GPT2Model(hf.GPT2Config(**GPT2, tie_word_embeddings=False)), "GPT2Model has no head"),
        (
            lambda: hf.T5Model(hf.T5Config(vocab_size=4, d_model=8, d_kv=4, d_ff=8, num_layers=1)),
            "an encoder and a decoder",
        ),
    ],
)
def test_a_folder_that_gives_no_logits_for_one_input(tmp_path, make, cause):
    make().save_pretrained(tmp_path)
    with pytest.raises(cs.Error, match=cause):
        cs.load_model(tmp_path)


def with_activation(layer):
    return fork(lambda module: [setattr(block.mlp, "act", layer()) for block in module.transformer.h])


@pytest.mark.parametrize("layer", [nn.ReLU, nn.SiLU, nn.GELU, lambda: nn.GELU("tanh")])
@pytest.mark.parametrize("positions", [slice(None), -1])
def test_reference_logits_tell_a_forks_activation(layer, positions):
    module, tokens = with_activation(layer), torch.tensor([[3, 0, 1, 1, 2]])
    reference = {"tokens": tokens.tolist(), "logits": module(tokens)[0][:, positions].tolist()}
    config = json.dumps({"n_head": module.n_head, "reference": reference})
    assert is_like(cs.load_model(module.state_dict(), config=config), module)


@pytest.mark.parametrize(
    ("layer", "config", "changes", "message"),
    [
        (nn.Tanh, {}, {}, "with any activation, the weights miss the reference logits"),
        (nn.ReLU, {"activation": "gelu"}, {}, "with the activation gelu, the weights miss"),
        (nn.ReLU, {}, {"logits": [1.0, 2.0, 3.0]}, 'needs "tokens"'),
        (nn.ReLU, {}, {"tokens": "abc"}, 'needs "tokens"'),
        (nn.ReLU, {}, {"tokens": [9, 9, 9]}, "do not fit the model's vocabulary"),
    ],
)
def test_reference_logits_that_are_not_met_are_refused(layer, config, changes, message):
    module, tokens = with_activation(layer), torch.tensor([[3, 0, 1]])
    reference = {"tokens": tokens, "logits": module(tokens)[0]} | changes
    with pytest.raises(cs.Error, match=message):
        cs.load_model(module.state_dict(), config=config | {"n_head": module.n_head, "reference": reference})
