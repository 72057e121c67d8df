"""GLM-4.1V and its successors: Qwen2-VL's patches and positions, around a decoder that rotates half of each head.

A pair of frames is written as an image with its time after it, between a video's two markers.
"""

from collections.abc import Sequence
from itertools import accumulate

from mmdecode.adapters.qwen2_vl import Qwen2VL
from mmdecode.core.prompt import Prompt


class Glm4V(Qwen2VL):
    model_types = ("glm4v", "glm4v_moe", "glm46v", "glmga", "glm_ocr")

    def frame_slots(self, row: Sequence[int]) -> list[bool]:
        start, end = self.model.config.video_start_token_id, self.model.config.video_end_token_id
        return [depth > 0 for depth in accumulate((token == start) - (token == end) for token in row)]

    def frame_span(self, prompt: Prompt, places: Sequence[slice], image: int) -> slice:
        ids, start = prompt.ids, places[image].start - 1
        following = (ids[start], self.model.config.video_end_token_id)
        return slice(start, next(at for at in range(places[image].stop, len(ids)) if ids[at] in following))
