"""Any decoder-only vision-language model that has no adapter, through its own `generate` machinery."""

from mmdecode.adapters.generic.adapter import GenericAdapter
from mmdecode.adapters.generic.inputs import KNOWN_INPUTS, parameters
from mmdecode.adapters.generic.support import obstacle

__all__ = ["KNOWN_INPUTS", "GenericAdapter", "obstacle", "parameters"]
