"""Loading the model that a command's flags describe."""

import sys
from typing import Any


def load_model(name: str, **options: Any) -> Any:
    """`mm.load`, which also says on stderr what `--fast` and the precisions have come to."""
    from mmdecode.api import load

    model = load(name, **options)
    if getattr(model, "fast_options", None):  # an image generator has none
        print(f"Running as: {model.approximation}.", file=sys.stderr)
    return model
