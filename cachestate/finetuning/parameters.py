"""The tensors that fine-tuning changes, and the model and files that are made from them.

cachestate converts each model to one layout of weights, with TransformerLens's names. For a model of the Hugging Face
library `transformers`, the original tensors are trained, and gradients flow to them through that conversion. So tied
weights stay tied, and the model gains no bias that its architecture lacks. For any other model, the converted weights
are trained directly. `Weights` is a dictionary from names to tensors.
"""

import copy
import tempfile
from abc import ABC, abstractmethod
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch

from cachestate.models.checkpoints import huggingface
from cachestate.models.checkpoints.checkpoint_files import TOKENIZER_FILES, read_model
from cachestate.models.checkpoints.conversion import Conversion, TensorError
from cachestate.models.checkpoints.transformers_loader import quietly
from cachestate.models.model import config_of, origin_of
from cachestate.models.optimisers import Weights
from cachestate.models.shapes import MAX_WEIGHTS
from cachestate.models.transformer import Transformer
from cachestate.util.errors import Error


class Parameters(ABC):
    """A model's trainable tensors. `initial` holds copies of them in float32, and the model itself is never changed."""

    initial: Weights

    @abstractmethod
    def weights(self, tensors: Weights) -> Weights:
        """Return the weights in cachestate's layout, as a differentiable function of the trainable tensors."""

    @abstractmethod
    def model(self, tensors: Weights) -> Transformer:
        """Return the model with those tensors, exactly as it would be loaded after saving."""

    def files(self, tensors: Weights) -> dict[str, bytes] | None:
        """Return the name and content of each file to save in a folder, or None if the model is saved as one file."""
        return None


class OwnParameters(Parameters):
    """The weights of a `Transformer`, cachestate's own model class, which are trained as they are."""

    def __init__(self, model: Transformer) -> None:
        self.config = config_of(model)
        self.initial = {name: tensor.to_dense().to(torch.float32, copy=True) for name, tensor in model.weights.items()}

    def weights(self, tensors: Weights) -> Weights:
        return tensors

    def model(self, tensors: Weights) -> Transformer:
        return Transformer(self.config, {name: tensor.detach().clone() for name, tensor in tensors.items()})


class LibraryParameters(Parameters):
    """The parameters of a module that `transformers` has loaded from `source`, a folder or a name on the Hub."""

    def __init__(self, module: Any, tokenizer: Any, source: Path) -> None:
        self.module, self.tokenizer, self.source = copy.deepcopy(module), tokenizer, source
        self.settings = module.config.to_dict()
        self.initial = {
            name: tensor.detach().to(torch.float32, copy=True) for name, tensor in module.named_parameters()
        }
        try:
            self.weights(self.initial)  # fails if a parameter is missing, or is not part of the architecture
        except TensorError as error:
            raise Error(f"the folder cannot be written back ({error}); merge any adapter into its model") from error

    def weights(self, tensors: Weights) -> Weights:
        conversion = Conversion(tensors)
        huggingface.move_tensors(conversion, self.settings, self.settings["model_type"])
        return conversion.finished()

    def model(self, tensors: Weights) -> Transformer:
        with tempfile.TemporaryDirectory() as folder:
            for name, content in self.files(tensors).items():
                Path(folder, name).write_bytes(content)
            model = read_model(folder, {}, MAX_WEIGHTS)
        if not isinstance(model, Transformer):  # it stays unconverted if conversion does not reproduce its logits
            raise Error("the fine-tuned weights no longer pass the conversion check; save the model in float32")
        return model

    def files(self, tensors: Weights) -> dict[str, bytes]:
        self.module.load_state_dict(tensors, strict=False)  # this rounds them to the module's own dtype
        with tempfile.TemporaryDirectory() as folder, quietly():
            self.module.save_pretrained(folder)
            # A local folder's tokenizer files are copied unchanged. Otherwise the tokenizer writes its own.
            if self.tokenizer is not None and not self.source.is_dir():
                self.tokenizer.library.save_pretrained(folder)
            copied = [
                path for path in self.source.glob("*") if any(fnmatch(path.name, kind) for kind in TOKENIZER_FILES)
            ]
            return {path.name: path.read_bytes() for path in (*copied, *Path(folder).iterdir()) if path.is_file()}


def parameters_of(model: Transformer, source: Any) -> Parameters:
    """Return the trainable parameters of a model that was loaded from `source`."""
    # `origin.kind` names the architecture, and `origin.live.function` is the original module, if it was loaded.
    origin = origin_of(model)
    is_folder = isinstance(source, str | Path) and not Path(source).is_file()
    if is_folder and origin.kind in huggingface.FAMILIES and origin.live is not None:
        return LibraryParameters(origin.live.function, origin.tokenizer, Path(source))
    return OwnParameters(model)
