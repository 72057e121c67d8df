"""Fast, combinable decoding methods for vision-language models and autoregressive image generators."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from mmdecode import moved
from mmdecode.errors import InputWarning, MMDecodeError
from mmdecode.version import __version__ as __version__

moved.register()

# Everything is imported on first use, so that `mmdecode --help` does not wait for torch.
_METHODS = ("hallucination", "verification", "speculative", "dropping", "image_ar")
_PACKAGES = ("scoring", "jobs", "exporting", "api", *_METHODS, "training", "checking")

if TYPE_CHECKING:
    from mmdecode.api import *  # noqa: F403
    from mmdecode.checking import *  # noqa: F403
    from mmdecode.dropping import *  # noqa: F403
    from mmdecode.exporting import *  # noqa: F403
    from mmdecode.hallucination import *  # noqa: F403
    from mmdecode.image_ar import *  # noqa: F403
    from mmdecode.jobs import *  # noqa: F403
    from mmdecode.scoring import *  # noqa: F403
    from mmdecode.speculative import *  # noqa: F403
    from mmdecode.training import *  # noqa: F403
    from mmdecode.verification import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        packages = (import_module(f"{__name__}.{package}") for package in _PACKAGES)
        if name == "__all__":
            own = (MMDecodeError.__name__, InputWarning.__name__)
            return [*own, *(export for package in packages for export in package.__all__)]
        if module := moved.find(__name__, name):
            return module
        # Python also asks here for submodules that it is about to import.
        if not name.startswith("_") and find_spec(f"{__name__}.{name}") is None:
            for package in packages:
                if name in package.__all__:
                    return getattr(package, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __getattr__("__all__")
