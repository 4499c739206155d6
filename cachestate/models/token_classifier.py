"""A token classifier whose tokenizer closes each text, read at the word's last symbol and not at the closing token."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from cachestate.models.black_box import BlackBox
from cachestate.models.caller import Caller
from cachestate.models.model import Model, config_of, limit_of, origin_of


class _WithSuffix(nn.Module):
    """Appends the closing tokens itself, and leaves their positions out of its logits."""

    def __init__(self, module: nn.Module, suffix: tuple[int, ...]) -> None:
        super().__init__()
        self.module, self.suffix = module, suffix

    def forward(self, ids: Tensor) -> Tensor:
        closed = torch.cat([ids, ids.new_tensor(self.suffix).expand(len(ids), -1)], 1)
        return self.module(closed).logits[:, : ids.shape[1]]


def read_at_last_symbol(model: Model) -> BlackBox | None:
    """None for any other model. It is a black box, since the converted pass reads only the last token or the first."""
    config, origin, limit = config_of(model), origin_of(model), limit_of(model)
    if origin.tagger is None or not config.suffix:
        return None
    caller = Caller(_WithSuffix(origin.tagger, config.suffix))
    config = replace(config, suffix=None, empty_word=False, n_ctx=limit and limit - len(config.suffix))
    return BlackBox(caller, config, replace(origin, conversion_error=None, tagger=None))
