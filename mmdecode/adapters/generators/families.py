"""Which generator a model or a checkpoint is. Each family is imported only when it is met."""

from importlib import import_module

import torch

from mmdecode.adapters.generators.base import Generator
from mmdecode.adapters.generators.checkpoints import Checkpoint
from mmdecode.adapters.generators.pretrained import Pretrained
from mmdecode.errors import UnsupportedError

PRETRAINED = {"janus": "Janus", "emu3": "Emu3", "imagegpt": "ImageGPT"}  # by transformers' model type
CHECKPOINTS = "LlamaGen, NAR, VAR, MAR or Distilled Decoding"

# The module, the class, and how keys begin that it must all have. A family comes before those whose keys it has too.
_BY_KEYS = (
    ("students", "VARStudent", ("n_d_embed.", "word_embed.")),
    ("students", "LlamaGenStudent", ("n_d_embed.",)),
    ("var", "VAR", (("word_embed.", "lvl_embed."),)),
    ("nar", "NAR", (("medusa_", "right."),)),
    ("llamagen", "LlamaGen", (("cls_embedding.", "tok_embeddings."),)),
    ("mar", "MAR", (("diffloss.", "z_proj."),)),
)


def pretrained(model_type: str) -> type[Pretrained]:
    family: type[Pretrained] = getattr(import_module(f"{__package__}.{model_type}"), PRETRAINED[model_type])
    return family


def from_checkpoint(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype | None) -> Generator:
    weights = checkpoint.weights()
    for module, name, marks in _BY_KEYS:
        if all(any(key.startswith(mark) for key in weights) for mark in marks):
            family = getattr(import_module(f"{__package__}.{module}"), name)
            checkpoint.check_options(name, family.refused_options)
            generator: Generator = family.load(checkpoint, weights, device, dtype)
            generator.source = f"{checkpoint.home}/{checkpoint.file}"
            return generator
    raise UnsupportedError(
        f"{checkpoint.file} holds no weights of {CHECKPOINTS}. For a transformers model, name its folder."
    )
