"""Small models of transformers over digits, as they start and after learning to count."""

import torch
import transformers as hf

import cachestate as cs

LENGTH = 12
TARGETS = {  # from the count of 1 and the position
    "majority": lambda ones, position: 2 * ones > position,
    "balance": lambda ones, position: (2 * ones - position).abs() <= 1,
    "four": lambda ones, position: ones >= 4,
}


def started(kind, seed, spread, alphabet="01", length=10, width=32, blocks=2, heads=2):
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "max_position_embeddings": length + 1}
    sizes |= {"num_hidden_layers": blocks, "num_attention_heads": heads}
    tokens = {"vocab_size": len(alphabet) + 1, "bos_token_id": len(alphabet), "eos_token_id": len(alphabet)}
    torch.manual_seed(seed)
    config = hf.AutoConfig.for_model(kind, **sizes, **tokens, initializer_range=spread)
    return hf.AutoModelForCausalLM.from_config(config).eval()


def loaded(module, alphabet="01"):
    return cs.load_model(module, vocab=[*alphabet, "<bos>"])


def attending_evenly(model, by=100):
    """So that each head writes the counts and nothing else."""
    weights = {name: tensor / by if name.endswith("W_Q") else tensor for name, tensor in model.weights.items()}
    return cs.Transformer.from_weights(model.config, weights)


def learns(module, target, steps):
    """Trains it until it is sure of a batch. False if it never is."""
    optimiser = torch.optim.Adam(module.parameters(), 1e-2)
    for words in torch.randint(2, (steps, 32, LENGTH)):
        logits = module(torch.nn.functional.pad(words, (1, 0), value=2)).logits[:, 1:]
        labels = TARGETS[target](words.cumsum(1), torch.arange(1, LENGTH + 1)).long()
        loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels)
        if loss < 0.02:
            return True
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return False
