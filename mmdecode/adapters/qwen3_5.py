"""Qwen3.5: Qwen2-VL's layout. Most of its decoder's layers are recurrent, so it runs on the generic runner."""

from mmdecode import compat
from mmdecode.adapters.qwen2_vl import Qwen2VL
from mmdecode.core.past import Past


class Qwen35(Qwen2VL):
    model_types = ("qwen3_5", "qwen3_5_moe")

    def empty_past(self) -> Past:
        return Past() if compat.has_own_cache(self.decoder) else super().empty_past()
