"""llama.cpp's libmtmd with an mmproj file: a vision tower and its connector."""

import ctypes
import os
from ctypes import c_char_p, c_int32, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from lockstep_llama import Refusal, structs
from lockstep_llama.library import Library
from lockstep_llama.options import Options
from lockstep_llama.recorder import Recorder
from lockstep_llama.session import Session

_IMAGE_CHUNK = 1
# The result's type, and then those of the arguments.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "mtmd_bitmap_init": (c_void_p, c_uint32, c_uint32, c_char_p),
    "mtmd_context_params_default": (structs.Params,),
    "mtmd_default_marker": (c_char_p,),
    "mtmd_encode_chunk": (c_int32, c_void_p, c_void_p),
    "mtmd_get_output_embd": (ctypes.POINTER(ctypes.c_float), c_void_p),
    "mtmd_init_from_file": (c_void_p, c_char_p, c_void_p, structs.Params),
    "mtmd_input_chunk_get_n_tokens": (c_size_t, c_void_p),
    "mtmd_input_chunk_get_type": (c_int32, c_void_p),
    "mtmd_input_chunks_get": (c_void_p, c_void_p, c_size_t),
    "mtmd_input_chunks_init": (c_void_p,),
    "mtmd_input_chunks_size": (c_size_t, c_void_p),
    "mtmd_log_set": (None, c_void_p, c_void_p),
    "mtmd_tokenize": (c_int32, c_void_p, c_void_p, c_void_p, c_void_p, c_size_t),
}


def _read_image(file: Path) -> Any:
    from PIL import Image, ImageOps

    with Image.open(file) as image:
        return ImageOps.exif_transpose(image).convert("RGB")


class Projector:
    def __init__(self, options: Options, library: Library, session: Session) -> None:
        assert options.mmproj and options.image
        file = library.file.with_name(library.file.name.replace("llama", "mtmd"))
        if not file.exists():
            raise Refusal(f"there is no {file}; build llama.cpp with its tools")
        self._call = call = ctypes.CDLL(str(file))
        self._session, self._width = session, library.call.llama_model_n_embd(session.model)
        library.declare(call, _FUNCTIONS)
        call.mtmd_log_set(library.on_log, None)
        params = structs.with_fields(
            call.mtmd_context_params_default(),
            structs.PROJECTOR,
            use_gpu=False,
            flash_attn_type=options.flash_attention,
            warmup=False,
            cb_eval=session.observer.address,
        )
        if params is None:
            raise library.not_understood("a projector has other parameters there")
        self._context = call.mtmd_init_from_file(os.fsencode(options.mmproj), session.model, params)
        if not self._context:
            raise Refusal("llama.cpp cannot load the --mmproj file for this model")
        self.tiles = self._tiles_of(_read_image(options.image))

    def _tiles_of(self, image: Any) -> list[int]:
        call, marker = self._call, self._call.mtmd_default_marker()
        bitmaps = (c_void_p * 1)(call.mtmd_bitmap_init(*image.size, image.tobytes()))
        chunks, text = call.mtmd_input_chunks_init(), structs.Text(marker, len(marker))
        if call.mtmd_tokenize(self._context, chunks, ctypes.byref(text), bitmaps, 1) != 0:
            raise Refusal("llama.cpp cannot prepare the image")
        count = call.mtmd_input_chunks_size(chunks)
        every = (call.mtmd_input_chunks_get(chunks, index) for index in range(count))
        return [one for one in every if call.mtmd_input_chunk_get_type(one) == _IMAGE_CHUNK]

    def encode(self, tile: int, recorder: Recorder) -> Any:
        """The embeddings that the language model would get."""
        with self._session.observer.showing_nodes_to(recorder):
            if self._call.mtmd_encode_chunk(self._context, tile) != 0 and not recorder.has_enough:
                raise Refusal("llama.cpp cannot encode the image")
        shape = self._call.mtmd_input_chunk_get_n_tokens(tile), self._width
        return np.ctypeslib.as_array(self._call.mtmd_get_output_embd(self._context), shape).copy()
