"""Take a Hugging Face token classifier's answer at a word's last symbol, and not at a closing token such as [SEP]."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from cachestate.models.black_box import BlackBox
from cachestate.models.caller import Caller
from cachestate.models.model import Model, config_of, limit_of, origin_of


class _WithSuffix(nn.Module):
    """Wraps a module to append the closing tokens to its input, and to drop their positions from its logits."""

    def __init__(self, module: nn.Module, suffix: tuple[int, ...]) -> None:
        super().__init__()
        self.module, self.suffix = module, suffix

    def forward(self, ids: Tensor) -> Tensor:
        closed = torch.cat([ids, ids.new_tensor(self.suffix).expand(len(ids), -1)], 1)
        return self.module(closed).logits[:, : ids.shape[1]]


def read_at_last_symbol(model: Model) -> BlackBox | None:
    """Wrap a token classifier so that its logits end at the word's last symbol.

    Return None unless the model is a token classifier whose inputs end in closing tokens, the config's `suffix`. The
    result is a black box (a model that can only be called) because cachestate's own `Transformer` can answer at the
    first or the last token, but not at one between them.
    """
    config, origin, limit = config_of(model), origin_of(model), limit_of(model)  # `limit` is the context length
    # `origin` says where the model came from, and its `token_classifier` is the Hugging Face module, if it is one.
    if origin.token_classifier is None or not config.suffix:
        return None
    caller = Caller(_WithSuffix(origin.token_classifier, config.suffix))
    # The empty word has no last symbol, and so no label.
    config = replace(config, suffix=None, empty_word=False, n_ctx=limit and limit - len(config.suffix))
    # The module itself is run, so there is no error from converting its weights.
    return BlackBox(caller, config, replace(origin, conversion_error=None, token_classifier=None))
