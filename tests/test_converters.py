"""Each converter against its library, over seeded random configs; and what happens when a conversion is wrong."""

import random
from pathlib import Path

import pytest
import torch
import transformers as hf
from oracles import words_up_to
from own_modules import POSITIONS, VOCAB, Encoder, Handmade, MinGpt, SmallLlama, scrambled
from safetensors.torch import save_model
from transformer_lens import HookedTransformer, HookedTransformerConfig

import cachestate as cs
from cachestate.models.copies import deep_copy

pytestmark = pytest.mark.filterwarnings("ignore::cachestate.Notice")
WORDS = words_up_to("01", 6, 6)[::5]
IDS = torch.tensor([[2, *map(int, word)] for word in WORDS])


def assert_alike(source, theirs, kind, **given):
    """Labels by the tree, and logits too where the model gives them for every position."""
    result = cs.extract(source, vocab=VOCAB, prompt=["<bos>"], alphabet="01", max_length=6, fit="exact", **given)
    outputs = result.report["settings"]["outputs"]
    last = theirs if theirs.dim() == 2 else theirs[:, -1]
    assert [result.automaton.label(word) for word in WORDS] == [
        outputs[top] for top in last[:, : len(outputs)].argmax(1)
    ]
    assert result.report["model"]["kind"] == kind
    gap = result.report["model"]["conversion_error"]
    is_live = isinstance(source, torch.nn.Module) or (isinstance(source, Path) and source.is_dir())
    assert gap < 2e-4 if is_live else gap is None
    if theirs.dim() == 3:
        ours = cs.load_model(source, vocab=VOCAB, **given).batch_logits(WORDS)
        assert torch.allclose(ours.float(), theirs, atol=2e-4)


@pytest.mark.parametrize("seed", range(24))
def test_torchs_encoder_live_bare_and_pickled(tmp_path, seed):
    module = scrambled(Encoder(seed), seed)
    theirs, config = module(IDS).detach(), module.as_config
    torch.save(module.state_dict(), tmp_path / "state.pt")
    torch.save(module, tmp_path / "whole.pt")
    of_forward = {
        key: config[key] for key in config if key not in ("nhead", "norm_first", "activation", "layer_norm_eps")
    }
    assert_alike(module, theirs, "nn.TransformerEncoder")
    assert_alike(tmp_path / "state.pt", theirs, "nn.TransformerEncoder", config=config)
    assert_alike(tmp_path / "whole.pt", theirs, "nn.TransformerEncoder", config=of_forward)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["llama2.c", "centigpt", "minGPT", "first minGPT"])
def test_one_file_gpts(tmp_path, kind, seed):
    is_gpt = "GPT" in kind
    module = scrambled(MinGpt(seed, kind != "minGPT") if is_gpt else SmallLlama(kind, seed), seed)
    theirs, config = module(IDS)[0].detach(), {"n_head": module.n_head} if is_gpt else vars(module.cfg)
    torch.save(module.state_dict(), tmp_path / "state.pt")
    save_model(module, tmp_path / "state.safetensors")
    torch.save(module, tmp_path / "whole.pt")
    kind = kind.removeprefix("first ")
    for source in module, tmp_path / "whole.pt":
        assert_alike(source, theirs, kind)
    for name in "state.pt", "state.safetensors":
        assert_alike(tmp_path / name, theirs, kind, config=config)
    with pytest.raises(cs.Error, match="do not tell n_head.*`config="):
        cs.load_model(tmp_path / "state.pt")


def random_library_config(rng, kind):
    heads, ids = rng.choice([1, 2, 4]), {"vocab_size": 4, "bos_token_id": 2, "eos_token_id": 3, "pad_token_id": 3}
    sizes = {
        "num_attention_heads": heads,
        "num_hidden_layers": rng.choice([1, 2]),
        "max_position_embeddings": POSITIONS,
    }
    sizes |= {"hidden_size": heads * rng.choice([4, 12]), **ids}
    activation = rng.choice(["gelu", "relu", "silu", "gelu_new"])
    if kind == "distilbert":
        return hf.DistilBertConfig(
            **sizes, hidden_dim=7, activation=activation, sinusoidal_pos_embds=rng.random() < 0.5
        )
    if kind == "gpt2":
        return hf.GPT2Config(**sizes, activation_function=activation, is_causal=rng.random() < 0.5)
    sizes |= {"intermediate_size": 7, "hidden_act": activation}
    if kind == "bert":
        return hf.BertConfig(**sizes, layer_norm_eps=rng.choice([1e-12, 0.01]), is_decoder=rng.random() < 0.3)
    if kind == "gpt_neox":
        return hf.GPTNeoXConfig(**sizes, is_causal=rng.random() < 0.7, rotary_emb_base=rng.choice([30, 10_000]))
    sizes |= {"num_key_value_heads": rng.choice([1, heads]), "sliding_window": rng.choice([2, 3])}
    sizes |= {"use_sliding_window": rng.random() < 0.6, "max_window_layers": rng.choice([0, 1])}
    return {"llama": hf.LlamaConfig, "mistral": hf.MistralConfig, "qwen2": hf.Qwen2Config}[kind](**sizes)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["bert", "distilbert", "gpt2", "gpt_neox", "llama", "mistral", "qwen2"])
def test_transformers(tmp_path, kind, seed):
    config = random_library_config(random.Random(f"{kind} {seed}"), kind)
    by_token = hf.AutoModelForTokenClassification if "bert" in kind else hf.AutoModelForCausalLM
    module = scrambled((hf.AutoModelForSequenceClassification if seed % 2 else by_token).from_config(config), seed)
    module.save_pretrained(tmp_path)
    torch.save(module, tmp_path / "whole.pth")
    for source in module, tmp_path, tmp_path / "whole.pth":
        assert_alike(source, module(IDS).logits.detach(), kind)


LENS = [
    {"positional_embedding_type": "alibi", "act_fn": "gelu"},
    {"use_local_attn": True, "window_size": 2, "attn_types": ["global", "local"], "act_fn": "relu"},
    {"post_embedding_ln": True, "act_fn": "silu"},
    {"attn_only": True, "act_fn": "solu_ln"},
]


def hooked(**settings):
    sizes = {"n_layers": 2, "d_model": 12, "n_ctx": POSITIONS, "d_head": 4, "d_vocab": 4}
    return scrambled(HookedTransformer(HookedTransformerConfig(**sizes, **settings)))


@pytest.mark.parametrize("settings", LENS)
def test_transformer_lens_options_that_are_honoured(tmp_path, settings):
    module = hooked(**settings)
    torch.save({"cfg": module.cfg, "model": module.state_dict()}, tmp_path / "lens.pt")
    for source in module, tmp_path / "lens.pt":
        assert_alike(source, module(IDS).detach(), "TransformerLens")
    assert torch.allclose(cs.load_model(module).to_hooked_transformer()(IDS), module(IDS), atol=1e-4)


@pytest.mark.parametrize(
    "option",
    [
        {"clip_qkv": 0.1},
        {"rotary_scaling_factor": 4.0},
        {"use_logn_attn": True},
        {"use_dynamic_ntk_rope": True},
        {"next_years": True},
    ],
)
def test_transformer_lens_options_that_are_refused_by_name(option):
    module = hooked(positional_embedding_type="rotary")
    with pytest.raises(cs.Error, match=f"option {next(iter(option))} is not implemented"):
        cs.load_model({"cfg": module.cfg.to_dict() | option, "state_dict": module.state_dict()})


def test_a_live_model_with_such_an_option_or_a_hook_is_called():
    clipped, ablated = hooked(clip_qkv=0.1), hooked()
    ablated.add_hook("blocks.0.hook_attn_out", lambda x, hook: 0 * x)
    for module, cause in (clipped, "clip_qkv"), (ablated, "off by up to"):
        with pytest.warns(cs.Notice, match=f"black box.*{cause}"):
            model = cs.load_model(module, vocab=VOCAB)
        assert isinstance(model, cs.BlackBox) and torch.allclose(
            model.batch_logits(WORDS).float(), module(IDS), atol=1e-5
        )


@pytest.mark.parametrize("norm", ["LN", "LNPre", "RMS", None])
def test_a_lens_config_without_its_normalisation(norm):
    module = hooked(normalization_type=norm)
    if norm in ("LN", "RMS"):  # the tensors tell
        assert_alike(module.state_dict(), module(IDS).detach(), "TransformerLens", config={"act_fn": "relu"})
    else:
        with pytest.raises(cs.Error, match="do not tell normalization_type"):
            cs.load_model(module.state_dict(), config={"act_fn": "relu"})


@pytest.mark.parametrize(
    "style", ["torch's heads", "head by head", "interleaved", "alibi", "own norm", "attention only", "rotary"]
)
def test_hand_written_blocks_are_converted_by_what_they_do(style):
    module = scrambled(SmallLlama("nn.Module", 1) if style == "rotary" else Handmade(style))
    theirs = module(IDS)[0] if style == "rotary" else module(IDS)
    assert_alike(module, theirs.detach(), "nn.Module")


def test_a_conversion_that_misses_falls_back_and_says_so():
    module = scrambled(Handmade("halved"))
    with pytest.warns(cs.Notice, match="black box.*off by up to"):
        result = cs.extract(module, vocab=VOCAB, fit="exact")
    assert result.report["model"]["kind"] == "black box" and result.report["model"]["conversion_error"] > 0.01
    assert [int(result.automaton.label(word)) for word in WORDS] == module(IDS)[:, -1].argmax(1).tolist()


def test_a_padding_mask_matters_only_to_words_that_hold_padding():
    module = scrambled(Handmade("masks padding"))
    model = cs.load_model(module, vocab=["0", "1", "<bos>", "<pad>"])
    assert cs.extract(model).report["model"]["kind"] == "nn.Module"
    with pytest.warns(cs.Notice, match="treats token 3 as padding"):
        assert cs.extract(model, suffix=["<pad>"]).report["model"]["kind"] == "black box"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_types_are_converted_and_kept(dtype):
    module = scrambled(Encoder(0, positions="learned", read_at=None)).to(dtype)
    assert isinstance(cs.load_model(module), cs.Transformer) and module.embedding.weight.dtype == dtype


def test_from_weights_checks_against_a_reference():
    module = scrambled(Encoder(3, norm_first=False, norm=None, read_at=None))
    converted = cs.load_model(module, vocab=VOCAB)
    checked = cs.Transformer.from_weights(converted.config, converted.weights, reference=module)
    assert 0 < cs.extract(checked, max_length=3).report["model"]["conversion_error"] < 1e-4
    with pytest.raises(cs.Error, match="from the reference's.*post_norm"):
        cs.Transformer.from_weights(converted.config | {"post_norm": False}, converted.weights, reference=module)
    with pytest.raises(cs.Error, match="no post-norm"):
        converted.to_hooked_transformer()


def test_a_new_architecture_is_saved_and_stepped(tmp_path):
    module = scrambled(Encoder(5, is_causal=True, norm_first=False, norm="embedding", head_act_fn="tanh", read_at=None))
    cs.load_model(module, vocab=VOCAB).save(tmp_path / "m.pt")
    model = cs.load_model(tmp_path / "m.pt")
    assert torch.allclose(model.step(model.cache(WORDS[3][:5]), WORDS[3][5])[0].float(), module(IDS)[3, -1], atol=1e-4)
    assert torch.allclose(model.batch_logits(WORDS)[3], model.logits(WORDS[3]))
    with pytest.raises(cs.Error, match="one length"):
        model.batch_logits(["0", "01"])


@pytest.mark.parametrize("disguise", ["half precision", "an output that is ruled out"])
def test_large_rounding_hides_no_wrong_conversion(disguise):
    module = scrambled(Encoder(0, activation=torch.nn.LeakyReLU(0.05), head_act_fn=None, positions="learned"))
    if disguise == "half precision":
        module.bfloat16()
    else:
        module.fc.bias.data[2] = -1e9
    assert isinstance(cs.load_model(module, vocab=VOCAB), cs.BlackBox)


def test_more_positions_than_the_module_has():
    with pytest.raises(cs.Error, match="has only 9"):
        cs.load_model(Encoder(0, positions="learned"), positions=128)


def test_a_copy_rebinds_the_layers_that_a_stored_function_holds():
    module = torch.nn.Sequential(layer := torch.nn.Identity())
    module.closed, module.positional, module.keyword = lambda: layer, lambda own=layer: own, lambda *, own=layer: own
    copied = deep_copy(module)
    assert copied.closed() is copied.positional() is copied.keyword() is copied[0] is not layer
