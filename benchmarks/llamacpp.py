"""llama.cpp as a peer, on the weights of a loaded float32 model: its decoder alone, or a whole request with an image.

Build it on the machine that is timed, since a prebuilt wheel may leave out most of the processor's instructions:

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python==0.3.38 gguf

`llama_cpp.llama_print_system_info()` lists those that a build uses.
"""

import ctypes
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import llama_cpp as lc
import numpy as np
import torch
from llama_cpp import mtmd_cpp as mtmd

from benchmarks.captions import Run
from benchmarks.gguf_files import decoder_file, projector_file
from benchmarks.timing import now

CONTEXT = 512
# Of the relative error against the model. Rounding gives up to 0.002 in f16 and 0.09 in q8_0; misordered rows give 0.8.
TOLERANCE = {"f32": 0.02, "f16": 0.02, "q8_0": 0.2}

_quiet = lc.llama_log_callback(lambda *_: None)


def _attention(flash: bool) -> int:
    return lc.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash else lc.LLAMA_FLASH_ATTN_TYPE_DISABLED


def _error(found: Any, expected: torch.Tensor, part: str, weights: str) -> float:
    error = float((torch.from_numpy(found) - expected).norm() / (expected - expected.mean()).norm())
    if not error < TOLERANCE[weights]:
        raise RuntimeError(f"llama.cpp does not compute the same {part}: the relative error is {error:.2f}")
    return error


class LlamaCpp:
    """The text decoder, with "f16", "q8_0" or "f32" weights. Its GGUF file is kept in `folder`, if there is one."""

    def __init__(
        self, model: Any, weights: str = "f16", folder: Path | None = None, *, flash: bool = True, tokenizer: Any = None
    ) -> None:
        lc.llama_log_set(_quiet, ctypes.c_void_p())
        lc.llama_backend_init()
        with tempfile.TemporaryDirectory() as scratch:
            path = decoder_file(model, folder or Path(scratch), weights, tokenizer)
            self.model = lc.llama_model_load_from_file(bytes(path), lc.llama_model_default_params())
        if not self.model:
            raise RuntimeError(f"llama.cpp cannot load {path}")
        settings = lc.llama_context_default_params()
        settings.n_ctx, settings.n_threads, settings.n_threads_batch = CONTEXT, *[torch.get_num_threads()] * 2
        settings.flash_attn_type = _attention(flash)
        self.context = lc.llama_init_from_model(self.model, settings)
        self.vocabulary = model.lm_head.out_features

        tokens = list(range(500, 520))
        with torch.no_grad():
            expected = model(input_ids=torch.tensor([tokens])).logits[0, -1]
        self.errors = {"decoder": _error(self.feed(tokens), expected, "decoder", weights)}

    def feed(self, tokens: Sequence[int]) -> Any:
        array = (lc.llama_token * len(tokens))(*tokens)
        if lc.llama_decode(self.context, lc.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError(f"llama_decode failed; a prompt and its answer must fit in {CONTEXT} tokens")
        return np.ctypeslib.as_array(lc.llama_get_logits_ith(self.context, -1), (self.vocabulary,))

    def run(self, count: int, inputs: Any) -> Run:
        """Greedy steps after a prompt of the same length. It has no image, so only its decoding time is of interest."""
        return self._greedy(count, lambda: self.feed(inputs["input_ids"][0].tolist()))

    def _greedy(self, count: int, prefill: Callable[[], Any]) -> Run:
        """Exactly `count` tokens from an empty cache; the end token does not stop it."""
        lc.llama_memory_clear(lc.llama_get_memory(self.context), True)
        run = Run(now(), passes=count - 1)
        tokens = [int(prefill().argmax())]
        run.first, run.rows = now() - run.began, [tokens]
        while len(tokens) < count:
            tokens.append(int(self.feed(tokens[-1:]).argmax()))
        run.end()
        return run


class LlamaCppVision(LlamaCpp):
    """A whole SmolVLM request on one tile, through llama.cpp's own image encoder, libmtmd.

    The defaults were the quickest on a processor with AVX-512 and VNNI, where a "q8_0" projector is slower than "f16".
    """

    def __init__(
        self,
        model: Any,
        processor: Any,
        folder: Path,
        weights: str = "q8_0",
        *,
        projector: str = "f16",
        flash: bool = True,
        encoder_flash: bool = True,
    ) -> None:
        super().__init__(model, weights, folder, flash=flash, tokenizer=processor.tokenizer)
        mtmd.mtmd_helper_log_set(_quiet, ctypes.c_void_p())
        settings = mtmd.mtmd_context_params_default()
        settings.use_gpu, settings.print_timings, settings.n_threads = False, False, torch.get_num_threads()
        settings.flash_attn_type = _attention(encoder_flash)
        path = projector_file(model, folder, projector, processor.image_processor)
        self.encoder = mtmd.mtmd_init_from_file(bytes(path), self.model, settings)
        if not self.encoder:
            raise RuntimeError(f"llama.cpp cannot load {path}")
        self.placeholder, self.side = model.config.image_token_id, model.config.vision_config.image_size
        self.mean = torch.tensor(processor.image_processor.image_mean)
        self.std = torch.tensor(processor.image_processor.image_std)

        ramps = torch.outer(torch.arange(3 * self.side), torch.arange(self.side)) // 64 % 256
        pixels = ((ramps.view(3, self.side, self.side).permute(1, 2, 0) / 255 - self.mean) / self.std).permute(2, 0, 1)
        with torch.no_grad():
            expected = model.model.connector(model.model.vision_model(pixels[None]).last_hidden_state)[0]
        with self._tile(pixels) as tile:
            if mtmd.mtmd_encode_chunk(self.encoder, tile):
                raise RuntimeError("mtmd_encode_chunk failed")
            found = np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self.encoder), tuple(expected.shape))
        self.errors["image encoder"] = _error(found, expected, "image encoder", projector)

    def run(self, count: int, inputs: Any) -> Run:
        """Greedy tokens for the processor's `inputs`. As in `captions.timed`, the clock starts after preprocessing."""
        if inputs["pixel_values"].shape != (1, 1, 3, self.side, self.side):
            raise ValueError(f"Give one image as one tile, not pixels of shape {tuple(inputs['pixel_values'].shape)}.")
        prompt = inputs["input_ids"][0].tolist()
        start = prompt.index(self.placeholder)

        def prefill() -> Any:  # a pass each for text, image and text, as libmtmd does it
            self.feed(prompt[:start])
            stop = lc.llama_pos()
            if mtmd.mtmd_helper_eval_chunk_single(
                self.encoder, self.context, tile, start, 0, CONTEXT, False, ctypes.byref(stop)
            ):
                raise RuntimeError("mtmd_helper_eval_chunk_single failed")
            return self.feed(prompt[stop.value :])

        with self._tile(inputs["pixel_values"][0, 0]) as tile:
            return self._greedy(count, prefill)

    @contextmanager
    def _tile(self, pixels: torch.Tensor) -> Iterator[Any]:
        """The processor's `pixels` as a libmtmd chunk.

        libmtmd makes a slice and an overview even of an image that fits one tile. They are alike, and one is kept.
        """
        rgb = ((pixels.permute(1, 2, 0) * self.std + self.mean) * 255).round().byte().contiguous().numpy()
        bitmap = mtmd.mtmd_bitmap_init(self.side, self.side, rgb.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8)))
        chunks, marker = mtmd.mtmd_input_chunks_init(), mtmd.mtmd_default_marker()
        text = mtmd.mtmd_input_text(text=marker, text_len=len(marker), add_special=False, parse_special=True)
        try:
            if mtmd.mtmd_tokenize(self.encoder, chunks, ctypes.byref(text), (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap), 1):
                raise RuntimeError("mtmd_tokenize failed")
            every = (mtmd.mtmd_input_chunks_get(chunks, n) for n in range(mtmd.mtmd_input_chunks_size(chunks)))
            yield next(c for c in every if mtmd.mtmd_input_chunk_get_type(c) == mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE)
        finally:
            mtmd.mtmd_input_chunks_free(chunks)
            mtmd.mtmd_bitmap_free(bitmap)
