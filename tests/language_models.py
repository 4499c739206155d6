"""Tiny random language models of many families, a tokenizer that merges across symbols, and plain passes as oracles."""

import itertools

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, processors

SIZES = {"vocab_size": 24, "hidden_size": 16, "num_hidden_layers": 2, "max_position_embeddings": 96}
SIZES |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
LLAMA = SIZES | {"intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}
ROPE = {"rope_theta": 100.0, "original_max_position_embeddings": 12}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
GPT = {"vocab_size": 24, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 96, "bos_token_id": 0}
FAMILIES = {
    "gpt2": ("gpt2", GPT),
    "gptj": ("gptj", GPT | {"rotary_dim": 4}),
    "gpt_neo, local attention": (
        "gpt_neo",
        SIZES | {"num_layers": 2, "num_heads": 2, "window_size": 5, "attention_types": [[["global", "local"], 1]]},
    ),
    "gpt_neox": ("gpt_neox", SIZES | {"intermediate_size": 24, "num_attention_heads": 2}),
    "opt": ("opt", SIZES | {"ffn_dim": 24, "num_attention_heads": 2, "word_embed_proj_dim": 8}),
    "bloom, ALiBi": ("bloom", {"vocab_size": 24, "hidden_size": 16, "n_layer": 2, "n_head": 2}),
    "falcon, ALiBi": ("falcon", SIZES | {"num_attention_heads": 2, "alibi": True}),
    "llama, rope scaling of Llama 3": (
        "llama",
        LLAMA
        | {
            "rope_parameters": ROPE
            | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4}
        },
    ),
    "qwen3, YaRN": ("qwen3", LLAMA | {"rope_parameters": ROPE | {"rope_type": "yarn", "factor": 8.0}}),
    "phi3, LongRoPE": (
        "phi3",
        LLAMA
        | {"original_max_position_embeddings": 12}
        | {"rope_parameters": ROPE | {"rope_type": "longrope", "short_factor": [1.0, 1.0], "long_factor": [3.0, 5.0]}},
    ),
    "mistral, sliding window": ("mistral", LLAMA | {"sliding_window": 11}),
    "gemma2, soft caps": (
        "gemma2",
        LLAMA | {"sliding_window": 4, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    ),
    "gemma3": ("gemma3_text", LLAMA | {"sliding_window": 64}),
    "phi": ("phi", LLAMA),
    "olmo2": ("olmo2", LLAMA),
    "cohere, scaled logits": ("cohere", LLAMA),
    "mixtral, experts": ("mixtral", LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3_moe, experts": ("qwen3_moe", LLAMA | EXPERTS | {"num_experts": 4}),
    "mamba": ("mamba", SIZES | {"state_size": 4}),
    "mamba2": ("mamba2", SIZES | {"state_size": 4, "num_heads": 4, "head_dim": 8, "n_groups": 1, "chunk_size": 8}),
    "lfm2, convolutions and attention": ("lfm2", LLAMA | {"layer_types": ["conv", "full_attention"]}),
    "rwkv": ("rwkv", SIZES),
}
CHAT = "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content | trim }}</s>{% endfor %}<s>a:"
# "a" and "b" merge across two symbols, and so do a symbol's last "c" and the space of the suffix.
MERGES = [("a", "b"), ("ab", "a"), ("c", " "), ("b", "b"), (" ", "y"), ("n", "o")]
LETTERS = ["<s>", "</s>", *"abc :?ynoesuq"]
TASK = {
    "prompt": "ca:",
    "question": "?",
    "suffix": " s:",
    "symbols": {"0": "a", "1": "b", "2": "b cc"},
    "outputs": {"accept": " y", "reject": "no"},
}


def tiny(family, seed=0, **changes):
    kind, sizes = FAMILIES[family]
    torch.manual_seed(seed)
    module = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **sizes | changes))
    for parameter in module.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return module.eval()


def merging_tokenizer(chat=CHAT):
    names = [*LETTERS, *map("".join, MERGES)]
    tokenizer = Tokenizer(models.BPE({name: token for token, name in enumerate(names)}, MERGES))
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.decoder = decoders.Fuse()
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=chat)


def words_of(task, lengths):
    return [word for length in lengths for word in itertools.product(task["symbols"], repeat=length)]


@torch.no_grad()
def plain_scores(module, tokenizer, task, word):
    """The scores of the answers after a word, by one pass over the whole text for each token of each answer."""
    question, suffix, outputs = task.get("question", ""), task.get("suffix", ""), [*task["outputs"].values()]
    answers = [tokenizer.encode(text, add_special_tokens=False) for text in outputs]
    said = [task["symbols"][symbol] for symbol in word]
    messages, text = [], task.get("prompt", "")
    for number, part in enumerate(said if task.get("feedback") else ["".join(said)]):
        messages.append({"role": "user", "content": text * (number == 0) + part + question})
        if task.get("chat"):
            whole = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True) + suffix
        else:
            whole = "".join(message["content"] for message in messages) + suffix
        ids = tokenizer.encode(whole, add_special_tokens=not task.get("chat"))

        def logits(tokens):
            return module(torch.tensor([tokens], device=module.device), use_cache=False).logits[0, -1].double().cpu()

        if max(map(len, answers)) == 1:
            scores = logits(ids)[[answer[0] for answer in answers]]
        else:
            scores = torch.stack(
                [
                    sum(logits(ids + answer[:n]).log_softmax(0)[token] for n, token in enumerate(answer))
                    for answer in answers
                ]
            )
        messages.append({"role": "assistant", "content": suffix + outputs[int(scores.argmax())]})
    return scores
