"""Chooses which tokens a model is given and which of its outputs are read, from its config and the user's options.

The model's input is the *prompt*, then one token for each symbol of a word, then the *suffix*. An *output* is one of
the model's logits, and the word's *label* is made from the chosen outputs. The *config* is the model's own description:
the names of its tokens (`vocab`) and its `outputs`, the ids of its `special` tokens, and defaults for the options.
"""

from collections.abc import Sequence

from cachestate.models.model import Model, config_of, encode_text, origin_of, prompt_of
from cachestate.models.tokens import is_marker, start_token, token_ids
from cachestate.tasks.encoding import SymbolEncoding
from cachestate.tasks.options import Options
from cachestate.tasks.text_encoding import TextEncoding
from cachestate.util.errors import Error, LimitError, warn

MAX_SYMBOLS = 4096  # with a language model's whole vocabulary, not even all words of two symbols could be run
SIGN_LABELS = "reject", "accept"  # the labels of a single output: not positive, and positive
GENERIC_NAMES = "LABEL_0", "accept"  # a single output with such a name gets those labels, and not its own name


def encoding_of(model: Model, options: Options) -> SymbolEncoding:
    """Return the tokens of the prompt, the symbols and the suffix, and where the answer is read.

    That place, `read_at`, is the "last" token that is not `pad_token`, the "first", or the "mean" over all. The options
    override the model's own defaults. The model must have token names.
    """
    config = config_of(model)
    vocab = config.vocab or ()
    prompt = _prompt(model, vocab, options)
    suffix = config.suffix or () if options.suffix is None else token_ids(vocab, options.suffix, "`suffix=`")
    # The user's own start and end tokens: the first of a prompt and the last of a suffix that were given by name.
    ends = {*prompt[: 1 if options.prompt else 0], *(suffix[-1:] if options.suffix else ())}
    symbols, pad_token = _symbols(model, vocab, ends, options), None if options.read_at else config.pad_token
    return SymbolEncoding(tuple(prompt), tuple(symbols), tuple(suffix), options.read_at or config.read_at, pad_token)


def text_encoding_of(model: Model, count: int, options: Options) -> TextEncoding:
    """Return the encoding in which symbols are text or lists of tokens, for a model with `count` outputs.

    `options.task` gives the text or the tokens of each symbol and each answer.
    """
    assert options.task is not None
    vocab, (ids, names) = config_of(model).vocab or (), outputs_of(model, count, options)
    classes = None if names == vocab else [name for _, name in sorted(zip(ids, names))]
    return TextEncoding.of(options.task, vocab, origin_of(model).tokenizer, classes, config_of(model).suffix or ())


def _symbols(model: Model, vocab: Sequence[str], ends: set[int], options: Options) -> list[int]:
    """Return the token ids of the alphabet. By default these are all tokens except special ones and the `ends`."""
    config = config_of(model)
    if options.alphabet is not None:
        symbols = token_ids(vocab, options.alphabet, "`alphabet=`")
    elif config.alphabet is not None:
        symbols = list(config.alphabet)
    else:
        # `prompt_of` gives the model's default prompt, and `is_marker` recognises names such as <eos> and [SEP].
        special = {*prompt_of(model), *(config.special or ())}
        symbols = [token for token, name in enumerate(vocab) if token not in special and not is_marker(name)]
        if (dropped := ends.intersection(symbols)) and len(dropped) < len(symbols):
            listed = " or ".join(vocab[token] for token in sorted(dropped))
            warn(f"{listed} is in the prompt or the suffix, so it is no symbol; if it is one too, give `alphabet=`")
            symbols = [token for token in symbols if token not in dropped]
    if len(symbols) > MAX_SYMBOLS:
        raise LimitError(f"the model has {len(symbols):,} tokens; choose at most {MAX_SYMBOLS:,} with `alphabet=`")
    names = [vocab[token] for token in symbols]
    if not names or "" in names or len(set(names)) < len(names):
        raise Error("the alphabet needs one or more tokens, each with a name of its own; choose them with `alphabet=`")
    return symbols


def _prompt(model: Model, vocab: Sequence[str], options: Options) -> list[int]:
    """Return the token ids that go before every word."""
    if options.prompt_text is not None:
        return encode_text(model, options.prompt_text)
    if options.prompt is not None:
        return token_ids(vocab, options.prompt, "`prompt=`")
    if config_of(model).prompt is None and not prompt_of(model) and (start := start_token(vocab)) is not None:
        warn(f"no token is put before the words; if the model was trained with {vocab[start]} there, give `prompt=`")
    return list(prompt_of(model))


def outputs_of(model: Model, count: int, options: Options) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """Return the ids and the names of the outputs that labels are made from, among the model's `count` outputs.

    A single output is usually read by its sign: it is paired with a second output, the constant 0, and the greater
    wins. That is not done if the output's value is itself the label (`numerical_output`), if labels are sets of outputs
    (`labels="support"`), or if the vocabulary has just one token, which the output then predicts.
    """
    config = config_of(model)
    vocab, names, chosen = config.vocab or (), config.outputs, options.outputs
    if count == 1 and len(vocab) > 1 and not config.numerical_output and options.labels != "support":
        return (1, 0), _signs(chosen or names or ())  # output 1 is the constant 0, and wins a tie
    if names is not None and len(names) != count:
        raise Error(f"`outputs` names {len(names)} outputs, but the model returns {count}")
    predicts_tokens = names == vocab or (names is None and count == len(vocab))
    if chosen is not None and _renames(chosen, vocab if predicts_tokens else names or (), count, predicts_tokens):
        if len(chosen) != count:
            raise Error(f"`outputs=` names {len(chosen)} outputs, but the model has {count}: {', '.join(names or ())}")
        return tuple(range(count)), tuple(chosen)
    if names is None:
        names = vocab if predicts_tokens else tuple(map(str, range(count)))
    if chosen is None and predicts_tokens and options.alphabet is not None:
        # `options.accept` names the token, such as an end token, whose prediction means that the word is accepted.
        chosen = [*options.alphabet, *([options.accept] if options.accept is not None else [])]
    ids = range(len(names)) if chosen is None else sorted(set(token_ids(names, chosen, "`outputs=`")))
    if not ids:
        raise Error("`outputs=` is empty")
    return tuple(ids), tuple(names[output] for output in ids)


def _renames(chosen: Sequence[str], names: Sequence[str], count: int, are_tokens: bool) -> bool:
    """Return whether `outputs=` gives new names to all outputs, rather than choosing among the existing `names`.

    It does if some `chosen` name is new. If the outputs seem to be the vocabulary (`are_tokens`), `chosen` must also
    have exactly `count` names. Such a list is taken to be for a classifier that has as many outputs as tokens.
    """
    return not set(chosen) <= set(names) and (len(chosen) == count or not are_tokens)


def _signs(names: Sequence[str]) -> tuple[str, ...]:
    """Return the two labels of a single output, for a value that is not positive and for one that is."""
    if len(names) > 2:
        raise Error(f"`outputs=` names {len(names)}, but the model has one output; name its two signs, negative first")
    if len(names) == 2:
        return tuple(names)
    return SIGN_LABELS if not names or names[0] in GENERIC_NAMES else (f"not {names[0]}", names[0])
