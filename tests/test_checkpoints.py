import json
import pickle
from pathlib import Path

import pytest
import torch
import transformers as hf
from own_modules import VOCAB, scrambled
from transformer_lens import HookedTransformer, HookedTransformerConfig

import cachestate as cs

pytestmark = pytest.mark.filterwarnings("ignore::cachestate.Notice")
TOKENS = torch.tensor([[2, 0, 1, 1, 0, 1, 0, 0]])
IDS = {"vocab_size": 4, "bos_token_id": 2, "eos_token_id": 3, "pad_token_id": None}
GPT2 = {"n_embd": 16, "n_head": 2, "n_layer": 2, "n_positions": 8, **IDS}
ROTARY = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 24, **IDS}
ROTARY |= {"max_position_embeddings": 8}
CONFIGS = {
    "gpt2": hf.GPT2Config(**GPT2),
    "gpt2 unscaled": hf.GPT2Config(
        **GPT2, scale_attn_weights=False, activation_function="relu", tie_word_embeddings=False
    ),
    "gpt2 by layer": hf.GPT2Config(**GPT2, scale_attn_by_inverse_layer_idx=True, n_inner=5, layer_norm_epsilon=0.1),
    "neox": hf.GPTNeoXConfig(**ROTARY, rotary_pct=0.5),
    "neox in series": hf.GPTNeoXConfig(**ROTARY, use_parallel_residual=False, attention_bias=False, rotary_emb_base=50),
    "llama": hf.LlamaConfig(**ROTARY, num_key_value_heads=2, tie_word_embeddings=True, rope_theta=77.0),
    "llama with biases": hf.LlamaConfig(**ROTARY, attention_bias=True, mlp_bias=True, head_dim=6),
    "mistral": hf.MistralConfig(**ROTARY, num_key_value_heads=1),
    "qwen2": hf.Qwen2Config(**ROTARY, num_key_value_heads=2),
}


def ours(model):
    return cs.load_model(model, vocab=VOCAB).logits("0110100").float()


@pytest.fixture
def gpt2(tmp_path):
    (model := scrambled(hf.GPT2LMHeadModel(CONFIGS["gpt2"]))).save_pretrained(tmp_path / "gpt2")
    return model


def change_config(folder, **changes):
    path = Path(folder) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_equal_those_of_transformers(tmp_path, name):
    theirs = scrambled(hf.AutoModelForCausalLM.from_config(CONFIGS[name]))
    theirs.save_pretrained(tmp_path)
    change_config(tmp_path, architectures=["SomeonesSubclass"])
    cs.load_model(tmp_path).save(tmp_path / "ours.pt")
    for model in theirs, tmp_path, tmp_path / "ours.pt":
        assert torch.allclose(ours(model), theirs(TOKENS).logits[0], atol=2e-4)
    result = cs.extract(tmp_path, vocab=VOCAB, fit="exact")
    assert result.automaton.label("0110100") == VOCAB[theirs(TOKENS).logits[0, -1].argmax()]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_reported(gpt2, tmp_path, dtype):
    gpt2.to(dtype).save_pretrained(tmp_path / "half")
    assert torch.allclose(ours(tmp_path / "half"), gpt2.float()(TOKENS).logits[0], atol=1e-4)
    assert cs.extract(tmp_path / "half", vocab=VOCAB).report["precision"]["stored"] == str(dtype).removeprefix("torch.")


def test_a_classifier_that_answers_at_eos():
    theirs = scrambled(hf.GPT2ForSequenceClassification(hf.GPT2Config(**GPT2, id2label={0: "no", 1: "yes"})))
    theirs.score.weight.data[1] = 0
    for names in None, ["reject", "accept"]:
        result = cs.extract(theirs, vocab=VOCAB, suffix=["<eos>"], outputs=names, fit="exact")
        assert result.exact_length == 6
        for word in ["", *(f"{n:b}"[1:] for n in range(2, 128))]:
            top = theirs(torch.tensor([[2, *map(int, word), 3]])).logits.argmax()
            assert result.automaton.label(word) == (names or ["no", "yes"])[top]


def test_token_names_and_prompt_text_come_from_the_tokenizer(gpt2, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({name: token for token, name in enumerate(["a", "Ġb", "<s>", "</s>"])}))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(tmp_path / "gpt2/tokenizer.json"))
    result = cs.extract(tmp_path / "gpt2", prompt_text="a b", alphabet=["a", " b"], fit="exact")
    assert (result.automaton.alphabet, result.report["settings"]["prompt"], result.max_length) == (
        ("a", "Ġb"),
        ["a", "Ġb"],
        6,
    )


@pytest.mark.parametrize("bias", [True, False])
def test_nanogpt(tmp_path, bias):
    theirs = scrambled(hf.GPT2LMHeadModel(hf.GPT2Config(**GPT2 | {"vocab_size": 64}, activation_function="gelu")))
    state = {}
    for name, tensor in theirs.state_dict().items():
        if bias or not name.endswith("bias"):
            state[f"_orig_mod.{name}"] = tensor.T if ".c_" in name and tensor.dim() == 2 else tensor
        else:
            tensor.zero_()
    state["_orig_mod.transformer.h.0.attn.bias"] = torch.ones(1, 1, 8, 8).tril()
    optimiser = torch.optim.AdamW(theirs.parameters()).state_dict()
    arguments = {"n_layer": 2, "n_head": 2, "n_embd": 16, "block_size": 8, "bias": bias, "vocab_size": 64, "dropout": 0}
    torch.save({"model": state, "model_args": arguments, "optimizer": optimiser, "config": {}}, tmp_path / "ckpt.pt")
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"itos": dict(enumerate(VOCAB))}))
    logits = cs.load_model(tmp_path / "ckpt.pt").logits("0110100").float()
    assert torch.allclose(logits, theirs(TOKENS).logits[0, :, :4], atol=1e-4)

    class RunsCode:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"itos": RunsCode()}))
    with pytest.raises(cs.Error, match="meta.pkl.*holds code"):
        cs.load_model(tmp_path / "ckpt.pt")
    assert not (tmp_path / "ran").exists()


LENS = [
    {"act_fn": "gelu"},
    {"attn_only": True, "normalization_type": None, "use_attn_scale": False},
    {
        "act_fn": "relu",
        "normalization_type": "LNPre",
        "positional_embedding_type": "rotary",
        "rotary_adjacent_pairs": True,
    },
    {"act_fn": "silu", "normalization_type": "RMS", "gated_mlp": True, "n_key_value_heads": 1, "final_rms": True},
]


@pytest.mark.parametrize("settings", LENS)
def test_transformer_lens_both_ways(tmp_path, settings):
    theirs = scrambled(
        HookedTransformer(HookedTransformerConfig(n_layers=2, d_model=16, n_ctx=8, d_head=8, d_vocab=4, **settings))
    )
    torch.save({"cfg": theirs.cfg.to_dict(), "state_dict": theirs.state_dict()}, tmp_path / "lens.pt")
    for logits in ours(theirs), ours(tmp_path / "lens.pt"), cs.load_model(theirs).to_hooked_transformer()(TOKENS)[0]:
        assert torch.allclose(logits, theirs(TOKENS)[0], atol=1e-3)


NAMES = ["--vocab", "0, 1, <bos>, <eos>"]


@pytest.mark.parametrize(
    ("changes", "arguments", "cause"),
    [
        ({}, [], "--vocab"),
        ({}, ["--vocab", "0,1,<bos>"], "--vocab names 3 tokens, but the model has 4"),
        ({}, [*NAMES, "--prompt", "0,0,0,0,0,0,0,0"], "shorter --prompt"),
        ({}, [*NAMES, "--prompt-text", "hello"], "--prompt"),
        ({}, [*NAMES, "--accept", "<eos>"], "--labels support"),
        ({"model_type": "mamba"}, NAMES, "is not part of a mamba"),
        ({"model_type": "nobodys"}, NAMES, "no architecture 'nobodys'"),
        ({"add_cross_attention": True}, NAMES, "crossattention.c_attn.bias, which this gpt2 needs, is missing"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, NAMES, "auto_map"),
        ({"n_embd": 32}, NAMES, "has shape [48], but the config's sizes give [96]"),
        ({"n_embd": 2**20}, NAMES, "GB of memory are free"),
        ({"n_layer": 10**9}, NAMES, "more than 1,000 blocks"),
        ({"n_head": 3}, NAMES, "sizes"),
        ({"n_layer": 1}, NAMES, "h.1.attn.c_attn.weight is not part of a gpt2 of the sizes that the config gives"),
    ],
)
def test_bad_checkpoints_say_what_to_give(gpt2, refused, changes, arguments, cause):
    change_config("gpt2", **changes)
    assert cause in refused("extract", "gpt2", *arguments)


@pytest.mark.parametrize(
    ("kind", "stray"),
    [("gpt2", "intermediate_size"), ("gpt2", "d_model"), ("llama", "n_layer"), ("gpt_neox", "n_inner")],
)
def test_a_size_under_another_architectures_name_is_only_warned_of(tmp_path, kind, stray):
    config = hf.AutoConfig.for_model(kind, **(GPT2 if kind == "gpt2" else ROTARY), **{stray: 7})
    (theirs := scrambled(hf.AutoModelForCausalLM.from_config(config))).save_pretrained(tmp_path)
    assert isinstance(cs.load_model(theirs, vocab=VOCAB), cs.Transformer)
    with pytest.warns(cs.Notice, match=f"{stray} = 7, .* {kind} does not read that key"):
        assert torch.allclose(ours(tmp_path), theirs(TOKENS).logits[0], atol=2e-4)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "rope scaling"), ({"hidden_act": "mish"}, "mish")],
)
def test_a_folder_that_cannot_be_converted_is_called(tmp_path, changes, cause):
    scrambled(hf.LlamaForCausalLM(CONFIGS["llama"])).save_pretrained(tmp_path)
    change_config(tmp_path, **changes)
    with pytest.warns(cs.Notice, match=f"black box.*{cause}"):
        logits = ours(tmp_path)
    assert torch.allclose(logits, hf.AutoModelForCausalLM.from_pretrained(tmp_path)(TOKENS).logits[0], atol=1e-5)
