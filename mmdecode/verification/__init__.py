"""Having the model check the things that its answer names."""

from mmdecode.verification.things import find_things
from mmdecode.verification.verify import Verify

__all__ = ["Verify", "find_things"]
