"""GLM-4.1V and its successors: Qwen2-VL's patches and positions, around a decoder that rotates half of each head."""

from mmdecode.adapters.qwen2_vl import Qwen2VL


class Glm4V(Qwen2VL):
    model_types = ("glm4v", "glm4v_moe", "glm46v", "glmga", "glm_ocr")
